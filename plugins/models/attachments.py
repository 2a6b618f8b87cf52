"""Writes attachments as text: a text document as its content, and any other file as a note."""

import html
import re
from collections.abc import Container

from msgspec import structs

from greenroom.actors import Document, Image, Message, Part, Text

File = Image | Document

_CLOSING_TAG = re.compile(r"<(?=\s*/\s*document)", re.IGNORECASE)


def files_of(message: Message) -> list[File]:
    return [part for part in message.parts if isinstance(part, File)]


def is_text(file: File) -> bool:
    return isinstance(file, Document) and not file.is_pdf


def with_files_as_text(message: Message, places: Container[int]) -> Message:
    """Replace the files at these places among its parts. In a tool message they join the result."""
    parts: list[Part] = []
    result = message.result
    for place, part in enumerate(message.parts):
        if not (place in places and isinstance(part, File)):
            parts.append(part)
        elif result:
            parts[0] = result = structs.replace(result, text=result.text + _as_text(part))
        else:
            parts.append(Text(_as_text(part)))
    return structs.replace(message, parts=tuple(parts))


def with_text_inlined(message: Message) -> Message:
    """The only documents that it leaves are PDFs."""
    places = [n for n, it in enumerate(message.parts) if isinstance(it, File) and is_text(it)]
    return with_files_as_text(message, places) if places else message


def _as_text(file: File) -> str:
    if isinstance(file, Document) and (text := file.text) is not None:
        return f"\n{wrapped(text, file.name)}\n"
    return note(file)


def wrapped(text: str, name: str) -> str:
    """Neither the text nor the name can close the tag, and so speak as the user."""
    return f"<document name={_quoted(name)}>\n{_CLOSING_TAG.sub('&lt;', text)}\n</document>"


def note(file: File) -> str:
    if isinstance(file, Image):
        return "\n(An image is left out, because you cannot take it.)"
    subject = f"The PDF {_quoted(file.name)}" if file.name else "A PDF"
    return f"\n({subject} is left out, because you cannot take it.)"


def _quoted(name: str) -> str:
    return '"' + html.escape(" ".join(name.split()), quote=False).replace('"', "&quot;") + '"'
