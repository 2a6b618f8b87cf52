"""Isolates a session whose file cannot be read or written, so that the rest of the store goes on.

A checkpoint that cannot add records to a session's file writes them to the session's *pending
file*, in `sessions/pending/`, and can then remove the log as usual. Invariants:

- A session with a pending file is marked `unusable` and refuses appends, so that file is bounded.
- Each use of the session, and each start, tries to merge the pending file into the session's file.
  It is removed only after the merged records are synced.
- A pending file that holds a tombstone means that a deleted session's file is still to be removed.
- If other files fail too, the fault is the disk's: `OSError` is raised and no session is marked.

Every function here blocks.
"""

import os
from contextlib import suppress
from functools import partial

from msgspec import structs

from greenroom.bus import Log

from ..port import DELETED, E
from .files import UNUSABLE, FileFault, SessionFiles, Stored, describe
from .layout import Layout
from .log import Logged

_log = Log(__name__)


def probe(layout: Layout, size: int) -> None:
    """Raise `OSError` unless the disk can store `size` bytes in a new file."""
    path = f"{layout.pending}/probe"
    try:
        layout.write(path, [bytes(size)])
    finally:
        for each in (path, f"{path}.new"):
            with suppress(OSError):
                layout.disk.remove(each)


def mark_unusable(entry: E, reason: str) -> Stored[E]:
    return Stored(entry, 0, UNUSABLE).damaged(reason)


def add(files: SessionFiles[E], session_id: str, after: int, lines: list[bytes]) -> None:
    """Durably put `lines` in a session's pending file, in place of any beyond `seq` `after`."""
    path = files.layout.pending_file(session_id)
    earlier = [each.line for each in files.read_pending(path) if each.record.seq <= after]
    files.layout.write(path, [b"".join([*earlier, *lines])])
    _log.error("journal.file_unusable", file=files.layout.session(session_id), pending=path)


def verify(
    files: SessionFiles[E], noted: Stored[E], through: int | None = None, *, merge: bool = False
) -> Stored[E]:
    """Like `SessionFiles.verify`, but a fault of this one file gives an `unusable` result.

    So does a pending file, unless `merge` is set and succeeds. Only the writer may set it.
    """
    layout, session_id = files.layout, noted.entry.id
    path = layout.session(session_id)
    if records := files.read_pending(layout.pending_file(session_id)):
        reason: str | None = noted.entry.damage or f"{path}: it could not be written"
        if merge:
            try:
                reason = _merge(files, records)
            except OSError as error:
                reason = describe(path, error)
        if records[0].record.topic == DELETED:
            return structs.replace(files.blank(session_id), stamp=UNUSABLE if reason else None)
        if reason:
            return mark_unusable(noted.entry, reason)
    try:
        return files.isolate(path, partial(files.verify, noted, through))
    except FileFault as fault:
        return mark_unusable(noted.entry, str(fault))


def _merge(files: SessionFiles[E], records: list[Logged]) -> str | None:
    """Apply a pending file and remove it. Returns None, or the damage that prevents it."""
    layout, first, last = files.layout, records[0].record, records[-1].record
    path, blank = layout.session(first.session_id), files.blank(first.session_id)
    if first.topic == DELETED:
        files.purge(first.session_id)
        files.disk.sync([os.path.dirname(path), layout.snapshots, layout.aside])
    elif files.verify(blank).entry.seq <= last.seq:  # a longer file was merged before a crash
        base = files.verify(blank, through=first.seq - 1)
        if base.entry.damage:
            return base.entry.damage  # a good copy may yet be put there, so leave the file alone
        files.extend(path, base, base.entry, b"".join(each.line for each in records))
        files.disk.sync([path, os.path.dirname(path)])
    files.disk.remove(layout.pending_file(first.session_id))
    files.disk.sync([layout.pending])
    return None
