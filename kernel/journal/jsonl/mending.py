"""`check` finds damage in a store, and `repair` fixes it. Both block, and need no event loop."""

import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from functools import partial
from typing import Any

from msgspec import Struct, structs

from greenroom.bus import Event

from ...errors import JournalError
from ..port import AT_ONCE, DELETED, LOST, View
from ..record import BadRecord, Codec, NewerFormat, Record, is_torn, trim
from . import lines, recovery, starting
from .disk import Disk, File, RealDisk
from .files import STRETCH_BYTES, FileFault, SessionFiles
from .layout import Layout
from .log import LogReader
from .reserve import Reserve

_RECORD_START = re.compile(rb'(?=\{"v":1,"session_id":")')
_RECORD = re.compile(rb'.*,"crc":"[0-9a-f]{8}"\}', re.DOTALL)

_Noted = dict[str, tuple[str, int, bool]]


class Problem(Struct, frozen=True):
    """A finding of `check`. Unless it is `damage`, the store handles it without `repair`."""

    file: str
    line: int | None
    session_id: str | None
    reason: str
    damage: bool = True

    def __str__(self) -> str:
        return f"{self.file}{'' if self.line is None else f', line {self.line}'}: {self.reason}"


class Repaired(Struct, frozen=True):
    """A file that was rewritten: `kept` records, and `lost` ones that are now placeholders."""

    file: str
    session_id: str | None
    kept: int
    lost: int
    original: str | None
    """The path of the original in `aside/`, or None if the file was missing."""


class Report(Struct):
    sessions: int = 0
    records: int = 0
    problems: list[Problem] = []
    repaired: list[Repaired] = []
    ok: bool = True
    """No damage was found, or all of it was repaired."""


class _Run(Struct, order=True):
    """Valid records with consecutive `seq`, and the bytes of the file that hold them."""

    first: int
    last: int
    start: int
    end: int


class _Survey(Struct):
    path: str
    session_id: str | None
    runs: list[_Run] = []
    problems: list[Problem] = []
    last: int = 0
    """The highest `seq` that the session is known to have had."""
    unusable: bool = False
    """The file cannot be read, or could not be written."""

    @property
    def damaged(self) -> bool:
        return any(problem.damage for problem in self.problems)

    def note(self, line: int | None, reason: str, *, damage: bool = True) -> None:
        self.problems.append(Problem(self.path, line, self.session_id, reason, damage))


def check(path: str | os.PathLike[str], view: View[Any], *, disk: Disk | None = None) -> Report:
    """Read every record of a store, and report its problems. A writer may be running.

    Raises:
        JournalError: There is no store at `path`, or it cannot be read.
        NewerFormat: A later version of greenroom wrote it.
    """
    files, report = _existing_store(path, view, disk), Report()
    try:
        noted = _noted(files, report)  # before the files, which a live writer only adds to
        log = LogReader(files.layout)
        report.problems += [Problem(file, line, None, why) for file, line, why in log.damage]
        for _ in _survey_all(files, noted, log, report):
            pass
    except OSError as error:
        raise JournalError(f"the store {files.layout.root} cannot be read: {error}") from error
    report.ok = not any(problem.damage for problem in report.problems)
    return report


def repair(path: str | os.PathLike[str], view: View[Any], *, disk: Disk | None = None) -> Report:
    """Rewrite each damaged file from its valid records, keeping the original; rebuild the index.

    A record keeps its `seq`, and a `journal.lost` event replaces each one that is lost.

    Raises:
        StoreLocked: Another process is writing the store.
        JournalError: There is no store at `path`, or it cannot be read or written.
        NewerFormat: A later version of greenroom wrote it.
    """
    files, report = _existing_store(path, view, disk), Report()
    layout = files.layout
    try:
        with ExitStack() as held:
            held.callback(recovery.take_store(layout))
            sound_index = not any(_index_problems(files))
            (reserve := Reserve(layout)).draw()  # the next start refills it
            _keep_damaged_log(layout, LogReader(layout), report)
            starting.start(files, reserve, repairing=True, rebuild=not sound_index).index.close()
            _repair_files(files, _noted(files, report), report)
            _rebuild_index(files)
    except (OSError, sqlite3.Error) as error:
        raise JournalError(f"the store {layout.root} cannot be repaired: {error}") from error
    return report


