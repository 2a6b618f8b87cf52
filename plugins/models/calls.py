"""Parses JSON and tool calls leniently, since a model's output may be invalid."""

import json
import re
from typing import Any, TypeVar

import msgspec

from greenroom.actors import ToolCall

T = TypeVar("T")

_SURROGATE = re.compile("[\ud800-\udfff]")


def write_json(value: object) -> bytes:
    """Encode JSON, with U+FFFD for half of a surrogate pair."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return _encode_leniently(value)


def _encode_leniently(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return _SURROGATE.sub("\ufffd", text).encode()


def read_json(text: str | bytes) -> Any:
    """Decode JSON, or raise ValueError.

    Beyond the standard, it takes what models write: raw line breaks in strings, and broken
    characters, which become U+FFFD.
    """
    try:
        try:
            return msgspec.json.decode(text)
        except ValueError:
            loose = text if isinstance(text, str) else text.decode(errors="replace")
            return msgspec.json.decode(_encode_leniently(json.loads(loose, strict=False)))
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None


def read_struct(decoder: msgspec.json.Decoder[T], payload: bytes) -> T:
    """As tolerant as `read_json`, and as fast as the decoder when the payload is valid."""
    try:
        return decoder.decode(payload)
    except (ValueError, RecursionError):
        return decoder.decode(write_json(read_json(payload)))


def tool_call(name: str, arguments: object, *, cut_off: bool = False) -> ToolCall:
    """A call whose arguments came as an object, as its JSON, or not at all.

    No arguments are an empty object, unless the model was `cut_off` before it could write them.
    """
    if cut_off and not arguments:
        return ToolCall(name, malformed="(cut off by the token limit)")
    value = arguments
    if isinstance(arguments, str):
        try:
            value = read_json(arguments) if arguments.strip() else None
        except ValueError:
            return ToolCall(name, malformed=arguments)
    if value is None or isinstance(value, dict):
        return ToolCall(name, value or {})
    return ToolCall(name, malformed=write_json(value).decode())
