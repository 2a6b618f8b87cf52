"""All output goes through here, so that no stored text can send the terminal a control code."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Sequence
from io import TextIOWrapper
from typing import Literal, TextIO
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

Style = Literal["plain", "bold", "dim", "red", "yellow", "cyan"]

_STYLES = {"bold": 1, "dim": 2, "red": 31, "yellow": 33, "cyan": 36}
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
    if style != "plain" and stream.isatty() and _wants_colour():
        text = f"\x1b[{_STYLES[style]}m{text}\x1b[0m"
    stream.write(text)
    stream.flush()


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


def _wants_colour() -> bool:
    return not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _width(text: str) -> int:
    return sum(0 if combining(c) else 2 if east_asian_width(c) in "WF" else 1 for c in text)
