"""Images and documents as protocols carry them: in base64, or in a `data:` URL."""

import base64

from greenroom.actors import Document, Image
from greenroom.bus import InvalidArgument

File = Image | Document

_DOCUMENTS = ("text/", "application/pdf", "application/json", "application/xml")


def file_from_base64(data: str, media_type: str, name: str | None = None) -> File:
    """Raises `InvalidArgument` for a file of another kind, or for data that is not base64."""
    if not media_type.startswith(("image/", *_DOCUMENTS)):
        raise InvalidArgument(f"{media_type!r:.80} is not an image, a PDF, text, JSON or XML")
    try:
        content = base64.b64decode(data, validate=True)
    except ValueError:
        raise InvalidArgument("a file's data is not base64") from None
    if media_type.startswith("image/"):
        return Image(content, media_type)
    return Document.from_bytes(content, name or "")


def file_from_url(url: str, name: str | None = None) -> File:
    """Raises `InvalidArgument` for anything but a `data:` URL, since the server fetches nothing."""
    head, _, data = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise InvalidArgument("this server fetches no files; send one as a base64 data: URL")
    return file_from_base64(data, head.removeprefix("data:").partition(";")[0], name)


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.base64()}"
