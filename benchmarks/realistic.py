"""The CPU that a realistic turn takes: in greenroom, through its server, and in the Agents SDK.

`conversation.py` describes the turn. Every system streams the answer to a reader, which checks it.
"""

import asyncio
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import psutil

from benchmarks import conversation

Ask = Callable[[str, str], Awaitable[tuple[list[str], str]]]
"""Takes a turn in the session of this name, and gives the deltas and the final text."""
Clock = Callable[[], float]
"""The CPU seconds that some processes have used, in all their threads."""
System = AsyncIterator[tuple[Ask, Clock]]

_ENDS = 20  # how many of the first and of the last turns are compared


def cpu_of(*processes: psutil.Process) -> Clock:
    return lambda: sum(sum(process.cpu_times()[:4]) for process in processes)


def application(url: str) -> dict[str, Any]:
    from greenroom import Agent
    from greenroom.plugins.models import OpenAI

    agent = Agent(
        model="openai:bench", instructions=conversation.INSTRUCTIONS, tools=conversation.tools()
    )
    return {"agents": [agent], "plugins": [OpenAI(base_url=url, api_key="none")]}


def asking(runtime: Any) -> Ask:
    async def ask(name: str, text: str) -> tuple[list[str], str]:
        turn = await (await runtime.sessions.get_or_create(name)).send(text)
        deltas = [each.data.text async for each in turn.events() if each.topic == "turn.delta"]
        result = await turn.result()
        return deltas, result.error or result.text

    return ask


@asynccontextmanager
async def _library(store: str, url: str) -> System:
    from greenroom import Runtime

    async with Runtime(store, **application(url)) as runtime:
        yield asking(runtime), time.process_time


@asynccontextmanager
async def _served(folder: str, url: str) -> System:
    """Each session has one client, which keeps its stream open. Only the server's CPU counts."""
    import greenroom

    async def ask(name: str, text: str) -> tuple[list[str], str]:
        if name not in followed:
            session = await client.sessions.create(name)
            followed[name] = session, session.events()
            exits.push_async_callback(followed[name][1].aclose)
        session, events = followed[name]
        await session.send(text)
        deltas = []
        while (event := await anext(events)).topic != "turn.finished":
            if event.topic == "turn.delta":
                deltas.append(event.data.text)
        return deltas, event.data.error or event.data.text

    followed: dict[str, Any] = {}
    command = (sys.executable, "-m", "benchmarks.realistic", f"{folder}/store", url)
    with (log := Path(folder, "log")).open("w") as errors:
        server = psutil.Popen(command, stdout=subprocess.PIPE, stderr=errors)
    async with AsyncExitStack() as exits:
        exits.enter_context(server)
        exits.callback(server.terminate)
        if not (words := server.stdout.readline().decode().split()):
            raise RuntimeError(f"the server did not start:\n{log.read_text()}")
        client = await exits.enter_async_context(greenroom.connect(words[-1], patience=0))
        yield ask, cpu_of(server)


@asynccontextmanager
async def _agents_sdk(folder: str, url: str) -> System:
    import agents
    import openai

    async def ask(name: str, text: str) -> tuple[list[str], str]:
        if name not in stores:
            stores[name] = agents.SQLiteSession(name, f"{folder}/sessions.sqlite")
            exits.callback(stores[name].close)
        run, deltas = agents.Runner.run_streamed(agent, text, session=stores[name]), []
        async for event in run.stream_events():
            if event.type == "raw_response_event" and event.data.type.endswith("output_text.delta"):
                deltas.append(event.data.delta)
        return deltas, run.final_output

    agents.set_tracing_disabled(True)
    stores: dict[str, Any] = {}
    transport = openai.DefaultAsyncHttpxClient(trust_env=False)
    async with (
        openai.AsyncOpenAI(base_url=url, api_key="none", http_client=transport) as client,
        AsyncExitStack() as exits,
    ):
        agent = agents.Agent(
            name="bench",
            instructions=conversation.INSTRUCTIONS,
            tools=[agents.function_tool(tool) for tool in conversation.tools()],
            model=agents.OpenAIChatCompletionsModel("bench", client),
        )
        yield ask, time.process_time


async def costs(
    ask: Ask, clocks: dict[str, Clock], sessions: int, turns: int, prefix: str = "s"
) -> dict[str, list[float]]:
    """By each clock, the milliseconds that each turn took in one session. All take it at once."""

    async def take(name: str, turn: int) -> None:
        asked = conversation.question(name, turn)
        deltas, text = await ask(name, asked)
        if not text == "".join(deltas) == "".join(conversation.answer_to(asked)):
            raise AssertionError(f"wrong answer in turn {turn} of {name}: {text[:300]!r}")

    await asyncio.gather(*(take(f"{prefix}-warm-up{number}", 0) for number in range(4)))
    spent: dict[str, list[float]] = {name: [] for name in clocks}
    before = {name: clock() for name, clock in clocks.items()}
    for turn in range(turns):
        await asyncio.gather(*(take(f"{prefix}{number}", turn) for number in range(sessions)))
        after = {name: clock() for name, clock in clocks.items()}
        for name in clocks:
            spent[name].append(1000 * (after[name] - before[name]) / sessions)
        before = after
    return spent


async def measure(
    folder: str, system: str, gap_ms: float, sessions: int, turns: int
) -> dict[str, float]:
    start = {"greenroom": _library, "serve": _served, "openai-agents": _agents_sdk}[system]
    with conversation.model_server(gap_ms) as url:
        async with start(folder, url) as (ask, clock):
            spent = (await costs(ask, {system: clock}, sessions, turns))[system]
    return {
        "cpu_ms": statistics.mean(spent),
        "early_ms": statistics.mean(spent[:_ENDS]),
        "late_ms": statistics.mean(spent[-_ENDS:]),
    }


async def _serve(store: str, url: str) -> None:
    from greenroom import Runtime
    from greenroom.server import serve

    async with Runtime(store, **application(url)) as runtime:
        await serve(runtime, port=0)


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
