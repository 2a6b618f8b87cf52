"""`client.bus`: the bus of a runtime in another process."""

import asyncio
import secrets
from collections import deque
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, Self

import msgspec
import pykka
from msgspec.structs import replace

from greenroom.bus import (
    GAP,
    Attachment,
    Event,
    Gap,
    GreenroomError,
    InvalidArgument,
    Parked,
    Pattern,
    Start,
    Subscription,
    SubscriptionInfo,
    Target,
    utc_now,
)
from greenroom.bus.attachment import check_delivery
from greenroom.bus.subscriptions import Delivery
from greenroom.kernel import ask

from .caller import Caller
from .calls import Batches, Stream
from .runtime_calls import (
    Acknowledge,
    Consume,
    Discard,
    Drop,
    ListParked,
    ListSubscriptions,
    Publish,
    Report,
    Retry,
    Subscribe,
)
from .wire import TOPICS

_LEAVE_SECONDS = 10.0


class RemoteBus:
    """Each call does what that of `Bus` does. Published data travels as JSON."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._attachments: list[Attachment] = []
        self._open: set[Subscription] = set()

    def _through(self, caller: Caller) -> "RemoteBus":
        """A bus on another caller, whose subscriptions end with this one's."""
        other = RemoteBus(caller)
        other._attachments, other._open = self._attachments, self._open
        return other

    def subscribe(
        self, pattern: str, *, name: str | None = None, start: Start = "now", buffer: int = 10_000
    ) -> Subscription:
        """After a lost connection, a live one gets a `bus.gap` of 0: nobody knows how many."""
        if name is not None:
            return _Named(self._caller, self._open, Consume(name, "", pattern, start))
        if start != "now":
            raise InvalidArgument(f"start must be 'now' unless there is a name, not {start!r}")
        return _Live(self._caller, self._open, Subscribe((pattern,), buffer))

    async def attach(
        self,
        pattern: str,
        target: Target,
        *,
        name: str | None = None,
        start: Start = "now",
        concurrency: int = 1,
        max_attempts: int | None = None,
    ) -> Attachment:
        """It outlasts any outage of the runtime."""
        callback = partial(ask, target) if isinstance(target, pykka.ActorRef) else target
        if not callable(callback):
            raise InvalidArgument(f"a subscriber is a callable or an ActorRef, not {target!r}")
        check_delivery(name, concurrency, max_attempts)
        subscription = self.subscribe(pattern, name=name, start=start)
        subscription.park_after(max_attempts)
        assert isinstance(subscription, _Remote)
        attachment = Attachment(await subscription.__aenter__(), callback, concurrency)
        subscription.caller.patience = float("inf")  # there is no one to raise an error to
        self._attachments[:] = [*(a for a in self._attachments if not a.closed), attachment]
        return attachment

    async def named(self) -> list[SubscriptionInfo]:
        return await self._caller.call(ListSubscriptions())

    async def parked(
        self, name: str, *, session_id: str | None = None, limit: int = 1000
    ) -> list[Parked]:
        return list(map(_typed, await self._caller.call(ListParked(name, session_id, limit))))

    async def retry(self, name: str, *, session_id: str | None = None) -> int:
        return await self._caller.call(Retry(name, session_id))

    async def discard(self, name: str, *, session_id: str | None = None) -> int:
        return await self._caller.call(Discard(name, session_id))

    async def drop(self, name: str) -> None:
        await self._caller.call(Drop(name))

    async def publish(self, topic: str, data: Any = None) -> None:
        await self._caller.call(Publish(topic, data))

    async def stop(self, grace: float) -> None:
        """Let callbacks finish for `grace` seconds, and end every subscription."""
        await asyncio.gather(*(attachment.close(grace) for attachment in self._attachments))
        await asyncio.gather(*(each.__aexit__(asyncio.CancelledError) for each in self._open))


def _typed(event: Parked) -> Parked:
    kind = TOPICS.get(event.topic) if event.built_in and event.data is not None else None
    return event if kind is None else replace(event, data=msgspec.convert(event.data, kind))


