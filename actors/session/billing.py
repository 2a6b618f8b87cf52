"""Asks a tenant's ledger before input is taken or a model is asked, and charges it afterwards.

The ledger is one actor, wherever the tenant's sessions live. A request is charged before its answer
is stored, so whoever sees a turn's result also finds its cost, and a delete cannot lose it.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from greenroom.bus import GreenroomError, Log, RuntimeStopped, failure_fields
from greenroom.bus.retry import backoff
from greenroom.kernel import SessionDamaged, SessionNotFound
from greenroom.kernel.journal import AT_ONCE

from ..ports.model import Model
from ..rules.ledger import AddCharge, require_allowance
from ..rules.state import RunningTurn, SessionState
from ..values import ids
from ..values.errors import QuotaExceeded
from ..values.quotas import Charge, Ledger, Quota
from .agents import AgentRegistry
from .mail import Inspect, Mail
from .meter import Meter
from .settings import Settings

log = Log("greenroom.session")

MINUTE = timedelta(minutes=1)


class _Allowance(Struct, frozen=True):
    """A reading of the ledger's state, which gives the quota or raises `QuotaExceeded`."""

    now: datetime
    model: str
    priced: bool | None
    is_input: bool

    def __call__(self, state: SessionState) -> Quota:
        ledger = state.ledger or Ledger()
        require_allowance(ledger, self.now, self.model, self.priced)
        if self.is_input and (most := ledger.quota.turns_per_minute) is not None:
            sent = state.recent_inputs = state.recent_inputs or deque()
            while sent and sent[0] <= self.now - MINUTE:
                sent.popleft()
            if len(sent) >= most:
                wait = sent[-most] + MINUTE - self.now if most else MINUTE
                why = f"the tenant has sent its quota of {most:,} inputs a minute"
                raise QuotaExceeded(why, wait.total_seconds())
            sent.append(self.now)
        return ledger.quota


def quota_of(state: SessionState) -> Quota:
    return state.ledger.quota if state.ledger else Quota()


class Billing:
    def __init__(self, mail: Mail, agents: AgentRegistry, settings: Settings) -> None:
        self._mail = mail
        self._agents = agents
        self._settings = settings
        self._charging: set[asyncio.Task[None]] = set()
        self._last_fault = AT_ONCE
        self.uncharged: dict[Meter, Callable[[Meter], object]] = {}
        """The requests in flight, each with the function that charges it."""

    async def quota(self, tenant: str) -> Quota:
        return await self._read(tenant, Inspect(quota_of))

    async def allow(self, tenant: str, model: Model | None, *, is_input: bool = False) -> Quota:
        """Return the tenant's quota, or raise `QuotaExceeded`. An input that passes is counted."""
        name, priced = (model.name, await self._agents.has_price(model)) if model else ("", True)
        allowance = _Allowance(self._settings.clock(), name, priced, is_input)
        return await self._read(tenant, Inspect(allowance))

    async def _read(self, tenant: str, reading: Inspect) -> Quota:
        with suppress(SessionNotFound):  # the tenant is being deleted
            quota: Quota = await self._mail.ask(ids.ledger_id(tenant), reading, urgent=True)
            return quota
        return Quota()

    def expect_repeats(self) -> None:
        """Note a start, a crash or a failed append: any step from before it may be run again."""
        self._last_fault = self._settings.clock()

    def may_be_charged(self, turn: RunningTurn) -> bool:
        """Whether the ledger may hold charges of an earlier run of the step that `turn` is at."""
        return turn.recovered or turn.after_at <= self._last_fault

    def charge(self, tenant: str, charge: Charge, again: bool) -> asyncio.Future[None]:
        """Store a charge. It is on its way at once, and cancelling the result withdraws nothing."""
        task = asyncio.create_task(self._store(tenant, AddCharge(charge, again)))
        self._charging.add(task)
        task.add_done_callback(self._charging.discard)
        return asyncio.shield(task)

    async def _store(self, tenant: str, command: AddCharge) -> None:
        ask, failures = partial(self._mail.ask, ids.ledger_id(tenant), urgent=True), 0
        while True:
            try:
                await ask(command)
            except SessionNotFound:  # the tenant was deleted
                return
            except GreenroomError as error:
                is_over = isinstance(error, RuntimeStopped) and not self._settings.accepting
                if is_over or isinstance(error, SessionDamaged):
                    log.error("charge is lost", charge=command.charge, **failure_fields(error))
                    return
                command, failures = replace(command, again=True), failures + 1
                await asyncio.sleep(backoff(failures, 0.02, 2.0, self._settings.random))
            else:
                return

    async def settle(self, seconds: float) -> None:
        """Charge the requests that a stop is about to cut off, and wait a while for all charges."""
        while self.uncharged:
            meter, charge = self.uncharged.popitem()
            charge(meter)
        if self._charging:
            _, late = await asyncio.wait(self._charging, timeout=seconds)
            for task in late:
                task.cancel()
