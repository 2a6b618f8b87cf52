"""A server's signing keys, in a table of one row that is made when it is first needed."""

from .database import Database

_CREATE = """
do $$ begin
    perform pg_advisory_xact_lock(hashtext(current_schema()));
    create table if not exists signing_keys (one boolean primary key, keys text not null);
end $$
"""
_WRITE = """
insert into signing_keys values (true, $1) on conflict (one) do update set keys = $1 where $2
"""


class PostgresKeys:
    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch

    async def read(self) -> str:
        if not (await self._fetch("select to_regclass('signing_keys') is not null"))[0][0]:
            return ""
        return "".join(row[0] for row in await self._fetch("select keys from signing_keys"))

    async def write(self, keys: str, *, replace: bool) -> None:
        await self._fetch(_CREATE)
        await self._fetch(_WRITE, keys, replace)
