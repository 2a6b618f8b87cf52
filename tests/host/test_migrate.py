import asyncio
import json
import sys
from contextlib import aclosing
from datetime import timedelta

import pytest

from greenroom import Agent, InvalidArgument, JournalError, Runtime, SessionDamaged, StoreLocked
from greenroom.actors import SessionView
from greenroom.kernel.journal import Query, repair
from greenroom.kernel.journal.record import seal
from greenroom.migrate import migrate
from greenroom.runtime import journal_for
from tests.bus.receivers import Receiver, record, until_standing
from tests.kernel.journal.notes import drain
from tests.plugins.postgres.conftest import server, url  # noqa: F401

pytest.importorskip("asyncpg")

AGENTS = [Agent(model="offline")]
KILLED = """
import asyncio, os, sys
from greenroom.migrate import migrate
asyncio.run(migrate(*sys.argv[1:], progress=lambda _: os._exit(9)))
"""


@pytest.fixture(params=["to PostgreSQL", "to a folder"])
def stores(request, tmp_path, url):  # noqa: F811
    pair = (str(tmp_path / "store"), url)
    return pair if request.param == "to PostgreSQL" else pair[::-1]


async def fill(store):
    async with Runtime(store, agents=AGENTS) as runtime:
        sessions = runtime.sessions
        async with runtime.bus.subscribe("job.*", name="../Jobs") as jobs:
            for name in ("a\0", "A", "gone", "語"):
                session = await sessions.create(name, metadata={"n": name})
                await (await session.send(f"parcel \0 {name}", key="k")).result()
                await session.record("job.done", name)
            assert [(await anext(jobs)).data for _ in range(2)] == ["a\0", "A"]
        await (await sessions.create("child", parent="A")).send("later", at=timedelta(days=1))
        await (await sessions.shared("team")).remember("colour", "green")
        await sessions.delete("gone")
        await (await sessions.create("gone")).record("job.done", "again")


async def contents(store):
    journal = journal_for(store, read_only=True)
    await journal.open()
    try:
        feed = [(placed.partition, placed.event) for placed in await drain(journal, limit=500)]
        return feed, await journal.entries(Query()), await journal.search("parcel", 9)
    finally:
        await journal.close()


def session_file(folder, start):
    [path] = folder.glob(f"sessions/*/{start}*.jsonl")
    return path


async def test_the_copy_is_whole_and_carries_on(stores):
    source, target = stores
    await fill(source)
    steps = []
    copied = await migrate(source, target, progress=steps.append)
    feed, *_ = found = await contents(target)
    assert found == await contents(source)
    assert (copied.sessions, copied.deleted, copied.subscriptions) == (6, 1, 1)
    assert copied.events == len(feed) - 1
    assert [(each.step, each.done, each.total) for each in steps] == [
        (step, len(feed), len(feed)) for step in ("copy", "verify")
    ]
    async with Runtime(target, agents=AGENTS) as runtime:
        session = await runtime.sessions.get("A")
        await session.send("parcel \0 A", key="k")
        assert (await session.info()).turn_count == 1
        assert len(await (await runtime.sessions.get("child")).timers()) == 1
        assert len(await (await runtime.sessions.shared("team")).memories()) == 1
        await session.record("job.done", "new")
        async with runtime.bus.subscribe("job.*", name="../Jobs") as jobs:
            assert [(await anext(jobs)).data for _ in range(3)] == ["語", "again", "new"]


async def test_held_and_parked_events_and_a_pending_retry_are_carried(stores):
    source, target = stores
    async with Runtime(source) as runtime:
        parking = await runtime.bus.attach("job.*", Receiver(*"ab"), name="n", max_attempts=1)
        await record(runtime, "a", 1)
        await record(runtime, "b", 2)
        await until_standing(runtime, (0, 0, 2))
        await parking.close()
        await runtime.bus.attach("job.*", Receiver(*"bc"), name="n")
        await record(runtime, "c", 3, 4)
        await until_standing(runtime, (2, 1, 2))
    async with Runtime(source) as runtime:
        await runtime.bus.retry("n", session_id="b")
    await migrate(source, target)
    async with Runtime(target) as runtime:
        assert [event.data for event in await runtime.bus.parked("n")] == [1]
        await runtime.bus.attach("job.*", receiver := Receiver(), name="n")
        await until_standing(runtime, (0, 0, 1))
        assert sorted(receiver.got) == [("b", 2), ("c", 3), ("c", 4)]


async def test_unknown_fields_and_long_sessions_survive_a_round_trip(tmp_path, url):  # noqa: F811
    def records(folder):
        found = map(json.loads, session_file(folder, "long").read_bytes().splitlines())
        return [{**record, "pos": None, "crc": None} for record in found]

    async with Runtime(tmp_path / "first", agents=AGENTS) as runtime:
        session = await runtime.sessions.create("long")
        for _ in range(3):
            await session.add_message("user", "long " * 150_000)
    path = session_file(tmp_path / "first", "long")
    first, *rest = path.read_bytes().splitlines(keepends=True)
    record = {key: value for key, value in json.loads(first).items() if key != "crc"}
    record |= {"trace": {"pos": 7}, "data": {**record["data"], "colour": 10**30}}
    path.write_bytes(b"".join([seal(json.dumps(record, separators=(",", ":")).encode()), *rest]))
    await migrate(tmp_path / "first", url)
    await migrate(url, tmp_path / "second")
    assert records(tmp_path / "second") == records(tmp_path / "first")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["first", "second"]


async def test_a_killed_migration_leaves_nothing_and_can_be_run_again(stores):
    source, target = stores
    await fill(source)
    killed = await asyncio.create_subprocess_exec(sys.executable, "-c", KILLED, source, target)
    assert await killed.wait() == 9
    assert await contents(target) == ([], [], [])
    assert await migrate(source, target) == await migrate(source, target)
    assert await contents(target) == await contents(source)


async def test_a_store_with_other_data_or_in_use_is_left_alone(stores):
    source, target = stores
    with pytest.raises(JournalError, match="no store"):
        await migrate(source, target)
    await fill(source)
    async with Runtime(target, agents=AGENTS) as runtime:
        await runtime.sessions.create("other")
        with pytest.raises(StoreLocked):
            await migrate(source, target)
    before = await contents(target)
    with pytest.raises(InvalidArgument, match="another store"):
        await migrate(source, target)
    assert await contents(target) == before


async def test_a_folder_that_holds_other_files_is_refused(tmp_path, url):  # noqa: F811
    await fill(url)
    (tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "notes.txt", url, ":memory:"):
        with pytest.raises(InvalidArgument):
            await migrate(url, target)
    assert [each.name for each in tmp_path.iterdir()] == ["notes.txt"]


async def test_damage_is_refused_until_it_is_repaired(tmp_path, url):  # noqa: F811
    await fill(tmp_path)
    path = session_file(tmp_path, "child")
    path.write_bytes(path.read_bytes().replace(b"session.created", b"session.cremate"))
    with pytest.raises(SessionDamaged, match="repair"):
        await migrate(tmp_path, url)
    repair(tmp_path, SessionView())
    await migrate(tmp_path, url)
    async with (
        Runtime(url, agents=AGENTS) as runtime,
        aclosing((await runtime.sessions.get("child")).events()) as events,
    ):
        assert [(await anext(events)).topic for _ in "12"] == ["journal.lost", "input.accepted"]
