"""The rules for a turn, whatever loop runs in it.

    input -> turn.started -> user message -> step -+-> no calls: turn.finished
                                              ^    |
                                              |    +-> tool calls (see calls.py)
                                              +--- steering input <- last result

Every way out of a turn goes through `_finish`, which gives each open call its one result.
"""

from typing import Any

import msgspec
from msgspec.structs import replace

from greenroom.bus import InvalidArgument
from greenroom.kernel import MailboxFull

from ..values import events as ev
from ..values.cron import next_time
from ..values.errors import SessionBusy
from ..values.messages import Text
from ..values.options import NO_OPTIONS
from ..values.records import TurnResult, TurnStatus
from .calls import cut_off, end_run, expire_approvals
from .decision import Command, Decision, Draft
from .state import RunningTurn
from .steps import expire_waits
from .transcript import add_draft, add_input, add_message, add_steering

MAX_CRASHES = 5


class Send(Command, frozen=True):
    input: ev.InputAccepted
    screened: bool = False
    """It has passed the `on_input` hooks and the quota, or is a task, which need not."""

    def decide(self, d: Decision) -> None:
        state, accepted = d.state, self.input
        turn, name = state.turn, state.listing.id
        d.require_open("send")
        if turn and accepted.when_busy == "reject":
            raise SessionBusy(f"session {name!r} is running a turn; send with when_busy='queue'")
        if len(state.waiting) + (len(turn.steering) if turn else 0) >= d.limits.queued_inputs:
            raise MailboxFull(
                f"session {name!r} has {d.limits.queued_inputs:,} inputs waiting; try again later"
            )
        if accepted.cron:
            _require_room(d, [each for each in state.waiting.values() if each.cron], "schedules")
        if turn and accepted.when_busy == "steer":
            _require_room(d, turn.steering, "steering input")
            d.emit(accepted, turn.id)
            return
        d.emit(accepted, d.new_id("t"))
        if turn and accepted.when_busy == "interrupt":
            _cut_short(d, turn, "cancelled", "interrupted")
        _start_next(d)


class CancelTurn(Command, frozen=True):
    turn_id: str | None = None
    """None means the running turn, if there is one."""

    def decide(self, d: Decision) -> None:
        state, turn_id = d.state, self.turn_id
        if state.turn and turn_id in (None, state.turn.id):
            _cut_short(d, state.turn, "cancelled", "cancelled")
            _start_next(d)
        elif turn_id and (waiting := state.waiting.get(turn_id)):
            d.require_writable("cancel its timers")
            d.emit(TurnResult("cancelled", reason="cancelled", metadata=waiting.metadata), turn_id)


class FinishStep(Command, frozen=True):
    after: str
    """The id of the last message that the step saw."""
    draft: Draft
    truncated: bool = False
    output: Any = None
    correction: str | None = None
    history: ev.HistorySaved | None = None

    def decide(self, d: Decision) -> None:
        if (turn := _turn_of_step(d, self.after)) is None:
            return
        ends_run = "" in turn.runs and not (self.correction or turn.steering)
        _end_step(d, turn, self.draft, keep_empty=not ends_run)
        if turn.calls:
            return
        if self.history:
            d.emit(self.history, turn.id)
        if self.correction:
            add_message(d, turn, "user", Text(self.correction))
        elif turn.steering:
            add_steering(d, turn)
        else:
            _finish(d, turn, "completed", "length" if self.truncated else None, None, self.output)
            _start_next(d)


class FailStep(Command, frozen=True):
    after: str
    reason: str
    error: str
    draft: Draft = Draft()

    def decide(self, d: Decision) -> None:
        if turn := _turn_of_step(d, self.after):
            _end_step(d, turn, self.draft)
            _finish(d, turn, "failed", self.reason, self.error)
            _start_next(d)


class AwaitAdmission(Command, frozen=True):
    """The step cannot be run until what `paused` names has room for it."""

    after: str
    paused: ev.TurnPaused
    draft: Draft = Draft()

    def decide(self, d: Decision) -> None:
        turn = d.state.turn
        if turn and not turn.calls and turn.after == self.after:
            add_draft(d, turn, self.draft)
            d.emit(self.paused, turn.id)
        elif usage := self.draft.other_usage:  # the turn has ended, but this was still paid for
            d.emit(ev.SessionUpdated(usage=usage, touch=False))


class Admit(Command, frozen=True):
    def decide(self, d: Decision) -> None:
        if d.state.listing.admission:
            d.emit(ev.TurnResumed(after_crash=False, admitted=True), d.state.listing.running)


class Tick(Command, frozen=True):
    """A timer or an expiry may be due."""

    def decide(self, d: Decision) -> None:
        row = d.state.listing
        if (due := row.next_due()) and due <= d.now:
            for turn_id, at in sorted(row.timers.items(), key=lambda timer: timer[1]):
                if at <= d.now:
                    _fire(d, turn_id)
            if d.state.turn:
                expire_approvals(d, d.state.turn)
                expire_waits(d, d.state.turn)
        _start_next(d)


