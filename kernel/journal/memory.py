"""A journal that lives and dies with the process: for tests, and for incognito sessions."""

import asyncio
import heapq
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import copy
from datetime import datetime
from typing import Any, Generic

import msgspec

from greenroom.bus import Cursor, Event, GreenroomError, Placed, RuntimeStopped
from greenroom.bus.copying import isolated
from greenroom.bus.state import MemorySubscriptions

from ..errors import JournalError, LimitExceeded, SessionExists, SessionNotFound
from .port import DELETED, PARTITIONS, Deleted, E, Query, View, partition_of
from .terms import indexed_words, wanted_words


class _Session(Generic[E]):
    def __init__(self, entry: E) -> None:
        self.entry = entry
        self.events: list[Event] = []
        self.keys: dict[str, int] = {}
        self.snapshot: bytes | None = None
        self.size = 0
        self.words: set[bytes] = set()
        self.indexed = 0
        """How many events `words` covers. A search adds the rest: most sessions never meet one."""


def _index(sessions: Iterable[_Session[E]], view: View[E]) -> None:
    """It runs on a thread, while the sessions may gain events."""
    for session in sessions:
        start, end = session.indexed, len(session.events)
        for text in filter(None, map(view.text, session.events[start:end])):
            session.words |= indexed_words(text)
        session.indexed = end


