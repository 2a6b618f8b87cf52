"""The store on a real disk: layout, failures, limits, copies and deletion."""

import asyncio
import json
import os
import shutil
import stat
import threading
import tracemalloc
from contextlib import suppress

import pytest

from greenroom.kernel.errors import JournalError, StoreLocked
from greenroom.kernel.journal import JsonlJournal, Query, check, repair, replay
from tests.kernel.journal.conformance import ODD_IDS, found, listed
from tests.kernel.journal.jsonl.stores import MoodyDisk, file_of, holders, spoil
from tests.kernel.journal.notes import VIEW, at, drain, history, marked, noted, opened, write


async def test_files_are_private_distinct_and_inside_the_store(start, root, tmp_path):
    journal = await start(checkpoint_bytes=1000)
    for name in ODD_IDS:
        await write(journal, name, "word")
        await journal.save_snapshot(name, 1, b"state")
        await journal.save_cursor(name, {})
    assert {stat.S_IMODE(p.stat().st_mode) for p in (root, root / "index.sqlite-wal")} == {
        0o700,
        0o600,
    }
    await journal.close()
    assert list(tmp_path.iterdir()) == [root]
    assert not any(path.stat().st_mode & 0o077 for path in root.rglob("*"))
    names = {path.name.casefold() for path in root.glob("sessions/*/*")}
    assert len(names) == len(ODD_IDS)
    assert max(len(name.encode()) for name in names) < 100


async def test_a_clean_stop_leaves_plain_json_no_log_and_no_threads(start, root):
    threads = set(threading.enumerate())
    journal = await start()
    await write(journal, "a", "one\u2028two")
    await journal.close()
    lines = file_of(root, "a").read_bytes().splitlines()
    assert [json.loads(line)["data"].get("text") for line in lines] == [None, "one\u2028two"]
    assert list((root / "log").iterdir()) == []
    assert set(threading.enumerate()) <= threads


async def test_a_second_writer_is_refused_until_the_first_closes(start):
    first = await start()
    with pytest.raises(StoreLocked):
        await start()
    await first.close()
    await start()


async def test_a_path_that_is_no_folder_is_a_clear_error(start, root):
    root.write_text("a file")
    for read_only in (False, True):
        with pytest.raises(JournalError, match=str(root)):
            await start(read_only=read_only)


async def test_a_cancelled_open_releases_the_store(start, root):
    opening = asyncio.ensure_future(JsonlJournal(root, VIEW).open())
    await asyncio.sleep(0)
    opening.cancel()
    await asyncio.wait([opening])
    assert await (await start()).entries(Query()) == []


async def test_one_sync_covers_many_sessions_and_decisions(start):
    journal = await start(disk=(disk := MoodyDisk()))
    disk.synced.clear()
    await asyncio.gather(*(write(journal, f"s{n}", "a", "b") for n in range(200)))
    assert len(disk.synced) == 1


async def test_a_disk_that_fills_mid_record_fails_the_call_and_then_recovers(start, root):
    journal = await start(disk=(disk := MoodyDisk()))
    events = await write(journal, "a", "before")
    disk.full = ["/log/"]
    for stored in [journal.append([noted("a", seq, "lost")]) for seq in (3, 4)]:
        with pytest.raises(JournalError, match=r"No space left.*same key is safe"):
            await stored
    assert await history(journal, "a") == events
    disk.full = []
    events.append(noted("a", 3, "after"))
    await journal.append(events[-1:])
    assert await history(await start(read_only=True), "a") == events
    await journal.close()
    assert check(root, VIEW).problems == holders(root, "lost") == []


async def test_a_segment_whose_sync_failed_is_never_synced_again(start):
    journal = await start(disk=(disk := MoodyDisk()))
    await write(journal, "a")
    disk.failing_syncs = 1
    with pytest.raises(JournalError):
        await journal.append([noted("a", 2)])
    await journal.append([noted("a", 2)])
    assert disk.synced[-3] == disk.synced[-2] != disk.synced[-1]


async def test_failing_checkpoints_fail_writers_at_the_limit_and_lose_nothing(start, root):
    journal = await start(disk=(disk := MoodyDisk()), checkpoint_bytes=2000, lag_bytes=4000)
    disk.full = ["/sessions/"]
    events = await write(journal, "a")
    with pytest.raises(JournalError, match="No space left"):
        for seq in range(2, 99):
            await journal.append([noted("a", seq)])
            events.append(noted("a", seq))
    assert await history(journal, "a") == events
    disk.full = []
    await journal.append([noted("a", seq)])
    await journal.close()
    assert check(root, VIEW).problems == []
    assert await history(await start(), "a") == [*events, noted("a", seq)]


