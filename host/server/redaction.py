"""What is taken out of replies and events for a grant that is not the operator's.

A provider's errors are kept from every tenant, since one tenant's request can cause the error that
holds another's turn. Below `admin`, a grant gets the conversation, and not how it was produced.
"""

from contextlib import aclosing
from typing import Any, TypeVar

from msgspec.structs import replace

from greenroom.actors import Message, SessionInfo, Status, TurnResult
from greenroom.actors import events as ev
from greenroom.actors.transfer import exporting
from greenroom.actors.values.messages import ProviderBlock, Reasoning, ToolCall
from greenroom.actors.values.options import NO_OPTIONS
from greenroom.actors.values.records import Wait
from greenroom.bus import Event, GreenroomError, Parked
from greenroom.bus.tenancy import qualified
from greenroom.client import Batches, Link, wire
from greenroom.client.runtime_calls import AgentInfo
from greenroom.client.session_calls import DECLARED, Export, SessionEvents
from greenroom.kernel import SessionNotFound

from .access import Grant
from .failures import status_of

T = TypeVar("T")

_CONVERSATION = frozenset(
    """
    session.created session.updated session.archived session.unarchived session.deleted
    session.quarantined session.unquarantined input.accepted input.due message.added
    turn.started turn.paused turn.resumed turn.delta turn.reset turn.finished
    tool.started tool.progress tool.finished step.called run.suspended run.resumed
    approval.requested approval.resolved question.asked question.resolved bus.gap
    """.split()  # noqa: SIM905
)
"""The built-in topics that roles below `admin` get. A new one is withheld until it is listed."""

_OWN_WORDS = ("step_limit", "budget", "loop")
"""The reasons whose error is the runtime's text, and quotes neither a provider nor an exception."""

_WITHHELD = "the details are withheld from this token"


def redacted(value: T, grant: Grant) -> T:
    """A reply or a list of events as `grant` may see it. A list loses what is withheld whole."""
    return value if grant.role == "operator" else _redacted(value, not grant.has("admin"))


def redacted_failure(error: GreenroomError, grant: Grant | None) -> wire.Failure:
    """A fault of the store, a model or an actor may name paths and the sessions of others."""
    failure = wire.Failure.of(error)
    if grant is None or grant.role == "operator":
        return failure
    if status_of(error) >= 500 or failure.error in ("SessionDamaged", "SessionQuarantined"):
        return replace(failure, message=f"{failure.error}; {_WITHHELD}")
    return replace(failure, message=failure.message.replace(qualified(grant.tenant, ""), ""))


async def redacted_export(link: Link, export: Export, grant: Grant) -> Batches[str]:
    info = await link.call(DECLARED["info"](export.session_id), tenant=grant.tenant)
    yield []
    if export.format == "markdown":
        yield [exporting.heading(info, info.id)]
    stored = SessionEvents(export.session_id, through=info.seq)
    async with aclosing(link.stream(stored, grant.tenant)) as batches:
        async for batch in batches:
            if any(event.topic == ev.Deleted.topic for event in batch):
                raise SessionNotFound(f"session {info.id!r} was deleted during its export")
            events = redacted([event for event in batch if event.seq], grant)
            if text := "".join(exporting.text_of(event, export.format) for event in events):
                yield [text]


def _redacted(value: Any, weak: bool) -> Any:
    match value:
        case list():
            return [_redacted(each, weak) for each in value if not (weak and _is_withheld(each))]
        case Event() | Parked() if value.built_in:
            data = _redacted(value.data, weak)
            return value if data is value.data else replace(value, data=data)
        case AgentInfo():
            return replace(value, model="")
        case Wait(error=str()) | ev.TurnPaused(error=str()):
            return replace(value, error="the model is unavailable")
        case TurnResult(error=str(), reason=reason):
            is_withheld = reason not in _OWN_WORDS if weak else reason == "model_error"
            return replace(value, error=f"{reason}; {_WITHHELD}") if is_withheld else value
        case SessionInfo() | Status():
            value = replace(value, waiting_for=tuple(_redacted([*value.waiting_for], weak)))
            has_problem = weak and isinstance(value, Status) and value.problem
            return replace(value, problem=_WITHHELD) if has_problem else value
        case ev.Quarantined() if weak:
            return replace(value, reason=_WITHHELD)
        case ev.InputAccepted() if weak:
            return replace(value, options=NO_OPTIONS, narrowed=None)
        case Message() if weak:
            parts = [part for part in value.parts if not isinstance(part, ProviderBlock)]
            return replace(value, parts=tuple(_redacted(parts, weak)))
        case Reasoning() | ToolCall() if weak:
            return replace(value, provider_data={})
    return value


def _is_withheld(value: object) -> bool:
    if isinstance(value, Event):
        return value.built_in and (value.topic not in _CONVERSATION or _is_withheld(value.data))
    return isinstance(value, Message) and (value.role == "system" or value.is_summary)
