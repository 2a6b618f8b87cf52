"""Session files: reading pages of them, verifying them whole, and adding to them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import Generic, TypeVar
from zlib import crc32

from msgspec import Struct, structs

from greenroom.bus import Event, Log

from ..port import DELETED, E, View
from ..record import BadRecord, Codec, NewerFormat, Record, is_torn, trim
from ..terms import indexed_words
from . import lines
from .disk import File, Stamp
from .layout import Layout
from .log import Logged

T = TypeVar("T")

PAGE_BYTES = 4 << 20
STRETCH_BYTES = 2 << 20
UNUSABLE = Stamp(-1, -1)
"""The stamp of a file that cannot be read or written. It matches none, so each use retries."""
_ATTEMPTS = 5
_log = Log(__name__)


class FileFault(Exception):
    """One session's file keeps failing while the disk works. The message names the file."""


def describe(path: str, error: OSError) -> str:
    return f"{path}: {error.strerror or error}"


class Stored(Struct, Generic[E]):
    """What is known of a session's file. Treat it as immutable."""

    entry: E
    """As of the last valid record, with `seq` 0 if there is none."""
    size: int = 0
    """The offset at which the valid records end."""
    stamp: Stamp | None = None
    """The file's stamp when this was recorded."""
    keys: dict[str, int] | None = None
    """Every key in the file, if it was verified and the result is not in the index yet."""
    runs: dict[int, int] = {}
    """Likewise, the first `seq` in each stretch of the feed."""
    reach: int = 0
    """Likewise, the highest position."""
    words: set[bytes] = set()
    """Likewise, the words to search by."""

    @property
    def exists(self) -> bool:
        return bool(self.entry.seq or self.entry.damage)

    @property
    def unusable(self) -> bool:
        """The file cannot be read or written. `entry` is then the last one known."""
        return self.stamp == UNUSABLE

    def damaged(self, damage: str) -> "Stored[E]":
        return structs.replace(self, entry=structs.replace(self.entry, damage=damage))


