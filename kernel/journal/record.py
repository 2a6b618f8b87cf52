"""The line format: one event as one JSON object that carries its own checksum.

    {"v":1,"session_id":"a","seq":7,"at":"…","topic":"…","pos":912,"data":{…},"crc":"5f1d03aa"}

`crc` is the CRC-32 of the bytes before `,"crc"`, so a line is checked without being parsed and
fields that this version does not know are covered too. `more`, where present, says how many
further lines belong to the same decision: a decision whose last line is missing never happened.

`v` is the oldest format version that reads the record correctly. It is 2 for a built-in topic that
version 1 lacks, and for data whose `needs_version_2` is true. So in a version 1 record, any topic
outside `VERSION_1_TOPICS` is an application's, whatever names later releases take.
"""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Raw, Struct

from greenroom.bus import Event
from greenroom.bus.event import VERSION_1_TOPICS

from ..errors import JournalError
from .port import DELETED, Deleted

FORMAT_VERSION = 1
"""Of the store's layout and its commit log."""
NEWEST_VERSION = 2
"""Of a record."""

_CHECKSUM = b',"crc":"%08x"}'
_CHECKSUM_BYTES = len(_CHECKSUM % 0)
_VERSION = re.compile(rb'\{\s*"v":\s*(\d{1,9})\s*[,}]')
_RECORD_END = re.compile(rb',"crc":"[0-9a-f]{8}"\}')
_BOM = b"\xef\xbb\xbf"
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


class BadRecord(JournalError):
    """A line is not a sound record. The message gives the reason and quotes no content."""


class LongRecord(Exception):
    """A record is longer than its encoder was willing to finish at once."""


class NewerFormat(JournalError):
    """A later version of greenroom wrote this. It is not damage, and is never repaired."""


class Record(Struct, omit_defaults=True, rename={"position": "pos"}, gc=False):
    """A line's fields. Once parsed, `data` is still raw JSON: `Codec.event` gives it its type."""

    v: int
    session_id: str
    seq: int
    at: datetime
    topic: str
    position: int
    data: Raw
    turn_id: str | None = None
    more: int = 0


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Record).decode
_untyped: msgspec.json.Decoder[Any] = msgspec.json.Decoder()


def version_of(event: Event) -> int:
    """The `v` of an event's record."""
    if event.topic in VERSION_1_TOPICS:
        return 2 if getattr(event.data, "needs_version_2", False) else 1
    return 2 if event.built_in else 1


def is_built_in(version: int, topic: str) -> bool:
    return version > 1 or topic in VERSION_1_TOPICS


def seal(json_object: bytes, longest: int = 0) -> bytes:
    """Turn a JSON object into a line, with a checksum and an LF."""
    if len(json_object) > 65_536:  # copy it once, not twice
        if 0 < longest < len(json_object):
            raise LongRecord
        view = memoryview(json_object)[:-1]
        return b"".join((view, _CHECKSUM % crc32(view), b"\n"))
    body = json_object[:-1]
    return b'%b,"crc":"%08x"}\n' % (body, crc32(body))


def trim(line: bytes) -> bytes:
    """A line without its ending, or what an editor may have put around it."""
    return line.removeprefix(_BOM).strip()


def unseal(line: bytes) -> bytes:
    """The JSON object on a line. Raises `BadRecord` or `NewerFormat`."""
    line = trim(line)
    if not line.startswith(b'{"v":1,'):
        refuse_newer(line, NEWEST_VERSION)
    if line[-_CHECKSUM_BYTES:] != _CHECKSUM % crc32(line[:-_CHECKSUM_BYTES]):
        if b"\0" in line:
            raise BadRecord("it holds NUL bytes")
        if not line.startswith(b"{"):
            raise BadRecord("it is not a journal record")
        raise BadRecord("its checksum does not match")
    return line


def is_torn(line: bytes) -> bool:
    """Whether a last line without an LF is only the start of a record, as a cut-off write is."""
    return _RECORD_END.search(line) is None


def refuse_newer(json_object: bytes, newest: int = FORMAT_VERSION) -> None:
    """Raise `NewerFormat` if the object opens with a version above `newest`."""
    if (found := _VERSION.match(json_object)) and int(found[1]) > newest:
        raise NewerFormat(
            f"journal format {int(found[1])} is newer than format {newest}, "
            "which this greenroom reads; upgrade greenroom"
        )


class Codec:
    """Events to lines and back. `topics` gives each topic's data type, as `View.topics` does."""

    def __init__(self, topics: Mapping[str, type]) -> None:
        types = {**topics, DELETED: Deleted}
        self._decoders: dict[str, msgspec.json.Decoder[Any]] = {
            topic: msgspec.json.Decoder(kind) for topic, kind in types.items()
        }
        # A view that has none of the runtime's topics declares all that its store holds.
        self._shares_names = not VERSION_1_TOPICS.isdisjoint(topics.keys() - {DELETED})

    @staticmethod
    def encode(event: Event, position: int = 0, more: int = 0, longest: int = 0) -> bytes:
        """One line, LF included. Raises `JournalError` if JSON cannot hold the event."""
        plain = event.topic in VERSION_1_TOPICS and not hasattr(event.data, "needs_version_2")
        try:
            return seal(
                _encode(
                    Record(
                        1 if plain else version_of(event),  # saves a call for most events
                        event.session_id,  # type: ignore[arg-type]  # a stored event has both
                        event.seq,  # type: ignore[arg-type]
                        event.at,
                        event.topic,
                        position,
                        event.data,
                        event.turn_id,
                        more,
                    )
                ),
                longest,
            )
        except (msgspec.EncodeError, TypeError, ValueError, RecursionError) as error:
            reason = "its text holds half a surrogate pair"
            if not isinstance(error, UnicodeError):
                reason = str(error)
            raise JournalError(
                f"{event.topic!r} of session {event.session_id!r} cannot be stored: {reason}"
            ) from None

    @staticmethod
    def parse(line: bytes) -> Record:
        """Check a line and read its fields. Raises `BadRecord` or `NewerFormat`."""
        try:
            return _decode(unseal(line))
        except _UNREADABLE:
            raise BadRecord("it is not a journal record") from None

    def event(self, record: Record) -> Event:
        """The event of a parsed line. Raises `BadRecord` if its data does not fit its topic."""
        topic, built_in = record.topic, is_built_in(record.v, record.topic)
        typed = built_in or not self._shares_names
        try:
            data = (self._decoders.get(topic, _untyped) if typed else _untyped).decode(record.data)
        except _UNREADABLE:
            raise BadRecord(f"its data does not fit the topic {topic!r}") from None
        return Event(
            topic, record.session_id, record.turn_id, record.seq, record.at, data, built_in
        )

    def decode(self, line: bytes) -> Event:
        """The event on a line. Raises `BadRecord` or `NewerFormat`."""
        return self.event(self.parse(line))
