"""The commit path. One task takes all that is queued, and stores it with one statement.

A partition has one writer, whose commits follow one another. So its positions become visible in
rising order, however the commits of different writers overtake each other.

When the connection breaks under a commit, no append is answered until the server has said whether
the commit's last event is stored. Only `close` ends that wait.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import takewhile
from typing import Any, Generic

import asyncpg
import msgspec
from msgspec import Struct

from greenroom.bus import Event, Log, failure_fields
from greenroom.kernel import JournalError, SessionNotFound, StoreLocked
from greenroom.kernel.journal import DELETED, Codec, Deleted, View

from . import rows
from .batch import Batch, E, not_ours
from .database import FAILURES, RETRY_SECONDS, Database, broke_the_connection
from .lease import Lease

_log = Log(__name__)

_CACHED_ENTRIES = 20_000
_MOST_APPENDS, _MOST_BYTES = 2048, 16 << 20
_QUIET_ITERATIONS, _LONGEST_WAIT, _FULL_BATCH = 4, 24, 64
_MANY_EVENTS, _MANY_BYTES = 2048, 512 << 10  # more are prepared on a thread
_CLOSING_SECONDS = 5.0

_LOAD = "select entry from sessions where id = any($1)"
_WAS_STORED = (
    "select exists (select from events where partition = $1 and position = $2 and line = $3)"
)
_TREE = """
with recursive tree as (
    select id, seq, partition from sessions where id = $1
    union all select s.id, s.seq, s.partition from sessions s join tree on s.parent = tree.id
) select * from tree
"""
_DELETE = f"""
with {rows.FENCE},
purged as (delete from events where session = any($4) and (select held from verdict)),
unlisted as (delete from sessions where id = any($4) and (select held from verdict)),
inserted as (
    insert into events (partition, seq, position, line)
    select $1[1], * from unnest($5::bigint[], $6::bigint[], $7::bytea[])
    where (select held from verdict)
) select held from verdict
"""


class _Request(Struct):
    session_id: str
    events: Sequence[Event]
    done: asyncio.Future[Any]
    queued_at: float
    delete_at: datetime | None = None


class _NotStored(Exception):
    """The attempt stored nothing, and can be retried."""


class Committer(Generic[E]):
    def __init__(
        self,
        database: Database,
        lease: Lease,
        view: View[E],
        position: int,
        on_sync: Callable[[float], None],
    ) -> None:
        self._database = database
        self._lease = lease
        self._view = view
        self._position = position
        self._on_sync = on_sync
        self._owned = frozenset(lease.partitions)
        self._decode = msgspec.json.Decoder(view.entry_type).decode
        self._loop = asyncio.get_running_loop()
        self._queue: list[_Request] = []
        self._wakeup = asyncio.Event()
        self._closing = False
        self.cache: OrderedDict[str, E] = OrderedDict()
        """Acknowledged entries of our own partitions, least recently written first."""
        self.in_flight: asyncio.Event | None = None
        """Exists while the server may show an unacknowledged commit, and is set when that ends."""
        self.displaced = asyncio.Event()
        self._watch_connection()
        self._task = asyncio.create_task(self._run())

    def submit(
        self, session_id: str, events: Sequence[Event], delete_at: datetime | None = None
    ) -> asyncio.Future[Any]:
        done = self._loop.create_future()
        self._queue.append(_Request(session_id, events, done, self._loop.time(), delete_at))
        self._wakeup.set()
        return done

    def refusal(self) -> StoreLocked:
        return StoreLocked(f"another process has taken over the store {self._database.label}")

    async def close(self) -> None:
        self._closing = True
        self._wakeup.set()
        while not self._task.done():
            waiting = len(self._queue)
            await asyncio.wait([self._task], timeout=_CLOSING_SECONDS)
            if len(self._queue) == waiting:
                self._task.cancel()
        unsure = f"the store {self._database.label} was closed before it confirmed the write"
        self._settle(len(self._queue), error=JournalError(unsure))
        with suppress(*FAILURES):
            await self._lease.release()

    async def _run(self) -> None:
        while self._queue or not self._closing:
            self._wakeup.clear()
            if self.displaced.is_set():
                self._settle(len(self._queue), error=self.refusal())
            elif self._lease.connection.is_closed() or self._queue:
                await self._step()
                continue
            if not self._closing:
                await self._wakeup.wait()

    async def _step(self) -> None:
        """Requests stay in the queue until they are answered, so any attempt can be retried."""
        if self._lease.connection.is_closed():
            await self._reconnect()
            return
        await self._gather()
        appends = list(takewhile(lambda each: each.events, self._queue[:_MOST_APPENDS]))
        try:
            await (self._append(appends) if appends else self._delete(self._queue[0]))
        except _NotStored:
            self._expire()
        except Exception as error:
            if broke_the_connection(error):
                self._lease.connection.terminate()
                self._expire()
            else:
                _log.error("journal.commit_failed", **failure_fields(error))
                failure = f"{self._database.explain(error)}; a retry with the same key is safe"
                self._settle(len(appends) or 1, error=JournalError(failure))
        finally:
            if self.in_flight:
                self.in_flight.set()
                self.in_flight = None

    async def _gather(self) -> None:
        """Wait while appends keep coming: a loop iteration costs far less than a commit."""
        quiet = 0
        for _ in range(_LONGEST_WAIT):
            queued = len(self._queue)
            if quiet == _QUIET_ITERATIONS or queued >= _FULL_BATCH:
                return
            await asyncio.sleep(0)
            quiet = quiet + 1 if len(self._queue) == queued else 0

    async def _append(self, requests: list[_Request]) -> None:
        batch = Batch(self._view, await self._load(requests), self._owned, self._next_position())
        refusals: dict[int, Exception] = {}
        refused: dict[str, Exception] = {}
        for count, request in enumerate(requests, 1):
            if (session_id := request.session_id) not in refused:
                try:
                    if len(request.events) > _MANY_EVENTS:  # a fork or an import
                        await asyncio.to_thread(batch.add, session_id, request.events)
                    else:
                        batch.add(session_id, request.events)
                except Exception as error:
                    refused[session_id] = error
            if session_id in refused:
                refusals[count] = refused[session_id]
            if batch.size >= _MOST_BYTES:
                break
        if batch.size:
            is_large = batch.size > _MANY_BYTES
            events = await asyncio.to_thread(batch.events) if is_large else batch.events()
            columns = rows.columns(events, batch.sessions())
            await self._commit(rows.COMMIT, batch.partitions, events[-1], *columns)
        cache = self.cache
        for session_id, entry in batch.entries.items():
            cache[session_id] = entry
            cache.move_to_end(session_id)
        while len(cache) > _CACHED_ENTRIES:
            cache.popitem(last=False)
        self._settle(count, refusals)

    async def _load(self, requests: list[_Request]) -> dict[str, E]:
        """The entries of these sessions, and of the parents of the new ones."""
        wanted = {request.session_id for request in requests}
        for request in requests:
            if request.events[0].seq == 1:
                with suppress(Exception):  # the batch raises it again, and refuses the append
                    self._view.fold(new := self._view.entry_type(id=""), request.events[0])
                    wanted.update(new.ancestors[-1:])
        found = {name: entry for name in wanted if (entry := self.cache.get(name))}
        if missing := [rows.raw(name) for name in wanted if name not in found]:
            for row in await self._fetch(_LOAD, missing):
                entry = self._decode(row[0])
                found[entry.id] = entry
        return found

    async def _delete(self, request: _Request) -> None:
        assert request.delete_at
        if not (tree := await self._fetch(_TREE, rows.raw(request.session_id))):
            self._settle(1, error=SessionNotFound.named(request.session_id))
            return
        if (partition := tree[0]["partition"]) not in self._owned:
            self._settle(1, error=not_ours(request.session_id))
            return
        tombstones, inserted = [], []
        for position, (name, seq, _) in enumerate(tree, self._next_position() + 1):
            event = Event(DELETED, name.decode(), None, seq + 1, request.delete_at, Deleted())
            stored = msgspec.structs.replace(event, data={"partition": partition})
            tombstones.append(event)
            inserted.append((seq + 1, position, Codec.encode(stored, position)))
        last = rows.tombstone_row(inserted[-1][0], partition, *inserted[-1][1:])
        names = [row["id"] for row in tree]
        await self._commit(_DELETE, [partition], last, names, *zip(*inserted, strict=True))
        for event in tombstones:
            self.cache.pop(str(event.session_id), None)
        self._settle(1, result=tombstones)

    def _next_position(self) -> int:
        """Positions follow the clock, so that the events of several writers mix in time order."""
        return max(self._position, time.time_ns() // 1000)

    async def _commit(
        self, statement: str, partitions: Iterable[int], last: rows.Row, *arguments: object
    ) -> None:
        """Return once it is stored. Anything raised means that it is not, and never will be."""
        _, _, partition, self._position, _, _, line = last
        fence = (sorted(partitions), self._lease.epoch, self._position)
        self.in_flight, started = asyncio.Event(), self._loop.time()
        try:
            if not (stored := (await self._fetch(statement, *fence, *arguments))[0][0]):
                self._mark_displaced()
        except (asyncpg.UniqueViolationError, asyncpg.DeadlockDetectedError) as error:
            # Another writer made the same id at the same moment. The next attempt will see it.
            if getattr(error, "constraint_name", None) == "events_pkey":
                raise
            self.cache.clear()
            await asyncio.sleep(RETRY_SECONDS / 10)
            stored = False
        except Exception as error:
            if not broke_the_connection(error):
                raise
            stored = await self._was_stored(partition, self._position, line)
        if not stored:
            raise _NotStored
        self._on_sync(self._loop.time() - started)

    async def _was_stored(self, partition: int, position: int, line: bytes) -> bool:
        while True:
            try:
                await self._renew()
                return bool((await self._fetch(_WAS_STORED, partition, position, line))[0][0])
            except (*FAILURES, JournalError):
                await asyncio.sleep(RETRY_SECONDS)

    async def _reconnect(self) -> None:
        """Reconnect even with nothing queued, so that no other runtime finds the store unlocked."""
        try:
            await self._renew()
        except (*FAILURES, JournalError):
            self._expire()
            await asyncio.sleep(RETRY_SECONDS)

    async def _renew(self) -> None:
        async with asyncio.timeout(self._database.patience):
            held = await self._lease.renew()
        if held:
            _log.warning("journal.reconnected", store=self._database.label)
            self._watch_connection()
        else:
            self._mark_displaced()

    def _watch_connection(self) -> None:
        self._lease.connection.add_termination_listener(lambda _: self._wakeup.set())

    def _mark_displaced(self) -> None:
        _log.error("journal.displaced", store=self._database.label)
        self.cache.clear()
        self.displaced.set()

    async def _fetch(self, statement: str, *arguments: object) -> list[asyncpg.Record]:
        connection = self._lease.connection
        # The driver's own timeout would wait for the silent server to confirm a cancellation.
        timer = self._loop.call_later(self._database.patience, connection.terminate)
        try:
            return await connection.fetch(statement, *arguments)
        finally:
            timer.cancel()

    def _expire(self) -> None:
        oldest = self._loop.time() - self._database.patience
        if count := sum(request.queued_at < oldest for request in self._queue):
            failure = (
                f"the store {self._database.label} could not be written for "
                f"{self._database.patience:g} s; a retry with the same key is safe"
            )
            self._settle(count, error=JournalError(failure))

    def _settle(
        self,
        count: int,
        refusals: dict[int, Exception] | None = None,
        *,
        error: Exception | None = None,
        result: object = None,
    ) -> None:
        """Answer the first `count` requests. A failed append fails that session's later ones."""
        answered, self._queue = self._queue[:count], self._queue[count:]
        failed: dict[str, Exception] = {}
        for number, request in enumerate(answered, 1):
            if failure := error or (refusals.get(number) if refusals else None):
                if request.events:
                    failed[request.session_id] = failure
                _fail(request, failure)
            elif not request.done.done():
                request.done.set_result(result)
        if failed:
            waiting, self._queue = self._queue, []
            for request in waiting:
                if request.events and request.session_id in failed:
                    _fail(request, failed[request.session_id])
                else:
                    self._queue.append(request)


def _fail(request: _Request, error: Exception) -> None:
    if not request.done.done():
        request.done.set_exception(error)
