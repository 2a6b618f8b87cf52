"""The single measurements. Each runs in a fresh process, and prints its figures as JSON."""

import asyncio
import json
import os
import statistics
import sys
import time
from typing import Any

from benchmarks.frameworks import framework_turns
from benchmarks.streaming import greenroom_streams, sdk_streams
from benchmarks.workflows import dbos_steps, greenroom_steps, waiting_runs, wake_run
from benchmarks.workload import ANSWER, PROMPT, allow_many_files, disk_bytes, drive


async def throughput(folder: str, name: str, sessions: int, turns: int) -> dict[str, float]:
    if name == "greenroom":
        from benchmarks.ours import on_disk as store
    else:
        from benchmarks import peers

        store = getattr(peers, name.replace("-", "_"))
    async with store(folder) as open_session:
        await drive(open_session, 2, 2, prefix="warm-up")
        run = await drive(open_session, sessions, turns)
        closing = time.perf_counter()
    with_closing = run.seconds + time.perf_counter() - closing
    return {
        "rate": run.rate,
        "rate_with_closing": sessions * turns / with_closing,
        "p50": run.percentile_ms(50),
        "p99": run.percentile_ms(99),
        "kib_a_turn": disk_bytes(folder) / 1024 / (sessions * turns),
    }


async def disk(folder: str, turns: int) -> dict[str, float]:
    """Allocated blocks after a clean stop, with the search index brought up to date."""
    from benchmarks import ours
    from greenroom import Runtime

    async with Runtime(folder, agents=[ours.agent()]) as runtime:
        await drive(ours.sessions_of(runtime), 200, turns)
        assert len(await runtime.sessions.search("five", limit=1000)) == 200
    return {"kib_a_turn": disk_bytes(folder) / 1024 / (200 * turns)}


async def long_session(folder: str) -> dict[str, float]:
    """Turns 10-30 against turns 1,990-2,010, with the whole history in the model's context."""
    from benchmarks.ours import on_disk

    async with on_disk(folder) as open_session:
        await drive(open_session, 1, 50, prefix="warm-up")
        times = (await drive(open_session, 1, 2010)).latencies
    early, late = statistics.median(times[9:30]), statistics.median(times[1989:])
    return {"early_ms": 1000 * early, "late_ms": 1000 * late}


async def fill(folder: str, sessions: int, turns: int) -> dict[str, float]:
    from benchmarks import ours
    from greenroom import Runtime

    async with Runtime(folder, agents=[ours.agent(context_messages=40)]) as runtime:
        for first in range(0, sessions, 500):
            batch = min(500, sessions - first)
            await drive(ours.sessions_of(runtime), batch, turns, prefix=f"{first}-")
    return {}


async def crowd(folder: str, awake: int) -> dict[str, float]:
    """Wake stored sessions with a turn each, and see the process while they are all awake."""
    import resource

    import psutil

    from benchmarks import ours
    from greenroom import Runtime

    async def take_turn(session_id: str) -> None:
        turn = await (await runtime.sessions.get(session_id)).send(PROMPT)
        assert (await turn.result()).text == ANSWER

    async with Runtime(folder, agents=[ours.agent()]) as runtime:
        for first in range(0, awake, 500):
            await asyncio.gather(*(take_turn(f"{first}-{number}") for number in range(500)))
        return {
            "awake": runtime.awake,
            "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
            "threads": psutil.Process().num_threads(),
        }


async def start_and_list(folder: str) -> dict[str, float]:
    from benchmarks import ours
    from greenroom import Runtime

    agents = [ours.agent()]
    began = time.perf_counter()
    async with Runtime(folder, agents=agents) as runtime:
        assert len(await runtime.sessions.list()) == 100
        return {"ms": 1000 * (time.perf_counter() - began)}


async def wake(folder: str) -> dict[str, float]:
    from benchmarks import ours
    from greenroom import Runtime

    async with Runtime(folder, agents=[ours.agent(context_messages=40)]) as runtime:
        began = time.perf_counter()
        status = await (await runtime.sessions.get("0-0")).status()
        return {"ms": 1000 * (time.perf_counter() - began), "turns": status.turn_count}


async def realistic_turns(folder: str, *arguments: Any) -> dict[str, float]:
    from benchmarks import realistic  # its text would count in the other probes' memory

    return await realistic.measure(folder, *arguments)


async def importing(folder: str, module: str) -> dict[str, float]:
    """In a process of its own, since this one has imported asyncio already."""
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", code, stdout=asyncio.subprocess.PIPE, cwd=folder
    )
    return {"ms": 1000 * float((await child.communicate())[0])}


PROBES = [
    *(throughput, disk, long_session, fill, crowd, start_and_list, wake, importing),
    *(realistic_turns, greenroom_streams, sdk_streams),
    *(greenroom_steps, dbos_steps, waiting_runs, wake_run, framework_turns),
]

if __name__ == "__main__":
    allow_many_files()
    os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")
    os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", PYDANTIC_AI_NO_VERSION_CHECK="1")
    name, *arguments = json.loads(sys.argv[1])
    probe = next(each for each in PROBES if each.__name__ == name)
    print(json.dumps(asyncio.run(probe(*arguments))))
