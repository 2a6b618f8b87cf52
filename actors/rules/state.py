"""A session's state, and `apply`, the only thing that changes it.

The state is a function of the session's events alone, so it can be dropped and rebuilt at any
time. `apply` never refuses: after a repair, any event may be missing.
"""

import zlib
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from greenroom.bus import Event
from greenroom.kernel.journal import AT_ONCE

from ..values import events as ev
from ..values.history import SavedHistory, apply_edit, memory_size
from ..values.messages import INTERIM, NO_USAGE, Message, ToolCall, Usage
from ..values.options import TurnOptions
from ..values.quotas import Charge, Ledger, Quota
from ..values.records import Approval, MemoryEntry, Question, TurnResult
from .listing import Listing, fold

_ROUNDS_REMEMBERED = 32
_UNFINISHED = ("unknown", "cancelled")
_LOST_INPUT = ev.InputAccepted("")


class OpenCall(Struct, gc=False):
    """A tool call that has no result yet."""

    call: ToolCall
    message_id: str
    arguments: dict[str, Any]
    """The model's, until a hook's rewrite is stored with an approval or `tool.started`."""
    approval: Approval | None = None
    approved: bool = False
    started: bool = False
    child: str | None = None
    edited: bool = False
    """`arguments` came with the approval."""
    durable: bool = False
    started_at: datetime = AT_ONCE
    step: ev.StepRef | None = None
    """Set if a run made the call, and not a message."""


class OpenWait(Struct, frozen=True, gc=False):
    """A wait for a signal or an answer, or with neither a sleep."""

    step: ev.StepRef
    until: datetime | None
    signal: str | None = None
    question: Question | None = None


class RunState(Struct, gc=False):
    """What is stored of one run. Each dict is by the step's key."""

    records: dict[str, ev.StepFinished] = {}
    waits: dict[str, OpenWait] = {}
    calls: dict[str, str] = {}
    """The id of each open call."""
    signals_taken: dict[str, str] = {}
    """The name of the signal that each wait was given."""
    suspended: bool = False
    problem: str | None = None

    def knows(self, key: str) -> bool:
        return key in self.records or key in self.waits or key in self.calls


class RunningTurn(Struct, gc=False):
    id: str
    input: ev.InputAccepted
    options: TurnOptions
    """The input's, as narrowed by any steering input."""
    agent: str = ""
    """It follows the session's agent between steps, so that a step and its calls have only one."""
    steps: int = 0
    text: str = ""
    usage: Usage = NO_USAGE
    calls: dict[str, OpenCall] = {}
    steering: list[ev.InputAccepted] = []
    unfinished: list[tuple[str, dict[str, Any]]] = []
    """The name and arguments of each call that started and did not finish."""
    rounds: list[int] = []
    """A checksum of the calls and results of each recent step, for spotting a loop."""
    crashes: int = 0
    paused: bool = False
    recovered: bool = False
    """It has been through a crash."""
    held_since: datetime | None = None
    """When the next step first found its model unavailable."""
    after: str = ""
    """The id of the last message that the next step follows. Interim messages do not count."""
    after_at: datetime = AT_ONCE
    runs: dict[str, RunState] = {}
    run_calls: dict[str, OpenCall] = {}
    has_holes: bool = False

    def open_calls(self) -> list[OpenCall]:
        return [*self.calls.values(), *self.run_calls.values()]

    def run(self, name: str) -> RunState:
        return self.runs.get(name) or self.runs.setdefault(name, RunState())

    def waits(self) -> Iterator[OpenWait]:
        return (wait for run in self.runs.values() for wait in run.waits.values())

    def is_suspended(self, name: str) -> bool:
        return name in self.runs and self.runs[name].suspended

    def is_blocked(self, call: OpenCall) -> bool:
        """Whether a call can go no further without something from outside."""
        return call.approval is not None or (call.durable and self.is_suspended(call.call.id))

    @property
    def problem(self) -> str | None:
        return next((run.problem for run in self.runs.values() if run.problem), None)

    def allows(self, call: OpenCall) -> bool:
        """`tool_choice` is about what a model calls, so a run's call need only be listed."""
        allowed, name = self.options.allowed_tools, call.call.name
        if call.step:
            return allowed is None or name in allowed
        return self.options.allows(name, self.steps - 1)


