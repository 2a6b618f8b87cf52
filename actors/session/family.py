"""Creating sessions, running a task in a child session, and passing its usage to the parent.

A child's id is derived from the call that made it, and its task has an idempotency key. So a parent
that runs the call again after a crash joins the same child and the same turn.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec.structs import replace

from greenroom.bus import GreenroomError, InvalidArgument, RuntimeStopped
from greenroom.bus.tenancy import tenant_of
from greenroom.kernel import LimitExceeded, SessionDamaged, SessionExists, SessionNotFound

from ..rules import record, runs, turns
from ..rules.listing import Listing
from ..values import events as ev
from ..values import ids
from ..values.options import TurnOptions
from ..values.records import TurnResult
from .mail import Mail
from .settings import Settings
from .store import Store

_TASK_KEY = "task"


class Family:
    def __init__(self, store: Store, mail: Mail, settings: Settings) -> None:
        self._store = store
        self._mail = mail
        self._retry = settings.retry_until_stored
        self._tracer = settings.tracer
        self._deepest = settings.limits.session_depth

    async def create(
        self,
        session_id: str,
        created: ev.SessionCreated,
        parent: str | None = None,
        history: Sequence[object] = (),
    ) -> None:
        if tenant := tenant_of(session_id):
            created = replace(created, tenant=tenant)
            if parent is None:
                await self.open_ledger(tenant)
                parent = ids.ledger_id(tenant) if created.hidden else None
        if parent is not None:
            above = await self._store.listing(parent)
            if len(above.ancestors) >= self._deepest:
                raise LimitExceeded(f"sessions may be nested {self._deepest} deep, and no deeper")
            if created.incognito and not above.incognito:
                raise InvalidArgument(f"an incognito session cannot be a child of {parent!r}")
            created = replace(
                created, ancestors=(*above.ancestors, parent), incognito=above.incognito
            )
        await self._mail.ask(session_id, record.Create(created, history))
        if tenant and parent is None:  # the tenant may have been deleted meanwhile
            await self.open_ledger(tenant)

    async def open_ledger(self, tenant: str) -> None:
        ledger, created = ids.ledger_id(tenant), ev.SessionCreated("", hidden=True, tenant=tenant)
        if await self._store.journal.entry(ledger) is None:
            with suppress(SessionExists):
                await self._mail.ask(ledger, record.Create(created))

    async def run_task(
        self, parent: str, child: str, agent: str, text: str, options: TurnOptions
    ) -> TurnResult:
        """Run one turn in a child session. Safe to repeat."""
        with suppress(SessionExists):
            await self._retry(lambda: self.create(child, ev.SessionCreated(agent), parent))
        trace = self._tracer.carrier() if self._tracer else None
        task = ev.InputAccepted(text, key=_TASK_KEY, options=options, trace=trace)
        send = turns.Send(task, screened=True)
        turn_id, ending = await self._retry(lambda: self._mail.ask(child, send))
        result = await self._mail.wait(child, turn_id, ending)
        await self._retry(lambda: self.report_usage(child))
        return result

    async def report_usage(self, child: str) -> Listing | None:
        """Bring the parent's total up to date with what a child has stored. Safe to repeat."""
        row = await self._store.journal_of(child).entry(child)
        if row and row.parent and row.usage != row.reported:
            total = ev.ChildTotal(child, row.created_at, row.seq, row.usage)
            with suppress(SessionNotFound):
                await self._mail.ask(row.parent, record.CountChild(total))
        return row

    async def find_signal_wait(
        self, row: Listing, names: Collection[str]
    ) -> runs.PassSignal | None:
        """Look for a running sub-agent that waits for one of these signals."""
        for below in await self._retry(lambda: self._store.sub_agents(row)):
            for wait in below.waits.values():
                if wait.kind == "signal" and wait.name in names and not below.damage:
                    return runs.PassSignal(wait.name, below.id)
        return None

    async def pass_signal(self, passed: ev.SignalPassed, value: object) -> bool:
        """Give a signal to a sub-agent, and say whether it took it. Safe to repeat."""
        signal = runs.Signal(ev.SignalReceived(passed.name, value, passed.key))
        try:
            await self._retry(lambda: self._mail.ask(passed.session_id, signal))
        except RuntimeStopped:
            raise
        except GreenroomError:
            return False
        return True

    async def cancel(self, session_id: str, turn_id: str | None = None) -> bool:
        """Cancel a turn and the sub-agents below it, and say whether there was one."""
        events = await self._mail.ask(session_id, turns.CancelTurn(turn_id), urgent=True)
        for event in events:
            if isinstance(event.data, ev.ToolFinished) and event.data.orphan:
                await self.stop_child(event.data.orphan)
        return bool(events)

    async def stop_child(self, child: str) -> None:
        with suppress(SessionNotFound, SessionDamaged):
            await self.cancel(child)
            # The task may have been queued behind input that someone else sent to the child.
            if task := await self._store.event_with_key(child, _TASK_KEY):
                await self.cancel(child, task.turn_id)
            await self.report_usage(child)
