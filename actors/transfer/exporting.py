"""A session as text: every stored event as JSONL, or the conversation as Markdown."""

import re
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

import msgspec

from greenroom.bus import Event
from greenroom.kernel import SessionNotFound
from greenroom.kernel.journal import replay
from greenroom.kernel.journal.record import version_of

from ..rules.listing import Listing
from ..session.store import Store
from ..values import events as ev
from ..values.messages import (
    EDITED,
    Document,
    Image,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from ..values.records import ExportFormat, SessionInfo

# JSON allows these in a string, but many readers would end the line at them.
_LINE_BREAKS = "\x85\u2028\u2029"


async def chunks(
    store: Store,
    session_id: str,
    format: ExportFormat,
    shown: Callable[[Any], Any] = lambda value: value,
) -> AsyncGenerator[str, None]:
    """The session as it stood at the first chunk. A cut-off export always ends in an error."""
    row = await store.listing(session_id)
    if format == "markdown":
        yield heading(row, shown(row.id))
    async for event in replay(store.journal_of(session_id), session_id):
        if text := text_of(shown(event), format):
            yield text
        if event.seq == row.seq and not row.damage:
            return
    raise SessionNotFound(f"session {session_id!r} was deleted while it was being exported")


def text_of(event: Event, format: ExportFormat) -> str:
    return _line(event) if format == "jsonl" else _section(event)


def _line(event: Event) -> str:
    """A journal line without position or checksum, so that it can be edited and still imported."""
    fields = {
        "v": version_of(event),
        "session_id": event.session_id,
        "seq": event.seq,
        "at": event.at,
        "topic": event.topic,
        "turn_id": event.turn_id,
        "data": event.data,
    }
    text = msgspec.json.encode(fields).decode()
    for character in _LINE_BREAKS:
        text = text.replace(character, f"\\u{ord(character):04x}")
    return text + "\n"


def heading(row: Listing | SessionInfo, session_id: str) -> str:
    title = " ".join((row.title or session_id).split())
    return f"# {title}\n\nSession `{session_id}`, begun {row.created_at:%Y-%m-%d %H:%M %Z}.\n"


def _section(event: Event) -> str:
    match event.data:
        case Message(result=ToolResult(name=name, outcome=outcome)) as message:
            title = f"### Result of `{name}`" + ("" if outcome == "ok" else f" ({outcome})")
        case Message() as message:
            title = f"## {message.role.title()}" + (f" ({message.model})" if message.model else "")
        case ev.ContextCompacted(summary=message):
            title = "## Summary of earlier messages"
        case _:
            return ""
    return "\n" + "\n\n".join([title, *_blocks(message)]) + "\n"


def _blocks(message: Message) -> Iterator[str]:
    if message.result and EDITED in message.metadata:
        yield "Approved with other arguments:"
        yield _fenced(_json(message.metadata[EDITED]), "json")
    for part in message.parts:
        match part:
            case Text(text) if text:
                yield _with_fences_closed(text)
            case Reasoning(text) if text:
                yield "\n".join(f"> {line}" for line in text.splitlines())
            case Image(data, media_type):
                yield f"*({media_type}, {len(data):,} bytes)*"
            case Document(data, media_type, name):
                yield f"*({_as_code(name or media_type)}, {len(data):,} bytes)*"
                if (content := part.text) is not None:
                    yield _fenced(content, "text")
            case ToolCall(name, arguments, malformed=malformed):
                yield f"Calls `{name}`:\n\n{_fenced(malformed or _json(arguments), 'json')}"
            case ToolResult(text=text):
                yield _fenced(text, "text")


def _json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def _as_code(text: str) -> str:
    """One line of code, in which a file's name cannot act as Markdown."""
    text = " ".join(text.split())
    ticks = "`" * max([1, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _with_fences_closed(text: str) -> str:
    """An answer that was cut off inside a code block must not swallow the messages after it."""
    opened = ""
    for fence, rest in re.findall(r"(?m)^ {0,3}(`{3,}|~{3,})([^`\n]*)$", text):
        if not opened:
            opened = fence
        elif fence.startswith(opened) and not rest.strip():
            opened = ""
    return f"{text}\n{opened}" if opened else text
