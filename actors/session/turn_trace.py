"""The spans of one session's turns and tool calls.

A span lives in memory, and a turn may wait for days or outlive its process. So a turn has a span
for each stretch in which it works, and all are children of the context that its input stored.
"""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack

from greenroom.bus import Event

from ..ports.tracing import Ended, Place, Span, Tracer, Work
from ..rules.calls import FinishTool
from ..rules.decision import CallResult, Command
from ..rules.state import RunningTurn, SessionState
from ..values.records import TurnResult
from .agents import AgentRegistry
from .job import Job
from .step import StepJob
from .tool_call import ToolCallJob


class TurnTrace:
    def __init__(self, tracer: Tracer, agents: AgentRegistry) -> None:
        self._tracer = tracer
        self._agents = agents
        self._span: Span | None = None
        self._agent = ""
        self._waits_for_model = False
        self._calls: dict[str, Span] = {}

    def follow(
        self, turn: RunningTurn | None, state: SessionState, events: Sequence[Event]
    ) -> None:
        """Call it after each decision. `turn` is the one that was running before."""
        for event in events:
            if turn and type(event.data) is TurnResult and event.turn_id == turn.id:
                self._open(state, turn)  # it has no span if it was cancelled while it waited
                self._end(_turn_ended(event.data))
        row = state.listing
        self._waits_for_model = row.admission is not None
        if state.turn and row.working and not row.held:
            self._open(state, state.turn)
        else:
            self._end(Ended("waiting"))

    def stop(self) -> None:
        """The actor is going to sleep, or has stopped."""
        self._end(Ended("waiting" if self._waits_for_model else "interrupted"))

    def _open(self, state: SessionState, turn: RunningTurn) -> Span:
        if self._span and self._span.place.turn_id != turn.id:  # its start was never stored
            self._end(Ended("interrupted"))
        elif self._agent != turn.agent:
            self._end(Ended("handed_off"))
        if self._span is None:
            row, bound = state.listing, self._agents.find(turn.agent)
            place, agent = Place(row.id, turn.id, row.incognito), bound.agent if bound else None
            self._span = self._tracer.start(Work("turn", turn.agent, place, turn.input, agent))
            self._agent = turn.agent
        return self._span

    def _end(self, ended: Ended) -> None:
        if span := self._span:
            self._span = None
            span.end(ended)

    async def run(self, job: Job) -> Command | None:
        """Run a job, under its turn's span if it is that turn's work."""
        if not (job.turn and isinstance(job, (StepJob, ToolCallJob))):
            return await job.run()
        call = job.state.open_call(job.key)
        durable_caller = self._calls.get(call.step.run) if call and call.step else None
        parent = durable_caller or self._open(job.state, job.turn)
        with ExitStack() as exits:
            exits.callback(parent.enter())
            if isinstance(job, ToolCallJob):
                return await self._run_call(job, parent.place, exits)
            return await job.run()

    async def _run_call(self, job: ToolCallJob, place: Place, exits: ExitStack) -> Command | None:
        """The span starts with the tool, so a job that only asks for approval has none."""
        span: Span | None = None

        def start(name: str) -> Span:
            nonlocal span
            if span is None:
                span = self._tracer.start(Work("call", name, place, job.call))
                self._calls[job.key] = span
                exits.callback(self._calls.pop, job.key, None)
                exits.callback(span.enter())
            return span

        job.on_running = start
        try:
            report = await job.run()
        except BaseException as error:
            if span:
                waits = isinstance(error, asyncio.CancelledError) and _is_suspended(job)
                span.end(Ended("waiting") if waits else Ended.by(error))
            raise
        finally:
            job.on_running = None
        if isinstance(report, FinishTool):
            (span or start(self._safe_name(job))).end(_call_ended(report.result, job.error_type))
        return report

    def _safe_name(self, job: ToolCallJob) -> str:
        """A name that no tool has is the model's own text, and so is content."""
        name, bound = job.call.name, self._agents.find(job.state.agent)
        return name if job.offer or (bound and name in bound.tools()) else "unknown"


def _is_suspended(job: ToolCallJob) -> bool:
    return (turn := job.state.turn) is not None and turn.is_suspended(job.key)


def _turn_ended(result: TurnResult) -> Ended:
    if result.status == "failed":
        return Ended("failed", result.reason or "error", result.error)
    return Ended(result.status, output=result.text)


def _call_ended(result: CallResult, error_type: str | None) -> Ended:
    if result.outcome == "ok":
        return Ended("ok", output=result.text)
    return Ended(result.outcome, error_type or result.outcome, result.text)
