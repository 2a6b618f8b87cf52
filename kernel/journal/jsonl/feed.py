"""The feed: every record in the order of its position, which is one order for all partitions.

Positions are cut into stretches of equal size. The index lists the sessions that have records in
each stretch, and a subscriber that is behind the backlog reads a stretch from their files.
"""

from bisect import bisect_right
from contextlib import suppress
from functools import partial
from operator import attrgetter

import msgspec
from msgspec import Struct

from greenroom.bus import Placed

from ..port import DELETED, E, partition_of
from ..record import BadRecord, Codec, Record
from .files import PAGE_BYTES, SessionFiles
from .index import Index
from .store import Store

_CACHED_STRETCHES = 3
_position = attrgetter("position")


class _Tombstone(Struct):
    partition: int = 0


async def read_feed(store: Store[E], after: int, limit: int) -> list[Placed]:
    size = store.files.stretch_bytes
    while after < (backlog := store.backlog).floor:
        floor, deletions = backlog.floor, backlog.deletions
        stretch = store.point(partial(Index.next_stretch, position=after + 1, size=size))
        if stretch is None or stretch * size > floor:
            after = floor
            continue
        start, stop = span = (stretch * size, min((stretch + 1) * size, floor + 1))
        if (found := backlog.stretches.get(span)) is None:
            deleted = {session_id for session_id, tail in backlog.tails.items() if tail.deleted}
            found = await store.query(partial(_gather, store.files, range(start, stop), deleted))
            if backlog.deletions != deletions:
                continue
            if len(backlog.stretches) >= _CACHED_STRETCHES:
                del backlog.stretches[next(iter(backlog.stretches))]
            backlog.stretches[span] = found
        first = bisect_right(found, after, key=_position)
        if first < len(found):
            return found[first : first + limit]
        after = stop - 1
    return _from_backlog(store, after, limit)


def _from_backlog(store: Store[E], after: int, limit: int) -> list[Placed]:
    backlog, codec = store.backlog, store.files.codec
    page: list[Placed] = []
    size = 0
    for at in range(bisect_right(backlog.positions, after), len(backlog.lines)):
        if len(page) >= limit or size >= PAGE_BYTES:
            break
        record = codec.parse(backlog.lines[at])
        if record.topic == DELETED:
            page.append(_place_tombstone(codec, record))
        elif (entry := backlog.tails[record.session_id].entry) is not None:
            with suppress(BadRecord):  # its session is damaged, and says so when it is read
                page.append(Placed(partition_of(entry.root), record.position, codec.event(record)))
                size += len(record.data)
    return page


def _gather(
    files: SessionFiles[E], span: range, deleted: set[str], index: Index[E]
) -> list[Placed]:
    with index.snapshot():
        runs = index.runs(span.start // files.stretch_bytes)
        tombstones = index.tombstones(span)
    found = [_place_tombstone(files.codec, Codec.parse(line)) for line in tombstones]
    for session_id, root, first_seq in runs:
        if session_id not in deleted:
            read = partial(_read_run, files, session_id, partition_of(root), first_seq, span)
            found += files.unless_unusable(session_id, read) or []
    return sorted(found, key=_position)


def _read_run(
    files: SessionFiles[E], session_id: str, partition: int, first_seq: int, span: range
) -> list[Placed]:
    found = []
    for record, event in files.sound_records(session_id, first_seq - 1):
        if record.position >= span.stop:
            break
        if record.position >= span.start:
            found.append(Placed(partition, record.position, event))
    return found


def _place_tombstone(codec: Codec, record: Record) -> Placed:
    partition = msgspec.json.decode(record.data, type=_Tombstone).partition
    return Placed(partition, record.position, codec.event(record))
