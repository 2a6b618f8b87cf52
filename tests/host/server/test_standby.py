"""A standby takes over from the server before it, and a client loses nothing."""

import asyncio

import aiohttp
import pytest

import greenroom
from greenroom.client import Unreachable
from greenroom.server import serve
from tests.host.server.deploying import Load, serving
from tests.host.server.rig import AUTH, TOKEN, served
from tests.postgres_server import MISSING, PostgresServer, programs

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def postgres():
    if not programs():
        pytest.skip(MISSING)
    with PostgresServer() as server:
        yield server


async def statuses(url):
    async with aiohttp.ClientSession(url, headers=AUTH) as http:
        return [(await http.get(path)).status for path in ("/healthz", "/readyz", "/v1/agents")]


@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        ("folder", "terminate"),
        pytest.param("folder", "kill", marks=slow),
        pytest.param("postgres", "terminate", marks=slow),
        pytest.param("postgres", "kill", marks=slow),
    ],
)
async def test_a_deploy_under_load_loses_no_request(request, tmp_path, kind, ending):
    store = "store" if kind == "folder" else request.getfixturevalue("postgres").new_store()
    async with (
        serving(store, tmp_path) as old,
        serving(store, tmp_path, "--standby", port=old.port) as new,
        greenroom.connect(old.url, token=TOKEN) as client,
    ):
        await new.logged("standing by")
        sessions = [await client.sessions.create() for _ in range(10)]
        load = Load(sessions, notes=ending == "terminate")  # a kill may raise `ReplyLost`
        await load.advance(2)
        getattr(old.process, ending)()
        await new.logged("took over")
        await load.advance(2)
        await load.finish()
        assert await old.process.wait() == (0 if ending == "terminate" else -9)


@slow
async def test_only_the_server_that_holds_the_store_is_ready(tmp_path):
    async with (
        serving("store", tmp_path) as old,
        serving("store", tmp_path, "--standby") as new,
        serving("store", tmp_path, "--standby") as spare,
    ):
        await new.logged("standing by")
        assert await statuses(old.url) == [200, 200, 200]
        assert await statuses(new.url) == [200, 503, 503]
        with pytest.raises(Unreachable, match="standing by"):
            await greenroom.connect(new.url, token=TOKEN).start()
        spare.process.terminate()
        assert await spare.process.wait() == 0
        old.process.terminate()
        await new.logged("took over")
        assert await statuses(new.url) == [200, 200, 200]


@slow
async def test_a_standby_outlasts_a_restart_of_postgres_and_one_server_remains(tmp_path, postgres):
    store = postgres.new_store()
    async with serving(store, tmp_path) as old, serving(store, tmp_path, "--standby") as new:
        await new.logged("standing by")
        await asyncio.to_thread(postgres.stop)
        await new.logged("standby cannot open the store")
        await asyncio.to_thread(postgres.start)
        async with greenroom.connect(old.url, token=TOKEN) as client:
            await client.sessions.create("a")
        assert await statuses(new.url) == [200, 503, 503]
        old.process.kill()
        await new.logged("took over")
        async with greenroom.connect(new.url, token=TOKEN) as client:
            assert (await client.sessions.last()).id == "a"


@slow
async def test_a_server_whose_store_was_taken_exits_with_an_error(tmp_path, postgres):
    import asyncpg

    store = postgres.new_store()
    async with serving(store, tmp_path) as old:
        admin = await asyncpg.connect(store.replace("?schema=", "?search_path="))
        await admin.execute("update partitions set epoch = nextval('epochs')")  # as a taker does
        await admin.close()
        async with greenroom.connect(old.url, token=TOKEN, patience=0) as client:
            with pytest.raises(greenroom.RuntimeStopped):
                await client.sessions.create()
        await old.logged("taken over the store")
        assert await old.process.wait() != 0


@slow
async def test_a_request_that_crosses_the_closing_of_its_connection_is_told_it_did_not_run(
    tmp_path,
):
    async with serving("store", tmp_path) as old:
        reader, writer = await asyncio.open_connection("127.0.0.1", old.port)
        old.process.terminate()
        assert b'"error":"Unreachable"' in await reader.read()
        writer.close()


async def test_a_mounted_app_is_ready_only_while_its_runtime_runs():
    runtime = greenroom.Runtime(":memory:")
    async with served(runtime) as url, aiohttp.ClientSession(url) as stranger:
        assert (await stranger.get("/readyz")).status == 503
        async with runtime:
            assert (await stranger.get("/readyz")).status == 200
        assert (await stranger.get("/readyz")).status == 503


async def test_a_standby_needs_a_shared_store_and_a_runtime_that_has_not_started(runtime):
    for unfit in (runtime, greenroom.Runtime(":memory:")):
        with pytest.raises(greenroom.InvalidArgument, match="a standby"):
            await serve(unfit, port=0, standby=True)
