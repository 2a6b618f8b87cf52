import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from greenroom import (
    Agent,
    InvalidArgument,
    JournalError,
    Retention,
    Run,
    Runtime,
    SessionArchived,
    SessionNotFound,
    workflow,
)
from greenroom.testing import Clock
from tests.plugins.postgres.conftest import server  # noqa: F401
from tests.scripting import Gate, Script, say, stored_bytes, until

DAY = timedelta(days=1)
POLICY = Retention(archive_after=30 * DAY, delete_after=90 * DAY)


@pytest.fixture(params=["folder", pytest.param("postgres", marks=pytest.mark.slow)])
def store(request, host):
    if request.param == "postgres":
        host.store = request.getfixturevalue("server").new_store()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def start(host, clock, store):
    async def start(*agents, retention=POLICY):
        return await host.start(Agent(model="offline"), *agents, clock=clock, retention=retention)

    return start


async def fates(runtime):
    """Whether each top-level session is archived."""
    return {each.id: each.archived for each in await runtime.sessions.list(archived=None)}


async def test_a_session_is_archived_and_then_deleted_with_its_children(start, clock, tmp_path):
    runtime = await start()
    await say(await runtime.sessions.create("old"), "a secret")
    await runtime.sessions.create("child", parent="old")
    await runtime.sessions.create("hidden", incognito=True)
    await (await runtime.sessions.shared("team")).remember("key", "value")
    async with runtime.bus.subscribe("session.*") as events:
        await clock.advance(30 * DAY - timedelta(seconds=1))
        await runtime.sessions.create("new")
        assert await fates(runtime) == {"old": False, "hidden": False, "new": False}
        await clock.advance(1)
        assert await fates(runtime) == {"old": True, "hidden": True, "new": False}
        await clock.advance(60 * DAY)
        assert await fates(runtime) == {"new": True}
        seen = [await anext(events) for _ in range(7)]
    assert sorted((e.topic, e.session_id) for e in seen[1:]) == [
        *(("session.archived", id) for id in ("hidden", "new", "old")),
        *(("session.deleted", id) for id in ("child", "hidden", "old")),
    ]
    assert b"a secret" not in stored_bytes(tmp_path)
    assert await (await runtime.sessions.shared("team")).memories()
    assert runtime.awake == 1


@pytest.mark.parametrize("below", [False, True], ids=["itself", "a descendant"])
async def test_a_session_that_waits_is_kept_until_it_has_been_idle_for_the_age(start, clock, below):
    @workflow
    async def waits(run: Run, text: str) -> None:
        match text:
            case "question":
                await run.ask("Well?", bool)
            case "signal":
                await run.wait("paid", int)
            case "sleep":
                await run.sleep(1000 * DAY)
            case "approval":
                await run.call(Gate(approval=True))

    runtime = await start(waits)
    kinds, sessions = ["question", "signal", "sleep", "approval", "timer", "schedule"], {}
    for kind in kinds:
        session = await runtime.sessions.create(kind, agent=waits)
        if below:
            middle = await runtime.sessions.create(parent=kind)
            session = await runtime.sessions.create(agent=waits, parent=middle.id)
        if kind == "schedule":
            await session.schedule("leap day", cron="0 0 29 2 *")
        else:
            await session.send(kind, at=1000 * DAY if kind == "timer" else None)
        sessions[kind] = session
    await clock.advance(100 * DAY)
    assert await fates(runtime) == dict.fromkeys(kinds, False)

    for session in sessions.values():
        await session.cancel()
        for timer in await session.timers():
            await session.cancel_timer(timer.turn_id)
    await clock.advance(30 * DAY - timedelta(seconds=1))
    assert await fates(runtime) == dict.fromkeys(kinds, False)
    await clock.advance(1)
    assert await fates(runtime) == dict.fromkeys(kinds, True)


async def test_a_session_that_runs_is_kept_and_any_clock_function_is_followed(host, store):
    gate, now = Gate(), datetime(2030, 1, 1, tzinfo=UTC)
    options = {"clock": lambda: now, "retention": Retention(delete_after=timedelta(seconds=0.5))}
    runtime = await host.start(Agent(model=Script(gate)), **options)
    await runtime.sessions.create("idle")
    turn = await (await runtime.sessions.create("running")).send("go")
    await gate.reached()
    async with runtime.bus.subscribe("session.deleted") as deleted:
        now += DAY
        assert (await anext(deleted)).session_id == "idle"
        gate.open()
        assert (await turn.result()).status == "completed"
        now += DAY
        assert (await anext(deleted)).session_id == "running"


async def test_any_event_in_the_tree_but_archiving_starts_the_age_again(start, clock):
    runtime = await start()
    ids = ["unarchived", "remembered", "parent", "archived"]
    unarchived, remembered, _, archived = [await runtime.sessions.create(id) for id in ids]
    await clock.advance(20 * DAY)
    await remembered.remember("key", "value")
    await runtime.sessions.create(parent="parent")
    await archived.archive()
    await clock.advance(20 * DAY)
    await unarchived.unarchive()
    await clock.advance(9 * DAY)
    assert await fates(runtime) == dict(zip(ids, [False, False, False, True], strict=True))
    await clock.advance(41 * DAY)
    assert await fates(runtime) == dict.fromkeys(ids[:3], True)


