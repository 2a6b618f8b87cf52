"""An open store: the files, the index and the backlog, and looking a session up in them.

State changes only on the event loop, and blocking work gets immutable values or copies. The one
exception is a point look-up, a `stat` and a row by its key, which is done on the loop because it
costs less than switching to a thread.
"""

import asyncio
import sqlite3
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from contextvars import Context
from functools import partial
from typing import Any, Generic, Literal, TypeVar

import msgspec

from greenroom.bus import RuntimeStopped

from ...errors import JournalError
from ..port import E
from . import pending
from .backlog import Backlog, Tail
from .files import SessionFiles, Stored
from .index import Index, is_corruption
from .reserve import Reserve

T = TypeVar("T")

FAILURES = (OSError, sqlite3.Error, msgspec.DecodeError, UnicodeEncodeError)

Lane = Literal["list", "filter", "search"]
"""Each kind of query has a connection of its own, so that a slow one holds up no other kind."""
_LANES: tuple[Lane, ...] = ("list", "filter", "search")
READERS = 1 + len(_LANES)


class Store(Generic[E]):
    backlog: Backlog[E]
    index: Index[E]
    """For blocking work under `writing`."""
    _queries: dict[Lane, Index[E]]
    _lookups: Index[E]

    def __init__(self, files: SessionFiles[E], reserve: Reserve) -> None:
        self.files = files
        self.reserve = reserve
        self.layout = files.layout
        self.disk = files.disk
        self.writing = asyncio.Lock()
        """Held to change or verify session files, and to use `index`."""
        self.saving_snapshot = asyncio.Lock()
        self.saving_cursor = asyncio.Lock()
        self.writable = False
        self.index_damaged = False
        self.on_adopt: Callable[[], None] = lambda: None
        self._querying = {lane: asyncio.Lock() for lane in _LANES}
        self._connections: list[Index[E]] = []
        self._jobs: set[asyncio.Future[Any]] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._released = False

    async def attach(self, backlog: Backlog[E], connections: list[Index[E]]) -> None:
        """Start to use a backlog, the matching index, and `READERS` more connections to it."""
        old = connections
        try:
            async with AsyncExitStack() as held:
                for lock in self._querying.values():
                    await held.enter_async_context(lock)
                old, self._connections = self._connections, connections
                self.index, self._lookups, *others = connections
                self._queries = dict(zip(_LANES, others, strict=True))
                self.backlog = backlog
        finally:
            for each in old:
                each.close()

    async def release(self, last_work: Callable[[], None]) -> None:
        """Wait for blocking work and refuse more; then close the index and do `last_work`."""

        def finish() -> None:
            for each in reversed(self._connections):  # the last to close removes the WAL
                each.close()
            last_work()

        self._released = True
        if self._jobs:
            await asyncio.wait(self._jobs)
        try:
            await self.disk.run(finish)
        except FAILURES as error:
            raise self.explain(error) from error
        finally:
            self.disk.rest()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start work that must run to its end even if its caller is cancelled."""
        task = asyncio.create_task(work, context=Context())  # it serves more than its caller
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(_mark_as_seen)
        return task

    async def join(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def blocking(self, work: Callable[[], T]) -> T:
        """Run blocking work. If cancelled, it still waits, so the caller's locks cover the work."""
        if self._released:
            raise RuntimeStopped("the store is closed")
        job = self.disk.run(work)
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        job.add_done_callback(_mark_as_seen)
        try:
            return await asyncio.shield(job)
        except asyncio.CancelledError:
            await asyncio.wait([job])
            raise
        except FAILURES as error:
            raise self.explain(error) from error

    async def query(self, work: Callable[[Index[E]], T], lane: Lane = "list") -> T:
        """Read the index off the loop."""
        async with self._querying[lane]:
            return await self.blocking(partial(work, self._queries[lane]))

    def point(self, work: Callable[[Index[E]], T]) -> T:
        """Run a quick look-up on the event loop. Raises `JournalError` or `RuntimeStopped`."""
        if self._released:
            raise RuntimeStopped("the store is closed")
        try:
            return work(self._lookups)
        except FAILURES as error:
            raise self.explain(error) from error

    def explain(self, error: Exception) -> JournalError:
        if is_corruption(error) or isinstance(error, msgspec.DecodeError):
            self.index_damaged = True
            return JournalError(f"{self.layout.index} is damaged; a restart rebuilds it")
        if isinstance(error, UnicodeEncodeError):
            return JournalError("the store cannot look up text that holds half a surrogate pair")
        return JournalError(f"the store {self.layout.root} failed: {error}")

    def look_up(self, session_id: str) -> tuple[Tail[E], bool]:
        """Return a session's last recorded state, and whether its file is unchanged since."""
        return self.point(partial(self._look_up, session_id))

    def _look_up(self, session_id: str, index: Index[E]) -> tuple[Tail[E], bool]:
        if (tail := self.backlog.tails.get(session_id)) is None:
            try:
                tail = Tail.of(index.get(session_id) or self.files.blank(session_id))
            except UnicodeEncodeError:
                return Tail.of(self.files.blank(session_id)), True
        elif tail.deleted or tail.being_written:
            return tail, True
        return tail, self.files.is_unchanged(tail.stored)

    async def current(self, session_id: str) -> Tail[E]:
        """Return a session's state, verifying its whole file first if something else changed it."""
        tail, unchanged = self.look_up(session_id)
        return tail if unchanged else await self.verify(session_id)

    async def verify(self, session_id: str, doubted: Stored[E] | None = None) -> Tail[E]:
        """Verify a file that has changed, or that a read found to differ from `doubted`."""
        async with self.writing:
            tail, unchanged = self.look_up(session_id)
            if unchanged and tail.stored != doubted:
                return tail
            while not tail.deleted:
                through = _through(tail)
                stored = await self.blocking(
                    partial(pending.verify, self.files, tail.stored, through, merge=self.writable)
                )
                tail = self.backlog.tails.get(session_id, tail)
                if through == _through(tail):  # or else an append came meanwhile
                    tail = self.backlog.adopt(stored)
                    self.on_adopt()
                    break
            return tail


def _through(tail: Tail[Any]) -> int | None:
    return tail.base if tail.lines or tail.pending else None


def _mark_as_seen(future: asyncio.Future[Any]) -> None:
    """Keep asyncio from reporting an error whose caller has been cancelled."""
    with suppress(asyncio.CancelledError):
        future.exception()
