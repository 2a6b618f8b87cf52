"""What a tool returns, and how any value becomes text and images for a model."""

from collections.abc import AsyncGenerator, Awaitable, Generator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from ..values.errors import ToolError
from ..values.messages import Image


class ToolOutput(Struct, frozen=True):
    """A result that says more than text. A tool may also return text, an image or a JSON value."""

    text: str = ""
    images: Sequence[Image] = ()
    commands: Sequence[str] = ()
    """The commands that it ran, for the session's summary."""
    files: Sequence[str] = ()
    """The files that it changed."""
    error: bool = False
    unfinished: bool = False
    """The work was cut off, and may have taken effect. It counts as `OutcomeUnknown` does."""

    @classmethod
    def of(cls, value: object) -> "ToolOutput":
        match value:
            case str():
                return cls(value)
            case ToolOutput():
                return value
            case None:
                return cls()
            case bytes() | bytearray():
                return cls(value.decode(errors="replace"))
            case Image():
                return cls(images=[value])
        try:
            return cls(msgspec.json.encode(value, enc_hook=_plain).decode())
        except (TypeError, ValueError, RecursionError):
            return cls(str(value))


class RunOutput(ToolOutput, frozen=True):
    """The result of a run's call, whose `value` the run gets whatever the outcome."""

    value: Any = None


def _plain(value: Any) -> object:
    if isinstance(value, (Awaitable, Generator, AsyncGenerator)):
        raise ToolError(f"it returned a {type(value).__name__}, which has not been run")
    if isinstance(value, Mapping):
        return dict(value)
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)
