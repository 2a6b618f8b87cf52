"""`client.bus`: the bus of a runtime in another process."""

import asyncio
import secrets
from collections import deque
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, Self

import pykka
from msgspec.structs import replace

from greenroom.bus import (
    GAP,
    Attachment,
    Event,
    Gap,
    GreenroomError,
    InvalidArgument,
    Pattern,
    Start,
    Subscription,
    Target,
    utc_now,
)
from greenroom.kernel import ask

from .caller import Caller
from .calls import Batches, Stream
from .runtime_calls import Acknowledge, Consume, Drop, Publish, Subscribe

_LEAVE_SECONDS = 10.0


class RemoteBus:
    """Each call does what that of `Bus` does. Published data travels as JSON."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._attachments: list[Attachment] = []
        self._open: set[Subscription] = set()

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
        self, pattern: str, target: Target, *, name: str | None = None, start: Start = "now"
    ) -> Attachment:
        """It outlasts any outage of the runtime."""
        callback = partial(ask, target) if isinstance(target, pykka.ActorRef) else target
        if not callable(callback):
            raise InvalidArgument(f"a subscriber is a callable or an ActorRef, not {target!r}")
        subscription = self.subscribe(pattern, name=name, start=start)
        assert isinstance(subscription, _Remote)
        attachment = Attachment(await subscription.__aenter__(), callback)
        subscription.caller.patience = float("inf")  # there is no one to raise an error to
        self._attachments = [*(a for a in self._attachments if not a.closed), attachment]
        return attachment

    async def drop(self, name: str) -> None:
        await self._caller.call(Drop(name))

    async def publish(self, topic: str, data: Any = None) -> None:
        await self._caller.call(Publish(topic, data))

    async def stop(self, grace: float) -> None:
        """Let callbacks finish for `grace` seconds, and end every subscription."""
        await asyncio.gather(*(attachment.close(grace) for attachment in self._attachments))
        await asyncio.gather(*(each.__aexit__(asyncio.CancelledError) for each in self._open))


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
            self._check_running()
            if self._reading and self._reading.done():
                failed = self._reading
                self._read_on(self.caller.follow(self._request))  # for whoever asks again
                failed.result()
            self._wakeup.clear()
            self._drained.set()
            await self._wakeup.wait()
        return self._events.popleft()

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
    """

    name: str

    def __init__(self, caller: Caller, held_in: set[Subscription], request: Consume) -> None:
        super().__init__(caller, held_in, request.topic)
        self.name = request.name
        self._consume = request
        self._given = self._handled = self._acknowledged = 0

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
        return self._consume

    def _reopened(self) -> None:
        """Nothing is missed: what was not acknowledged comes again."""
