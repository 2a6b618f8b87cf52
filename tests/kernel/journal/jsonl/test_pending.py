"""One session's file cannot be read or written, while the rest of the disk works."""

import asyncio
import errno
import os
import re
import shutil

import pytest

from greenroom.kernel.errors import JournalError, SessionDamaged
from greenroom.kernel.journal import LOST, Query, check, repair
from greenroom.kernel.journal.jsonl import RealDisk
from tests.kernel.journal.jsonl.stores import file_of, holders
from tests.kernel.journal.notes import VIEW, at, drain, history, noted, opened, write

SMALL = {"checkpoint_seconds": 3600, "checkpoint_bytes": 20_000, "lag_bytes": 40_000}
FAULTS = {
    "directory": ((), 0),
    "no permission": (("open", "open for writing"), errno.EACCES),
    "read-only": (("open for writing",), errno.EACCES),
    "stat": (("stat",), errno.EIO),
    "read": (("read",), errno.EIO),
    "write": (("write",), errno.ENOSPC),
    "sync": (("sync",), errno.EIO),
    "immutable": (("open for writing", "remove"), errno.EPERM),
}
every_fault = pytest.mark.parametrize("fault", FAULTS)


class OneBadFile(RealDisk):
    """The real disk, on which some operations fail for one file until it is mended or moved."""

    def __init__(self, path, spare):
        super().__init__()
        self.path, self.spare = path, spare
        self.operations, self.code = (), 0

    def spoil(self, fault):
        self.operations, self.code = FAULTS[fault]
        if fault == "directory":
            self.path.rename(self.spare)
            (self.path / "inner").mkdir(parents=True)

    def mend(self):
        self.operations = ()
        if self.path.is_dir():
            shutil.rmtree(self.path)
            self.spare.rename(self.path)

    def attempt(self, operation, *paths):
        if operation in self.operations and str(self.path) in paths:
            raise OSError(self.code, os.strerror(self.code))

    def stat(self, path):
        self.attempt("stat", path)
        return super().stat(path)

    def sync(self, paths):
        self.attempt("sync", *paths)
        super().sync(paths)

    def remove(self, path):
        self.attempt("remove", path)
        super().remove(path)

    def rename(self, source, target):
        super().rename(source, target)
        if source == str(self.path):
            self.operations = ()

    def open(self, path, *, write=False):
        self.attempt("open for writing" if write else "open", path)
        file = super().open(path, write=write)
        read, write_all = file.read, file.write

        def write_half_first(offset, data):
            write_all(offset, data[: len(data) // 2])
            self.attempt("write", path)
            write_all(offset, data)

        file.read = lambda *span: self.attempt("read", path) or read(*span)
        file.write = write_half_first
        return file


@pytest.fixture
async def disk(start, root, tmp_path):
    journal = await start()
    await write(journal, "bad", "secret early")
    await write(journal, "good")
    await journal.close()
    return OneBadFile(file_of(root, "bad"), tmp_path / "spare")


EVENTS = [opened("bad"), noted("bad", 2, "secret early"), noted("bad", 3, "secret late", key="k")]


@pytest.fixture
async def journal(start, disk, fault):
    """An open store. The last of `EVENTS` was acknowledged, and then the file went bad."""
    journal = await start(disk=disk, **SMALL)
    await journal.append(EVENTS[2:])
    disk.spoil(fault)
    return journal


async def write_past_the_lag_limit(journal):
    first = (await journal.entry("good")).seq + 1
    for seq in range(first, first + 8):
        await journal.append([noted("good", seq, "x" * 15_000)])


async def assert_refused(journal, disk):
    named = re.escape(str(disk.path))
    with pytest.raises(SessionDamaged, match=named):
        await journal.append([noted("bad", 4)])
    with pytest.raises(SessionDamaged, match=named):
        await journal.read("bad")
    with pytest.raises(SessionDamaged, match=named):
        await journal.find("bad", "k")


async def assert_whole(journal, events=EVENTS):
    await journal.append([noted("bad", 4)])
    assert await history(journal, "bad") == [*events, noted("bad", 4)]
    assert await journal.find("bad", "k") == 3
    assert [entry.id for entry in await journal.search("late", 5)] == ["bad"]
    assert not any(entry.damage for entry in await journal.entries(Query()))


@every_fault
async def test_only_that_session_is_refused_and_only_until_it_is_mended(journal, disk, root):
    await write_past_the_lag_limit(journal)
    await assert_refused(journal, disk)
    assert sum(path.stat().st_size for path in (root / "log").iterdir()) < 80_000
    assert [entry.id for entry in await journal.search("x" * 15_000, 5)] == ["good"]
    feed = [placed.event for placed in await drain(journal)]
    assert EVENTS[2] in feed
    assert [event.seq for event in feed if event.session_id == "good"] == list(range(1, 10))
    disk.mend()
    await assert_whole(journal)
    await journal.close()
    assert check(root, VIEW).problems == []


@every_fault
@pytest.mark.parametrize("index", ["kept", "lost"])
@pytest.mark.parametrize("end", ["stop", "kill", "kill after checkpoints"])
async def test_the_store_opens_again_and_keeps_the_events(journal, disk, root, start, end, index):
    if end == "kill after checkpoints":
        await write_past_the_lag_limit(journal)
    if end != "stop":
        async with journal._store.writing:  # no checkpoint runs while the files are copied
            shutil.copytree(root, killed := root.with_name("killed"))
    await journal.close()
    if end != "stop":
        shutil.rmtree(root)
        killed.rename(root)
    if index == "lost":
        (root / "index.sqlite").unlink()
    for _ in range(2):
        journal = await start(disk=disk, **SMALL)
        await write_past_the_lag_limit(journal)
        await assert_refused(journal, disk)
        await journal.close()
    reader = await start(disk=disk, read_only=True)
    with pytest.raises(SessionDamaged):
        await reader.read("bad")
    await reader.close()
    report = check(root, VIEW, disk=disk)
    assert (report.ok, {problem.file for problem in report.problems}) == (False, {str(disk.path)})
    disk.mend()
    journal = await start()
    assert [p.event for p in await drain(journal) if p.event.session_id == "bad"] == EVENTS
    await assert_whole(journal)


@pytest.mark.parametrize("fault", ["write", "sync", "directory"])
async def test_appends_that_race_the_failing_checkpoint_are_kept(journal, disk):
    events = EVENTS.copy()
    with pytest.raises(SessionDamaged):
        for seq in range(4, 999):
            await journal.append([event := noted("bad", seq, "y" * 3000)])
            events.append(event)
    await write_past_the_lag_limit(journal)
    disk.mend()
    assert await history(journal, "bad") == events


@pytest.mark.parametrize("fault", [each for each in FAULTS if each != "immutable"])
async def test_deleting_the_session_leaves_no_byte_of_it(journal, root):
    await write_past_the_lag_limit(journal)
    await journal.delete("bad", at(1))
    assert holders(root, "secret") == []


@pytest.mark.parametrize("fault", ["immutable"])
async def test_a_file_that_cannot_be_removed_is_named_and_never_comes_back(
    journal, disk, root, start
):
    for _ in range(2):
        with pytest.raises(JournalError, match=f"{disk.path} cannot be removed"):
            await journal.delete("bad", at(1))
        with pytest.raises(JournalError, match=f"{disk.path} cannot be removed"):
            await journal.append([opened("bad")])
        await write_past_the_lag_limit(journal)
        assert [entry.id for entry in await journal.entries(Query())] == ["good"]
        assert (await journal.entry("bad"), holders(root, "secret")) == (None, [disk.path])
        await journal.close()
        assert not check(root, VIEW, disk=disk).ok
        (root / "index.sqlite").unlink()
        journal = await start(disk=disk, **SMALL)
    disk.mend()
    events = await write(journal, "bad", "again")
    assert (await history(journal, "bad"), holders(root, "secret")) == (events, [])


@pytest.mark.parametrize("fault", ["directory", "read", "read-only", "write", "sync"])
async def test_repair_replaces_the_file_and_keeps_all_that_can_be_read(
    journal, disk, root, start, fault
):
    await journal.close()
    (repaired,) = repair(root, VIEW, disk=disk).repaired
    lost = 2 if fault in ("directory", "read") else 0
    assert (repaired.kept, repaired.lost) == (3 - lost, lost)
    assert check(root, VIEW).problems == []
    events = await history(journal := await start(), "bad")
    assert ([event.topic for event in events[:lost]], events[lost:]) == (
        [LOST] * lost,
        EVENTS[lost:],
    )
    await assert_whole(journal, events)
    await journal.delete("bad", at(1))
    assert holders(root, "secret") == list((root / "aside").iterdir()) == []


@pytest.mark.parametrize("fault", ["no permission"])
async def test_repair_leaves_alone_a_file_that_it_may_not_read(journal, disk, root, start):
    await journal.close()
    report = repair(root, VIEW, disk=disk)
    assert (report.ok, report.repaired) == (False, [])
    disk.mend()
    await assert_whole(await start())


@pytest.mark.parametrize("fault", ["directory"])
async def test_pending_events_wait_while_the_file_is_being_put_back(journal, disk):
    await write_past_the_lag_limit(journal)
    shutil.rmtree(disk.path)
    await assert_refused(journal, disk)
    disk.spare.rename(disk.path)
    await assert_whole(journal)


@pytest.mark.parametrize("fault", ["write"])
async def test_a_pending_file_that_a_crash_brings_back_undoes_nothing(journal, disk, root, start):
    await journal.close()
    (pending,) = (root / "sessions" / "pending").iterdir()
    stale = pending.read_bytes()
    await assert_whole(journal := await start())
    await journal.close()
    pending.write_bytes(stale)
    assert await history(await start(), "bad") == [*EVENTS, noted("bad", 4)]
    assert not pending.exists()


@pytest.mark.parametrize("fault", ["directory", "no permission", "read"])
async def test_an_unreadable_file_with_nothing_pending_is_refused_by_name(disk, root, start, fault):
    disk.spoil(fault)
    journal = await start(disk=disk)
    with pytest.raises(SessionDamaged, match=re.escape(str(disk.path))):
        await journal.read("bad")
    assert [p.event for p in await asyncio.wait_for(drain(journal), 5)] == [opened("good")]
    await journal.close()
    assert [problem.file for problem in check(root, VIEW, disk=disk).problems] == [str(disk.path)]
    disk.mend()
    assert check(root, VIEW).problems == []
    assert await history(await start(), "bad") == EVENTS[:2]
