"""The port that model providers implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from msgspec import Struct

from greenroom.bus import GreenroomError

from ..values.messages import Message, Part, Usage
from ..values.options import Sampling
from .capacity import Capacity


class ModelError(GreenroomError):
    """A model request failed for good, after any retries. It fails the turn, not the session."""


class ContextOverflow(ModelError):
    """The prompt is longer than the model's window. The session compacts and tries again."""


class ModelUnavailable(ModelError):
    """The provider is away or over its limit. If the model has a `capacity`, the turn is held."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class ToolSpec(Struct, frozen=True):
    """What a model is told about a tool. `parameters` is the JSON Schema of an object."""

    name: str
    description: str
    parameters: dict[str, Any]


class ModelRequest(Struct, frozen=True, gc=False):
    """One call of a model. In `messages`, each tool call is followed by exactly one result."""

    instructions: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    tool_choice: str = "auto"
    """`auto`, `none`, `required`, or the name of a tool."""
    sampling: Sampling = Sampling()
    output_schema: dict[str, Any] | None = None
    """The JSON Schema that the text of a final answer must fit."""


class ModelReply(Struct, frozen=True, gc=False):
    parts: Sequence[Part]
    truncated: bool = False
    """The model was stopped by a token limit."""


class ModelStream(Protocol):
    """Where a model reports as it goes, so that a cancelled or failed call is still on record."""

    def text(self, delta: str) -> None: ...

    def reasoning(self, delta: str) -> None: ...

    def usage(self, usage: Usage) -> None:
        """This attempt's usage so far. Each report replaces the last."""

    def reset(self) -> None:
        """The attempt failed and another follows: its deltas are void, but its usage counts."""


class Model(ABC):
    """A language model. One instance serves many sessions at once."""

    name: str
    """`provider:model`."""

    context_window: int | None = None
    """The most tokens that a prompt and its answer can have, if known."""

    capacity: Capacity | None = None
    """The slots that its requests wait for. None is no limit."""

    @abstractmethod
    async def generate(self, request: ModelRequest, stream: ModelStream) -> ModelReply:
        """Answer one request, or raise `ModelError`. Cancelling it must end the request."""

    def price(self, usage: Usage) -> float | None:
        """What one request's usage costs in US dollars, or None if that is unknown."""
        return None

    async def has_price(self) -> bool | None:
        """Whether its requests have a known cost, for a cost quota. None if only one can tell."""
        return None


class Provider(Struct, frozen=True):
    """Makes the models named `<name>:<model>`. `make` gets the part after the colon, if any.

    It is called once for each model name, does no I/O, and may raise `InvalidArgument`.
    """

    name: str
    make: Callable[[str], Model]
