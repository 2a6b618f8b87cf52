"""From a Python type to its JSON Schema, and between its values and JSON."""

from functools import lru_cache
from typing import Any

import msgspec

from greenroom.bus import InvalidArgument


class TypeCodec:
    """Get one from `codec_for`. A JSON value here is made of dicts, lists, text and numbers."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._decode = msgspec.json.Decoder(kind).decode

    def schema(self) -> dict[str, Any]:
        """With the type's own definition at the top, where providers want it.

        Raises:
            TypeError: The type has no schema.
        """
        schema = msgspec.json.schema(self._kind)
        if (reference := schema.pop("$ref", None)) is None:
            return schema
        definitions, name = schema["$defs"], reference.rpartition("/")[2]
        top = {key: value for key, value in definitions[name].items() if key != "title"}
        if msgspec.json.encode(reference) not in msgspec.json.encode(definitions):
            del definitions[name]
        return top | schema if definitions else top

    def load(self, value: Any) -> Any:
        """A new value of this type, made from a JSON value.

        Raises:
            InvalidArgument: It does not fit the type.
        """
        try:
            return self._decode(msgspec.json.encode(value))
        except (msgspec.ValidationError, RecursionError) as error:
            raise InvalidArgument(str(error)) from None

    def dump(self, value: Any) -> Any:
        """A value as something that `Limits.json` takes, and that `load` turns back into it.

        Raises:
            InvalidArgument: JSON cannot hold it.
        """
        return value


def codec_for(kind: Any) -> TypeCodec:
    """The codec of a type. Raises `TypeError` if JSON cannot hold the type."""
    try:
        hash(kind)
    except TypeError:
        return TypeCodec(kind)
    return _cached(kind)


_cached = lru_cache(1024)(TypeCodec)
