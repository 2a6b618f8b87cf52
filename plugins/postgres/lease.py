"""A writer's lease on its partitions.

The epoch is a fencing token: taking a partition gives it a new one, and every commit checks it
under the row's lock. The advisory locks only show whether the writer is alive, as they end with its
connection. A writer that has lost its connection locks again, but never takes a new epoch.
"""

import asyncio
from collections.abc import Sequence

import asyncpg

from greenroom.kernel import StoreLocked

from . import schema
from .database import Connection, Database

# Plans are made once, perhaps while the tables are empty, and must still suit them when they are
# not. The keepalives end the locks of a machine that vanished. Older servers lack some settings.
_SETTINGS = """
select set_config(name, wanted, false) from pg_settings join (values
    ('enable_hashjoin', 'off'), ('enable_mergejoin', 'off'),
    ('plan_cache_mode', 'force_generic_plan'), ('idle_session_timeout', '0'),
    ('tcp_keepalives_idle', '10'), ('tcp_keepalives_interval', '5'), ('tcp_keepalives_count', '3')
) settings (name, wanted) using (name)
"""
_LOCK = """
select pg_advisory_lock('partitions'::regclass::int, number) from unnest($1::int[]) number
"""
_END_HOLDERS = """
select pg_terminate_backend(pid) from pg_locks
join partitions on objid::int = number and classid = 'partitions'::regclass
where locktype = 'advisory' and objsubid = 2 and granted and pid <> pg_backend_pid()
    and database = (select oid from pg_database where datname = current_database())
    and number = any($1) and (writer = $2 or epoch = $3)
"""
_FENCE_OFF = "update partitions set epoch = 0 where number = any($1) and writer = $2"
_TAKE = """
with taken as (
    update partitions set epoch = (select nextval('epochs')), writer = $2, locked_at = now()
    where number = any($1) returning epoch, position
) select max(epoch), max(position) from taken
"""
_HELD = "select count(*) from partitions where number = any($1) and epoch = $2"
_MARK = """
update partitions set locked_at = case when $3 then now() end where number = any($1) and epoch = $2
"""
# A server's restart ends the locks of writers that are alive. They get a moment to come back.
_GRACE = """
select extract(epoch from pg_postmaster_start_time() + interval '3 s' - now())::float
from partitions where number = any($1) and locked_at < pg_postmaster_start_time() limit 1
"""
_ATTEMPTS = 5


class Lease:
    def __init__(self, database: Database, partitions: Sequence[int], writer: str | None) -> None:
        self._database = database
        self._writer = writer
        self.partitions = partitions
        self.epoch = -1
        self.connection: Connection
        """The connection that holds the locks. Every commit goes through it."""

    async def take(self) -> int:
        """Take the partitions or raise `StoreLocked`. Returns their highest position."""
        connection = await self._connect()
        try:
            await schema.create(self._database, connection)
            await asyncio.sleep(await connection.fetchval(_GRACE, self.partitions) or 0)
            await self._lock(connection, self._writer)
            taken = (await connection.fetch(_TAKE, self.partitions, self._writer))[0]
        except BaseException:
            connection.terminate()
            raise
        self.connection, self.epoch = connection, taken[0]
        return int(taken[1])

    async def renew(self) -> bool:
        """Connect again, and return whether the partitions are still ours.

        Either way, nothing that the last connection sent can still commit: it has lost the locks,
        or its epoch has passed.
        """
        self.connection.terminate()
        self.connection = connection = await self._connect()
        try:
            if not await self._held():
                return False
            await self._lock(connection, None)
            await connection.execute(_MARK, self.partitions, self.epoch, True)
            return await self._held()
        except BaseException:
            connection.terminate()
            raise

    async def release(self) -> None:
        connection = self.connection
        try:
            await connection.execute(_MARK, self.partitions, self.epoch, False, timeout=1)
            await connection.execute("select pg_advisory_unlock_all()", timeout=1)
            await connection.close(timeout=1)
        finally:
            connection.terminate()

    async def _connect(self) -> Connection:
        connection = await self._database.connect()
        try:
            await connection.execute(_SETTINGS)
        except BaseException:
            connection.terminate()
            raise
        return connection

    async def _held(self) -> bool:
        held: int = await self.connection.fetchval(_HELD, self.partitions, self.epoch)
        return held == len(self.partitions)

    async def _lock(self, connection: Connection, displaced: str | None) -> None:
        """Wait only as long as the server needs to notice that a process was killed."""
        for _ in range(_ATTEMPTS):
            try:
                await connection.execute("set lock_timeout = '100ms'")
                await connection.execute(_END_HOLDERS, self.partitions, displaced, self.epoch)
                if displaced is not None:  # or else it would come back and end our connection
                    await connection.execute(_FENCE_OFF, self.partitions, displaced)
                await connection.execute(_LOCK, self.partitions)
            except (asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError):
                await connection.execute("select pg_advisory_unlock_all()")
            else:
                await connection.execute("set lock_timeout = 0")
                return
        raise StoreLocked(
            f"another process is writing the store {self._database.label}; "
            "stop it, or use another store"
        )