@pytest.mark.parametrize("sessions", [600, pytest.param(20_000, marks=pytest.mark.slow)])
async def test_writers_wait_for_a_slow_checkpoint_and_then_go_on(start, sessions):
    async def create(names):
        for name in names:
            await journal.append([opened(f"s{name}")])
            made.append(name)

    disk, made = MoodyDisk(), []
    journal = await start(disk=disk, checkpoint_bytes=sessions * 50, lag_bytes=sessions * 200)
    disk.checkpoints_may_end.clear()
    writers = asyncio.gather(*(create(range(n, sessions, 50)) for n in range(50)))
    await asyncio.wait([writers], timeout=0.5)
    assert len(made) < sessions / 3
    assert await history(journal, "s0") == [opened("s0")]
    disk.checkpoints_may_end.set()
    await writers
    assert len(await journal.entries(Query(limit=sessions + 1))) == sessions


@pytest.mark.parametrize("megabytes", [40, pytest.param(400, marks=pytest.mark.slow)])
async def test_a_huge_session_is_verified_and_read_in_bounded_memory(start, root, megabytes):
    journal = await start()
    await journal.append([opened("a")])
    for seq in range(2, megabytes * 4):
        await journal.append([noted("a", seq, "x" * 250_000)])
    await journal.close()
    (root / "index.sqlite").unlink()
    tracemalloc.start()
    try:
        journal = await start()
        assert sum([1 async for _ in replay(journal, "a")]) == seq
        assert (await journal.read_back("a"))[0].seq == seq
        assert check(root, VIEW).records == seq
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


async def test_a_page_of_a_long_session_reads_little_of_its_file(start, root):
    journal = await start()
    events = [opened("a"), *(noted("a", seq, "x" * 200, key=str(seq)) for seq in range(2, 30_000))]
    await journal.append(events)
    await journal.save_snapshot("a", 29_000, b"state")
    await journal.close()
    journal = await start(disk=(disk := MoodyDisk()), checkpoint_seconds=3600)
    assert await journal.load_snapshot("a") == b"state"
    assert await journal.find("a", "777") == 777
    assert await journal.read("a", after=17_000, limit=9) == events[17_000:17_009]
    assert await journal.read_back("a", before=9000, limit=2) == [events[8998], events[8997]]
    await journal.append([noted("a", 30_000)])
    assert disk.bytes_read < file_of(root, "a").stat().st_size / 20


async def test_a_start_and_a_list_read_no_session_file(start):
    journal = await start()
    await asyncio.gather(*(write(journal, f"s{n}", "word") for n in range(50)))
    await journal.close()
    journal = await start(disk=(disk := MoodyDisk()), checkpoint_seconds=3600)
    assert len(await listed(journal, top_level=True, archived=False)) == 50
    assert disk.bytes_read < 100


async def test_a_short_run_leaves_its_words_indexed_for_readers(start):
    await write(journal := await start(), "a", "parcel " * 999)
    await journal.close()
    reader = await start(read_only=True, disk=(disk := MoodyDisk()))
    assert await found(reader, "parcel") == ["a"]
    assert disk.bytes_read < 100


async def populate(journal):
    await write(journal, "root", "parcel", time=2)
    await journal.append([opened("child", "root"), noted("child", 2, "late", key="k")])
    await journal.append([marked("child", 3, wake_at=at(5))])
    for n in range(150):
        await write(journal, f"s{n}", "filler " * 40)
    return await summary(journal)


async def summary(journal):
    return [
        await journal.entries(Query(limit=999)),
        await history(journal, "child"),
        await found(journal, "parcel"),
        await journal.find("child", "k"),
        await journal.due((at(0), ""), 9),
        await drain(journal, limit=999),
    ]


@pytest.mark.parametrize("read_only", [False, True])
async def test_a_copy_of_the_sessions_folder_opens_whole(start, root, tmp_path, read_only):
    expected = await populate(journal := await start())
    await journal.close()
    shutil.copytree(root / "sessions", tmp_path / "copy" / "sessions", copy_function=shutil.copy)
    assert await summary(await start(tmp_path / "copy", read_only=read_only)) == expected


