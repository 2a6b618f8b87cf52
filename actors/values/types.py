"""From a Python type to its JSON Schema, and between its values and JSON.

msgspec does the work, unless the type has something of pydantic's in it. Pydantic is optional and
slow to import, so it is used only if the user has imported it.
"""

import sys
from collections.abc import Callable
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from greenroom.bus import InvalidArgument

from .type_parts import is_pydantic, parts

if TYPE_CHECKING:
    from .pydantic_types import PydanticType


class TypeCodec:
    """Get one from `codec_for`. A JSON value here is made of dicts, lists, text and numbers."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._pydantic = _pydantic_type(kind)
        self._decode = msgspec.json.Decoder(Any if self._pydantic else kind).decode

    def __reduce__(self) -> tuple[Any, ...]:
        """A decoder cannot be pickled, and a tool that holds one may be sent to a shard."""
        return codec_for, (self._kind,)

    def schema(self) -> dict[str, Any]:
        """With the type's own definition at the top, where providers want it.

        Raises:
            TypeError: The type has no schema.
        """
        schema = self._pydantic.schema() if self._pydantic else msgspec.json.schema(self._kind)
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
        if self._pydantic:
            return self._pydantic.load(value)
        try:
            return self._decode(msgspec.json.encode(value))
        except (msgspec.ValidationError, RecursionError) as error:
            raise InvalidArgument(str(error)) from None

    def dump(self, value: Any) -> Any:
        """A value as something that `Limits.json` takes, and that `load` turns back into it.

        If neither the type nor the value has anything of pydantic's, that is the same object.

        Raises:
            InvalidArgument: JSON cannot hold it, or it would read back as another value.
        """
        if self._pydantic:
            return self._pydantic.dump(value)
        try:
            return _dump_models()(value) if "pydantic" in sys.modules else value
        except RecursionError:  # `Limits.json` says what is wrong with it
            return value


def codec_for(kind: Any) -> TypeCodec:
    """The codec of a type. Raises `TypeError` if JSON cannot hold the type."""
    try:
        hash(kind)
    except TypeError:
        return TypeCodec(kind)
    return _cached(kind, "" if isinstance(kind, type) else repr(kind))


@lru_cache(1024)
def _cached(kind: Any, spelling: str) -> TypeCodec:
    """`int | str` equals `str | int`, but their schemas differ, and so can what they load."""
    return TypeCodec(kind)


def _pydantic_type(kind: Any) -> "PydanticType | None":
    if "pydantic" not in sys.modules and "annotated_types" not in sys.modules:
        return None
    if (found := next(filter(is_pydantic, parts(kind)), None)) is None:
        return None
    if "pydantic" not in sys.modules:
        raise TypeError(f"only pydantic enforces {found!r}; import it first, or use msgspec.Meta")
    from .pydantic_types import PydanticType

    return PydanticType(kind)


@cache
def _dump_models() -> Callable[[Any], Any]:
    from .pydantic_types import dump_models

    return dump_models
