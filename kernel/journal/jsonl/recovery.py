"""Opening a store: find or rebuild the index, and read the log back into a backlog.

A writer then takes an ordinary checkpoint, which rewrites from the log whatever the files hold
beyond the last one. A reader keeps the backlog in memory and writes nothing. All of this blocks.
"""

import os
import sqlite3
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial

import msgspec

from greenroom.bus import Log

from ...errors import JournalError, StoreLocked
from ..port import DELETED, E
from ..record import FORMAT_VERSION, BadRecord, Codec, NewerFormat, refuse_newer, trim
from . import pending
from .backlog import Backlog
from .files import FileFault, SessionFiles, Stored
from .index import SCHEMA_VERSION, Index, Update
from .layout import Layout
from .log import Logged, LogReader
from .reserve import is_out_of_room

_CHECKED_AFTER_A_CRASH = 32 << 20
_BATCH_FILES, _BATCH_BYTES = 500, 8 << 20
_log = Log(__name__)


def check_format(layout: Layout) -> None:
    try:
        refuse_newer(trim(layout.read(layout.format) or b""))
    except NewerFormat as error:
        raise NewerFormat(f"{layout.root}: {error}") from None


def take_store(layout: Layout) -> Callable[[], None]:
    """Lock a store for writing, making it if need be. Returns what releases it."""
    check_format(layout)
    layout.make_root()
    try:
        release = layout.disk.lock(layout.lock)
    except BlockingIOError:
        raise StoreLocked(
            f"another process is writing the store {layout.root}; stop it, or use another store"
        ) from None
    try:
        layout.make_folders()
        if layout.disk.stat(layout.format) is None:
            layout.write(layout.format, [b'{"v":%d}\n' % FORMAT_VERSION])
    except BaseException:
        release()
        raise
    return release


def seal_index(layout: Layout, *, trusted: bool) -> None:
    """Record the closed index's stamp, so that the next start can tell if it was modified."""
    stamp = layout.disk.stat(layout.index) if trusted else "damaged"
    layout.write(layout.seal, [msgspec.json.encode(stamp)])


def _design(files: SessionFiles[E]) -> str:
    fields = ",".join(files.view.entry_type.__struct_fields__)
    return f"{SCHEMA_VERSION}/{files.stretch_bytes}/{fields}"


def usable_index(
    files: SessionFiles[E], *, write: bool, any_design: bool = False
) -> Index[E] | None:
    """The store's index, unless it is missing, was modified or was made for another view."""
    layout, index = files.layout, None
    try:
        stamp, seal = layout.disk.stat(layout.index), layout.read(layout.seal)
    except OSError:
        return None
    if seal not in (None, msgspec.json.encode(stamp)):
        return None
    try:
        index = Index(layout.disk.connect(layout.index, write=write), files.view.entry_type)
        doubt = write and seal is None and (stamp is None or stamp.size < _CHECKED_AFTER_A_CRASH)
        design = index.meta("design")
        fits = design is not None if any_design else design == _design(files)
        if fits and (not doubt or index.is_intact()):
            return index
    except sqlite3.DatabaseError as error:
        if write and is_out_of_room(error):  # the index is sound, and a new one would need more
            if index is not None:
                index.close()
            raise
    if index is not None:
        index.close()
    return None


def discard_index(layout: Layout) -> None:
    for suffix in ("-wal", "-shm", ""):
        layout.remove(layout.index + suffix)
    layout.disk.sync([layout.root])


def index_for_writing(files: SessionFiles[E], *, rebuild: bool = False) -> Index[E]:
    layout, disk = files.layout, files.disk
    index = None if rebuild else usable_index(files, write=True)
    if fresh := index is None:
        discard_index(layout)
    index = index or Index(disk.connect(layout.index, write=True), files.view.entry_type)
    try:
        if disk.stat(layout.seal) is not None:
            layout.remove(layout.seal)
            disk.sync([layout.state])
        if fresh:
            _rebuild(files, index)
    except BaseException:
        index.close()
        raise
    return index


def index_for_reading(files: SessionFiles[E]) -> Index[E]:
    """The store's index, or one rebuilt in memory."""
    return usable_index(files, write=False) or index_in_memory(files, write=False)


def index_in_memory(files: SessionFiles[E], *, write: bool) -> Index[E]:
    # A shared cache has no limit on its size, but refuses readers during a write. `memdb` makes
    # them wait.
    kind = "vfs=memdb" if write else "mode=memory&cache=shared"
    index = _connect_in_memory(files, f"file:/{os.urandom(16).hex()}?{kind}")
    try:
        _rebuild(files, index)
    except BaseException:
        index.close()
        raise
    return index