def _rebuild_index(files: SessionFiles[Any]) -> None:
    try:
        recovery.index_for_writing(files, rebuild=True).close()
        recovery.seal_index(files.layout, trusted=True)
    except (OSError, sqlite3.Error):  # the records are mended, and the next start makes an index
        recovery.discard_index(files.layout)


def _repair_files(files: SessionFiles[Any], noted: _Noted, report: Report) -> None:
    for survey in _survey_all(files, noted, LogReader(files.layout), report):
        if survey.unusable:
            try:
                original = _replace(files, survey)
            except PermissionError:  # the records may all be there, so discard none of them
                report.ok = False
                continue
            path = survey.path
            survey = _survey(files, path, noted.get(path, (survey.session_id, 0, True)), [])
            repaired = Repaired(path, survey.session_id, survey.last, 0, original)
            if survey.damaged:
                repaired = structs.replace(_rewrite(files, survey), original=original)
            report.repaired.append(repaired)
        elif survey.damaged:
            report.repaired.append(_rewrite(files, survey))


def _existing_store(
    path: str | os.PathLike[str], view: View[Any], disk: Disk | None
) -> SessionFiles[Any]:
    layout = Layout(path, disk or RealDisk())
    try:
        exists = layout.disk.stat(layout.sessions) is not None
    except OSError:
        exists = False
    if not exists:
        raise JournalError(f"there is no store at {layout.root}")
    recovery.check_format(layout)
    return SessionFiles(layout, view, STRETCH_BYTES)


def _index_problems(files: SessionFiles[Any]) -> Iterator[Problem]:
    path = files.layout.index
    if (index := recovery.usable_index(files, write=False, any_design=True)) is None:
        reason = "it is missing or was changed; the next start rebuilds it"
        yield Problem(path, None, None, reason, damage=False)
        return
    with closing(index):
        if not index.is_intact():
            yield Problem(path, None, None, "SQLite finds it damaged")


def _noted(files: SessionFiles[Any], report: Report) -> _Noted:
    """By path, each session's id, last `seq` and soundness, according to the index."""
    if problems := list(_index_problems(files)):
        report.problems += problems
    elif index := recovery.usable_index(files, write=False, any_design=True):
        with closing(index):
            return {files.layout.session(row[0]): row for row in index.extents()}
    return {}


def _survey_all(
    files: SessionFiles[Any],
    noted: _Noted,
    log: LogReader,
    report: Report,
) -> Iterator[_Survey]:
    layout = files.layout
    logged: dict[str, list[Record]] = {}
    for each in log.records:
        logged.setdefault(layout.session(each.record.session_id), []).append(each.record)
    waiting: dict[str, list[Record]] = {}
    for pending_file in layout.files(layout.pending):
        for each in files.read_pending(pending_file):
            waiting.setdefault(layout.session(each.record.session_id), []).append(each.record)
    for path in sorted({*layout.session_files(), *noted, *logged, *waiting}):
        recent, pending = logged.get(path, []), waiting.get(path, [])
        if any(record.topic == DELETED for record in recent):
            continue
        if pending and pending[0].topic == DELETED:
            reason = "its session is deleted, but it could not be removed"
            report.problems.append(Problem(path, None, pending[0].session_id, reason))
            report.ok = False
            continue
        recent = [*(each for each in pending if not recent or each.seq < recent[0].seq), *recent]
        known = noted.get(path, (recent[0].session_id if recent else None, 0, True))
        try:
            survey = files.isolate(path, partial(_survey, files, path, known, recent))
        except FileFault as fault:
            survey = _Survey(path, known[0], unusable=True)
            survey.note(None, f"it cannot be read: {str(fault).removeprefix(f'{path}: ')}")
        if pending:
            kept = layout.pending_file(pending[0].session_id)
            survey.note(None, f"it could not be written; its latest records are kept in {kept}")
            survey.unusable = True
        report.sessions += survey.session_id is not None
        report.records += sum(run.last - run.first + 1 for run in survey.runs) + len(recent)
        report.problems += survey.problems
        yield survey


