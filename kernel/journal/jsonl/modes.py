"""The two ways to open a store: as its one writer, or as a reader while any writer runs."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Generic

from msgspec import Struct

from ..port import E
from . import recovery
from .backlog import Backlog
from .checkpoint import Checkpointer
from .commit import Committer
from .files import Stored
from .index import Index
from .log import Logged, LogReader, LogWriter, segments
from .starting import start
from .store import READERS, Store


class Tuning(Struct, frozen=True):
    checkpoint_bytes: int
    checkpoint_seconds: float
    lag_bytes: int


class Writer(Generic[E]):
    committer: Committer[E]
    checkpointer: Checkpointer[E]
    _checkpoint_task: asyncio.Task[None]

    def __init__(self, store: Store[E], tuning: Tuning, on_sync: Callable[[float], None]) -> None:
        self._store = store
        self._tuning = tuning
        self._on_sync = on_sync
        store.writable = True
        self._held = ExitStack()

    async def open(self) -> None:
        store, tuning = self._store, self._tuning
        log = LogWriter(store.layout, min(tuning.checkpoint_bytes, 256 << 10))
        try:
            backlog, connections, old_segments = await store.blocking(self._take)
            await store.attach(backlog, connections)
            self.checkpointer = Checkpointer(
                store, log, tuning.checkpoint_bytes, tuning.checkpoint_seconds, old_segments
            )
        except BaseException:
            await store.release(self._held.close)
            raise
        log.may_pad = not old_segments
        self.committer = Committer(store, log, self.checkpointer, tuning.lag_bytes, self._on_sync)
        store.on_adopt = self.checkpointer.notice
        self._checkpoint_task = asyncio.create_task(self.checkpointer.run())

    def _take(self) -> tuple[Backlog[E], list[Index[E]], list[str]]:
        files, reserve, hold = self._store.files, self._store.reserve, self._held.enter_context
        self._held.callback(recovery.take_store(files.layout))
        started = start(files, reserve)
        index = hold(closing(started.index))
        readers = [hold(closing(recovery.connect_again(files, index))) for _ in range(READERS)]
        if not started.segments:
            reserve.refill()
        return started.backlog, [index, *readers], started.segments

    async def refresh(self) -> None:
        """Does nothing: a writer's state is always current."""

    async def close(self) -> None:
        store = self._store

        def seal_and_unlock() -> None:
            with self._held, suppress(OSError):  # without a seal, the next start checks for itself
                recovery.seal_index(store.layout, trusted=not store.index_damaged)

        try:
            await store.join()
            self.checkpointer.stop()
            await self._checkpoint_task
            await self.checkpointer.purge()
        finally:
            await store.release(seal_and_unlock)


class Reader(Generic[E]):
    """Before each call it reads what is new in the log, or reloads after a checkpoint."""

    _log: LogReader

    def __init__(self, store: Store[E]) -> None:
        self._store = store
        self._seen: object = None
        self._covered = 0

    async def open(self) -> None:
        try:
            await self.refresh()
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        await self._store.join()
        await self._store.release(lambda: None)

    async def refresh(self) -> None:
        await asyncio.shield(self._store.spawn(self._refresh()))

    async def _refresh(self) -> None:
        store = self._store
        async with store.writing:
            last_seen, self._seen = self._seen, None  # after a failure, reload
            seen, news = await store.blocking(self._survey), None
            if seen == last_seen:
                known = {name for name, tail in store.backlog.tails.items() if tail.lines}
                news = await store.blocking(lambda: self._read_on(known))
            if news is None:
                await store.attach(*await store.blocking(self._load))
            else:
                store.backlog.replay(store.files, *news)
            self._seen = seen

    def _survey(self) -> object:
        layout = self._store.layout
        index_files = (layout.index, f"{layout.index}-wal", layout.seal)
        return segments(layout), [layout.disk.stat(path) for path in index_files]

    def _read_on(self, known: set[str]) -> tuple[list[Logged], dict[str, Stored[E]]] | None:
        index, taken = self._store.index, self._store.backlog.end
        records = [each for each in self._log.read_on() if each.record.position > taken]
        if records:
            self._sync_log()
        with index.snapshot():
            if index.meta("covered") != self._covered or self._log.damage:
                return None
            return records, recovery.find_bases(self._store.files, index, records, known)

    def _load(self) -> tuple[Backlog[E], list[Index[E]]]:
        files = self._store.files
        recovery.check_format(files.layout)
        self._log = log = LogReader(files.layout)
        if log.damage:  # a read that races the writer can see a hole that is no longer there
            self._log = log = LogReader(files.layout)
        recovery.refuse_damage(log)
        self._sync_log()
        with ExitStack() as on_failure:
            index = recovery.index_for_reading(files)
            connections = [on_failure.enter_context(closing(index))]
            for _ in range(READERS):
                another = recovery.connect_again(files, index)
                connections.append(on_failure.enter_context(closing(another)))
            self._covered = index.meta("covered")
            backlog = recovery.load_backlog(files, index, log)
            on_failure.pop_all()
        log.records = []
        return backlog, connections

    def _sync_log(self) -> None:
        """The writer may not have synced its last commit yet, and reads must be durable."""
        with suppress(OSError):  # the segment is gone, or the disk is read-only
            self._store.disk.sync(self._log.segments[-1:])
