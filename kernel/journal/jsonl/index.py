"""The SQLite index: one row a session, and its keys, tags, words and feed positions.

All of it is derived from the session files. An `Index` is one connection, and its methods block.

A deletion must erase a session at a cost in proportion to it. So entries and words are kept only
in `slots`, and other tables hold ids, numbers and digests. That rules out an inverted index, which
mixes the words of all sessions: a session has a list of its distinct words, and a search reads
those lists, latest first, until it has enough.
"""

import hashlib
import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from typing import Any, Generic, NamedTuple

import msgspec

from ..port import AT_ONCE, E, Query, short_hash
from ..terms import indexed_words
from . import listing, slots
from .disk import Disk, Stamp
from .files import UNUSABLE, Stored
from .listing import MICROSECOND, micros, tags_of, tenant_code
from .slots import Slot

SCHEMA_VERSION = 2
_SCHEMA = f"""
CREATE TABLE meta_2(name TEXT PRIMARY KEY, value) WITHOUT ROWID;
CREATE TABLE sessions(
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, hash TEXT, root TEXT, parent TEXT,
    tenant INT, seq INT, archived INT, flagged INT, updated INT, wake INT,
    size INT, file_size INT, modified INT, entry INT, words INT);
CREATE INDEX by_time ON sessions(updated, id);
CREATE INDEX by_parent ON sessions(parent, archived, updated, id);
CREATE INDEX by_tenant ON sessions(tenant, updated, id) WHERE tenant != 0;
CREATE INDEX by_hash ON sessions(hash);
CREATE INDEX by_root ON sessions(root) WHERE root IS NOT NULL;
CREATE INDEX by_flag ON sessions(updated, id) WHERE flagged;
CREATE INDEX by_wake ON sessions(wake, id) WHERE wake IS NOT NULL;
CREATE TABLE keys(session INT, key BLOB, seq INT, PRIMARY KEY(session, key)) WITHOUT ROWID;
CREATE TABLE tags(tag INT, tenant INT, session INT, PRIMARY KEY(tag, tenant, session))
    WITHOUT ROWID;
CREATE TABLE older_words(session INT, slot INT, PRIMARY KEY(session, slot)) WITHOUT ROWID;
CREATE TABLE runs(stretch INT, session INT, seq INT, PRIMARY KEY(stretch, session)) WITHOUT ROWID;
CREATE INDEX runs_by_session ON runs(session);
CREATE TABLE tombstones(position INTEGER PRIMARY KEY, line BLOB);
{slots.SCHEMA}
"""
# `meta_2` is named for the version, so that to any other version the index reads as missing.
# `entry` is a slot with a salt and then JSON. Keys are digested with that salt, so erasing it makes
# any stale copy of them meaningless. `words` is the slot that a session's new words are added to,
# each between spaces. When it is full it joins `older_words`.
_SALT_BYTES = 16
_WORDS_BYTES = 7600
_WORDS_IN_SQL = 8
_BATCH = 500

_CHANGING = [
    "seq",
    "archived",
    "flagged",
    "updated",
    "wake",
    "size",
    "file_size",
    "modified",
    "entry",
    "words",
]
_PUT = f"""
INSERT INTO sessions VALUES ({", ".join("?" * (len(_CHANGING) + 6))}) ON CONFLICT(number) DO UPDATE
SET {", ".join(f"{column} = excluded.{column}" for column in _CHANGING)}"""
_WITH_ENTRY = "sessions JOIN slots ON slot = entry"
_OLDER_WORDS = "older_words JOIN slots USING (slot) WHERE session"


class Update(NamedTuple):
    """A session's file as it now is, with the keys, runs and texts of the records just added."""

    stored: Stored[Any]
    keys: Mapping[str, int] = {}
    runs: Mapping[int, int] = {}
    texts: Sequence[str] = ()


class _Row(NamedTuple):
    """Where a session is in the index. A new one has no slots yet."""

    number: int
    entry: Slot | None = None
    words: Slot | None = None


