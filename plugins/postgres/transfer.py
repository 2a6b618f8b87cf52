"""Exports or imports a whole store as lines, for `greenroom.migrate`, without re-encoding them.

All of it happens in one transaction, so an interrupted copy leaves nothing behind. The server
does the sorting, and can spill to disk.
"""

from collections.abc import AsyncIterable, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec

from greenroom.kernel import JournalError
from greenroom.kernel.journal import DELETED, PARTITIONS, BadRecord, Codec, View, partition_of

from . import rows, schema
from .database import FAILURES, Connection, Database
from .lease import Lease
from .subscriptions import PostgresSubscriptions

Page = list[tuple[int, bytes]]
"""Lines with their places in one order for the whole store. A session's lines come together."""

_PAGE_BYTES = 1 << 20
_PLAN_FOR_BULK = """
set local enable_seqscan = on; set local enable_hashjoin = on; set local enable_mergejoin = on;
set local statement_timeout = 0; set local idle_in_transaction_session_timeout = 0
"""
# A folder store counts positions in bytes, and a position written into a line lengthens it.
_PLACE = """
create temporary table placed on commit drop as
select partition, position, sum(length(line) + 20) over (order by position, partition) as place,
    sum(length(line)) over (order by session, seq, position) as bytes
from events;
create index on placed (bytes); create unique index on placed (partition, position); analyze placed
"""
_PAGE = """
select place::bigint, line, bytes from placed join events using (partition, position)
where bytes > $1 and bytes <= greatest($1 + $2, (select min(bytes) from placed where bytes > $1))
order by bytes
"""
_PLACES = """
select name, coalesce(min(next.place) - 1, (select max(place) from placed), 0)::bigint
from cursors c left join lateral (
    select place from placed where partition = c.partition and position > coalesce(c.position, 0)
    order by position limit 1
) next on true group by name
"""
_ARRIVALS = """
create temporary table arrivals (
    session bytea, seq bigint, partition smallint, place bigint, key bytea, words text, line bytea
) on commit drop
"""
_SETTLE = f"""
insert into events select session, seq, partition, row_number() over (order by place, seq), key,
    string_to_array(words, ' '), line, {rows.WORDS_VERSION} from arrivals;
update partitions set position = greatest(position, (select count(*) from arrivals));
analyze events; analyze sessions
"""
_CURSOR = """
insert into cursors select $1, number, (select count(*) from arrivals where place <= $2)
from partitions
"""


class Transfer:
    """A store that nobody else writes meanwhile. Get one from `transfer`."""

    def __init__(self, label: str, lease: Lease, view: View[Any]) -> None:
        self.label = label
        self._lease = lease
        self._connection = lease.connection
        self.subscriptions = PostgresSubscriptions(
            lease.connection.fetch, range(PARTITIONS), lambda: None
        )
        self._view = view
        self._placed = False

    async def count(self) -> int:
        return int(await self._connection.fetchval("select count(*) from events"))

    async def is_empty(self) -> bool:
        statement = "select exists (select from events) or exists (select from cursors)"
        return not await self._connection.fetchval(statement)

    async def pages(self) -> AsyncIterator[Page]:
        await self._place()
        passed = 0
        while page := await self._connection.fetch(_PAGE, passed, _PAGE_BYTES):
            passed = page[-1]["bytes"]
            yield [(place, line) for place, line, _ in page]

    async def places(self) -> dict[str, int]:
        """For each subscription's key, the place up to which it has handled every line."""
        await self._place()
        return {row[0]: row[1] for row in await self._connection.fetch(_PLACES)}

    async def _place(self) -> None:
        if not self._placed:
            await self._connection.execute(_PLACE)
            self._placed = True

    async def fill(self, pages: AsyncIterable[Page], places: Mapping[str, int]) -> None:
        connection, view, codec = self._connection, self._view, Codec(self._view.topics)
        await connection.execute(_ARRIVALS)
        entry, last = None, 0
        async for page in pages:
            events, finished = list[rows.Row](), list[Any]()
            for place, line in page:
                record = codec.parse(line)
                if record.topic == DELETED:
                    partition = msgspec.json.decode(record.data).get("partition", 0)
                    events.append(rows.tombstone_row(record.seq, partition, place, line))
                    continue
                if entry is None or entry.id != record.session_id:
                    finished += [entry] if entry else []
                    entry, last = view.entry_type(id=record.session_id), 0
                view.fold(entry, event := codec.event(record))
                last = max(last, place)  # repair's placeholders may have no place of their own
                partition = partition_of(entry.root)
                events.append(rows.event_row(view, event, entry.tenant, partition, last, line))
            await connection.copy_records_to_table("arrivals", records=events)
            await self._list(finished)
        await self._list([entry] if entry else [])
        await connection.execute(_SETTLE)
        await connection.executemany(_CURSOR, places.items())

    async def _list(self, entries: list[Any]) -> None:
        columns = rows.columns([], [rows.session_row(entry, None) for entry in entries])
        await self._connection.execute(rows.COMMIT, [], self._lease.epoch, 0, *columns)


@asynccontextmanager
async def transfer(url: str, view: View[Any], *, create: bool) -> AsyncIterator[Transfer]:
    """Lock a store. Imported lines are committed if the block ends without an error."""
    database = Database(url, patience=30)
    lease = Lease(database, range(PARTITIONS), None)
    try:
        if not create:
            await _require_store(database, await database.connect())
        await lease.take()
        try:
            await lease.connection.execute(f"begin; {_PLAN_FOR_BULK}")
            yield Transfer(database.label, lease, view)
            await lease.connection.execute("commit")
        except BaseException:
            lease.connection.terminate()
            raise
        with suppress(*FAILURES):
            await lease.release()
    except FAILURES as error:
        raise database.explain(error) from None
    except BadRecord as error:
        raise JournalError(f"a record that was to be copied is damaged: {error}") from None


async def _require_store(database: Database, connection: Connection) -> None:
    try:
        if not await schema.exists(database, connection):
            raise JournalError(f"there is no store at {database.label}")
    finally:
        connection.terminate()
