"""Writes a store that holds every kind of record: `python -m tests.formats.make_store FOLDER`.

It also writes FOLDER.sql, a dump of the same store in PostgreSQL. Add a new pair beside the others
when the format gains a kind of record. Never change an old one.
"""

import asyncio
import re
import shutil
import subprocess
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from greenroom import (
    Agent,
    Budget,
    Document,
    Image,
    Model,
    Policy,
    Quota,
    Runtime,
    Sampling,
    Todo,
    ToolCall,
    ToolOutput,
    TurnOptions,
    Usage,
    tool,
)
from greenroom.actors import (
    Capacity,
    ModelReply,
    ModelUnavailable,
    ProviderBlock,
    Reasoning,
    SessionView,
    Text,
)
from greenroom.kernel.journal import repair
from greenroom.migrate import migrate
from greenroom.testing import crash
from tests.formats import runs
from tests.postgres_server import PostgresServer, programs
from tests.scripting import Gate, say, until

IMAGE = Image(b"\x89PNG\r\n\x1a\n", "image/png")
FAR_OFF = datetime(2200, 1, 1, tzinfo=UTC)
ODD_ID = "../Ödd:id 会話"


class Obedient(Model):
    """Calls the tools that a message names after a `!`, and otherwise answers "ok"."""

    name = "test:obedient"

    def price(self, usage):
        return usage.cost

    async def generate(self, request, stream):
        stream.usage(Usage(10, 5, 0.25, 4, 2))
        last = request.messages[-1]
        if last.role == "user" and last.text.startswith("!"):
            calls = [ToolCall(name, {"task": "!hang"}) for name in last.text[1:].split()]
            return ModelReply([Reasoning("hm", {"signature": "s"}), *calls])
        return ModelReply([ProviderBlock({"type": "server_tool_use"}), Text("ok")])


class Flaky(Obedient):
    name = "test:flaky"

    def __init__(self, away):
        self.capacity, self._away = Capacity(1), away

    async def generate(self, request, stream):
        if self._away:
            raise ModelUnavailable("HTTP 503", 200)
        return await super().generate(request, stream)


def agents(hang, away=False):
    draw = tool(name="draw")(lambda task: ToolOutput("drawn", [IMAGE], ["make"], ["a.png"]))
    pay = tool(name="pay", approval=True)(lambda task: "paid")
    helper = Agent(name="helper", model=Obedient(), tools=[hang])
    tools = [draw, pay, hang, helper]
    chat = Agent(model=Obedient(), tools=tools, approval_timeout=150 * 365 * 86400)
    triage = Agent(name="triage", model=Obedient(), handoffs=[helper])
    return [chat, triage, Agent(name="flaky", model=Flaky(away)), *runs.AGENTS]


async def serve_tenants(runtime):
    acme = runtime.tenant("acme")
    await acme.set_quota(Quota(turns_at_once=2, cost=50.0, tokens=10**6, per="ever"))
    await say(await acme.sessions.create("ticket", agent="triage"), "!transfer_to_helper")
    await say(await runtime.tenant("globex").sessions.create("ticket"))
    await runtime.tenant("globex").sessions.delete("ticket")


async def first_run(runtime, hang):
    sessions = runtime.sessions
    async with runtime.bus.subscribe("session.created", name="audit") as created:
        rich = await sessions.create("rich", title="Everything", metadata={"team": "a"})
        await anext(created)
    options = TurnOptions(allowed_paths=("docs",), sampling=Sampling(seed=1), budget=Budget(cost=9))
    await say(rich, "!draw missing", key="k1", metadata={"n": 1}, options=options, images=[IMAGE])
    for approved in (False, True):
        call_id = (await until(await rich.send("!pay"), "approval.requested")).data.call_id
        await (rich.approve(call_id, "ops", always=True) if approved else rich.deny(call_id, "no"))
        await rich.wait_idle()
    await rich.send("!helper")
    await hang.reached()
    await rich.send("and also", when_busy="steer")
    await rich.cancel()
    await say(rich, "later", at=timedelta(milliseconds=50))
    await rich.update(todos=[Todo("ship", "in_progress", "Shipping")], models={"small": "offline"})
    await rich.remember("kept", {"a": [1]})
    await rich.remember("dropped", 1)
    await rich.forget("dropped")
    await rich.record("billing.charged", {"cents": 5})
    await rich.compact()
    await rich.close(metrics={"score": 1})
    await rich.restore()
    await rich.archive()
    await rich.unarchive()
    await (await rich.fork(id="fork")).archive()
    await (await sessions.shared("team")).remember("motto", "onward")

    odd = await sessions.create(ODD_ID)
    await odd.add_message("system", "a\u2028b\0c\r\n")
    await crash(odd)
    await odd.status()
    await odd.unquarantine()
    long = await sessions.create("long")
    await asyncio.gather(*(long.record("n", number) for number in range(512)))
    await say(await sessions.create("mended"), "hello")
    await (await sessions.create("gone")).add_message("user", "forget me")
    await sessions.delete("gone")
    await say(await sessions.create("attached"), documents=[Document(b"a,b", "text/csv", "a.csv")])
    await (await sessions.create("paused")).send("!hang")
    await hang.reached()


async def second_run(runtime, hang):
    """What this leaves is in the commit log alone, as after a kill."""
    sessions = runtime.sessions
    await (await sessions.get("paused")).wait_idle()
    waiting = await sessions.create("waiting")
    await waiting.send("some day", at=FAR_OFF)
    await until(await waiting.send("!pay"), "approval.requested")
    await until(await (await sessions.create("outage", agent="flaky")).send("go"), "turn.paused")
    killed = await sessions.create("killed")
    await killed.send("!hang")
    await hang.reached()
    await killed.send("queued", key="k2")


async def main(target):
    hang = Gate("hang")
    settings = {"workspace": "/srv/shop", "drain_seconds": 0, "supervision": Policy(max_restarts=0)}
    with tempfile.TemporaryDirectory() as folder:
        async with Runtime(folder, agents=agents(hang), **settings) as runtime:
            await runs.write(runtime, hang)
            await serve_tenants(runtime)
            await first_run(runtime, hang)
        (path,) = Path(folder, "sessions").rglob("mended*.jsonl")
        path.write_bytes(path.read_bytes().replace(b"turn.started", b"turn.smashed"))
        repair(folder, SessionView())
        async with Runtime(folder, agents=agents(hang, away=True), **settings) as runtime:
            await second_run(runtime, hang)
            shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*-shm", "reserve"))
    with tempfile.TemporaryDirectory() as folder, PostgresServer() as server:
        await migrate(shutil.copytree(target, f"{folder}/copy"), server.url)
        dump = subprocess.check_output([programs() / "pg_dump", "--no-owner", server.url])
    # An older psql does not know these commands.
    Path(f"{target}.sql").write_bytes(re.sub(rb"(?m)^\\(un)?restrict .*\n", b"", dump))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
