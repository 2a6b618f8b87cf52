"""Turns what a person types into a value: an answer, a signal's value, or a call's arguments."""

import json
import re
from typing import Any, NoReturn

from greenroom import InvalidArgument

from .terminal import as_json

Schema = dict[str, Any]

_BOOLEANS = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_NULL = {"type": "null"}


def hint(schema: Schema) -> str:
    """What to type, on one line, for a question with this JSON Schema."""
    shape = shape_of(schema)
    if listed := choices(shape):
        kind = f"one of: {', '.join(listed)}"
    elif shape == {"type": "string"}:
        kind = "text"
    elif shape.get("type") == "boolean":
        kind = "yes or no"
    else:
        kind = f"{'text' if shape.get('type') == 'string' else 'JSON'} that fits {as_json(schema)}"
    return kind + ", or null for no answer" * takes_null(schema)


def answer(schema: Schema, typed: str) -> Any:
    """Text for a text question, yes or no for a bool, one of any choices, and otherwise JSON."""
    shape = shape_of(schema)
    if takes_null(schema) and typed.strip() == "null":
        return None
    if listed := choices(shape):
        return chosen(listed, typed)
    if shape.get("type") == "string":
        # Where null is an answer, quotes tell the text "null" from it.
        is_quoted = takes_null(schema) and typed.startswith('"') and typed.endswith('"')
        return _json(typed, "the answer") if is_quoted else typed
    if shape.get("type") in ("integer", "number") and not _NUMBER.fullmatch(typed.strip()):
        raise InvalidArgument(f"the answer must be a number such as 1200, not {typed!r:.80}")
    if shape.get("type") != "boolean":
        return _json(typed, "the answer")
    if (value := yes_or_no(typed)) is None:
        raise InvalidArgument(f"the answer must be yes or no, not {typed!r:.80}")
    return value


def yes_or_no(typed: str) -> bool | None:
    return _BOOLEANS.get(typed.strip().lower())


def choices(shape: Schema) -> dict[str, Any]:
    """The values that a shape lists, by what a person is shown. MCP gives them titles."""
    options = shape.get("oneOf") or shape.get("anyOf") or ()
    if options and all(isinstance(each, dict) and "const" in each for each in options):
        values, titles = [each["const"] for each in options], [o.get("title") for o in options]
    else:
        values, titles = shape.get("enum", []), shape.get("enumNames", [])
    if isinstance(titles, list):  # `enumNames` is no keyword, so nothing has checked it
        titled = {t: value for t, value in zip(titles, values, strict=False) if isinstance(t, str)}
        if len(titled) == len(values):
            return titled
    are_texts = all(isinstance(value, str) for value in values)
    return {value if are_texts else as_json(value): value for value in values}


def chosen(listed: dict[str, Any], typed: str) -> Any:
    """The value that was named as it is shown, or by itself, or in other capitals."""
    names = [(name, value) for value in listed.values() for name in (as_json(value), str(value))]
    for fold in (str, str.strip, lambda text: text.strip().casefold()):
        for among in (listed.items(), names):
            found = {as_json(value): value for name, value in among if fold(name) == fold(typed)}
            if len(found) == 1:
                return found.popitem()[1]
    raise InvalidArgument(f"the answer must be one of {', '.join(listed)}, not {typed!r:.80}")


def takes_null(schema: Schema) -> bool:
    kinds = schema.get("type")
    return (isinstance(kinds, list) and "null" in kinds) or _NULL in schema.get("anyOf", ())


def shape_of(schema: Schema, root: Schema | None = None) -> Schema:
    """A schema without its null, and with the definition that it refers to, as an `Enum`'s does."""
    root, shape = root or schema, dict(schema)
    others = [each for each in shape.get("anyOf", ()) if each != _NULL]
    if len(others) == 1 and isinstance(others[0], dict):
        del shape["anyOf"]
        shape = others[0] | shape
    found = root.get("$defs", {}).get(shape.get("$ref", "").removeprefix("#/$defs/"))
    if isinstance(found, dict):
        shape = found | shape
    if isinstance(shape.get("type"), list) and len(kinds := {*shape["type"]} - {"null"}) == 1:
        shape["type"] = kinds.pop()
    return shape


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
