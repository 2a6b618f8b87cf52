"""Checks what callers pass in, so that a command holds only what the journal can store."""

from collections.abc import Sequence
from itertools import count
from typing import Any, TypeVar

import msgspec
from msgspec.structs import astuple, replace

from greenroom.bus import InvalidArgument
from greenroom.kernel import LimitExceeded, Limits

from .events import SessionUpdated
from .messages import Image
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
    limits.check_extent(value, what, limits.metadata_bytes)
    return limits.json(codec_for(Any).dump(value), what)


def image_bytes(limits: Limits, images: Sequence[Image]) -> int:
    """Check one message's images, and give the size of their data."""
    wrong = InvalidArgument("images must be a list of Image(data: bytes, media_type: str)")
    if not isinstance(images, Sequence):
        raise wrong
    if len(images) > limits.message_images:
        raise LimitExceeded(
            f"the message has {len(images):,} images; the limit is {limits.message_images:,}"
        )
    for image in images:
        match image:
            case Image(bytes(), str(media_type)) if media_type.isascii():
                limits.check_size(len(media_type), "an image's media_type", _NAME_BYTES)
            case _:
                raise wrong
    return sum(len(image.data) for image in images)


def update(limits: Limits, **given: object) -> SessionUpdated:
    change = as_stored(limits, given, SessionUpdated, "the update")
    if change.usage and not all(0 <= (n or 0) < 2**53 for n in astuple(change.usage)):
        raise InvalidArgument(f"added usage cannot be negative or endless: {change.usage}")
    return replace(change, todos=_numbered(change.todos)) if change.todos else change


def _numbered(todos: tuple[Todo, ...]) -> tuple[Todo, ...]:
    given = [todo.id for todo in todos if todo.id]
    if len(taken := set(given)) < len(given):
        raise InvalidArgument("two todos have the same id")
    free = (str(number) for number in count(1) if str(number) not in taken)
    return tuple(todo if todo.id else replace(todo, id=next(free)) for todo in todos)


def as_stored(limits: Limits, value: object, kind: type[T], what: str) -> T:
    """Structs do not check their fields, so take `value` the way that the journal will."""
    try:
        return msgspec.convert(limits.json(value, what), kind)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"{what}: {error}") from None
