"""Messages, their parts, and what they cost.

They have `gc=False`, because there are millions of them and they cannot form reference cycles.
"""

import base64
import mimetypes
import re
from datetime import datetime
from math import inf
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from greenroom.bus import InvalidArgument

Role = Literal["system", "user", "assistant", "tool"]

Speaker = Literal["system", "user", "assistant"]

SUMMARY = "greenroom.summary"
"""The metadata key that marks a summary message."""
INTERIM = "greenroom.interim"
"""The metadata key that marks a message which a run added while its step went on."""
EDITED = "greenroom.edited"
"""The metadata key under which a result has its call's arguments, if an approval edited them."""

PDF = "application/pdf"

_IMAGE_FORMATS = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)"
    rb"|(?P<gif>GIF8[79]a.{0,1024}\0)|(?P<webp>RIFF....WEBPVP8)",
    re.DOTALL,
)

Outcome = Literal["ok", "error", "denied", "never_ran", "cancelled", "unknown"]
"""How a tool call ended. `cancelled` and `unknown` both mean that it had started."""


class Usage(Struct, frozen=True, gc=False, omit_defaults=True):
    """Tokens, and their cost in US dollars. A cost of None is unknown, and makes a sum unknown."""

    prompt_tokens: int = 0
    """Cached tokens included."""
    completion_tokens: int = 0
    cost: float | None = None
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    estimated: bool = False
    """Some of it is a guess: a request was cut off before its provider gave a count."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def __bool__(self) -> bool:
        return bool(self.prompt_tokens or self.completion_tokens or self.cost is not None)

    def __add__(self, other: "Usage") -> "Usage":
        if not (self.prompt_tokens or self):
            return other
        if not (other.prompt_tokens or other):
            return self
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.estimated or other.estimated,
        )

    def since(self, earlier: "Usage") -> "Usage":
        """What was added to the running total `earlier` to reach this one."""
        return Usage(
            self.prompt_tokens - earlier.prompt_tokens,
            self.completion_tokens - earlier.completion_tokens,
            None if self.cost is None else self.cost - (earlier.cost or 0),
            self.cache_read_tokens - earlier.cache_read_tokens,
            self.cache_write_tokens - earlier.cache_write_tokens,
            self.estimated,
        )


NO_USAGE = Usage()


class Price(Struct, frozen=True):
    """US dollars for a million tokens. Cached tokens cost as much as `input` unless given."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        rates = (self.input, self.output, self.cache_read or 0, self.cache_write or 0)
        if not all(isinstance(rate, (int, float)) and 0 <= rate < inf for rate in rates):
            raise InvalidArgument(f"a price's rates are floats, and not negative: {self}")

    def of(self, usage: Usage) -> float:
        cached = (
            (usage.cache_read_tokens, self.cache_read),
            (usage.cache_write_tokens, self.cache_write),
        )
        total = usage.prompt_tokens * self.input + usage.completion_tokens * self.output
        total += sum(tokens * (rate - self.input) for tokens, rate in cached if rate is not None)
        return total / 1e6


class Text(Struct, frozen=True, gc=False, tag="text"):
    text: str


class Reasoning(Struct, frozen=True, gc=False, tag="reasoning", omit_defaults=True):
    """A model's thinking. It is replayed only to the model that wrote it."""

    text: str
    provider_data: dict[str, Any] = {}
    """What that provider needs in order to take it back, such as a signature."""


class Image(Struct, frozen=True, gc=False, tag="image"):
    """A picture. Data in a known format corrects `media_type`, as providers refuse a mismatch."""

    data: bytes
    media_type: str

    def __post_init__(self) -> None:
        if type(self.data) is bytes and (known := self.type_of(self.data)):
            msgspec.structs.force_setattr(self, "media_type", known)

    @staticmethod
    def type_of(data: bytes) -> str | None:
        """The media type of PNG, JPEG, GIF or WebP data."""
        return f"image/{found.lastgroup}" if (found := _IMAGE_FORMATS.match(data)) else None

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> "Image":
        media_type = mimetypes.guess_type(path)[0] or ""
        if not media_type.startswith("image/"):
            raise InvalidArgument(f"{path} is not named like an image, such as .png or .jpg")
        return cls(Path(path).read_bytes(), media_type)

    def base64(self) -> str:
        return base64.b64encode(self.data).decode()


