"""The books of a named subscription: which events are out, held and parked. There is no I/O here.

Every matching event that has been read is in exactly one place until it is handled:

- out: handed to the consumer, which has not yet said how it went;
- held: in a span of its session, behind that session's events that are out;
- parked: set aside after its last attempt.

`state()` lists exactly those that the cursor has passed. It passes an event that is out only when
another is held, a later one is settled, or the next page is read. So a consumer that handles every
event in order never has anything to list.
"""

import heapq
import secrets
from collections import deque
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from .event import DELETED, Event
from .feed import Cursor, Placed
from .patterns import Pattern
from .retry import backoff
from .state import Span, SubscriptionState, Verdicts
from .subscriptions import Delivery

MOST_HELD = 1_000
"""With this many sessions held, the feed is not read. Surely the consumer itself is down."""
MOST_PARKED = 10_000
"""With this many parked, a failing event stays held instead."""

_FIRST_RETRY, _LONGEST_RETRY = 0.05, 30.0


class _Out(Struct, eq=False):
    span: Span
    passed: bool
    deleted: bool = False


class _Lane(Struct):
    """One session's unhandled events."""

    out: dict[int, _Out] = {}
    due: float = 0.0
    queued: bool = False


class Ledger:
    def __init__(
        self, pattern: Pattern, cursor: Cursor, state: SubscriptionState, max_attempts: int | None
    ) -> None:
        self.cursor = dict(cursor)
        self.head = dict(cursor)
        """How far the feed has been read."""
        self.floor: Cursor | None = None
        """Unless `state()` lists nothing, a cursor that lies before all that it lists."""
        self.given = 0
        """How many deliveries there have been, and so the number of the next."""
        self.out: dict[int, _Out] = {}
        self.held: dict[str, deque[Span]] = {}
        self.parked = {_identity(span): span for span in state.parked}
        self._name = state.name
        self._pattern = pattern
        self._max_attempts = max_attempts
        self._lanes: dict[str, _Lane] = {}
        self._unpassed: deque[tuple[int, int, int | None]] = deque()
        self._queue: list[tuple[float, int, str]] = []
        self._order = count()
        for span in state.held:
            self._hold(span)
            self._tidy(span.session_id)

    def state(self) -> SubscriptionState:
        held: list[Span] = []
        for session_id, lane in self._lanes.items():
            spans = deque[Span]()
            for out in lane.out.values():
                if out.passed and not out.deleted:
                    _append(spans, out.span)
            held += [*spans, *self.held.get(session_id, ())]
        if not held:
            self.floor = None
        parked = tuple(self.parked.values())
        return SubscriptionState(self._name, self._pattern.text, tuple(held), parked)

    def admit(self, page: Iterable[Placed]) -> list[Delivery]:
        """Enter the feed's next page, and return the events that may go out now."""
        self._pass(through=self.given)
        deliveries, holds = [], False
        for partition, position, event in page:
            self.head[partition], number = position, None
            if event.topic == DELETED:
                self._forget(event.session_id or "")
            if self._pattern.selects(event.topic, event.session_id):
                span = Span.of(partition, event)
                if span.session_id in self.held:
                    self._hold(span)
                    holds = True
                else:
                    number = self._give(span, passed=False)
                    deliveries.append((number, event))
            self._unpassed.append((partition, position, number))
        self._pass(through=self.given if holds else -1)
        return deliveries

    def next_due(self) -> tuple[float, Span] | None:
        """The held span that is to be offered next, and when."""
        while self._queue:
            due, _, session_id = self._queue[0]
            lane = self._lanes.get(session_id)
            if lane and lane.queued and lane.due == due:
                return due, self.held[session_id][0]
            heapq.heappop(self._queue)
        return None

    def release(self, span: Span, events: Sequence[Event]) -> list[Delivery]:
        """Give out the first `events` of the span that is due. With none, it is dropped."""
        spans, deliveries = self.held[span.session_id], list[Delivery]()
        self._lanes[span.session_id].queued = False
        spans.popleft()
        for event in events:
            if self._pattern.selects(event.topic, event.session_id):
                attempts = span.attempts if event.seq == span.seq else 0
                one = replace(Span.of(span.partition, event), attempts=attempts, ticket=span.ticket)
                deliveries.append((self._give(one, passed=True), event))
        if events and (seq := (events[-1].seq or 0) + 1) <= span.through:
            left = max(1, span.count - len(deliveries))
            spans.appendleft(replace(span, seq=seq, count=left, attempts=0, error=""))
        self._tidy(span.session_id)
        return deliveries

    def postpone(self, span: Span, now: float) -> None:
        """The span that is due cannot be read."""
        lane = self._lanes[span.session_id]
        lane.due, lane.queued = now + _LONGEST_RETRY, False
        self._tidy(span.session_id)

    def done(self, number: int) -> None:
        if out := self.out.get(number):
            self._settle(number)
            self._tidy(out.span.session_id)

    def fail(self, number: int, error: str, now: float) -> Span | None:
        """Hold or park an event, and take back its session's others. Returns it if it is parked."""
        if (failed := self.out.get(number)) is None:
            return None
        session_id, parked = failed.span.session_id, None
        lane = self._lanes[session_id]
        span = failed.span = replace(failed.span, attempts=failed.span.attempts + 1, error=error)
        self._keep_floor()
        exhausted = self._max_attempts is not None and span.attempts >= self._max_attempts
        if exhausted and not failed.deleted and len(self.parked) < MOST_PARKED:
            self._settle(number)
            parked = replace(span, ticket=secrets.token_hex(8))
            self.parked[_identity(span)] = parked
        else:
            lane.due = now + backoff(span.attempts, _FIRST_RETRY, _LONGEST_RETRY)
        later, taken_back = self.held.pop(session_id, ()), lane.out
        lane.out = {}
        for each, out in taken_back.items():
            del self.out[each]
            if not out.deleted:
                self._hold(out.span)
        for span in later:
            self._hold(span)
        self._pass(through=self.given)
        self._tidy(session_id)
        return parked

    def apply(self, verdicts: Verdicts) -> None:
        """Discard parked events, or put them before the other held events of their session."""
        keys = sorted(key for key, span in self.parked.items() if span.ticket in verdicts)
        judged = [self.parked.pop(key) for key in keys]
        for span in reversed(judged):
            if verdicts[span.ticket] == "retry":
                self._lane(span.session_id)
                spans = self.held.setdefault(span.session_id, deque())
                spans.appendleft(replace(span, attempts=0, error=""))
        for span in judged:
            self._tidy(span.session_id)

    def _lane(self, session_id: str) -> _Lane:
        return self._lanes.get(session_id) or self._lanes.setdefault(session_id, _Lane())

    def _give(self, span: Span, *, passed: bool) -> int:
        number, self.given = self.given, self.given + 1
        self.out[number] = self._lane(span.session_id).out[number] = _Out(span, passed)
        return number

    def _hold(self, span: Span) -> None:
        self._lane(span.session_id)
        _append(self.held.setdefault(span.session_id, deque()), span)

    def _settle(self, number: int) -> None:
        out = self.out.pop(number)
        del self._lanes[out.span.session_id].out[number]
        self._pass(through=-1 if out.passed else number)

    def _pass(self, *, through: int = -1) -> None:
        """Move the cursor up to the first event that is out and numbered above `through`."""
        while self._unpassed:
            partition, position, number = self._unpassed[0]
            if number is not None and (out := self.out.get(number)):
                if number > through:
                    return
                self._keep_floor()
                out.passed = True
            self._unpassed.popleft()
            self.cursor[partition] = position

    def _keep_floor(self) -> None:
        if self.floor is None:
            self.floor = dict(self.cursor)

    def _forget(self, session_id: str) -> None:
        """The session was deleted. Only tombstones of its id are still to be delivered."""
        for key in [key for key in self.parked if key[0] == session_id]:
            if self.parked[key].topic != DELETED:
                del self.parked[key]
        if lane := self._lanes.get(session_id):
            for out in lane.out.values():
                out.deleted = out.span.topic != DELETED
            spans = self.held.get(session_id, ())
            self.held[session_id] = deque(span for span in spans if span.topic == DELETED)
            self._tidy(session_id)

    def _tidy(self, session_id: str) -> None:
        """Queue a lane whose held events are next, and drop one that is empty."""
        if (lane := self._lanes.get(session_id)) is None:
            return
        if not self.held.get(session_id):
            self.held.pop(session_id, None)
            lane.queued = False
            if not lane.out:
                del self._lanes[session_id]
        elif not (lane.out or lane.queued):
            lane.queued = True
            heapq.heappush(self._queue, (lane.due, next(self._order), session_id))


def _append(spans: deque[Span], span: Span) -> None:
    """Extend the last span if `span` continues it, so that a session's backlog takes no room."""
    last = spans[-1] if spans else None
    if (
        last
        and last.through < span.seq
        and not (last.ticket or span.ticket or span.attempts)
        and DELETED not in (last.topic, span.topic)
    ):
        total = last.count + span.count
        spans[-1] = replace(last, through=span.through, topic=span.topic, at=span.at, count=total)
    else:
        spans.append(span)


def _identity(span: Span) -> tuple[str, int, datetime]:
    return span.session_id, span.seq, span.at
