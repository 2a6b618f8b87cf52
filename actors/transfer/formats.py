"""Tells which program wrote a file, and hands it to the reader of that format."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from greenroom.bus import InvalidArgument

from ..values.events import SessionUpdated
from ..values.messages import Message
from . import claude_code, codex
from .chat_formats import read_messages
from .json_files import Item, as_object
from .reading import Entry, Reading
from .responses_items import is_fragment, read_fragment, whole_replies

_LONGEST_HEADER = 10_000


def read_entries(reading: Reading) -> Iterator[Entry]:
    """The format is that of the first item that has one. Bookkeeping may come before it."""
    items, header = reading.saved.items(), []
    for value, place in items:
        header.append((value, place))
        if not isinstance(value, dict) or _is_record(value):
            break
        for fits, read in (
            (claude_code.is_transcript, claude_code.read_transcript),
            (codex.is_rollout, codex.read_rollout),
        ):
            if fits(value):
                reading.saved.is_log = True
                return read(chain(header, items), reading)
        if "role" in value or "type" not in value or len(header) == _LONGEST_HEADER:
            break
    return whole_replies(_read_items(chain(header, items), reading))


def _is_record(item: dict[str, Any]) -> bool:
    return "topic" in item and "data" in item and "role" not in item


def _read_items(items: Iterable[Item], reading: Reading) -> Iterator[Entry]:
    for value, place in items:
        with reading.saved.blaming(place.start):
            if _is_record(item := as_object(value)):
                yield Entry(place, item)
            else:
                read = read_fragment if (fragment := is_fragment(item)) else read_messages
                for message in read(reading.checked(item), reading):
                    yield Entry(place, message, fragment)


def read_envelope(reading: Reading) -> Iterator[Message | SessionUpdated]:
    """What stands beside the list of messages. It is known once `read_entries` has begun."""
    envelope = reading.saved.envelope
    if isinstance(title := envelope.get("title"), str):
        yield SessionUpdated(title)
    if isinstance(metadata := envelope.get("metadata"), dict):
        yield SessionUpdated(metadata=metadata)
    lacks_its_request = envelope.get("object") == "response" and "input" not in envelope
    if envelope.get("previous_response_id") or lacks_its_request:
        reading.leave_out("earlier history")
    match envelope:
        case {"system": system} if system:
            yield from _prompt({"role": "system", "content": system}, reading)
        case {"instructions": str(system)} if system:
            yield from _prompt({"role": "system", "content": system}, reading)
        case {"instructions": list(items)}:
            for item in items:
                yield from _prompt(as_object(item), reading)
    if isinstance(request := envelope.get("input"), str):
        yield from _prompt({"role": "user", "content": request}, reading)


def _prompt(item: dict[str, Any], reading: Reading) -> Iterator[Message]:
    for message in read_messages(reading.checked(item, "the system prompt"), reading):
        if message.result or message.tool_calls:
            raise InvalidArgument("the system prompt holds a tool's call or result")
        yield message
