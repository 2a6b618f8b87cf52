"""The Ray actor that hosts one shard's runtime. Each incarnation starts and resumes by itself."""

import asyncio
import os
import pickle
import resource
from collections import deque
from contextlib import suppress
from functools import partial

from greenroom.actors import SessionView
from greenroom.bus import GreenroomError, Log, failure_fields
from greenroom.kernel import Node, PluginError
from greenroom.kernel.journal import DELETED, PARTITIONS
from greenroom.plugins.postgres import PostgresJournal

from . import placement
from .bus import ShardBus
from .connection import Connection
from .directory import Directory
from .link import Link
from .placement import Plan
from .routing import RoutedRuntime
from .watchdog import kill_on_hang
from .wire import HEARTBEAT_SECONDS, SILENCE_SECONDS, Answer, Detached, Request

_log = Log("greenroom.shards")

_RETRY_SECONDS = 1.0
_COMMITS_REPORTED = 1000


class _ShardRuntime(RoutedRuntime):
    _bus_type = ShardBus

    def __init__(self, plan: Plan, number: int) -> None:
        self.tables = PostgresJournal(
            plan.store,
            SessionView(),
            partitions=range(number, PARTITIONS, plan.shards),
            writer=plan.name(number),
        )
        self._directory = directory = Directory(number, plan.shards)
        super().__init__(self.tables, **placement.options_of(*pickle.loads(plan.application)))
        self._commits: deque[float] = deque(maxlen=_COMMITS_REPORTED)
        self.tables.on_sync = self._commits.append
        self._handlers.report = self._report
        self.bus.tap(DELETED, None, lambda gone: directory.forget(str(gone.session_id)))
        for other in set(range(plan.shards)) - {number}:
            find = partial(placement.find, plan, plan.name(other))
            directory.links[other] = link = Link(other, find, plan.patience, front=False)
            self._exits.push_async_callback(link.close)

    def accept(self, front: bool) -> Connection:
        return Connection(self._handlers, self._ports.agents, front)

    def _report(self) -> tuple[int, Node, list[float]]:
        commits = list(self._commits)
        self._commits.clear()
        return self.awake, self.tree(), commits


class Shard:
    def __init__(self, plan: Plan, number: int) -> None:
        self._plan = plan
        self._number = number
        self._runtime: _ShardRuntime | None = None
        self._failure: GreenroomError | None = None
        self._tried = asyncio.Event()
        self._connections: dict[str, Connection] = {}
        self._retiring = False
        with suppress(ValueError, OSError):  # each model call in flight takes a file
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._life = asyncio.ensure_future(self._live())

    async def _live(self) -> None:
        while (runtime := await self._start()) is None:
            await asyncio.sleep(_RETRY_SECONDS)
        sweeping = asyncio.create_task(self._close_silent_connections())
        seconds = self._plan.hang_seconds
        watched = asyncio.create_task(kill_on_hang(seconds)) if seconds else None
        try:
            await runtime.tables.displaced()
        finally:
            sweeping.cancel()
            if watched:
                watched.cancel()
        # It can store nothing more, and only misleads callers. If it is Ray's current incarnation
        # after all, Ray starts another.
        os._exit(1)

    async def _start(self) -> _ShardRuntime | None:
        try:
            runtime = _ShardRuntime(self._plan, self._number)
            await runtime.start()
        except Exception as error:
            _log.error("shard.not_started", shard=self._number, **failure_fields(error))
            kind = type(error) if isinstance(error, GreenroomError) else PluginError
            self._failure = kind(f"shard {self._number} cannot start: {error}")
        else:
            self._runtime, self._failure = runtime, None
        self._tried.set()
        return self._runtime

    async def _close_silent_connections(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            oldest = loop.time() - SILENCE_SECONDS  # taken first: our own stall is not theirs
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for link, connection in list(self._connections.items()):
                if connection.heard_at < oldest:
                    self._connections.pop(link).close()

    async def attach(self, link: str, front: bool) -> str:
        """Open a connection, in place of this link's last. Returns its token."""
        await self._tried.wait()
        if self._retiring:
            raise Detached
        if self._runtime is None:
            raise self._failure or Detached
        if earlier := self._connections.get(link):
            earlier.close()
        self._connections[link] = connection = self._runtime.accept(front)
        return f"{link} {connection.token}"

    async def deliver(self, token: str, requests: list[Request]) -> None:
        self._connection(token).deliver(requests)

    async def collect(self, token: str) -> list[Answer]:
        return await self._connection(token).collect()

    def _connection(self, token: str) -> Connection:
        link, _, secret = token.partition(" ")
        if (connection := self._connections.get(link)) is None or connection.token != secret:
            raise Detached
        return connection

    async def leave(self, link: str) -> bool:
        """Hear that a front end is going. If no other is left, stop the runtime and say so."""
        if connection := self._connections.get(link):
            connection.front = False
        if any(each.front for each in self._connections.values()):
            return False
        self._retiring = True
        self._life.cancel()
        await asyncio.wait([self._life])
        if self._runtime:
            await self._runtime.stop()
        # The caller ends this actor for good. Should it die first, Ray starts the shard afresh.
        asyncio.get_running_loop().call_later(SILENCE_SECONDS, os._exit, 1)
        return True
