"""Records what a model streams, so that a request which is cut off still leaves text and usage."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from greenroom.bus import GreenroomError
from greenroom.kernel import Limits, well_formed

from ..ports.capacity import Slot
from ..ports.model import Model, ModelError
from ..values import events as ev
from ..values.history import tokens_used
from ..values.messages import (
    NO_USAGE,
    Image,
    Message,
    Part,
    ProviderBlock,
    Reasoning,
    Text,
    ToolCall,
    Usage,
    estimate_tokens,
)
from .agents import AgentRegistry

T = TypeVar("T")

_MALFORMED_KEPT = 2000


class Meter:
    """The `ModelStream` of one request. Without `show`, it counts usage and keeps no text."""

    def __init__(
        self,
        agents: AgentRegistry,
        model: Model | None,
        prompt: Sequence[Message],
        show: Callable[[ev.Live], None] | None,
        check_budget: Callable[[], None] | None = None,
    ) -> None:
        self._agents = agents
        self.model = model
        self._prompt = prompt
        self.show = show
        self.check_budget = check_budget
        """For a model that makes several requests to call before each. Raises `TurnFailed`."""
        self._text = bytearray()  # a list of small pieces would take many times their size
        self._reasoning = bytearray()
        self._size = 0
        self._usage = NO_USAGE
        self.answered = False
        self.slot: Slot | None = None
        self.retried = NO_USAGE
        """The usage of the attempts that failed."""

    def text(self, delta: str) -> None:
        if delta and self.show:
            self.show(ev.Delta(self._keep(delta, self._text)))

    def reasoning(self, delta: str) -> None:
        if delta and self.show:
            self.show(ev.Delta(reasoning=self._keep(delta, self._reasoning)))

    def _keep(self, delta: str, kept: bytearray) -> str:
        try:
            encoded = delta.encode()
        except UnicodeEncodeError:
            encoded = (delta := well_formed(delta)).encode()
        self._size += len(encoded)
        if self._size > self._agents.limits.message_bytes:
            raise ModelError("the model's answer is longer than the limit for a message")
        kept += encoded
        return delta

    def usage(self, usage: Usage) -> None:
        self._usage = _as_stored(usage, Usage)

    def reset(self) -> None:
        self.retried += self.spent()
        self._text, self._reasoning, self._size, self._usage = bytearray(), bytearray(), 0, NO_USAGE
        if self.show:
            self.show(ev.TurnReset())

    def close(self) -> None:
        """Ignore late deltas, and let go of the step."""
        self.show = self.check_budget = None

    @property
    def has_text(self) -> bool:
        """Whether the current attempt has streamed anything."""
        return self._size > 0

    def shown(self) -> ev.Delta:
        return ev.Delta(self._text.decode(), self._reasoning.decode())

    def spent(self) -> Usage:
        """The priced usage of the current attempt."""
        if self.model is None:
            return NO_USAGE
        usage = self._usage
        if self._size and not (self.answered or usage.completion_tokens):
            usage = replace(  # most providers count only at the very end
                usage,
                prompt_tokens=usage.prompt_tokens or tokens_used(self._prompt),
                completion_tokens=estimate_tokens(Message("assistant", parts_of([self.shown()]))),
                estimated=True,
            )
        return self._agents.priced(self.model, usage)


def parts_of(deltas: Sequence[ev.Delta]) -> tuple[Part, ...]:
    reasoning = "".join(delta.reasoning for delta in deltas)
    text = "".join(delta.text for delta in deltas)
    return tuple(part for part in (Reasoning(reasoning), Text(text)) if part.text)


def storable(parts: Iterable[Part], limits: Limits) -> Iterator[Part]:
    """A reply as the journal can hold it. A call that breaks a limit is marked as malformed."""
    for part in parts:
        if isinstance(part, Text):
            text = limits.text(part.text, "the model's answer")
            yield part if text is part.text else Text(text)
        elif isinstance(part, Reasoning):
            text = limits.text(part.text, "the model's reasoning")
            yield _as_stored(replace(part, text=text), Reasoning)
        elif isinstance(part, ToolCall):
            malformed = part.malformed and well_formed(part.malformed[:_MALFORMED_KEPT])
            try:
                arguments = limits.json(part.arguments, "the arguments", limits.message_bytes)
                if not isinstance(arguments, dict):
                    arguments, malformed = {}, str(arguments)[:_MALFORMED_KEPT]
            except GreenroomError as error:
                arguments, malformed = {}, f"({error})"
            name = well_formed(part.name[:256])
            call = ToolCall(name, arguments, "", malformed, part.provider_data)
            yield call if part.provider_data == {} else _as_stored(call, ToolCall)
        elif isinstance(part, (Image, ProviderBlock)):
            yield _as_stored(part, type(part))
        else:
            raise ModelError(f"a reply holds parts such as Text, not {type(part).__name__}")


def _as_stored(value: object, kind: type[T]) -> T:
    """`value` as the journal will read it back. Structs do not check their fields themselves."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value), type=kind)
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise ModelError(
            f"the model gave a {kind.__name__} that cannot be stored: {error}"
        ) from None
