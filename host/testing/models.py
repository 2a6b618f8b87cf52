"""`FunctionModel`: a model that needs no server."""

import inspect
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from greenroom.actors import (
    Message,
    Model,
    ModelError,
    ModelReply,
    ModelRequest,
    ModelStream,
    Text,
    ToolCall,
    Usage,
)
from greenroom.bus import InvalidArgument

Answer = str | ToolCall | Sequence[str | ToolCall]


class FunctionModel(Model):
    """A model that answers with `fn(messages)`: text, a `ToolCall`, or a list of them.

    `fn` may be plain or async. The agent's instructions, if any, come first as a `system`
    message. Each answer reports `usage`, if that is given.
    """

    def __init__(
        self,
        fn: Callable[[Sequence[Message]], Answer | Awaitable[Answer]],
        *,
        name: str = "test:function",
        usage: Usage | None = None,
        context_window: int | None = None,
    ) -> None:
        try:
            msgspec.json.decode(msgspec.json.encode(usage), type=Usage | None)
        except msgspec.ValidationError as error:
            raise InvalidArgument(f"usage: {error}") from None
        self.name = name
        self.context_window = context_window
        self._fn = fn
        self._usage = usage

    async def has_price(self) -> bool | None:
        return False if self._usage and self._usage.cost is None else None

    async def generate(self, request: ModelRequest, stream: ModelStream) -> ModelReply:
        messages = request.messages
        if request.instructions:
            messages = [Message("system", (Text(request.instructions),)), *messages]
        answer = self._fn(messages)
        if not isinstance(answer, (str, ToolCall)) and inspect.isawaitable(answer):
            answer = await answer
        parts: list[Text | ToolCall] = []
        for part in answer if isinstance(answer, (list, tuple)) else [answer]:
            if isinstance(part, str):
                stream.text(part)
                parts.append(Text(part))
            elif isinstance(part, ToolCall):
                parts.append(part)
            else:
                raise ModelError(f"a FunctionModel answers with text or ToolCalls, not {part!r}")
        if self._usage:
            stream.usage(self._usage)
        return ModelReply(parts)
