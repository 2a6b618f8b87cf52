"""Kill a server while a workflow waits for a payment's webhook, then let the next one finish it."""

import asyncio
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from greenroom import Context, Run, Runtime, connect, workflow
from greenroom.server import serve


def send_invoice(order: str, context: Context[Path]) -> None:
    """Send an invoice."""
    with context.deps.open("a") as outbox:
        print(order, file=outbox)


@workflow
async def checkout(run: Run[Path], order: str) -> str:
    await run.call(send_invoice, order=order)
    receipt = await run.wait("paid", str, timeout=timedelta(days=3))
    return f"shipped {order}, paid by {receipt}"


async def host(folder: Path) -> None:
    async with Runtime(folder / "store", agents=[checkout], deps=folder / "outbox") as runtime:
        await serve(runtime, port=0)


@contextmanager
def server(folder: str) -> Iterator[str]:
    """Start a server on loopback and give its URL. It ends by `kill -9`."""
    with open(Path(folder, "log"), "a") as log:
        command = [sys.executable, __file__, folder]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
    try:
        yield process.stdout.readline().split()[-1]
    finally:
        process.kill()
        print("server: exit", process.wait())


def post_webhook(url: str) -> int:
    """What the payment provider does. Its key makes a second delivery count once."""
    headers = {"Authorization": f"Bearer {token}", "Idempotency-Key": "event-1"}
    connection = HTTPConnection(urlsplit(url).netloc)
    connection.request("POST", "/v1/sessions/order-1/signals/paid", '{"value": "R-42"}', headers)
    return connection.getresponse().status


if len(sys.argv) > 1:
    asyncio.run(host(Path(sys.argv[1])))
else:
    token = os.environ["GREENROOM_TOKEN"] = secrets.token_urlsafe()
    with tempfile.TemporaryDirectory() as folder:
        with server(folder) as url, connect(url) as client:
            session = client.sessions.create("order-1")
            turn_id = session.send("A-17").id
            while not (waits := session.status().waiting_for):
                time.sleep(0.01)
            print("waiting for the", waits[0].kind, waits[0].name)
        with server(folder) as url, connect(url) as client:
            print("webhook:", post_webhook(url))
            print(client.sessions.get("order-1").turn(turn_id).result().text)
        print("invoices sent:", len(Path(folder, "outbox").read_text().split()))