def _survey(
    files: SessionFiles[Any], path: str, known: tuple[str | None, int, bool], recent: list[Record]
) -> _Survey:
    """Survey one file. `known` is its row of `_noted`, and `recent` its records kept elsewhere."""
    session_id, seq, sound = known
    survey = _Survey(path, session_id)
    # Recovery writes the recent records again, whatever the file has in their place.
    through = recent[0].seq - 1 if recent else None
    reached = 0
    with suppress(FileNotFoundError):
        survey.session_id = session_id or files.owner(path)
        reached = _walk(files, survey, through)
    expected = seq if through is None else through
    # Once the index has noted a loss at the end, it no longer knows the old length.
    known_short = not (sound or recent or survey.problems) and reached == seq
    if reached < expected or known_short:
        if files.disk.stat(path) is not None:
            survey.note(None, f"the records after seq {survey.last} are missing")
            survey.last = max(expected, survey.last + 1)
        elif not _deleted_meanwhile(files, path, survey.session_id):
            survey.note(None, "the file is missing")
    return survey


def _deleted_meanwhile(files: SessionFiles[Any], path: str, session_id: str | None) -> bool:
    """A live writer has the tombstone in its log until the index has dropped the session."""
    records = (each.record for each in LogReader(files.layout).records)
    if any(record.topic == DELETED and record.session_id == session_id for record in records):
        return True
    return path not in _noted(files, Report())


def _walk(files: SessionFiles[Any], survey: _Survey, through: int | None) -> int:
    """Fill in a survey from the file. Returns the last `seq` that has a line, valid or not."""
    stamp = files.disk.stat(survey.path)
    start, unsound, torn = 0, 0, 0
    with closing(files.disk.open(survey.path)) as file:
        for number, line, end, ended in lines.numbered(file, stamp.size if stamp else 0):
            if through is not None and survey.last >= through:
                return survey.last
            span, start = (start, end), end
            try:
                found = [_own_record(files, survey, line)]
            except NewerFormat as error:
                raise NewerFormat(f"{survey.path}, line {number}: {error}") from None
            except BadRecord as error:
                if not ended and is_torn(line):
                    survey.note(number, "it is torn; the next write sets it aside", damage=False)
                    torn = 1
                    break
                survey.note(number, str(error))
                found = [record for record, _ in _salvage(files, survey, line)]
                unsound += 1
            for record in found:
                if record.seq != survey.last + 1 and not unsound:
                    survey.note(
                        number, f"it has seq {record.seq} where {survey.last + 1} should be"
                    )
                unsound = 0
                _add(survey, record.seq, *span)
    reached = survey.last + unsound + torn
    survey.last += unsound
    return reached


def _add(survey: _Survey, seq: int, start: int, end: int) -> None:
    if survey.runs and (run := survey.runs[-1]).last + 1 == seq:
        run.last, run.end = seq, end
    else:
        survey.runs.append(_Run(seq, seq, start, end))
    survey.last = max(survey.last, seq)


def _own_record(files: SessionFiles[Any], survey: _Survey, line: bytes) -> Record:
    record = files.codec.parse(line)
    if record.session_id != survey.session_id:
        raise BadRecord("it belongs to another session")
    files.codec.event(record)
    return record


def _salvage(
    files: SessionFiles[Any], survey: _Survey, line: bytes
) -> Iterator[tuple[Record, bytes]]:
    """The valid records on a line. A damaged LF can join several into one line."""
    with suppress(BadRecord):
        yield _own_record(files, survey, line), trim(line)
        return
    for piece in _RECORD_START.split(line):
        if found := _RECORD.match(piece):
            with suppress(BadRecord):
                yield _own_record(files, survey, found[0]), found[0]


