"""Reads the parts that hold an image or a file, as OpenAI and Anthropic write them.

Nothing is fetched. A note stands in for a file that is elsewhere, or that no model could take.
"""

import base64
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

from msgspec.structs import replace

from greenroom.bus import InvalidArgument

from ..values.messages import PDF, Document, Image, Text
from .reading import Reading


def read_attachment(block: object, reading: Reading) -> Image | Document | Text | None:
    """None if `block` is neither an image nor a file."""
    match block:
        case {"type": "image", "source": {"data": str(data), "media_type": str(media_type)}}:
            return Image(_from_base64(data, "an image"), media_type)
        case (
            {"image_url": str(url) | {"url": str(url)}}
            | {"type": "image", "source": {"url": str(url)} | {"file_id": str(url)}}
            | {"type": "input_image" | "computer_screenshot", "file_id": str(url)}
        ):
            if url.startswith("data:"):
                return Image(*_from_url(url, "an image"))
            reading.leave_out("linked image")
            return Text(f"[image: {url}]")
        case {"type": "document", "source": dict(source), **rest}:
            return _document(source, str(rest.get("title") or ""), reading)
        case {"type": "file", "file": dict(file)}:
            return _file(file, reading)
        case {"type": "input_file", **rest}:
            return _file(rest, reading)
    return None


def _document(source: dict[str, Any], name: str, reading: Reading) -> Image | Document | Text:
    match source:
        case {"type": "text", "data": str(text)} | {"content": str(text)}:
            return Document(text.encode(), "text/plain", name)
        case {"content": list(blocks)}:
            texts = [str(b["text"]) for b in blocks if isinstance(b, dict) and "text" in b]
            reading.leave_out("image in a document", len(blocks) - len(texts))
            return Document("\n".join(texts).encode(), "text/plain", name)
        case {"data": str(data)}:
            return _held(_from_base64(data, "a file"), str(source.get("media_type")), name, reading)
    return _linked(name, source.get("url") or source.get("file_id"), reading)


def _file(file: Mapping[Any, Any], reading: Reading) -> Image | Document | Text:
    name = str(file.get("filename") or "")
    match file.get("file_data") or None, file.get("file_url"):
        case (str(url), _) | (_, str(url)) if url.startswith("data:"):
            return _held(*_from_url(url, "a file"), name, reading)
        case str(data), _:
            return _held(_from_base64(data, "a file"), "", name, reading)
    return _linked(name, file.get("file_url") or file.get("file_id"), reading)


def _held(data: bytes, media_type: str, name: str, reading: Reading) -> Image | Document | Text:
    if media_type.startswith("image/"):
        return Image(data, media_type)
    if media_type == PDF:
        return Document(data, PDF, name)
    try:
        document = Document.from_bytes(data, name)
    except InvalidArgument:
        reading.leave_out("binary file")
        return Text(f"[file: {name or media_type}]")
    is_text = media_type.startswith("text/") and document.media_type != PDF
    return replace(document, media_type=media_type) if is_text else document


def _linked(name: str, address: object, reading: Reading) -> Text:
    reading.leave_out("linked file")
    return Text(f"[file: {', '.join(str(each) for each in (name, address) if each)}]")


def _from_url(url: str, what: str) -> tuple[bytes, str]:
    """The content and media type of a data URL."""
    header, _, data = url.partition(",")
    media_type, *options = header.removeprefix("data:").split(";")
    return _from_base64(data, what) if "base64" in options else unquote_to_bytes(data), media_type


def _from_base64(data: str, what: str) -> bytes:
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise InvalidArgument(f"{what}'s data is not base64") from None
