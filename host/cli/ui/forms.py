"""Asks for an object field by field, as its JSON Schema describes it."""

import re
from collections.abc import Callable
from typing import Any

from greenroom import InvalidArgument

from . import answers
from .answers import Schema
from .keyboard import Keyboard
from .terminal import Style, as_json, one_line

_DEEPEST = 4  # a schema may hold itself
_BOUNDS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "below {}",
}
_KINDS = {"integer": "a whole number", "number": "a number", "boolean": "yes or no"}
_FORMATS = {
    "date": "a date such as 2030-01-31",
    "date-time": "a time such as 2030-01-31T09:00:00Z",
    "email": "an email address",
    "uri": "a URL",
}
_BLANK = object()


def has_fields(schema: Schema) -> bool:
    """Whether it is a form. One without a field is, if it can be accepted or declined."""
    fields = answers.shape_of(schema).get("properties")
    return bool(fields) or (fields == {} and answers.takes_null(schema))


class Form:
    """`fill` may be called again, and each field then starts as it was last typed."""

    def __init__(self, schema: Schema, keys: Keyboard, say: Callable[[str, Style], None]) -> None:
        self._root = schema
        self._keys = keys
        self._say = say
        self._typed: dict[str, str] = {}

    async def fill(self) -> Any:
        """The object, or None if it was declined. Raises `EOFError` if the input ends first."""
        if answers.takes_null(self._root) and not await self._agrees("Accept? [y]es, [n]o: "):
            return None
        return await self._object(answers.shape_of(self._root), ())

    async def _object(self, shape: Schema, path: tuple[str, ...]) -> dict[str, Any]:
        filled = {}
        for name, given in shape["properties"].items():
            schema = given if isinstance(given, dict) else {}  # `true` is a schema too
            required = name in shape.get("required", ())
            optional = not required or answers.takes_null(schema)
            value = await self._field(schema, (*path, name), optional)
            if value is not _BLANK:
                filled[name] = value
            elif required:
                filled[name] = None
        return filled

    async def _field(self, schema: Schema, path: tuple[str, ...], optional: bool) -> Any:
        shape, label = answers.shape_of(schema, self._root), one_line(".".join(path))
        if shape.get("properties") and len(path) < _DEEPEST:
            if optional and not await self._agrees(f"Fill in {label}? [y]es, [n]o: "):
                return _BLANK
            return await self._object(shape, path)
        if about := _about(shape, path[-1]):
            self._say(f"  {about}", "dim")
        asked = f"{label} ({self._hint(shape, optional)}): "
        while True:
            typed = await self._line(asked, self._typed.pop(label, ""))
            try:
                if typed.strip():
                    value = self._checked(schema, self._value(schema, typed))
                    self._typed[label] = typed
                    return value
                if optional:
                    return _BLANK
                raise InvalidArgument(f"{label} is required")
            except InvalidArgument as refusal:
                self._say(f"  {one_line(str(refusal))}", "red")

    def _hint(self, shape: Schema, optional: bool) -> str:
        if choices := answers.choices(shape):
            kind = f"one of: {', '.join(choices)}"
        elif choices := self._item_choices(shape):
            kind = f"any of, with commas: {', '.join(choices)}"
        elif shape.get("type") == "string":
            kind = _FORMATS.get(shape.get("format", ""), "text")
        else:
            kind = _KINDS.get(str(shape.get("type")), "JSON")
        parts = [kind, *(say.format(shape[key]) for key, say in _BOUNDS.items() if key in shape)]
        if optional:
            default = shape.get("default")
            parts.append("optional" if default is None else f"Enter for {as_json(default)}")
        return one_line("; ".join(parts))

    def _value(self, schema: Schema, typed: str) -> Any:
        if answers.takes_null(schema) and typed.strip() == "null":  # a blank may mean a default
            return None
        shape = answers.shape_of(schema, self._root)
        if (choices := self._item_choices(shape)) and not typed.lstrip().startswith("["):
            return [answers.chosen(choices, word) for word in re.split(r"\s*,\s*", typed)]
        return answers.answer(shape, typed)

    def _item_choices(self, shape: Schema) -> dict[str, Any]:
        items = shape.get("items")
        is_list = shape.get("type") == "array" and isinstance(items, dict)
        return answers.choices(answers.shape_of(shape["items"], self._root)) if is_list else {}

    def _checked(self, schema: Schema, value: Any) -> Any:
        """A field is refused at once, and not after all the others have been typed."""
        from jsonschema import Draft202012Validator as Validator
        from jsonschema.exceptions import best_match
        from referencing import Registry
        from referencing.exceptions import Unresolvable

        whole = Validator(self._root, registry=Registry(), format_checker=Validator.FORMAT_CHECKER)
        try:
            error = best_match(whole.evolve(schema=schema).iter_errors(value))
        except Unresolvable:  # the registry fetches nothing; the session has the last word
            return value
        if error:
            raise InvalidArgument(f"{error.message:.300}")
        return value

    async def _agrees(self, question: str) -> bool:
        while (said := answers.yes_or_no(await self._line(question))) is None:
            pass
        return said

    async def _line(self, question: str, draft: str = "") -> str:
        if (line := await self._keys.answer(question, draft)) is None:
            raise EOFError
        return line


def _about(shape: Schema, name: str) -> str:
    """A field's title and description. Libraries make a title of the name, which adds nothing."""
    title = str(shape.get("title", ""))
    is_new = title.lower() != name.lower().replace("_", " ") and "enum" not in shape
    return one_line(": ".join(filter(None, [title * is_new, str(shape.get("description", ""))])))
