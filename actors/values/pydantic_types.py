"""Has pydantic check its own types. Import this only once the user has imported pydantic."""

import dataclasses
import marshal
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from functools import lru_cache
from typing import Any

import msgspec
from annotated_types import Timezone
from msgspec import Struct
from pydantic import (
    VERSION,
    BaseModel,
    RootModel,
    Secret,
    SecretBytes,
    SecretStr,
    TypeAdapter,
    ValidationError,
)
from pydantic.json_schema import GenerateJsonSchema

from greenroom.bus import InvalidArgument

from .errors import ValidatorRaised
from .pydantic_mixing import Mixer
from .type_parts import is_pydantic, parts

_ERRORS_SHOWN = 10
_SCALARS = frozenset({str, int, float, bool, type(None)})
_WAYS_TO_DUMP: tuple[dict[str, Any], ...] = (
    {"by_alias": True},  # as the schema says
    {"by_alias": False},  # a field is written under one alias and read under another
    {"by_alias": False, "exclude_defaults": True},  # a default does not fit its own field
)


class _WithoutFieldTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # they repeat the field's name, and cost tokens


class PydanticType:
    """What `TypeCodec` does, for a type with something of pydantic's in it."""

    def __init__(self, kind: Any, lenient: bool = False) -> None:
        if tuple(map(int, VERSION.split(".")[:2])) < (2, 11):
            raise TypeError(f"pydantic's types need pydantic 2.11 or later, not {VERSION}")
        for part in parts(kind):
            if isinstance(part, Timezone) or type(part).__module__.startswith("pydantic.v1"):
                raise TypeError(f"pydantic 2 would ignore {part!r}")
        if kind is BaseModel:
            raise TypeError("BaseModel has no fields to read back; name the model itself")
        self._mixer = Mixer(_to_json, lenient)
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(self._mixer.rewrite(kind))
            self._adapter.rebuild()  # so that a name that is not defined fails now
        except Exception as error:
            raise TypeError(_first_sentence(error)) from error
        self._has_models = any(hasattr(part, "__pydantic_fields__") for part in parts(kind))

    def schema(self) -> dict[str, Any]:
        try:
            schema = self._adapter.json_schema(schema_generator=_WithoutFieldTitles)
        except Exception as error:
            raise TypeError(_first_sentence(error)) from error
        schema = self._mixer.complete(schema)
        title = schema.pop("title", "Value")
        # An answer to a bare `{"type": ...}` is checked without its type, so without validators.
        return schema | {"title": title} if schema.keys() == {"type"} else schema

    def load(self, value: Any) -> Any:
        try:
            # As JSON text, which is where strict mode takes a list for a tuple or text for a date.
            return self._adapter.validate_json(msgspec.json.encode(value), by_name=True)
        except ValidationError as error:
            raise InvalidArgument(_describe(error, value)) from None
        except Exception as error:
            raise ValidatorRaised(f"a validator raised {type(error).__name__}: {error}") from error

    def dump(self, value: Any, *, exact: bool = True) -> Any:
        """The first JSON that loads as the same value. With `exact`, a model must have one."""
        expected = self._dump(value, by_alias=False)
        problem = "a validator or a serializer changes it each time"
        for options in _WAYS_TO_DUMP:
            dumped = self._dump(value, **options)
            try:
                loaded = self.load(dumped)
            except InvalidArgument as error:
                problem = str(error)
                continue
            if self._dump(loaded, by_alias=False) == expected:
                return dumped
        if exact and self._has_models and dump_models(value) is not value:
            raise InvalidArgument(f"it would not read back as it is: {problem}")
        return self._dump(value, by_alias=True)

    def _dump(self, value: Any, **options: Any) -> Any:
        options |= {"round_trip": True, "warnings": False}
        try:
            text = self._adapter.dump_json(value, fallback=msgspec.to_builtins, **options)
            dumped = msgspec.json.decode(text)
        except Exception as error:
            raise InvalidArgument(str(error)) from error
        with suppress(TypeError):  # models would become dicts, which a set cannot hold
            value = self._adapter.dump_python(value, **options)
        return _settled(dumped, value)


