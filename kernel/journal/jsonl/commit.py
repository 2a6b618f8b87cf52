"""The commit path: `append` and `delete`, from the call to the acknowledgement.

`append` validates, folds and encodes a decision at once, against the session's `head`: its entry
including unsynced records. One task then writes all that is queued and syncs once. If that fails,
everything queued fails, and every head is reset to the last acknowledged entry.

An append that cannot be validated at once is *parked*, with that session's later appends behind it,
until the file is verified, the deletion is over or the earlier appends have succeeded or failed.
So is a long one, while `long_decision.py` encodes it.
"""

import asyncio
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import Generic

from msgspec import Struct, structs

from greenroom.bus import Event, Log, failure_fields

from ...errors import JournalError, SessionDamaged, SessionExists, SessionNotFound
from ..port import DELETED, Deleted, E, partition_of
from ..record import LongRecord
from .backlog import Tail
from .checkpoint import Checkpointer
from .files import Stored
from .log import LogWriter
from .long_decision import LONGEST_LINE, MOST_EVENTS, Encoded, encode_ahead
from .store import Store

_QUIET_ITERATIONS = 4
_LONGEST_WAIT = 24
_FULL_BATCH = 64
_log = Log(__name__)

_Parked = list[tuple[Sequence[Event], asyncio.Future[None]]]


class _Decision(Struct, Generic[E]):
    """Records of one session that are stored atomically. Without `entry`, a tombstone."""

    tail: Tail[E]
    entry: E | None
    lines: list[bytes]
    positions: list[int]
    keys: dict[str, int] | None
    done: asyncio.Future[None]
    texts: Sequence[str] = ()


class _NotYet(Exception):
    """The append must wait for the session whose id is the argument."""


def damaged(stored: Stored[E]) -> SessionDamaged:
    """The error for a session whose entry has `damage`."""
    name, damage = f"session {stored.entry.id!r}", stored.entry.damage
    if stored.unusable:
        return SessionDamaged(
            f"the file of {name} cannot be used ({damage}); mend it, or run `greenroom repair`"
        )
    return SessionDamaged(f"{name} is damaged ({damage}); run `greenroom repair`")


