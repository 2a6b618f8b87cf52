"""The SQLite index: one row a session, and its keys, words and feed positions.

All of it is derived from the session files. An `Index` is one connection, and its methods block.
"""

import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Any, Generic, NamedTuple

import msgspec

from ..port import AT_ONCE, E, Query, short_hash
from .disk import Disk, Stamp
from .files import UNUSABLE, Stored

SCHEMA_VERSION = 1
_SCHEMA = """
CREATE TABLE meta(name TEXT PRIMARY KEY, value) WITHOUT ROWID;
CREATE TABLE sessions(
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, hash TEXT, root TEXT, parent TEXT,
    searched INT NOT NULL DEFAULT 0, seq INT, archived INT, flagged INT, updated INT, wake INT,
    size INT, file_size INT, modified INT, entry BLOB);
CREATE INDEX by_time ON sessions(updated, id);
CREATE INDEX by_parent ON sessions(parent, archived, updated, id);
CREATE INDEX by_hash ON sessions(hash);
CREATE INDEX by_root ON sessions(root) WHERE root IS NOT NULL;
CREATE INDEX by_flag ON sessions(updated, id) WHERE flagged;
CREATE INDEX by_wake ON sessions(wake, id) WHERE wake IS NOT NULL;
CREATE INDEX unsearched ON sessions(number) WHERE searched < seq;
CREATE TABLE keys(session INT, key TEXT, seq INT, PRIMARY KEY(session, key)) WITHOUT ROWID;
CREATE TABLE runs(stretch INT, session INT, seq INT, PRIMARY KEY(stretch, session)) WITHOUT ROWID;
CREATE TABLE tombstones(position INTEGER PRIMARY KEY, line BLOB);
CREATE VIRTUAL TABLE words USING fts5(text, tokenize='ascii', detail=none, columnsize=0)
"""
# A row of `words` holds the distinct words of some events. Its rowid is the session's number in
# the upper half, and the last of those events' seq in the lower.

_CHANGING = ("seq", "archived", "flagged", "updated", "wake", "size", "file_size", "modified")
_PUT = f"""
INSERT INTO sessions(id, hash, root, parent, {", ".join(_CHANGING)}, entry)
VALUES ({", ".join("?" * (len(_CHANGING) + 5))}) ON CONFLICT(id) DO UPDATE
SET {", ".join(f"{column} = excluded.{column}" for column in (*_CHANGING, "entry"))}"""
_NUMBER = "(SELECT number FROM sessions WHERE id = ?)"
_LAST_CHARACTER = "\U0010ffff"
_SEQS = (1 << 32) - 1
_MICROSECOND = timedelta(microseconds=1)


class Update(NamedTuple):
    """A session's file as it now is, with the keys and runs of the records just added."""

    stored: Stored[Any]
    keys: Mapping[str, int] = {}
    runs: Mapping[int, int] = {}


class Searched(NamedTuple):
    """How far a session's words are indexed: to `searched`, of `seq`."""

    id: str
    number: int
    searched: int
    seq: int


def is_corruption(error: BaseException) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _micros(time: datetime) -> int:
    return ((time if time.tzinfo else time.replace(tzinfo=UTC)) - AT_ONCE) // _MICROSECOND


