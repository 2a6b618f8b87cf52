"""Durable actors by key: synced calls a second, and the memory of very many.

    python -m benchmarks.actors [--actors 100000] [--seconds 5] [--folder DIR]

Each measurement runs in a fresh process on a fresh store. Every call changes its actor's state, so
every reply waits for a sync.
"""

import argparse
import asyncio
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

from msgspec import Struct

from greenroom import DurableActor, Runtime

BUSY_ACTORS = 200
AT_ONCE = 500


class Count(Struct):
    calls: int = 0


class Counter(DurableActor):
    state: Count

    async def bump(self) -> int:
        self.state.calls += 1
        return self.state.calls

    async def read(self) -> int:
        return self.state.calls


async def calls(folder: str, seconds: float) -> str:
    """Each actor has one caller, who waits for each reply."""

    async def keep_calling(key: str) -> int:
        counter, made = runtime.actor(Counter, key), 0
        while time.perf_counter() < began + seconds:
            made += 1
            assert await counter.bump() == made
        return made

    keys = [str(number) for number in range(BUSY_ACTORS)]
    async with Runtime(folder) as runtime:
        began, cpu = time.perf_counter(), time.process_time()
        made = await asyncio.gather(*map(keep_calling, keys))
        elapsed, cpu = time.perf_counter() - began, time.process_time() - cpu
    async with Runtime(folder) as runtime:
        assert [await runtime.actor(Counter, key).read() for key in keys] == made
    return (
        f"{sum(made) / elapsed:,.0f} synced calls a second over {BUSY_ACTORS} actors, "
        f"at {1e6 * cpu / sum(made):.0f} µs of CPU a call"
    )


async def crowd(folder: str, actors: int) -> str:
    """Make them all, and then wake each for a second call."""
    peaks, began = [], time.perf_counter()
    async with Runtime(folder) as runtime:
        for expected in (1, 2):
            for first in range(0, actors, AT_ONCE):
                keys = range(first, min(first + AT_ONCE, actors))
                bumps = (runtime.actor(Counter, str(key)).bump() for key in keys)
                assert set(await asyncio.gather(*bumps)) == {expected}
                peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    early, made = peaks[len(peaks) // 10], peaks[len(peaks) // 2]
    return (
        f"{actors:,} actors, each called twice in {time.perf_counter() - began:.0f} s: peak memory "
        f"{early:.0f} MiB after a fifth of them, {made:.0f} MiB "
        f"after all, {peaks[-1]:.0f} MiB after waking all again"
    )


def _measure(probe: Callable[..., Any], parent: str | None, size: float) -> str:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        return asyncio.run(probe(folder, size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--actors", type=int, default=100_000, help="0 skips this measurement")
    parser.add_argument("--seconds", type=float, default=5, help="0 skips this measurement")
    parser.add_argument("--folder", help="where to make the stores; it should be on a real disk")
    given = parser.parse_args()
    for probe, size in [(calls, given.seconds), (crowd, given.actors)]:
        if size:
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                print(process.submit(_measure, probe, given.folder, size).result(), flush=True)


if __name__ == "__main__":
    main()