class _Remote(Subscription):
    """A task reads the stream one batch ahead, so a cancelled wait for an event loses nothing."""

    def __init__(self, caller: Caller, held_in: set[Subscription], pattern: str) -> None:
        super().__init__(Pattern(pattern), held_in.add, held_in.discard)
        self.caller = Caller(caller.link, caller.patience)
        self._events: deque[Event] = deque()
        self._drained = asyncio.Event()
        self._reading: asyncio.Task[None] | None = None

    @property
    def lag(self) -> int:
        return len(self._events)

    async def __aenter__(self) -> Self:
        batches = self.caller.follow(self._request)
        await anext(batches)
        self._read_on(batches)
        return await super().__aenter__()

    async def __aexit__(self, error_type: object, *_: object) -> None:
        await super().__aexit__(error_type)
        if reading := self._reading:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)

    async def __anext__(self) -> Event:
        while not self._events:
            await self._wait()
        return self._events.popleft()

    async def _wait(self) -> None:
        self._check_running()
        if self._reading and self._reading.done():
            failed = self._reading
            self._read_on(self.caller.follow(self._request))  # for whoever asks again
            failed.result()
        self._wakeup.clear()
        self._drained.set()
        await self._wakeup.wait()

    def _read_on(self, batches: Batches[Event]) -> None:
        self._reading = asyncio.create_task(self._read(batches))
        self._reading.add_done_callback(lambda _: self._wakeup.set())

    async def _read(self, batches: Batches[Event]) -> None:
        async with aclosing(batches):
            async for batch in batches:
                if batch:
                    self._events.extend(batch)
                else:
                    self._reopened()
                self._wakeup.set()
                while self._events:
                    self._drained.clear()
                    await self._drained.wait()

    def _request(self) -> Stream[Event]:
        raise NotImplementedError

    def _reopened(self) -> None:
        raise NotImplementedError


class _Live(_Remote):
    def __init__(self, caller: Caller, held_in: set[Subscription], request: Subscribe) -> None:
        super().__init__(caller, held_in, request.topic[0])
        self._subscribe = request

    def _request(self) -> Subscribe:
        return self._subscribe

    def _reopened(self) -> None:
        self._events.append(Event(GAP, None, None, None, utc_now(), Gap(0)))


class _Named(_Remote):
    """Counts the events of its connection, and acknowledges them whenever it has run out.

    A new connection is opened only when no event of the last is left, and starts a new count.
    The numbers of `take` run on across connections, from `_first` for the present one.
    """

    name: str

    def __init__(self, caller: Caller, held_in: set[Subscription], request: Consume) -> None:
        super().__init__(caller, held_in, request.topic)
        self.name = request.name
        self._consume = request
        self._given = self._handled = self._acknowledged = self._first = 0
        self._done: set[int] = set()
        self._asked = False

    def park_after(self, max_attempts: int | None) -> None:
        self._consume = replace(self._consume, max_attempts=max_attempts)

    async def take(self) -> list[Delivery]:
        self._check_running()
        while not self._events:
            if self._done or not self._asked:
                self._asked = True
                try:
                    await self._send(self._report(more=True))
                except GreenroomError:
                    self._asked = False
                    raise
            else:
                await self._wait()
        deliveries = list(enumerate(self._events, self._taken))
        self._events.clear()
        self._taken += len(deliveries)
        self._asked = False
        return deliveries

    def done(self, number: int) -> None:
        if number >= self._first:
            self._done.add(number - self._first)
            self._wakeup.set()

    async def fail(self, number: int, error: str) -> int:
        if number >= (first := self._first):
            report, sent = self._report(failed=number - first, error=error[:200]), None
            with suppress(GreenroomError):
                sent = await self._send(report)
            if first == self._first:
                if sent is not None:
                    return first + sent
                await self._reconnect()
        return self._first  # the present connection offers it again

    async def save(self) -> None:
        if self._done:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LEAVE_SECONDS):
                    await self.caller.link.call(self._report())

    def _report(self, **news: Any) -> Report:
        """Reports may overtake each other, so each repeats what is not yet known to have come."""
        done = tuple(self._done)
        return Report(self.name, self._consume.consumer, done, **news)

    async def _send(self, report: Report) -> int | None:
        sent = await self.caller.call(report)
        if report.consumer == self._consume.consumer:
            self._done.difference_update(report.done)
        return sent

    async def _reconnect(self) -> None:
        """The failure was not heard, so have all that is unreported sent again."""
        broken = self._reading
        self._events.clear()
        self._first, self._done = self._taken, set()
        if broken and not self._stopped:
            self._read_on(self.caller.follow(self._request))
            broken.cancel()
            await asyncio.gather(broken, return_exceptions=True)

    async def __anext__(self) -> Event:
        self._check_running()
        news, self._handled = self._given > self._acknowledged, self._given
        if news and not self._events:
            await self.caller.call(Acknowledge(self.name, self._consume.consumer, self._handled))
            self._acknowledged = self._handled
        event = await super().__anext__()
        self._given += 1
        return event

    async def __aexit__(self, error_type: object, *_: object) -> None:
        self.stop()
        handled = self._given if error_type is None else self._handled
        try:
            with suppress(GreenroomError, TimeoutError):  # the events then come again
                async with asyncio.timeout(_LEAVE_SECONDS):
                    leave = Acknowledge(self.name, self._consume.consumer, handled, leave=True)
                    await self.caller.link.call(leave)
        finally:
            await super().__aexit__(error_type)

    def _request(self) -> Consume:
        self._check_running()
        self._consume = replace(self._consume, consumer=secrets.token_hex(12))
        self._given = self._handled = self._acknowledged = 0
        self._first, self._done = self._taken, set()
        return self._consume

    def _reopened(self) -> None:
        """Nothing is missed: what was not acknowledged comes again."""
        self._asked = False
