"""The two kinds of subscription: live and bounded, or named and durable."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, Self

from .copying import isolated
from .errors import InvalidArgument, RuntimeStopped, check_loop
from .event import GAP, Event, Gap
from .feed import Feed, Placed
from .patterns import Pattern

Start = Literal["now", "beginning"]

_PAGE = 512
_POLL_SECONDS = 1.0  # other processes may write the same store, and they do not wake us


class Subscription:
    """Events that match a pattern: enter it with `async with`, then read it with `async for`.

    Each event is the reader's own copy.
    Reading raises `RuntimeStopped` once the runtime has stopped and nothing is left to read.
    """

    name: str | None = None

    def __init__(
        self,
        pattern: Pattern,
        join: Callable[["Subscription"], None],
        leave: Callable[["Subscription"], None],
    ) -> None:
        self.pattern = pattern
        self._join = join
        self._leave = leave
        self._wakeup = asyncio.Event()
        self._entered_on: asyncio.AbstractEventLoop | None = None
        self._stopped = False

    @property
    def lag(self) -> int:
        """How many events are known to be waiting for the subscriber."""
        raise NotImplementedError

    def offer(self, event: Event) -> None:
        """Take a published event without waiting."""
        raise NotImplementedError

    def ahead(self) -> list[Event]:
        """Some of the events that will be read next. None of them counts as handled."""
        return []

    def stop(self) -> None:
        self._stopped = True
        self._wakeup.set()

    async def __aenter__(self) -> Self:
        self._join(self)
        self._entered_on = asyncio.get_running_loop()
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        self._leave(self)
        self.stop()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        raise NotImplementedError

    def _check_entered(self) -> None:
        if self._entered_on is None:
            raise InvalidArgument("enter a subscription with `async with` before you read it")
        check_loop(self._entered_on)

    def _check_running(self) -> None:
        if self._stopped:
            raise RuntimeStopped(f"the subscription to {self.pattern.text!r} has stopped")


class LiveSubscription(Subscription):
    """Holds at most `buffer` events. Those that do not fit are counted in one `bus.gap`."""

    def __init__(
        self,
        pattern: Pattern,
        join: Callable[[Subscription], None],
        leave: Callable[[Subscription], None],
        buffer: int,
    ) -> None:
        super().__init__(pattern, join, leave)
        self._buffer = buffer
        self._events: deque[Event] = deque()
        self.first_seq: int | None = None
        """The `seq` of the first stored event offered: where a replay hands over to this."""

    @property
    def lag(self) -> int:
        return len(self._events)

    def offer(self, event: Event) -> None:
        events = self._events
        if self.first_seq is None:
            self.first_seq = event.seq
        if len(events) < self._buffer:
            events.append(event)
        else:
            missed = events.pop().data.missed if events[-1].topic == GAP else 0
            events.append(Event(GAP, None, None, None, event.at, Gap(missed + 1)))
        self._wakeup.set()

    async def __anext__(self) -> Event:
        while not self._events:
            self._check_entered()
            self._check_running()
            self._wakeup.clear()
            await self._wakeup.wait()
        return isolated(self._events.popleft())


class NamedSubscription(Subscription):
    """Reads stored events behind a stored cursor, so each arrives at least once.

    An event counts as handled when the next is asked for, or the block ends without an error.
    The cursor is saved between pages and on leaving, so a crash repeats one page at most.
    """

    name: str

    def __init__(
        self,
        pattern: Pattern,
        join: Callable[[Subscription], None],
        leave: Callable[[Subscription], None],
        feed: Feed,
        name: str,
        start: Start,
    ) -> None:
        super().__init__(pattern, join, leave)
        self.name = name
        self._feed = feed
        self._start = start
        self._cursor: dict[int, int] = {}
        self._unsaved = False
        self._page: deque[Placed] = deque()
        self._current: Placed | None = None
        self._unread = 0

    @property
    def lag(self) -> int:
        return self._unread

    def offer(self, event: Event) -> None:
        if event.seq is not None:
            self._unread += 1
            self._wakeup.set()

    def ahead(self) -> list[Event]:
        return [placed.event for placed in self._page if self.pattern.matches(placed.event.topic)]

    async def __aenter__(self) -> Self:
        self._join(self)
        try:
            cursor = await self._feed.load_cursor(self.name)
            if cursor is None:
                cursor = await self._feed.feed_end() if self._start == "now" else {}
                await self._feed.save_cursor(self.name, cursor)
        except BaseException:
            self._leave(self)
            raise
        self._cursor, self._entered_on = dict(cursor), asyncio.get_running_loop()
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
        while True:
            self._mark_handled()
            self._check_running()
            if not self._page:
                await self._fetch()
                continue
            self._current = self._page.popleft()
            if self.pattern.matches(self._current.event.topic):
                self._unread = max(0, self._unread - 1)
                return isolated(self._current.event)

    async def save(self) -> None:
        """Store how far the subscriber has got."""
        if self._unsaved:
            cursor = dict(self._cursor)
            await self._feed.save_cursor(self.name, cursor)
            self._unsaved = cursor != self._cursor

    def _mark_handled(self) -> None:
        if placed := self._current:
            self._cursor[placed.partition] = placed.position
            self._current, self._unsaved = None, True

    async def _fetch(self) -> None:
        self._check_entered()
        await self.save()
        self._check_running()
        self._wakeup.clear()
        self._page.extend(await self._feed.feed_after(self._cursor, _PAGE))
        if not self._page and not self._wakeup.is_set():
            self._unread = 0
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._wakeup.wait()