def _connect_in_memory(files: SessionFiles[E], uri: str) -> Index[E]:
    connection = sqlite3.connect(uri, 60, isolation_level=None, check_same_thread=False, uri=True)
    return Index(connection, files.view.entry_type, memory_uri=uri)


def connect_again(files: SessionFiles[E], index: Index[E]) -> Index[E]:
    """Another connection to `index`, for reading."""
    if index.memory_uri:
        return _connect_in_memory(files, index.memory_uri)
    return Index(files.disk.connect(files.layout.index), files.view.entry_type)


def _rebuild(files: SessionFiles[E], index: Index[E]) -> None:
    """Commits in batches, since one transaction would need room for the index twice.

    The design is noted last, so nobody uses an index that is half built.
    """
    highest = 0
    with index.writing(files.disk):
        index.create()
    for batch in _verify_files(files):
        with index.writing(files.disk):
            index.put([Update(stored) for stored in batch])
        highest = max([highest, *(stored.reach for stored in batch)])
    with index.writing(files.disk):
        _finish_rebuild(files, index, highest)


def _verify_files(files: SessionFiles[E]) -> Iterator[list[Stored[E]]]:
    batch, size = [], 0
    for path in files.layout.session_files():
        try:
            if stored := files.isolate(path, partial(_verify_file, files, path)):
                batch.append(stored)
                size += stored.size
        except FileFault:
            _log.error("journal.file_skipped", file=path)
        if len(batch) >= _BATCH_FILES or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _finish_rebuild(files: SessionFiles[E], index: Index[E], highest: int) -> None:
    layout = files.layout
    for path in layout.files(layout.tombstones):
        for line in filter(trim, (layout.read(path) or b"").split(b"\n")):
            try:
                position = Codec.parse(line).position
            except BadRecord:
                _log.warning("journal.tombstone_damaged", file=path)
                continue
            index.add_tombstones([(position, line)])
            highest = max(highest, position + len(line))
    # A subscriber may be past records that are now lost, and must not miss the next ones.
    for path in layout.files(layout.cursors, ".json"):
        with suppress(msgspec.DecodeError):
            cursor = msgspec.json.decode(layout.read(path) or b"", type=dict[int, int])
            highest = max([highest, *cursor.values()])
    index.note(design=_design(files), covered=0, highest=highest, checkpoints=0, unscrubbed=0)


def _verify_file(files: SessionFiles[E], path: str) -> Stored[E] | None:
    with suppress(FileNotFoundError):  # a live writer may have deleted it
        if (session_id := files.owner(path)) is None:
            _log.warning("journal.file_unreadable", file=path)
        elif (stored := files.verify(files.blank(session_id))).exists:
            return stored
    return None


def refuse_damage(log: LogReader) -> None:
    for path, line, reason in log.damage:
        raise JournalError(f"{path}, line {line} is damaged: {reason}; run `greenroom repair`")


def load_backlog(files: SessionFiles[E], index: Index[E], log: LogReader) -> Backlog[E]:
    """The log's records beyond the index's checkpoint. The log must have been read first."""
    with index.snapshot():
        covered, highest = index.meta("covered"), index.meta("highest")
        records = [each for each in log.records if each.record.position > covered]
        bases = find_bases(files, index, records)
    backlog: Backlog[E] = Backlog(records[0].record.position - 1 if records else covered or highest)
    backlog.highest = max(backlog.highest, highest)
    backlog.replay(files, records, bases)
    return backlog


def find_bases(
    files: SessionFiles[E], index: Index[E], records: list[Logged], known: Collection[str] = ()
) -> dict[str, Stored[E]]:
    """For each session in `records`, its file as it was before them."""
    spans: dict[str, tuple[int, int]] = {}
    bases: dict[str, Stored[E]] = {}
    for logged in records:
        session_id, seq = logged.record.session_id, logged.record.seq
        if logged.record.topic == DELETED:
            bases[session_id] = files.blank(session_id)
        spans[session_id] = (spans.get(session_id, (seq,))[0], seq)
    for session_id, (first, last) in spans.items():
        if session_id in bases or session_id in known:
            continue
        stored = index.get(session_id) or files.blank(session_id)
        if not files.is_unchanged(stored):
            stored = pending.verify(files, stored)
        sound_base = stored.entry.seq == first - 1 and not stored.entry.damage
        if not sound_base and (stored.entry.seq <= last or stored.entry.damage):
            stored = pending.verify(files, stored, through=first - 1)
        bases[session_id] = stored
    return bases
