"""`PostgresJournal`: the `Journal` port, with every read as one statement."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import copy
from datetime import datetime
from typing import Generic

import asyncpg
import msgspec
from msgspec.structs import replace

from greenroom.bus import Cursor, Event, InvalidArgument, Placed, RuntimeStopped
from greenroom.kernel import JournalError, SessionDamaged
from greenroom.kernel.journal import PARTITIONS, BadRecord, Codec, Query, View, wanted_words

from . import listing, rows, schema
from .batch import E
from .commit import Committer
from .database import FAILURES, Database
from .keys import PostgresKeys
from .lease import Lease
from .reindex import reindex
from .rows import raw
from .subscriptions import PostgresSubscriptions

_PAGE_BYTES = 4 << 20
_ANY_SEQ = 2**62
_SIFTED_AT_ONCE = 2000

_PAGE = f"""
select seq, line from (
    select seq, line, sum(length(line)) over (order by seq {{0}}) - length(line) as earlier
    from events where session = $1 and seq {{1}} $2 order by seq {{0}} limit $3
) page where earlier < {_PAGE_BYTES}
"""
_BACKWARDS = _PAGE.format("desc", "<")
_FORWARDS = f"""{_PAGE.format("asc", ">")}
union all select 0, null from sessions where id = $1 and seq > $2  -- its last events are missing
    and not exists (select from events where session = $1 and seq > $2)
