"""Reads `role` and `content` messages, as the chat APIs of OpenAI and Anthropic have them."""

import base64
import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import groupby, pairwise
from typing import Any

from greenroom.bus import InvalidArgument
from greenroom.kernel import Limits

from ..values.messages import (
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


def read_messages(item: dict[str, Any], limits: Limits) -> Iterator[Message]:
    """What one item holds. Calls keep the ids that they have, and other keys become metadata."""
    rest = _in_chat_form(item)
    named = rest.pop("role", None)
    if named is None:
        raise InvalidArgument('it has no "role", so it is not a message')
    if (role := _ROLES.get(str(named).strip().lower())) is None:
        raise InvalidArgument(f"the role {named!r:.40} is not system, user, assistant or tool")
    calls = [_call(each, limits) for each in _listed(rest.pop("tool_calls", None))]
    calls += [_call(each, limits) for each in _listed(rest.pop("function_call", None))]
    if "content" not in rest and not calls:
        raise InvalidArgument('the message has no "content"')
    content = rest.pop("content", None)

    parts: list[Part] = []
    if role == "tool":
        name = rest.pop("name", None) or rest.pop("tool_name", None)
        parts += _result(rest.pop("tool_call_id", None), name, "ok", content)
    else:
        for key, kind in (
            ("reasoning_content", Reasoning),
            ("thinking", Reasoning),
            ("refusal", Text),
        ):
            if rest.get(key) and isinstance(rest[key], str):
                parts.append(kind(rest.pop(key)))
        blocks = _listed(content)
        for block in blocks:
            if isinstance(block, dict) and block.get("type") == "tool_result":
                outcome: Outcome = "error" if block.get("is_error") else "ok"
                result = _result(block.get("tool_use_id"), None, outcome, block.get("content"))
                yield Message("tool", tuple(result))
            else:
                parts.append(_part(block, limits))
        if blocks and not (parts or calls):
            return
    yield Message(role, _joined([*parts, *calls]), at=_time(rest), metadata=_metadata(rest))


def _in_chat_form(item: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's Responses API keeps a call and its result in items that have no role."""
    match item:
        case {"type": "function_call"}:
            return {"role": "assistant", "tool_calls": [item]}
        case {"type": "function_call_output", "output": output}:
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}
    return {key.lower() if key in ("Role", "Content") else key: item[key] for key in item}


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


def _part(block: object, limits: Limits) -> Part:
    match block:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return Text(text)
        case {"thinking": str(text)}:
            return Reasoning(text)
        case {"type": "redacted_thinking"}:
            return Reasoning("")
        case {"type": "tool_use"}:
            return _call(block, limits)
    if image := _image(block):
        return image
    kind = block.get("type") if isinstance(block, dict) else type(block).__name__
    raise InvalidArgument(f"content of type {kind!r:.40} is not text, an image or a tool call")


def _image(block: object) -> Image | Text | None:
    match block:
        case {"type": "image", "source": {"data": str(data), "media_type": str(media_type)}}:
            pass
        case {"image_url": str(url) | {"url": str(url)}} | {
            "type": "image",
            "source": {"url": str(url)},
        }:
            if not url.startswith("data:"):
                return Text(f"[image: {url}]")
            header, _, data = url.partition(",")
            media_type = header.removeprefix("data:").partition(";")[0]
        case _:
            return None
    try:
        return Image(base64.b64decode("".join(data.split()), validate=True), media_type)
    except ValueError:
        raise InvalidArgument("an image's data is not base64") from None


def _call(call: object, limits: Limits) -> ToolCall:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict) and function.get("name")):
        raise InvalidArgument("a tool call does not name its tool")
    name, call_id = str(function["name"]), _id(call.get("call_id", call.get("id")))
    given = function.get("arguments") or function.get("input") or function.get("args") or {}
    arguments = given
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(given)
    if not isinstance(arguments, dict):
        return ToolCall(name, id=call_id, malformed=_as_text(given))
    return ToolCall(name, limits.json(arguments, "a call", limits.message_bytes), call_id)


def _result(call_id: object, name: object, outcome: Outcome, content: object) -> list[Part]:
    """A tool may return any JSON, so its content is a list of parts only if every one is a part."""
    parts: list[Text | Image] = []
    for block in _listed(content):
        match block:
            case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                parts.append(Text(text))
            case {"type": str()} if image := _image(block):
                parts.append(image)
            case _:
                parts = [Text(_as_text(content))]
                break
    text = "\n".join(part.text for part in parts if isinstance(part, Text))
    images = [part for part in parts if isinstance(part, Image)]
    return [ToolResult(_id(call_id), str(name or ""), outcome, text), *images]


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


def _id(value: object) -> str:
    return "" if value is None else str(value)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _time(rest: dict[str, Any]) -> datetime | None:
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