class MemoryJournal(Generic[E]):
    """See `Journal`. Past `capacity` bytes it refuses appends, rather than forget a session."""

    def __init__(self, view: View[E], capacity: int | None = None) -> None:
        self.on_sync: Callable[[float], None] | None = None
        self.subscriptions = MemorySubscriptions()
        self._view = view
        self._capacity = capacity
        self._size = 0
        self._sessions: dict[str, _Session[E]] = {}
        self._groups: dict[Hashable, set[str]] = {}
        """The ids of the sessions under each of their `_labels`."""
        self._feed: list[Placed] = []
        self._position = 0
        self._cursors: dict[str, Cursor] = {}
        self._closed = False

    def __contains__(self, session_id: str) -> bool:
        return session_id in self._sessions

    async def open(self) -> None:
        self._closed = False

    async def close(self) -> None:
        self._closed = True

    def append(self, events: Sequence[Event]) -> asyncio.Future[None]:
        stored: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        try:
            self._append(events)
        except GreenroomError as error:
            stored.set_exception(error)
        else:
            stored.set_result(None)
        return stored

    def _append(self, events: Sequence[Event]) -> None:
        first, view = events[0], self._view
        session_id = str(first.session_id)
        session = self._get(session_id)
        if session is None:
            if first.seq != 1:
                raise SessionNotFound.named(session_id)
            session = _Session(view.entry_type(id=session_id))
        elif first.seq == 1:
            raise SessionExists.named(session_id)
        elif first.seq != session.entry.seq + 1:
            raise JournalError(f"session {session_id!r} does not continue at seq {first.seq}")
        entry = copy(session.entry)
        for event in events:
            view.fold(entry, event)
        if entry.parent is not None and entry.parent not in self._sessions:
            raise SessionNotFound.named(entry.parent)
        session.size += self._reserve(events)
        if first.seq == 1 or entry.metadata is not session.entry.metadata:
            self._ungroup(session.entry)
            for label in _labels(entry.tenant, entry.metadata):
                self._groups.setdefault(label, set()).add(session_id)
        session.entry = entry
        self._sessions[session_id] = session
        for event in events:
            session.events.append(event)
            if (key := view.key(event)) is not None:
                session.keys[key] = len(session.events)
            self._place(entry, event)

    def _ungroup(self, entry: E) -> None:
        for label in _labels(entry.tenant, entry.metadata):
            if group := self._groups.get(label):
                group.discard(entry.id)
                if not group:
                    del self._groups[label]

    def _reserve(self, events: Sequence[Event]) -> int:
        if self._capacity is None:
            return 0
        size = len(msgspec.json.encode(events))
        if self._size + size > self._capacity:
            raise LimitExceeded(
                f"sessions held in memory would pass {self._capacity:,} bytes; delete some"
            )
        self._size += size
        return size

    def _place(self, entry: E, event: Event) -> None:
        self._position += 1
        self._feed.append(Placed(partition_of(entry.root), self._position, event))

    async def read(self, session_id: str, *, after: int = 0, limit: int = 512) -> list[Event]:
        session = self._get(session_id)
        return isolated(session.events[after : after + limit]) if session else []

    async def read_back(
        self, session_id: str, *, before: int | None = None, limit: int = 512
    ) -> list[Event]:
        if (session := self._get(session_id)) is None:
            return []
        end = len(session.events) if before is None else min(before - 1, len(session.events))
        return isolated(session.events[max(0, end - limit) : max(0, end)][::-1])

    async def entry(self, session_id: str) -> E | None:
        session = self._get(session_id)
        return copy(session.entry) if session else None

    async def entries(self, query: Query) -> list[E]:
        return _latest((session.entry for session in self._matching(query)), query.limit)

    async def search(self, text: str, limit: int, tenant: str | None = None) -> list[E]:
        wanted, query = wanted_words(text), Query(tenant=tenant)
        if behind := [s for s in self._matching(query) if s.indexed < len(s.events)]:
            await asyncio.to_thread(_index, behind, self._view)
        visible = self._matching(query)
        return _latest((s.entry for s in visible if wanted and wanted <= s.words), limit)

    def _matching(self, query: Query) -> Iterable[_Session[E]]:
        sessions = self._all()
        if labels := _labels(query.tenant, query.metadata):
            smallest = min((self._groups.get(label, ()) for label in labels), key=len)
            sessions = (self._sessions[session_id] for session_id in smallest)
        return (session for session in sessions if query.matches(session.entry))

    async def find(self, session_id: str, key: str) -> int | None:
        session = self._get(session_id)
        return session.keys.get(key) if session else None

    async def due(self, after: tuple[datetime, str], limit: int) -> list[tuple[datetime, str]]:
        waking = ((s.entry.wake_at, s.entry.id) for s in self._all() if s.entry.wake_at)
        return heapq.nsmallest(limit, (each for each in waking if each > after))

    async def delete(
        self,
        session_id: str,
        at: datetime,
        on_commit: Callable[[list[Event]], None] | None = None,
    ) -> list[Event]:
        if self._get(session_id) is None:
            raise SessionNotFound.named(session_id)
        tree = {
            s.entry.id: s for s in self._all() if session_id in (s.entry.id, *s.entry.ancestors)
        }
        self._feed = [
            placed
            for placed in self._feed
            if placed.event.session_id not in tree or placed.event.topic == DELETED
        ]
        tombstones = []
        for gone, session in tree.items():
            del self._sessions[gone]
            self._ungroup(session.entry)
            self._size -= session.size
            tombstones.append(Event(DELETED, gone, None, session.entry.seq + 1, at, Deleted()))
            self._place(session.entry, tombstones[-1])
        if on_commit:
            on_commit(tombstones)
        return tombstones

    async def load_snapshot(self, session_id: str) -> bytes | None:
        session = self._get(session_id)
        return session.snapshot if session else None

    async def save_snapshot(self, session_id: str, seq: int, snapshot: bytes) -> None:
        if (session := self._get(session_id)) and seq <= session.entry.seq:
            session.snapshot = snapshot

    async def feed_end(self) -> Cursor:
        return dict.fromkeys(range(PARTITIONS), self._position)

    async def feed_after(self, cursor: Cursor, limit: int) -> list[Placed]:
        # Pages follow one order across partitions, so a cursor's highest position is its place.
        place = max(cursor.values(), default=0)
        start = bisect_right(self._feed, place, key=lambda placed: placed.position)
        return self._feed[start : start + limit]

    async def load_cursor(self, name: str) -> Cursor | None:
        return self._cursors.get(name)

    async def save_cursor(self, name: str, cursor: Cursor) -> None:
        self._cursors[name] = dict(cursor)

    async def drop_cursor(self, name: str) -> None:
        self._cursors.pop(name, None)

    def _get(self, session_id: str) -> _Session[E] | None:
        self._check_open()
        return self._sessions.get(session_id)

    def _all(self) -> Iterable[_Session[E]]:
        self._check_open()
        return self._sessions.values()

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeStopped("the store is closed")


def _labels(tenant: str | None, metadata: Mapping[str, Any]) -> list[Hashable]:
    """What sessions are grouped by. A list or a map as a value is grouped by its key alone."""
    labels: list[Hashable] = [] if tenant is None else [tenant]
    for key, value in metadata.items():
        labels.append((key, value if isinstance(value, (str, int, float)) else None))
    return labels


def _latest(entries: Iterable[E], limit: int) -> list[E]:
    return [copy(e) for e in heapq.nlargest(limit, entries, key=lambda e: (e.updated_at, e.id))]
