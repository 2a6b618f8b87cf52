"""Workflows: steps a second beside DBOS, the memory of waiting runs, and the cost of waking one.

A run takes steps one after another. Each step adds one to a number, and is stored before the next.
"""

import asyncio
import resource
import time
from typing import Any


def plain_step(number: int) -> int:
    return number + 1


async def async_step(number: int) -> int:
    return number + 1


async def _timed(take_run: Any, runs: int, steps: int) -> dict[str, float]:
    await asyncio.gather(*(take_run(f"warm-up-{number}", 2) for number in range(2)))
    began = time.perf_counter()
    counted = await asyncio.gather(*(take_run(f"run-{number}", steps) for number in range(runs)))
    assert counted == [steps] * runs
    return {"rate": runs * steps / (time.perf_counter() - began)}


def _counter(function: Any) -> Any:
    from greenroom import Run, workflow

    @workflow
    async def count(run: Run[None], text: str) -> int:
        number, (steps, *signal) = 0, text.split()
        for _ in range(int(steps)):
            number = await run.step(function, number)
        if signal:
            await run.wait(*signal)
        return number

    return count


async def greenroom_steps(folder: str, kind: str, runs: int, steps: int) -> dict[str, float]:
    from greenroom import Runtime

    async def take_run(name: str, steps: int) -> int:
        turn = await (await runtime.sessions.create(name)).send(str(steps))
        return (await turn.result()).output

    agent = _counter(async_step if kind == "async" else plain_step)
    async with Runtime(folder, agents=[agent]) as runtime:
        return await _timed(take_run, runs, steps)


async def dbos_steps(folder: str, kind: str, runs: int, steps: int) -> dict[str, float]:
    """On its default store, SQLite. A plain step belongs to a plain workflow, on a thread."""
    from concurrent.futures import ThreadPoolExecutor

    from dbos import DBOS

    url = f"sqlite:///{folder}/dbos.sqlite"
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    one_plainly, one_awaited = DBOS.step()(plain_step), DBOS.step()(async_step)

    @DBOS.workflow()
    def count_plainly(steps: int) -> int:
        number = 0
        for _ in range(steps):
            number = one_plainly(number)
        return number

    @DBOS.workflow()
    async def count(steps: int) -> int:
        number = 0
        for _ in range(steps):
            number = await one_awaited(number)
        return number

    async def take_run(name: str, steps: int) -> int:
        if kind == "async":
            return await count(steps)
        return await asyncio.get_running_loop().run_in_executor(threads, count_plainly, steps)

    DBOS.launch()
    try:
        with ThreadPoolExecutor(runs) as threads:
            return await _timed(take_run, runs, steps)
    finally:
        DBOS.destroy()


async def waiting_runs(folder: str, sessions: int, waiting: bool) -> dict[str, float]:
    """Peak memory when each session takes a step, and then waits for a signal or is idle."""
    from greenroom import Runtime

    async def start(name: str) -> None:
        session = await runtime.sessions.create(name)
        turn = await session.send("1 go" if waiting else "1")
        async for event in turn.events():
            if event.topic == "run.suspended":
                break

    async with Runtime(folder, agents=[_counter(async_step)]) as runtime:
        for first in range(0, sessions, 500):
            await asyncio.gather(*(start(f"{first}-{number}") for number in range(500)))
        await asyncio.sleep(0.1)
        [last] = await runtime.sessions.list(limit=1)
        assert bool(last.waiting_for) == waiting
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        return {"peak_mib": peak, "awake": runtime.awake}


async def wake_run(folder: str, steps: int) -> dict[str, float]:
    """The CPU of every thread, from a signal to the end of the turn, in a new runtime."""
    from greenroom import Runtime

    async with Runtime(folder, agents=[_counter(async_step)]) as runtime:
        turn = await (await runtime.sessions.create("long")).send(f"{steps} go")
        async for event in turn.events():
            if event.topic == "run.suspended":
                break
    async with Runtime(folder, agents=[_counter(async_step)]) as runtime:
        began = time.process_time()
        session = await runtime.sessions.get("long")
        await session.signal("go")
        assert (await (await session.turn(turn.id)).result()).output == steps
        return {"cpu_ms": 1000 * (time.process_time() - began)}
