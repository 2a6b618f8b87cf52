"""Rewrites a type that mixes both libraries into one that pydantic can check.

Pydantic refuses a `Struct` and `typing.TypedDict`, and ignores `Meta`. So a part with nothing of
pydantic's in it is handed back to msgspec, and a class with something of pydantic's in a field is
checked as a dict of its fields, and then built.
"""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from types import UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    Union,
    get_args,
    get_origin,
)

import msgspec
import typing_extensions
from msgspec import UNSET, Meta, Struct, UnsetType
from pydantic import (
    AfterValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    WrapSerializer,
)

from .lenient import LenientDecoder, custom_schema, suits_msgspec
from .type_parts import (
    aliased,
    fields_of,
    is_field,
    is_pydantic,
    needs_pydantic,
    parts,
    required_fields,
    without_marks,
)

_PLACEHOLDER = "x-msgspec"
_SEE_THROUGH = (list, tuple, dict, set, frozenset)
_SAME_IN_FIELD = (
    *("gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length"),
    *("title", "description", "examples"),
)


class Mixer:
    """Rewrites one type. `to_json` turns any value into a JSON value."""

    def __init__(self, to_json: Callable[[Any], Any], lenient: bool) -> None:
        self._lenient = lenient
        self._to_json = to_json
        self._handed_back: list[Any] = []
        self._records: dict[Any, Any] = {}

    def rewrite(self, kind: Any, *, constrained: bool = False) -> Any:
        """Raises `TypeError` if neither library would enforce some constraint."""
        origin, args = get_origin(kind) or kind, get_args(kind)
        if not any(map(_needs_msgspec, parts(kind))):
            return kind
        # Pydantic puts a constraint in the schema only if it can see what is constrained.
        if not self._is_pydantics(kind) and not (constrained and origin in _SEE_THROUGH):
            return self._hand_back(kind)
        if origin is Annotated:
            return Annotated[self.rewrite(args[0], constrained=True), *map(_as_field, args[1:])]
        if origin in (Union, UnionType):
            return Union[*(self.rewrite(each) for each in args if each is not UnsetType)]
        if (value := aliased(origin)) is not None:
            return self.rewrite(value[args] if args else value)
        if is_pydantic(origin):
            for part in parts(kind):
                if isinstance(part, Meta):
                    raise TypeError(f"pydantic ignores {part!r} in {origin.__name__}; use Field")
            return kind
        if _is_record(origin):
            return self._records.get(kind) or self._record(kind)
        if args and origin.__module__.startswith(("builtins", "collections")):
            return origin[tuple(map(self.rewrite, args))]
        raise TypeError(f"{kind!r} cannot hold pydantic's types; make it a model or a dataclass")

    def complete(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Put in msgspec's parts. Pydantic would fail on references that it did not make."""
        ours = schema.get("$defs", {})
        prefix = "msgspec." if ours.keys() & self._components("")[1].keys() else ""
        schemas, definitions = self._components(prefix)

        def filled(node: Any) -> Any:
            if isinstance(node, list):
                return [filled(each) for each in node]
            if not isinstance(node, dict):
                return node
            rest = {key: filled(each) for key, each in node.items() if key != _PLACEHOLDER}
            return schemas[node[_PLACEHOLDER]] | rest if _PLACEHOLDER in node else rest

        if definitions:
            schema["$defs"] = ours | {prefix + name: each for name, each in definitions.items()}
        return dict(filled(schema))

    def _is_pydantics(self, kind: Any) -> bool:
        return needs_pydantic(kind) or (self._lenient and not suits_msgspec(kind))

    def _components(self, prefix: str) -> Any:
        template = f"#/$defs/{prefix}{{name}}"
        hook = custom_schema if self._lenient else None
        return msgspec.json.schema_components(
            self._handed_back, schema_hook=hook, ref_template=template
        )

    def _hand_back(self, kind: Any) -> Any:
        decode = (LenientDecoder(kind) if self._lenient else msgspec.json.Decoder(kind)).decode

        def load(value: Any) -> Any:
            try:
                return decode(msgspec.json.encode(value))
            except msgspec.ValidationError as error:
                raise ValueError(str(error)) from None

        self._handed_back.append(kind)
        schema = WithJsonSchema({_PLACEHOLDER: len(self._handed_back) - 1})
        return Annotated[Any, PlainValidator(load), PlainSerializer(self._to_json), schema]

    def _record(self, kind: Any) -> Any:
        origin = get_origin(kind) or kind
        fields, config = fields_of(kind), getattr(origin, "__struct_config__", None)
        tag = {config.tag_field: config.tag} if config and config.tag is not None else {}
        names = getattr(origin, "__struct_encode_fields__", fields)

        def build(values: dict[str, Any]) -> Any:
            return origin(**{name: each for name, each in values.items() if name not in tag})

        def take_apart(value: Any, dump: Callable[[Any], Any]) -> Any:
            if type(value) is not dict and origin in type(value).__mro__:
                value = tag | {n: v for n in fields if (v := getattr(value, n)) is not UNSET}
            return dump(value)

        # It is filled in after it is noted, because a field may lead back to it.
        make: Any = typing_extensions.TypedDict
        checked = make(origin.__name__, {})
        self._records[kind] = Annotated[checked, AfterValidator(build), WrapSerializer(take_apart)]
        checked.__doc__ = None if dataclasses.is_dataclass(origin) else origin.__doc__
        if config and config.forbid_unknown_fields:
            checked.__pydantic_config__ = {"extra": "forbid"}
        checked.__required_keys__ = {*tag, *required_fields(origin)}
        checked.__required_keys__ |= {name for name in fields if is_field(fields[name][1])}
        checked.__annotations__ = {name: Literal[value] for name, value in tag.items()} | {
            name: self._field(*fields[name], alias if alias != name else None)
            for name, alias in zip(fields, names, strict=True)
        }
        return self._records[kind]

    def _field(self, hint: Any, default: Any, alias: str | None) -> Any:
        hint = without_marks(hint)
        if is_field(default):
            hint = Annotated[hint, default]
        hint = self.rewrite(hint) if self._is_pydantics(hint) else self._hand_back(hint)
        if not is_field(default):
            with suppress(TypeError):  # there is none, or JSON cannot hold it
                hint = Annotated[hint, Field(json_schema_extra={"default": self._to_json(default)})]
        return Annotated[hint, Field(alias=alias)] if alias else hint


def _needs_msgspec(part: Any) -> bool:
    return (
        isinstance(part, Meta)
        or part is UnsetType
        or (isinstance(part, type) and issubclass(part, Struct))
        or typing_extensions.is_typeddict(part)
    )


def _is_record(kind: Any) -> bool:
    if isinstance(kind, type) and issubclass(kind, Struct):
        return not kind.__struct_config__.array_like
    if dataclasses.is_dataclass(kind):
        return all(field.init for field in dataclasses.fields(kind))
    return typing_extensions.is_typeddict(kind)


def _as_field(note: Any) -> Any:
    if not isinstance(note, Meta):
        return note
    if note.tz is not None:
        raise TypeError(f"pydantic ignores {note!r}; use AwareDatetime or NaiveDatetime")
    given = {name: value for name in _SAME_IN_FIELD if (value := getattr(note, name)) is not None}
    if note.extra_json_schema:
        given["json_schema_extra"] = note.extra_json_schema
    return Field(**given)
