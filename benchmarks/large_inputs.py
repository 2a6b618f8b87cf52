"""What a very large input costs: the growth of peak memory, and the event loop's longest stall.

    python -m benchmarks.large_inputs [--store URL] [CASE ...]

Each case has a process of its own, on Linux. A stall is the CPU time that the process spends
between two rounds of its event loop, so other work on the machine does not count.
"""

import argparse
import asyncio
import io
import multiprocessing
import re
import socket
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import uvicorn

from greenroom import Agent, GreenroomError, Image, Runtime, Session
from greenroom.server import create_app
from greenroom.testing import FunctionModel

MB = 1_000_000
Work = Callable[[], Awaitable[object]]
Case = Callable[[Runtime, Session], Awaitable[Work]]
CASES: dict[str, Case] = {}
SERVERS: list[asyncio.Task[None]] = []
SPAWN = multiprocessing.get_context("spawn")


def case(prepare: Case) -> Case:
    CASES[prepare.__name__] = prepare
    return prepare


def conversation(messages: int) -> str:
    line = '{"role": "user", "content": "message %d, which is of an ordinary length for a chat"}\n'
    return "".join(line % number for number in range(messages))


@case
async def message(runtime: Runtime, session: Session) -> Work:
    text = "word " * 6 * MB
    return lambda: session.add_message("user", text)


@case
async def turn(runtime: Runtime, session: Session) -> Work:
    text = "word " * 6 * MB

    async def work() -> object:
        return (await (await session.send(text)).result()).status

    return work


@case
async def turn_not_ascii(runtime: Runtime, session: Session) -> Work:
    text = "слово " * (30 * MB // 11)

    async def work() -> object:
        return (await (await session.send(text)).result()).status

    return work


@case
async def message_indexed(runtime: Runtime, session: Session) -> Work:
    text = "word " * 6 * MB

    async def work() -> None:
        await session.add_message("user", text)
        await runtime.sessions.search("word")

    return work


@case
async def metadata(runtime: Runtime, session: Session) -> Work:
    value = {"a": [["x" * 1000] * 1000] * 300}
    return lambda: session.send("x", metadata=value)


@case
async def media_type(runtime: Runtime, session: Session) -> Work:
    images = [Image(b"", "x" * 100 * MB)]
    return lambda: session.send("x", images=images)


@case
async def empty_images(runtime: Runtime, session: Session) -> Work:
    images = [Image(b"", "image/png")] * 100_000
    return lambda: session.send("x", images=images)


@case
async def queued(runtime: Runtime, session: Session) -> Work:
    session = await runtime.sessions.create(agent="stuck")

    async def work() -> None:
        for number in range(100):
            await session.send(str(number).ljust(5 * MB))

    return work


@case
async def queued_at_once(runtime: Runtime, session: Session) -> Work:
    session, text = await runtime.sessions.create(agent="stuck"), "x".ljust(5 * MB)
    return lambda: asyncio.gather(*(session.send(text) for _ in range(100)))


@case
async def import_lines(runtime: Runtime, session: Session) -> Work:
    text = conversation(100_000)
    return lambda: runtime.sessions.import_text(text)


@case
async def import_list(runtime: Runtime, session: Session) -> Work:
    text = '{"messages": [' + conversation(100_000).replace("\n", ",")[:-1] + "]}"
    return lambda: runtime.sessions.import_text(text)


async def long_session(runtime: Runtime) -> Session:
    session = await runtime.sessions.import_text(conversation(100_000))
    await runtime.sessions.search("nothing")  # waits for the checkpoint
    return session


@case
async def fork(runtime: Runtime, session: Session) -> Work:
    return (await long_session(runtime)).fork


@case
async def messages(runtime: Runtime, session: Session) -> Work:
    return (await long_session(runtime)).messages


@case
async def export(runtime: Runtime, session: Session) -> Work:
    session = await long_session(runtime)

    async def work() -> None:
        async for _ in session.export():
            pass

    return work


def post(port: int, path: str, parts: list[tuple[bytes, int]], times: int) -> set[int]:
    body = b"".join(part * count for part, count in parts)

    async def send_all() -> set[int]:
        async with aiohttp.ClientSession(headers={"Authorization": "Bearer t"}) as http:
            url = f"http://127.0.0.1:{port}/v1/sessions/{path}"
            sent = (http.post(url, data=io.BytesIO(body)) for _ in range(times))
            return {reply.status for reply in await asyncio.gather(*sent)}

    return asyncio.run(send_all())


def over_http(name: str, route: str, *parts: tuple[bytes, int], times: int = 1) -> None:
    async def prepare(runtime: Runtime, session: Session) -> Work:
        session = await runtime.sessions.create(agent="stuck")
        listener = socket.create_server(("127.0.0.1", 0))
        config = uvicorn.Config(create_app(runtime, token="t"), log_config=None, lifespan="off")
        SERVERS.append(asyncio.create_task(uvicorn.Server(config).serve([listener])))
        request = (listener.getsockname()[1], f"{session.id}/{route}", list(parts), times)

        async def work() -> object:
            with ProcessPoolExecutor(1, SPAWN) as client:
                statuses = await asyncio.wrap_future(client.submit(post, *request))
                client.shutdown(wait=False)
            return statuses

        return work

    CASES[name] = prepare


over_http("http_message", "turns", (b'{"text":"', 1), (b"word ", 6 * MB), (b'"}', 1))
over_http(
    "http_metadata", "turns", (b'{"text":"x","metadata":{"a":[', 1), (b"[],", 10 * MB), (b"1]}}", 1)
)
over_http(
    "http_images",
    "turns",
    (b'{"text":"x","images":[', 1),
    (b'{"data":"","media_type":""},', MB),
    (b'{"data":"","media_type":""}]}', 1),
)
over_http("http_queued", "turns", (b'{"text":"x', 1), (b" ", 5 * MB), (b'"}', 1), times=100)


def memory(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) >> 10


@asynccontextmanager
async def watching(stalls: list[float]) -> AsyncIterator[None]:
    async def watch() -> None:
        while True:
            cpu, wall = time.process_time(), time.monotonic()
            await asyncio.sleep(0.001)
            stalls.append(min(time.process_time() - cpu, time.monotonic() - wall))

    task = asyncio.create_task(watch())
    await asyncio.sleep(0)
    yield
    await asyncio.sleep(0.5)  # what follows the answer counts too
    task.cancel()


async def measure(name: str, store: str) -> str:
    agents = [
        Agent(name="brief", model=FunctionModel(lambda _: "Noted.")),
        Agent(name="stuck", model=FunctionModel(lambda _: asyncio.Future())),
    ]
    async with Runtime(store, agents=agents, drain_seconds=0) as runtime:
        work = await CASES[name](runtime, await runtime.sessions.create())
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        stalls: list[float] = []
        before, began = memory("VmRSS"), time.process_time()
        async with watching(stalls):
            try:
                outcome = await work()
            except GreenroomError as error:
                outcome = type(error).__name__
        cpu, grown = time.process_time() - began, memory("VmHWM") - before
    shown = outcome if isinstance(outcome, (str, set)) else "done"
    return f"{name:16}{grown:6} MiB{1000 * max(stalls):7.0f} ms{cpu:7.1f} s   {shown}"


def run(name: str, store: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        print(asyncio.run(measure(name, store or folder)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--store", help="a postgresql:// URL, in place of a temporary folder")
    given = parser.parse_args()
    print(f"{'':16}{'memory':>10}{'stall':>10}{'CPU':>9}", flush=True)
    for each in given.cases:
        process = SPAWN.Process(target=run, args=(each, given.store))
        process.start()
        process.join()
