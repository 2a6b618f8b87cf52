"""Makes one step's model requests: each in a slot of its model, and charged to its tenant."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from functools import partial

from greenroom.bus.retry import backoff
from greenroom.kernel import well_formed
from greenroom.kernel.journal import short_hash

from ..ports.capacity import Capacity, Slot, current
from ..ports.fallback import Ask, Fallback, PartlyUnavailable
from ..ports.model import Model, ModelError, ModelReply, ModelRequest, ModelUnavailable
from ..values.errors import QuotaExceeded, TurnFailed
from ..values.events import TurnPaused
from ..values.quotas import Charge
from ..values.records import Wait
from . import request_trace
from .admission import place_of
from .job import Job
from .meter import Meter

_Request = Callable[[], Awaitable[ModelReply]]

_LONGEST_OWN_WAIT = 8.0
_SILENCE = timedelta(seconds=2)
_WAIT_FOR_A_PROBE = 1.0


class Requester:
    """`slot` is the one that the step was admitted with. Its first request uses it."""

    def __init__(self, job: Job, slot: Slot | None) -> None:
        self._job: Job = weakref.proxy(job)  # a cycle would keep its context until a collection
        self._slot = slot
        self._home = slot and slot.capacity
        self._tenant = job.state.listing.tenant
        self._usage_at_start = job.turn.usage.total_tokens if job.turn else 0
        self._charges = 0
        self._open: dict[Meter, tuple[Model, datetime]] = {}
        self._hold: tuple[Model, ModelUnavailable, Slot] | None = None

    def release_slot(self) -> None:
        if self._slot:
            self._slot.release()
        self._slot = None

    def close(self) -> None:
        self.release_slot()
        self._hold = None

    def pending(self) -> list[Wait]:
        """The requests that are being tried again, or have shown nothing for a while."""
        waits, now = [], self._job.services.settings.clock()
        for meter, (model, since) in self._open.items():
            error = meter.slot.error if meter.slot and not meter.has_text else None
            if meter.has_text:
                since = max(since, self._job.shown_at or since)
            if error or now - since >= _SILENCE:
                waits.append(Wait("reply", model.name, None, since, error and well_formed(error)))
        return waits

    async def fall_back(self, models: Fallback, ask: Ask, can_shrink: bool) -> ModelReply:
        """The step's slot is of the models as a whole. `ask` is to call `generate` for one."""
        answer = partial(models.first_answer, ask, can_shrink=can_shrink)
        if models.capacity:
            return await self._in_slot(models, self._slot_of(models.capacity), answer)
        return await answer()

    async def generate(
        self, model: Model, request: ModelRequest, meter: Meter, has_next: bool | None = None
    ) -> ModelReply:
        """`has_next` is given for a model of a fallback.

        Raises:
            TurnFailed: The tenant's quota does not allow the request.
        """
        job = self._job
        uncharged = job.services.billing.uncharged
        if self._tenant:
            await self._check_quota(self._tenant, model)
            uncharged[meter] = self._charge
        self._open[meter] = model, job.services.settings.clock()
        ask = partial(request_trace.generate, job, model, request, meter)
        try:
            if not model.capacity:
                self.release_slot()
                reply = await ask()
            elif has_next is None:
                meter.slot = self._slot_of(model.capacity)
                reply = await self._in_slot(model, meter.slot, ask)
            else:
                meter.slot = Slot(model.capacity, place_of(job.state))
                meter.slot.has_fallback = has_next
                reply = await _as_one_choice(model, meter.slot, ask)
            meter.answered = True
            return reply
        finally:
            del self._open[meter]
            is_due = uncharged.pop(meter, None)  # unless a stop has charged it
            if is_due and (charged := self._charge(meter)) and not _is_cancelled():
                await charged

    # The model's capacity

    def _slot_of(self, capacity: Capacity) -> Slot:
        if self._slot and self._slot.capacity is capacity:
            slot, self._slot = self._slot, None
            return slot
        self.release_slot()
        return Slot(capacity, place_of(self._job.state))

    async def _in_slot(self, model: Model, slot: Slot, ask: _Request) -> ModelReply:
        capacity, token = slot.capacity, current.set(slot if self._home else None)
        try:
            if not slot.granted:
                await slot.acquire()
            reply = await ask()
            capacity.answered(slot)
            return reply
        except ModelUnavailable as error:
            wait_for_all = 0 if isinstance(error, PartlyUnavailable) else error.retry_after
            holds = capacity.failed(slot, str(error), wait_for_all)
            if self._home and holds and self._seconds_held() < capacity.outage_seconds:
                self._hold = model, error, slot
            raise
        except ModelError:
            # It refuses for another reason, which no turn should wait to hear. But a request that
            # cannot be held fails in this way in an outage too.
            if capacity.problem and self._home:
                capacity.answered(slot)
            raise
        finally:
            current.reset(token)
            slot.release()

    def hold_for(self, failure: BaseException) -> TurnPaused | None:
        """If the turn is to be held for this failure of its step, queue it again and say why."""
        if not (self._hold and self._home and self._hold[1] is failure) or _is_cancelled():
            return None
        (model, error, failed), services = self._hold, self._job.services
        # It waits a while by itself too, in case only its own request is what fails.
        longest = min(1 + self._seconds_held() / 4, _LONGEST_OWN_WAIT)
        pause = error.retry_after + backoff(1, longest, longest, services.settings.random)
        services.admission.join(self._job.state, self._home, pause, failed.failed_at)
        return TurnPaused("model", model.name, well_formed(str(error)))

    def _seconds_held(self) -> float:
        since = self._job.turn and self._job.turn.held_since
        return (self._job.services.settings.clock() - since).total_seconds() if since else 0

    # The tenant's ledger

    async def _check_quota(self, tenant: str, model: Model) -> None:
        services = self._job.services
        try:
            allow = partial(services.billing.allow, tenant, model)
            quota = await services.settings.retry_until_stored(allow)
        except QuotaExceeded as error:
            raise TurnFailed(str(error), "budget") from None
        services.admission.set_room(tenant, quota.turns_at_once)

    def _charge(self, meter: Meter) -> asyncio.Future[None] | None:
        """A request that is made again, since a crash hid its answer, has the key of the first."""
        if not (self._tenant and meter.model and (usage := meter.spent() + meter.retried)):
            return None
        job, turn = self._job, self._job.turn
        self._charges += 1
        if turn and meter.answered and job.key:
            key = f"{job.key}-{self._usage_at_start}-{self._charges}"
        else:
            key = job.new_key()
        charge = Charge(key, meter.model.name, usage, short_hash(job.state.listing.root))
        billing = job.services.billing
        return billing.charge(self._tenant, charge, bool(turn and billing.may_be_charged(turn)))


async def _as_one_choice(model: Model, slot: Slot, ask: _Request) -> ModelReply:
    """Ask a model of a fallback. Its failure holds no turn, so its capacity is not told of it."""
    capacity, token = slot.capacity, current.set(slot)
    try:
        if not await slot.acquire_unless_down(_WAIT_FOR_A_PROBE):
            raise ModelUnavailable(capacity.problem or f"{model.name} is unavailable")
        reply = await ask()
        capacity.answered(slot)
        return reply
    finally:
        current.reset(token)
        slot.release()


def _is_cancelled() -> bool:
    return bool((task := asyncio.current_task()) and task.cancelling())