class SessionState(Struct):
    listing: Listing
    context: list[Message] = []
    """The messages that a model may still be sent."""
    context_bytes: int = 0
    history: SavedHistory | None = None
    turn: RunningTurn | None = None
    waiting: dict[str, ev.InputAccepted] = {}
    """The input of each queued turn and timer, by turn id."""
    unloaded: set[str] = set()
    """The waiting inputs whose content is in the journal only; see `session/backlog.py`."""
    has_keys: bool = False
    has_holes: bool = False
    """A repair found that some records were lost."""
    always_allowed: set[str] = set()
    memory: dict[str, dict[str, Any]] = {}
    actors: dict[str, ev.ActorSaved] = {}
    """The last state of each of its durable actors, by name."""
    children: dict[str, ev.ChildTotal] = {}
    agents: list[str] = []
    commands_run: int = 0
    files: set[str] = set()
    signals: dict[str, list[Any]] = {}
    """The values of the signals that nothing has waited for yet, by name, oldest first."""
    passing: tuple[ev.SignalPassed, Any] | None = None
    """A signal that is on its way to a sub-agent, and its value."""
    ledger: Ledger | None = None
    # No event sets the rest, and no snapshot keeps it.
    inherited: dict[str, Any] = {}
    """The metadata of a sub-agent's parents, which is read on waking."""
    recent_inputs: Any = None
    """In a ledger: a deque of the times at which the tenant has lately sent input."""

    @classmethod
    def blank(cls, session_id: str) -> "SessionState":
        return cls(Listing(id=session_id))

    @property
    def agent(self) -> str:
        return self.turn.agent if self.turn else self.listing.agent

    def open_call(self, call_id: str | None) -> OpenCall | None:
        turn = self.turn
        return (
            (turn.calls.get(call_id or "") or turn.run_calls.get(call_id or "")) if turn else None
        )

    def set_context(self, messages: list[Message]) -> None:
        self.context = messages
        self.context_bytes = sum(map(memory_size, messages))


def _input_accepted(state: SessionState, event: Event) -> None:
    accepted: ev.InputAccepted = event.data
    state.has_keys |= accepted.key is not None
    if state.turn and state.turn.id == event.turn_id:
        state.turn.steering.append(accepted)
        state.turn.options = accepted.narrowed or state.turn.options
    else:
        state.waiting[str(event.turn_id)] = accepted


def _turn_started(state: SessionState, event: Event) -> None:
    turn_id = str(event.turn_id)
    accepted = state.waiting.pop(turn_id, _LOST_INPUT)
    state.turn = RunningTurn(turn_id, accepted, accepted.options, state.listing.agent)


def _turn_paused(state: SessionState, event: Event) -> None:
    if state.turn:
        state.turn.paused = True
        if event.data.error:
            state.turn.held_since = state.turn.held_since or event.at


def _turn_resumed(state: SessionState, event: Event) -> None:
    if state.turn:
        state.turn.paused = False
        state.turn.crashes += event.data.after_crash
        state.turn.recovered |= event.data.after_crash


def _turn_finished(state: SessionState, event: Event) -> None:
    if state.turn and state.turn.id == event.turn_id:
        state.turn = None
    else:
        state.waiting.pop(str(event.turn_id), None)
        state.unloaded.discard(str(event.turn_id))


