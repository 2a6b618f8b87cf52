"""What a turn does, in terms that every protocol can translate.

A stream of updates keeps these promises:

- The deltas of one message are followed by its `MessageEnded` or `MessageReset`.
- A call's `CallStarted` comes before anything else about it, and only once in the whole turn.
  A sub-agent's call comes only while it waits for approval, and then in every stream.
- It ends with exactly one `Paused`, `Finished` or `Broken`.
- It holds no instructions, no user's message and no saved history.
"""

from typing import Any

from msgspec import Struct

from greenroom.actors import Approval, Image, Question, TurnResult
from greenroom.actors.values.messages import Outcome
from greenroom.bus import GreenroomError


class TextDelta(Struct, frozen=True):
    """The next piece of a message. `message_id` is the same each time that the turn is read."""

    message_id: str
    text: str


class ReasoningDelta(Struct, frozen=True):
    message_id: str
    text: str


class MessageEnded(Struct, frozen=True):
    """The message is whole. It may have had no deltas, if it holds only `images`."""

    message_id: str
    images: tuple[Image, ...] = ()


class MessageReset(Struct, frozen=True):
    """Take back the message's deltas. It may begin again, under the same id."""

    message_id: str


class CallStarted(Struct, frozen=True):
    """A tool call starts, needs approval, or is about to end without having run."""

    call_id: str
    name: str
    arguments: dict[str, Any]
    needs_approval: bool = False


class CallProgress(Struct, frozen=True):
    call_id: str
    text: str


class CallEnded(Struct, frozen=True):
    call_id: str
    outcome: Outcome
    text: str
    images: tuple[Image, ...] = ()


class Paused(Struct, frozen=True):
    """The turn waits for people. Once they have answered, follow it again with this `after`."""

    after: int
    approvals: tuple[Approval, ...]
    questions: tuple[Question, ...]


class Finished(Struct, frozen=True):
    """The turn has completed, failed or been cancelled."""

    result: TurnResult


class Broken(Struct, frozen=True):
    """The turn cannot be followed any further, as when the server stops. It may still go on."""

    error: GreenroomError


Ending = Paused | Finished | Broken
Update = (
    TextDelta
    | ReasoningDelta
    | MessageEnded
    | MessageReset
    | CallStarted
    | CallProgress
    | CallEnded
    | Ending
)
