"""Copies of event data, so that what one reader changes reaches nobody else."""

from datetime import datetime
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import force_setattr

T = TypeVar("T")

_IMMUTABLE = frozenset({str, int, float, bool, type(None), bytes, datetime})


def isolated(value: T) -> T:
    """A deep copy of the structs, dicts, lists, sets and tuples in `value`.

    Any other object is shared, since it may be a handle such as a queue, which a copy would break.
    """
    if value is None:
        return value
    try:
        return _copy(value)  # type: ignore[no-any-return]
    except RecursionError:  # it contains itself, which only published data can
        return value


def _copy(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        copy = value.copy()
        for key, item in value.items():
            if type(item) not in _IMMUTABLE:
                copy[key] = _copy(item)
        return copy
    if kind in (list, tuple, set):
        return kind([_copy(item) for item in value])
    if kind in _IMMUTABLE or not isinstance(value, Struct):
        return value
    copy = value.__copy__()  # type: ignore[attr-defined]
    for name in value.__struct_fields__:
        if type(field := getattr(value, name)) not in _IMMUTABLE:
            force_setattr(copy, name, _copy(field))
    return copy
