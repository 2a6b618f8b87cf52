"""The rules for a tool call:  open -> [approval] -> tool.started -> exactly one result."""

from datetime import timedelta
from typing import Any

from msgspec.structs import replace

from ..values import events as ev
from ..values.errors import ApprovalNotFound
from ..values.messages import ToolResult
from ..values.records import Approval
from .decision import CallResult, Command, Decision
from .state import OpenCall, RunningTurn
from .transcript import add_message, add_steering

_PREVIEW = 200

UNKNOWN = (
    "Outcome unknown: the tool had started, but its result was lost. It may have taken effect. "
    "Check before you call it again."
)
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
            d.emit(Approval(*names, self.arguments, self.repeat, expiry), turn.id)


class ResolveApproval(Command, frozen=True):
    answer: ev.ApprovalResolved

    def decide(self, d: Decision) -> None:
        answer = self.answer
        turn, call = d.state.turn, d.state.open_call(answer.call_id)
        if not (turn and call and call.approval) or _expired(d, call.approval):
            raise ApprovalNotFound(f"call {answer.call_id!r} is not waiting for approval")
        _resolve(d, turn, call, answer)
        for other in list(turn.calls.values()) if answer.always else ():
            asked = other.approval
            if asked and asked.name == call.call.name and not (asked.repeat or _expired(d, asked)):
                _resolve(d, turn, other, replace(answer, call_id=asked.call_id))


class StartTool(Command, frozen=True):
    started: ev.ToolStarted
    again: bool = False
    """The tool is idempotent, and a crash has hidden the outcome of an earlier start."""

    def decide(self, d: Decision) -> None:
        turn, call = d.state.turn, d.state.open_call(self.started.call_id)
        if turn and call and call.approval is None and call.started == self.again:
            if self.again or turn.options is turn.input.options or turn.allows(call.call.name):
                d.emit(self.started, turn.id)
            else:  # steering input narrowed the options while the call waited
                close_call(d, turn, call, CallResult(call.call.id, "denied", NOT_ALLOWED))


class FinishTool(Command, frozen=True):
    result: CallResult

    def decide(self, d: Decision) -> None:
        turn, call = d.state.turn, d.state.open_call(self.result.call_id)
        if turn and call:
            close_call(d, turn, call, self.result)


def close_call(d: Decision, turn: RunningTurn, call: OpenCall, end: CallResult) -> None:
    call_id, name, preview = call.call.id, call.call.name, end.text[:_PREVIEW]
    orphan = None if end.outcome == "ok" else call.child
    finished = ev.ToolFinished(call_id, name, end.outcome, preview, end.commands, end.files, orphan)
    d.emit(finished, turn.id)
    add_message(d, turn, "tool", ToolResult(call_id, name, end.outcome, end.text), *end.images)
    if turn.steering and not turn.calls:
        add_steering(d, turn)


def close_open_calls(d: Decision, turn: RunningTurn) -> None:
    """Give a result to each call that has none, because the turn is ending."""
    for call_id, call in list(turn.calls.items()):
        if call.approval:
            d.emit(ev.ApprovalResolved(call_id, False, reason="the turn ended"), turn.id)
        if call.started:
            close_call(d, turn, call, CallResult(call_id, "unknown", UNKNOWN))
        else:
            close_call(d, turn, call, CallResult(call_id, "never_ran", NEVER_RAN))


def expire_approvals(d: Decision, turn: RunningTurn) -> None:
    for call_id, call in list(turn.calls.items()):
        if call.approval and _expired(d, call.approval):
            expiry = ev.ApprovalResolved(call_id, False, reason="the approval expired")
            _resolve(d, turn, call, expiry)


def _expired(d: Decision, approval: Approval) -> bool:
    return approval.expires_at is not None and approval.expires_at <= d.now


def _resolve(d: Decision, turn: RunningTurn, call: OpenCall, answer: ev.ApprovalResolved) -> None:
    d.emit(answer, turn.id)
    if not answer.approved:
        text = f"Denied, so the tool did not run: {answer.reason or 'no reason was given'}"
        close_call(d, turn, call, CallResult(call.call.id, "denied", text))
