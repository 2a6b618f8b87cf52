"""All output goes through here, so that no stored text can send the terminal a control code."""

import json
import logging
import os
import re
import sys
import termios
from collections.abc import Iterable, Sequence
from contextlib import suppress
from io import TextIOWrapper
from typing import Literal, NamedTuple, TextIO
from unicodedata import combining, east_asian_width

import msgspec

from greenroom import (
    AgentNotFound,
    GreenroomError,
    SessionArchived,
    SessionBusy,
    SessionClosed,
    SessionExists,
    SessionQuarantined,
)

Style = Literal["plain", "bold", "dim", "red", "green", "yellow", "cyan"]

_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
# Controls but tab and LF; the marks that reorder text; lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_BREAKS = re.compile(r"\s*[\t\n\r\u2028\u2029]\s*")
_HINTS: dict[type[Exception], str] = {
    AgentNotFound: "name its module with --app",
    SessionArchived: "run `greenroom sessions unarchive`",
    SessionBusy: "let the turn finish, or run `greenroom sessions cancel`",
    SessionClosed: "run `greenroom sessions restore`",
    SessionExists: "choose another --id",
    SessionQuarantined: "run `greenroom sessions unquarantine`",
}


class Row(NamedTuple):
    """A line that has been made safe and then styled."""

    text: str
    width: int

    def height(self, columns: int) -> int:
        return max(1, -(-self.width // columns))


class _Draft:
    """The rows at the foot of standard output that the next output takes the place of."""

    def __init__(self) -> None:
        self._rows: list[Row] = []
        self._echoed = False

    def replace(self, printed: Sequence[Row], rows: Sequence[Row]) -> None:
        columns, lines = size()
        # A terminal that was made narrower has wrapped the rows anew.
        height = sum(row.height(columns) for row in self._rows)
        room, self._rows = lines // 2, []
        for row in reversed(rows):
            if (room := room - row.height(columns)) < 0:
                break
            self._rows.insert(0, row)
        self._set_echo()
        text = "".join(f"{row.text}\n" for row in (*printed, *self._rows))
        # Erasing from the screen's corner would have some terminals save it as scrollback.
        sys.stdout.write("\r" + "\x1b[A\x1b[2K" * height + text)
        sys.stdout.flush()

    def above(self, stream: TextIO, text: str) -> None:
        """Write `text`, and keep the draft below it."""
        if rows := self._rows:
            self.replace([], [])
        stream.write(text)
        stream.flush()
        if rows:
            self.replace([], rows)

    def _set_echo(self) -> None:
        """Keys that are typed ahead must not move the cursor from under the draft."""
        with suppress(termios.error, OSError):
            mode = termios.tcgetattr(sys.stdout)
            if self._rows and mode[3] & termios.ECHO:
                self._echoed, mode[3] = True, mode[3] & ~termios.ECHO
            elif self._echoed and not self._rows:
                self._echoed, mode[3] = False, mode[3] | termios.ECHO
            else:
                return
            if os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp():  # or the job would be stopped
                termios.tcsetattr(sys.stdout, termios.TCSANOW, mode)


_draft = _Draft()


def draw(printed: Sequence[Row], draft: Sequence[Row]) -> None:
    """Erase the last draft, print rows for good, and then as much of a new draft's end as fits."""
    _draft.replace(printed, draft)


def size() -> os.terminal_size:
    with suppress(OSError):
        if all(found := os.get_terminal_size(sys.stdout.fileno())):
            return found
    return os.terminal_size((80, 24))


def is_styled(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def safe(text: str) -> str:
    """`text` with each control character escaped, as in a Python string literal."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, most: int | None = None) -> str:
    line = safe(_BREAKS.sub(" ", text if most is None else text[: 4 * most]).strip())
    return line if most is None or len(line) <= most else f"{line[: most - 1]}…"


def as_json(value: object, *, ascii_only: bool = False) -> str:
    """One line of JSON, with control characters escaped so that `safe` leaves it unchanged."""
    text = json.dumps(msgspec.to_builtins(value, enc_hook=str), ensure_ascii=ascii_only)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def write(stream: TextIO, text: str, style: Style = "plain") -> None:
    text = safe(text)
    if style != "plain" and is_styled(stream):
        text = f"\x1b[{_STYLES[style]}m{text}\x1b[0m"
    _draft.above(stream, text)


def out(text: str = "", style: Style = "plain") -> None:
    write(sys.stdout, f"{text}\n", style)


def out_json(value: object) -> None:
    out(as_json(value, ascii_only=sys.stdout.encoding.lower() != "utf-8"))


def note(text: str, style: Style = "dim") -> None:
    """Print a line to standard error."""
    write(sys.stderr, f"{text}\n", style)


def progress(text: str) -> None:
    """Print a status line. At a terminal it replaces the last one, and empty text clears it."""
    if sys.stderr.isatty():
        sys.stderr.write(f"\r{' ' * 60}\r")
        write(sys.stderr, one_line(text, 60))
    elif text:
        note(text)


def print_error(text: str) -> None:
    note(f"greenroom: {one_line(text)}", "red")


def explain(error: GreenroomError | OSError) -> str:
    """The error's message, with any Python call that it suggests replaced by a command."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if hint := _HINTS.get(type(error)):
        return re.sub(r"; [^;]*\w\(\)[^;]*$", "", str(error)) + f"; {hint}"
    return str(error)


def table(rows: Iterable[Sequence[object]], heading: Sequence[str] = ()) -> None:
    lines = [[one_line(str(cell)) for cell in row] for row in (heading, *rows) if row]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        cells = (c + " " * (width - _width(c)) for c, width in zip(line, widths, strict=True))
        out("  ".join(cells).rstrip(), "bold" if heading and not number else "plain")


def prepare() -> None:
    """Make the standard streams take any text, and send warnings through `note`."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if (stream := getattr(sys, name)) is None:  # it was closed before the start
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
        elif mode == "w" and isinstance(stream, TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    logging.basicConfig(handlers=[_StderrHandler()], format="%(name)s: %(message)s")


def remove_log_handler() -> None:
    """Stop sending warnings through `note`, for a command that keeps a log of its own."""
    for handler in [each for each in logging.root.handlers if isinstance(each, _StderrHandler)]:
        logging.root.removeHandler(handler)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            note(self.format(record), "yellow" if record.levelno >= logging.WARNING else "plain")
        except OSError:
            self.handleError(record)


def _width(text: str) -> int:
    return sum(0 if combining(c) else 2 if east_asian_width(c) in "WF" else 1 for c in text)
