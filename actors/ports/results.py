"""What a tool returns, and how any value becomes text and files for a model."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from ..values.errors import ToolError
from ..values.messages import Document, Image
from .plain import Flattener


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
    documents: Sequence[Document] = ()

    @classmethod
    def of(cls, value: object) -> "ToolOutput":
        """Any value as text, images and documents. What is none of these becomes JSON.

        Raises:
            ToolError: It has nothing to show, or is work that has not been done.
        """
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
            case Document():
                return cls(documents=[value])
            case list() | tuple() if value and all(isinstance(each, Image) for each in value):
                return cls(images=list(value))
        flattener = Flattener()
        try:
            plain = flattener.flatten(value)
        except RecursionError:
            raise ToolError("it is nested too deeply") from None
        try:
            text = msgspec.json.encode(plain, enc_hook=flattener.flatten).decode()
        except (TypeError, ValueError, RecursionError):
            text = str(plain)
        return cls(text, tuple(flattener.images), documents=tuple(flattener.documents))


class RunOutput(ToolOutput, frozen=True):
    """The result of a run's call, whose `value` the run gets whatever the outcome."""

    value: Any = None
