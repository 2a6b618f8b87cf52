"""Seeded runs of the store under failed writes, kills and power loss, also while it recovers."""

import asyncio
import errno
import logging
from contextlib import suppress
from itertools import count
from random import Random

import pytest

from greenroom.kernel.errors import JournalError, SessionDamaged
from greenroom.kernel.journal import DELETED, JsonlJournal, Query, check
from greenroom.kernel.journal.jsonl.layout import file_name
from tests.kernel.journal.jsonl.fragile_disk import FragileDisk, FragileFile, PowerLoss
from tests.kernel.journal.notes import VIEW, at, drain, history, noted, opened

ROOT = "/data/store"


class Client:
    """Writes one session, and knows what the store may and must hold of it."""

    def __init__(self, name, random):
        self.name, self.random = name, random
        self.events = []
        self.may_hold = []
        self.purged = []
        self._serial = count()

    def decision(self, seq):
        events = []
        for each in range(seq, seq + self.random.randint(1, 3)):
            word = f"{self.name}x{next(self._serial)}x"
            note = noted(self.name, each, f"{word} {'y' * self.random.randint(0, 99)}", key=word)
            events.append(note if each > 1 else opened(self.name, time=next(self._serial)))
        return events

    async def act(self, journal, *, verifying=True):
        for _ in range(self.random.randint(1, 12)):
            with suppress(JournalError):
                if self.events and self.random.random() < 0.1:
                    await self.delete(journal)
                else:
                    await self.append(journal)
            if self.random.random() < 0.3 and verifying:
                await self.verify(journal, [self.events])

    async def append(self, journal):
        attempt, waits = self.events, []
        for _ in range(self.random.randint(1, 3)):
            decision = self.decision(len(attempt) + 1)
            attempt = attempt + decision
            self.may_hold.append(attempt)
            waits.append((journal.append(decision), attempt))
            waits[-1][0].add_done_callback(lambda done: done.cancelled() or done.exception())
        for stored, events in waits:
            await stored
            self.events = events
            del self.may_hold[: self.may_hold.index(events) + 1]
        await journal.save_snapshot(self.name, len(self.events), repr(self.events).encode())

    async def delete(self, journal):
        self.may_hold.append([])
        try:
            await journal.delete(self.name, at(0))
        except JournalError as error:
            if "is deleted" in str(error):
                self.events, self.may_hold = [], []
            raise
        self.purged += [event.data.key.encode() for event in self.events[1:]]
        self.events, self.may_hold = [], []

    async def verify(self, journal, allowed):
        events = await history(journal, self.name)
        assert events in allowed
        entry = await journal.entry(self.name)
        assert (entry.seq, entry.notes) == (len(events), len(events) - 1) if events else not entry
        assert await journal.read_back(self.name) == events[::-1]
        prefixes = [repr(events[:n]).encode() for n in range(1, len(events) + 1)]
        assert await journal.load_snapshot(self.name) in [None, *prefixes]
        for event in events[1:][-2:]:
            assert await journal.find(self.name, event.data.key) == event.seq
            assert await journal.search(event.data.key, 5) == [entry]
        return events


async def verify_store(journal, clients):
    held = {}
    for client in clients:
        held[client.name] = await client.verify(journal, [client.events, *client.may_hold])
    assert {e.id for e in await journal.entries(Query())} == {name for name in held if held[name]}
    feed = [placed.event for placed in await drain(journal) if placed.event.topic != DELETED]
    assert {name: [e for e in feed if e.session_id == name] for name in held} == held
    return held


async def live(disk, clients, sizes):
    reader = JsonlJournal(ROOT, VIEW, disk=disk, read_only=True, **sizes)
    await reader.open()
    await verify_store(reader, clients)
    journal = JsonlJournal(ROOT, VIEW, disk=disk, **sizes)
    await journal.open()
    held = await verify_store(journal, clients)
    for client in clients:
        client.events, client.may_hold = held[client.name], []
    await asyncio.gather(*(client.act(journal) for client in clients))
    if not disk.failure_rate:
        await verify_store(reader, clients)
    await reader.close()
    await journal.close()


