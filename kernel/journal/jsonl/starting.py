"""A writer's start: getting an index to write to, and emptying the log into the files.

No derived file keeps a store from starting. An index that fails is rebuilt, and one that cannot be
rebuilt on the disk is kept in memory until the next start. All of this blocks.
"""

import sqlite3
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Generic

import msgspec
from msgspec import Struct

from greenroom.bus import Log, failure_fields

from ..port import E
from . import recovery
from .backlog import Backlog
from .checkpoint import merge_pending, scrub, write_cut
from .files import SessionFiles
from .index import Index
from .log import LogReader, remove_segments
from .reserve import Reserve, is_out_of_room

_log = Log(__name__)


class Started(Struct, Generic[E]):
    index: Index[E]
    backlog: Backlog[E]
    segments: list[str] = []
    """The log's files, if there was no room to empty it."""


def start(
    files: SessionFiles[E], reserve: Reserve, *, repairing: bool = False, rebuild: bool = False
) -> Started[E]:
    """Recover a store that is locked. The caller closes the index.

    With `repairing`, a damaged log gives up its sound records, and the log is always emptied.
    """

    def attempt(get_index: Callable[[], Index[E]]) -> Started[E]:
        log = LogReader(files.layout)
        if not repairing:
            recovery.refuse_damage(log)
        index = get_index()
        try:
            return _recover(files, index, log, may_postpone=not repairing)
        except BaseException:
            index.close()
            raise

    for _ in range(2):
        try:
            return attempt(partial(recovery.index_for_writing, files, rebuild=rebuild))
        except (OSError, sqlite3.DatabaseError, msgspec.DecodeError) as error:
            if is_out_of_room(error):
                reserve.draw()
            elif isinstance(error, OSError):
                raise
            else:
                rebuild = True
            failure = failure_fields(error)
    _log.error("journal.index_in_memory", store=files.layout.root, **failure)
    recovery.discard_index(files.layout)
    return attempt(partial(recovery.index_in_memory, files, write=True))


def _recover(
    files: SessionFiles[E], index: Index[E], log: LogReader, *, may_postpone: bool
) -> Started[E]:
    layout = files.layout
    log.restate()
    backlog = recovery.load_backlog(files, index, log)
    backlog.end = backlog.highest
    try:
        write_cut(files, index, backlog.cut())
    except (OSError, sqlite3.Error) as error:
        # Pending files are merged only after a checkpoint, and may hold the highest position.
        can_wait = may_postpone and backlog.lines and not layout.files(layout.pending)
        if not (can_wait and is_out_of_room(error)):
            raise
        _log.warning("journal.checkpoint_failed", **failure_fields(error))
        for tail in backlog.tails.values():
            tail.being_written = False
        return Started(index, backlog, log.segments)  # so that sessions can be read and deleted
    for draft in layout.files(layout.log, ".new"):
        layout.disk.remove(draft)
    remove_segments(layout, log.segments)
    layout.disk.sync([layout.log])  # a killed process may have removed a segment and not synced
    merge_pending(files, index)
    with suppress(sqlite3.OperationalError):  # it stays noted, and the checkpointer tries again
        scrub(files, index)
    return Started(index, Backlog(max(backlog.end, int(index.meta("highest")))))