class Index(Generic[E]):
    def __init__(self, connection: sqlite3.Connection, entry_type: type[E]) -> None:
        self._db = connection
        self._decode = msgspec.json.Decoder(entry_type).decode

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def writing(self, disk: Disk | None) -> Iterator[None]:
        """A transaction, durable on `disk` once the block ends."""
        self._db.execute("BEGIN IMMEDIATE")
        try:
            yield
            disk.commit(self._db) if disk else self._db.commit()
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
        return self._value("SELECT value FROM meta WHERE name = ?", name)

    def note(self, **values: int | str) -> None:
        self._db.executemany("REPLACE INTO meta VALUES (?, ?)", values.items())

    def is_intact(self) -> bool:
        with suppress(sqlite3.DatabaseError):
            return bool(self._value("PRAGMA quick_check(1)") == "ok")
        return False

    def get(self, session_id: str) -> Stored[E] | None:
        sql = "SELECT entry, size, file_size, modified FROM sessions WHERE id = ?"
        for entry, size, file_size, modified in self._db.execute(sql, (session_id,)).fetchall():
            stamp = None if file_size is None else Stamp(file_size, modified)
            return Stored(self._decode(entry), size, stamp)
        return None

    def find(self, session_id: str, key: str) -> int | None:
        sql = f"SELECT seq FROM keys WHERE session = {_NUMBER} AND key = ?"
        seq: int | None = self._value(sql, session_id, key)
        return seq

    def descendants(self, root: str) -> list[E]:
        rows = self._db.execute("SELECT entry FROM sessions WHERE root = ?", (root,))
        return [self._decode(entry) for (entry,) in rows]

    def extents(self) -> Iterator[tuple[str, int, bool]]:
        """Each session's id, its last `seq`, and whether its records were undamaged."""
        sql = "SELECT id, seq, file_size, entry FROM sessions"
        for session_id, seq, file_size, entry in self._db.execute(sql):
            damage = msgspec.json.decode(entry).get("damage")
            yield session_id, seq, damage is None or file_size == UNUSABLE.size

    def entries(self, query: Query, leave_out: Collection[str]) -> list[E]:
        """SQL narrows the rows by the indexed columns, and `Query.matches` filters the rest."""
        where, arguments = _narrow(query)
        narrow = query.prefix or query.root is not None
        order = "+updated DESC, +id DESC" if narrow else "updated DESC, id DESC"
        sql = f"SELECT entry FROM sessions WHERE {where} ORDER BY {order}"
        return self._first(query, sql, arguments, leave_out)

    def numbered(self, numbers: Collection[int], limit: int, leave_out: Collection[str]) -> list[E]:
        sql = """SELECT entry FROM sessions WHERE number IN (SELECT value FROM json_each(?))
                 ORDER BY +updated DESC, +id DESC"""
        return self._first(Query(limit=limit), sql, [str(list(numbers))], leave_out)

    def _first(
        self, query: Query, sql: str, arguments: Sequence[object], leave_out: Collection[str]
    ) -> list[E]:
        found: list[E] = []
        with closing(self._db.execute(sql, arguments)) as rows:
            while len(found) < query.limit and (row := rows.fetchone()):
                entry = self._decode(row[0])
                if entry.id not in leave_out and query.matches(entry):
                    found.append(entry)
        return found

    def due(
        self, after: tuple[datetime, str], limit: int, leave_out: Collection[str]
    ) -> list[tuple[datetime, str]]:
        sql = """SELECT wake, id FROM sessions WHERE wake IS NOT NULL AND (wake, id) > (?, ?)
                 ORDER BY wake, id"""
        found: list[tuple[datetime, str]] = []
        with closing(self._db.execute(sql, (_micros(after[0]), after[1]))) as rows:
            while len(found) < limit and (row := rows.fetchone()):
                if row[1] not in leave_out:
                    found.append((AT_ONCE + row[0] * _MICROSECOND, row[1]))
        return found

    def put(self, updates: Sequence[Update]) -> None:
        db = self._db
        db.executemany(_PUT, (_row(update.stored) for update in updates))
        keys: list[tuple[str, str, int]] = []
        runs: list[tuple[int, str, int]] = []
        for stored, new_keys, new_runs in updates:
            session_id = stored.entry.id
            if stored.keys is not None:
                self._forget_contents(session_id)
                sql = "UPDATE sessions SET searched = 0, root = ?, parent = ? WHERE id = ?"
                db.execute(sql, (*_family(stored), session_id))
            keys += [(session_id, *each) for each in {**(stored.keys or {}), **new_keys}.items()]
            runs += [(at, session_id, seq) for at, seq in {**new_runs, **stored.runs}.items()]
        db.executemany(f"REPLACE INTO keys VALUES ({_NUMBER}, ?, ?)", keys)
        db.executemany(
            f"""INSERT INTO runs VALUES (?, {_NUMBER}, ?)
                ON CONFLICT DO UPDATE SET seq = excluded.seq WHERE excluded.seq < seq""",
            runs,
        )

    def _forget_contents(self, session_id: str) -> int | None:
        if (found := self.searched(session_id)) is None:
            return None
        self._db.execute("DELETE FROM keys WHERE session = ?", (found.number,))
        if found.searched:
            first = found.number << 32
            self._db.execute(
                "DELETE FROM words WHERE rowid BETWEEN ? AND ?", (first, first + _SEQS)
            )
        return found.number

    def remove(self, session_ids: Iterable[str]) -> None:
        numbers = str([number for each in session_ids if (number := self._forget_contents(each))])
        chosen = "IN (SELECT value FROM json_each(?))"
        self._db.execute(f"DELETE FROM runs WHERE session {chosen}", (numbers,))
        self._db.execute(f"DELETE FROM sessions WHERE number {chosen}", (numbers,))

    def scrub(self, disk: Disk) -> None:
        """Leave no trace of removed rows, by rewriting the whole database.

        `secure_delete` is not enough: FTS5 keeps deleted words until a merge, and a B-tree that
        rebalances leaves stale copies of rows in the unused parts of its pages.
        """
        with self.writing(disk):
            self._db.execute("INSERT INTO words(words) VALUES ('optimize')")
        self._db.execute("VACUUM")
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

    def searched(self, session_id: str) -> Searched | None:
        sql = "SELECT id, number, searched, seq FROM sessions WHERE id = ?"
        return next(map(Searched._make, self._db.execute(sql, (session_id,)).fetchall()), None)

    def unsearched(self, limit: int = -1) -> list[Searched]:
        sql = "SELECT id, number, searched, seq FROM sessions WHERE searched < seq LIMIT ?"
        return [Searched(*row) for row in self._db.execute(sql, (limit,))]

    def add_words(self, session: Searched, through: int, words: Collection[str]) -> None:
        if words:
            row = (session.number << 32 | through, " ".join(words))
            self._db.execute("INSERT INTO words(rowid, text) VALUES (?, ?)", row)
        sql = "UPDATE sessions SET searched = ? WHERE number = ?"
        self._db.execute(sql, (through, session.number))

    def holders(self, word: str) -> set[int]:
        """The numbers of the sessions whose indexed words include this one."""
        sql = "SELECT json_group_array(DISTINCT rowid >> 32) FROM words WHERE words MATCH ?"
        return msgspec.json.decode(self._value(sql, f'"{word}"'), type=set[int])


