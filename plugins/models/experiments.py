"""Small requests that show whether a server takes some tools, files or text.

Each has the instructions and settings of the refused request, and one message that asks for one
word. So it differs from the others in one thing only, and costs little.
"""

import struct
import zlib
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from msgspec import structs

from greenroom.actors import (
    ContextOverflow,
    Document,
    Image,
    Message,
    ModelError,
    ModelReply,
    ModelRequest,
    ModelStream,
    ModelUnavailable,
    Part,
    Sampling,
    Text,
    ToolSpec,
    Usage,
    estimate_tokens,
)

from .attachments import File
from .calls import write_json

T = TypeVar("T")

Ask = Callable[[ModelRequest, ModelStream], Awaitable[ModelReply]]

PLAIN_TOOL = ToolSpec(
    "echo",
    "Repeats a text.",
    {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
)

_QUESTION = Text("This is a test of the connection. Use no tool, and answer only: OK")
_MOST_EXPERIMENTS = 64
_MOST_CHARACTERS = 200
_BYTES_A_TOKEN = 4


class Refusal(ModelError):
    """The server refused what a request holds, and no quirk explains why."""

    def __init__(self, message: str, *, too_large: bool = False) -> None:
        super().__init__(message)
        self.too_large = too_large


class Inconclusive(Exception):
    """An experiment failed in some other way, or there have been too many."""


class Experiments:
    """Those made for one request. Only their usage reaches `stream`."""

    def __init__(self, ask: Ask, request: ModelRequest, stream: ModelStream) -> None:
        self._ask = ask
        self._request = request
        self._stream = stream
        self._left = _MOST_EXPERIMENTS

    async def refusal(self, tools: Sequence[ToolSpec], parts: Sequence[Part] = ()) -> str | None:
        """The server's words, or None if it accepts. Raises `Inconclusive`, `ModelUnavailable`."""
        choice = self._request.tool_choice
        if tools and choice not in ("auto", "none", "required", *(tool.name for tool in tools)):
            choice = tools[0].name
        return await self._try(structs.replace(self._request, tool_choice=choice), tools, parts)

    async def is_refused_to_all(
        self, tools: Sequence[ToolSpec], parts: Sequence[Part] = ()
    ) -> bool:
        """Without the request's instructions and settings, which other sessions do not share."""
        sampling = Sampling(thinking=self._request.sampling.thinking)  # some tools need it off
        return bool(await self._try(ModelRequest("", (), sampling=sampling), tools, parts))

    async def _try(
        self, like: ModelRequest, tools: Sequence[ToolSpec], parts: Sequence[Part]
    ) -> str | None:
        if not self._left:
            raise Inconclusive
        self._left -= 1
        messages = [Message("user", (*parts, _QUESTION))]
        request = structs.replace(like, messages=messages, tools=tools)
        hidden = _HiddenStream(self._stream, request)
        try:
            await self._ask(request, hidden)
        except _HeardEnough:
            hidden.estimate_usage()
        except (Refusal, ContextOverflow) as error:
            return str(error)
        except ModelUnavailable:
            raise
        except ModelError:
            raise Inconclusive from None
        finally:
            hidden.reset()
        return None


async def narrowed(
    refused: Sequence[T], refusal: Callable[[Sequence[T]], Awaitable[str | None]]
) -> Sequence[T]:
    """Halve some items down to one that is refused by itself, or to a run refused only together."""
    while len(refused) > 1:
        middle = len(refused) // 2
        if await refusal(first := refused[:middle]):
            refused = first
        elif await refusal(second := refused[middle:]):
            refused = second
        else:
            break
    return refused


class _HeardEnough(Exception):
    """Hangs up on an answer that runs on."""


class _HiddenStream:
    def __init__(self, stream: ModelStream, request: ModelRequest) -> None:
        self._stream = stream
        self._request = request
        self._heard = 0
        self._usage = Usage()

    def text(self, delta: str) -> None:
        self._heard += len(delta)
        if self._heard > _MOST_CHARACTERS:
            raise _HeardEnough

    reasoning = text

    def usage(self, usage: Usage) -> None:
        self._usage = usage
        self._stream.usage(usage)

    def reset(self) -> None:
        if self._usage:
            self._stream.reset()
        self._heard, self._usage = 0, Usage()

    def estimate_usage(self) -> None:
        """Most servers count only at the very end."""
        request, usage = self._request, self._usage
        fixed = len(request.instructions) + sum(len(write_json(tool)) for tool in request.tools)
        prompt = fixed // _BYTES_A_TOKEN + estimate_tokens(request.messages[0])
        self.usage(
            structs.replace(
                usage,
                prompt_tokens=usage.prompt_tokens or prompt,
                completion_tokens=max(usage.completion_tokens, self._heard // _BYTES_A_TOKEN),
                estimated=True,
            )
        )


def plain_file_like(file: File) -> File:
    """A file that any server takes, if it takes files of this kind at all."""
    if isinstance(file, Image):
        return Image(_grey_png(64), "image/png")
    return Document(_one_page_pdf(), "application/pdf", "test.pdf")


def _grey_png(side: int) -> bytes:
    header = b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0)  # 8 bits each of RGB
    pixels = b"IDAT" + zlib.compress((b"\0" + b"\x80" * 3 * side) * side)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (header, pixels, b"IEND")
    )


def _one_page_pdf() -> bytes:
    drawing = b"BT /F1 12 Tf 20 50 Td (A test page.) Tj ET"
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        b"<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 200 100] /Contents 4 0 R"
        b" /Resources << /Font << /F1 5 0 R >> >> >>",
        b"<< /Length %d >>\nstream\n%b\nendstream" % (len(drawing), drawing),
        b"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    pdf, index = b"%PDF-1.4\n", b"xref\n0 6\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        index += b"%010d 00000 n \n" % len(pdf)
        pdf += b"%d 0 obj\n%b\nendobj\n" % (number, content)
    return pdf + index + b"trailer\n<< /Size 6 /Root 1 0 R >>\nstartxref\n%d\n%%%%EOF\n" % len(pdf)