async def test_what_fell_due_while_stopped_is_done_after_the_start(host, start, clock):
    runtime = await start(retention=None)
    await asyncio.gather(*(runtime.sessions.create() for _ in range(50)))
    await clock.advance(60 * DAY)
    await runtime.sessions.create("younger")
    await host.stop()
    await clock.advance(40 * DAY)
    runtime = await start()
    await until(await runtime.sessions.get("younger"), "session.archived")
    assert await fates(runtime) == {"younger": True}


@pytest.mark.parametrize(
    ("action", "to"),
    [
        ("delete_after", "its child"),
        pytest.param("delete_after", "a new child", marks=pytest.mark.slow),
        pytest.param("delete_after", "the session", marks=pytest.mark.slow),
        pytest.param("archive_after", "the session", marks=pytest.mark.slow),
    ],
)
async def test_input_at_any_moment_of_a_sweep_is_kept_or_refused_and_never_lost(
    start, clock, monkeypatch, action, to
):
    """The input is sent after each of the sweep's calls of the store in turn."""
    runtime = await start(retention=Retention(**{action: DAY}))
    sessions, sending, calls_left = runtime.sessions, None, -1

    async def send():
        target = await sessions.create(parent=root.id) if to == "a new child" else old
        await target.send("wait", at=1000 * DAY)
        return target

    def followed_by_input(method):
        async def call(*args, **kwargs):
            nonlocal sending, calls_left
            if (calls_left := calls_left - 1) == 0:
                sending = asyncio.create_task(send())
                await asyncio.wait([sending], timeout=0.02)  # it may be held until the sweep ends
            return await method(*args, **kwargs)

        return call

    for name in ("entries", "read_back", "delete"):
        monkeypatch.setattr(
            runtime.journal, name, followed_by_input(getattr(runtime.journal, name))
        )
    kept = 0
    while True:
        root = await sessions.create()
        old = root if to == "the session" else await sessions.create(parent=root.id)
        await clock.advance(DAY - timedelta(seconds=1))
        sending, calls_left = None, kept + 1
        await clock.advance(1)
        calls_left = -1
        try:
            target = await (sending or send())
        except (SessionNotFound, SessionArchived):
            break
        assert not (await root.info()).archived and await target.timers()
        await sessions.delete(root.id)
        kept += 1
    assert kept >= 5


async def test_a_sweep_reads_what_has_fallen_due_and_not_the_store(start, clock, monkeypatch):
    runtime = await start()
    await asyncio.gather(*(runtime.sessions.create() for _ in range(100)))
    await clock.advance(timedelta(hours=1))
    await runtime.sessions.create("due")
    await clock.advance(timedelta(hours=1))
    await asyncio.gather(*(runtime.sessions.create() for _ in range(100)))
    await clock.advance(30 * DAY - timedelta(minutes=90))
    entries, read = runtime.journal.entries, []

    async def counted(query):
        read.extend(rows := await entries(query))
        return rows

    monkeypatch.setattr(runtime.journal, "entries", counted)
    await clock.advance(timedelta(hours=1))
    assert len(read) < 25
    assert len(await runtime.sessions.list(archived=True, limit=1000)) == 101


async def test_a_delete_that_fails_stops_no_other_and_is_tried_again(start, clock, monkeypatch):
    runtime = await start(retention=Retention(delete_after=DAY))
    stuck, _ = [await runtime.sessions.create(id) for id in ("stuck", "other")]
    delete = runtime.journal.delete

    async def failing(session_id, *details):
        if session_id == "stuck":
            raise JournalError("the disk is full")
        return await delete(session_id, *details)

    monkeypatch.setattr(runtime.journal, "delete", failing)
    await clock.advance(DAY)
    assert await fates(runtime) == {"stuck": False}
    assert (await stuck.status()).state == "idle"
    monkeypatch.undo()
    await clock.advance(60)
    assert await fates(runtime) == {}


@pytest.mark.parametrize(
    "ages",
    [
        {},
        {"delete_after": 30},
        {"archive_after": timedelta()},
        {"delete_after": -DAY},
        {"delete_after": timedelta.max},
        {"archive_after": DAY, "delete_after": DAY},
    ],
)
def test_ages_that_make_no_sense_are_refused(ages):
    with pytest.raises(InvalidArgument):
        Retention(**ages)


@pytest.mark.parametrize("options", [{"read_only": True}, {"resume": False}, {"retention": DAY}])
def test_a_runtime_that_could_not_keep_a_retention_refuses_it(options):
    with pytest.raises(InvalidArgument, match=r"[Rr]etention"):
        Runtime(":memory:", **{"retention": POLICY} | options)
