"""The model's provider: it has a few slots, goes away, and fails some requests for ever."""

import asyncio
from collections import Counter
from contextlib import contextmanager

from greenroom.actors import Capacity, ModelUnavailable
from greenroom.bus.tenancy import tenant_of

AWAY = "the provider is away"
OUTAGE_SECONDS = 3


class Provider:
    def __init__(self, life):
        self._life = life
        self.capacity = None
        if {"slots", "outages"} & {*life.features}:
            slots = life.random.choice([1, 1, 2]) if "slots" in life.features else 20
            most = life.random.choice([1, 100, 100])
            self.capacity = Capacity(slots, max_waiting=most, outage_seconds=OUTAGE_SECONDS)
        self.spare = None
        """The provider of a fallback's second model. It never goes away."""
        self.away = False
        self._poisoned = {}
        self._requests = 0
        self._roots = Counter()

    async def come_and_go(self):
        life = self._life
        try:
            while "outages" in life.features:
                for _ in range(life.random.randrange(8)):
                    await life.pause()
                self.away = True
                await asyncio.sleep(life.random.choice([0.05, 0.5, 0.5, 2 * OUTAGE_SECONDS]))
                self.away = False
        finally:
            self.away = False

    def refuse_if_away(self, messages):
        life = self._life
        if "outages" not in life.features:
            return
        if self._poisoned.setdefault(messages[-1].id, life.random.random() < 0.05) or self.away:
            life.record.note("unavailable")
            raise ModelUnavailable(AWAY, life.random.choice([0, 0, 0.3]))

    @contextmanager
    def serving(self, root):
        """`root` is the session that asks, unless that is a sub-agent's or it wants a summary."""
        require, tenant = self._life.record.require, tenant_of(root)
        self._requests += 1
        self._roots[root] += 1
        if self.capacity:
            require(self._requests <= self.capacity.slots, "a model's slots are kept to", root)
        if tenant and (most := self._life.world.turns_at_once):
            turns = [each for each in +self._roots if tenant_of(each) == tenant]
            require(len(turns) <= most, "a tenant keeps to its turns at once", *turns)
        try:
            yield
        finally:
            self._requests -= 1
            self._roots[root] -= 1

    def claims(self):
        """How many slots and places in tenants' rooms are held or waited for."""
        admission = self._life.runtime._local.admission
        models = (self, self.spare, *admission._agents._fallbacks.values())
        capacities = filter(None, (*(m and m.capacity for m in models), *admission._rooms.values()))
        return len(admission) + sum(
            each._in_use + bool(each._queue or each._failing) for each in capacities
        )
