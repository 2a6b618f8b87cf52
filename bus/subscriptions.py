"""What every subscription offers, and the live, bounded kind."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Literal, Self

from .copying import isolated
from .errors import InvalidArgument, RuntimeStopped, check_loop
from .event import GAP, Event, Gap
from .patterns import Pattern
from .sizes import QUEUE_BYTES, weight

Start = Literal["now", "beginning"]
Delivery = tuple[int, Event]
"""An event, and the rising number under which its outcome is reported."""


class Subscription:
    """Events that match a pattern: enter it with `async with`, then read it with `async for`.

    Each event is the reader's own copy.
    Reading raises `RuntimeStopped` once the runtime has stopped and nothing is left to read.
    """

    name: str | None = None
    """The name under which it is stored, if it is durable."""

    def __init__(
        self,
        pattern: Pattern,
        join: Callable[["Subscription"], None],
        leave: Callable[["Subscription"], None],
    ) -> None:
        self.pattern = pattern
        self._join = join
        self._show: Callable[[Event], Event] | None = None
        self._leave = leave
        self._wakeup = asyncio.Event()
        self._entered_on: asyncio.AbstractEventLoop | None = None
        self._stopped = False
        self._taken = 0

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

    def revoke(self) -> None:
        """Its name is no longer its own: stop, and save nothing more."""
        self.stop()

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

    # An `Attachment` reads with these instead, so that many events can be out at once.

    def park_after(self, max_attempts: int | None) -> None:
        """Before entering, say how many failures park an event."""

    async def take(self) -> list[Delivery]:
        """Wait for the next events. Each is to be reported to `done` or `fail`."""
        event = await anext(self)
        self._taken += 1
        return [(self._taken, event)]

    def done(self, number: int) -> None:
        """The event was handled."""

    async def fail(self, number: int, error: str) -> int:
        """The event failed. Its session's deliveries below the number returned are void."""
        return 0

    async def save(self) -> None:
        """Store how far the subscriber has got, if the subscription is durable."""

    def _readers_copy(self, event: Event) -> Event:
        return isolated(self._show(event) if self._show else event)

    def _check_entered(self) -> None:
        if self._entered_on is None:
            raise InvalidArgument("enter a subscription with `async with` before you read it")
        check_loop(self._entered_on)

    def _check_running(self) -> None:
        if self._stopped:
            raise RuntimeStopped(f"the subscription to {self.pattern.text!r} has stopped")


class LiveSubscription(Subscription):
    """Holds at most `buffer` events, or 64 MiB. The rest are counted in one `bus.gap`."""

    def __init__(
        self,
        pattern: Pattern,
        join: Callable[[Subscription], None],
        leave: Callable[[Subscription], None],
        buffer: int,
    ) -> None:
        super().__init__(pattern, join, leave)
        self._buffer = buffer
        self._events: deque[tuple[Event, int]] = deque()
        self._bytes = 0
        self.first_seq: int | None = None
        """The `seq` of the first stored event offered: where a replay hands over to this."""

    @property
    def lag(self) -> int:
        return len(self._events)

    def offer(self, event: Event) -> None:
        events = self._events
        if self.first_seq is None:
            self.first_seq = event.seq
        if not events:  # a reader that keeps up never pays for weighing
            events.append((event, 0))
        elif len(events) < self._buffer and self._bytes < QUEUE_BYTES:
            events.append((event, size := weight(event.data)))
            self._bytes += size
        else:
            missed = self._pop_gap() if events[-1][0].topic == GAP else 0
            events.append((Event(GAP, None, None, None, event.at, Gap(missed + 1)), 0))
        self._wakeup.set()

    def _pop_gap(self) -> int:
        gap, size = self._events.pop()
        self._bytes -= size
        return int(gap.data.missed)

    async def __anext__(self) -> Event:
        while not self._events:
            self._check_entered()
            self._check_running()
            self._wakeup.clear()
            await self._wakeup.wait()
        event, size = self._events.popleft()
        self._bytes -= size
        return self._readers_copy(event)
