"""Adds messages to a running turn. Ids are given here, and never taken from a model."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..values import events as ev
from ..values.messages import INTERIM, NO_USAGE, Message, Part, Role, Text, ToolCall
from .decision import Decision, Draft
from .state import RunningTurn


def add_message(d: Decision, turn: RunningTurn, role: Role, *parts: Part) -> None:
    d.emit(Message(role, parts, d.new_id("m"), d.now), turn.id)


def add_interim(d: Decision, turn: RunningTurn, role: Role, *parts: Part) -> None:
    """Add a message for a run whose step goes on."""
    d.emit(Message(role, parts, d.new_id("m"), d.now, metadata={INTERIM: True}), turn.id)


def add_input(d: Decision, turn_id: str, accepted: ev.InputAccepted) -> None:
    parts: tuple[Part, ...] = (Text(accepted.text), *accepted.images, *accepted.documents)
    d.emit(Message("user", parts, d.new_id("m"), d.now, metadata=accepted.metadata), turn_id)


def add_steering(d: Decision, turn: RunningTurn) -> None:
    for accepted in list(turn.steering):
        add_input(d, turn.id, accepted)


def add_draft(
    d: Decision, turn: RunningTurn, draft: Draft, keep_empty: bool = False, interim: bool = False
) -> None:
    """Store what a step wrote as an assistant message, and all that it cost."""
    keep = keep_empty or draft.parts
    unclaimed = draft.other_usage if keep else draft.other_usage + draft.usage
    if unclaimed is not NO_USAGE and unclaimed:
        d.emit(ev.SessionUpdated(usage=unclaimed), turn.id)
    if keep:
        message_id = d.new_id("m")
        parts, usage = with_call_ids(draft.parts, message_id), draft.usage or None
        marks = {INTERIM: True} if interim else {}
        d.emit(Message("assistant", parts, message_id, d.now, draft.model, usage, marks), turn.id)


def with_call_ids(parts: Sequence[Part], message_id: str) -> tuple[Part, ...]:
    return tuple(
        [
            replace(part, id=f"c{message_id[1:]}-{place}") if isinstance(part, ToolCall) else part
            for place, part in enumerate(parts)
        ]
    )
