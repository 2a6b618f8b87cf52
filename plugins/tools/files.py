"""The file tools."""

import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from greenroom.actors import Context, Document, Image, ToolError, ToolOutput, tool
from greenroom.bus import InvalidArgument
from greenroom.kernel import Plugin

from .ordering import SameFile
from .search import Search
from .settings import OUTPUT, Allow, allowed, check_positive
from .text import SAMPLE, Encoding, Line, line_end, substitute, with_line_end
from .workspace import Workspace, as_tool_error

_LARGEST_IMAGE = 5 * 1024 * 1024
_LARGEST_PDF = 10 * 1024 * 1024
_WORKER_SECONDS = 30.0  # beyond a search's own limit, for its process to start

Positive = Annotated[int, Meta(ge=1)]
LineNumber = Annotated[int, Meta(ge=0)]  # models often write 0 for the start


class Files(Plugin):
    """Gives `read_file`, `write_file`, `edit_file`, `list_files` and `grep`.

    Args:
        allow: Which of the two writing tools need no approval: True, or their names.
        output: The most characters in a result.
        legacy_encoding: The encoding of files that are not Unicode.
        search_seconds: How long `grep` and `list_files` may take.
    """

    name = "files"

    def __init__(
        self,
        *,
        allow: Allow = False,
        output: int = OUTPUT,
        legacy_encoding: str = "cp1252",
        search_seconds: float = 20.0,
    ) -> None:
        check_positive(output=output, search_seconds=search_seconds)
        try:
            "a".encode(legacy_encoding)
        except (LookupError, TypeError):
            raise InvalidArgument(f"legacy_encoding {legacy_encoding!r} is unknown") from None
        self._allowed = allowed(allow, self.name, "write_file", "edit_file")
        self._output = int(output)
        self._legacy = legacy_encoding
        self._search = Search(self._output, legacy_encoding, search_seconds)
        self._search_timeout = search_seconds + _WORKER_SECONDS
        self._store: Path | None = None
        self._locks = [threading.Lock() for _ in range(64)]

    def provides(self) -> Iterable[object]:
        order = SameFile("path")
        searching = tool(
            isolation="process", idempotent=True, timeout=self._search_timeout, order=order
        )
        list_files, grep = searching(self._search.list_files), searching(self._search.grep)
        grep.group = list_files
        writers = [
            tool(name=name, approval=name not in self._allowed, order=order)(method)
            for name, method in (("write_file", self._write), ("edit_file", self._edit))
        ]
        read_file = tool(name="read_file", idempotent=True, order=order)(self._read)
        return [read_file, *writers, list_files, grep]

    async def start(self, runtime: Any) -> None:
        self._store = self._search.store = runtime.store_path

    def _read(
        self, context: Context[Any], path: str, offset: LineNumber = 1, limit: Positive = 2000
    ) -> str | Image | Document:
        """Read a text file or a PDF, or look at a PNG, JPEG, GIF or WebP image.

        Args:
            path: Relative to the workspace.
            offset: The first line to read, counted from 1.
            limit: The most lines to read.
        """
        workspace = Workspace(context, self._store)
        with as_tool_error("read", path), workspace.open(workspace.resolve(path)) as file:
            start, size = file.read(SAMPLE), os.fstat(file.fileno()).st_size
            if media_type := Image.type_of(start):
                _check_size(path, size, _LARGEST_IMAGE, "an image")
                return Image(start, media_type)
            if start.startswith(b"%PDF-"):
                _check_size(path, size, _LARGEST_PDF, "a PDF")
                return Document.from_bytes(start, os.path.basename(path))
            if (encoding := Encoding.of(start, self._legacy)) is None:
                raise ToolError(f"{path} is a binary file of {size:,} bytes.")
            lines = encoding.lines(file, self._output)
            text, notes = self._page(lines, encoding, offset, limit)
        return _with_notes(text, notes)

    def _page(
        self, lines: Iterator[Line], encoding: Encoding, offset: int, limit: int
    ) -> tuple[str, list[str]]:
        shown: list[str] = []
        notes, room, number, invalid = [], self._output, 0, None
        for number, line in enumerate(lines, 1):
            if number < offset:
                continue
            if shown and (len(shown) == limit or len(line.text) > room):
                notes.append(f"there is more: read on with offset={number}")
                break
            shown.append(line.text)
            room -= len(line.text)
            invalid = invalid or (number if line.invalid else None)
            if line.truncated:
                notes.append(f"line {number} is cut at {self._output:,} characters")
        if number and not shown:
            raise ToolError(f"The file ends at line {number}, before offset {offset}.")
        return "".join(shown), notes + encoding.notes(invalid) if number else ["the file is empty"]

    def _write(self, context: Context[Any], path: str, content: str) -> ToolOutput:
        """Create a text file and any missing folders, or replace all that a file holds.

        Args:
            path: Relative to the workspace.
        """
        workspace = Workspace(context, self._store)
        if path.endswith("/"):
            raise ToolError(f"{path} names a folder. Give the path of a file.")
        with as_tool_error("write", path), self._lock(real := workspace.resolve_to_write(path)):
            try:
                with workspace.open(real) as file:
                    old, start = os.fstat(file.fileno()), file.read(SAMPLE)
            except FileNotFoundError:
                old, start = None, b""
            if encoding := Encoding.of(start, self._legacy):
                content = with_line_end(content, line_end(start.decode(encoding.name, "ignore")))
                content = content.removeprefix("\ufeff") if encoding.bom else content
            if encoding is None or encoding.is_doubtful(start):
                encoding = Encoding()
            workspace.replace(real, data := encoding.encode(content), old)
        name = workspace.name(real)
        verb = "Replaced" if old else "Created"
        size = f"{len(data):,} bytes" + f", in {encoding.name}" * encoding.legacy
        return ToolOutput(f"{verb} {name} ({size}).", files=[name])

    def _edit(
        self,
        context: Context[Any],
        path: str,
        old_text: str,
        new_text: str,
        replace_all: bool = False,
    ) -> ToolOutput:
        """Replace a piece of a text file.

        Args:
            path: Relative to the workspace.
            old_text: The exact text, with its indentation. It must be in the file once.
            replace_all: Replace every occurrence instead.
        """
        workspace = Workspace(context, self._store)
        with as_tool_error("edit", path), self._lock(real := workspace.resolve_to_write(path)):
            with workspace.open(real) as file:
                old = os.fstat(file.fileno())
                _check_size(path, old.st_size, SAMPLE, "an edit")
                before = file.read(SAMPLE + 1)
            if (encoding := Encoding.of(before, self._legacy)) is None:
                raise ToolError(f"{path} is a binary file.")
            notes = encoding.notes(encoding.first_invalid_line(before))
            try:
                text, count = substitute(encoding.decode(before), old_text, new_text, replace_all)
                if not new_text.isascii() and encoding.is_doubtful(before):
                    raise ToolError("The file's encoding is unclear, so new_text must be ASCII.")
                after = encoding.encode(text)
            except ToolError as error:
                raise ToolError(_with_notes(str(error), notes)) from None
            if after == before:
                raise ToolError("That edit changes nothing.")
            workspace.replace(real, after, old)
        name = workspace.name(real)
        done = f"Edited {name} in {count:,} place{'s' * (count > 1)}."
        return ToolOutput(_with_notes(done, notes), files=[name])

    def _lock(self, path: Path) -> threading.Lock:
        """Serialises writes to one file, so that no update is lost."""
        return self._locks[hash(path) % len(self._locks)]


def _with_notes(text: str, notes: list[str]) -> str:
    if not notes:
        return text
    return (text and text.removesuffix("\n") + "\n") + f"[{'; '.join(notes)}]"


def _check_size(path: str, size: int, limit: int, what: str) -> None:
    if size > limit:
        raise ToolError(f"{path} has {size:,} bytes; the limit for {what} is {limit:,}.")
