"""Stores a run's records, and wakes the run for them."""

from datetime import datetime
from typing import Any

from ..values import events as ev
from .decision import Decision
from .state import OpenWait, RunningTurn


def add_record(
    d: Decision,
    turn: RunningTurn,
    step: ev.StepRef,
    value: Any = None,
    error: ev.StepError | None = None,
    started_at: datetime | None = None,
) -> None:
    d.emit(ev.StepFinished(step, d.now, value, error, started_at), turn.id)
    wake(d, turn, step.run)


def wake(d: Decision, turn: RunningTurn, name: str) -> None:
    """Resume a suspended run, and the runs that are waiting for it as their call."""
    if (run := turn.runs.get(name)) and run.suspended:
        d.emit(ev.RunResumed(name), turn.id)
    if (call := turn.run_calls.get(name)) and call.step:
        wake(d, turn, call.step.run)


def end_wait(
    d: Decision,
    turn: RunningTurn,
    wait: OpenWait,
    outcome: ev.WaitOutcome,
    value: Any = None,
    by: str | None = None,
) -> None:
    if wait.question:
        d.emit(ev.QuestionResolved(wait.question.id, outcome, by), turn.id)
    slept = outcome == "expired" and not (wait.signal or wait.question)
    error = None if outcome == "answered" or slept else ev.StepError(outcome)
    add_record(d, turn, wait.step, value, error)


def expire_waits(d: Decision, turn: RunningTurn) -> None:
    """End the waits whose time has come, the earliest first."""
    due = [(w.until, w) for w in turn.waits() if w.until and w.until <= d.now]
    for _, wait in sorted(due, key=lambda each: each[0]):
        end_wait(d, turn, wait, "expired")


def close_questions(d: Decision, turn: RunningTurn, name: str) -> None:
    """Tell those who follow a run's questions that it is ending with no answer."""
    for wait in list(run.waits.values()) if (run := turn.runs.get(name)) else ():
        if wait.question:
            d.emit(ev.QuestionResolved(wait.question.id, "withdrawn"), turn.id)


def deliver_signal(d: Decision, name: str) -> None:
    """Give the oldest kept signal of this name to the oldest wait for it, if there are both."""
    turn, kept = d.state.turn, d.state.signals.get(name)
    if turn and kept and (wait := next((w for w in turn.waits() if w.signal == name), None)):
        end_wait(d, turn, wait, "answered", kept[0])
