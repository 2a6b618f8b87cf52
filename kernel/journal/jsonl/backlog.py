"""The backlog: acknowledged records that are in the log, but not yet in the files and the index.

Reads combine it with those. It is all that the store keeps in memory, and a checkpoint empties
it, so memory use depends on the write rate and not on the number of sessions.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Generic

from msgspec import Struct

from greenroom.bus import Placed

from ..port import DELETED, E
from ..record import BadRecord, Record
from .files import SessionFiles, Stored, expect
from .log import Logged

_TAIL_BYTES = 1024


class Tail(Struct, Generic[E]):
    """The state of a session's file, and the records that are not in it yet."""

    stored: Stored[E]
    base: int
    """The `seq` before `lines`. The file ends before it only if it is damaged."""
    entry: E | None
    """As of the last acknowledged record; None if by then there is no session."""
    head: E | None
    """As of the last record given to the committer."""
    lines: list[bytes] = []
    positions: list[int] = []
    keys: dict[str, int] = {}
    texts: list[str] = []
    """What `View.text` gave for `lines`."""
    deleting: bool = False
    """Its tombstone is queued, but not yet synced."""
    deleted: bool = False
    """Its tombstone is acknowledged. The id stays taken until the purge is done."""
    being_written: bool = False

    @classmethod
    def of(cls, stored: Stored[E]) -> "Tail[E]":
        entry = stored.entry if stored.exists else None
        return cls(stored, stored.entry.seq, entry, entry)

    @property
    def visible(self) -> E | None:
        """The entry that readers get. For a damaged session, that is the file's."""
        return self.stored.entry if self.stored.entry.damage and self.entry else self.entry

    @property
    def pending(self) -> bool:
        return self.deleting or self.head is not self.entry


class Cut(Struct, Generic[E]):
    """The backlog at one moment, which is what a checkpoint stores."""

    end: int
    highest: int
    weight: int
    tails: dict[str, Tail[E]]
    tombstones: list[tuple[int, bytes]]


class Backlog(Generic[E]):
    def __init__(self, floor: int) -> None:
        self.floor = floor
        """Positions up to here are in the files."""
        self.end = floor
        """Positions up to here are acknowledged."""
        self.highest = floor
        """Positions up to here are taken."""
        self.weight = 0
        """Roughly, the bytes that a checkpoint would free."""
        self.tails: dict[str, Tail[E]] = {}
        self.lines: list[bytes] = []
        self.positions: list[int] = []
        self.tombstones: list[tuple[int, bytes]] = []
        self.deletions = 0
        self.stretches: dict[tuple[int, int], list[Placed]] = {}
        """The feed's cache, which lives here so that a deletion empties it."""

    def add(
        self,
        tail: Tail[E],
        entry: E | None,
        lines: list[bytes],
        positions: list[int],
        keys: dict[str, int] | None,
        texts: Sequence[str],
    ) -> None:
        """Add synced records, after which the session is at `entry`. None means a tombstone."""
        self.lines += lines
        self.positions += positions
        tail.entry = entry
        if entry is None:
            tail.deleting, tail.deleted = False, True
            tail.lines, tail.positions, tail.keys, tail.texts = [], [], {}, []
            self.tombstones.append((positions[0], lines[0]))
            self.deletions += 1
            self.stretches.clear()
            return
        if not tail.lines:
            self.weight += _TAIL_BYTES
        tail.lines += lines
        tail.positions += positions
        tail.texts += texts
        if keys:
            tail.keys.update(keys)

    def advance(self, end: int) -> None:
        """Record that everything in the log up to position `end` has been added."""
        self.weight += end - self.end
        self.end = end

    def replay(
        self, files: SessionFiles[E], records: list[Logged], bases: Mapping[str, Stored[E]]
    ) -> None:
        """Add records read from the log. `bases` describes each session's file before them."""
        deleted = {each.record.session_id for each in records if each.record.topic == DELETED}
        for logged in records:
            record, session_id = logged.record, logged.record.session_id
            if (tail := self.tails.get(session_id)) is None or not (tail.lines or tail.deleted):
                tail = self.tails[session_id] = Tail.of(bases[session_id])
                if tail.stored.entry.damage or tail.stored.unusable:
                    tail.base = record.seq - 1
            if record.topic == DELETED:
                tail.head, keys, text = None, None, None
            elif session_id in deleted or tail.deleted or record.seq <= tail.base:
                continue  # in a copy of a running store, files can be newer than the log
            else:
                tail.head, keys, text = _fold(files, tail, record)
            self.add(
                tail, tail.head, [logged.line], [record.position], keys, [text] if text else ()
            )
        if records:
            self.advance(records[-1].end)
        self.highest = max([self.highest, self.end, *(stored.reach for stored in bases.values())])

    def adopt(self, stored: Stored[E]) -> Tail[E]:
        """Record the result of verifying a file. The next checkpoint writes it to the index."""
        tail = self.tails.get(stored.entry.id)
        if tail is not None and (tail.lines or tail.pending or tail.deleted):
            tail.stored = stored
        else:
            tail = self.tails[stored.entry.id] = Tail.of(stored)
        self.highest = max(self.highest, stored.reach)
        self.weight += _TAIL_BYTES
        return tail

    def frozen(self) -> dict[str, Tail[E]]:
        """A copy of the tails, for a thread to read while the originals change."""
        tails = {}
        for session_id, tail in self.tails.items():
            tails[session_id] = frozen = copy(tail)
            frozen.lines, frozen.positions = tail.lines.copy(), tail.positions.copy()
            frozen.keys, frozen.texts = tail.keys.copy(), tail.texts.copy()
        return tails

    def cut(self) -> Cut[E]:
        for tail in self.tails.values():
            tail.being_written = bool(tail.lines)
        return Cut(self.end, self.highest, self.weight, self.frozen(), self.tombstones.copy())

    def trim(self, cut: Cut[E], written: Mapping[str, Stored[E]]) -> None:
        """Drop what a checkpoint has stored."""
        for session_id, was in cut.tails.items():
            tail = self.tails[session_id]
            if tail.deleted:
                continue
            count = len(was.lines)
            del tail.lines[:count], tail.positions[:count], tail.texts[: len(was.texts)]
            if not tail.lines and not tail.pending:
                del self.tails[session_id]
                continue
            tail.base += count
            tail.keys = {key: seq for key, seq in tail.keys.items() if seq > tail.base}
            tail.stored = written.get(session_id, tail.stored)
        count = bisect_right(self.positions, cut.end)
        del self.lines[:count], self.positions[:count], self.tombstones[: len(cut.tombstones)]
        self.floor = cut.end
        self.weight -= cut.weight

    def entries(self) -> dict[str, E | None]:
        """The sessions whose rows in the index are out of date, and what they should say."""
        return {session_id: tail.visible for session_id, tail in self.tails.items()}


def _fold(
    files: SessionFiles[E], tail: Tail[E], record: Record
) -> tuple[E, dict[str, int], str | None]:
    """The entry after a logged record, its keys and its text. A misfit damages only its session."""
    entry = copy(tail.entry or tail.stored.entry)
    try:
        expect(record, entry.id, tail.base + len(tail.lines) + 1)
        event = files.codec.event(record)
    except BadRecord as error:
        tail.stored = tail.stored.damaged(f"{files.layout.log}, seq {record.seq}: {error}")
        return entry, {}, None
    files.view.fold(entry, event)
    key = files.view.key(event)
    return entry, {} if key is None else {key: record.seq}, files.view.text(event)
