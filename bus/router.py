"""The bus: routes each event to the subscriptions that match it, and never waits for one."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from datetime import datetime
from functools import partial
from itertools import chain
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
from .tenancy import split, tenant_of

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
        self._by_tenant: dict[str, list[Subscription]] = {}
        self._by_name: dict[str, Subscription] = {}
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
        if name is not None:
            check_name(name)
            if tenant := tenant_of(name):
                raise InvalidArgument(
                    f"{name!r} is a tenant's subscription; use runtime.tenant({tenant!r}).bus"
                )
        return self._subscribe(Pattern(pattern), name, start, buffer, None)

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
        subscription = self.subscribe(pattern, name=name, start=start)
        return await self._attach(subscription, target, concurrency, max_attempts)

    async def named(self) -> list[SubscriptionInfo]:
        """Every named subscription with its lag, whether or not it has a consumer."""
        return await self._describe(None)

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
        await self._publish(self._own_event(topic, data))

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
        if self._by_tenant:
            for subscription in self._by_tenant.get(event.tenant or "", ()):
                if subscription.pattern.selects(event.topic, event.session_id):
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
        return [*self._by_topic, *chain.from_iterable(self._by_tenant.values())]

    async def stop(self, grace: float) -> None:
        """Let callbacks finish for `grace` seconds, save the cursors and wake every reader."""
        self._stopped = True
        named = [each for each in self._by_name.values() if isinstance(each, NamedSubscription)]
        await asyncio.gather(*(attachment.close(grace) for attachment in self._attachments))
        for group in (self.subscriptions(), *self._by_session.values()):
            for subscription in group:
                subscription.stop()
        for subscription in named:
            try:
                await subscription.save()
            except GreenroomError as error:
                log.warning("cursor not saved", name=subscription.name, error=str(error))

    # These take stored names. A tenant's view calls them, and a front end of shards extends them.

    def _subscribe(
        self,
        pattern: Pattern,
        name: str | None,
        start: Start,
        buffer: int,
        show: Callable[[Event], Event] | None,
    ) -> Subscription:
        subscription: Subscription
        if start not in ("now", "beginning"):
            raise InvalidArgument(f"start must be 'now' or 'beginning', not {start!r}")
        if name is not None:
            stores = (self._feed, self._registry.store)
            subscription = NamedSubscription(pattern, self._join, self._leave, *stores, name, start)
        elif start == "beginning":
            raise InvalidArgument("start='beginning' reads stored events, so it needs a name")
        elif buffer < 1:
            raise InvalidArgument(f"buffer must be at least 1, not {buffer}")
        else:
            subscription = LiveSubscription(pattern, self._join, self._leave, buffer)
        subscription._show = show
        return subscription

    async def _attach(
        self, subscription: Subscription, target: Target, concurrency: int, max_attempts: int | None
    ) -> Attachment:
        callback = partial(self._ask, target) if isinstance(target, pykka.ActorRef) else target
        if not callable(callback):
            raise InvalidArgument(f"a subscriber is a callable or an ActorRef, not {target!r}")
        check_delivery(subscription.name, concurrency, max_attempts)
        subscription.park_after(max_attempts)
        attachment = Attachment(await subscription.__aenter__(), callback, concurrency)
        self._attachments = [*(a for a in self._attachments if not a.closed), attachment]
        return attachment

    def _own_event(self, topic: str, data: Any) -> Event:
        self._check_running()
        self.check_own_topic(topic)
        check_published(data)
        return Event(topic, None, None, None, self._clock(), data)

    async def _publish(self, event: Event) -> None:
        self.emit(event)

    async def _describe(self, tenant: str | None) -> list[SubscriptionInfo]:
        check_loop(self.loop)
        if self._registry.store is not None:
            return await self._registry.describe(tenant)
        return [  # all that is known is what consumers have heard of
            SubscriptionInfo(name, each.pattern.text, each.lag)
            for name, each in self._by_name.items()
            if tenant in (None, each.pattern.tenant)
        ]

    async def _revoke_named(self, tenant: str) -> None:
        """Stop the consumers of a tenant's named subscriptions, and free the names."""
        check_loop(self.loop)
        for subscription in [each for each in self._by_tenant.get(tenant, ()) if each.name]:
            subscription.revoke()
            self._leave(subscription)
            await subscription.save()  # it only waits for a save that is under way
            await self._registry.drop(subscription.name or "")

    async def _drop_named(self, tenant: str) -> None:
        for state in await store.states() if (store := self._registry.store) else ():
            if tenant_of(state.name) == tenant:
                await self.drop(state.name)

    def _join(self, subscription: Subscription) -> None:
        self._check_running()
        if subscription.name is not None:
            self._check_free(subscription.name)
            self._by_name[subscription.name] = subscription
        if tenant := subscription.pattern.tenant:
            self._by_tenant.setdefault(tenant, []).append(subscription)
        else:
            self._by_topic.append(subscription)
            self._routes.clear()

    def _leave(self, subscription: Subscription) -> None:
        if (name := subscription.name) and self._by_name.get(name) is subscription:
            del self._by_name[name]
        if tenant := subscription.pattern.tenant:
            if subscription in (own := self._by_tenant.get(tenant, [])):
                own.remove(subscription)
                if not own:
                    del self._by_tenant[tenant]
        elif subscription in self._by_topic:
            self._by_topic.remove(subscription)
            self._routes.clear()

    def _consumer(self, name: str) -> NamedSubscription | None:
        consumer = self._by_name.get(name)
        return consumer if isinstance(consumer, NamedSubscription) else None

    def _check_free(self, name: str) -> None:
        if name in self._by_name:
            raise SubscriptionBusy(
                f"subscription {split(name)[1]!r} has a consumer; close that one first"
            )

    def _check_running(self) -> None:
        if self._stopped:
            raise RuntimeStopped("the runtime has stopped")
        check_loop(self.loop)
