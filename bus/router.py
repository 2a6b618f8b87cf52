"""The bus: routes each event to the subscriptions that match it, and never waits for one."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from datetime import datetime
from functools import partial
from typing import Any

import pykka

from .attachment import Attachment, check_delivery
from .backlog import Parked, SubscriptionInfo
from .errors import GreenroomError, InvalidArgument, RuntimeStopped, SubscriptionBusy, check_loop
from .event import GAP, Event, utc_now
from .feed import Feed
from .log import Log
from .named import NamedSubscription
from .patterns import Pattern, check_own_topic
from .registry import Registry, check_name
from .sizes import check_published
from .subscriptions import LiveSubscription, Start, Subscription

log = Log("greenroom.bus")

Target = Callable[[Event], object] | pykka.ActorRef[Any]

DEFAULT_BUFFER = 10_000
_CACHED_ROUTES = 1024
_EVERYTHING = Pattern("**")


class Bus:
    """Topics for everyone. Use it from the runtime's event loop."""

    def __init__(
        self,
        feed: Feed,
        ask: Callable[[pykka.ActorRef[Any], Event], Awaitable[object]],
        *,
        built_in: Collection[str] = (),
        clock: Callable[[], datetime] = utc_now,
    ) -> None:
        self._feed = feed
        self._registry = Registry(feed, self._consumer)
        self._ask = ask
        self._built_in = {GAP, *built_in}
        self._clock = clock
        self._by_topic: list[Subscription] = []
        self._by_session: dict[str | None, list[Subscription]] = {}
        self._routes: dict[str, list[Subscription]] = {}
        self._attachments: list[Attachment] = []
        self._stopped = False
        self.loop: asyncio.AbstractEventLoop | None = None
        """If set, calls made on any other event loop are refused."""

    def subscribe(
        self,
        pattern: str,
        *,
        name: str | None = None,
        start: Start = "now",
        buffer: int = DEFAULT_BUFFER,
    ) -> Subscription:
        """Subscribe with `async with`. A `name` makes it durable, for stored events only."""
        if start not in ("now", "beginning"):
            raise InvalidArgument(f"start must be 'now' or 'beginning', not {start!r}")
        if name is not None:
            check_name(name)
            return NamedSubscription(
                Pattern(pattern),
                self._join,
                self._leave,
                self._feed,
                self._registry.store,
                name,
                start,
            )
        if start == "beginning":
            raise InvalidArgument("start='beginning' reads stored events, so it needs a name")
        if buffer < 1:
            raise InvalidArgument(f"buffer must be at least 1, not {buffer}")
        return LiveSubscription(Pattern(pattern), self._join, self._leave, buffer)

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
        """Deliver matching events to a callback (plain or async) or to a pykka actor.

        Args:
            name: Makes it durable. An event that fails is then offered again with backoff, and
                holds back the later events of its own session.
            concurrency: How many calls may run at once, each for a different session.
            max_attempts: After this many failures an event is parked, and its session goes on.

        Raises:
            SubscriptionBusy: The name has a consumer already.
        """
        callback = partial(self._ask, target) if isinstance(target, pykka.ActorRef) else target
        if not callable(callback):
            raise InvalidArgument(f"a subscriber is a callable or an ActorRef, not {target!r}")
        check_delivery(name, concurrency, max_attempts)
        subscription = self.subscribe(pattern, name=name, start=start)
        subscription.park_after(max_attempts)
        attachment = Attachment(await subscription.__aenter__(), callback, concurrency)
        self._attachments = [*(a for a in self._attachments if not a.closed), attachment]
        return attachment

    async def named(self) -> list[SubscriptionInfo]:
        """Every named subscription with its lag, whether or not it has a consumer."""
        check_loop(self.loop)
        if self._registry.store is None:  # all that is known is what consumers have heard of
            open_ = (each for each in self._by_topic if each.name)
            return [SubscriptionInfo(e.name or "", e.pattern.text, e.lag) for e in open_]
        return await self._registry.describe()

    async def parked(
        self, name: str, *, session_id: str | None = None, limit: int = 1000
    ) -> list[Parked]:
        """The oldest parked events of a subscription: up to `limit` of them, or 64 MiB.

        Raises:
            InvalidArgument: No subscription has this name.
        """
        check_loop(self.loop)
        return await self._registry.parked(name, session_id, limit)

    async def retry(self, name: str, *, session_id: str | None = None) -> int:
        """Offer parked events again, now or to the next consumer. Returns how many.

        Raises:
            InvalidArgument: No subscription has this name.
        """
        check_loop(self.loop)
        return await self._registry.judge(name, session_id, "retry")

    async def discard(self, name: str, *, session_id: str | None = None) -> int:
        """Give up on parked events. Like `retry` in all else."""
        check_loop(self.loop)
        return await self._registry.judge(name, session_id, "discard")

    async def drop(self, name: str) -> None:
        """Forget a named subscription, with its cursor and its parked events."""
        check_loop(self.loop)
        self._check_free(name)
        await self._registry.drop(name)

    async def publish(self, topic: str, data: Any = None) -> None:
        """Publish a live event under a topic of the application's own.

        Raises:
            LimitExceeded: `data` holds over 64 MiB of text, or over 500,000 values.
        """
        self._check_running()
        self.check_own_topic(topic)
        check_published(data)
        self.emit(Event(topic, None, None, None, self._clock(), data))

    # The rest is for the runtime that owns the bus.

    def check_own_topic(self, topic: str) -> None:
        check_own_topic(topic, self._built_in)

    def emit(self, event: Event) -> None:
        """Route any event, built-in topics included."""
        route = self._routes.get(event.topic)
        if route is None:
            if len(self._routes) >= _CACHED_ROUTES:
                self._routes.clear()
            route = [each for each in self._by_topic if each.pattern.matches(event.topic)]
            self._routes[event.topic] = route
        for subscription in route:
            subscription.offer(event)
        if event.session_id in self._by_session:
            self.show(event.session_id, event)

    def show(self, session_id: str | None, event: Event) -> None:
        """Offer an event only to those who watch one session."""
        for subscription in self._by_session.get(session_id, ()):
            subscription.offer(event)

    def watch(self, session_id: str, buffer: int = DEFAULT_BUFFER) -> LiveSubscription:
        """Subscribe to one session's events, at no cost to the events of any other."""

        def join(subscription: Subscription) -> None:
            self._check_running()
            self._by_session.setdefault(session_id, []).append(subscription)

        def leave(subscription: Subscription) -> None:
            self._by_session[session_id].remove(subscription)
            if not self._by_session[session_id]:
                del self._by_session[session_id]

        return LiveSubscription(_EVERYTHING, join, leave, buffer)

    def subscriptions(self) -> list[Subscription]:
        """The open subscriptions by topic, for measuring their lag."""
        return list(self._by_topic)

    async def stop(self, grace: float) -> None:
        """Let callbacks finish for `grace` seconds, save the cursors and wake every reader."""
        self._stopped = True
        named = [each for each in self._by_topic if isinstance(each, NamedSubscription)]
        await asyncio.gather(*(attachment.close(grace) for attachment in self._attachments))
        for group in (self._by_topic, *self._by_session.values()):
            for subscription in group:
                subscription.stop()
        for subscription in named:
            try:
                await subscription.save()
            except GreenroomError as error:
                log.warning("cursor not saved", name=subscription.name, error=str(error))

    def _join(self, subscription: Subscription) -> None:
        self._check_running()
        if subscription.name is not None:
            self._check_free(subscription.name)
        self._by_topic.append(subscription)
        self._routes.clear()

    def _leave(self, subscription: Subscription) -> None:
        if subscription in self._by_topic:
            self._by_topic.remove(subscription)
            self._routes.clear()

    def _consumer(self, name: str) -> NamedSubscription | None:
        named = (each for each in self._by_topic if isinstance(each, NamedSubscription))
        return next((each for each in named if each.name == name), None)

    def _check_free(self, name: str) -> None:
        if any(each.name == name for each in self._by_topic):
            raise SubscriptionBusy(f"subscription {name!r} has a consumer; close that one first")

    def _check_running(self) -> None:
        if self._stopped:
            raise RuntimeStopped("the runtime has stopped")
        check_loop(self.loop)
