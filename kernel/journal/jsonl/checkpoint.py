"""Checkpoints: moving the backlog into the session files and the index, so the log can be removed.

The order is files, their sync, the index, and only then the log. A checkpoint that fails or is
interrupted is retried: it rewrites each file from where the last one left it, so no byte depends on
a sync that once failed. For a file that fails while the disk works, see `pending.py`.
"""

import asyncio
import os
from bisect import bisect_left
from contextlib import suppress
from functools import partial
from typing import Generic

from greenroom.bus import Log, failure_fields

from ...errors import JournalError
from ..port import E
from ..record import Codec
from . import pending
from .backlog import Cut, Tail
from .files import FileFault, SessionFiles, Stored
from .index import Index, Update
from .log import LogWriter, remove_segments
from .reserve import is_out_of_room
from .store import Store

_log = Log(__name__)


def write_cut(files: SessionFiles[E], index: Index[E], cut: Cut[E]) -> dict[str, Stored[E]]:
    """Write and sync a cut, and return the new state of each session's file. It blocks."""
    layout = files.layout
    deleted = [session_id for session_id, tail in cut.tails.items() if tail.deleted]
    for _, line in cut.tombstones:
        _purge(files, line)
    if cut.tombstones:
        path = f"{layout.tombstones}/{cut.tombstones[0][0]:016d}.jsonl"
        layout.write(path, [b"".join(line for _, line in cut.tombstones)])
    folders = {layout.pending}  # a merge may have removed a file there, and failed to sync
    if deleted:
        layout.remove_folder(layout.log_aside)
        folders |= {layout.snapshots, layout.aside}
        folders |= {os.path.dirname(layout.session(session_id)) for session_id in deleted}
    changed = {layout.session(name): tail for name, tail in cut.tails.items() if tail.lines}
    try:
        updates = [_extend(files, path, tail) for path, tail in changed.items()]
        written = [path for path, tail in changed.items() if not tail.stored.unusable]
        files.disk.sync([*written, *sorted({*folders, *map(os.path.dirname, written)})])
    except OSError:
        # A shared sync does not say which file failed, so write and sync each on its own.
        updates = [_extend_alone(files, path, tail) for path, tail in changed.items()]
        files.disk.sync(sorted(folders))
    for tail in cut.tails.values():
        if not (tail.deleted or tail.lines) and tail.stored.exists and tail.stored.keys is not None:
            updates.append(Update(tail.stored))
    with index.writing(files.disk):
        index.put(updates)
        index.add_tombstones(cut.tombstones)
        if deleted:
            index.remove(deleted)
            index.note(unscrubbed=1)
        # The count makes every checkpoint a real write, whose sync covers any earlier commit
        # that a killed process left unsynced.
        index.note(covered=cut.end, highest=cut.highest, checkpoints=index.meta("checkpoints") + 1)
    return {
        u.stored.entry.id: Stored(u.stored.entry, u.stored.size, u.stored.stamp) for u in updates
    }


def _purge(files: SessionFiles[E], tombstone: bytes) -> None:
    """Remove a deleted session's files. If that fails, its pending file keeps the tombstone."""
    layout, session_id = files.layout, Codec.parse(tombstone).session_id
    path, pending_file = layout.session(session_id), layout.pending_file(session_id)
    try:
        files.isolate(path, partial(files.purge, session_id), partial(pending.probe, layout, 1))
    except FileFault:
        pending.add(files, session_id, 0, [tombstone])
    else:
        for each in (pending_file, f"{pending_file}.new"):
            files.disk.remove(each)


def _extend(files: SessionFiles[E], path: str, tail: Tail[E]) -> Update:
    stored = tail.stored
    if stored.unusable:
        return _add_to_pending(files, tail, stored.entry.damage or f"{path}: it cannot be written")
    if files.disk.stat(path) != stored.stamp:
        stored = files.verify(stored, through=tail.base)
    assert tail.entry is not None
    stored = files.extend(path, stored, tail.entry, b"".join(tail.lines))
    return Update(stored, tail.keys, _runs(files, tail.positions, tail.base), tail.texts)


def _extend_alone(files: SessionFiles[E], path: str, tail: Tail[E]) -> Update:
    def write_and_sync() -> Update:
        update = _extend(files, path, tail)
        if not update.stored.unusable:
            files.disk.sync([path, os.path.dirname(path)])
        return update

    probe = partial(pending.probe, files.layout, sum(map(len, tail.lines)))
    try:
        return files.isolate(path, write_and_sync, probe)
    except FileFault as fault:
        return _add_to_pending(files, tail, str(fault))


def _add_to_pending(files: SessionFiles[E], tail: Tail[E], reason: str) -> Update:
    assert tail.entry is not None
    pending.add(files, tail.entry.id, tail.base, tail.lines)
    stored = pending.mark_unusable(tail.entry, reason)
    return Update(stored, tail.keys, _runs(files, tail.positions, tail.base), tail.texts)


