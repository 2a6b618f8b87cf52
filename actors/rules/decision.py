"""`decide`: from a state and a command to the events that follow.

A rule is the `decide` method of a command. Each event that it emits is applied to the state at
once, so a rule that refuses must raise before it emits anything.
"""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, ClassVar

from msgspec import Struct

from greenroom.bus import Event
from greenroom.kernel import Limits, SessionNotFound

from ..values import ids
from ..values.errors import SessionArchived, SessionBusy, SessionClosed, SessionQuarantined
from ..values.events import ActorSaved, StepError
from ..values.messages import NO_USAGE, Document, Image, Outcome, Part, Usage
from .state import SessionState, apply


class Draft(Struct, frozen=True, gc=False):
    """What a step has written, whole or in part, and what that cost."""

    model: str | None = None
    parts: Sequence[Part] = ()
    usage: Usage = NO_USAGE
    other_usage: Usage = NO_USAGE
    """Of the requests whose answers are not in `parts`, such as attempts that failed."""


class StateChange(Struct, frozen=True, gc=False):
    """What one call did to the state of a session's durable actor."""

    name: str
    before: ActorSaved | None
    after: ActorSaved | None
    """None if the call changed nothing."""

    def is_stale(self, state: SessionState) -> bool:
        """Whether the call saw another state than this one, as it can after a failed append."""
        return state.actors.get(self.name) != self.before


class CallResult(Struct, frozen=True, gc=False):
    call_id: str
    outcome: Outcome
    text: str
    attached: tuple[Image | Document, ...] = ()
    commands: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    value: Any = None
    """For a run's call: what the tool returned, as JSON."""
    error: StepError | None = None
    """For a run's call: what to store, if the outcome and the text do not say it all."""
    agent: str | None = None
    """The agent that the call hands the session to."""
    change: StateChange | None = None


class InFlight(Struct, frozen=True):
    """What must be stored of the running jobs if the turn ends now."""

    draft: Draft = Draft()
    results: Sequence[CallResult] = ()


class Decision(Struct):
    """A rule's input (state, time, limits). The same input and command give the same events."""

    state: SessionState
    now: datetime
    nonce: str
    """Makes ids unique across sessions, and after a decision that failed to be stored."""
    limits: Limits = Limits()
    in_flight: Callable[[], InFlight] = InFlight
    events: list[Event] = []

    def new_id(self, kind: str) -> str:
        """An id for what the next event introduces."""
        return ids.stamp(kind, self.state.listing.seq + 1, self.nonce)

    def emit(self, data: Any, turn_id: str | None = None, own_topic: str | None = None) -> None:
        """Append an event and apply it. `own_topic` makes it an application's event."""
        row, topic = self.state.listing, own_topic or data.topic
        event = Event(topic, row.id, turn_id, row.seq + 1, self.now, data, own_topic is None)
        apply(self.state, event)
        self.events.append(event)

    def require_writable(self, action: str) -> None:
        row = self.state.listing
        if row.archived:
            raise SessionArchived(f"session {row.id!r} is archived; unarchive() it to {action}")

    def require_open(self, action: str) -> None:
        self.require_writable(action)
        row = self.state.listing
        if row.closed:
            raise SessionClosed(f"session {row.id!r} is closed; restore() it to {action}")
        if row.quarantined:
            raise SessionQuarantined.named(row.id, row.quarantined)

    def require_idle(self, action: str) -> None:
        row = self.state.listing
        if row.running or row.queued:
            raise SessionBusy(
                f"session {row.id!r} has a turn to finish; wait for it or cancel() it to {action}"
            )


class Command(Struct, frozen=True, gc=False):
    """A request to a session. One that reports on a job emits nothing if it comes too late."""

    creates: ClassVar[bool] = False

    def decide(self, d: Decision) -> None:
        raise NotImplementedError


def decide(decision: Decision, command: Command) -> list[Event]:
    """Run a command's rule. A refusal raises a `GreenroomError` and leaves the state as it was."""
    if not (decision.state.listing.seq or command.creates):
        raise SessionNotFound.named(decision.state.listing.id)
    command.decide(decision)
    return decision.events
