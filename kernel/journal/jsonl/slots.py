"""Slots: the one table of the index that holds what users wrote, kept so that it can be erased.

Deleting a row from SQLite does not erase it, even with `secure_delete`: a B-tree that rebalances
leaves stale copies of rows in the unused parts of its pages, and only rewriting the whole database
gets rid of them. But a table rebalances only when a row is removed, changes size or is inserted
between others. So a slot is added at the end, is padded to a size that it keeps, and is never
removed. Its bytes then have one place in the file, and overwriting them erases them.

A slot that is no longer needed is zeroed, and listed as vacant for the next value of its size.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

SCHEMA = """
CREATE TABLE slots(slot INTEGER PRIMARY KEY, data BLOB);
CREATE TABLE vacant(size INT, slot INT, PRIMARY KEY(size, slot)) WITHOUT ROWID
"""


class Slot(NamedTuple):
    number: int
    padded: bytes

    @property
    def value(self) -> bytes:
        return self.padded.rstrip(b"\0")


def store(db: sqlite3.Connection, values: Sequence[tuple[Slot | None, bytes]]) -> list[int]:
    """Write each value over its old slot if it fits, or else to another. Returns their numbers.

    A value must not end in NUL.
    """
    numbers, writes, outgrown = [0] * len(values), [], []
    homeless: dict[int, list[int]] = defaultdict(list)
    for place, (old, value) in enumerate(values):
        if old and len(value) <= len(old.padded):
            numbers[place] = old.number
            writes.append((old.number, value.ljust(len(old.padded), b"\0")))
        else:
            outgrown += [old] if old else []
            homeless[_size_for(len(value))].append(place)
    erase(db, outgrown)
    (last,) = db.execute("SELECT coalesce(max(slot), 0) FROM slots").fetchone()
    for size, places in homeless.items():
        vacant = _take_vacant(db, size, len(places))
        for place in places:
            numbers[place] = vacant.pop() if vacant else (last := last + 1)
            writes.append((numbers[place], values[place][1].ljust(size, b"\0")))
    sql = "INSERT INTO slots VALUES (?, ?) ON CONFLICT(slot) DO UPDATE SET data = excluded.data"
    db.executemany(sql, writes)
    return numbers


def erase(db: sqlite3.Connection, slots: Iterable[Slot]) -> None:
    sizes = [(len(slot.padded), slot.number) for slot in slots]
    db.executemany("UPDATE slots SET data = zeroblob(?) WHERE slot = ?", sizes)
    db.executemany("INSERT INTO vacant VALUES (?, ?)", sizes)


def _take_vacant(db: sqlite3.Connection, size: int, count: int) -> list[int]:
    sql = "SELECT slot FROM vacant WHERE size = ? ORDER BY slot LIMIT ?"
    if taken := [slot for (slot,) in db.execute(sql, (size, count))]:
        db.execute("DELETE FROM vacant WHERE size = ? AND slot <= ?", (size, taken[-1]))
    return taken


def _size_for(length: int) -> int:
    """The next of 60, 120, 180, 240, 360, 480, 720...: just under sizes that fill a page."""
    step = 60 << max(0, (length // 60).bit_length() - 2)
    return (length // step + 1) * step
