"""Named subscriptions that are read from another process.

A connection's events are numbered from 0. A consumer that handles them in order acknowledges a
count, and gets the next batch when it has acknowledged all. One that works on several sessions at
once reports outcomes by number, and asks for more. What is unreported when a connection breaks
comes again on the next.
"""

import asyncio

from greenroom.bus import Bus, Event, InvalidArgument, RuntimeStopped, Subscription
from greenroom.client import Batches
from greenroom.client.runtime_calls import Acknowledge, Consume, Report

_KEPT_ANSWERS = 512


class _Consumer:
    def __init__(self, subscription: Subscription) -> None:
        self._subscription = subscription
        self._sent = self._handled = 0
        self._wanted = asyncio.Event()
        self._wanted.set()
        self._answers: dict[int, int] = {}
        """By the number that failed, so that a report which is repeated voids nothing more."""
        self._leaving: asyncio.Future[None] | None = None

    async def batch(self) -> list[Event]:
        await self._wanted.wait()
        if self._leaving:
            raise RuntimeStopped("the consumer has left the subscription")
        deliveries = await self._subscription.take()
        self._wanted.clear()
        self._sent += len(deliveries)
        return [event for _, event in deliveries]

    def acknowledge(self, handled: int) -> None:
        self._check_sent(handled)
        if not self._leaving:
            for number in range(self._handled, handled):
                self._subscription.done(number)
            self._handled = max(self._handled, handled)
            if self._handled == self._sent:
                self._wanted.set()

    async def report(self, news: Report) -> int | None:
        self._check_sent(max((*news.done, -1 if news.failed is None else news.failed)) + 1)
        if self._leaving:
            return None
        for number in news.done:
            self._subscription.done(number)
        if news.more:
            self._wanted.set()
        if news.failed is None:
            return self._sent
        if news.failed not in self._answers:
            if len(self._answers) >= _KEPT_ANSWERS:
                del self._answers[next(iter(self._answers))]
            self._answers[news.failed] = await self._subscription.fail(news.failed, news.error)
        return self._answers[news.failed]

    def _check_sent(self, count: int) -> None:
        if count > self._sent:
            raise InvalidArgument(f"only {self._sent} events were sent, not {count}")

    async def leave(self) -> None:
        self._leaving = self._leaving or asyncio.ensure_future(self._save_and_leave())
        await asyncio.shield(self._leaving)

    async def _save_and_leave(self) -> None:
        try:
            await self._subscription.__aexit__(None)
        finally:
            self._wanted.set()


class Consumers:
    def __init__(self) -> None:
        self._open: dict[tuple[str | None, str, str], _Consumer] = {}

    async def consume(self, request: Consume, bus: Bus, tenant: str | None) -> Batches[Event]:
        subscription = bus.subscribe(request.topic, name=request.name, start=request.start)
        subscription.park_after(request.max_attempts)
        consumer = _Consumer(await subscription.__aenter__())
        who = (tenant, request.name, request.consumer)
        self._open[who] = consumer
        try:
            yield []
            while True:
                yield await consumer.batch()
        finally:
            if self._open.get(who) is consumer:
                del self._open[who]
            await consumer.leave()

    async def acknowledge(self, request: Acknowledge, tenant: str | None) -> None:
        """For a connection that has gone it does nothing, and the events come again."""
        if consumer := self._open.get((tenant, request.name, request.consumer)):
            consumer.acknowledge(request.handled)
            if request.leave:
                await consumer.leave()

    async def report(self, request: Report, tenant: str | None) -> int | None:
        """How many events had been sent when it was heard, or None if the connection has gone."""
        consumer = self._open.get((tenant, request.name, request.consumer))
        return await consumer.report(request) if consumer else None
