import asyncio

import pytest

from tests.kernel.journal.conformance import found, listed
from tests.kernel.journal.notes import marked, noted, opened, write

pytest.importorskip("asyncpg")

OLD_FACETS = "facets_seq is distinct from seq"
ROWS_READ = "select sum(seq_tup_read + idx_tup_fetch) from pg_stat_xact_user_tables"
AS_RELEASED = """
alter table events drop column words_version; alter table sessions drop column tenant;
alter table sessions drop column facets, drop column facets_seq;
update events set words = '{我想改机票,café}' where session = 'a' and words is not null
"""


async def test_the_words_of_an_earlier_release_are_made_again(start, sql):
    journal = await start()
    await journal.append(
        [opened("a"), *(noted("a", seq, "我想改机票 café") for seq in range(2, 700))]
    )
    await write(journal, "b", "plain")
    await journal.close()
    await sql(AS_RELEASED)
    await sql("update events set line = line || 'x' where seq = 3")
    assert await found(await start(read_only=True), "plain") == ["b"]
    journal = await start()
    assert await found(journal, "机票 cafe") == ["a"]
    assert await found(journal, "plain") == ["b"]
    left = await sql("select seq from events where words @> '{café}'", fetch=True)
    assert [seq for (seq,) in left] == [3]


async def test_so_are_those_that_it_wrote_after_a_rollback(start, sql):
    await write(journal := await start(), "a", "café")
    await journal.close()
    await sql("update events set words = '{café}', words_version = null where seq = 2")
    assert await found(await start(), "cafe") == ["a"]


async def test_a_reader_filters_a_store_of_an_earlier_release_before_and_after_its_upgrade(
    start, sql
):
    journal = await start()
    for name, notes in (("a", 1), ("b", 0), ("c", 0)):
        await write(journal, name, *["note"] * notes)
    await journal.close()
    await sql(AS_RELEASED)
    reader = await start(read_only=True)
    assert await listed(reader, facets={"notes": ["1"]}, limit=1) == ["a"]
    assert await listed(reader, tenant="acme") == []
    await write(await start(), "d", "note", tenant="acme")
    assert await listed(reader, facets={"notes": ["1"]}) == ["d", "a"]
    assert await sql(f"select from sessions where {OLD_FACETS}", fetch=True) == []


async def test_facets_that_an_earlier_release_left_behind_mislead_nobody(start, sql):
    await write(journal := await start(), "a")
    await sql("create table earlier as select facets, facets_seq from sessions")
    await journal.append([noted("a", 2)])
    await journal.close()
    await sql("update sessions set (facets, facets_seq) = (select * from earlier)")
    for read_only in (True, False):
        journal = await start(read_only=read_only)
        assert [await listed(journal, facets={"notes": [n]}) for n in "01"] == [[], ["a"]]
    assert await sql(f"select from sessions where {OLD_FACETS}", fetch=True) == []


@pytest.mark.slow
@pytest.mark.parametrize("analyzed", [False, True])
@pytest.mark.parametrize("plan", ["force_custom_plan", "force_generic_plan"])
async def test_a_tenant_or_a_filter_reads_no_rows_of_others(start, sql, plan, analyzed):
    def session(n):
        name = f"s{n}"
        first = opened(name, tenant="own" if n < 5 else f"t{n % 3}")
        return [first, noted(name, 2, "parcel"), marked(name, 3, metadata={"u": n, "p": 1}, time=n)]

    async def count_rows(statement, *arguments):
        async with database._pool.acquire() as connection, connection.transaction():
            await connection.execute(f"set local plan_cache_mode = {plan}")
            before = await connection.fetchval(ROWS_READ)
            rows = await connection.fetch(statement, *arguments)
            read.append(await connection.fetchval(ROWS_READ) - before)
            return rows

    journal, read = await start(), []
    await asyncio.gather(*(journal.append(session(n)) for n in range(6000)))
    if analyzed:
        await sql("vacuum analyze events")
        await sql("vacuum analyze sessions")
    database = journal._database
    database.fetch = count_rows
    assert len(await found(journal, "parcel", tenant="own")) == 5
    for more in (
        {},
        {"metadata": {"p": 1}},
        {"top_level": True, "archived": False},
        {"prefix": "s"},
    ):
        assert len(await listed(journal, tenant="own", **more)) == 5
    for limit in (1, 100):
        assert await listed(journal, metadata={"u": 7}, top_level=True, limit=limit) == ["s7"]
    assert await listed(journal, facets={"notes": ["0", "2"]}, top_level=True) == []
    assert max(read) < 50, read
    assert await listed(journal, metadata={"p": 1}, limit=2) == ["s5999", "s5998"]
