"""The tables of a store, and their version.

Ids and lines are `bytea`, because `text` cannot hold NUL, and its order depends on the locale.

`VERSION` rises only when an earlier release could no longer use the store. Columns that it can
leave null are `_ADDITIONS`, so that it is still possible to roll back.
"""

from greenroom.kernel import JournalError
from greenroom.kernel.journal import PARTITIONS, NewerFormat

from .database import Connection, Database

VERSION = 1

_TABLES = f"""
create table store (version integer not null, id uuid not null default gen_random_uuid());
insert into store (version) values ({VERSION});

create sequence epochs;
create table partitions (
    number smallint primary key,
    epoch bigint not null default 0,
    position bigint not null default 0,  -- no event lies beyond it, and later ones all will
    writer text,
    locked_at timestamptz                -- null after a clean stop
) with (fillfactor = 10);
insert into partitions (number) select generate_series(0, {PARTITIONS - 1});

create table events (
    session bytea,                       -- null in a tombstone, so that the id can be used again
    seq bigint not null,
    partition smallint not null,
    position bigint not null,
    key bytea,
    words text[] collate "C",
    line bytea not null,
    primary key (partition, position),
    unique (session, seq)
);
create index on events (session, key, seq) where key is not null;
create index on events using gin (words) where words is not null;

create table sessions (
    id bytea primary key,
    partition smallint not null,
    hash bytea not null,
    root bytea,                          -- null, like the parent, at the top level
    parent bytea,
    seq bigint not null,
    updated_at timestamptz not null,
    wake_at timestamptz,
    archived boolean not null,
    hidden boolean not null,
    flagged boolean not null,
    metadata text[] collate "C",
    entry bytea not null
);
create index on sessions (updated_at, id);
create index on sessions (hash);
create index on sessions (root) where root is not null;
create index on sessions (parent, updated_at) where parent is not null;
create index on sessions (wake_at, id) where wake_at is not null;
create index on sessions (updated_at, id) where flagged;
create index on sessions (updated_at, id) where archived;
create index on sessions using gin (metadata) where metadata is not null;

create table snapshots (
    session bytea primary key references sessions on delete cascade,
    state bytea not null
);

create table cursors (
    name text,
    partition smallint,
    position bigint,                     -- null before the partition's first event
    primary key (name, partition)
);
"""

OLD_WORDS = r"""
words_version is null and words is not null and encode(line, 'escape') ~ '\\[23][0-7][0-7]'
"""
"""The events whose words must be made again. Those of ASCII text have never changed."""

TENANT_TIME = "(updated_at at time zone 'UTC')"
"""Only the tenants' index has this order, so no plan walks through all sessions to get it."""

OLD_FACETS = "facets_seq is distinct from seq"
"""The sessions that an earlier release wrote last. It leaves their facets as they were."""

_ADDITIONS = {  # each under the name of an index that it makes
    "events_with_old_words": f"""
alter table sessions add column tenant bytea;
create index on sessions (tenant, {TENANT_TIME}, id) where tenant is not null;
alter table events add column words_version smallint;
create index events_with_old_words on events (partition, position) where {OLD_WORDS};
""",
    "sessions_with_old_facets": f"""
alter table sessions add column facets text[] collate "C", add column facets_seq bigint;
create index on sessions using gin (facets) with (gin_pending_list_limit = 256);
create index sessions_with_old_facets on sessions (partition, id) where {OLD_FACETS};
""",
}

_RELATIONS = """
select relname from pg_class join pg_namespace space on space.oid = relnamespace where nspname = $1
"""


async def exists(database: Database, connection: Connection) -> bool:
    """Whether the store has been made. Refuses a schema that this version cannot use."""
    names = {row[0] for row in await connection.fetch(_RELATIONS, database.schema)}
    if not names:
        return False
    if not names >= {"store", "epochs"}:
        raise JournalError(
            f"the schema {database.schema!r} of {database.label} holds tables that are not "
            "greenroom's; name another with ?schema=NAME"
        )
    if (version := await connection.fetchval("select version from store")) > VERSION:
        raise NewerFormat(
            f"the store {database.label} has schema version {version}, which is newer than "
            f"version {VERSION}, which this greenroom reads; upgrade greenroom"
        )
    return True


async def create(database: Database, connection: Connection) -> None:
    """Make the store, or bring it up to date. Any number of processes may do so at once."""
    if await exists(database, connection) and not await lacking(database, connection):
        return
    if (encoding := await connection.fetchval("show server_encoding")) not in ("UTF8", "SQL_ASCII"):
        raise JournalError(f"the database of {database.label} is {encoding}; use one that is UTF8")
    async with connection.transaction():
        await connection.execute("set local statement_timeout = 0")
        await connection.execute("select pg_advisory_xact_lock(hashtext($1))", database.schema)
        if not await exists(database, connection):
            # `if not exists` would ask for a privilege that the owner of a ready schema may lack.
            if not await connection.fetchval("select to_regnamespace($1)", f'"{database.schema}"'):
                await connection.execute(f'create schema "{database.schema}"')
            await connection.execute(_TABLES)
        for addition in await lacking(database, connection):
            await connection.execute(addition)


async def lacking(database: Database, connection: Connection) -> list[str]:
    """The statements that would bring the store up to date."""
    names = {row[0] for row in await connection.fetch(_RELATIONS, database.schema)}
    return [addition for name, addition in _ADDITIONS.items() if name not in names]
