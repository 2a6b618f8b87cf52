"""msgspec's decoding, made lenient for the arguments that a model writes.

`strict=False` is not used on a whole value: it reads the text "2030" as a moment in 1970, and still
refuses a time without seconds. So a value that fails is mended, guided by its type, and decoded
strictly again.
"""

import math
from contextlib import suppress
from datetime import datetime, time
from decimal import Decimal
from pathlib import PurePath
from typing import Any

import msgspec
from msgspec import inspect as types

_SCALARS: dict[type, type] = {types.IntType: int, types.FloatType: float, types.BoolType: bool}
_MOST_DIGITS = 400


class LenientDecoder:
    """Takes "5" for 5, "true" for true and any ISO 8601 time, and makes a `Path` of text."""

    def __init__(self, kind: Any) -> None:
        self._decode = msgspec.json.Decoder(kind, dec_hook=_custom_value).decode
        self._type = types.type_info(kind)

    def decode(self, text: bytes) -> Any:
        try:
            return self._decode(text)
        except msgspec.ValidationError:
            return self._decode(msgspec.json.encode(_mended(msgspec.json.decode(text), self._type)))


def custom_schema(kind: type) -> dict[str, Any]:
    """The `schema_hook` that goes with a `LenientDecoder`."""
    if kind is object:
        return {"description": "Any value."}  # msgspec takes an empty schema for a refusal
    if issubclass(kind, PurePath):
        return {"type": "string", "format": "path"}
    raise TypeError(f"JSON cannot hold a {kind.__qualname__}")


def suits_msgspec(kind: Any) -> bool:
    """Whether a `LenientDecoder` can read this type, and it has a schema."""
    try:
        LenientDecoder(kind)
        msgspec.json.schema(kind, schema_hook=custom_schema)
    except TypeError:
        return False
    return True


def _custom_value(kind: type, value: Any) -> Any:
    if not issubclass(kind, PurePath):
        return value
    if not isinstance(value, str):
        raise TypeError("Expected a path, as `str`")
    return kind(value)


def _mended(value: Any, kind: types.Type) -> Any:
    match kind, value:
        case types.Metadata(type=inner), _:
            return _mended(value, inner)
        case types.UnionType(types=members), _:
            if isinstance(value, str) and any(isinstance(m, types.StrType) for m in members):
                return value
            tried = (_mended(value, member) for member in members)
            return next((each for each in tried if repr(each) != repr(value)), value)
        case types.CollectionType(item_type=item), list():
            return [_mended(each, item) for each in value]
        case types.TupleType(item_types=items), list() if len(items) == len(value):
            return list(map(_mended, value, items))
        case types.NamedTupleType(fields=fields), list() if len(fields) >= len(value):
            return list(map(_mended, value, [field.type for field in fields]))
        case types.DictType(value_type=item), dict():
            return {key: _mended(each, item) for key, each in value.items()}
        case types.StructType(tag_field=str(key), tag=tag), dict() if value.get(key, tag) != tag:
            return value
        case types.StructType() | types.DataclassType() | types.TypedDictType(), dict():
            present = [field for field in kind.fields if field.encode_name in value]
            return value | {f.encode_name: _mended(value[f.encode_name], f.type) for f in present}
    with suppress(ValueError, ArithmeticError, msgspec.ValidationError):
        return _mended_scalar(value, kind)
    return value


def _mended_scalar(value: Any, kind: types.Type) -> Any:
    match kind, value:
        case types.IntType(), str():
            return _integer(value)
        case types.DateTimeType(), str():
            return datetime.fromisoformat(value).isoformat()
        case types.TimeType(), str() if ":" in value:
            return time.fromisoformat(value).isoformat()
        case types.LiteralType(values=choices), str() if value not in choices:
            return next((choice for choice in choices if str(choice) == value), value)
        case types.EnumType(cls=choices), str():
            return msgspec.convert(value, choices, strict=False).value
    if (scalar := _SCALARS.get(type(kind))) is None:
        return value
    mended: Any = msgspec.convert(value, scalar, strict=False)
    return value if scalar is float and not math.isfinite(mended) else mended


def _integer(text: str) -> int:
    """With every digit: msgspec would read "9007199254740993.0" as a float first, and round it."""
    number = Decimal(text)
    if number.adjusted() > _MOST_DIGITS or (whole := int(number)) != number:
        raise ValueError(text)
    return whole
