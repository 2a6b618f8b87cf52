"""Keeps the jobs that run for a session equal to the jobs that its state calls for.

Nothing else starts a step or a tool call. So recovery is no special path: a rebuilt
state calls for the same jobs that the lost one did.

A job's key is what it is about: a call's id, the id of the message that a step follows,
or a child's id. A finished job is held until its report is stored, and meanwhile is neither
cancelled nor started again.

A reply may hold thousands of calls. So a decision that touches only some of them is followed by a
look at those alone, and jobs start a few at a time, with the loop's other work in between.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import TypeVar

from greenroom.bus import Event
from greenroom.kernel import Cell, JournalError, LimitExceeded

from ..rules.calls import FinishTool
from ..rules.decision import Command, Draft, InFlight
from ..rules.record import Compact
from ..rules.state import OpenCall, RunningTurn, SessionState
from ..rules.turns import AwaitAdmission
from ..values import events as ev
from ..values.messages import Message
from ..values.records import Approval, Wait
from .admission import StepStage
from .background import FindSignalWait, PassSignal, ReportUsage, RunHooks, StopChild, WriteTitle
from .job import Job, JobServices
from .order import CallOrder
from .outbox import Outbox
from .requesting import Requester
from .run_log import Offer, StoredLog
from .step import StepJob
from .tool_call import ToolCallJob
from .turn_trace import TurnTrace

J = TypeVar("J", bound=Job)

_MANY_CALLS = 16
_STARTS_AT_A_TIME = 64


class Scheduler:
    """`on_change` is called when the end of a job may have made room for another."""

    def __init__(
        self, services: JobServices, cell: Cell, outbox: Outbox, on_change: Callable[..., None]
    ) -> None:
        self.services = services
        self.cell = cell
        self.stopped = False
        self.signals_checked_at = 0
        """The `seq` at which a job last looked for a sub-agent that waits for a kept signal."""
        tracer = services.settings.tracer
        self.trace = TurnTrace(tracer, services.agents) if tracer else None
        self._outbox = outbox
        self._on_change = on_change
        self._running: dict[str, Job] = {}
        self._held: dict[str, _Report] = {}
        self._unstarted: dict[str, type[Job]] = {}
        self._more_soon = False
        self._order: tuple[str, CallOrder] | None = None
        """For the calls of the message with this id."""
        self._hooks: Job | None = None
        self._tried_title = False
        self._spare_task: asyncio.Task[None] | None = None
        self._next: Job | None = None

    def _wanted(self, state: SessionState) -> dict[str, type[Job]]:
        row, turn = state.listing, state.turn
        wanted: dict[str, type[Job]] = {}
        if row.damage or row.quarantined:
            return wanted
        if turn and (bound := self.services.agents.find(state.agent)):
            if not (turn.calls or turn.paused or (turn.runs and turn.is_suspended(""))):
                wanted[turn.after] = StepJob
            for call_id, call in turn.calls.items():
                if not turn.is_blocked(call):
                    wanted[call_id] = ToolCallJob
            for call_id, call in turn.run_calls.items():  # each waits for its run to give its tool
                has_job = call_id in self._running or call_id in self._held
                if not turn.is_blocked(call) and (has_job or self._offer_for(turn, call)):
                    wanted[call_id] = ToolCallJob
            if bound.agent.auto_title and not (row.title or row.ancestors or self._tried_title):
                wanted["title"] = WriteTitle
        if "title" in self._running and row.seq:
            wanted["title"] = WriteTitle
        if row.ancestors and row.owes_usage:
            wanted["usage"] = ReportUsage
        for child in row.orphans:
            wanted[child] = StopChild
        if state.passing:
            wanted[state.passing[0].key] = PassSignal
        elif state.signals and row.children and self._signals_to_check(row.seq):
            wanted["signals"] = FindSignalWait
        return wanted

    def _signals_to_check(self, seq: int) -> bool:
        return "signals" in self._running or self.signals_checked_at != seq

    def _offer_for(self, turn: RunningTurn, call: OpenCall) -> Offer | None:
        assert call.step is not None
        log = _log_of(self._running.get(call.step.run or turn.after))
        return log.offers.get(call.step.key) if log else None

    def reconcile(
        self, state: SessionState, may_start: bool, events: Sequence[Event] | None = None
    ) -> None:
        """Cancel the jobs that `state` has no use for, and start those that it lacks."""
        turn, running = state.turn, self._running
        keys = _calls_touched(turn, events) if turn and len(turn.calls) > _MANY_CALLS else None
        if turn and keys is not None and self.services.agents.find(state.agent):
            calls = filter(None, map(turn.calls.get, keys))
            wanted: dict[str, type[Job]] = {
                call.call.id: ToolCallJob for call in calls if not turn.is_blocked(call)
            }
            for key in keys:
                self._unstarted.pop(key, None)
        else:
            keys, wanted = None, self._wanted(state)
            self._unstarted.clear()
        for key in tuple(running) if keys is None else keys & running.keys():
            job = running[key]
            if key in wanted:
                job.state, job.turn = state, turn  # it may have been rebuilt
                if log := getattr(job, "run_log", None):
                    log.refresh()
                elif isinstance(job, ToolCallJob) and job.questions and job.questions.log:
                    job.questions.log.refresh()
            else:
                self._cancel(running.pop(key))
        if self._order:
            self._update_order(turn, keys)
        if not state.listing.seq:  # deleted, and a session that is made again inherits nothing
            self._held.clear()
            self._tried_title = False
        for key, kind in wanted.items():
            if key in self._held:
                self._held[key].still_wanted = True
            elif key not in running:
                self._unstarted[key] = kind
        if self._unstarted and may_start and self._hooks is None and not self._more_soon:
            self._start_some(state)

    def _cancel(self, job: Job) -> None:
        job.task.cancel()
        if isinstance(job, StepJob):
            job.requester.release_slot()  # its task may never begin
            job.show(ev.TurnReset())
        elif isinstance(job, ToolCallJob) and (job.runs_a_tool or job.is_screened):
            # The decision that stops it may fail to be stored, but it stays stopped.
            self._held[job.key] = held = _Report(self, job, FinishTool(job.cut_short()))
            self.cell.loop.call_soon(held.send)

    def _start_some(self, state: SessionState) -> None:
        turn = state.turn
        for key in [*islice(self._unstarted, _STARTS_AT_A_TIME)]:
            kind = self._unstarted.pop(key)
            self._running[key] = job = self._start(self.make(kind, state, key))
            if isinstance(job, StepJob):
                job.requester = Requester(job, self.services.admission.take(job.session_id))
            elif kind is WriteTitle:
                self._tried_title = True
            elif kind is FindSignalWait:
                self.signals_checked_at = state.listing.seq
            elif turn and isinstance(job, ToolCallJob):
                if key in turn.run_calls:
                    job.offer = self._offer_for(turn, turn.run_calls[key])
                elif len(turn.calls) > 1:
                    job.order = self._order_of(turn, job)
        if self._unstarted:
            self._more_soon = True
            self.cell.loop.call_soon(self._start_more)

    def _start_more(self) -> None:
        self._more_soon = False
        if not self.stopped:
            self._on_change(())

    def _order_of(self, turn: RunningTurn, job: ToolCallJob) -> CallOrder:
        if self._order is None or self._order[0] != job.message_id:
            self._order = job.message_id, CallOrder(turn.calls.values(), job.order_keys())
        return self._order[1]

    def _update_order(self, turn: RunningTurn | None, keys: Iterable[str] | None) -> None:
        assert self._order is not None
        order, calls = self._order[1], turn.calls if turn else {}
        for key in order if keys is None else keys:
            if key not in calls:
                order.close(key)
        if not calls:
            self._order = None

    def make(self, kind: type[J], state: SessionState, key: str) -> J:
        return kind(self.services, self.cell, self._outbox, self._on_change, state, key)

    def run_hooks(self, state: SessionState, events: list[Event]) -> None:
        """No new job starts until they are done."""
        if followed := [event for event in events if event.topic in self.services.hooks.topics]:
            job = self.make(RunHooks, state, "hooks")
            job.follow(followed, self._hooks)
            self._hooks = job
            job.task = self.cell.own(self._run_hooks(job))

    async def _run_hooks(self, job: Job) -> None:
        await job.run()
        if self._hooks is job:
            self._hooks = None
            self._on_change()

    def _start(self, job: Job) -> Job:
        if self._spare_task:
            job.task, self._next, self._spare_task = self._spare_task, job, None
        else:
            job.task = self.cell.own(self._run(job))
        return job

    async def _run(self, job: Job | None) -> None:
        """Run a job, and then the first job that its report gives rise to: a task is costly."""
        while job and not self.stopped:
            try:
                report = await (self.trace.run(job) if self.trace else job.run())
            except asyncio.CancelledError as error:
                if job.task.cancelling():
                    raise
                raise RuntimeError("a job was cancelled, but not by its session") from error
            if self._running.get(job.key) is not job:  # it outlived its cancellation
                return
            del self._running[job.key]
            self._spare_task = job.task
            if report is None:
                self._on_change()
            else:
                self._held[job.key] = held = _Report(self, job, report)
                held.send()
            job, self._next, self._spare_task = self._next, None, None

    def step_stage(self, state: SessionState) -> StepStage:
        """How far the job has come for the step that the turn is at."""
        key = state.turn.after if state.turn and not state.turn.calls else None
        if key in self._held:
            return "held" if type(self._held[key].command) is AwaitAdmission else "started"
        return "started" if key in self._running else None

    def pending_replies(self) -> list[Wait]:
        steps = (job for job in self._running.values() if isinstance(job, StepJob))
        return [wait for step in steps for wait in step.requester.pending()]

    def stop(self) -> None:
        self.stopped = True
        if self.trace:
            self.trace.stop()
        for job in self._running.values():
            if isinstance(job, StepJob):
                job.requester.release_slot()

    def holds(self, report: "_Report") -> bool:
        return not self.stopped and self._held.get(report.job.key) is report

    def release(self, report: "_Report") -> None:
        del self._held[report.job.key]
        if report.still_wanted or type(report.command) is AwaitAdmission:
            self._on_change()

    def in_flight(self, state: SessionState) -> InFlight:
        own_usage = (Compact, AwaitAdmission)  # these store theirs even if they come too late
        held = {k: r.job for k, r in self._held.items() if not isinstance(r.command, own_usage)}
        jobs = self._running | held
        step = jobs.get(state.turn.after) if state.turn else None
        results = [job.result_so_far() for job in jobs.values() if isinstance(job, ToolCallJob)]
        return InFlight(step.draft() if isinstance(step, StepJob) else Draft(), results)

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def busy(self, tools_only: bool) -> bool:
        """Whether a stopping runtime should wait. A parent that waits for a child is not busy."""
        for job in self._running.values():
            if isinstance(job, ToolCallJob) and job.is_screened:
                busy = True
            elif log := _log_of(job):
                busy = bool(log.running) or not (tools_only or log.is_idle)
            elif isinstance(job, ToolCallJob) and job.running:
                busy = job.runs_a_tool and not (job.questions and job.questions.waiting)
            elif isinstance(job, ToolCallJob) and job.is_behind:
                busy = False
            else:
                busy = not tools_only
            if busy:
                return True
        return self.holding or self._more_soon or self._hooks is not None


def _calls_touched(turn: RunningTurn, events: Sequence[Event] | None) -> set[str] | None:
    """The calls whose jobs these events bear on, or None if they may bear on other jobs too."""
    if events is None or turn.runs:
        return None
    touched = set()
    for data in (event.data for event in events):
        if type(data) in (ev.ToolStarted, Approval, ev.ApprovalResolved):
            touched.add(data.call_id)
        elif type(data) is Message and data.result:
            touched.add(data.result.call_id)
        elif type(data) not in (ev.ToolFinished, ev.SessionUpdated) or getattr(
            data, "orphan", None
        ):
            return None
    return touched


def _log_of(job: Job | None) -> StoredLog | None:
    return getattr(job, "run_log", None)


class _Report:
    """A finished job's report, sent again until it is stored. It is its own `Reply`."""

    still_wanted = False
    _failures = 0

    def __init__(self, scheduler: Scheduler, job: Job, command: Command) -> None:
        self.job = job
        self._scheduler = scheduler
        self.command = command

    def send(self) -> None:
        if self._scheduler.holds(self):
            self._scheduler.cell.hand(self.command, self, urgent=True)

    def done(self) -> bool:
        return not self._scheduler.holds(self)

    def set_result(self, value: object) -> None:
        self._scheduler.release(self)

    def set_exception(self, error: BaseException) -> None:
        if isinstance(error, (JournalError, LimitExceeded)):  # the latter: incognito's full disk
            self._failures += 1
            delay = self._scheduler.services.settings.retry_delay(self._failures)
            self._scheduler.cell.loop.call_later(delay, self.send)
        else:
            self.still_wanted = True
            self._scheduler.release(self)
