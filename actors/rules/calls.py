"""The rules for a tool call:  open -> [approval] -> tool.started -> exactly one result."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from msgspec.structs import replace

from greenroom.kernel import JournalError

from ..values import events as ev
from ..values.errors import ApprovalNotFound
from ..values.messages import EDITED, Message, Part, ToolResult
from ..values.records import Approval
from .decision import CallResult, Command, Decision
from .state import OpenCall, RunningTurn
from .steps import add_record, close_questions, wake
from .transcript import add_interim, add_steering

_PREVIEW = 200

UNKNOWN = (
    "Outcome unknown: the tool had started, but its result was lost. It may have taken effect. "
    "Check before you call it again."
)
CANCELLED = "Cancelled while running: the tool had started, and may have partly taken effect."
NEVER_RAN = "The tool never ran: the turn ended first."
NOT_ALLOWED = "Denied: this tool is not allowed in this turn."


class RequestApproval(Command, frozen=True):
    call_id: str
    arguments: dict[str, Any]
    repeat: bool
    expires_in: float | None

    def decide(self, d: Decision) -> None:
        turn, call = d.state.turn, d.state.open_call(self.call_id)
        if turn and call and not (call.approval or call.approved or call.started):
            expiry = d.now + timedelta(seconds=self.expires_in) if self.expires_in else None
            names = (self.call_id, d.state.listing.id, call.call.name)
            tenant = d.state.listing.tenant
            d.emit(Approval(*names, self.arguments, self.repeat, expiry, d.now, tenant), turn.id)


class ResolveApproval(Command, frozen=True):
    answer: ev.ApprovalResolved

    def decide(self, d: Decision) -> None:
        answer = self.answer
        turn, call = d.state.turn, pending_approval(d, answer.call_id)
        assert turn is not None
        _resolve(d, turn, call, answer)
        for other in turn.open_calls() if answer.always else ():
            asked = other.approval
            if asked and asked.name == call.call.name and not (asked.repeat or _expired(d, asked)):
                _resolve(d, turn, other, replace(answer, call_id=asked.call_id, arguments=None))


class StartTool(Command, frozen=True):
    started: ev.ToolStarted
    again: bool = False
    """The tool is idempotent, and a crash has hidden the outcome of an earlier start."""
    after: str | None = None
    """A call that must have its result first. If a failed append took that back, try again."""

    def decide(self, d: Decision) -> None:
        turn, call = d.state.turn, d.state.open_call(self.started.call_id)
        if turn and call and call.approval is None and call.started == self.again:
            if self.after in turn.calls:
                raise JournalError("the result of an earlier call has yet to be stored")
            if self.again or turn.options is turn.input.options or turn.allows(call):
                d.emit(self.started, turn.id)
            else:  # steering input narrowed the options while the call waited
                close_call(d, turn, call, CallResult(call.call.id, "denied", NOT_ALLOWED))


class FinishTool(Command, frozen=True):
    result: CallResult

    def decide(self, d: Decision) -> None:
        turn, call = d.state.turn, d.state.open_call(self.result.call_id)
        change = self.result.change
        if turn and call and not (change and change.is_stale(d.state)):  # or it is run again
            close_call(d, turn, call, self.result)


def close_call(d: Decision, turn: RunningTurn, call: OpenCall, end: CallResult) -> None:
    if end.change and end.change.is_stale(d.state):
        end = CallResult(end.call_id, "cancelled", CANCELLED)
    elif end.change and end.change.after:
        d.emit(end.change.after, turn.id)
    call_id, name, preview = call.call.id, call.call.name, end.text[:_PREVIEW]
    if call.durable or call_id in turn.runs:  # the latter: a running tool has asked a question
        end_run(d, turn, call_id)
    orphan = None if end.outcome == "ok" else call.child
    finished = ev.ToolFinished(call_id, name, end.outcome, preview, end.commands, end.files, orphan)
    d.emit(finished, turn.id)
    if end.agent:
        d.emit(ev.SessionUpdated(agent=end.agent), turn.id)
    parts: tuple[Part, ...] = (ToolResult(call_id, name, end.outcome, end.text), *end.attached)
    if call.step is None:
        edit = {EDITED: call.arguments} if call.edited else {}
        d.emit(Message("tool", parts, d.new_id("m"), d.now, metadata=edit), turn.id)
        if turn.steering and not turn.calls:
            add_steering(d, turn)
        return
    # A run's calls overlap freely, so each enters the history together with its result. Those of a
    # durable tool do not, since they are inside a round that is still open.
    if not call.step.run:
        add_interim(d, turn, "assistant", replace(call.call, arguments=call.arguments))
        add_interim(d, turn, "tool", *parts)
    error = end.error or (None if end.outcome == "ok" else ev.StepError(end.outcome, end.text))
    add_record(d, turn, call.step, end.value, error)


def cut_off(d: Decision, turn: RunningTurn, calls: Iterable[OpenCall]) -> None:
    """Close calls that will not be waited for, each with what is true of it now."""
    known = {result.call_id: result for result in d.in_flight().results}
    for call in list(calls):
        call_id = call.call.id
        if call.approval:
            d.emit(ev.ApprovalResolved(call_id, False, reason="the turn ended"), turn.id)
            known.pop(call_id, None)
        close_call(d, turn, call, known.get(call_id) or result_without_a_job(call))


def result_without_a_job(call: OpenCall) -> CallResult:
    if call.durable:
        return CallResult(call.call.id, "cancelled", CANCELLED)
    if call.started:
        return CallResult(call.call.id, "unknown", UNKNOWN)
    return CallResult(call.call.id, "never_ran", NEVER_RAN)


def end_run(d: Decision, turn: RunningTurn, name: str) -> None:
    """Close the calls and questions that a run leaves open."""
    if (run := turn.runs.get(name)) and run.calls:
        cut_off(d, turn, [turn.run_calls[call_id] for call_id in run.calls.values()])
    close_questions(d, turn, name)


def expire_approvals(d: Decision, turn: RunningTurn) -> None:
    for call in turn.open_calls():
        if call.approval and _expired(d, call.approval):
            expiry = ev.ApprovalResolved(call.call.id, False, reason="the approval expired")
            _resolve(d, turn, call, expiry)


def pending_approval(d: Decision, call_id: str) -> OpenCall:
    call = d.state.open_call(call_id)
    if not (call and call.approval) or _expired(d, call.approval):
        raise ApprovalNotFound(f"call {call_id!r} is not waiting for approval")
    return call


def _expired(d: Decision, approval: Approval) -> bool:
    return approval.expires_at is not None and approval.expires_at <= d.now


def _resolve(d: Decision, turn: RunningTurn, call: OpenCall, answer: ev.ApprovalResolved) -> None:
    d.emit(answer, turn.id)
    if not answer.approved:
        text = f"Denied, so the tool did not run: {answer.reason or 'no reason was given'}"
        close_call(d, turn, call, CallResult(call.call.id, "denied", text))
    elif call.step:
        wake(d, turn, call.step.run)