async def until_the_power_goes(disk, life):
    task = asyncio.ensure_future(life)
    while not task.done() and (disk.steps_left is None or disk.steps_left >= 0):
        await asyncio.sleep(0)
    cut_off = disk.steps_left is not None and disk.steps_left < 0
    disk.steps_left = -2
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        for other in others:
            other.cancel()
        await asyncio.sleep(0)
    with suppress(JournalError, *([PowerLoss, asyncio.CancelledError] if cut_off else [])):
        task.result()
    return task


def simulate(seed):
    random = Random(seed)
    disk = FragileDisk(random)
    disk.errno = errno.ENOSPC if seed % 2 else errno.EIO
    clients = [Client(f"s{n}", random) for n in range(4)]
    checkpoint = random.choice([1, 2000, 9000, 10**6])
    sizes = {"checkpoint_bytes": checkpoint, "lag_bytes": checkpoint * 2, "stretch_bytes": 3000}
    sizes["checkpoint_seconds"] = 3600
    for _ in range(8):
        disk.failure_rate = random.choice([0, 0, 0.01, 0.08])
        disk.steps_left = random.randint(0, random.choice([40, 150, 600]))
        asyncio.run(until_the_power_goes(disk, live(disk, clients, sizes)))
        disk.restart(power_loss=random.random() < 0.7)
        disk.failure_rate = 0
        if random.random() < 0.1:
            disk.remove(f"{ROOT}/index.sqlite")
        contents = disk.contents()
        assert not [word for client in clients for word in client.purged if word in contents]
        if disk.stat(f"{ROOT}/sessions"):
            assert [p for p in check(ROOT, VIEW, disk=disk).problems if p.damage] == []
    asyncio.run(live(disk, clients, sizes))


@pytest.fixture(autouse=True)
def quiet():
    logging.disable(logging.CRITICAL)
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("seed", range(12))
def test_nothing_acknowledged_is_lost_and_nothing_needs_repair(seed):
    simulate(seed)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(12, 252, 20))
def test_the_same_holds_for_hundreds_of_seeds(first):
    for seed in range(first, first + 20):
        simulate(seed)


class DiskWithABadFile(FragileDisk):
    """While `fault` is set, the file of the session `s0` cannot be opened, or synced."""

    fault = None

    def _is_bad(self, path):
        return path.endswith(f"{file_name('s0')}.jsonl")

    def open(self, path, *, write=False):
        if self._is_bad(path) and (self.fault == "open" or (self.fault == "write" and write)):
            raise OSError(errno.EACCES, "Permission denied")
        return super().open(path, write=write)

    def sync(self, paths):
        for path in paths:
            if self._is_bad(path) and self.fault == "sync":
                self._find(path).dirty.clear()
                raise OSError(errno.EIO, "Input/output error")
            super().sync([path])


@pytest.mark.parametrize("seed", range(8))
def test_a_bad_session_file_loses_nothing_wherever_the_power_goes(seed):
    random = Random(seed)
    disk, clients = DiskWithABadFile(random), [Client(f"s{n}", random) for n in range(2)]
    sizes = {"checkpoint_bytes": random.choice([1, 3000]), "checkpoint_seconds": 3600}

    async def act(client, journal):
        with suppress(SessionDamaged):
            # `s0` may be refused at any moment, so it is verified once the file is mended.
            await client.act(journal, verifying=client.name != "s0")

    async def life():
        journal = JsonlJournal(ROOT, VIEW, disk=disk, **sizes)
        await journal.open()
        if disk.fault is None:
            held = await verify_store(journal, clients)
            for client in clients:
                client.events, client.may_hold = held[client.name], []
            disk.fault = random.choice(["open", "write", "sync"])
            await asyncio.gather(*(act(client, journal) for client in clients))
        await journal.close()

    for _ in range(12):
        disk.steps_left = random.randint(0, random.choice([60, 200, 900]))
        asyncio.run(until_the_power_goes(disk, life()))
        disk.restart(power_loss=random.random() < 0.7)
        disk.fault = random.choice([disk.fault, None, None])
        assert not [word for word in clients[0].purged if word in disk.contents()]
    disk.fault = None
    asyncio.run(life())


@pytest.mark.parametrize("victim", [FragileFile, FragileDisk])
def test_a_missing_sync_is_caught(monkeypatch, victim):
    monkeypatch.setattr(victim, "sync", lambda *_: None)
    with pytest.raises((AssertionError, JournalError)):
        for seed in range(25):
            simulate(seed)
