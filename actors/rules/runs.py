"""The rules for a run: its steps, waits, questions, signals and calls.

    running --suspend--> suspended --a record, or an approval--> running
    running --hold-----> held -------the code fits again-------> running

A run is named by the call of its durable tool, or is "" if it is the loop's step. It is suspended
only while none of its own calls can go on, so a suspended run has no job at any depth below it.
"""

from datetime import datetime, timedelta
from typing import Any

from msgspec.structs import replace

from greenroom.kernel import MailboxFull

from ..values import events as ev
from ..values.errors import QuestionNotFound
from ..values.messages import Text, ToolCall
from ..values.records import Question
from .calls import cut_off
from .decision import Command, Decision, Draft
from .state import OpenWait, RunningTurn, RunState
from .steps import add_record, deliver_signal, end_wait, expire_waits
from .transcript import add_draft, add_interim

SHORT_WAIT = timedelta(seconds=2)
"""A run stays in memory if one of its waits ends within this time."""

NO_RUN = RunState()


class RunCommand(Command, frozen=True):
    """From a run. It is safe to repeat, and does nothing once the run is over."""

    turn_id: str
    step: ev.StepRef

    def decide(self, d: Decision) -> None:
        turn, name = d.state.turn, self.step.run
        is_on = turn and turn.id == self.turn_id and not turn.paused
        if turn and is_on and (d.state.open_call(name) if name else not turn.calls):
            self.decide_for(d, turn, turn.runs.get(name, NO_RUN))

    def decide_for(self, d: Decision, turn: RunningTurn, run: RunState) -> None:
        raise NotImplementedError


class StoreRecord(RunCommand, frozen=True):
    value: Any
    error: ev.StepError | None
    draft: Draft | None = None
    """The text and usage of the step's model request."""
    started_at: datetime | None = None

    def decide_for(self, d: Decision, turn: RunningTurn, run: RunState) -> None:
        if self.step.key not in run.records:
            if self.draft:
                add_draft(d, turn, self.draft, interim=True)
            add_record(d, turn, self.step, self.value, self.error, self.started_at)


class StoreText(RunCommand, frozen=True):
    text: str

    def decide_for(self, d: Decision, turn: RunningTurn, run: RunState) -> None:
        add_interim(d, turn, "assistant", Text(self.text))


class StartWait(RunCommand, frozen=True):
    until: datetime | timedelta | None
    signal: str | None = None
    question: Question | None = None

    def decide_for(self, d: Decision, turn: RunningTurn, run: RunState) -> None:
        if run.knows(self.step.key):
            return
        until = d.now + self.until if isinstance(self.until, timedelta) else self.until
        if self.question:
            asked = replace(self.question, id=d.new_id("q"), expires_at=until, step=self.step)
            d.emit(asked, turn.id)
        else:
            d.emit(ev.StepWaiting(self.step, self.signal, until), turn.id)
        if self.signal:
            deliver_signal(d, self.signal)
        if until and until <= d.now:
            expire_waits(d, turn)


class OpenCall(RunCommand, frozen=True):
    tool: str
    arguments: dict[str, Any]

    def decide_for(self, d: Decision, turn: RunningTurn, run: RunState) -> None:
        if not run.knows(self.step.key):
            call = ToolCall(self.tool, self.arguments, d.new_id("c"))
            d.emit(ev.StepCalled(self.step, call), turn.id)


class Withdraw(RunCommand, frozen=True):
    def decide_for(self, d: Decision, turn: RunningTurn, run: RunState) -> None:
        key = self.step.key
        if wait := run.waits.get(key):
            end_wait(d, turn, wait, "withdrawn")
        elif call := turn.run_calls.get(run.calls.get(key, "")):
            cut_off(d, turn, [call])
        elif signal := run.signals_taken.get(key):
            d.emit(ev.SignalReceived(signal, run.records[key].value, returned=self.step), turn.id)
            deliver_signal(d, signal)


class Suspend(RunCommand, frozen=True):
    seen: int

    def decide_for(self, d: Decision, turn: RunningTurn, run: RunState) -> None:
        if len(run.records) == self.seen and can_suspend(turn, run, d.now):
            d.emit(ev.RunSuspended(self.step.run), turn.id)


def can_suspend(turn: RunningTurn, run: RunState, now: datetime) -> bool:
    soon = now + SHORT_WAIT
    return (
        bool(run.waits or run.calls)
        and not run.suspended
        and not any(wait.until and wait.until < soon for wait in run.waits.values())
        and all(turn.is_blocked(turn.run_calls[call_id]) for call_id in run.calls.values())
    )


class Hold(RunCommand, frozen=True):
    problem: str | None
    """None says that the code fits."""

    def decide_for(self, d: Decision, turn: RunningTurn, run: RunState) -> None:
        if self.problem != run.problem:
            name = self.step.run
            d.emit(ev.RunHeld(name, self.problem) if self.problem else ev.RunResumed(name), turn.id)


# From outside


class Answer(Command, frozen=True):
    id: str
    value: Any
    by: str | None

    def decide(self, d: Decision) -> None:
        wait, turn = open_question(d, self.id), d.state.turn
        assert turn is not None
        end_wait(d, turn, wait, "answered", self.value, self.by)


def open_question(d: Decision, question_id: str) -> OpenWait:
    for wait in d.state.turn.waits() if d.state.turn else ():
        expired = wait.until and wait.until <= d.now
        if wait.question and wait.question.id == question_id and not expired:
            return wait
    raise QuestionNotFound(f"question {question_id!r} is not waiting for an answer")


class Signal(Command, frozen=True):
    signal: ev.SignalReceived

    def decide(self, d: Decision) -> None:
        d.require_open("signal it")
        if sum(map(len, d.state.signals.values())) >= d.limits.queued_inputs:
            awaited = [wait.name for wait in d.state.listing.waits.values()]
            if self.signal.name not in awaited:
                raise MailboxFull(
                    f"session {d.state.listing.id!r} keeps {d.limits.queued_inputs:,} signals "
                    "that nothing has waited for"
                )
        if d.state.turn:
            expire_waits(d, d.state.turn)
        d.emit(self.signal)
        deliver_signal(d, self.signal.name)


class PassSignal(Command, frozen=True):
    """Set a kept signal aside for a sub-agent that waits for it. It is then delivered by a job."""

    name: str
    session_id: str

    def decide(self, d: Decision) -> None:
        if d.state.signals.get(self.name) and not d.state.passing:
            d.emit(ev.SignalPassed(self.name, self.session_id, d.new_id("s")))


class EndPassing(Command, frozen=True):
    key: str
    delivered: bool

    def decide(self, d: Decision) -> None:
        if d.state.passing and (passed := d.state.passing[0]).key == self.key:
            d.emit(ev.SignalDelivered(self.delivered))
            deliver_signal(d, passed.name)
