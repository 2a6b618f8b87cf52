"""The store behind a real PgBouncer."""

import asyncio
import sys

import pytest

from greenroom import Agent, JournalError, Runtime, StoreLocked
from greenroom.migrate import migrate
from tests.kernel.journal.notes import drain, history, noted, write
from tests.plugins.postgres.pgbouncer import MISSING, PROGRAM, PgBouncer
from tests.plugins.postgres.test_faults import HOLDER

asyncpg = pytest.importorskip("asyncpg")
pytestmark = pytest.mark.skipif(not PROGRAM, reason=MISSING)


@pytest.fixture
def pooler(server):
    with PgBouncer(server, pool_mode="session") as pooler:
        yield pooler


async def test_a_runtime_works_in_session_mode_and_in_its_own_schema(pooler, url, sql):
    pooled, agents = pooler.route(url) + "&statement_timeout=9s", [Agent(model="offline")]
    async with (
        Runtime(pooled, agents=agents) as runtime,
        runtime.bus.subscribe("turn.finished", name="audit") as events,
    ):
        await (await runtime.sessions.create("a")).send("parcel")
        assert (await anext(events)).session_id == "a"
    async with Runtime(pooled, agents=agents) as runtime:
        assert [info.id for info in await runtime.sessions.search("parcel")] == ["a"]
    found = await sql("select to_regclass('events')::text, to_regclass('public.events')", True)
    assert tuple(found[0]) == ("events", None)


async def test_a_store_is_migrated_in_and_out(pooler, url, tmp_path):
    async with Runtime(tmp_path / "old") as runtime:
        await (await runtime.sessions.create("a")).add_message("user", "crème")
    assert (await migrate(tmp_path / "old", pooler.route(url))).sessions == 1
    async with Runtime(pooler.route(url)) as runtime:
        assert [info.id for info in await runtime.sessions.search("creme")] == ["a"]
    assert (await migrate(pooler.route(url), tmp_path / "new")).sessions == 1


@pytest.mark.slow
async def test_the_lease_holds_until_its_writer_is_killed(pooler, start, url):
    first = await asyncio.create_subprocess_exec(
        sys.executable, "-c", HOLDER, pooler.route(url), stdout=asyncio.subprocess.PIPE
    )
    try:
        assert await first.stdout.readline() == b"open\n"
        with pytest.raises(StoreLocked):
            await start(pooler.route(url))
    finally:
        first.kill()
        await first.wait()
    await write(await start(pooler.route(url)), "a")


async def test_a_shards_replacement_displaces_it(pooler, start, url):
    old = await start(pooler.route(url), writer="one")
    await write(old, "a")
    new = await start(pooler.route(url), writer="one")
    await old.displaced()
    await new.append([noted("a", 2)])


@pytest.mark.parametrize("lost", ["pooler", pytest.param("server", marks=pytest.mark.slow)])
async def test_a_writer_rides_out_a_restart(server, pooler, start, url, lost):
    journal = await start(pooler.route(url))
    events = await write(journal, "a")
    await history(journal, "a")
    pooler.kill() if lost == "pooler" else await asyncio.to_thread(server.stop, crash=True)
    appended = journal.append([noted("a", 2)])
    read = asyncio.ensure_future(history(journal, "a"))
    await asyncio.to_thread(pooler.start if lost == "pooler" else server.start)
    await appended
    assert (await read)[:1] == events
    assert [placed.event for placed in await drain(journal)] == [*events, noted("a", 2)]


@pytest.mark.parametrize(
    ("mode", "in_turn"), [("transaction", 0), ("transaction", 1), ("statement", 0)]
)
async def test_other_modes_are_refused_and_their_pool_is_left_clean(
    server, start, url, sql, mode, in_turn
):
    with PgBouncer(server, pool_mode=mode, server_round_robin=in_turn) as pooler:
        address = pooler.route(server.url)
        others = [await asyncpg.connect(address, statement_cache_size=0) for _ in range(3)]
        await asyncio.gather(*(each.execute("select pg_sleep(0.05)") for each in others))
        for options in ({}, {"read_only": True}):
            with pytest.raises(JournalError, match="transaction or statement mode"):
                await start(pooler.route(url), **options)
        assert [await each.fetchval("show enable_seqscan") for each in others] == ["on"] * 3
        for each in others:
            each.terminate()
    assert (await sql("select to_regclass('store')", fetch=True))[0][0] is None


@pytest.mark.slow
async def test_a_full_pool_is_an_error_and_not_a_hang(server, start, url):
    small = PgBouncer(server, pool_mode="session", default_pool_size=1)
    with small as pooler, pytest.raises(JournalError, match="did not answer in time"):
        await start(pooler.route(url) + "&connect_timeout=1")
