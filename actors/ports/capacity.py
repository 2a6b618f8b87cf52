"""A provider's slots for requests: who gets the next one, and what happens while it is away.

    up --a request gives up, and none was answered meanwhile--> down --an answer--> rising --> up
    down --`outage_seconds` pass--> given up --an answer--> rising

While it is down, only a probe gets a slot, every few seconds. While it is rising, the number of
slots in use may double twice a second. Once it is given up, requests are made and fail.

Some requests fail for ever while the provider is well, and must not keep it down. So a step that
has failed is a probe only if no other waits, and its next failures prove nothing once any request
has been answered since its first.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from math import inf

from greenroom.bus import InvalidArgument

from ..values.fair_queue import FairQueue, Place

_FIRST_PROBE, _LONGEST_PROBE = 0.75, 3.0
_PROBE_PATIENCE = 10.0  # a probe that hangs does not keep the next one waiting for longer
_DOUBLING_SECONDS = 0.5
_FREE_SHARE = 16

current: ContextVar["Slot | None"] = ContextVar("slot", default=None)
"""The slot of the request that is being made, if its turn can be held."""


class Capacity:
    """Give one to models that share a limit, as their `capacity`. Sessions then take turns at it.

    Args:
        slots: The most requests at once.
        max_waiting: With this many turns of a tenant waiting, its new input is refused.
            Unless given, 25 for each slot, and at least 10,000.
        outage_seconds: How long turns are held while their requests raise `ModelUnavailable`.
    """

    def __init__(
        self, slots: int, *, max_waiting: int | None = None, outage_seconds: float = 300.0
    ) -> None:
        self.slots = slots
        self.max_waiting = max(10_000, 25 * slots) if max_waiting is None else max_waiting
        self.outage_seconds = outage_seconds
        if not (slots >= 1 and self.max_waiting >= 1 and outage_seconds >= 0):
            raise InvalidArgument(
                "slots and max_waiting are 1 or more, and an outage is not negative"
            )
        self.problem: str | None = None
        """The last error, while the provider is away."""
        self.has_answered = False
        """Whether the address is known to be right."""
        self._queue: FairQueue[Slot] = FairQueue()
        self._failing: dict[Slot, None] = {}
        """While it is down, the steps that have failed wait here and not in the queue."""
        self._probing: Slot | None = None
        self._in_use = 0
        self._allowed = slots
        self._probes = self._resumed = 0
        self._is_shared = False
        self._last_tenant: tuple[str | None, ...] = ()
        self._answered_at = self._failed_at = self._down_at = -inf
        self._timer: tuple[asyncio.AbstractEventLoop, asyncio.TimerHandle] | None = None

    def waiting(self, tenant: str | None) -> int:
        return self._queue.count(tenant)

    def held_slot(self) -> "Slot | None":
        """The slot of the running request. It has one if `ModelUnavailable` would hold its turn."""
        slot = current.get()
        return slot if slot and slot.capacity is self else None

    def resize(self, slots: int) -> None:
        """Slots that are in use stay so."""
        self.slots = self._allowed = slots
        self._fill()

    def reset(self) -> None:
        """Forget an outage, for use on another event loop."""
        self._set_timer(None)
        self.problem, self._allowed = None, self.slots

    def resume_held(self) -> tuple[float, float]:
        """For a turn that an earlier process held: when it joins, and when it counts as failed.

        Until this process knows better, the provider may still be away. So these turns join as
        slots rise, and the first that fails holds the rest. Other turns do not wait for them.
        """
        self.has_answered = True
        if self._answered_at > -inf:
            return 0, inf
        self._resumed += 1
        return _DOUBLING_SECONDS * (self._resumed.bit_length() - 1), _now()

    # What requests have found

    def answered(self, slot: "Slot") -> None:
        self.has_answered, self._answered_at = True, _now()
        if self.problem and slot.granted_at >= self._down_at:
            self.problem, self._allowed = None, self._in_use
            self._rise()

    def failed(self, slot: "Slot", problem: str, wait: float) -> bool:
        """Note that the provider is unavailable, and return whether turns are still held for it."""
        now = _now()
        quiet, self._failed_at = now - self._failed_at, now
        slot.failed_at = min(slot.failed_at, now)
        if not self.problem and self._answered_at > min(slot.granted_at, slot.failed_at):
            return True  # others are being answered, so only this one waits
        if not self.problem or quiet > self.outage_seconds:
            self._down_at, self._probes, self._allowed = now, 0, 0
        elif slot.granted_at < self._down_at:  # it was made before the outage was known
            return not self._allowed
        self.problem = problem
        if (left := self._down_at + self.outage_seconds - now) <= 0:
            self._give_up()
            return False
        self._probes += 1
        pause = max(wait, min(_FIRST_PROBE * self._probes, _LONGEST_PROBE))
        self._set_timer(min(pause, left), self._probe)
        return True

    def _probe(self) -> None:
        if _now() >= self._down_at + self.outage_seconds:
            self._give_up()
        elif (self._queue or self._failing) and self._in_use < self.slots:
            slot = self._queue.pop() if self._queue else next(iter(self._failing))
            self._failing.pop(slot, None)
            self._set_timer(_PROBE_PATIENCE, self._probe)
            self._probing = slot
            self._grant(slot)
        else:
            self._set_timer(_DOUBLING_SECONDS, self._probe)

    def _give_up(self) -> None:
        self._set_timer(None)
        self._allowed = self.slots
        self._fill()

    def _rise(self) -> None:
        self._allowed = min(self.slots, 2 * max(self._allowed, 1))
        self._set_timer(_DOUBLING_SECONDS if self._allowed < self.slots else None, self._rise)
        self._fill()

    def _set_timer(self, seconds: float | None, then: Callable[[], None] = lambda: None) -> None:
        if self._timer:
            self._timer[1].cancel()
        self._timer = self._probing = None
        if seconds is not None:
            loop = asyncio.get_running_loop()
            self._timer = loop, loop.call_later(seconds, then)

    # Slots

    def _join(self, slot: "Slot") -> None:
        if self._timer and self._timer[0].is_closed():  # no probe would ever come
            self.reset()
        tenant = slot.place.tenant
        self._is_shared |= self._last_tenant not in ((), (tenant,))
        self._last_tenant = (tenant,)
        if self._in_use < self._allowed and not self._queue.count(tenant):
            self._grant(slot)
        elif slot.has_failed and not self._allowed:
            self._failing[slot] = None
        else:
            self._queue.add(slot, slot.place)

    def _leave(self, slot: "Slot") -> None:
        if slot.granted:
            slot.granted = False
            self._in_use -= 1
            if slot is self._probing:  # it was cancelled or denied, and has found nothing out
                self._set_timer(0, self._probe)
            self._fill()
        else:
            self._failing.pop(slot, None)
            self._queue.discard(slot, slot.place)

    def _fill(self) -> None:
        """Among tenants a few slots stay free, so that one with no queue need not wait at all."""
        if self._failing and self._allowed:
            for slot in self._failing:
                self._queue.add(slot, slot.place)
            self._failing.clear()
        most = self._allowed - (self._allowed // _FREE_SHARE if self._is_shared else 0)
        while self._in_use < most and self._queue:
            self._grant(self._queue.pop())

    def _grant(self, slot: "Slot") -> None:
        self._in_use += 1
        slot.granted, slot.granted_at = True, _now()
        slot.on_grant()


class Slot:
    """A claim on a `Capacity`, from joining its queue until `release`."""

    error: str | None = None
    """Why its request is being tried again. A model that retries sets it, for `status()`."""
    has_fallback = False
    """Another model is asked if its request fails, so long retries only lose time."""

    def __init__(self, capacity: Capacity, place: Place, failed_at: float = inf) -> None:
        self.capacity = capacity
        self.place = place
        self.failed_at = failed_at
        """When its step first found the provider unavailable."""
        self.granted = False
        self.granted_at = inf
        self.on_grant: Callable[[], object] = tuple
        """It must not call the capacity."""
        self._timer: asyncio.TimerHandle | None = None

    @property
    def has_failed(self) -> bool:
        return self.failed_at < inf

    def join(self, after: float = 0) -> None:
        """Join the queue, now or after some seconds."""
        if after:
            self._timer = asyncio.get_running_loop().call_later(after, self.join)
        else:
            self.capacity._join(self)

    async def acquire(self) -> None:
        """Join the queue, and wait for the slot in memory."""
        granted = asyncio.Event()
        self.on_grant, self.place = granted.set, self.place._replace(started=True)
        self.join()
        await granted.wait()

    async def acquire_unless_down(self, patience: float) -> bool:
        """As `acquire`, but look every `patience` seconds, and give up if the provider is away."""
        granted = asyncio.Event()
        self.on_grant, self.place = granted.set, self.place._replace(started=True)
        self.join()
        while not self.granted:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await granted.wait()
            if self.capacity.problem:
                break
        return self.granted

    def release(self) -> None:
        """Give the slot back, or leave the queue. Safe to repeat."""
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self.capacity._leave(self)


def _now() -> float:
    return asyncio.get_running_loop().time()
