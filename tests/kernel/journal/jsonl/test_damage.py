"""Files that were torn, damaged or saved by an editor: reading them, `check` and `repair`."""

import os
import shutil

import pytest

from greenroom.kernel.errors import JournalError, SessionDamaged, SessionExists, StoreLocked
from greenroom.kernel.journal import LOST, NewerFormat, Query, check, repair
from tests.kernel.journal.jsonl.stores import MoodyDisk, edit, file_of, holders, spoil
from tests.kernel.journal.notes import VIEW, at, drain, history, noted, opened, write


@pytest.fixture
async def events(start):
    """A closed store with six events and a snapshot in `a`, beside a session `b`."""
    journal = await start()
    events = await write(journal, "a", "two", "three", "four", "five", "six")
    await write(journal, "b", "fine")
    await journal.save_snapshot("a", 5, b"state")
    await journal.close()
    return events


@pytest.fixture
def path(root, events):
    return file_of(root, "a")


@pytest.fixture(params=["with the index", "without the index"])
def either_index(request, root, events):
    if request.param == "without the index":
        (root / "index.sqlite").unlink()


def damage(report):
    return [(problem.file, problem.line) for problem in report.problems if problem.damage]


async def assert_appendable(start, root, events):
    journal = await start()
    assert await history(journal, "a") == events
    assert await journal.read_back("a") == events[::-1]
    events = [*events, noted("a", len(events) + 1, "new")]
    await journal.append(events[-1:])
    await journal.close()
    (root / "index.sqlite").unlink()
    assert check(root, VIEW).ok
    assert await history(await start(), "a") == events


HARMLESS = {
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "BOM": lambda data: b"\xef\xbb\xbf" + data,
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n \r\n\n"),
    "no last LF": lambda data: data[:-1],
    "NULs for the last LF": lambda data: data[:-1] + bytes(99),
    "NULs after the last LF": lambda data: data + bytes(5000),
    "a torn new line": lambda data: data + b'{"v":1,"session_id":"a","seq":7,"at":"20',
}


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
async def test_harmless_changes_read_the_same(start, root, path, events, either_index, change):
    path.write_bytes(change(path.read_bytes()))
    assert check(root, VIEW).ok
    assert await (await start(read_only=True)).load_snapshot("a") == b"state"
    await assert_appendable(start, root, events)


async def test_a_torn_last_line_is_set_aside(start, root, path, events, either_index):
    path.write_bytes(path.read_bytes()[:-9])
    assert [p.line for p in check(root, VIEW).problems if p.file == str(path)] == [6]
    await assert_appendable(start, root, events[:-1])
    assert [each.parent.parent.name for each in holders(root, '"six"')] == ["aside"]


async def test_a_torn_decision_goes_whole(start, root):
    journal = await start()
    events = await write(journal, "a")
    await journal.append([noted("a", 2, key="k"), noted("a", 3), noted("a", 4)])
    await journal.close()
    os.truncate(path := file_of(root, "a"), path.stat().st_size - 9)
    assert await (await start(read_only=True)).find("a", "k") is None
    await assert_appendable(start, root, events)


async def test_a_damaged_session_is_readable_up_to_the_damage(start, path, events, either_index):
    spoil(path, 4)
    before = path.read_bytes()
    journal = await start()
    assert await journal.load_snapshot("a") is None
    assert await journal.read("a") == events[:3]
    assert await journal.read_back("a") == events[2::-1]
    for refused in (journal.read("a", after=3), journal.append([noted("a", 4)])):
        with pytest.raises(SessionDamaged, match=f"{path}, line 4: it holds NUL bytes"):
            await refused
    assert [bool(entry.damage) for entry in await journal.entries(Query())] == [False, True]
    await journal.append([noted("b", 3)])
    await journal.close()
    assert path.read_bytes() == before


async def test_an_append_is_refused_even_if_nothing_read_the_damage(start, path):
    journal = await start()
    spoil(path, 2)
    with pytest.raises(SessionDamaged):
        await journal.append([noted("a", 7)])


async def test_rot_that_leaves_no_trace_on_the_stamp_is_found_by_reading(start, path, events):
    status = path.stat()
    spoil(path, 3)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    journal = await start()
    assert await journal.read("a") == events[:2]
    assert "line 3" in (await journal.entry("a")).damage


async def test_records_acknowledged_as_the_damage_happened_are_kept(start, root, path, events):
    journal = await start()
    await journal.append([noted("a", 7, "late")])
    spoil(path, 2)
    await journal.close()
    assert damage(repair(root, VIEW)) == [(str(path), 2)]
    assert (await history(await start(), "a"))[2:] == [*events[2:], noted("a", 7, "late")]


@pytest.mark.parametrize("lines", [(1,), (3,), (6,), (1, 2, 5), (3, 4, 6)])
async def test_repair_keeps_each_sound_record_at_its_seq(
    start, root, path, events, either_index, lines
):
    spoil(path, *lines)
    original = path.read_bytes()
    report = check(root, VIEW)
    assert (report.ok, damage(report)) == (False, [(str(path), line) for line in lines])
    (repaired,) = repair(root, VIEW).repaired
    assert (repaired.session_id, repaired.kept, repaired.lost) == ("a", 6 - len(lines), len(lines))
    assert root.joinpath(repaired.original).read_bytes() == original
    assert check(root, VIEW).problems == repair(root, VIEW).repaired == []
    journal = await start()
    mended = await history(journal, "a")
    assert [event.seq for event in mended if event.topic == LOST] == list(lines)
    assert [e for e in mended if e.topic != LOST] == [e for e in events if e.seq not in lines]
    assert [p.event for p in await drain(journal) if p.event.session_id == "a"] == mended
    assert await journal.load_snapshot("a") is None
    await journal.close()
    await assert_appendable(start, root, mended)