class Document(Struct, frozen=True, gc=False, tag="document", omit_defaults=True):
    """An attached file: a PDF, or text in UTF-8 whose `media_type` starts with `text/`."""

    data: bytes
    media_type: str
    name: str = ""

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> "Document":
        """Read a PDF, or a text file in any encoding. Raises `InvalidArgument` for other files."""
        return cls.from_bytes(Path(path).read_bytes(), Path(path).name)

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "") -> "Document":
        """As `from_file`, for a file that has been read."""
        import chardet

        if data.startswith(b"%PDF-"):
            return cls(data, PDF, name)
        found = chardet.detect(data, max_bytes=len(data) or 1, prefer_superset=True)
        if (encoding := found["encoding"]) is None:
            raise InvalidArgument(f"{name or 'the file'} is neither a PDF nor text")
        return cls(data.decode(encoding, "replace").encode(), "text/plain", name)

    @property
    def is_pdf(self) -> bool:
        return self.media_type == PDF

    @property
    def text(self) -> str | None:
        """None for a PDF."""
        return None if self.is_pdf else self.data.decode(errors="replace")

    def base64(self) -> str:
        return base64.b64encode(self.data).decode()


class ToolCall(Struct, frozen=True, gc=False, tag="tool_call", omit_defaults=True):
    """A model's request to run a tool. The session gives it an `id` that no other call has."""

    name: str
    arguments: dict[str, Any] = {}
    id: str = ""
    malformed: str | None = None
    """What the model wrote, when that was not a JSON object. Such a call never runs."""
    provider_data: dict[str, Any] = {}


class ToolResult(Struct, frozen=True, gc=False, tag="tool_result"):
    call_id: str
    name: str
    outcome: Outcome
    text: str


class ProviderBlock(Struct, frozen=True, gc=False, tag="provider_block"):
    """Something only its provider understands, such as a tool call that it ran by itself."""

    data: dict[str, Any]


Part = Text | Reasoning | Image | Document | ToolCall | ToolResult | ProviderBlock


class Message(Struct, frozen=True, gc=False, omit_defaults=True):
    """One entry of a conversation. A `tool` message holds one `ToolResult`, then any files."""

    topic: ClassVar[str] = "message.added"
    role: Role
    parts: tuple[Part, ...]
    id: str = ""
    at: datetime | None = None
    model: str | None = None
    """The `provider:model` that wrote it."""
    usage: Usage | None = None
    metadata: dict[str, Any] = {}

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, (Text, ToolResult))])

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if isinstance(part, Image)]

    @property
    def documents(self) -> list[Document]:
        return [part for part in self.parts if isinstance(part, Document)]

    @property
    def needs_version_2(self) -> bool:
        return Document in map(type, self.parts)

    @property
    def result(self) -> ToolResult | None:
        first = self.parts[0] if self.parts else None
        return first if isinstance(first, ToolResult) else None

    @property
    def is_summary(self) -> bool:
        """Whether it stands in a context for older messages."""
        return SUMMARY in self.metadata

    @property
    def call_id(self) -> str | None:
        """The call that a `tool` message answers."""
        return result.call_id if (result := self.result) else None


_IMAGE_TOKENS = 1600
_BYTES_A_TOKEN = 3.5  # prose has about 4 and JSON about 3
_PDF_BYTES_A_TOKEN = 50  # a rough middle between text and scans


def estimate_tokens(message: Message) -> int:
    """A guess that needs no tokenizer, for use where a provider has given no count."""
    rest, tokens = [], 0.0
    for part in message.parts:
        if isinstance(part, Image):
            tokens += _IMAGE_TOKENS
        elif isinstance(part, Document):
            tokens += len(part.data) / (_PDF_BYTES_A_TOKEN if part.is_pdf else _BYTES_A_TOKEN)
        else:
            rest.append(part)
    return int(tokens + len(msgspec.json.encode(rest)) / _BYTES_A_TOKEN)
