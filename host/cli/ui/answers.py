"""Turns what a person types into a value: an answer, a signal's value, or a call's arguments."""

import json
from typing import Any, NoReturn

from greenroom import InvalidArgument

from .terminal import as_json

_BOOLEANS = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}


def hint(schema: dict[str, Any]) -> str:
    """What to type for a question with this JSON Schema."""
    shape = _resolved(schema)
    if "enum" in shape:
        choices = shape["enum"] if _is_text(shape) else map(as_json, shape["enum"])
        return f"one of: {', '.join(choices)}"
    if shape == {"type": "string"}:
        return "text"
    if shape.get("type") == "boolean":
        return "yes or no"
    return f"{'text' if _is_text(shape) else 'JSON'} that fits {as_json(schema)}"


def answer(schema: dict[str, Any], typed: str) -> Any:
    """Text for a text question, yes or no for a bool, and otherwise JSON."""
    shape = _resolved(schema)
    if _is_text(shape):
        return typed
    if shape.get("type") != "boolean":
        return _json(typed, "the answer")
    if (value := _BOOLEANS.get(typed.strip().lower())) is None:
        raise InvalidArgument(f"the answer must be yes or no, not {typed!r:.80}")
    return value


def signal_value(typed: str | None) -> Any:
    """JSON, or else text. What starts like JSON must be JSON, since a wrong value fails a run."""
    try:
        return None if typed is None else _json(typed, "the value")
    except InvalidArgument:
        if (typed or "").lstrip().startswith(("{", "[", '"')):
            raise
        return typed


def arguments(typed: str) -> dict[str, Any]:
    if not isinstance(value := _json(typed, "the arguments"), dict):
        raise InvalidArgument(f"the arguments must be a JSON object, not {typed!r:.80}")
    return value


def _json(typed: str, what: str) -> Any:
    def refuse(word: str) -> NoReturn:
        raise ValueError(f"it has no {word}")

    try:
        return json.loads(typed, parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{what} must be JSON, and {typed!r:.80} is not: {error}") from None


def _resolved(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema of an `Enum` is a reference to its definition."""
    name = schema.get("$ref", "").removeprefix("#/$defs/")
    found: dict[str, Any] = schema.get("$defs", {}).get(name, schema)
    return found


def _is_text(shape: dict[str, Any]) -> bool:
    if "enum" in shape:
        return all(isinstance(choice, str) for choice in shape["enum"])
    return shape.get("type") == "string"
