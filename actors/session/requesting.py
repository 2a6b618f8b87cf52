"""Makes one step's model requests: each in a slot of its model, and charged to its tenant."""

import asyncio
from functools import partial

from greenroom.bus.retry import backoff
from greenroom.kernel import well_formed
from greenroom.kernel.journal import short_hash

from ..ports.capacity import Capacity, Slot, current
from ..ports.model import Model, ModelError, ModelReply, ModelRequest, ModelUnavailable
from ..values.errors import QuotaExceeded, TurnFailed
from ..values.events import TurnPaused
from ..values.quotas import Charge
from . import request_trace
from .admission import place_of
from .job import Job
from .meter import Meter

_LONGEST_OWN_WAIT = 8.0


class Requester:
    """`slot` is the one that the step was admitted with. Its first request uses it."""

    def __init__(self, job: Job, slot: Slot | None) -> None:
        self._job = job
        self._slot = slot
        self._home = slot and slot.capacity
        self._tenant = job.state.listing.tenant
        self._usage_at_start = job.turn.usage.total_tokens if job.turn else 0
        self._charges = 0
        self._hold: tuple[Model, ModelUnavailable, Slot] | None = None

    def release_slot(self) -> None:
        if self._slot:
            self._slot.release()
        self._slot = None

    def close(self) -> None:
        self.release_slot()
        self._hold = None

    async def generate(self, model: Model, request: ModelRequest, meter: Meter) -> ModelReply:
        """Raises `TurnFailed` if the tenant's quota does not allow the request."""
        uncharged = self._job.services.billing.uncharged
        if self._tenant:
            await self._check_quota(self._tenant, model)
            uncharged[meter] = self._charge
        try:
            if model.capacity:
                reply = await self._in_slot(model, model.capacity, request, meter)
            else:
                self.release_slot()
                reply = await request_trace.generate(self._job, model, request, meter)
            meter.answered = True
            return reply
        finally:
            is_due = uncharged.pop(meter, None)  # unless a stop has charged it
            if is_due and (charged := self._charge(meter)) and not _is_cancelled():
                await charged

    # The model's capacity

    async def _in_slot(
        self, model: Model, capacity: Capacity, request: ModelRequest, meter: Meter
    ) -> ModelReply:
        if self._slot and self._slot.capacity is capacity:
            slot, self._slot = self._slot, None
        else:
            self.release_slot()
            slot = Slot(capacity, place_of(self._job.state))
        token = current.set(slot if self._home else None)
        try:
            if not slot.granted:
                await slot.acquire()
            reply = await request_trace.generate(self._job, model, request, meter)
            capacity.answered(slot)
            return reply
        except ModelUnavailable as error:
            holds = capacity.failed(slot, str(error), error.retry_after)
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


def _is_cancelled() -> bool:
    return bool((task := asyncio.current_task()) and task.cancelling())
