"""Reads what a person types: with line editing at a terminal, and line by line from a pipe."""

import asyncio
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import BinaryIO, Protocol

from ..exits import Interrupted


class Keyboard(Protocol):
    interactive: bool
    pasted: set[str]
    """The pieces of several lines that have been pasted."""

    async def message(self) -> str | None:
        """The next message, or None at the end of input. Cancelling loses nothing typed."""

    async def answer(self, question: str, draft: str = "") -> str | None:
        """The answer to a question, or None at the end of input. A terminal starts at `draft`."""

    def recall(self, messages: Iterable[str]) -> None:
        """Add earlier messages to the prompt's history."""

    def offer_again(self, message: str) -> None:
        """Start the next prompt with a message that could not be sent."""


def at_terminal(commands: Iterable[str] = (), folder: Path = Path()) -> Keyboard | None:
    """A line editor, or None unless both the input and an output are terminals."""
    if not (sys.stdin.isatty() and (sys.stdout.isatty() or sys.stderr.isatty())):
        return None
    from .line_editor import LineEditor

    return LineEditor(commands, folder)


class Piped:
    interactive = False

    def __init__(self) -> None:
        self.pasted: set[str] = set()
        self._next: asyncio.Future[bytes] | None = None

    async def message(self) -> str | None:
        self._next = self._next or _read(lambda stream: stream.readline())
        line = await asyncio.shield(self._next)
        self._next = None
        return line.decode("utf-8-sig", "replace").rstrip("\r\n") if line else None

    async def answer(self, question: str, draft: str = "") -> str | None:
        return await self.message()

    def recall(self, messages: Iterable[str]) -> None:
        pass

    def offer_again(self, message: str) -> None:
        pass


async def all_input() -> bytes:
    """Standard input, to its end."""
    return await _read(lambda stream: stream.read())


def _read(how: Callable[[BinaryIO], bytes]) -> asyncio.Future[bytes]:
    """Read on a daemon thread. The read may never end, and exit would wait for an executor."""
    data: Future[bytes] = Future()
    data.set_running_or_notify_cancel()

    def read() -> None:
        try:
            # Unbuffered, since Python aborts at exit if a thread holds the buffer's lock.
            data.set_result(how(getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)) or b"")
        except OSError:  # nothing can be read, as from a terminal that has gone
            data.set_result(b"")

    threading.Thread(target=read, daemon=True).start()
    return asyncio.wrap_future(data)


async def confirm(keys: Keyboard, question: str) -> bool:
    """Anything but a yes is a no, Ctrl-C too."""
    try:
        answer = await keys.answer(f"{question} [y/N] ")
    except Interrupted:
        return False
    return (answer or "").strip().lower() in ("y", "yes")
