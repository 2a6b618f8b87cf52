"""What the index erases, and how much work it does. Work is counted in SQLite's own steps."""

import asyncio
import re
import threading
from random import Random

import pytest

from greenroom.kernel.journal import Query
from greenroom.kernel.journal.jsonl import RealDisk
from tests.kernel.journal.conformance import found, listed
from tests.kernel.journal.jsonl.stores import MoodyDisk
from tests.kernel.journal.notes import at, marked, noted, opened, write


class CountingDisk(RealDisk):
    steps = 0
    on_step = None

    def connect(self, path, *, write=False):
        connection = super().connect(path, write=write)
        connection.set_progress_handler(self._step, 10)
        return connection

    def _step(self):
        self.steps += 10
        if self.on_step:
            self.on_step()


def session(number, tenant):
    name = f"s{number}"
    metadata = {"user": name, "plan": "pro"}
    return [
        opened(name, tenant=tenant),
        noted(name, 2, f"parcel of {name}", key="k"),
        marked(name, 3, metadata=metadata, flagged=True, time=number),
    ]


CALLS = {
    "filter": lambda journal: listed(journal, metadata={"user": "s1", "plan": "pro"}),
    "filter of top level": lambda journal: listed(
        journal, metadata={"user": "s1"}, top_level=True, archived=False
    ),
    "tenant's list": lambda journal: listed(journal, tenant="own", top_level=True, archived=False),
    "tenant's flagged": lambda journal: listed(journal, tenant="own", flagged=True),
    "tenant's prefix": lambda journal: listed(journal, tenant="own", prefix="s"),
    "tenant's filter": lambda journal: listed(journal, tenant="own", metadata={"plan": "pro"}),
    "tenant's search": lambda journal: found(journal, "parcel", tenant="own"),
    "common word": lambda journal: found(journal, "parcel", limit=3),
    "delete": lambda journal: journal.delete("s1", at(0)),
}


@pytest.mark.slow
async def test_work_does_not_grow_with_the_sessions_of_others(start):
    async def steps_among(numbers, own):
        journal = await start()
        await asyncio.gather(*(journal.append(session(n, f"t{n % 9}")) for n in numbers))
        await asyncio.gather(*(journal.append(session(n, "own")) for n in own))
        await journal.close()
        journal, steps = await start(disk=(disk := CountingDisk())), {}
        await journal.entry("s0")
        for name, call in CALLS.items():
            before = disk.steps
            assert await call(journal)
            steps[name] = disk.steps - before
        await journal.close()
        return steps

    few = await steps_among(range(10, 30), own=range(5))
    many = await steps_among(range(30, 2300), own=[1])
    del few["filter"], few["filter of top level"]
    assert {name: many[name] for name in few if many[name] > 1.5 * few[name]} == {}
    assert many["filter of top level"] < 1000
    assert many["filter"] < 20_000  # it counts the holders of the common value, up to a bound
    assert await listed(await start(), metadata={"plan": "pro"}, limit=2) == ["s2299", "s2298"]


@pytest.mark.parametrize("slow", [CALLS["filter"], CALLS["common word"]], ids=["filter", "search"])
async def test_a_slow_query_holds_up_no_list(start, slow):
    def stall():
        disk.on_step = None
        loop.call_soon_threadsafe(stalled.set)
        assert go_on.wait(60)

    await (journal := await start()).append(session(1, None))
    await journal.close()
    journal = await start(disk=(disk := CountingDisk()))
    loop, stalled, go_on = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
    disk.on_step = stall
    query = asyncio.ensure_future(slow(journal))
    await stalled.wait()
    try:
        assert len(await asyncio.wait_for(journal.entries(Query()), 30)) == 1
    finally:
        go_on.set()
    assert await query == ["s1"]


async def test_a_search_after_a_burst_of_writes_reads_no_session_file(start):
    journal = await start(disk=(disk := MoodyDisk()), checkpoint_bytes=20_000)
    await asyncio.gather(*(write(journal, f"s{n}", f"word{n} " * 200) for n in range(100)))
    await journal.close()
    reader = await start(disk=disk, read_only=True)
    disk.bytes_read = 0
    assert await found(reader, "word7") == ["s7"]
    assert disk.bytes_read < 100


@pytest.mark.parametrize(("seed", "rounds"), [(0, 4), pytest.param(1, 60, marks=pytest.mark.slow)])
async def test_rows_that_grew_and_shrank_leave_nothing_in_the_index(start, root, seed, rounds):
    random, seqs = Random(seed), {}
    journal = await start(checkpoint_seconds=3600)

    def grow(number):
        name, mark, seq = f"s{number}", f"mark{number}x", seqs.get(number, 1)
        text = " ".join(
            f"{mark}{random.randrange(9999)}" for _ in range(random.choice([1, 40, 700]))
        )
        metadata = {mark: mark * random.randint(1, 90)}
        events = [
            noted(name, seq + 1, text, key=f"{mark}{seq}"),
            marked(name, seq + 2, metadata=metadata),
        ]
        seqs[number] = seq + 2
        return journal.append([opened(name), *events] if seq == 1 else events)

    for first in range(0, rounds * 10, 10):
        older = random.sample(sorted(seqs), min(len(seqs), 15))
        await asyncio.gather(*map(grow, [*older, *range(first, first + 10)]))
        gone = random.sample(sorted(seqs), 4)
        await asyncio.gather(*(journal.delete(f"s{number}", at(0)) for number in gone))
        seqs = {number: seq for number, seq in seqs.items() if number not in gone}
        index = b"".join(path.read_bytes() for path in root.glob("index.sqlite*"))
        assert {*map(int, set(re.findall(rb"mark(\d+)x", index)))} == set(seqs)