def _runs(files: SessionFiles[E], positions: list[int], base: int) -> dict[int, int]:
    """The first `seq` in each stretch of the feed, for records that follow `seq` `base`."""
    runs, count, size = {}, 0, files.stretch_bytes
    while count < len(positions):
        stretch = positions[count] // size
        runs[stretch] = base + count + 1
        count = bisect_left(positions, (stretch + 1) * size)
    return runs


def merge_pending(files: SessionFiles[E], index: Index[E]) -> None:
    """Try to merge every pending file, and record the outcome in the index. It blocks."""
    for path in files.layout.files(files.layout.pending):
        if not (records := [each.record for each in files.read_pending(path)]):
            continue
        session_id, reach = records[0].session_id, records[-1].position
        stored = pending.verify(files, index.get(session_id) or files.blank(session_id), merge=True)
        runs = _runs(files, [record.position for record in records], records[0].seq - 1)
        with index.writing(files.disk):
            if stored.exists:
                index.put([Update(stored, runs=runs)])
            elif index.get(session_id):  # a rebuild has indexed a deleted session's file
                index.remove([session_id])
                index.note(unscrubbed=1)
            index.note(highest=max(index.meta("highest"), reach, stored.reach))


def scrub(files: SessionFiles[E], index: Index[E]) -> None:
    """Erase what deleted sessions have left in the index's file. It blocks."""
    if index.meta("unscrubbed"):
        index.scrub()
        with index.writing(files.disk):
            index.note(unscrubbed=0)


class Checkpointer(Generic[E]):
    """Takes a checkpoint when the backlog is `size` bytes or `seconds` old, and when asked."""

    def __init__(
        self, store: Store[E], log: LogWriter, size: int, seconds: float, old_segments: list[str]
    ) -> None:
        self.between_commits = asyncio.Lock()
        self._store = store
        self._log = log
        self._size = size
        self._seconds = seconds
        self._old_segments = old_segments
        self._unscrubbed = bool(store.point(lambda index: index.meta("unscrubbed")))
        self._asleep = False
        self._stopping = False
        self._wakeup = asyncio.Event()

    def notice(self) -> None:
        """Call when the backlog has grown, to start a checkpoint if one is due."""
        if self._asleep or self._store.backlog.weight >= self._size:
            self._wakeup.set()

    def stop(self) -> None:
        self._stopping = True
        self._wakeup.set()

    async def run(self) -> None:
        backlog = self._store.backlog
        while not self._stopping:
            self._asleep = not (self._has_work() or self._unscrubbed)
            if self._asleep:
                await self._wait(None)
                continue
            if backlog.weight < self._size:
                await self._wait(self._seconds)
            try:
                await self._round()
            except Exception as error:
                _log.warning("journal.checkpoint_failed", **failure_fields(error))
                await self._wait(self._seconds)

    async def _round(self) -> None:
        await self.take()
        await self._scrub()
        if not self._store.reserve.is_whole:
            await self._store.blocking(self._store.reserve.refill)

    async def purge(self) -> None:
        """Take a checkpoint and finish its deletions. If the disk is full, draw on the reserve."""
        try:
            await self._round()
        except JournalError as error:
            if not is_out_of_room(error.__cause__):
                raise
            await self._store.blocking(self._store.reserve.draw)
            await self._round()

    async def _wait(self, seconds: float | None) -> None:
        if self._stopping:
            return
        self._wakeup.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._wakeup.wait()

    def _has_work(self) -> bool:
        return bool(self._store.backlog.tails or self._old_segments)

    async def make_room(self, limit: int) -> None:
        """Return once the backlog is smaller than `limit`, or raise `JournalError`."""
        async with self._store.writing:
            if self._store.backlog.weight >= limit:
                await self._take()

    async def take(self) -> None:
        """Store all that is acknowledged by now, or raise `JournalError`."""
        async with self._store.writing:
            await self._take()

    async def _take(self) -> None:
        store, backlog = self._store, self._store.backlog
        async with self.between_commits:
            self._old_segments += self._log.rotate()
            cut = backlog.cut()
        try:
            if cut.tombstones:
                async with store.saving_snapshot:
                    pass  # a snapshot that was being saved is now on disk, where the purge finds it
            if cut.tails:
                written = await store.blocking(partial(write_cut, store.files, store.index, cut))
                backlog.trim(cut, written)
                self._unscrubbed |= bool(cut.tombstones)
            self._log.may_pad = True
        except JournalError:
            self._log.may_pad = False
            raise
        finally:
            for tail in backlog.tails.values():
                tail.being_written = False
        if self._old_segments:
            await store.blocking(partial(remove_segments, store.layout, self._old_segments))
            self._old_segments = []
        for session_id, tail in cut.tails.items():
            if tail.deleted:
                del backlog.tails[session_id]

    async def _scrub(self) -> None:
        """Clear the index of the sessions that checkpoints have purged."""
        if self._unscrubbed:
            async with self._store.writing:
                await self._store.blocking(partial(scrub, self._store.files, self._store.index))
                self._unscrubbed = False
