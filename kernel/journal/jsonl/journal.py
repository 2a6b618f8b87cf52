"""`JsonlJournal`: the `Journal` port, implemented over the backlog, index and files."""

import asyncio
import heapq
import os
import struct
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from copy import copy
from datetime import datetime
from functools import partial
from typing import Generic
from zlib import crc32

import msgspec

from greenroom.bus import Cursor, Event, InvalidArgument, Placed, RuntimeStopped

from ...errors import JournalError, SessionDamaged
from ..port import PARTITIONS, E, Query, View
from ..record import BadRecord, Codec, trim
from ..terms import wanted_words
from .backlog import Tail
from .commit import damaged
from .disk import Disk, RealDisk
from .feed import read_feed
from .files import STRETCH_BYTES, SessionFiles, Stored
from .keys import FolderKeys
from .layout import Layout
from .modes import Reader, Tuning, Writer
from .reserve import RESERVE_BYTES, Reserve
from .search import recent_sessions, search
from .store import Lane, Store
from .subscriptions import FolderSubscriptions

_SNAPSHOT_HEADER = struct.Struct("<QII")  # seq, the CRC of that event, the CRC of the snapshot
_READ_ATTEMPTS = 3


class JsonlJournal(Generic[E]):
    """See `Journal`. A folder with one JSONL file a session, behind a shared commit log.

    With `read_only` it takes no lock, changes nothing, and sees what a live writer acknowledges.
    A checkpoint starts when the log holds `checkpoint_bytes` or is `checkpoint_seconds` old, and
    writers wait for it once the log holds `lag_bytes`. A lagging subscriber is served
    `stretch_bytes` at a time.

    Raises:
        InvalidArgument: A size or time is not above zero.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        view: View[E],
        *,
        read_only: bool = False,
        disk: Disk | None = None,
        checkpoint_bytes: int = 8 << 20,
        checkpoint_seconds: float = 2.0,
        lag_bytes: int = 32 << 20,
        stretch_bytes: int = STRETCH_BYTES,
    ) -> None:
        if min(checkpoint_bytes, checkpoint_seconds, lag_bytes, stretch_bytes) <= 0:
            raise InvalidArgument("a journal's sizes and times must be above zero")
        self.on_sync: Callable[[float], None] | None = None
        self._layout = Layout(path, disk or RealDisk())
        self.subscriptions = FolderSubscriptions(self._layout, self._fresh, self._change_cursor)
        self.signing_keys = FolderKeys(self._layout)
        self._files = SessionFiles(self._layout, view, stretch_bytes)
        self._tuning = Tuning(checkpoint_bytes, checkpoint_seconds, lag_bytes)
        self._read_only = read_only
        self._reserve_bytes = min(checkpoint_bytes, RESERVE_BYTES)
        self._store = self._new_store()
        self._mode: Writer[E] | Reader[E] | None = None
        self._closing: asyncio.Task[None] | None = None

    def _new_store(self) -> Store[E]:
        return Store(self._files, Reserve(self._layout, self._reserve_bytes))

    async def open(self) -> None:
        if self._mode is None:
            self._store = store = self._new_store()
            mode = Reader(store) if self._read_only else Writer(store, self._tuning, self._synced)
            await mode.open()
            self._mode = mode

    async def close(self) -> None:
        if self._mode is not None:
            self._closing, self._mode = asyncio.create_task(self._mode.close()), None
        if self._closing is not None and not self._closing.done():
            await asyncio.shield(self._closing)

    def _synced(self, seconds: float) -> None:
        if self.on_sync is not None:
            asyncio.get_running_loop().call_soon(self.on_sync, seconds)

    async def _fresh(self) -> Store[E]:
        if self._mode is None:
            raise RuntimeStopped("the store is closed")
        await self._mode.refresh()
        return self._store

    def _writer(self) -> Writer[E]:
        if isinstance(self._mode, Writer):
            return self._mode
        if self._mode is None:
            raise RuntimeStopped("the store is closed")
        raise JournalError(f"the store {self._layout.root} was opened read-only")

    def append(self, events: Sequence[Event]) -> asyncio.Future[None]:
        try:
            return self._writer().committer.append(events)
        except (RuntimeStopped, JournalError) as error:
            refused: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            refused.set_exception(error)
            return refused

    async def delete(
        self,
        session_id: str,
        at: datetime,
        on_commit: Callable[[list[Event]], None] | None = None,
    ) -> list[Event]:
        committer = self._writer().committer
        return await asyncio.shield(self._store.spawn(committer.delete(session_id, at, on_commit)))

    async def read(self, session_id: str, *, after: int = 0, limit: int = 512) -> list[Event]:
        return await self._read(session_id, partial(self._forwards, max(after, 0), limit))

    async def read_back(
        self, session_id: str, *, before: int | None = None, limit: int = 512
    ) -> list[Event]:
        return await self._read(session_id, partial(self._backwards, before, limit))

    async def _read(
        self, session_id: str, page: Callable[[Tail[E], E], Awaitable[list[Event]]]
    ) -> list[Event]:
        """Read a page. If the file fails or holds something unexpected, verify it and retry."""
        store = await self._fresh()
        tail = await store.current(session_id)
        for _ in range(_READ_ATTEMPTS):
            if (entry := tail.visible) is None:
                return []
            if (stored := tail.stored).unusable:
                raise damaged(stored)
            try:
                return await page(tail, entry)
            except JournalError as error:
                if not (isinstance(error, BadRecord) or isinstance(error.__cause__, OSError)):
                    raise
                reason = error
                tail = await store.verify(session_id, doubted=stored)
        raise JournalError(f"a record of session {session_id!r} cannot be read: {reason}")

    async def _forwards(self, after: int, limit: int, tail: Tail[E], entry: E) -> list[Event]:
        if entry.damage and after >= entry.seq:
            raise damaged(Stored(entry))
        last, filed = min(after + limit, entry.seq), tail.stored.entry.seq
        recent = range(max(after, filed) + 1, last + 1)
        lines = tail.lines[recent.start - filed - 1 : last - filed] if recent else []
        events: list[Event] = []
        if after < min(last, filed):
            events = await self._store.blocking(
                partial(self._files.read, tail.stored, after, limit)
            )
        if recent and after + len(events) + 1 == recent.start:
            events += self._files.page(entry.id, lines, recent)
        return events

    async def _backwards(
        self, before: int | None, limit: int, tail: Tail[E], entry: E
    ) -> list[Event]:
        last = entry.seq if before is None else min(before - 1, entry.seq)
        filed = tail.stored.entry.seq
        events: list[Event] = []
        if recent := range(last, max(last - limit, filed), -1):
            lines = tail.lines[recent.stop - filed : last - filed]
            events = self._files.page(entry.id, reversed(lines), recent)
        last, limit = last - len(events), limit - len(events)
        if 0 < last <= filed and limit > 0:
            read = partial(self._files.read_back, tail.stored, last, limit)
            events += await self._store.blocking(read)
        return events

    async def entry(self, session_id: str) -> E | None:
        store = await self._fresh()
        return copy((await store.current(session_id)).visible)

    async def entries(self, query: Query) -> list[E]:
        store = await self._fresh()
        recent = store.backlog.entries()
        lane: Lane = "filter" if query.metadata or query.facets else "list"
        indexed = await store.query(lambda index: index.entries(query, recent), lane)
        matching = (entry for entry in recent.values() if entry and query.matches(entry))
        return _latest([*indexed, *matching], query.limit)

    async def search(self, text: str, limit: int, tenant: str | None = None) -> list[E]:
        store = await self._fresh()
        if not (wanted := wanted_words(text)):
            return []
        query = Query(tenant=tenant, limit=limit)
        recent = recent_sessions(store.backlog, query)
        return _latest(await store.query(partial(search, recent, wanted, query), "search"), limit)

    async def find(self, session_id: str, key: str) -> int | None:
        store = await self._fresh()
        tail = await store.current(session_id)
        if (entry := tail.visible) is None:
            return None
        if tail.stored.unusable:  # "not found" would let a retry be stored twice
            raise damaged(tail.stored)
        if (seq := tail.keys.get(key)) is None and tail.stored.keys is not None:
            seq = tail.stored.keys.get(key)
        elif seq is None and tail.base:
            seq = store.point(lambda index: index.find(session_id, key))
        return seq if seq is not None and seq <= entry.seq else None

    async def due(self, after: tuple[datetime, str], limit: int) -> list[tuple[datetime, str]]:
        store = await self._fresh()
        recent = store.backlog.entries()
        indexed = await store.query(lambda index: index.due(after, limit, recent))
        waking = ((e.wake_at, e.id) for e in recent.values() if e and e.wake_at)
        return heapq.nsmallest(limit, [*indexed, *(each for each in waking if each > after)])

    async def load_snapshot(self, session_id: str) -> bytes | None:
        store = await self._fresh()
        entry, path = (await store.current(session_id)).visible, self._layout.snapshot(session_id)
        if entry is None or entry.damage or not store.point(lambda _: store.disk.stat(path)):
            return None
        data: bytes | None = None
        with suppress(JournalError):  # it is only a cache
            data = await store.blocking(partial(self._layout.read, path))
        if data is None or len(data) < _SNAPSHOT_HEADER.size:
            return None
        seq, of_event, of_snapshot = _SNAPSHOT_HEADER.unpack_from(data)
        snapshot = data[_SNAPSHOT_HEADER.size :]
        fits = crc32(snapshot) == of_snapshot and await self._identify(session_id, seq) == of_event
        return snapshot if fits else None

    async def save_snapshot(self, session_id: str, seq: int, snapshot: bytes) -> None:
        self._writer()
        store = self._store
        deletions = store.backlog.deletions
        if (of_event := await self._identify(session_id, seq)) is None:
            return None
        parts = [_SNAPSHOT_HEADER.pack(seq, of_event, crc32(snapshot)), snapshot]
        write = partial(self._layout.write, self._layout.snapshot(session_id), parts, durable=False)
        while True:
            async with store.saving_snapshot:
                if store.backlog.deletions == deletions:
                    return await store.blocking(write)
            # Some session was deleted meanwhile. If it was this one, its purge may be over.
            deletions = store.backlog.deletions
            if await self._identify(session_id, seq) != of_event:
                return None

    async def _identify(self, session_id: str, seq: int) -> int | None:
        """A checksum that ties a snapshot to the event that it was taken at."""
        try:
            events = await self.read_back(session_id, before=seq + 1, limit=1)
        except SessionDamaged:
            return None
        return crc32(Codec.encode(events[0])) if events and events[0].seq == seq else None

    async def feed_end(self) -> Cursor:
        return dict.fromkeys(range(PARTITIONS), (await self._fresh()).backlog.end)

    async def feed_after(self, cursor: Cursor, limit: int) -> list[Placed]:
        # Pages follow one order across partitions, so a cursor's highest position is its place.
        return await read_feed(await self._fresh(), max(cursor.values(), default=0), limit)

    async def load_cursor(self, name: str) -> Cursor | None:
        store, path = await self._fresh(), self._layout.cursor(name)
        async with self._store.saving_cursor:
            data = await store.blocking(partial(self._layout.read, path))
        try:
            return None if data is None else msgspec.json.decode(trim(data), type=dict[int, int])
        except msgspec.DecodeError:
            raise JournalError(f"{path} is damaged; drop the subscription {name!r}") from None

    async def save_cursor(self, name: str, cursor: Cursor) -> None:
        data = msgspec.json.encode(dict(cursor))
        await self._change_cursor(partial(self._layout.write, self._layout.cursor(name), [data]))

    async def drop_cursor(self, name: str) -> None:
        def drop() -> None:
            self._layout.disk.remove(self._layout.cursor(name))
            self._layout.disk.sync([self._layout.cursors])

        await self._change_cursor(drop)

    async def _change_cursor(self, change: Callable[[], None]) -> None:
        self._writer()
        async with self._store.saving_cursor:
            await self._store.blocking(change)


def _latest(entries: Iterable[E], limit: int) -> list[E]:
    return [copy(e) for e in heapq.nlargest(limit, entries, key=lambda e: (e.updated_at, e.id))]