def _message_added(state: SessionState, event: Event) -> None:
    message: Message = event.data
    state.context.append(message)
    state.context_bytes += memory_size(message)
    if message.metadata:
        apply_edit(state.context, len(state.context) - 1)
    if (turn := state.turn) is None:
        return
    if INTERIM in message.metadata and message.role != "user":
        if message.role == "assistant":
            turn.text = message.text or turn.text
            turn.usage += message.usage or NO_USAGE
        return
    turn.after, turn.after_at = message.id, event.at
    if message.role == "assistant":
        turn.runs.pop("", None)
        turn.steps += 1
        turn.held_since = None
        turn.text = message.text
        turn.calls = {c.id: OpenCall(c, message.id, c.arguments) for c in message.tool_calls}
        if turn.calls:
            turn.rounds = [*turn.rounds[1 - _ROUNDS_REMEMBERED :], 0]
        if message.usage is not None:
            turn.usage += message.usage
    elif result := message.result:
        if closed := turn.calls.pop(result.call_id, None):
            exchange = (result.name, closed.call.arguments, result.text)
            turn.rounds[-1] += zlib.crc32(msgspec.json.encode(exchange))
            if result.outcome in _UNFINISHED:
                turn.unfinished.append((result.name, closed.arguments))
    elif turn.steering and turn.steering[0].text == message.text:
        del turn.steering[0]
    if not turn.calls:
        turn.agent = state.listing.agent


def _tool_started(state: SessionState, event: Event) -> None:
    started: ev.ToolStarted = event.data
    if call := state.open_call(started.call_id):
        if started.child and not call.started:
            state.agents.append(started.child)
        call.started, call.arguments, call.child = True, started.arguments, started.child
        call.approval, call.durable, call.started_at = None, started.durable, event.at


def _tool_finished(state: SessionState, event: Event) -> None:
    state.commands_run += len(event.data.commands)
    state.files.update(event.data.files)
    if (turn := state.turn) and turn.runs:
        turn.runs.pop(event.data.call_id, None)
        if (call := turn.run_calls.pop(event.data.call_id, None)) and call.step:
            turn.run(call.step.run).calls.pop(call.step.key, None)
            if event.data.outcome in _UNFINISHED:
                turn.unfinished.append((call.call.name, call.arguments))


def _approval_requested(state: SessionState, event: Event) -> None:
    if call := state.open_call(event.data.call_id):
        call.approval, call.arguments = event.data, event.data.arguments


def _approval_resolved(state: SessionState, event: Event) -> None:
    if call := state.open_call(event.data.call_id):
        call.approval, call.approved = None, event.data.approved
        if event.data.arguments is not None:
            call.arguments, call.edited = event.data.arguments, True
        if event.data.always:
            state.always_allowed.add(call.call.name)


def _count_usage(state: SessionState, event: Event) -> None:
    if event.data.usage and state.turn and state.turn.id == event.turn_id:
        state.turn.usage += event.data.usage


def _updated(state: SessionState, event: Event) -> None:
    _count_usage(state, event)
    if child := event.data.child:
        state.children[child.session_id] = child


def _compacted(state: SessionState, event: Event) -> None:
    _count_usage(state, event)
    ids = [message.id for message in state.context]
    cut = ids.index(event.data.through) + 1 if event.data.through in ids else 0
    # A message's usage measures the context that it was written in, which is now gone.
    kept = [msgspec.structs.replace(message, usage=None) for message in state.context[cut:]]
    state.set_context([event.data.summary, *kept])
    state.history = None


def _history_saved(state: SessionState, event: Event) -> None:
    """A history that lacks an entry is dropped, and its loop goes by the messages."""
    saved: ev.HistorySaved = event.data
    old, state.history = state.history, None
    earlier = old.entries if old and saved.number and old.format == saved.format else ()
    if state.context and len(earlier) == saved.number:
        state.history = SavedHistory(saved.format, (*earlier, saved.data), state.context[-1].id)


def _memory_stored(state: SessionState, event: Event) -> None:
    state.memory.setdefault(event.data.namespace, {})[event.data.key] = event.data.value


def _memory_removed(state: SessionState, event: Event) -> None:
    entries = state.memory.get(event.data.namespace, {})
    entries.pop(event.data.key, None)
    if not entries:
        state.memory.pop(event.data.namespace, None)


def _actor_saved(state: SessionState, event: Event) -> None:
    state.actors[event.data.name] = event.data


def _step_finished(state: SessionState, event: Event) -> None:
    record: ev.StepFinished = event.data
    if turn := state.turn:
        run, key = turn.run(record.step.run), record.step.key
        run.records[key], turn.crashes = record, 0
        wait = run.waits.pop(key, None)
        if wait and wait.signal and not record.error:
            run.signals_taken[key] = wait.signal
            _take_signal(state, wait.signal)


