"""What a large store's search, filters and deletes cost: `python -m benchmarks.stores`.

It writes sessions of one turn each through a runtime, as fast as it can, and then measures at once.
Each has about 2.5 KB of text, drawn from 50,000 words by Zipf's law. Linux only.
"""

import argparse
import asyncio
import json
import string
import tempfile
import time
from collections.abc import Awaitable
from itertools import accumulate
from pathlib import Path
from random import Random

from benchmarks.workload import disk_bytes
from greenroom import Agent, Runtime
from greenroom.testing import FunctionModel

random = Random(0)
WORDS = [
    "".join(random.choices(string.ascii_lowercase, k=2 + min(rank.bit_length() // 2, 7)))
    for rank in range(50_000)
]
WEIGHTS = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))


def prose(words: int) -> str:
    return " ".join(random.choices(WORDS, cum_weights=WEIGHTS, k=words))


def bytes_written() -> int:
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


async def measure(name: str, work: Awaitable[object]) -> None:
    wall, cpu, written = time.perf_counter(), time.process_time(), bytes_written()
    await work
    figures = {
        "ms": round(1000 * (time.perf_counter() - wall), 1),
        "cpu_ms": round(1000 * (time.process_time() - cpu), 1),
        "kib_written": (bytes_written() - written) >> 10,
    }
    print(f"{name:36}{json.dumps(figures)}", flush=True)


async def main(store: str, count: int) -> None:
    replies = [prose(350) for _ in range(2000)]
    prompts = [prose(60) for _ in range(2000)]
    agent = Agent(model=FunctionModel(lambda _: random.choice(replies)))

    async def converse(first: int) -> None:
        for number in range(first, count, 100):
            metadata = {"user": f"u{number}", "plan": "pro" if number % 2 else "free"}
            session = await sessions.create(f"s{number}", metadata=metadata)
            await (await session.send(f"order{number} {random.choice(prompts)}")).result()

    async def expect(found: Awaitable[list[object]], length: int) -> None:
        assert len(await found) == length

    async def beside(name: str, slow: Awaitable[object]) -> None:
        task = asyncio.ensure_future(slow)
        await asyncio.sleep(0.002)
        await measure(name, expect(sessions.list(), 100))
        await task

    async def write_during(work: Awaitable[object]) -> None:
        task, slowest = asyncio.ensure_future(work), 0.0
        session = await sessions.get("s3")
        while not task.done():
            began = time.perf_counter()
            await session.add_message("user", replies[0] * 20)
            slowest = max(slowest, time.perf_counter() - began)
        await task
        print(f"{'slowest write during a delete':36}{json.dumps({'ms': round(1000 * slowest, 1)})}")

    async with Runtime(store, agents=[agent], max_active=500) as runtime:
        sessions = runtime.sessions
        await measure(f"write {count:,} sessions", asyncio.gather(*map(converse, range(100))))
        await measure("first search, rare word", expect(sessions.search("order7"), 1))
    async with Runtime(store, agents=[agent]) as runtime:
        sessions = runtime.sessions
        await measure("search, rare word", expect(sessions.search("order8"), 1))
        await measure("search, common word", expect(sessions.search(WORDS[0]), 100))
        await measure("filter, rare value", expect(sessions.list(metadata={"user": "u7"}), 1))
        await measure("filter, common value", expect(sessions.list(metadata={"plan": "pro"}), 100))
        await measure("state, none has it", expect(sessions.list(state="error"), 0))
        await measure("state, all have it", expect(sessions.list(state="idle"), 100))
        await measure("state and agent", expect(sessions.list(state="idle", agent=agent), 100))
        await beside("list beside a filter", sessions.list(metadata={"user": "nobody"}))
        await beside("list beside a search", sessions.search("nowhere9"))
        await measure("delete one session", sessions.delete("s1"))
        await write_during(sessions.delete("s2"))
    if "://" not in store:
        print(f"{'disk':36}{json.dumps({'mib': disk_bytes(store) >> 20})}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=50_000, help="at least 200")
    parser.add_argument("--store", help="an empty folder, or a PostgreSQL URL")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(options.store or folder, options.sessions))
