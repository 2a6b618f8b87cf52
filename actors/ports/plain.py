"""Turns what a tool returned into values that JSON can hold, and takes out its files."""

import dataclasses
import marshal
import re
import sqlite3
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Iterable, Iterator, Mapping, MappingView
from copy import copy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any
from uuid import UUID

import msgspec
from msgspec import Struct

from ..values.errors import ToolError
from ..values.messages import Document, Image

_SCALARS = frozenset({str, int, float, bool, type(None)})
_ENCODED = (bytes, bytearray, memoryview, date, time, timedelta, Decimal, UUID, Enum)
_LEAVES = _SCALARS | {datetime, date, Decimal, UUID}  # not bytes, which an `Image` holds
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]{6}")
_MOST_REPEATS = 50_000  # objects that all refer to each other can be reached in endless ways


class NothingToShow(ToolError):
    """The result is an object of which only an address could be shown."""


class Flattener:
    """Flattens one result."""

    def __init__(self) -> None:
        self.images: list[Image] = []
        self.documents: list[Document] = []
        self._above: set[int] = set()
        self._seen: set[int] = set()
        self._repeats = 0

    def flatten(self, value: Any, *, named: bool = False) -> Any:
        """`named` says that it is one field among others, so the result can do without it.

        Raises:
            ToolError: It is work that has not been done, or has nothing to show.
        """
        if is_builtin(value) or _is_flat_record(value) or isinstance(value, _ENCODED):
            return value
        if isinstance(value, Image):
            self.images.append(value)
            return f"[image {len(self.images)}]"
        if isinstance(value, Document):
            self.documents.append(value)
            return f"[document {len(self.documents)}]"
        if id(value) in self._above:
            self._repeat()
            return f"<the enclosing {type(value).__name__}>"
        self._above.add(id(value))
        try:
            return self._contents(value, named)
        finally:
            self._above.remove(id(value))

    def _contents(self, value: Any, named: bool) -> Any:
        kind: Any = type(value)
        if (columns := columns_of(value)) is not None:
            return self._record(zip(_distinct(columns), value, strict=True))
        if isinstance(value, Mapping):
            return self._record(value.items())
        if isinstance(value, (list, tuple, set, frozenset, deque, MappingView)):
            return [self.flatten(each, named=named) for each in value]  # type: ignore[union-attr]
        if isinstance(value, Struct):  # it stays one, for its tag and its names in JSON
            value = copy(value)
            for name, each in self._fields(value, _field_names(kind)).items():
                msgspec.structs.force_setattr(value, name, each)
            return value
        if dataclasses.is_dataclass(kind):
            return self._fields(value, [field.name for field in dataclasses.fields(kind)])
        if hasattr(kind, "model_dump"):
            return value.model_dump(mode="json")
        if isinstance(value, (Awaitable, Iterator, AsyncIterable)):
            raise ToolError(f"it returned a {kind.__name__}, which has not been run")
        if value is msgspec.UNSET or isinstance(value, msgspec.Raw):
            return value
        return self._object(value, named)

    def _object(self, value: object, named: bool) -> Any:
        """Its own text if it has one, and otherwise its public attributes."""
        if not hasattr(type(value), "__attrs_attrs__") and not _ADDRESS.search(text := str(value)):
            return text
        if id(value) in self._seen:
            self._repeat()
        self._seen.add(id(value))
        if fields := self._fields(value, _public_attributes(value)):
            return fields
        if named:
            return f"<{type(value).__name__}>"
        raise NothingToShow(f"its {type(value).__name__} has no text and no public attributes")

    def _repeat(self) -> None:
        self._repeats += 1
        if self._repeats > _MOST_REPEATS:
            raise ToolError(f"its objects refer to each other more than {_MOST_REPEATS:,} times")

    def _fields(self, value: object, names: Iterable[str]) -> dict[Any, Any]:
        found = ((name, getattr(value, name, msgspec.UNSET)) for name in names)
        return self._record(pair for pair in found if pair[1] is not msgspec.UNSET)

    def _record(self, items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        return {self._key(key): self.flatten(each, named=True) for key, each in items}

    def _key(self, key: object) -> object:
        key = self.flatten(key)
        return str(key) if isinstance(key, (dict, list, Struct)) else key


def is_builtin(value: Any) -> bool:
    """Whether it is made of built-in types alone. `marshal` tells far sooner than a walk."""
    if type(value) not in (dict, list, tuple):
        return type(value) in _SCALARS
    try:
        marshal.dumps(value)
    except ValueError:
        return False
    return True


def _is_flat_record(value: object) -> bool:
    """A dataclass or a struct that msgspec can encode as it is. Long lists of them are common."""
    kind: Any = type(value)
    names = _field_names(kind)
    return bool(names) and _LEAVES.issuperset([type(getattr(value, n, None)) for n in names])


@lru_cache(1024)
def _field_names(kind: Any) -> tuple[str, ...]:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return kind.__struct_fields__ if issubclass(kind, Struct) else ()


def columns_of(value: Any) -> Iterable[str] | None:
    """The names in a database row or a named tuple, which iterates over its values."""
    kind = type(value)
    if hasattr(kind, "_fields") and hasattr(kind, "_asdict"):
        return tuple(value._fields)
    if isinstance(value, sqlite3.Row) or (
        str(kind.__module__).startswith("asyncpg.") and hasattr(kind, "keys")
    ):
        return tuple(value.keys())
    return None


def _distinct(columns: Iterable[str]) -> list[str]:
    """A join may give two columns one name. The second `id` becomes `id_2`."""
    names: dict[str, None] = {}
    for column in columns:
        name, count = column, 1
        while name in names:
            name = f"{column}_{(count := count + 1)}"
        names[name] = None
    return list(names)


def _public_attributes(value: object) -> list[str]:
    slots = [
        name
        for kind in reversed(type(value).__mro__)
        if "__slots__" in vars(kind)
        for name, each in vars(kind).items()
        if isinstance(each, MemberDescriptorType)
    ]
    return [name for name in (*slots, *getattr(value, "__dict__", ())) if not name.startswith("_")]