def is_corruption(error: BaseException) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Index(Generic[E]):
    def __init__(
        self, connection: sqlite3.Connection, entry_type: type[E], *, memory_uri: str | None = None
    ) -> None:
        self._db = connection
        self._decode = msgspec.json.Decoder(entry_type).decode
        self.memory_uri = memory_uri
        """Set if the index is in memory, and not in the store's file."""

    def _entry(self, padded: bytes) -> E:
        return self._decode(padded[_SALT_BYTES:].rstrip(b"\0"))

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def writing(self, disk: Disk) -> Iterator[None]:
        """A transaction, durable on `disk` once the block ends."""
        self._db.execute("BEGIN IMMEDIATE")
        try:
            yield
            self._db.commit() if self.memory_uri else disk.commit(self._db)
        finally:
            self._db.rollback()

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        self._db.execute("BEGIN")
        try:
            yield
        finally:
            self._db.rollback()

    def _value(self, sql: str, *arguments: object) -> Any:
        rows = self._db.execute(sql, arguments).fetchall()
        return rows[0][0] if rows else None

    def create(self) -> None:
        for statement in _SCHEMA.split(";"):
            self._db.execute(statement)

    def meta(self, name: str) -> Any:
        return self._value("SELECT value FROM meta_2 WHERE name = ?", name)

    def note(self, **values: int | str) -> None:
        self._db.executemany("REPLACE INTO meta_2 VALUES (?, ?)", values.items())

    def is_intact(self) -> bool:
        with suppress(sqlite3.DatabaseError):
            return bool(self._value("PRAGMA quick_check(1)") == "ok")
        return False

    def get(self, session_id: str) -> Stored[E] | None:
        sql = f"SELECT data, size, file_size, modified FROM {_WITH_ENTRY} WHERE id = ?"
        for entry, size, file_size, modified in self._db.execute(sql, (session_id,)).fetchall():
            stamp = None if file_size is None else Stamp(file_size, modified)
            return Stored(self._entry(entry), size, stamp)
        return None

    def find(self, session_id: str, key: str) -> int | None:
        sql = f"SELECT number, substr(data, 1, {_SALT_BYTES}) FROM {_WITH_ENTRY} WHERE id = ?"
        for number, salt in self._db.execute(sql, (session_id,)).fetchall():
            sql = "SELECT seq FROM keys WHERE session = ? AND key = ?"
            seq: int | None = self._value(sql, number, _key_digest(salt, key))
            return seq
        return None

    def descendants(self, root: str) -> list[E]:
        rows = self._db.execute(f"SELECT data FROM {_WITH_ENTRY} WHERE root = ?", (root,))
        return [self._entry(entry) for (entry,) in rows]

    def extents(self) -> Iterator[tuple[str, int, bool]]:
        """Each session's id, its last `seq`, and whether its records were undamaged."""
        sql = f"SELECT id, seq, file_size, substr(data, {_SALT_BYTES + 1}) FROM {_WITH_ENTRY}"
        for session_id, seq, file_size, entry in self._db.execute(sql):
            damage = msgspec.json.decode(entry.rstrip(b"\0")).get("damage")
            yield session_id, seq, damage is None or file_size == UNUSABLE.size

    def entries(
        self, query: Query, leave_out: Collection[str], words: Collection[bytes] = ()
    ) -> list[E]:
        """The latest entries that match `query`, of the sessions that hold all of `words`."""
        longest = sorted(words, key=len, reverse=True)[:_WORDS_IN_SQL]
        holds = [listing.holds(word) for word in longest]
        found: list[E] = []
        with (
            self.snapshot(),
            closing(self._db.execute(*listing.select(self._db, query, holds))) as rows,
        ):
            while len(found) < query.limit and (row := rows.fetchone()):
                entry = self._entry(self._value("SELECT data FROM slots WHERE slot = ?", row[0]))
                if entry.id in leave_out or not query.matches(entry):
                    continue
                if len(words) == len(longest) or self.words(entry.id).issuperset(words):
                    found.append(entry)
        return found

    def words(self, session_id: str) -> set[bytes]:
        sql = f"""SELECT data FROM sessions JOIN slots ON slot = words WHERE id = :id UNION ALL
                  SELECT data FROM {_OLDER_WORDS} = (SELECT number FROM sessions WHERE id = :id)"""
        lists = self._db.execute(sql, {"id": session_id})
        return {word for (padded,) in lists for word in padded.rstrip(b"\0").split()}

    def due(
        self, after: tuple[datetime, str], limit: int, leave_out: Collection[str]
    ) -> list[tuple[datetime, str]]:
        sql = """SELECT wake, id FROM sessions WHERE wake IS NOT NULL AND (wake, id) > (?, ?)
                 ORDER BY wake, id"""
        found: list[tuple[datetime, str]] = []
        with closing(self._db.execute(sql, (micros(after[0]), after[1]))) as rows:
            while len(found) < limit and (row := rows.fetchone()):
                if row[1] not in leave_out:
                    found.append((AT_ONCE + row[0] * MICROSECOND, row[1]))
        return found

    def put(self, updates: Sequence[Update]) -> None:
        for start in range(0, len(updates), _BATCH):
            self._put(updates[start : start + _BATCH])

    def _put(self, updates: Sequence[Update]) -> None:
        db = self._db
        known = self._rows([update.stored.entry.id for update in updates])
        last = self._value("SELECT max(number) FROM sessions") or 0
        rows, entries = [], []
        keys: list[tuple[int, bytes, int]] = []
        runs: list[tuple[int, int, int]] = []
        tags: list[tuple[int, int, int]] = []
        for stored, new_keys, new_runs, _ in updates:
            row = known.get(stored.entry.id) or _Row(last := last + 1)
            if row.entry and stored.keys is not None:
                self._forget(row)
                row = _Row(row.number)
            salt = row.entry.padded[:_SALT_BYTES] if row.entry else os.urandom(_SALT_BYTES)
            entry = salt + msgspec.json.encode(stored.entry)
            rows.append(row)
            entries.append((row.entry, entry))
            all_keys = {**(stored.keys or {}), **new_keys}
            keys += [(row.number, _key_digest(salt, key), seq) for key, seq in all_keys.items()]
            runs += [(at, row.number, seq) for at, seq in {**new_runs, **stored.runs}.items()]
            old = self._entry(row.entry.padded) if row.entry else None
            if not old or (old.metadata, old.facets) != (
                stored.entry.metadata,
                stored.entry.facets,
            ):
                self._untag(row)
                tags += self._tags(row.number, entry)
        places = zip(slots.store(db, entries), self._add_words(rows, updates), strict=True)
        db.executemany(_PUT, map(_columns, rows, updates, places))
        db.executemany("REPLACE INTO keys VALUES (?, ?, ?)", keys)
        db.executemany("REPLACE INTO tags VALUES (?, ?, ?)", tags)
        db.executemany(
            """INSERT INTO runs VALUES (?, ?, ?)
               ON CONFLICT DO UPDATE SET seq = excluded.seq WHERE excluded.seq < seq""",
            runs,
        )

    def _add_words(self, rows: list[_Row], updates: Sequence[Update]) -> list[int | None]:
        """Add each update's words to its session's. Returns each session's slot for new words."""
        newest = {row.number: row.words.number for row in rows if row.words}
        lists: list[tuple[Slot | None, bytes]] = []
        owners: list[int] = []
        for row, update in zip(rows, updates, strict=True):
            old, held = row.words, row.words.value if row.words else b" "
            words = indexed_words(" ".join(update.texts))
            words.update(update.stored.words)
            if words := words.difference(held.split()):
                for part in _parts(b"%b%b " % (held, b" ".join(words))):
                    lists.append((old, part))
                    owners.append(row.number)
                    old = None
        placed = list(zip(owners, slots.store(self._db, lists), strict=True))
        newest.update(placed)
        older = [(owner, slot) for owner, slot in placed if slot != newest[owner]]
        self._db.executemany("INSERT INTO older_words VALUES (?, ?)", older)
        return [newest.get(row.number) for row in rows]

    def _rows(self, session_ids: Sequence[str]) -> dict[str, _Row]:
        sql = f"""SELECT id, number, entry, e.data, words, w.data FROM sessions
                  JOIN slots e ON e.slot = entry LEFT JOIN slots w ON w.slot = words
                  WHERE id IN ({", ".join("?" * len(session_ids))})"""
        return {
            row[0]: _Row(row[1], Slot(*row[2:4]), Slot(*row[4:]) if row[4] else None)
            for row in self._db.execute(sql, session_ids)
        }

    def _tags(self, number: int, padded: bytes) -> list[tuple[int, int, int]]:
        entry = self._entry(padded)
        return [(tag, tenant_code(entry.tenant), number) for tag in tags_of(entry)]

    def _untag(self, row: _Row) -> None:
        if row.entry:
            sql = "DELETE FROM tags WHERE tag = ? AND tenant = ? AND session = ?"
            self._db.executemany(sql, self._tags(row.number, row.entry.padded))

    def _forget(self, row: _Row) -> None:
        """Erase all of a session but its runs."""
        db, number = self._db, (row.number,)
        self._untag(row)
        older = db.execute(f"SELECT slot, data FROM {_OLDER_WORDS} = ?", number).fetchall()
        slots.erase(db, filter(None, [row.entry, row.words, *map(Slot._make, older)]))
        db.execute("DELETE FROM older_words WHERE session = ?", number)
        db.execute("DELETE FROM keys WHERE session = ?", number)
        db.execute("DELETE FROM sessions WHERE number = ?", number)

    def remove(self, session_ids: Iterable[str]) -> None:
        for session_id in session_ids:
            for row in self._rows([session_id]).values():
                self._forget(row)
                self._db.execute("DELETE FROM runs WHERE session = ?", (row.number,))

    def scrub(self) -> None:
        """Write erased slots over their old selves, and empty the write-ahead log of its copies."""
        if self._value("PRAGMA wal_checkpoint(TRUNCATE)"):
            raise sqlite3.OperationalError("another program is holding the index open for reading")

    def add_tombstones(self, tombstones: Iterable[tuple[int, bytes]]) -> None:
        self._db.executemany("REPLACE INTO tombstones VALUES (?, ?)", tombstones)

    def next_stretch(self, position: int, size: int) -> int | None:
        """The first stretch that may hold `position` or a later one."""
        run = self._value("SELECT min(stretch) FROM runs WHERE stretch >= ?", position // size)
        sql = "SELECT min(position) / ? FROM tombstones WHERE position >= ?"
        stretches = [run, self._value(sql, size, position)]
        return min((each for each in stretches if each is not None), default=None)

    def runs(self, stretch: int) -> list[tuple[str, str, int]]:
        """The id, root and first `seq` of each session with records in a stretch."""
        sql = """SELECT id, coalesce(root, id), runs.seq FROM runs JOIN sessions ON number = session
                 WHERE stretch = ?"""
        return self._db.execute(sql, (stretch,)).fetchall()

    def tombstones(self, positions: range) -> list[bytes]:
        sql = "SELECT line FROM tombstones WHERE position >= ? AND position < ?"
        return [line for (line,) in self._db.execute(sql, (positions.start, positions.stop))]


def _key_digest(salt: bytes, key: str) -> bytes:
    return hashlib.blake2b(key.encode(), digest_size=16, salt=salt).digest()


def _parts(words: bytes) -> Iterator[bytes]:
    """Cut a list of words into lists that fit a slot. Each starts and ends with a space."""
    start = 0
    while start < len(words) - 1:
        end = words.rindex(b" ", start, start + _WORDS_BYTES)
        yield words[start : end + 1]
        start = end


def _columns(row: _Row, update: Update, places: tuple[int, int | None]) -> tuple[object, ...]:
    stored, entry = update.stored, update.stored.entry
    return (
        row.number,
        entry.id,
        None if row.entry else short_hash(entry.id),
        entry.root if entry.ancestors else None,
        entry.parent,
        tenant_code(entry.tenant),
        entry.seq,
        int(entry.archived),
        int(entry.flagged),
        micros(entry.updated_at),
        entry.wake_at and micros(entry.wake_at),
        stored.size,
        *(stored.stamp or (None, None)),
        *places,
    )
