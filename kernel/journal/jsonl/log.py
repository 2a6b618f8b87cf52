"""The commit log: one write and one sync store the pending decisions of every session.

A record's position is the count of bytes logged before it, plus one. Each commit opens with a
mark, `{"v":1,"after":N}`, where N is the last position acknowledged before it. A mark therefore
cancels whatever a failed commit left above N, and confirms that everything up to N was synced: an
invalid line there is damage. Only the last commit can have been torn by a crash.
"""

import os
from contextlib import closing, suppress

import msgspec
from msgspec import Struct

from ..record import FORMAT_VERSION, BadRecord, Codec, NewerFormat, Record, seal, trim, unseal
from .disk import File
from .layout import Layout
from .reserve import is_out_of_room

_MARK = b'{"v":%d,"after":' % FORMAT_VERSION
_SMALL_COMMIT = 16 << 10


class _Mark(Struct):
    after: int


def _mark(after: int) -> bytes:
    return seal(b"%b%d}" % (_MARK, after))


def _next_segment(layout: Layout, after: int) -> str:
    """A segment is named for its first position, or the next number that keeps them in order."""
    return f"{layout.log}/{max([after, *map(_number, segments(layout))]) + 1:016d}.jsonl"


def _number(segment: str) -> int:
    return int(os.path.basename(segment)[:16])


def segments(layout: Layout) -> list[str]:
    """The log's files, oldest first."""
    return [path for path in layout.files(layout.log) if os.path.basename(path)[:16].isdigit()]


def remove_segments(layout: Layout, paths: list[str]) -> None:
    # One at a time: a power loss must not bring back a segment without those that follow it.
    for path in paths:
        layout.disk.remove(path)
        layout.disk.sync([layout.log])


class LogWriter:
    """Appends commits to the newest segment. Its methods block, and run one at a time."""

    def __init__(self, layout: Layout, padding: int) -> None:
        self._layout = layout
        self._padding = padding
        self.may_pad = True
        """False while the disk is short of room, which padding would only add to."""
        self._file: File | None = None
        self._end = self._size = 0
        self._written: list[str] = []
        self._newest = 0

    def commit(self, after: int, lines: list[bytes]) -> None:
        data = b"".join([_mark(after), *lines])
        try:
            self._commit(after, data)
        except OSError:
            # After a failed sync the kernel may call lost pages clean, so a second sync of this
            # file would prove nothing. The next commit starts another.
            if self._file is not None:
                with suppress(OSError):
                    self._file.truncate(self._end)
            self._close()
            raise
        self._end += len(data)

    def _commit(self, after: int, data: bytes) -> None:
        layout = self._layout
        if self._file is None:
            self._end = self._size = 0
            # Never a name that was tried before: a checkpoint may be about to remove that one.
            path = _next_segment(layout, max(after, self._newest))
            self._newest = _number(path)
            self._written.append(path)
            self._file = layout.disk.open(path, write=True)
            layout.disk.sync([layout.log])
        end = self._end + len(data)
        if self.may_pad and end > self._size and len(data) < _SMALL_COMMIT:
            # A sync that changes no size skips the filesystem's own journal, and is far cheaper.
            self._size = end + self._padding
            try:
                self._file.write(end, bytes(self._padding))
            except OSError:
                self._file.truncate(self._end)  # give back what room there was
        self._file.write(self._end, data)
        self._file.sync()

    def rotate(self) -> list[str]:
        """End the newest segment, and return those that were written since the last call."""
        self._close()
        written, self._written = self._written, []
        return written

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                file.close()


class Logged(Struct):
    record: Record
    line: bytes

    @property
    def end(self) -> int:
        return self.record.position + len(self.line) - 1


class LogReader:
    """Reads whole decisions out of the log. Its methods block."""

    def __init__(self, layout: Layout) -> None:
        self.segments = segments(layout)
        self.records: list[Logged] = []
        self.damage: list[tuple[str, int, str]] = []
        """The file, line and reason of each loss of acknowledged records."""
        self._layout = layout
        self._last_mark: int | None = None
        self._marked_segment = ""
        self._offset = 0
        self._read_to = _number(self.segments[0]) - 1 if self.segments else 0
        self._unsound: tuple[str, int, str] | None = None
        for path in self.segments:
            self._offset = 0
            self._read(path)

    def read_on(self) -> list[Logged]:
        """Read the records that a live writer has added to the newest segment."""
        self.records = []
        if self.segments:
            self._read(self.segments[-1])
        return self.records

    def _read(self, path: str) -> None:
        data = (self._layout.read(path, self._offset) or b"").rstrip(b"\0")
        decision: list[Logged] = []
        strays: list[Logged] = []
        offset, broken = self._offset, False
        for number, line in enumerate(data.split(b"\n")[:-1], 1):
            offset += len(line) + 1
            try:
                if (line := trim(line)).startswith(_MARK):
                    after = msgspec.json.decode(unseal(line), type=_Mark).after
                    self._on_mark(after, strays + decision)
                    self._marked_segment = path
                    decision, strays, broken = [], [], False
                elif line:
                    decision.append(Logged(Codec.parse(line), line + b"\n"))
            except BadRecord as error:
                self._unsound = self._unsound or (path, number, str(error))
                broken = True
            except NewerFormat as error:
                raise NewerFormat(f"{path}, line {number}: {error}") from None
            if broken:
                strays += decision
            elif decision and decision[-1].record.more:
                continue
            elif decision:
                self.records += decision
                self._read_to = decision[-1].end
            if not broken:
                self._offset = offset
            decision = []

    def _on_mark(self, after: int, strays: list[Logged]) -> None:
        if self._unsound and after > self._read_to:
            self.damage.append(self._unsound)
            self.records += strays  # for repair, which keeps every valid record
        while self.records and self.records[-1].record.position > after:
            self.records.pop()
        self._unsound, self._last_mark, self._read_to = None, after, after

    def restate(self) -> None:
        """Write the last commit again, since no later mark confirms that it reached the disk."""
        if (after := self._last_mark) is None:
            return
        lines = [each.line for each in self.records if each.record.position > after]
        path = _next_segment(self._layout, after)
        try:
            self._layout.write(path, [b"".join([_mark(after), *lines])])
        except OSError as error:
            if not is_out_of_room(error):
                raise
            self._rewrite_in_place(self._marked_segment)
            self._layout.write(path, [_mark(self._read_to)])
        self.segments.append(path)

    def _rewrite_in_place(self, path: str) -> None:
        """Takes no room. A sync alone would skip the pages that a failed one has called clean."""
        with closing(self._layout.disk.open(path, write=True)) as file:
            file.write(0, self._layout.read(path) or b"")
            file.sync()
        self._layout.disk.sync([self._layout.log])
