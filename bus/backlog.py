"""What named subscriptions have yet to handle, read from the store with or without a consumer."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator

from msgspec import Struct

from .event import DELETED, Event
from .feed import Cursor, Feed, Placed
from .patterns import Pattern
from .state import Span, SubscriptionState, Verdicts
from .tenancy import tenant_of

_PAGE = 512


class SubscriptionInfo(Struct, frozen=True):
    """A named subscription, as `Bus.named` lists it."""

    name: str
    pattern: str
    lag: int
    """Matching events that are neither handled nor parked."""
    held: int = 0
    """Sessions that wait behind an event that has failed."""
    parked: int = 0


class Parked(Event, frozen=True, gc=False):
    """An event that was set aside after `attempts` failures."""

    attempts: int = 0
    error: str = ""
    """The type of the last exception."""


class Backlog:
    """Counts the events after one subscription's cursor.

    The first count reads them all. Later ones add what the feed has gained and take off what the
    cursor has passed. Counts are by session, since a deleted session's events leave the feed.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._lock = asyncio.Lock()
        self._reset(Pattern("**"), {})

    def _reset(self, pattern: Pattern, cursor: Cursor) -> None:
        self._pattern = pattern
        self._cursor, self._head = dict(cursor), dict(cursor)
        self._events = Counter[tuple[int, str | None]]()
        self._tombstones = Counter[tuple[int, str | None]]()

    async def describe(
        self, cursor: Cursor, state: SubscriptionState, verdicts: Verdicts
    ) -> SubscriptionInfo:
        async with self._lock:
            await self._count(Pattern(state.pattern, tenant_of(state.name)), cursor)
            held = list(filter(self._exists, state.held))
            fates = [verdicts.get(span.ticket) for span in state.parked if self._exists(span)]
            lag = self._events.total() + sum(span.count for span in held) + fates.count("retry")
            if self._pattern.matches(DELETED):
                gone = self._tombstones.items()
                lag += sum(n for (_, each), n in gone if self._pattern.selects(DELETED, each))
            failing = {span.session_id for span in held if span.attempts}
            return SubscriptionInfo(state.name, state.pattern, lag, len(failing), fates.count(None))

    async def parked(self, cursor: Cursor, state: SubscriptionState) -> list[Span]:
        """Those whose session has not been deleted since."""
        async with self._lock:
            await self._count(Pattern(state.pattern, tenant_of(state.name)), cursor)
            return list(filter(self._exists, state.parked))

    def _exists(self, span: Span) -> bool:
        return span.topic == DELETED or (span.partition, span.session_id) not in self._tombstones

    async def _count(self, pattern: Pattern, cursor: Cursor) -> None:
        within = _reaches(cursor, self._cursor) and _reaches(self._head, cursor)
        if pattern.text != self._pattern.text or not within:
            self._reset(pattern, cursor)
        async for partition, _, event in self._between(self._head, await self._feed.feed_end()):
            if event.topic == DELETED:
                del self._events[partition, event.session_id]
                self._tombstones[partition, event.session_id] += 1
            elif pattern.selects(event.topic, event.session_id):
                self._events[partition, event.session_id] += 1
        async for partition, _, event in self._between(self._cursor, cursor):
            if event.topic == DELETED or pattern.selects(event.topic, event.session_id):
                counts = self._tombstones if event.topic == DELETED else self._events
                counts[key := (partition, event.session_id)] -= 1
                if counts[key] <= 0:
                    del counts[key]

    async def _between(self, place: dict[int, int], end: Cursor) -> AsyncIterator[Placed]:
        """The events after `place` up to `end`. It moves `place` along, and may be cancelled."""
        reading, highest = dict(place), max(end.values(), default=0)
        while not _reaches(reading, end) and (page := await self._feed.feed_after(reading, _PAGE)):
            for placed in page:
                reading[placed.partition] = placed.position
                if placed.position <= end.get(placed.partition, 0):
                    place[placed.partition] = placed.position
                    yield placed
            if page[-1].position > highest:
                break
            await asyncio.sleep(0)
        place.update((key, max(last, place.get(key, 0))) for key, last in end.items())


def _reaches(cursor: Cursor, other: Cursor) -> bool:
    return all(cursor.get(partition, 0) >= position for partition, position in other.items())