def _step_waiting(state: SessionState, event: Event) -> None:
    data, step = event.data, event.data.step
    if state.turn:
        awaited = (None, data) if isinstance(data, Question) else (data.signal, None)
        state.turn.run(step.run).waits[step.key] = OpenWait(step, data.expires_at, *awaited)


def _step_called(state: SessionState, event: Event) -> None:
    step, call = event.data.step, event.data.call
    if turn := state.turn:
        turn.run(step.run).calls[step.key] = call.id
        turn.run_calls[call.id] = OpenCall(call, turn.after, call.arguments, step=step)


def _run_changed(state: SessionState, event: Event) -> None:
    if state.turn:
        run = state.turn.run(event.data.run)
        run.suspended = isinstance(event.data, ev.RunSuspended)
        run.problem = event.data.problem if isinstance(event.data, ev.RunHeld) else None


def _take_signal(state: SessionState, name: str) -> Any:
    first, *rest = state.signals.pop(name, [None])
    if rest:
        state.signals[name] = rest
    return first


def _signal_received(state: SessionState, event: Event) -> None:
    signal: ev.SignalReceived = event.data
    state.has_keys |= signal.key is not None
    kept = state.signals.setdefault(signal.name, [])
    kept.insert(0 if signal.returned else len(kept), signal.value)
    if signal.returned and state.turn:
        state.turn.run(signal.returned.run).signals_taken.pop(signal.returned.key, None)


def _signal_passed(state: SessionState, event: Event) -> None:
    state.passing = (event.data, _take_signal(state, event.data.name))


def _signal_delivered(state: SessionState, event: Event) -> None:
    if state.passing and not event.data.arrived:
        state.signals.setdefault(state.passing[0].name, []).insert(0, state.passing[1])
    state.passing = None


def _ledger_changed(state: SessionState, event: Event) -> None:
    state.has_keys = True
    ledger = state.ledger = state.ledger or Ledger()
    if isinstance(event.data, Quota):
        ledger.quota = event.data
    else:
        ledger.add(event.seq or 0, event.at, event.data)


def _lost(state: SessionState, event: Event) -> None:
    state.has_holes = state.has_keys = True
    # The lost record may have been a `tool.started`, so any open call may have run.
    if turn := state.turn:
        turn.has_holes = True
        for call in turn.open_calls():
            call.started = call.approval is None


_APPLY: dict[str, Callable[[SessionState, Event], None]] = {
    ev.InputAccepted.topic: _input_accepted,
    ev.TurnStarted.topic: _turn_started,
    ev.TurnPaused.topic: _turn_paused,
    ev.TurnResumed.topic: _turn_resumed,
    TurnResult.topic: _turn_finished,
    Message.topic: _message_added,
    ev.ToolStarted.topic: _tool_started,
    ev.ToolFinished.topic: _tool_finished,
    Approval.topic: _approval_requested,
    ev.ApprovalResolved.topic: _approval_resolved,
    ev.SessionUpdated.topic: _updated,
    ev.ContextCompacted.topic: _compacted,
    ev.HistorySaved.topic: _history_saved,
    MemoryEntry.topic: _memory_stored,
    ev.MemoryRemoved.topic: _memory_removed,
    ev.ActorSaved.topic: _actor_saved,
    ev.StepFinished.topic: _step_finished,
    ev.StepWaiting.topic: _step_waiting,
    Question.topic: _step_waiting,
    ev.StepCalled.topic: _step_called,
    ev.RunSuspended.topic: _run_changed,
    ev.RunHeld.topic: _run_changed,
    ev.RunResumed.topic: _run_changed,
    ev.SignalReceived.topic: _signal_received,
    ev.SignalPassed.topic: _signal_passed,
    ev.SignalDelivered.topic: _signal_delivered,
    Quota.topic: _ledger_changed,
    Charge.topic: _ledger_changed,
    ev.LOST: _lost,
}


def apply(state: SessionState, event: Event) -> None:
    fold(state.listing, event)
    if event.built_in and (change := _APPLY.get(event.topic)):
        change(state, event)