LOSSLESS = {
    "junk first": lambda lines: lines.insert(0, b"not json\n"),
    "a repeat": lambda lines: lines.insert(4, lines[1]),
    "a swap": lambda lines: lines.insert(1, lines.pop(4)),
    "a lost LF": lambda lines: lines.insert(2, lines.pop(2)[:-1] + b"\0"),
    "CR for every LF": lambda lines: lines.__setitem__(
        slice(None), [line[:-1] + b"\r" for line in lines]
    ),
    "NULs before a record": lambda lines: lines.insert(3, bytes(4096)),
}


@pytest.mark.parametrize("change", LOSSLESS.values(), ids=LOSSLESS)
async def test_repair_loses_nothing_that_is_still_there(start, root, path, events, change):
    edit(path, change)
    assert not check(root, VIEW).ok
    assert [each.lost for each in repair(root, VIEW).repaired] == [0]
    await assert_appendable(start, root, events)


@pytest.mark.parametrize("gone", [slice(2, 4), slice(3, None), slice(None)])
async def test_lines_that_vanish_are_damage(start, root, path, gone):
    edit(path, lambda lines: lines.__delitem__(gone))
    with pytest.raises(SessionDamaged):
        await history(await start(read_only=True), "a")
    assert not check(root, VIEW).ok
    repair(root, VIEW)
    lost = [event.seq for event in await history(await start(), "a") if event.topic == LOST]
    assert lost == list(range(1, 7))[gone]


async def test_a_missing_file_is_never_read_as_no_session(start, root, path):
    path.unlink()
    journal = await start()
    with pytest.raises(SessionDamaged, match="missing"):
        await journal.read("a")
    await journal.close()
    assert damage(check(root, VIEW)) == damage(repair(root, VIEW)) == [(str(path), None)]
    assert await (await start()).entry("a") is None


async def test_a_file_without_one_sound_line_is_never_overwritten(start, root, path):
    path.write_bytes(b"ruined\n")
    (root / "index.sqlite").unlink()
    assert damage(check(root, VIEW)) == [(str(path), 1)]
    journal = await start()
    with pytest.raises(SessionExists):
        await journal.append([opened("a")])
    await journal.close()
    assert path.read_bytes() == b"ruined\n"


async def test_a_damaged_session_can_be_deleted(start, root, path):
    spoil(path, 1)
    journal = await start()
    await journal.delete("a", at(1))
    assert holders(root, "three") == []


@pytest.mark.parametrize("where", ["record", "store"])
async def test_a_newer_format_is_refused_and_never_repaired(start, root, path, where):
    path = path if where == "record" else root / "state" / "format.json"
    path.write_bytes(newer := path.read_bytes().replace(b'{"v":1', b'{"v":3'))
    with pytest.raises(NewerFormat, match="format 3"):
        await (await start(read_only=True)).read("a")
    for tool in (check, repair):
        with pytest.raises(NewerFormat, match="format 3"):
            tool(root, VIEW)
    assert path.read_bytes() == newer


async def test_damage_in_the_log_stops_the_start_until_it_is_repaired(start, root, tmp_path):
    journal = await start(checkpoint_seconds=3600)
    events = await write(journal, "a")
    for seq in (2, 3, 4):
        await journal.append([noted("a", seq, "secret")])
    copy = shutil.copytree(root, tmp_path / "copy")
    (segment,) = (copy / "log").iterdir()
    spoil(segment, 4)
    with pytest.raises(JournalError, match=f"{segment}, line 4 is damaged"):
        await start(copy)
    assert damage(check(copy, VIEW)) == [(str(segment), 4)]
    repair(copy, VIEW)
    mended = await history(journal := await start(copy), "a")
    assert [event.topic for event in mended] == [events[0].topic, LOST, "noted", "noted"]
    await journal.delete("a", at(1))
    assert holders(copy, "secret") == []


async def test_what_a_failed_first_commit_left_in_the_log_is_no_damage(
    start, root, tmp_path, events
):
    journal = await start(disk=(disk := MoodyDisk()), checkpoint_seconds=3600)
    disk.failing_syncs = 1
    with pytest.raises(JournalError):
        await journal.append([noted("a", 7, "failed")])
    await journal.append([noted("a", 7)])
    copy = shutil.copytree(root, tmp_path / "copy")
    min((copy / "log").iterdir()).write_bytes(bytes(99) + b"the rest of a line\n")
    assert await history(await start(copy), "a") == [*events, noted("a", 7)]


async def test_check_works_beside_a_writer_and_repair_does_not(start, root, events):
    await write(await start(), "c", "in the log")
    report = check(root, VIEW)
    assert (report.ok, report.problems, report.sessions, report.records) == (True, [], 3, 10)
    with pytest.raises(StoreLocked):
        repair(root, VIEW)


def test_a_missing_store_is_named_and_not_made(root):
    for tool in (check, repair):
        with pytest.raises(JournalError, match="there is no store at"):
            tool(root, VIEW)
    assert not root.exists()
