"""The bus across shards.

An event is emitted on one shard alone, and a front end's subscription taps them all. A shard's own
subscribers hear that shard, so a plugin that runs in each handles every event once. A named
subscription of a front end reads the store itself; its taps only wake it, and hold its name.
"""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Self

from greenroom.bus import Bus, Event, Pattern, Subscription
from greenroom.bus.subscriptions import Delivery

from .link import Link, persist


class ShardBus(Bus):
    def tap(
        self,
        pattern: str,
        name: str | None,
        offer: Callable[[Event], object],
        tenant: str | None = None,
        on_revoke: Callable[[], object] | None = None,
    ) -> Callable[[], None]:
        """Hand this process's events to `offer` as they happen. Returns what ends that."""
        tap = _Tap(Pattern(pattern, tenant), self._join, self._leave, offer)
        tap.on_revoke = on_revoke
        tap.name = name
        self._join(tap)
        return partial(self._leave, tap)

    def tap_session(self, session_id: str, offer: Callable[[Event], object]) -> Callable[[], None]:
        watch = self.watch(session_id)
        watch._join(tap := _Tap(watch.pattern, watch._join, watch._leave, offer))
        return partial(watch._leave, tap)


class FrontBus(ShardBus):
    links: dict[int, Link]

    def _subscribe(self, *arguments: Any, **options: Any) -> Subscription:
        return _Tapping(super()._subscribe(*arguments, **options), list(self.links.values()))

    async def _publish(self, event: Event) -> None:
        """All that front ends publish passes through one shard, so everyone sees one order."""
        await self.links[0].call("emit", event, plain=False)

    async def _revoke_named(self, tenant: str) -> None:
        await super()._revoke_named(tenant)
        for link in self.links.values():
            await persist(partial(link.call, "revoke_named", tenant))

    async def drop(self, name: str) -> None:
        self._check_running()
        self._check_free(name)
        for link in self.links.values():
            await persist(partial(link.call, "drop", name))


class _Tap(Subscription):
    def __init__(self, pattern: Pattern, join: Any, leave: Any, offer: Callable[[Event], object]):
        super().__init__(pattern, join, leave)
        self._offer = offer
        self.on_revoke: Callable[[], object] | None = None

    @property
    def lag(self) -> int:
        return 0

    def offer(self, event: Event) -> None:
        self._offer(event)

    def revoke(self) -> None:
        if self.on_revoke:
            self.on_revoke()


class _Tapping(Subscription):
    """A front end's subscription, fed by a tap on every shard."""

    def __init__(self, inner: Subscription, links: list[Link]) -> None:
        super().__init__(inner.pattern, inner._join, inner._leave)
        self.name = inner.name
        self._inner = inner
        self._links = links
        self._taps: list[tuple[Link, int]] = []

    @property
    def lag(self) -> int:
        return self._inner.lag

    def ahead(self) -> list[Event]:
        return self._inner.ahead()

    def stop(self) -> None:
        super().stop()
        self._inner.stop()

    async def __aenter__(self) -> Self:
        wanted = (self.pattern.text, self.name, self.pattern.tenant)
        try:
            for link in self._links:  # in one order, so that of two who want a name, one gets it
                tap = partial(link.tap, self._inner, "tap", *wanted)
                self._taps.append((link, (await persist(tap))[0]))
            await self._inner.__aenter__()
        except BaseException:
            await self._untap()
            raise
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        async with AsyncExitStack() as leaving:
            leaving.push_async_callback(self._untap)
            leaving.push_async_callback(self._inner.__aexit__, error_type)
            if self._stopped:
                await self._inner.save()  # a stopped one leaves that to whoever stopped it

    async def __anext__(self) -> Event:
        return await self._inner.__anext__()

    def park_after(self, max_attempts: int | None) -> None:
        self._inner.park_after(max_attempts)

    async def take(self) -> list[Delivery]:
        return await self._inner.take()

    def done(self, number: int) -> None:
        self._inner.done(number)

    async def fail(self, number: int, error: str) -> int:
        return await self._inner.fail(number, error)

    async def save(self) -> None:
        await self._inner.save()

    async def _untap(self) -> None:
        taps, self._taps = self._taps, []
        for link, number in taps:
            link.untap(number)
        if self.name is not None:  # once these are answered, the name is free for any front end
            present = [link.call("nothing") for link, _ in taps if link.up.is_set()]
            await asyncio.gather(*present, return_exceptions=True)
