"""Parses server-sent events, as the WHATWG HTML standard defines them. It does no I/O."""

from codecs import BOM_UTF8

from msgspec import Struct


class ServerEvent(Struct, frozen=True, gc=False):
    """The values stay UTF-8 bytes, which JSON decoders read directly."""

    data: bytes
    type: bytes = b"message"
    id: bytes = b""
    """The stream's last `id` field, which may come from an earlier event."""


class EventParser:
    """Parses one stream. An event that no blank line has ended is never returned."""

    def __init__(self) -> None:
        self._partial = bytearray()  # a line that has not ended yet
        self._at_start = True
        self._after_cr = False
        self._data = bytearray()  # each `data` line so far, with an LF after it
        self._type = self._id = b""

    @property
    def pending(self) -> int:
        """How many bytes are held for an event that has not ended."""
        return len(self._partial) + len(self._data)

    def feed_data(self, chunk: bytes) -> list[bytes]:
        """The data of the events that `feed` would return.

        It is several times faster for a run of events that are each one `data` line.
        """
        if self._at_start or self._after_cr or self._partial or self._data or self._type:
            head, blank, chunk = chunk.partition(b"\n\n")
            found = [event.data for event in self.feed(head + blank)]
        else:
            found = []
        end = chunk.rfind(b"\n\n")
        if end > 0 and chunk.startswith(b"data: ") and b"\r" not in chunk:
            lines = chunk[6:end].split(b"\n\ndata: ")
            if b"\n" not in b"".join(lines):
                found += lines
                chunk = chunk[end + 2 :]
        return found + [event.data for event in self.feed(chunk)] if chunk else found

    def feed(self, chunk: bytes) -> list[ServerEvent]:
        """Return the events that `chunk` completes. A chunk may end at any byte."""
        if not chunk:
            return []
        lines = chunk.splitlines()  # on bytes, it splits only at CR, LF and CRLF
        if self._after_cr and chunk.startswith(b"\n"):
            del lines[0]  # the second half of a CRLF
        last = chunk[-1]
        self._after_cr = last == 13
        rest = b"" if last == 10 or last == 13 else lines.pop()
        if lines and (self._partial or self._at_start):
            first = b"".join([self._partial, lines[0]])
            lines[0] = first.removeprefix(BOM_UTF8) if self._at_start else first
            self._partial, self._at_start = bytearray(), False
        self._partial += rest

        events, data = [], self._data
        for line in lines:
            if not line:
                if data:
                    events.append(ServerEvent(bytes(data[:-1]), self._type or b"message", self._id))
                    data.clear()
                self._type = b""
                continue
            name, _, value = line.partition(b":")
            value = value.removeprefix(b" ")
            if name == b"data":
                data += value
                data += b"\n"
            elif name == b"event":
                self._type = value
            elif name == b"id":
                self._id = self._id if 0 in value else value
            elif name and (event := self.other_field(name, value)):  # a comment has no name
                events.append(event)
        return events

    def other_field(self, name: bytes, value: bytes) -> ServerEvent | None:
        """Ignore `retry` and non-standard fields. A subclass may return an event for one."""
        return None
