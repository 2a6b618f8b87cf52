"""Connecting to the server: the URL, connections, and statements that are safe to retry."""

import asyncio
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import asyncpg

from greenroom.bus import InvalidArgument, RuntimeStopped
from greenroom.kernel import JournalError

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

_CONNECT_SECONDS = 10
_READERS = 8
_SCHEMA = re.compile(r"[a-z_][a-z0-9_]{0,62}")


class Database:
    """One store's schema on one server. `label` names it, and holds no password."""

    def __init__(self, url: str, patience: float) -> None:
        address, _, query = url.partition("?")
        user, _, place = address.partition("://")[2].rpartition("@")
        # The driver would take a part of such a password for the host, and quote it in errors.
        if re.search("[/@#]", user) or ("@" in query and not user):
            raise InvalidArgument(
                "the store's URL is not of the form postgresql://user:password@host:port/database; "
                "percent-encode any / @ # or ? within its parts"
            )
        options = [each for each in query.split("&") if each]
        schemas = [each for each in options if each.startswith("schema=")]
        self.schema = unquote(schemas[-1].removeprefix("schema=")) if schemas else "greenroom"
        if not _SCHEMA.fullmatch(self.schema):
            raise InvalidArgument("a store's schema is named with a-z, 0-9 and _, up to 63 of them")
        self.label = f"postgresql://{place}" + (f"?schema={self.schema}" if schemas else "")
        self.patience = patience
        self._options: dict[str, Any] = {
            "dsn": f"{address}?{'&'.join(each for each in options if each not in schemas)}",
            "timeout": _CONNECT_SECONDS,
            "server_settings": {
                "application_name": "greenroom",
                "search_path": f'"{self.schema}"',
                "default_transaction_isolation": "read committed",
                "jit": "off",
            },
        }
        self._pool: asyncpg.Pool[asyncpg.Record] | None = None

    async def connect(self) -> Connection:
        """Open a connection, which the caller must close."""
        try:
            connection: Connection = await asyncpg.connect(**self._options)
        except ValueError:
            raise InvalidArgument(f"the URL of the store {self.label} is not valid") from None
        try:
            await _prepare(connection)
        except BaseException:
            connection.terminate()
            raise
        return connection

    async def open(self) -> None:
        self._pool = await asyncpg.create_pool(
            **self._options, min_size=0, max_size=_READERS, init=_prepare, reset=_skip_reset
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


async def _prepare(connection: Any) -> None:
    """Make commits wait for the disk, whatever the server's default.

    Every query has an index, which the planner must use even before a table has statistics.
    """
    await connection.execute(
        "set enable_seqscan = off; "
        "select set_config('synchronous_commit', 'on', false) "
        "where current_setting('synchronous_commit') = 'off'"
    )


async def _skip_reset(_: object) -> None:
    """No statement changes a pooled connection, and the driver's reset costs a round trip."""
