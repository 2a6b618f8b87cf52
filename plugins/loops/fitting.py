"""Shapes a context for one request. The history keeps every message as it was."""

import sys
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from greenroom.actors import Document, Message, Part, Text, ToolResult

_SHARE_OF_WINDOW = 0.6
_CHARACTERS_A_TOKEN = 3.5
_SHORTEST = 500
_LONG_CONTEXT = 64
_MOST_SURVEYS = 10_000


class _Survey(Struct, frozen=True, gc=False):
    """The places, among a context's first `count` messages, that a request must change."""

    count: int = 0
    last_id: str = ""
    too_long: tuple[int, ...] = ()
    out_of_order: tuple[int, ...] = ()
    """The replies whose calls did not finish in the order in which they were made."""


_surveys: dict[tuple[str, int], _Survey] = {}
"""Of long contexts, by their first message's id and the longest part. They hold no content."""


def fitted(messages: Sequence[Message], window: int | None) -> list[Message]:
    """With results in the order of their calls, and no part that takes most of the window."""
    longest = int(window * _SHARE_OF_WINDOW * _CHARACTERS_A_TOKEN) if window else sys.maxsize
    shaped, longest = list(messages), max(longest, _SHORTEST)
    survey = _survey(messages, longest)
    for place in survey.too_long:
        shaped[place] = _cut(shaped[place], longest, pdfs=False)
    for place in survey.out_of_order:
        results = _results_in_order(shaped, place)
        shaped[place + 1 : place + 1 + len(results)] = results
    return shaped


def _survey(messages: Sequence[Message], longest: int) -> _Survey:
    """Read only what a long context has gained, or each step would cost more than the last."""
    if len(messages) < _LONG_CONTEXT:
        return _extended(_Survey(), messages, longest)
    key = messages[0].id, longest
    known = _surveys.get(key)
    if not (
        known and known.count <= len(messages) and messages[known.count - 1].id == known.last_id
    ):
        known = _Survey()
    if len(_surveys) >= _MOST_SURVEYS:
        _surveys.clear()
    _surveys[key] = survey = _extended(known, messages, longest)
    return survey


def _extended(known: _Survey, messages: Sequence[Message], longest: int) -> _Survey:
    too_long, out_of_order = [*known.too_long], [*known.out_of_order]
    for place, message in enumerate(messages[known.count :], known.count):
        if len(parts := message.parts) == 1:
            if type(part := parts[0]) is ToolResult and len(part.text) > longest:
                too_long.append(place)
        elif message.role != "assistant":
            if _longest_part(message) > longest:
                too_long.append(place)
        elif _results_in_order(messages, place):
            out_of_order.append(place)
    last_id = messages[-1].id if messages else ""
    return _Survey(len(messages), last_id, tuple(too_long), tuple(out_of_order))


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


def _results_in_order(messages: Sequence[Message], place: int) -> list[Message]:
    """The results of the reply at `place`, sorted as its calls are. Empty if they already are.

    They are stored as they finish, and some formats have only the order to pair them by.
    """
    calls = [call.id for call in messages[place].tool_calls]
    if len(calls) < 2:
        return []
    results = {each.call_id: each for each in messages[place + 1 : place + 1 + len(calls)]}
    if [*results] == calls or results.keys() != {*calls}:
        return []
    return [results[call] for call in calls]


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
