"""Shapes a context for one request. The history keeps every message as it was."""

import sys
from collections.abc import Sequence

from msgspec.structs import replace

from greenroom.actors import Document, Message, Part, Text, ToolCall, ToolResult

_SHARE_OF_WINDOW = 0.6
_CHARACTERS_A_TOKEN = 3.5
_SHORTEST = 500


def fitted(messages: Sequence[Message], window: int | None) -> list[Message]:
    """With results in the order of their calls, and no part that takes most of the window."""
    longest = int(window * _SHARE_OF_WINDOW * _CHARACTERS_A_TOKEN) if window else sys.maxsize
    shaped, longest, rounds_to_sort = list(messages), max(longest, _SHORTEST), []
    for place, message in enumerate(messages):  # at every step, so most messages get one look
        if len(parts := message.parts) == 1:
            if type(part := parts[0]) is ToolResult and len(part.text) > longest:
                shaped[place] = _cut(message, longest, pdfs=False)
        elif message.role != "assistant":
            shaped[place] = _cut(message, longest, pdfs=False)
        elif len(parts) > 2 or (parts and type(parts[0]) is ToolCall):
            rounds_to_sort.append(place)
    for place in rounds_to_sort:
        _sort_results(shaped, place)
    return shaped


def halved(messages: Sequence[Message]) -> list[Message] | None:
    """With the longest results, documents or summary cut to half. None if all are short."""
    longest = max((_longest_part(message, pdfs=True) for message in messages), default=0) // 2
    if longest < _SHORTEST:
        return None
    return [_cut(message, longest, pdfs=True) for message in messages]


def ends_of(text: str, longest: int) -> str:
    """At most `longest` characters: the start and the end of `text`, and a note between them."""
    if len(text) <= longest:
        return text
    half = (longest - 50) // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


def _sort_results(messages: list[Message], place: int) -> None:
    """They are stored as they finish, and some formats have only the order to pair them by."""
    order = {call.id: number for number, call in enumerate(messages[place].tool_calls)}
    if len(order) > 1:
        results = slice(place + 1, place + 1 + len(order))
        if all(message.call_id in order for message in messages[results]):
            messages[results] = sorted(messages[results], key=lambda it: order[it.call_id or ""])


def _length(message: Message, part: Part, pdfs: bool) -> int:
    """0 for a part that is never cut: what the user or the model wrote."""
    if isinstance(part, ToolResult) or (isinstance(part, Text) and message.is_summary):
        return len(part.text)
    if isinstance(part, Document) and (pdfs or not part.is_pdf):
        return len(part.data)  # of a PDF this says little, so it is sent until it is refused
    return 0


def _longest_part(message: Message, *, pdfs: bool = False) -> int:
    return max([_length(message, part, pdfs) for part in message.parts], default=0)


def _cut(message: Message, longest: int, *, pdfs: bool) -> Message:
    if _longest_part(message, pdfs=pdfs) <= longest:
        return message
    parts = [
        _shortened(part, longest) if _length(message, part, pdfs) > longest else part
        for part in message.parts
    ]
    return replace(message, parts=tuple(parts))


def _shortened(part: Part, longest: int) -> Part:
    if isinstance(part, (ToolResult, Text)):
        return replace(part, text=ends_of(part.text, longest))
    assert isinstance(part, Document)
    if (text := part.text) is None:
        return Document(
            b"[This PDF is left out: it is too large for you.]", "text/plain", part.name
        )
    most = max(longest * len(text) // len(part.data), 100)  # `longest` counts its bytes
    return replace(part, data=ends_of(text, most).encode())
