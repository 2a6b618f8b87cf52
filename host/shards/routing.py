"""The mail and store ports across shards, which reach every session wherever it lives.

Front ends and shards both have them, so the ordinary `Session` and `Turn` handles work in both, and
a tool can reach any session. When a shard is lost during a call, the call is repeated only if that
is safe: a read, a wait, a creation, or a `send` or `signal`, which is given a key if it has none.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import count
from typing import Any, cast

from msgspec.structs import replace

from greenroom.actors import TurnResult, is_child_id
from greenroom.actors.rules.listing import Listing
from greenroom.actors.rules.record import Create
from greenroom.actors.rules.runs import Signal
from greenroom.actors.rules.turns import Send
from greenroom.actors.session.local import LocalSessions
from greenroom.actors.session.mail import Ending, Inspect, Mail, Watch
from greenroom.actors.session.settings import Settings
from greenroom.actors.session.store import Store
from greenroom.bus.errors import check_loop
from greenroom.kernel import SessionExists, SessionNotFound
from greenroom.kernel.journal import Journal, Query

from ..runtime import Runtime
from .bus import ShardBus
from .directory import Directory
from .handlers import Handlers
from .instances import RoutedInstances
from .link import persist
from .tenant import RoutedTenant
from .wire import ShardUnavailable


class RoutedRuntime(Runtime):
    """What a front end and a shard have in common. Set `_directory` before `__init__`."""

    bus: ShardBus
    _directory: Directory

    def __init__(self, store: Journal[Listing], **options: Any) -> None:
        super().__init__(store, **options)
        routed = RoutedInstances(self._directory, self._instances, self._ports)
        self._instances.route, self._handlers.call_actor = routed.route, routed.serve
        self._instances.delete_session = self._ports.mail.delete

    def tenant(self, name: str) -> RoutedTenant:
        return RoutedTenant(self._ports, self.bus, self._instances, name, self._directory)

    def _route(self, local: LocalSessions) -> tuple[Store, Mail]:
        directory, own = self._directory, local.store
        directory.journals = (own.incognito, own.journal)
        directory.handlers = self._handlers = Handlers(directory, local, self.bus)
        store = _RoutedStore(directory, own, self._settings)
        own.journal = cast(Journal[Listing], _OwnSessions(directory, own.journal))
        return store, _RoutedMail(directory, store, local, self._settings)


class _RoutedMail:
    def __init__(
        self, directory: Directory, store: Store, local: LocalSessions, settings: Settings
    ) -> None:
        self._directory = directory
        self._store = store
        self._local = local
        self._settings = settings

    def ask(self, session_id: str, message: object, *, urgent: bool = False) -> asyncio.Future[Any]:
        check_loop(self._settings.loop)
        work: Awaitable[object]
        if isinstance(message, Create):
            work = self._create(session_id, message)
        elif self._directory.is_known_here(session_id):
            return self._local.ask(session_id, message, urgent=urgent)
        elif isinstance(message, Send):
            work = self._send(session_id, message)
        else:
            if isinstance(message, Signal) and message.signal.key is None:
                message = Signal(replace(message.signal, key=_new_key()))
            reads, call = isinstance(message, Inspect), self._directory.call
            again = reads or isinstance(message, Signal)
            work = call(session_id, "ask", message, urgent, again=again, plain=not reads)
        return asyncio.ensure_future(work)

    async def _send(self, session_id: str, send: Send) -> tuple[str, Ending | None]:
        async def attempt(home: int) -> tuple[str, Ending | None]:
            if home == directory.number:
                return await directory.call_shard(home, "ask", session_id, send, False)  # type: ignore[no-any-return]
            link, promised = directory.links[home], False
            promise, ending = link.promise()
            try:
                turn_id, promised = await link.call("send", session_id, keyed, promise)
            finally:
                if not promised:
                    link.forget(promise)
            return turn_id, ending if promised else None

        directory, keyed = self._directory, send
        if send.input.key is None:
            keyed = Send(replace(send.input, key=_new_key()))
        return await directory.at_home(session_id, lambda home: persist(partial(attempt, home)))

    async def _create(self, session_id: str, command: Create) -> None:
        async def attempt() -> None:
            repeated = next(attempts)
            try:
                await directory.call_shard(home, "create", session_id, command)
            except SessionExists:
                first = await self._store.event(session_id, 1) if repeated else None
                if first is None or first.data != command.created:
                    raise

        attempts, directory = count(), self._directory
        home = directory.shard_of((*command.created.ancestors, session_id)[0])
        if not is_child_id(session_id) and await directory.locate(session_id):
            raise SessionExists.named(session_id)
        await persist(attempt)
        directory.remember(session_id, home)

    async def wait(self, session_id: str, turn_id: str, ending: Ending | None = None) -> TurnResult:
        check_loop(self._settings.loop)
        if ending is not None:
            outcome = ending.result() if ending.done() else await asyncio.shield(ending)
            if isinstance(outcome, TurnResult):
                return outcome
            if outcome is not None and not isinstance(outcome, ShardUnavailable):
                raise outcome.with_traceback(None)
        result: TurnResult = await self._directory.call(session_id, "wait", turn_id, again=True)
        return result

    @asynccontextmanager
    async def watch(self, session_id: str) -> AsyncIterator[Watch]:
        """After a break the subscription gets a gap, and its reader subscribes again."""

        async def subscribe(home: int) -> Watch:
            async with AsyncExitStack() as attempt:
                live, deltas = await attempt.enter_async_context(self._local.watch(session_id))
                if home != directory.number:
                    link = directory.links[home]
                    number, deltas = await link.tap(live, "watch", session_id)
                    attempt.callback(link.untap, number)
                held.push_async_exit(attempt.pop_all())
            return live, deltas

        directory = self._directory
        async with AsyncExitStack() as held:
            yield await directory.at_home(session_id, lambda at: persist(partial(subscribe, at)))

    async def delete(self, session_id: str) -> None:
        check_loop(self._settings.loop)
        await self._directory.call(session_id, "delete", again=False)


def _new_key() -> str:
    return f"auto-{uuid.uuid4().hex}"


class _RoutedStore(Store):
    def __init__(self, directory: Directory, own: Store, settings: Settings) -> None:
        super().__init__(own.journal, own.incognito, settings)
        self._directory = directory
        self._own = own
        self._remote = cast(Journal[Listing], _RemoteReads(directory))

    def journal_of(self, session_id: str) -> Journal[Listing]:
        own = self._own.journal_of(session_id)
        return own if self._directory.is_known_here(session_id) else self._remote

    async def rows(self, query: Query) -> list[Listing]:
        rows = await super().rows(query)
        for more in await self._directory.ask_others("incognito_entries", query):
            rows += more or []
        return rows


class _OwnSessions:
    """The store as a shard's actors see it: they can never load another shard's session."""

    def __init__(self, directory: Directory, journal: Journal[Listing]) -> None:
        self._directory = directory
        self._journal = journal

    def __getattr__(self, name: str) -> Any:
        return getattr(self._journal, name)

    async def entry(self, session_id: str) -> Listing | None:
        row = await self._journal.entry(session_id)
        return row if row and self._directory.shard_of(row.root) == self._directory.number else None


class _RemoteReads:
    """Reads that handles make. Events come by way of their shard, in order with its live ones."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self.entry = directory.locate
        self.read = partial(self._read, "read", [])
        self.read_back = partial(self._read, "read_back", [])

    async def find(self, session_id: str, key: str) -> Any:
        return await self._read("find", None, session_id, key=key)

    async def _read(self, method: str, nothing: object, session_id: str, **options: object) -> Any:
        try:
            return await self._directory.call(session_id, "read", method, options, again=True)
        except SessionNotFound:
            return nothing