class SessionFiles(Generic[E]):
    """The files under `sessions/`. Every method but `blank` blocks, and may raise `OSError`."""

    def __init__(self, layout: Layout, view: View[E], stretch_bytes: int) -> None:
        self.layout = layout
        self.disk = layout.disk
        self.view = view
        self.codec = Codec(view.topics)
        self.stretch_bytes = stretch_bytes

    def blank(self, session_id: str) -> Stored[E]:
        return Stored(self.view.entry_type(id=session_id))

    def is_unchanged(self, stored: Stored[E]) -> bool:
        """Whether the file has the stamp in `stored`. If `stat` fails, it needs verifying."""
        try:
            return self.disk.stat(self.layout.session(stored.entry.id)) == stored.stamp
        except OSError:
            return False

    def isolate(
        self, path: str, work: Callable[[], T], probe: Callable[[], object] | None = None
    ) -> T:
        """Run `work` on one file, with retries, and tell that file's faults from the disk's.

        After each failure `probe` does the same kind of I/O elsewhere; by default, a read.

        Raises:
            FileFault: `work` failed every time, and `probe` never did.
            OSError: `probe` failed too.
        """
        for _ in range(_ATTEMPTS):
            try:
                return work()
            except OSError as error:
                reason = describe(path, error)
                probe() if probe else self.layout.read(self.layout.format)
        raise FileFault(reason)

    def read_pending(self, path: str) -> list[Logged]:
        """The valid records of a pending file, if it exists. Any others show later as a gap."""
        records = []
        for line in (self.layout.read(path) or b"").split(b"\n"):
            with suppress(BadRecord):
                records.append(Logged(Codec.parse(line), line + b"\n"))
        return records

    def read(self, stored: Stored[E], after: int, limit: int) -> list[Event]:
        """Up to `limit` events after `seq` `after`. `BadRecord` means that `stored` is wrong."""
        wanted = range(after + 1, min(after + limit, stored.entry.seq) + 1)
        with self._open(stored) as file:
            start = lines.seek(file, stored.size, after)
            found = lines.forwards(file, start, stored.size)
            return self.page(stored.entry.id, (line for line, _, _ in found), wanted)

    def read_back(self, stored: Stored[E], last: int, limit: int) -> list[Event]:
        """Like `read`, from `seq` `last` down."""
        wanted = range(last, max(last - limit, 0), -1)
        with self._open(stored) as file:
            end = stored.size
            if last < stored.entry.seq:
                found = lines.sound(file, lines.seek(file, end, last - 1), end)
                end = next((offset for record, offset in found if record.seq >= last), end)
            return self.page(stored.entry.id, lines.backwards(file, end), wanted)

    def _open(self, stored: Stored[E]) -> closing[File]:
        try:
            return closing(self.disk.open(self.layout.session(stored.entry.id)))
        except FileNotFoundError:
            raise BadRecord("the file is missing") from None

    def page(self, session_id: str, found: Iterable[bytes], wanted: range) -> list[Event]:
        """Decode the lines that hold `wanted`, stopping early at `PAGE_BYTES`."""
        events: list[Event] = []
        size = 0
        for line in filter(trim, found):
            record = self.codec.parse(line)
            if events or record.seq == wanted[0]:
                expect(record, session_id, wanted[len(events)])
                events.append(self.codec.event(record))
                size += len(line)
                if len(events) == len(wanted) or size >= PAGE_BYTES:
                    return events
        raise BadRecord("the file ends early")

    def sound_records(self, session_id: str, after: int) -> Iterator[tuple[Record, Event]]:
        """The valid records after `seq` `after`, pending ones included. Damage is skipped."""
        # Read first, since a merge may move them to the session's file meanwhile.
        pending = self.read_pending(self.layout.pending_file(session_id))
        try:
            for record in self._records(self.layout.session(session_id), after):
                if record.seq > after and record.session_id == session_id:
                    with suppress(BadRecord):
                        yield record, self.codec.event(record)
                        after = record.seq
        except OSError:
            if not pending:
                raise
            _log.error("journal.file_skipped", file=self.layout.session(session_id))
        for each in pending:
            if each.record.seq > after and each.record.topic != DELETED:
                with suppress(BadRecord):
                    yield each.record, self.codec.event(each.record)

    def _records(self, path: str, after: int) -> Iterator[Record]:
        if (stamp := self.disk.stat(path)) is not None:
            with suppress(FileNotFoundError), closing(self.disk.open(path)) as file:
                for record, _ in lines.sound(file, lines.seek(file, stamp.size, after), stamp.size):
                    yield record

    def unless_unusable(self, session_id: str, read: Callable[[], T]) -> T | None:
        """The result of `read`, or None and a log line if the session's file cannot be read."""
        path = self.layout.session(session_id)
        try:
            return self.isolate(path, read)
        except FileFault:
            _log.error("journal.file_skipped", file=path)
            return None

    def owner(self, path: str) -> str | None:
        """The id of the session that a file belongs to, or None if no valid record says."""
        stamp = self.disk.stat(path)
        with closing(self.disk.open(path)) as file:
            try:
                for record, _ in lines.sound(file, 0, stamp.size if stamp else 0):
                    if self.layout.session(record.session_id) == path:
                        return record.session_id
            except NewerFormat as error:
                raise NewerFormat(f"{path}: {error}") from None
        return None

    def verify(self, noted: Stored[E], through: int | None = None) -> Stored[E]:
        """Read a file from its start, to its end or to `seq` `through`, which it must reach."""
        path = self.layout.session(noted.entry.id)
        found, reached = self._scan(noted.entry.id, path, through)
        # Only the last line can be lost to an interrupted write. More than that is damage.
        short = reached < noted.entry.seq if through is None else found.entry.seq < through
        if short and found.entry.damage is None:
            lost = f"the records after seq {found.entry.seq} are missing"
            found = found.damaged(f"{path}: {lost if found.stamp else 'the file is missing'}")
        if found.entry.damage and not found.entry.seq:
            found.entry.ancestors = noted.entry.ancestors  # so that a delete still finds it
            found.entry.tenant = noted.entry.tenant
            found.entry.updated_at = noted.entry.updated_at
        return found

    def _scan(self, session_id: str, path: str, through: int | None) -> tuple[Stored[E], int]:
        """The file as it is, and the last `seq` that it has a line for, torn or not."""
        keys: dict[str, int] = {}
        found = Stored(self.view.entry_type(id=session_id), 0, self.disk.stat(path), keys)
        if found.stamp is None or through == 0:
            return found, 0
        entry, decided, reached = found.entry, 0, 0
        with closing(self.disk.open(path)) as file:
            for number, line, end, ended in lines.numbered(file, found.stamp.size):
                reached += 1
                try:
                    record = self.codec.parse(line)
                    expect(record, session_id, reached)
                    event = self.codec.event(record)
                except BadRecord as error:
                    if ended or not is_torn(line):
                        return found.damaged(f"{path}, line {number}: {error}"), reached
                    break
                except NewerFormat as error:
                    raise NewerFormat(f"{path}, line {number}: {error}") from None
                self.view.fold(entry, event)
                if (key := self.view.key(event)) is not None:
                    keys[key] = reached
                if text := self.view.text(event):
                    found.words |= indexed_words(text)
                found.runs.setdefault(record.position // self.stretch_bytes, reached)
                found.size, found.reach = end, record.position + len(line)
                if reached == through:
                    return found, reached
                if not record.more:
                    decided = reached
        if decided < entry.seq:
            found, _ = self._scan(session_id, path, decided)
        return found, reached

    def extend(self, path: str, stored: Stored[E], entry: E, data: bytes) -> Stored[E]:
        """Write `data` after the valid records, and return the state at `entry`. It does not sync.

        Bytes after those records move to `aside/`. A damaged file is only appended to, for repair.
        """
        file_size = stored.stamp.size if stored.stamp else 0
        offset = file_size if stored.entry.damage else stored.size
        with closing(self.disk.open(path, write=True)) as file:
            if offset and file.read(offset - 1, 1) != b"\n":
                data = b"\n" + data
            if offset < file_size:
                torn = b"".join(lines.chunks(file, offset, file_size))
                if not data.startswith(torn.rstrip(b"\0 \r\n")):
                    name = f"torn-{offset}-{crc32(torn):08x}"
                    kept = self.layout.set_aside(self.layout.aside_of(path), name, [torn])
                    _log.warning("journal.set_aside", session_id=entry.id, file=kept)
                file.truncate(offset)
            file.write(offset, data)
        stamp = self.disk.stat(path)
        if stored.entry.damage:
            return structs.replace(stored, stamp=stamp)
        return structs.replace(stored, entry=entry, size=offset + len(data), stamp=stamp)

    def purge(self, session_id: str) -> None:
        """Remove a session's snapshot, copies in `aside/` and file. Nothing is synced."""
        path, snapshot = self.layout.session(session_id), self.layout.snapshot(session_id)
        self.layout.remove_folder(self.layout.aside_of(path))
        for each in (snapshot, f"{snapshot}.new", f"{path}.new", path):
            self.layout.remove(each)


def expect(record: Record, session_id: str, seq: int) -> None:
    if record.session_id != session_id:
        raise BadRecord("it belongs to another session")
    if record.seq != seq:
        raise BadRecord(f"it has seq {record.seq} where {seq} should be")
