"""Images as protocols carry them: in base64, or in a `data:` URL."""

import base64

from greenroom.actors import Image
from greenroom.bus import InvalidArgument


def image_from_base64(data: str, media_type: str) -> Image:
    """Raises `InvalidArgument` for a file of another kind, or for data that is not base64."""
    if not media_type.startswith("image/"):
        raise InvalidArgument(f"a message holds text and images, not {media_type!r:.80}")
    try:
        return Image(base64.b64decode(data, validate=True), media_type)
    except ValueError:
        raise InvalidArgument("an image's data is not base64") from None


def image_from_url(url: str) -> Image:
    """Raises `InvalidArgument` for anything but a `data:` URL, since the server fetches nothing."""
    head, _, data = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise InvalidArgument("this server fetches no files; send an image as a base64 data: URL")
    return image_from_base64(data, head.removeprefix("data:").partition(";")[0])


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.base64()}"
