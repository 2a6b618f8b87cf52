"""The durable kind of subscription, which reads the store and saves its place there."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self

from .errors import GreenroomError, InvalidArgument, RuntimeStopped
from .event import Event
from .feed import Cursor, Feed
from .ledger import MOST_HELD, Ledger
from .log import Log
from .patterns import Pattern
from .state import Span, SubscriptionState, SubscriptionStore, read_span
from .subscriptions import Delivery, Start, Subscription

log = Log("greenroom.bus")

_PAGE = 512
_POLL_SECONDS = 1.0  # other processes may write the same store, and they do not wake us


class NamedSubscription(Subscription):
    """Reads stored events behind a stored cursor, so each arrives at least once.

    With `async for`, an event counts as handled when the next is asked for, or the block ends
    without an error. Events that are out, or handled and not yet saved, never number more than a
    page, so a crash repeats one page at most.

    The state is saved before the cursor, so a crash between the two only repeats events. With no
    `store`, the saved cursor stays before the first event that is held.
    """

    name: str

    def __init__(
        self,
        pattern: Pattern,
        join: Callable[[Subscription], None],
        leave: Callable[[Subscription], None],
        feed: Feed,
        store: SubscriptionStore | None,
        name: str,
        start: Start,
    ) -> None:
        super().__init__(pattern, join, leave)
        self.name = name
        self._feed = feed
        self._store = store
        self._start = start
        self._max_attempts: int | None = None
        self._saved_state = SubscriptionState(name, pattern.text)
        self._saved_cursor: Cursor = {}
        self._ledger = Ledger(pattern, {}, self._saved_state, None)
        self._saving = asyncio.Lock()
        self._save_by = self._poll_at = 0.0
        self._unsaved = self._unread = 0
        self._page: deque[Delivery] = deque()
        self._current: int | None = None
        self._revoked = False

    @property
    def lag(self) -> int:
        held = sum(span.count for spans in self._ledger.held.values() for span in spans)
        return self._unread + len(self._page) + held

    def offer(self, event: Event) -> None:
        if event.seq is not None:
            self._unread += 1
            self._wakeup.set()

    def ahead(self) -> list[Event]:
        return [event for _, event in self._page]

    def park_after(self, max_attempts: int | None) -> None:
        if max_attempts is not None and self._store is None:
            raise InvalidArgument("this journal cannot store parked events; omit max_attempts")
        self._max_attempts = max_attempts

    def revoke(self) -> None:
        self._revoked = True
        super().revoke()

    def look_for_verdicts(self) -> None:
        self._poll_at = 0.0
        self._wakeup.set()

    async def __aenter__(self) -> Self:
        self._join(self)
        try:
            stored = None
            if (cursor := await self._feed.load_cursor(self.name)) is None:
                cursor = await self._feed.feed_end() if self._start == "now" else {}
                if self._store:
                    await self._store.save(stored := self._saved_state)
                await self._feed.save_cursor(self.name, cursor)
            elif self._store:
                stored = await self._store.load(self.name)
            self._saved_cursor = dict(cursor)
            self._saved_state = stored or SubscriptionState(self.name, "")
            self._ledger = Ledger(self.pattern, cursor, self._saved_state, self._max_attempts)
            if self._store and self._saved_state.pattern != self.pattern.text:
                await self._store.save(state := self._ledger.state())
                self._saved_state = state
        except BaseException:
            self._leave(self)
            raise
        self._entered_on = asyncio.get_running_loop()
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None:
                self._mark_handled()
            if not self._stopped:
                await self.save()
        finally:
            await super().__aexit__(error_type)

    async def __anext__(self) -> Event:
        self._mark_handled()
        self._check_running()
        if not self._page:
            self._page.extend(await self.take())
        self._current, event = self._page.popleft()
        return event

    def _mark_handled(self) -> None:
        if self._current is not None:
            self.done(self._current)
            self._current = None

    async def take(self) -> list[Delivery]:
        self._check_entered()
        ledger, now = self._ledger, asyncio.get_running_loop().time
        while True:
            self._check_running()
            self._wakeup.clear()
            if self._store and ledger.parked and now() >= self._poll_at:
                self._poll_at = now() + _POLL_SECONDS
                ledger.apply(await self._store.load_verdicts(self.name))
            busy = ledger.out or ledger.held  # then the state keeps changing, so save it less often
            if not busy or self._unsaved >= _PAGE // 4 or now() >= self._save_by:
                await self.save()
                self._check_running()
            wait, room = _POLL_SECONDS, _PAGE - len(ledger.out) - self._unsaved
            if room > 0:
                deliveries, more = await self._read(room)
                if deliveries:
                    return [(number, self._readers_copy(event)) for number, event in deliveries]
                if more:
                    await asyncio.sleep(0)  # a journal in memory never suspends
                    continue
                if due := ledger.next_due():
                    wait = min(wait, due[0] - now())
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._wakeup.wait()

    async def _read(self, room: int) -> tuple[list[Delivery], bool]:
        """One held session's events and a page of the feed, so that neither starves the other.

        The ledger changes only after the last `await`, so a cancelled read loses nothing.
        """
        ledger, now = self._ledger, asyncio.get_running_loop().time
        span, again, deliveries = None, list[Event](), list[Delivery]()
        if (due := ledger.next_due()) and due[0] <= now():
            try:
                span = due[1]
                limit = 1 if span.attempts else (room + 1) // 2
                read = getattr(self._feed, "read", None) or partial(self._scan, span)
                again = await read_span(read, span, limit)
            except RuntimeStopped:
                raise
            except GreenroomError as error:
                log.error("held events cannot be read", name=self.name, error=str(error))
                ledger.postpone(due[1], now())
                span = None
        page, offered = [], self._unread
        if len(ledger.held) < MOST_HELD and room > len(again):
            page = await self._feed.feed_after(ledger.head, room - len(again))
            self._unread -= 0 if page else offered
        if span:
            deliveries += ledger.release(span, again)
        if page:
            matching = sum(self.pattern.selects(e.topic, e.session_id) for _, _, e in page)
            self._unread = max(0, self._unread - matching)
            deliveries += ledger.admit(page)
        return deliveries, bool(page or span)

    async def _scan(self, span: Span, session_id: str, *, after: int, limit: int) -> list[Event]:
        """Stands in for the `read` of a bare `Feed`."""
        cursor, found = dict(self._saved_cursor), list[Event]()
        while len(found) < limit and (page := await self._feed.feed_after(cursor, _PAGE)):
            for partition, position, event in page:
                cursor[partition] = position
                if event.session_id == session_id and after < (event.seq or 0) <= span.through:
                    found.append(event)
        return found[:limit]

    def done(self, number: int) -> None:
        self._ledger.done(number)
        self._unsaved += 1
        self._wakeup.set()

    async def fail(self, number: int, error: str) -> int:
        if parked := self._ledger.fail(number, error, asyncio.get_running_loop().time()):
            log.error("event parked", name=self.name, session_id=parked.session_id, seq=parked.seq)
            self._save_by = 0.0
        self._wakeup.set()
        return self._ledger.given

    def progress(self) -> tuple[Cursor, SubscriptionState] | None:
        """What `save` would store, once the subscription has been entered."""
        return (dict(self._ledger.cursor), self._ledger.state()) if self._entered_on else None

    async def save(self) -> None:
        """Store how far the subscriber has got."""
        async with self._saving:
            if self._revoked or (progress := self.progress()) is None:
                return
            (cursor, state), handled = progress, self._unsaved
            self._save_by = asyncio.get_running_loop().time() + _POLL_SECONDS
            if self._store is None:
                cursor = cursor if self._ledger.floor is None else self._ledger.floor
            elif state != self._saved_state:
                self._saved_state = SubscriptionState(self.name, "")  # unknown, should it fail
                await self._store.save(state)
                self._saved_state = state
            if cursor != self._saved_cursor:
                await self._feed.save_cursor(self.name, cursor)
                self._saved_cursor = cursor
            self._unsaved -= handled
