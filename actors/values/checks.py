"""Checks what callers pass in, so that a command holds only what the journal can store."""

from itertools import count
from typing import Any, TypeVar

import msgspec
from msgspec.structs import astuple, replace

from greenroom.bus import InvalidArgument
from greenroom.kernel import Limits

from .events import SessionUpdated
from .records import Todo
from .types import codec_for

T = TypeVar("T")

_NAME_BYTES = 1024


def name(limits: Limits, value: object, what: str) -> str:
    if not (text := limits.text(value, what, _NAME_BYTES)):
        raise InvalidArgument(f"{what} cannot be empty")
    return text


def json(limits: Limits, value: object, what: str) -> Any:
    """A value of any type that `codec_for` knows, as it will read back from the journal."""
    return limits.json(codec_for(Any).dump(value), what)


def update(limits: Limits, **given: object) -> SessionUpdated:
    change = as_stored(limits, given, SessionUpdated, "the update")
    if change.usage and not all(0 <= (n or 0) < 2**53 for n in astuple(change.usage)):
        raise InvalidArgument(f"added usage cannot be negative or endless: {change.usage}")
    return replace(change, todos=_numbered(change.todos)) if change.todos else change


def _numbered(todos: tuple[Todo, ...]) -> tuple[Todo, ...]:
    taken = [todo.id for todo in todos if todo.id]
    if len(set(taken)) < len(taken):
        raise InvalidArgument("two todos have the same id")
    free = (str(number) for number in count(1) if str(number) not in taken)
    return tuple(todo if todo.id else replace(todo, id=next(free)) for todo in todos)


def as_stored(limits: Limits, value: object, kind: type[T], what: str) -> T:
    """Structs do not check their fields, so take `value` the way that the journal will."""
    try:
        return msgspec.convert(limits.json(value, what), kind)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"{what}: {error}") from None