INDEX_DAMAGE = {
    "empty": lambda data: b"",
    "junk": lambda data: b"junk" * 5000,
    "cut short": lambda data: data[: len(data) // 2],
    "later pages zeroed": lambda data: data[:12288].ljust(len(data), b"\0"),
}


@pytest.mark.parametrize("crashed", [False, True])
@pytest.mark.parametrize("change", INDEX_DAMAGE.values(), ids=INDEX_DAMAGE)
async def test_a_damaged_index_is_rebuilt(start, root, change, crashed):
    expected = await populate(journal := await start())
    await journal.close()
    (root / "index.sqlite").write_bytes(change((root / "index.sqlite").read_bytes()))
    if crashed:
        (root / "state" / "index.json").unlink()
    assert await summary(await start()) == expected


async def test_index_damage_that_shows_only_later_is_named_and_mended_by_a_restart(start, root):
    expected = await populate(journal := await start())
    await journal.close()
    status = (index := root / "index.sqlite").stat()
    index.write_bytes(index.read_bytes().replace(b'{"id":"root"', b'!"id":"root"'))
    os.utime(index, ns=(status.st_atime_ns, status.st_mtime_ns))
    journal = await start()
    with pytest.raises(JournalError, match="a restart rebuilds it"):
        await journal.entry("root")
    await journal.close()
    assert await summary(await start()) == expected


async def test_a_session_file_copied_in_from_another_store_is_adopted(start, root, tmp_path):
    other = await start(tmp_path / "other")
    events = await write(other, "a", "word " * 999, "more")
    await other.close()
    journal = await start()
    shutil.copytree(tmp_path / "other" / "sessions", root / "sessions", dirs_exist_ok=True)
    await journal.append([noted("a", 4)])
    await journal.close()
    assert [p.event for p in await drain(await start())] == [*events, noted("a", 4)]


async def test_a_running_store_is_backed_up_log_first(start, root, tmp_path):
    async def converse(name):
        await write(journal, name)
        while not copied.done():
            await journal.append([noted(name, acknowledged.get(name, 1) + 1)])
            acknowledged[name] = acknowledged.get(name, 1) + 1

    def back_up(target):
        floor = dict(acknowledged)
        for folder in ("log", "sessions", "state"):
            with suppress(shutil.Error):  # a segment may go before its turn
                shutil.copytree(root / folder, target / folder)
        return target, floor

    journal, acknowledged = await start(checkpoint_bytes=9000), {}
    copies = asyncio.to_thread(lambda: [back_up(tmp_path / str(n)) for n in range(12)])
    copied = asyncio.ensure_future(copies)
    await asyncio.gather(*(converse(f"s{n}") for n in range(5)))
    for target, floor in await copied:
        restored = await start(target)
        for name, seq in floor.items():
            assert len(await history(restored, name)) >= seq


async def test_no_byte_of_a_deleted_tree_is_left_anywhere(start, root):
    async def grow(journal, name, word, *ancestors):
        await write(journal, name, *(f"{word}{n} text" for n in range(9)), ancestors=ancestors)
        await journal.append([noted(name, 11, key=word), marked(name, 12, metadata={word: word})])
        await journal.save_snapshot(name, 12, word.encode())

    journal = await start(checkpoint_bytes=20_000)
    await grow(journal, "root", "zanzibar")
    for n in range(120):
        await (grow(journal, f"c{n}", "zanzibar", "root") if n % 3 else grow(journal, f"{n}", "ok"))
        if n % 40 == 0:
            await journal.search("text", 1)
    await journal.close()
    spoil(file_of(root, "c1"), 3)
    repair(root, VIEW)
    journal = await start(checkpoint_seconds=3600)
    await drain(journal, limit=999)
    assert len(await journal.search("zanzibar3", 999)) == 81
    await journal.append([noted("root", 13, "zanzibar, still in the log")])
    reader = await start(read_only=True)
    places = {path.relative_to(root).parts[0] for path in holders(root, "anzibar")}
    assert places >= {"sessions", "log", "snapshots", "aside", "index.sqlite"}
    assert len(await journal.delete("root", at(1))) == 81
    assert holders(root, "anzibar") == []
    assert len(await journal.search("ok3", 999)) == len(await listed(reader)) == 40


async def test_a_purge_that_fails_is_finished_later(start, root):
    journal = await start(disk=(disk := MoodyDisk()))
    await write(journal, "a", "secret")
    disk.full = ["/state/"]
    with pytest.raises(JournalError, match="deleted, but its content is not yet purged"):
        await journal.delete("a", at(1))
    assert await journal.entry("a") is None
    disk.full = []
    events = await write(journal, "a", "again")
    assert await history(journal, "a") == events
    assert holders(root, "secret") == []