def _family(stored: Stored[Any]) -> tuple[str | None, str | None]:
    ancestors = stored.entry.ancestors
    return (ancestors[0], ancestors[-1]) if ancestors else (None, None)


def _row(stored: Stored[Any]) -> tuple[object, ...]:
    entry = stored.entry
    return (
        entry.id,
        short_hash(entry.id),
        *_family(stored),
        entry.seq,
        int(entry.archived),
        int(entry.flagged),
        _micros(entry.updated_at),
        entry.wake_at and _micros(entry.wake_at),
        stored.size,
        *(stored.stamp or (None, None)),
        msgspec.json.encode(entry),
    )


def _narrow(query: Query) -> tuple[str, list[object]]:
    """A WHERE clause. A `+` keeps SQLite from an index that would make it sort every session."""
    terms: list[tuple[str, Sequence[object]]] = [("1", ())]
    selective = query.prefix or query.root is not None or query.flagged
    if query.parent is not None:
        terms.append(("parent = ?", [query.parent]))
    if query.top_level:
        by_time = selective or query.archived is None
        terms.append(("+parent IS NULL" if by_time else "parent IS NULL", ()))
    if query.archived is not None:
        terms.append(("archived = ?", [query.archived]))
    if query.flagged:
        terms.append(("flagged", ()))
    if query.root is not None:
        terms.append(("(id = ? OR root = ?)", [query.root] * 2))
    if query.prefix:
        span = [query.prefix, query.prefix + _LAST_CHARACTER * 2]
        terms.append(("(id BETWEEN ? AND ? OR hash BETWEEN ? AND ?)", span * 2))
    if query.before:
        terms.append(("(updated, id) < (?, ?)", [_micros(query.before[0]), query.before[1]]))
    return " AND ".join(sql for sql, _ in terms), [each for _, some in terms for each in some]