class Committer(Generic[E]):
    def __init__(
        self,
        store: Store[E],
        log: LogWriter,
        checkpointer: Checkpointer[E],
        lag_bytes: int,
        on_sync: Callable[[float], None],
    ) -> None:
        self._store = store
        self._backlog = store.backlog
        self._view = store.files.view
        self._encode = store.files.codec.encode
        self._log = log
        self._checkpointer = checkpointer
        self._lag_bytes = lag_bytes
        self._on_sync = on_sync
        self._loop = asyncio.get_running_loop()
        self._queue: list[_Decision[E]] = []
        self._running = False
        self._waiters: list[tuple[int, asyncio.Future[None]]] = []
        self._parked: dict[str, _Parked] = {}

    def append(self, events: Sequence[Event]) -> asyncio.Future[None]:
        done = self._loop.create_future()
        session_id = str(events[0].session_id)
        if session_id in self._parked:
            self._parked[session_id].append((events, done))
            return done
        try:
            self._stage(session_id, events, done)
        except Exception as error:
            tail = self._backlog.tails.get(session_id)
            if isinstance(error, (_NotYet, LongRecord)) or (
                tail and (tail.pending or tail.stored.unusable)
            ):
                self._parked[session_id] = parked = [(events, done)]
                self._store.spawn(self._unpark(session_id, parked))
            else:
                done.set_exception(error)
        return done

    def _stage(
        self,
        session_id: str,
        events: Sequence[Event],
        done: asyncio.Future[None],
        ahead: Encoded[E] | None = None,
    ) -> None:
        backlog, view, encode = self._backlog, self._view, self._encode
        tail = backlog.tails.get(session_id) or self._look_up(session_id)
        head = tail.head
        if head is None or tail.stored.entry.damage or events[0].seq != head.seq + 1:
            self._admit(session_id, tail, events[0].seq)
        entry = structs.replace(head or tail.stored.entry)
        texts: list[str] = []
        lines: list[bytes] = []
        positions: list[int] = []
        keys: dict[str, int] | None = None
        position, more, seq = backlog.highest + 1, len(events), entry.seq
        if ahead and ahead.events is events:
            if ahead.head != head or ahead.positions[0] < position:
                raise LongRecord
            entry, lines, positions, keys = ahead.entry, ahead.lines, ahead.positions, ahead.keys
            position, events, texts = positions[-1] + len(lines[-1]), (), ahead.texts
        elif more > MOST_EVENTS:
            raise LongRecord
        for event in events:
            more -= 1
            seq += 1
            if event.seq != seq or event.session_id != session_id or event.topic == DELETED:
                raise JournalError(f"{event.topic!r} does not continue session {session_id!r}")
            line = encode(event, position, more, LONGEST_LINE)
            lines.append(line)
            positions.append(position)
            position += len(line)
            view.fold(entry, event)
            if (key := view.key(event)) is not None:
                keys = keys or {}
                keys[key] = seq
            if text := view.text(event):
                texts.append(text)
        if head is None and entry.parent is not None:
            self._require(entry.parent)
        tail.head = entry
        backlog.tails[session_id] = tail
        backlog.highest = position - 1
        self._queue.append(_Decision(tail, entry, lines, positions, keys, done, texts))
        if not self._running:
            self._start()

    def _look_up(self, session_id: str) -> Tail[E]:
        tail, unchanged = self._store.look_up(session_id)
        if not unchanged:
            raise _NotYet(session_id)
        return tail

    def _admit(self, session_id: str, tail: Tail[E], seq: int | None) -> None:
        """Return for a new session's first decision. For any other, raise the reason to refuse."""
        if tail.head is None:
            if tail.pending or (tail.deleted and seq == 1):
                raise _NotYet(session_id)
            if seq != 1:
                raise SessionNotFound.named(session_id)
            if tail.stored.unusable:
                raise self._not_removed(session_id)
        elif seq == 1 and not tail.stored.unusable:
            raise SessionExists.named(session_id)
        elif tail.stored.entry.damage:
            raise damaged(tail.stored)
        else:
            raise JournalError(f"session {session_id!r} does not continue at seq {seq}")

    def _require(self, parent: str) -> None:
        tail = self._backlog.tails.get(parent) or self._look_up(parent)
        if tail.head is None:
            raise _NotYet(parent) if tail.pending else SessionNotFound.named(parent)

    async def _unpark(self, session_id: str, parked: _Parked) -> None:
        try:
            await self._settled()
            if (tail := self._backlog.tails.get(session_id)) and tail.stored.unusable:
                await self._store.current(session_id)  # the file may have been mended
            ahead = None
            while parked:
                try:
                    self._stage(session_id, *parked[0], ahead)
                    del parked[0]
                except LongRecord:
                    tail = self._backlog.tails.get(session_id) or self._store.look_up(session_id)[0]
                    start = self._backlog.highest
                    ahead = await encode_ahead(self._view, parked[0][0], tail.head, start, ahead)
                except _NotYet as wait:
                    await self._make_ready(*wait.args)
                except Exception:
                    await self._settled()  # so that a session's futures settle in order
                    raise
        except Exception as error:
            _fail([done for _, done in parked], error)
        finally:
            if self._parked.get(session_id) is parked:
                del self._parked[session_id]

    async def _make_ready(self, session_id: str) -> None:
        tail = await self._store.current(session_id)
        if tail.deleted:
            await self._checkpointer.take()
        elif tail.pending:
            await self._settled()

    async def _settled(self) -> None:
        """Wait until all that is queued by now has been stored, or has failed."""
        if self._running:
            self._waiters.append((self._backlog.highest, waiter := self._loop.create_future()))
            await waiter

    async def delete(
        self, session_id: str, at: datetime, on_commit: Callable[[list[Event]], None] | None
    ) -> list[Event]:
        """Commit tombstones for a session and its descendants, then purge them by a checkpoint."""
        while (tail := await self._store.current(session_id)).pending and tail.head is None:
            await self._settled()
        if tail.head is None:
            if tail.deleted:
                await self._purge()  # the first delete may have failed half-way
            elif tail.stored.unusable:
                raise self._not_removed(session_id)
            raise SessionNotFound.named(session_id)
        tree = {**self._descendants(tail.head), session_id: tail}
        data = {"partition": partition_of(tail.head.root)}
        done, tombstones = self._loop.create_future(), []
        for more, (gone, member) in zip(range(len(tree))[::-1], tree.items(), strict=True):
            seq = (member.head or member.stored.entry).seq + 1
            position = self._backlog.highest + 1
            line = self._encode(Event(DELETED, gone, None, seq, at, data), position, more)
            self._backlog.highest += len(line)
            self._backlog.tails[gone] = member
            member.head, member.deleting = None, True
            self._queue.append(_Decision(member, None, [line], [position], None, done))
            tombstones.append(Event(DELETED, gone, None, seq, at, Deleted()))
        if not self._running:
            self._start()
        await done
        if on_commit:
            on_commit(tombstones)
        await self._purge()
        for gone in tree:
            if self._has_pending_file(gone):
                raise self._not_removed(gone)
        return tombstones

    def _has_pending_file(self, session_id: str) -> bool:
        store = self._store
        return bool(store.point(lambda _: store.disk.stat(store.layout.pending_file(session_id))))

    def _not_removed(self, session_id: str) -> JournalError:
        return JournalError(
            f"session {session_id!r} is deleted, but its content is not yet purged: "
            f"{self._store.layout.session(session_id)} cannot be removed"
        )

    def _descendants(self, top: E) -> dict[str, Tail[E]]:
        indexed = self._store.point(lambda index: index.descendants(top.root))
        tails = {e.id: self._store.look_up(e.id)[0] for e in indexed if top.id in e.ancestors}
        tails |= self._backlog.tails
        return {name: t for name, t in tails.items() if t.head and top.id in t.head.ancestors}

    async def _purge(self) -> None:
        try:
            await self._checkpointer.purge()
        except JournalError as error:
            raise JournalError(
                f"the session is deleted, but its content is not yet purged: {error}"
            ) from error

    def _start(self) -> None:
        self._running = True
        self._store.spawn(self._run())

    async def _run(self) -> None:
        try:
            while self._queue:
                await self._gather()
                await self._commit()
        finally:
            self._running = False
            self._wake(self._backlog.highest)

    async def _gather(self) -> None:
        """Wait while decisions keep coming: a loop iteration costs far less than a sync."""
        quiet = 0
        for _ in range(_LONGEST_WAIT):
            queued = len(self._queue)
            if quiet == _QUIET_ITERATIONS or queued >= _FULL_BATCH:
                return
            await asyncio.sleep(0)
            quiet = quiet + 1 if len(self._queue) == queued else 0

    async def _commit(self) -> None:
        backlog = self._backlog
        batch: list[_Decision[E]] = []
        try:
            if backlog.weight >= self._lag_bytes:
                await self._make_room()
            async with self._checkpointer.between_commits:
                batch, self._queue = self._queue, []
                lines = [line for decision in batch for line in decision.lines]
                end = batch[-1].positions[-1] + len(lines[-1]) - 1
                started = self._loop.time()
                write = partial(self._log.commit, backlog.end, lines)
                if _deletes(batch):
                    size = sum(map(len, lines))
                    write = partial(self._store.reserve.commit_tombstones, write, size)
                await self._store.disk.run(write, urgent=True)
                for each in batch:
                    backlog.add(
                        each.tail, each.entry, each.lines, each.positions, each.keys, each.texts
                    )
                backlog.advance(end)
        except Exception as error:
            self._roll_back(batch + self._queue, error)
        else:
            self._on_sync(self._loop.time() - started)
            for decision in batch:
                if not decision.done.done():
                    decision.done.set_result(None)
            self._wake(end)
        self._checkpointer.notice()

    async def _make_room(self) -> None:
        try:
            await self._checkpointer.make_room(self._lag_bytes)
        except JournalError:
            if not _deletes(self._queue):  # a deletion may be just what the checkpoint needs
                raise

    def _roll_back(self, failed: list[_Decision[E]], cause: Exception) -> None:
        _log.error("journal.commit_failed", decisions=len(failed), **failure_fields(cause))
        self._queue = []
        futures = [decision.done for decision in failed]
        for decision in failed:
            tail = decision.tail
            tail.head, tail.deleting = tail.entry, False
            parked = self._parked.pop(tail.stored.entry.id, [])
            futures += [done for _, done in parked]
            parked.clear()
        error = JournalError(
            f"the store {self._store.layout.root} could not be written: {cause}; "
            "a retry with the same key is safe"
        )
        error.__cause__ = cause
        _fail(futures, error)
        self._wake(self._backlog.highest)

    def _wake(self, settled: int) -> None:
        if self._waiters:
            for position, waiter in self._waiters:
                if position <= settled and not waiter.done():
                    waiter.set_result(None)
            self._waiters = [each for each in self._waiters if not each[1].done()]


def _deletes(decisions: list[_Decision[E]]) -> bool:
    return any(decision.entry is None for decision in decisions)


def _fail(futures: list[asyncio.Future[None]], error: Exception) -> None:
    for future in futures:
        if not future.done():
            future.set_exception(error)
