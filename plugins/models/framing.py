"""Splits a response body into payloads, whatever the boundaries of its network chunks."""

from codecs import BOM_UTF8
from collections.abc import Sequence
from typing import Protocol

from greenroom.bus.sse import EventParser, ServerEvent


class Framing(Protocol):
    @property
    def pending(self) -> int:
        """How many bytes are held for a payload that has not ended."""

    def feed(self, data: bytes) -> Sequence[bytes]:
        """Return the payloads that these bytes complete."""

    def end(self) -> Sequence[bytes]:
        """Return the payloads that remain when the body ends."""


class Lines:
    """A payload on each line, as in newline-delimited JSON."""

    def __init__(self) -> None:
        self._partial = bytearray()

    @property
    def pending(self) -> int:
        return len(self._partial)

    def feed(self, data: bytes) -> Sequence[bytes]:
        *lines, rest = data.split(b"\n")
        if lines and self._partial:
            lines[0] = b"".join([self._partial, lines[0]])
            self._partial.clear()
        self._partial += rest
        return [line for line in lines if line.strip()]

    def end(self) -> Sequence[bytes]:
        return self.feed(b"\n")


class _ParserWithErrors(EventParser):
    def other_field(self, name: bytes, value: bytes) -> ServerEvent | None:
        """Older llama.cpp reports a failure in a non-standard `error` field."""
        return ServerEvent(b'{"error":%b}' % value) if name == b"error" else None


class ServerSentEvents:
    """The data of each event. It also accepts a plain JSON body, and no final blank line."""

    def __init__(self) -> None:
        self._parser = _ParserWithErrors()
        self._body: bytearray | None = bytearray()  # until an event shows that it is not plain JSON

    @property
    def pending(self) -> int:
        return self._parser.pending if self._body is None else len(self._body)

    def feed(self, data: bytes) -> Sequence[bytes]:
        events = self._parser.feed_data(data)
        if events:
            self._body = None
        elif self._body is not None:
            self._body += data
        return [*filter(None, map(bytes.strip, events))]

    def end(self) -> Sequence[bytes]:
        payloads = self.feed(b"\n\n")
        whole = bytes(self._body or b"").removeprefix(BOM_UTF8).strip()
        return [whole] if whole.startswith(b"{") else payloads
