"""From a Python type to its JSON Schema, and between its values and JSON.

msgspec does the work, unless the type has something of pydantic's in it. Pydantic is optional and
slow to import, so it is used only if the user has imported it, or for a tool's parameter of a type
that msgspec cannot read.
"""

import os
import sys
from collections.abc import Callable
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import msgspec

from greenroom.bus import InvalidArgument

from .lenient import LenientDecoder, custom_schema, suits_msgspec
from .type_parts import is_pydantic, parts

if TYPE_CHECKING:
    from .pydantic_types import PydanticType


class TypeCodec:
    """Get one from `codec_for`. A JSON value here is made of dicts, lists, text and numbers.

    A `lenient` one is for loading a tool's arguments. It takes more spellings and more types.
    """

    def __init__(self, kind: Any, lenient: bool = False) -> None:
        self._kind, self._lenient = kind, lenient
        self._pydantic = _pydantic_type(kind, lenient)
        own = Any if self._pydantic else kind
        self._decode = (LenientDecoder(own) if lenient else msgspec.json.Decoder(own)).decode

    def __reduce__(self) -> tuple[Any, ...]:
        """A decoder cannot be pickled, and a tool that holds one may be sent to a shard."""
        return (TypeCodec, (self._kind, True)) if self._lenient else (codec_for, (self._kind,))

    def schema(self) -> dict[str, Any]:
        """With the type's own definition at the top, where providers want it.

        Raises:
            TypeError: The type has no schema.
        """
        if self._pydantic:
            schema = self._pydantic.schema()
        else:
            hook = custom_schema if self._lenient else None
            schema = msgspec.json.schema(self._kind, schema_hook=hook)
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


def json_of(value: Any) -> Any:
    """A parameter's default as a JSON value. Raises `TypeError` if JSON cannot hold it."""
    text = msgspec.json.encode(codec_for(Any).dump(value), enc_hook=os.fspath)
    return msgspec.json.decode(text)


def _pydantic_type(kind: Any, lenient: bool) -> "PydanticType | None":
    found = None
    if "pydantic" in sys.modules or "annotated_types" in sys.modules:
        found = next(filter(is_pydantic, parts(kind)), None)
    if found is None and not (lenient and not suits_msgspec(kind) and find_spec("pydantic")):
        return None
    if found is not None and "pydantic" not in sys.modules:
        raise TypeError(f"only pydantic enforces {found!r}; import it first, or use msgspec.Meta")
    from .pydantic_types import PydanticType

    return PydanticType(kind, lenient)


@cache
def _dump_models() -> Callable[[Any], Any]:
    from .pydantic_types import dump_models

    return dump_models
