"""Adds the workspace's AGENTS.md to the default agent's instructions."""

import asyncio
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from greenroom import Context, Document, InvalidArgument, ToolError

from ..config.settings import Settings
from . import previews

NAME = "AGENTS.md"

_LONGEST = 32_000  # characters
_MOST_BYTES = 4 * _LONGEST + 8  # in any encoding, more than that many


class Instructions(Struct, frozen=True):
    """Reads the file before each step, so an edit counts at once, and in every process."""

    base: str
    settings: Settings

    async def __call__(self, context: Context[Any]) -> str:
        if context.tenant:  # the workspace is the operator's
            return self.base
        text, _ = await asyncio.to_thread(read, self.settings)
        heading = f"The workspace's {NAME} has these instructions:"
        return f"{self.base}\n\n{heading}\n\n{text}" if text else self.base


def read(settings: Settings) -> tuple[str, str]:
    """The text, and what to tell the user of it. Both are empty if there is nothing to read."""
    if settings.app or settings.url or not settings.agents_md:
        return "", ""
    if not os.path.lexists(Path(settings.working_folder, NAME)):
        return "", ""
    try:
        workspace = previews.workspace(settings)
        with workspace.open(workspace.resolve(NAME)) as file:
            text = _decoded(file.read(_MOST_BYTES))
    except OSError as error:
        return "", f"{NAME} is not read: {error.strerror}."
    except ToolError as error:
        return "", f"{NAME} is not read: {str(error).replace(f'Refused: {NAME}', 'it')}"
    if text is None:
        return "", f"{NAME} is not read: it is not text."
    if len(text) > _LONGEST:
        cut = f"{text[:_LONGEST]}\n[the rest of {NAME} is left out]"
        return cut, f"Read the first {_LONGEST:,} characters of {NAME}; the rest is left out."
    return (text.strip(), f"Read {NAME}.") if text.strip() else ("", "")


@lru_cache(maxsize=1)
def _decoded(data: bytes) -> str | None:
    try:
        text = Document.from_bytes(data).text
    except InvalidArgument:
        return None
    return text and text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
