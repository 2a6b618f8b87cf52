"""The state of named subscriptions in PostgreSQL.

A state is cut into a row for each partition, so that shards write only their own part, and any
number of shards can take over. The table is made when it is first written. Earlier versions never
look at it, so the schema's version does not count it.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import asyncpg
import msgspec

from greenroom.bus.state import Span, SubscriptionState, Verdicts
from greenroom.kernel import JournalError

from .rows import cursor_key

Fetch = Callable[..., Awaitable[list[asyncpg.Record]]]

_VERDICTS = -1  # in the place of a partition
_EXISTS = "select to_regclass('subscriptions') is not null"
_CREATE = """
do $$ begin
    perform pg_advisory_xact_lock(hashtext(current_schema));
    create table if not exists subscriptions (
        name text, partition smallint, state bytea not null, primary key (name, partition)
    );
end $$
"""
_LOAD = """
select name, state from subscriptions
where name = coalesce($1, name) and partition = any($2) order by name, partition
"""
_SAVE = """
insert into subscriptions select $1, number, state
from unnest($2::smallint[], $3::bytea[]) part (number, state) left join partitions using (number)
where $4::bigint is null or epoch = $4 order by number
on conflict (name, partition) do update set state = excluded.state
where subscriptions.state <> excluded.state
"""
_DROP = "delete from subscriptions where name = $1 and partition = any($2)"


class PostgresSubscriptions:
    """See `SubscriptionStore`.

    `fence` is called before each write. It raises if writing is not allowed, and gives the epoch
    that the partitions must still have, if any.
    """

    def __init__(
        self, fetch: Fetch, partitions: Sequence[int], fence: Callable[[], int | None]
    ) -> None:
        self._fetch = fetch
        self._partitions = list(partitions)
        self._fence = fence
        self._made = False

    async def states(self) -> list[SubscriptionState]:
        found = await self._rows(None, self._partitions)
        return [_joined(rows) for _, rows in groupby(found, lambda row: row["name"])]

    async def load(self, name: str) -> SubscriptionState | None:
        found = await self._rows(cursor_key(name), self._partitions)
        return _joined(found) if found else None

    async def save(self, state: SubscriptionState) -> None:
        held, parked = _by_partition(state.held), _by_partition(state.parked)
        parts = [
            SubscriptionState(state.name, state.pattern, tuple(held[each]), tuple(parked[each]))
            for each in self._partitions
        ]
        await self._write(state.name, self._partitions, parts, self._fence())

    async def load_verdicts(self, name: str) -> Verdicts:
        found = await self._rows(cursor_key(name), [_VERDICTS])
        verdicts: Verdicts = _decode(found[0], Verdicts) if found else {}
        return verdicts

    async def save_verdicts(self, name: str, verdicts: Verdicts) -> None:
        self._fence()
        await self._write(name, [_VERDICTS], [verdicts], None)

    async def drop(self, name: str) -> None:
        self._fence()
        if await self._exists():
            await self._fetch(_DROP, cursor_key(name), [_VERDICTS, *self._partitions])

    async def _exists(self) -> bool:
        self._made = self._made or any(row[0] for row in await self._fetch(_EXISTS))
        return self._made

    async def _rows(self, key: str | None, partitions: list[int]) -> list[asyncpg.Record]:
        return await self._fetch(_LOAD, key, partitions) if await self._exists() else []

    async def _write(
        self, name: str, partitions: list[int], parts: Sequence[object], epoch: int | None
    ) -> None:
        if not await self._exists():
            await self._fetch(_CREATE)
        encoded = [msgspec.json.encode(part) for part in parts]
        await self._fetch(_SAVE, cursor_key(name), partitions, encoded, epoch)


def _by_partition(spans: Iterable[Span]) -> defaultdict[int, list[Span]]:
    found = defaultdict[int, list[Span]](list)
    for span in spans:
        found[span.partition].append(span)
    return found


def _joined(rows: Iterable[asyncpg.Record]) -> SubscriptionState:
    parts = [_decode(row, SubscriptionState) for row in rows]
    held = tuple(span for part in parts for span in part.held)
    parked = tuple(span for part in parts for span in part.parked)
    return SubscriptionState(parts[0].name, parts[0].pattern, held, parked)


def _decode(row: asyncpg.Record, kind: Any) -> Any:
    try:
        return msgspec.json.decode(row["state"], type=kind)
    except msgspec.DecodeError:
        raise JournalError(
            f"the row {row['name']!r} of `subscriptions` is damaged; drop that subscription"
        ) from None
