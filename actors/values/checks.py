"""Checks what callers pass in, so that a command holds only what the journal can store."""

from collections.abc import Sequence
from itertools import count
from typing import Any, TypeVar

import msgspec
from msgspec.structs import astuple, replace

from greenroom.bus import InvalidArgument
from greenroom.kernel import LimitExceeded, Limits

from .events import SessionUpdated
from .messages import PDF, Document, Image
from .records import Todo
from .types import codec_for

T = TypeVar("T")

MOST_DOCUMENTS = 1000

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


def document_bytes(limits: Limits, documents: Sequence[Document]) -> int:
    """Check one message's documents, and give the size of their data."""
    wrong = InvalidArgument("documents must be a list of Document(data: bytes, media_type, name)")
    if not isinstance(documents, Sequence):
        raise wrong
    if len(documents) > MOST_DOCUMENTS:
        raise LimitExceeded(
            f"the message has {len(documents):,} documents; the limit is {MOST_DOCUMENTS:,}"
        )
    size = 0
    for document in documents:
        match document:
            case Document(bytes(data), str(media_type), str(name)) if media_type.isascii():
                limits.check_size(len(media_type), "a document's media_type", _NAME_BYTES)
            case _:
                raise wrong
        if limits.text(name, "a document's name", _NAME_BYTES) != name:
            raise InvalidArgument(f"a document's name is not valid Unicode: {name!r}")
        limits.check_size(size := size + len(data), "the documents", limits.message_bytes)
        _check_content(document)
    return size


def _check_content(document: Document) -> None:
    what = f"the document {document.name!r}" if document.name else "a document"
    if document.is_pdf:
        if b"%PDF-" not in document.data[:1024]:
            raise InvalidArgument(f"{what} has the type {PDF}, and is not a PDF")
    elif not document.media_type.startswith("text/"):
        raise InvalidArgument(f"{what} has the type {document.media_type!r}, not {PDF} or text/*")
    else:
        try:
            document.data.decode()
        except UnicodeDecodeError:
            raise InvalidArgument(f"{what} is not UTF-8; Document.from_bytes converts it") from None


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