def _keep_damaged_log(layout: Layout, log: LogReader, report: Report) -> None:
    report.problems += [Problem(file, line, None, why) for file, line, why in log.damage]
    for path in dict.fromkeys(file for file, _, _ in log.damage):
        data = [layout.read(path) or b""]
        original = layout.set_aside(layout.log_aside, os.path.basename(path), data)
        lost = sum(file == path for file, _, _ in log.damage)
        report.repaired.append(Repaired(path, None, len(log.records), lost, original))


def _replace(files: SessionFiles[Any], survey: _Survey) -> str | None:
    """Replace an unusable file with a new one: what can be read of it, then its pending records.

    Returns where the original was moved, if there was one. Raises `PermissionError`.
    """
    layout, disk, path = files.layout, files.disk, survey.path
    stamp, folder = disk.stat(path), layout.aside_of(path)
    pending_file = survey.session_id and layout.pending_file(survey.session_id)

    def contents() -> Iterator[bytes]:
        chunk = b"\n"
        try:
            with closing(disk.open(path)) as file:
                for chunk in lines.chunks(file, 0, stamp.size if stamp else 0):
                    yield chunk
        except PermissionError:
            raise
        except OSError:
            pass  # the rest is reported as lost
        if pending_file and (pending := layout.read(pending_file)):
            yield pending if chunk.endswith(b"\n") else b"\n" + pending

    copy = layout.set_aside(folder, "replacement", contents())
    original = f"{folder}/original-{len(layout.files(folder)) + 1}.jsonl" if stamp else None
    if original:
        disk.rename(path, original)
    disk.rename(copy, path)
    disk.sync([folder, os.path.dirname(path)])
    if pending_file:
        disk.remove(pending_file)
        disk.sync([layout.pending])
    return original


def _rewrite(files: SessionFiles[Any], survey: _Survey) -> Repaired:
    layout, disk, path = files.layout, files.disk, survey.path
    if (stamp := disk.stat(path)) is None:
        return Repaired(path, survey.session_id, 0, survey.last, None)
    if survey.session_id is not None:
        disk.remove(layout.snapshot(survey.session_id))
        disk.sync([layout.snapshots])
    folder = layout.aside_of(path)
    name = f"original-{len(layout.files(folder)) + 1}.jsonl"
    lost: list[int] = []
    with closing(disk.open(path)) as file:
        original = layout.set_aside(folder, name, lines.chunks(file, 0, stamp.size))
        if survey.session_id is None:
            disk.remove(path)
            disk.sync([os.path.dirname(path)])
            return Repaired(path, None, 0, survey.last, original)
        layout.write(path, _mended(files, file, survey, lost))
    return Repaired(path, survey.session_id, survey.last - len(lost), len(lost), original)


def _mended(
    files: SessionFiles[Any], file: File, survey: _Survey, lost: list[int]
) -> Iterator[bytes]:
    """Every record once and in order, with a placeholder for each `seq` that has none."""

    def fill(until: int, at: datetime) -> Iterator[bytes]:
        for step, missing in enumerate(range(seq + 1, until + 1), 1):
            lost.append(missing)
            yield Codec.encode(
                Event(LOST, survey.session_id, None, missing, at, {}), position + step
            )

    seq, position, at, more = 0, 0, AT_ONCE, 0
    for run in sorted(survey.runs):
        for line, _, _ in lines.forwards(file, run.start, run.end):
            for record, sound in _salvage(files, survey, line):
                if seq < record.seq <= run.last and record.seq >= run.first:
                    if not seq:
                        position = max(record.position - record.seq, 0)
                    yield from fill(record.seq - 1, record.at)
                    yield sound + b"\n"
                    seq, position, at = record.seq, record.position, record.at
                    more = record.more
    # Placeholders also close an unfinished last decision, which would otherwise read as torn.
    survey.last = max(survey.last, seq + more)
    yield from fill(survey.last, at)
