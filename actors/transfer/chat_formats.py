"""Reads `role` and `content` messages, as the chat APIs of OpenAI and Anthropic have them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import groupby, pairwise
from typing import Any

from greenroom.bus import InvalidArgument
from greenroom.kernel import Limits

from ..values.messages import (
    Document,
    Image,
    Message,
    Outcome,
    Part,
    Reasoning,
    Role,
    Text,
    ToolCall,
    ToolResult,
)
from .attachments import read_attachment
from .reading import Reading

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "ai": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
}
_TIME_KEYS = ("at", "timestamp", "created_at")


def read_messages(item: dict[str, Any], reading: Reading) -> Iterator[Message]:
    """What one item holds. Calls keep the ids that they have, and other keys become metadata."""
    rest = {key.lower() if key in ("Role", "Content") else key: item[key] for key in item}
    named = rest.pop("role", None)
    if named is None:
        raise InvalidArgument('it has no "role", so it is not a message')
    if (role := _ROLES.get(str(named).strip().lower())) is None:
        raise InvalidArgument(f"the role {named!r:.40} is not system, user, assistant or tool")
    given = [*listed(rest.pop("tool_calls", None)), *listed(rest.pop("function_call", None))]
    calls = [read_call(each, reading.limits) for each in given]
    if "content" not in rest and not calls:
        raise InvalidArgument('the message has no "content"')
    content = rest.pop("content", None)

    parts: list[Part] = []
    if role == "tool":
        name = rest.pop("name", None) or rest.pop("tool_name", None)
        parts += read_result(rest.pop("tool_call_id", None), name, "ok", content, reading)
    else:
        for key, kind in (
            ("reasoning_content", Reasoning),
            ("thinking", Reasoning),
            ("refusal", Text),
        ):
            if rest.get(key) and isinstance(rest[key], str):
                parts.append(kind(rest.pop(key)))
        blocks = listed(content)
        for block in blocks:
            if isinstance(block, dict) and block.get("type") == "tool_result":
                outcome: Outcome = "error" if block.get("is_error") else "ok"
                call_id, output = block.get("tool_use_id"), block.get("content")
                yield Message("tool", read_result(call_id, None, outcome, output, reading))
            elif part := _part(block, reading):
                parts.append(part)
        if blocks and not (parts or calls):
            return
    yield Message(role, _joined([*parts, *calls]), at=read_time(rest), metadata=_metadata(rest))


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


def _part(block: object, reading: Reading) -> Part | None:
    match block:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return Text(text)
        case {"thinking": str(text)}:
            return Reasoning(text)
        case {"type": "redacted_thinking"}:
            return Reasoning("")
        case {"type": "tool_use"}:
            return read_call(block, reading.limits)
    if attachment := read_attachment(block, reading):
        return attachment
    kind = block.get("type") if isinstance(block, dict) else type(block).__name__
    if not reading.is_transcript:
        raise InvalidArgument(
            f"content of type {kind!r:.40} is not text, an image, a file or a tool call"
        )
    reading.leave_out(f"{kind} part")
    return None


def read_call(call: object, limits: Limits) -> ToolCall:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict) and function.get("name")):
        raise InvalidArgument("a tool call does not name its tool")
    name, call_id = str(function["name"]), _id(call.get("call_id"), call.get("id"))
    given = function.get("arguments") or function.get("input") or function.get("args") or {}
    arguments = given
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(given)
    if not isinstance(arguments, dict):
        return ToolCall(name, id=call_id, malformed=_as_text(given))
    return ToolCall(name, limits.json(arguments, "a call", limits.message_bytes), call_id)


def read_result(
    call_id: object, name: object, outcome: Outcome, content: object, reading: Reading
) -> tuple[Part, ...]:
    """A tool may return any JSON, so its content stays JSON unless it has files or only parts."""
    blocks = listed(content)
    parts = [_result_part(block, reading) for block in blocks]
    files = [part for part in parts if isinstance(part, (Image, Document))]
    texts = [
        part.text if part else _as_text(block)
        for block, part in zip(blocks, parts, strict=True)
        if not isinstance(part, (Image, Document))
    ]
    text = "\n".join(texts) if files or all(parts) else _as_text(content)
    return ToolResult(_id(call_id), str(name or ""), outcome, text), *files


def _result_part(block: object, reading: Reading) -> Text | Image | Document | None:
    match block:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return Text(text)
        case {"type": "file", "file": dict(file)} if not file.keys() & {"file_data", "file_id"}:
            return None  # a tool's own JSON
        case {"type": str()}:
            return read_attachment(block, reading)
    return None


def _joined(parts: list[Part]) -> tuple[Part, ...]:
    """`Message.text` puts nothing between parts, which would run two paragraphs together."""
    joined: list[Part] = []
    for kind, run in groupby(parts, type):
        if kind is Text:
            texts = ["", *(part.text for part in run if isinstance(part, Text) and part.text)]
            apart = ("\n" + b if a[-1:].strip() and b[0].strip() else b for a, b in pairwise(texts))
            joined.append(Text("".join(apart)))
        else:
            joined += run
    return tuple(joined)


def _id(*given: object) -> str:
    return next((str(each) for each in given if each is not None), "")


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def read_time(rest: dict[str, Any]) -> datetime | None:
    """Take a time out of `rest`. One that has no zone could be any, and stays as metadata."""
    for key in _TIME_KEYS:
        with suppress(KeyError, TypeError, ValueError):
            if (at := datetime.fromisoformat(rest[key])).tzinfo:
                del rest[key]
                return at
    return None


def _metadata(rest: dict[str, Any]) -> dict[str, Any]:
    own = rest.pop("metadata") if isinstance(rest.get("metadata"), dict) else {}
    return {key: value for key, value in rest.items() if value not in (None, [])} | own
