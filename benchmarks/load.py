"""Turns under overload and through an outage: `python -m benchmarks.load [CASE ...]`.

Each case runs in a process of its own, on a folder store, against an OpenAI-style server on
loopback that shares that process.
"""

import asyncio
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web

from greenroom import Agent, Runtime, Session, ToolCall
from greenroom.plugins.models import OpenAI
from greenroom.testing import FunctionModel

MODEL = "openai:mock"
Answer = Callable[[list[Any]], Awaitable[web.Response]]


def reply(*calls: tuple[str, object]) -> web.Response:
    functions = [{"name": name, "arguments": json.dumps(given)} for name, given in calls]
    listed = [{"index": n, "id": f"c{n}", "function": each} for n, each in enumerate(functions)]
    delta = {"tool_calls": listed} if calls else {"content": "ok"}
    chunk = {"choices": [{"delta": delta, "finish_reason": "stop"}]}
    return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")


@asynccontextmanager
async def hosting(
    answer: Answer, slots: int, *tools: object, **settings: Any
) -> AsyncIterator[Runtime]:
    async def handle(request: web.Request) -> web.Response:
        return await answer((await request.json())["messages"])

    app = web.Application()
    app.router.add_post("/chat/completions", handle)
    await (server := web.AppRunner(app, shutdown_timeout=0.1)).setup()
    await web.TCPSite(server, "127.0.0.1", 0, backlog=2048).start()
    provider = OpenAI(base_url=f"http://127.0.0.1:{server.addresses[0][1]}", max_concurrent=slots)
    agents = [Agent(model=MODEL, tools=tools)]
    with tempfile.TemporaryDirectory() as folder:
        async with Runtime(
            folder, agents=agents, plugins=[provider], drain_seconds=0, **settings
        ) as runtime:
            yield runtime
    await server.cleanup()


async def seconds_for(session: Session) -> float:
    began = time.perf_counter()
    await (await session.send("go")).result()
    return time.perf_counter() - began


async def outage() -> str:
    back_at, refused = time.monotonic() + 20, 0

    async def answer(messages: list[Any]) -> web.Response:
        nonlocal refused
        if time.monotonic() < back_at:
            refused += 1
            return web.Response(status=503)
        return reply()

    async with hosting(answer, 4096) as runtime:
        sessions = await asyncio.gather(*(runtime.sessions.create() for _ in range(300)))
        turns = await asyncio.gather(*(each.send(text) for text in "ab" for each in sessions))
        ends = Counter([(await turn.result()).status for turn in turns])
        late = time.monotonic() - back_at
    return f"{dict(ends)}, the last {late:.1f} s after 20 s of 503; {refused:,} requests refused"


async def backlog() -> str:
    async def answer(messages: list[Any]) -> web.Response:
        return await asyncio.Future()

    async with hosting(answer, 4, max_active=50) as runtime:
        for number in range(2000):
            session = await runtime.sessions.create()
            await session.add_message("user", f"{number} " + "." * 200_000)
            await session.send("go")
        await asyncio.sleep(2)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        return f"2,000 turns with 200 KB histories wait: {peak} MiB at most, {runtime.awake} awake"


async def overload() -> str:
    slots, steps, latency, warm_up, seconds, finished = 8, 5, 0.2, 5, 25, 0

    async def work(step: int) -> int:
        return step

    async def answer(messages: list[Any]) -> web.Response:
        nonlocal finished
        await asyncio.sleep(latency)
        if (step := len(messages) // 2 + 1) < steps:
            return reply(("work", {"step": step}))
        finished += time.monotonic() > began + warm_up
        return reply()

    async def arrive() -> None:
        await (await runtime.sessions.create()).send("go")

    capacity = slots / (steps * latency)
    async with hosting(answer, slots, work) as runtime, asyncio.TaskGroup() as arrivals:
        began = time.monotonic()
        for number in range(int(3 * capacity * seconds)):
            await asyncio.sleep(began + number / (3 * capacity) - time.monotonic())
            arrivals.create_task(arrive())
        share = finished / (capacity * (time.monotonic() - began - warm_up))
    return f"offered three times the capacity, 5-step turns finish at {share:.0%} of it"


async def sub_agents() -> str:
    async def answer(messages: list[Any]) -> web.Response:
        await asyncio.sleep(0.5)
        is_wide = messages[-1]["content"] == "wide"
        return reply(*[("helper", {"task": "part"})] * 300 * is_wide)

    async with hosting(answer, 10, Agent(name="helper", model=MODEL)) as runtime:
        other = await runtime.sessions.create()
        alone = await seconds_for(other)
        await (await runtime.sessions.create()).send("wide")
        await asyncio.sleep(2)
        beside = max([await seconds_for(other) for _ in range(5)])
    return f"a turn takes {alone:.2f} s alone, and at most {beside:.2f} s beside 300 sub-agents"


async def tenants() -> str:
    async def answer(messages: list[Any]) -> web.Response:
        await asyncio.sleep(0.2)
        return reply()

    async def p99() -> float:
        async def one_user() -> list[float]:
            session = await runtime.tenant("quiet").sessions.create()
            return [await seconds_for(session) for _ in range(75)]

        times = [each for some in await asyncio.gather(one_user(), one_user()) for each in some]
        return 1000 * statistics.quantiles(times, n=100, method="inclusive")[-1]

    async def flood() -> None:
        for _ in range(500):
            await (await runtime.tenant("loud").sessions.create()).send("go")

    async with hosting(answer, 32) as runtime:
        alone = await p99()
        beside, *_ = await asyncio.gather(p99(), *(flood() for _ in range(20)))
    return f"a tenant's p99 is {alone:.0f} ms alone, and {beside:.0f} ms as another sends 10,000"


async def calls() -> str:
    async def nothing(number: int) -> str:
        return "ok"

    async def measure(count: int) -> str:
        many = [ToolCall("nothing", {"number": number}) for number in range(count)]
        model = FunctionModel(lambda messages: many if len(messages) == 1 else "ok")
        with tempfile.TemporaryDirectory() as folder:
            async with Runtime(folder, agents=[Agent(model=model, tools=[nothing])]) as runtime:
                session, began, stall = await runtime.sessions.create(), time.process_time(), 0.0
                turn = asyncio.create_task(seconds_for(session))
                while not turn.done():
                    before = time.perf_counter()
                    await asyncio.sleep(0.001)
                    stall = max(stall, time.perf_counter() - before)
                cpu = time.process_time() - began
        return (
            f"{count:,} calls in one reply take {cpu:.2f} s of CPU and stall {stall * 1000:.0f} ms"
        )

    return f"{await measure(400)}; {await measure(4000)}"


CASES = {case.__name__: case for case in (outage, backlog, overload, sub_agents, tenants, calls)}

if __name__ == "__main__":
    if len(names := sys.argv[1:] or [*CASES]) == 1:
        print(f"{names[0]}: {asyncio.run(CASES[names[0]]())}")
    else:
        for name in names:
            subprocess.run([sys.executable, "-m", "benchmarks.load", name], check=True)
