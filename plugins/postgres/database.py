"""Connecting to the server: connections, and statements that are safe to retry."""

import asyncio
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import asyncpg

from greenroom.bus import InvalidArgument, RuntimeStopped
from greenroom.kernel import JournalError

from .url import read_url

if TYPE_CHECKING:
    Connection = asyncpg.Connection[asyncpg.Record]
else:
    Connection = asyncpg.Connection

_LOST_CONNECTION = (
    OSError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.CrashShutdownError,
)
FAILURES = (*_LOST_CONNECTION, asyncpg.PostgresError)
RETRY_SECONDS = 0.1

_READERS = 8
_PROBES = 5
# A pooler refuses these at startup. Commits wait for the disk, whatever the server's default.
# Every query has an index, which the planner must use even before a table has statistics.
_SETTINGS = """
set search_path = "{schema}"; set default_transaction_isolation = 'read committed';
set jit = off; set enable_seqscan = off;
select set_config('synchronous_commit', 'on', false)
where current_setting('synchronous_commit') = 'off'
"""
_URL_SETTINGS = """
select set_config(name, value, false) from unnest($1::text[], $2::text[]) given (name, value)
"""


class Database:
    """One store's schema on one server. `label` names it, and holds no password."""

    def __init__(self, url: str, patience: float) -> None:
        self._url = read_url(url)
        self.schema = self._url.schema
        self.label = self._url.label
        self.patience = patience
        self._options: dict[str, Any] = {
            "dsn": self._url.dsn,
            "timeout": self._url.connect_timeout,
            "server_settings": self._url.startup,
        }
        self._pool: asyncpg.Pool[asyncpg.Record] | None = None
        self._has_own_sessions = False

    async def connect(self) -> Connection:
        """Open a connection, which the caller must close."""
        if not self._has_own_sessions:
            async with asyncio.timeout(self._url.connect_timeout):
                await self._refuse_shared_sessions()
            self._has_own_sessions = True
        connection = await self._connect()
        await self._prepare(connection)
        return connection

    async def _connect(self, **options: Any) -> Connection:
        try:
            connection: Connection = await asyncpg.connect(**self._options, **options)
        except ValueError:
            raise InvalidArgument(f"the URL of the store {self.label} is not valid") from None
        return connection

    async def _refuse_shared_sessions(self) -> None:
        """Behind a pooler in transaction mode, locks and settings would pass to other clients.

        It shows when two connections get one server process, or one gets two. The probes set and
        prepare nothing, so they leave no trace in the pool.
        """
        question = "select pg_backend_pid()"
        with ExitStack() as probes:
            first = await self._connect(statement_cache_size=0)
            probes.callback(first.terminate)
            if (process := await first.fetchval(question)) == first.get_server_pid():
                return  # a pooler would have made up the number that it gave at startup
            second = await self._connect(statement_cache_size=0)
            probes.callback(second.terminate)
            for _ in range(_PROBES):
                other, own = await second.fetchval(question), await first.fetchval(question)
                if other == process or own != process:
                    raise JournalError(
                        f"the store {self.label} is behind a pooler in transaction or statement "
                        "mode, which cannot keep a writer's locks; use session mode, or connect "
                        "to the server directly"
                    )

    async def _prepare(self, connection: Any) -> None:
        try:
            # A pooler whose pool is full accepts a connection, and holds its first statement.
            async with asyncio.timeout(self._url.connect_timeout):
                if settings := self._url.settings:
                    await connection.execute(_URL_SETTINGS, [*settings], [*settings.values()])
                await connection.execute(_SETTINGS.format(schema=self.schema))
        except BaseException:
            connection.terminate()
            raise

    async def open(self) -> None:
        self._pool = await asyncpg.create_pool(
            **self._options, min_size=0, max_size=_READERS, init=self._prepare, reset=_skip_reset
        )

    def close(self) -> None:
        if pool := self._pool:
            self._pool = None
            pool.terminate()

    async def fetch(self, statement: str, *arguments: object) -> list[asyncpg.Record]:
        """Run an idempotent statement, retrying while the server is unreachable."""
        try:
            async with asyncio.timeout(self.patience):
                while self._pool is not None:
                    try:
                        async with self._pool.acquire() as connection:
                            return await _fetch_or_disconnect(connection, statement, arguments)
                    except FAILURES as error:
                        if not broke_the_connection(error):
                            raise
                    await asyncio.sleep(RETRY_SECONDS)
        except FAILURES as error:
            raise self.explain(error) from error
        raise RuntimeStopped("the store is closed")

    def explain(self, error: BaseException) -> JournalError:
        if isinstance(error, JournalError):
            return error
        # A server's detail and the driver's error about an argument may both quote content.
        reason = getattr(error, "message", None) or type(error).__name__
        if isinstance(error, OSError):
            reason = str(error) or "it did not answer in time"
        return JournalError(f"the store {self.label} failed: {reason}")


def broke_the_connection(error: Exception) -> bool:
    if getattr(error, "severity_en", None) in ("FATAL", "PANIC"):
        return True
    # The driver's error about an argument is an `InterfaceError` too.
    return isinstance(error, _LOST_CONNECTION) and not isinstance(error, ValueError)


async def _fetch_or_disconnect(
    connection: Any, statement: str, arguments: tuple[object, ...]
) -> list[asyncpg.Record]:
    try:
        found: list[asyncpg.Record] = await connection.fetch(statement, *arguments)
    except asyncio.CancelledError:
        with suppress(asyncpg.InterfaceError):
            connection.terminate()  # or the pool would wait for a silent server's confirmation
        raise
    return found


async def _skip_reset(_: object) -> None:
    """No statement changes a pooled connection, and the driver's reset costs a round trip."""
