"""A session's state, and `apply`, the only thing that changes it.

The state is a function of the session's events alone, so it can be dropped and rebuilt at any
time. `apply` never refuses: after a repair, any event may be missing.
"""

import zlib
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from greenroom.bus import Event

from ..values import events as ev
from ..values.history import memory_size
from ..values.messages import NO_USAGE, Message, ToolCall, Usage
from ..values.options import TurnOptions
from ..values.records import Approval, MemoryEntry, TurnResult
from .listing import Listing, fold

_ROUNDS_REMEMBERED = 32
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


class RunningTurn(Struct, gc=False):
    id: str
    input: ev.InputAccepted
    options: TurnOptions
    """The input's, as narrowed by any steering input."""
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

    def allows(self, tool: str) -> bool:
        """Whether the options let the last step call this tool."""
        return self.options.allows(tool, self.steps - 1)


class SessionState(Struct):
    listing: Listing
    context: list[Message] = []
    """The messages that a model may still be sent."""
    context_bytes: int = 0
    turn: RunningTurn | None = None
    waiting: dict[str, ev.InputAccepted] = {}
    """The input of each queued turn and timer, by turn id."""
    has_keys: bool = False
    has_holes: bool = False
    """A repair found that some records were lost."""
    always_allowed: set[str] = set()
    memory: dict[str, dict[str, Any]] = {}
    children: dict[str, ev.ChildTotal] = {}
    agents: list[str] = []
    commands_run: int = 0
    files: set[str] = set()

    @classmethod
    def blank(cls, session_id: str) -> "SessionState":
        return cls(Listing(id=session_id))

    @property
    def last_message_id(self) -> str:
        return self.context[-1].id if self.context else ""

    def open_call(self, call_id: str | None) -> OpenCall | None:
        return self.turn.calls.get(call_id or "") if self.turn else None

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
    state.turn = RunningTurn(turn_id, accepted, accepted.options)


def _turn_paused(state: SessionState, event: Event) -> None:
    if state.turn:
        state.turn.paused = True


def _turn_resumed(state: SessionState, event: Event) -> None:
    if state.turn:
        state.turn.paused = False
        state.turn.crashes += event.data.after_crash


def _turn_finished(state: SessionState, event: Event) -> None:
    if state.turn and state.turn.id == event.turn_id:
        state.turn = None
    else:
        state.waiting.pop(str(event.turn_id), None)


def _message_added(state: SessionState, event: Event) -> None:
    message: Message = event.data
    state.context.append(message)
    state.context_bytes += memory_size(message)
    if (turn := state.turn) is None:
        return
    if message.role == "assistant":
        turn.steps += 1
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
            if result.outcome in ("unknown", "cancelled"):
                turn.unfinished.append((result.name, closed.arguments))
    elif turn.steering and turn.steering[0].text == message.text:
        del turn.steering[0]


def _tool_started(state: SessionState, event: Event) -> None:
    started: ev.ToolStarted = event.data
    if call := state.open_call(started.call_id):
        if started.child and not call.started:
            state.agents.append(started.child)
        call.started, call.arguments, call.child = True, started.arguments, started.child
        call.approval = None


def _tool_finished(state: SessionState, event: Event) -> None:
    state.commands_run += len(event.data.commands)
    state.files.update(event.data.files)


def _approval_requested(state: SessionState, event: Event) -> None:
    if call := state.open_call(event.data.call_id):
        call.approval, call.arguments = event.data, event.data.arguments


def _approval_resolved(state: SessionState, event: Event) -> None:
    if call := state.open_call(event.data.call_id):
        call.approval, call.approved = None, event.data.approved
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


def _memory_stored(state: SessionState, event: Event) -> None:
    state.memory.setdefault(event.data.namespace, {})[event.data.key] = event.data.value


def _memory_removed(state: SessionState, event: Event) -> None:
    entries = state.memory.get(event.data.namespace, {})
    entries.pop(event.data.key, None)
    if not entries:
        state.memory.pop(event.data.namespace, None)


def _lost(state: SessionState, event: Event) -> None:
    state.has_holes = state.has_keys = True
    # The lost record may have been a `tool.started`, so any open call may have run.
    for call in state.turn.calls.values() if state.turn else ():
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
    MemoryEntry.topic: _memory_stored,
    ev.MemoryRemoved.topic: _memory_removed,
    ev.LOST: _lost,
}


def apply(state: SessionState, event: Event) -> None:
    fold(state.listing, event)
    if event.built_in and (change := _APPLY.get(event.topic)):
        change(state, event)