_of_class = lru_cache(1024)(PydanticType)
_is_pydantic_class = lru_cache(1024)(is_pydantic)


def dump_models(value: Any) -> Any:
    """`value` with JSON in place of each of pydantic's objects; the same object if it has none."""
    kind: Any = type(value)
    if kind in _SCALARS:
        return value
    if _is_pydantic_class(kind):
        try:
            checker = _of_class(kind)
        except TypeError:
            return value
        return checker.dump(value, exact=False)
    if isinstance(value, (list, tuple, set, frozenset)):
        return _dump_each(value) or value
    if isinstance(value, Mapping):
        keys, items = _dump_each(value), _dump_each(value.values())
        if keys or items:
            return dict(zip(keys or value, items or value.values(), strict=True))
    elif isinstance(value, Struct) or dataclasses.is_dataclass(kind):
        is_struct = isinstance(value, Struct)
        names = kind.__struct_fields__ if is_struct else [f.name for f in dataclasses.fields(kind)]
        if items := _dump_each([getattr(value, name, None) for name in names]):
            value = copy(value)
            put = msgspec.structs.force_setattr if is_struct else object.__setattr__
            for name, item in zip(names, items, strict=True):
                put(value, name, item)
    return value


def _dump_each(values: Any) -> list[Any] | None:
    """None if that changes none of them."""
    with suppress(ValueError):
        marshal.dumps([*values])  # it takes only built-in types, and is far quicker than a walk
        return None
    dumped = list(map(dump_models, values))
    return dumped if any(new is not old for new, old in zip(dumped, values, strict=True)) else None


def _to_json(value: Any) -> Any:
    return msgspec.json.decode(msgspec.json.encode(dump_models(value)))


def _settled(dumped: Any, source: Any) -> Any:
    """Refuse a masked secret, and sort sets: a step's key must be the same in each process."""
    if isinstance(source, (Secret, SecretStr, SecretBytes)) and dumped and dumped == str(source):
        raise InvalidArgument(
            f"it holds a {type(source).__name__}, which would be stored as asterisks; keep the "
            "secret out of it, or give that field a serializer that stores it as plain text"
        )
    if isinstance(source, RootModel):
        return _settled(dumped, source.root)
    if isinstance(dumped, dict) and (fields := getattr(source, "__pydantic_fields__", None)):
        names = {field.serialization_alias: name for name, field in fields.items()}
        source = {key: getattr(source, names.get(key) or str(key), None) for key in dumped}
    if isinstance(dumped, list) and isinstance(source, (list, tuple, deque, set, frozenset)):
        if len(dumped) == len(source):
            dumped = list(map(_settled, dumped, source))
        return sorted(dumped, key=repr) if isinstance(source, (set, frozenset)) else dumped
    if isinstance(dumped, dict) and isinstance(source, dict) and len(dumped) == len(source):
        return dict(zip(dumped, map(_settled, dumped.values(), source.values()), strict=True))
    return dumped


def _describe(error: ValidationError, value: Any) -> str:
    """In the form of msgspec's errors. It does not quote the value, which may be secret."""
    lines = []
    for each in error.errors():
        path, inside = "$", value
        for depth, key in enumerate(each["loc"], 1):
            try:
                inside = inside[key]
            except (LookupError, TypeError):
                if depth < len(each["loc"]) or each["type"] != "missing":
                    continue  # it names a member of a union, and no place in the value
            path += f"[{key}]" if isinstance(key, int) else f".{key}"
        text, _, deeper = each["msg"].removeprefix("Value error, ").partition(" - at `$")
        path += deeper.removesuffix("`")
        lines.append(text if path == "$" else f"{text} - at `{path}`")
    lines = list(dict.fromkeys(lines))
    more = len(lines) - _ERRORS_SHOWN
    return "; ".join(lines[:_ERRORS_SHOWN]) + (f"; and {more} more" if more > 0 else "")


def _first_sentence(error: Exception) -> str:
    """The rest is a link, and advice about settings that do not apply here."""
    return str(error).partition("\n")[0].partition(". Set `")[0]