class Resume(Command, frozen=True):
    """The actor has just been rebuilt from the journal."""

    def decide(self, d: Decision) -> None:
        turn = d.state.turn
        if turn and (d.state.listing.working or turn.paused) and not d.state.listing.admission:
            # A turn that only waits for others cannot have caused the crash.
            waiting = turn.problem or _only_waits(turn)
            d.emit(ev.TurnResumed(after_crash=not (turn.paused or waiting)), turn.id)
            if turn.crashes >= MAX_CRASHES:
                error = f"the turn was cut off by a crash {MAX_CRASHES} times"
                _cut_short(d, turn, "failed", "crashed", error)
        Tick().decide(d)


class Pause(Command, frozen=True):
    """The runtime is stopping."""

    def decide(self, d: Decision) -> None:
        turn = d.state.turn
        if turn and d.state.listing.working and not d.state.listing.admission:
            draft = d.in_flight().draft  # the step will be run again, so only its cost is kept
            add_draft(d, turn, Draft(other_usage=draft.usage + draft.other_usage))
            d.emit(ev.TurnPaused(), turn.id)


class Quarantine(Command, frozen=True):
    reason: str

    def decide(self, d: Decision) -> None:
        if turn := d.state.turn:
            _cut_short(d, turn, "failed", "quarantined", self.reason)
        d.emit(ev.Quarantined(self.reason))


class Unquarantine(Command, frozen=True):
    def decide(self, d: Decision) -> None:
        if d.state.listing.quarantined:
            d.emit(ev.Unquarantined())
            _start_next(d)


def _only_waits(turn: RunningTurn) -> bool:
    """Whether its calls all wait for a sub-agent or a person, or stand behind one that does."""
    calls = turn.open_calls()
    others = [call for call in calls if not (call.child or turn.is_blocked(call))]
    return len(others) < len(calls) and not any(call.started for call in others)


def input_size(accepted: ev.InputAccepted) -> int:
    """Roughly the bytes that an input holds."""
    size = len(accepted.text)
    for document in accepted.documents:
        size += len(document.data) + len(document.media_type) + len(document.name) + 64
    if accepted.images or accepted.metadata or accepted.options is not NO_OPTIONS:
        size += sum(len(image.data) + len(image.media_type) + 64 for image in accepted.images)
        size += len(msgspec.json.encode((accepted.metadata, accepted.options)))
    return size


def _require_room(d: Decision, held: list[ev.InputAccepted], what: str) -> None:
    if sum(map(input_size, held)) > (most := d.limits.context_bytes):
        raise MailboxFull(f"session {d.state.listing.id!r} holds over {most:,} bytes of {what}")


def _fire(d: Decision, turn_id: str) -> None:
    """Queue a timer, or an input of a schedule: one, however many times have been missed."""
    timer = d.state.waiting.get(turn_id)
    if not (timer and timer.cron):
        d.emit(ev.InputDue(), turn_id)
        return
    try:
        d.emit(ev.ScheduleFired(next_time(timer.cron, timer.zone or "UTC", d.now)), turn_id)
    except InvalidArgument as error:  # this machine lacks the time zone
        d.emit(TurnResult("failed", error=str(error), reason="error"), turn_id)
    if not any(each.schedule == turn_id for each in d.state.waiting.values()):
        once = replace(timer, key=None, due=None, cron=None, zone=None, schedule=turn_id)
        d.emit(once, d.new_id("t"))


def _end_step(d: Decision, turn: RunningTurn, draft: Draft, keep_empty: bool = False) -> None:
    if turn.runs:
        end_run(d, turn, "")
    add_draft(d, turn, draft, keep_empty)


def _start_next(d: Decision) -> None:
    state = d.state
    if state.turn or not state.listing.queued or state.listing.quarantined:
        return
    turn_id = state.listing.queued[0]
    if turn_id in state.unloaded:  # the actor reads it, and sends a `Tick`
        return
    accepted = state.waiting.get(turn_id) or ev.InputAccepted("")
    d.emit(ev.TurnStarted(), turn_id)
    add_input(d, turn_id, accepted)


def _turn_of_step(d: Decision, after: str) -> RunningTurn | None:
    """The running turn, if it still waits for the step that follows the message `after`."""
    turn = d.state.turn
    if turn is None or turn.calls or turn.paused:
        return None
    return turn if turn.after == after else None


def _cut_short(
    d: Decision, turn: RunningTurn, status: TurnStatus, reason: str, error: str | None = None
) -> None:
    if not turn.calls:
        _end_step(d, turn, d.in_flight().draft)
    _finish(d, turn, status, reason, error)


def _finish(
    d: Decision,
    turn: RunningTurn,
    status: TurnStatus,
    reason: str | None,
    error: str | None = None,
    output: object = None,
) -> None:
    if turn.calls:
        cut_off(d, turn, turn.calls.values())
    if turn.steering:
        add_steering(d, turn)
    result = TurnResult(status, turn.text, turn.usage, error, reason, turn.input.metadata, output)
    d.emit(result, turn.id)