"""
_SEARCH = """
select entry from sessions where not hidden and id in (
    select session from unnest($1::text[]) word, lateral (
        select distinct session from events where words @> array[word collate "C"]
    ) holders group by session having count(*) = cardinality($1)
) order by updated_at desc, id desc limit $2
"""
_SEARCH_A_TENANT = f"""
select entry from sessions where not hidden and tenant = $3 and id in (
    select session from unnest($1::text[]) word, lateral (
        select distinct session from events where words @> array[word collate "C", $4]
    ) holders group by session having count(*) = cardinality($1)
) order by {schema.TENANT_TIME} desc, id desc limit $2
"""
_DUE = """
select wake_at, id from sessions
where wake_at is not null and (wake_at, id) > ($1, $2) and partition = any($3)
order by wake_at, id limit $4
"""
_FEED = f"""
select partition, position, line from (
    select partition, position, line,
        sum(length(line)) over (order by position, partition) - length(line) as earlier
    from (
        select next.* from unnest($1::smallint[], $2::bigint[]) place (number, handled), lateral (
            select partition, position from events
            where partition = number and position > handled order by position limit $3
        ) next order by position, partition limit $3
    ) page join events using (partition, position)
) sized where earlier < {_PAGE_BYTES} order by position, partition
"""
_SAVE_SNAPSHOT = """
insert into snapshots select id, $3 from sessions join partitions on number = partition
where id = $1 and seq >= $2 and epoch = $4 for key share of sessions
on conflict (session) do update set state = excluded.state
"""
_SAVE_CURSOR = """
insert into cursors select $1, number, handled
from unnest($2::smallint[], $3::bigint[]) place (number, handled) join partitions using (number)
where epoch = coalesce($4, epoch) order by number
on conflict (name, partition) do update set position = excluded.position
where cursors.position is distinct from excluded.position
"""


class PostgresJournal(Generic[E]):
    """See `Journal`. It makes its tables in the schema `greenroom`, or in the URL's `?schema=`.

    Args:
        read_only: Take no lease and write nothing.
        partitions: Those to write; all of them unless given. Timers, the feed and cursors then
            cover only these. With none, it stores no events, and follows the whole feed.
        writer: A name under which this writer displaces a live one of the same name.
        patience: For how many seconds a call waits for an unreachable server.

    Raises:
        InvalidArgument: The URL, a partition number or `patience` is not valid.
    """

    def __init__(
        self,
        url: str,
        view: View[E],
        *,
        read_only: bool = False,
        partitions: Iterable[int] | None = None,
        writer: str | None = None,
        patience: float = 30.0,
    ) -> None:
        everything = range(PARTITIONS)
        owned = sorted(set(everything if partitions is None else partitions))
        if not all(each in everything for each in owned):
            raise InvalidArgument(f"partitions are numbered from 0 to {PARTITIONS - 1}")
        if not patience > 0:
            raise InvalidArgument(f"patience must be above zero, not {patience}")
        self.on_sync: Callable[[float], None] | None = None
        self.store_id = ""
        """Set by `open`: an id that is unique to this store, whichever URL reaches it."""
        self._database = Database(url, patience)
        self._view = view
        self._read_only = read_only
        self._owned = [] if read_only else owned
        self._followed = owned or list(everything)
        self._lease = Lease(self._database, self._owned, writer)
        self.subscriptions = PostgresSubscriptions(self._fetch, self._followed, self._fence)
        self.signing_keys = PostgresKeys(self._database)
        self._codec = Codec(view.topics)
        self._decode_entry = msgspec.json.Decoder(view.entry_type).decode
        self._committer: Committer[E] | None = None
        self._up_to_date = False
        """Whether the tables have this release's columns. A reader cannot add them."""
        self._open = False
        self._closing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        if self._open:
            return
        database = self._database
        try:
            await self._find_store()
            await database.open()
            if self._owned:
                await reindex(database, self._view, self._owned)
                position = await self._lease.take()
                self._committer = Committer(
                    database, self._lease, self._view, position, self._synced
                )
        except BaseException as error:
            database.close()
            if isinstance(error, FAILURES):
                raise database.explain(error) from None
            raise
        self._open = True

    async def _find_store(self) -> None:
        connection = await self._database.connect()
        try:
            if not self._read_only:
                await schema.create(self._database, connection)
            if await schema.exists(self._database, connection):
                self.store_id = await connection.fetchval("select id::text from store")
                self._up_to_date = not await schema.lacking(self._database, connection)
        finally:
            connection.terminate()

    async def close(self) -> None:
        async def finish() -> None:
            if self._committer:
                await self._committer.close()
            self._database.close()

        if self._open:
            self._open, self._closing = False, asyncio.create_task(finish())
        if self._closing and not self._closing.done():
            await asyncio.shield(self._closing)

    async def displaced(self) -> None:
        """Return when another writer has taken the partitions. Calls then raise `StoreLocked`."""
        await (self._committer or self._writer()).displaced.wait()

    def _synced(self, seconds: float) -> None:
        if self.on_sync is not None:
            asyncio.get_running_loop().call_soon(self.on_sync, seconds)

    def _check_open(self, *, writing: bool = False) -> None:
        if not self._open:
            raise RuntimeStopped("the store is closed")
        if self._committer and self._committer.displaced.is_set():
            raise self._committer.refusal()
        if writing and self._read_only:
            raise JournalError(f"the store {self._database.label} was opened read-only")

    def _writer(self) -> Committer[E]:
        self._check_open(writing=True)
        if self._committer is None:
            raise JournalError(f"no partition of the store {self._database.label} was taken")
        return self._committer

    async def _fetch(self, statement: str, *arguments: object) -> list[asyncpg.Record]:
        self._check_open()
        if not self.store_id:  # a reader came before the first writer
            with suppress(*FAILURES):
                await self._find_store()
            if not self.store_id:
                return []
        found = await self._database.fetch(statement, *arguments)
        if found and self._committer and (commit := self._committer.in_flight):
            try:
                async with asyncio.timeout(self._database.patience):
                    await commit.wait()  # the server shows a commit before it confirms it
            except TimeoutError as error:
                raise self._database.explain(error) from None
        return found

    def append(self, events: Sequence[Event]) -> asyncio.Future[None]:
        try:
            return self._writer().submit(str(events[0].session_id), events)
        except (RuntimeStopped, JournalError) as error:
            refused: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            refused.set_exception(error)
            return refused

    async def delete(
        self,
        session_id: str,
        at: datetime,
        on_commit: Callable[[list[Event]], None] | None = None,
    ) -> list[Event]:
        tombstones: list[Event] = await self._writer().submit(session_id, (), at)
        if on_commit:
            on_commit(tombstones)
        return tombstones

    async def read(self, session_id: str, *, after: int = 0, limit: int = 512) -> list[Event]:
        if (entry := self._cached(session_id)) and after >= entry.seq:
            return []
        page = await self._fetch(_FORWARDS, raw(session_id), min(after, _ANY_SEQ), limit)
        return self._events(session_id, page, max(after, 0) + 1, 1)

    async def read_back(
        self, session_id: str, *, before: int | None = None, limit: int = 512
    ) -> list[Event]:
        end = _ANY_SEQ if before is None else min(before, _ANY_SEQ)
        page = await self._fetch(_BACKWARDS, raw(session_id), end, limit)
        return self._events(session_id, page, page[0][0], -1) if page else []

    def _events(
        self, session_id: str, page: list[asyncpg.Record], first: int, step: int
    ) -> list[Event]:
        events: list[Event] = []
        for seq, line in page:
            wanted = first + step * len(events)
            try:
                if seq != wanted:
                    raise BadRecord("it is missing")
                events.append(self._codec.decode(line))
            except BadRecord as error:
                if events:
                    break
                raise SessionDamaged(
                    f"session {session_id!r} is damaged (seq {wanted}: {error}); restore its rows "
                    "from a backup, or delete it"
                ) from None
        return events

    def _cached(self, session_id: str) -> E | None:
        self._check_open()
        return self._committer.cache.get(session_id) if self._committer else None

    async def entry(self, session_id: str) -> E | None:
        if entry := self._cached(session_id):
            return copy(entry)
        found = await self._entries("select entry from sessions where id = $1", raw(session_id))
        return copy(self._cached(session_id)) or (found[0] if found else None)

    async def entries(self, query: Query) -> list[E]:
        if not query.facets and query.tenant is None:
            return await self._listed(query)
        if not self._up_to_date:
            self._check_open()
            with suppress(*FAILURES):  # a writer may have come since
                await self._find_store()
        wider = query if self._up_to_date else replace(query, tenant=None, facets={})
        found: list[E] = []
        while page := await self._listed(wider):
            found += filter(query.matches, page)
            if len(found) >= query.limit or len(page) < wider.limit:
                break
            wider = replace(wider, before=(page[-1].updated_at, page[-1].id), limit=_SIFTED_AT_ONCE)
        return found[: query.limit]

    async def _listed(self, query: Query) -> list[E]:
        statement, arguments = listing.select(query)
        return await self._entries(statement, *arguments)

    async def search(self, text: str, limit: int, tenant: str | None = None) -> list[E]:
        words = [word.decode() for word in wanted_words(text)]
        if tenant is None:
            return await self._entries(_SEARCH, words, limit)
        marks = rows.tenant_key(tenant), rows.tenant_word(tenant)
        return await self._entries(_SEARCH_A_TENANT, words, limit, *marks)

    async def _entries(self, statement: str, *arguments: object) -> list[E]:
        found = await self._fetch(statement, *arguments)
        try:
            return [self._decode_entry(row[0]) for row in found]
        except msgspec.DecodeError:
            raise JournalError(
                f"a row of `sessions` in {self._database.label} is damaged"
            ) from None

    async def find(self, session_id: str, key: str) -> int | None:
        found = await self._fetch(
            "select seq from events where session = $1 and key = $2 order by seq desc limit 1",
            raw(session_id),
            rows.digest(raw(key)),
        )
        return int(found[0][0]) if found else None

    async def due(self, after: tuple[datetime, str], limit: int) -> list[tuple[datetime, str]]:
        found = await self._fetch(_DUE, after[0], raw(after[1]), self._owned, limit)
        return [(wake_at, name.decode()) for wake_at, name in found]

    async def load_snapshot(self, session_id: str) -> bytes | None:
        found = await self._fetch("select state from snapshots where session = $1", raw(session_id))
        return bytes(found[0][0]) if found else None

    async def save_snapshot(self, session_id: str, seq: int, snapshot: bytes) -> None:
        self._writer()
        await self._fetch(_SAVE_SNAPSHOT, raw(session_id), seq, snapshot, self._lease.epoch)

    async def feed_end(self) -> Cursor:
        statement = "select number, position from partitions where number = any($1)"
        return {row[0]: row[1] for row in await self._fetch(statement, self._followed)}

    async def feed_after(self, cursor: Cursor, limit: int) -> list[Placed]:
        cursor, page = dict(cursor), list[Placed]()
        while not page:
            handled = [cursor.get(partition, 0) for partition in self._followed]
            if not (found := await self._fetch(_FEED, self._followed, handled, limit)):
                break
            for partition, position, line in found:
                cursor[partition] = position
                with suppress(BadRecord):  # its session is damaged, and says so when it is read
                    page.append(Placed(partition, position, self._codec.decode(line)))
        return page

    async def load_cursor(self, name: str) -> Cursor | None:
        statement = (
            "select partition, position from cursors where name = $1 and partition = any($2)"
        )
        found = await self._fetch(statement, rows.cursor_key(name), self._followed)
        return {row[0]: row[1] for row in found if row[1] is not None} if found else None

    def _fence(self) -> int | None:
        self._check_open(writing=True)
        return self._lease.epoch if self._owned else None

    async def save_cursor(self, name: str, cursor: Cursor) -> None:
        handled = [cursor.get(partition) for partition in self._followed]
        epoch = self._fence()
        await self._fetch(_SAVE_CURSOR, rows.cursor_key(name), self._followed, handled, epoch)

    async def drop_cursor(self, name: str) -> None:
        self._check_open(writing=True)
        statement = "delete from cursors where name = $1 and partition = any($2)"
        await self._fetch(statement, rows.cursor_key(name), self._followed)
