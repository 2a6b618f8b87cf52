"""Measuring and trimming a list of messages.

History is only ever cut between rounds. A round is one message and, if it calls tools, their
results. So a call is never separated from its result, and one long tool loop can still shrink.
"""

from collections.abc import Callable, Iterator, Sequence
from math import inf
from typing import Any

import msgspec
from msgspec.structs import replace

from .messages import (
    EDITED,
    Document,
    Image,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    estimate_tokens,
)

_BYTES_A_MESSAGE = 400
_MOST_PINNED = 16


class SavedHistory(msgspec.Struct, frozen=True, gc=False):
    """The data of a session's `history.saved` events."""

    format: str
    entries: tuple[Any, ...]
    through: str
    """The id of the last message that the entries stand for."""


def memory_size(message: Message) -> int:
    """Roughly the memory that a message takes."""
    size = _BYTES_A_MESSAGE
    for part in message.parts:
        if isinstance(part, (Text, ToolResult, Reasoning)):
            size += len(part.text)
        elif isinstance(part, (Image, Document)):
            size += len(part.data)
        else:
            size += len(msgspec.json.encode(part))
    return size


def tokens_used(messages: Sequence[Message]) -> int:
    """The provider's last count, plus an estimate for what has been added since."""
    total = 0
    for message in reversed(messages):
        if message.usage and message.usage.prompt_tokens:
            return total + message.usage.total_tokens
        total += estimate_tokens(message)
    return total


def last_rounds(
    messages: Sequence[Message], count: float, size: float, measure: Callable[[Message], int]
) -> int:
    """Where the newest whole rounds that fit begin. The very last is taken even if it does not."""
    start = len(messages)
    for index in reversed(range(len(messages))):
        count -= 1
        if size < inf:
            size -= measure(messages[index])
        if (count < 0 or size < 0) and start < len(messages):
            break
        if messages[index].role != "tool":
            start = index
    return start


def opening(messages: Sequence[Message]) -> int:
    """How many messages stay in front of any window: a summary, or the first system messages."""
    for place, message in enumerate(messages):
        if not (message.role == "system" or message.is_summary):
            return place
    return len(messages)


def window(
    messages: list[Message],
    count: int | None,
    size: int | None,
    measure: Callable[[Message], int] = estimate_tokens,
) -> list[Message]:
    """The newest rounds within `count` messages and `size`, opening with a user's message.

    The opening stays in front. So does the request that began a tool loop longer than the window.
    """
    if not (count or size) or not messages:
        return list(messages)

    def start_beside(pinned: list[Message]) -> int:
        room = size - sum(map(measure, pinned)) if size else inf
        return last_rounds(messages, (count or inf) - len(pinned), room, measure)

    pinned = messages[: min(opening(messages), _MOST_PINNED)]
    start = start_beside(pinned)
    if start <= len(pinned):
        return list(messages)
    for index in range(start, len(messages)):
        if messages[index].role == "user":
            return pinned + messages[index:]
    earlier = (messages[index] for index in reversed(range(len(pinned), start)))
    if request := next((message for message in earlier if message.role == "user"), None):
        pinned.append(request)
    return pinned + messages[start_beside(pinned) :]


def apply_edit(messages: list[Message], place: int) -> None:
    """If the result at `place` is of an edited call, give that call the arguments that it had."""
    result = messages[place]
    if not (result.call_id and isinstance(edited := result.metadata.get(EDITED), dict)):
        return
    while place > 0 and messages[place].role == "tool":
        place -= 1
    parts = [
        replace(part, arguments=edited)
        if isinstance(part, ToolCall) and part.id == result.call_id
        else part
        for part in messages[place].parts
    ]
    messages[place] = replace(messages[place], parts=tuple(parts))


def paired(messages: Sequence[Message]) -> Iterator[Message]:
    """`messages` with exactly one result for each call, where the record of either is missing."""
    waiting: dict[str, str] = {}

    def unanswered() -> Iterator[Message]:
        for call_id, name in waiting.items():
            text = "Outcome unknown: the result of this call is not on record."
            yield Message("tool", (ToolResult(call_id, name, "unknown", text),))

    for message in messages:
        if message.role != "tool":
            yield from unanswered()
            waiting = {call.id: call.name for call in message.tool_calls}
            yield message
        elif waiting.pop(message.call_id or "", None) is not None:
            yield message
    yield from unanswered()
