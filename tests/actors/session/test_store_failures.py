"""What sessions do when an append or a purge fails, or when a delete overtakes them."""

import asyncio
import gc
from contextlib import aclosing
from random import Random

import pytest

from greenroom import (
    Agent,
    ContextOverflow,
    Hook,
    JournalError,
    Model,
    SessionDamaged,
    SessionNotFound,
    Usage,
)
from greenroom.actors import Capacity, ModelReply, SessionView, Text
from greenroom.actors.session.billing import Billing
from greenroom.actors.session.settings import Settings
from greenroom.kernel.journal import JsonlJournal
from greenroom.kernel.journal.jsonl.checkpoint import Checkpointer
from greenroom.testing import crash
from tests.kernel.journal.jsonl.fragile_disk import FragileDisk
from tests.scripting import Gate, Script, outcomes, say, texts, until


@pytest.fixture
def disk(host):
    disk = FragileDisk(Random(0))
    host.store = JsonlJournal("/store", SessionView(), disk=disk)
    return disk


async def test_a_delete_whose_purge_fails_still_ends_waits_and_is_published(host, monkeypatch):
    async def fail(_):
        raise JournalError("the disk is full")

    session = await host.session(gate := Gate())
    turn = await session.send("go")
    await gate.reached()
    async with host.runtime.bus.subscribe("session.deleted") as deleted:
        with monkeypatch.context() as patch, pytest.raises(JournalError, match="not yet purged"):
            patch.setattr(Checkpointer, "purge", fail)
            await host.runtime.sessions.delete("s")
        with pytest.raises(SessionNotFound):
            await turn.result(20)
        assert (await anext(deleted)).session_id == "s"


async def test_a_session_made_again_during_the_purge_is_not_taken_for_the_old(host, monkeypatch):
    purge = Gate()
    await host.session(gate := Gate())
    sessions = host.runtime.sessions
    monkeypatch.setattr(Checkpointer, "purge", lambda _: purge.run(None, None))
    async with host.runtime.bus.subscribe("session.*") as events:
        deleting = asyncio.create_task(sessions.delete("s"))
        await purge.reached()
        try:
            turn = await (await sessions.create("s")).send("go")
        finally:
            purge.open()
        await deleting
        gate.open()
        assert (await turn.result(20)).status == "completed"
        assert [(await anext(events)).topic for _ in "12"] == ["session.deleted", "session.created"]


async def test_a_delete_drops_the_reports_that_the_next_session_would_inherit(
    host, disk, monkeypatch
):
    summary = Gate()
    model = Script("one", ContextOverflow("too long"), summary, usage=Usage(10))
    session = await host.session(model=model)
    monkeypatch.setattr(Settings, "retry_delay", lambda *_: 3600)
    await say(session)
    await session.send("go")
    await summary.reached()
    disk.failure_rate = 1
    summary.open()
    await asyncio.sleep(0)
    with pytest.raises(JournalError):
        await session.rename("never stored")
    disk.failure_rate = 0
    await host.runtime.sessions.delete("s")
    assert host.runtime.awake == 0


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_tool_that_an_unstored_cancel_stopped_counts_as_cancelled(host, disk, idempotent):
    gate = Gate(idempotent=idempotent)
    session = await host.session(gate.call, tools=[gate])
    turn = await session.send("go")
    await gate.reached()
    disk.failure_rate = 1
    with pytest.raises(JournalError):
        await session.cancel()
    disk.failure_rate = 0
    await turn.result(20)
    assert (await outcomes(session), gate.runs) == (["cancelled"], 1)


async def test_deltas_that_are_lost_with_a_failed_append_leave_no_wrong_text(host, disk):
    class Retrying(Model):
        name = "test:retrying"

        async def generate(self, request, stream):
            await started.run(None, None)
            stream.text("wrong")
            await go_on.run(None, None)
            renaming.append(asyncio.create_task(session.rename("never stored")))
            while not host.runtime._local.actors.get("s").actor.outbox.pending:
                await asyncio.sleep(0)
            stream.reset()
            stream.text("right")
            return ModelReply([Text("right")])

    started, go_on, renaming, shown = Gate(), Gate(), [], ""
    session = await host.session(model=Retrying())
    turn = await session.send("go")
    started.open()
    async with asyncio.timeout(20), aclosing(turn.events()) as events:
        async for event in events:
            if event.topic in ("turn.delta", "turn.reset"):
                shown = shown + event.data.text if event.topic == "turn.delta" else ""
            if shown == "wrong" and not renaming:
                disk.failure_rate = 1
                go_on.open()
                while not renaming:
                    await asyncio.sleep(0)
                with pytest.raises(JournalError):
                    await renaming[0]
                disk.failure_rate = 0
    assert shown == "right"


@pytest.mark.parametrize("failure_rate", [0, 1])
async def test_a_compaction_that_a_cancel_overtakes_is_paid_for_once(host, disk, failure_rate):
    summary = Gate()
    model = Script("one", ContextOverflow("too long"), summary, usage=Usage(10))
    session = await host.session(model=model)
    await say(session)
    await session.send("go")
    await summary.reached()
    disk.failure_rate = failure_rate
    summary.open()
    await asyncio.sleep(0)  # the summary is reported, and not yet stored
    if failure_rate:
        with pytest.raises(JournalError):
            await session.rename("never stored")
        disk.failure_rate = 0
    assert await session.cancel()
    await until(session, "context.compacted")
    assert (await session.info()).usage.prompt_tokens == 20


async def test_a_crash_beside_a_failed_append_leaves_no_error_unheard(host, disk, monkeypatch):
    unheard = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: unheard.append(context))
    monkeypatch.setattr("greenroom.actors.session.snapshots._EVERY", 1)
    session = await host.session()
    await session.rename("so that a snapshot falls due")
    disk.failure_rate = 1
    await asyncio.gather(session.rename("lost"), crash(session), return_exceptions=True)
    disk.failure_rate = 0
    await say(session)
    gc.collect()
    assert unheard == []


@pytest.mark.parametrize("call", ["fork", "messages"])
async def test_a_read_that_a_delete_cuts_short_is_refused(host, monkeypatch, call):
    async def delete_and_read(*_, **__):
        monkeypatch.undo()
        await host.runtime.sessions.delete("s")
        return []

    session = await host.session()
    await say(session)
    for read in ("read", "read_back"):
        monkeypatch.setattr(host.runtime.journal, read, delete_and_read)
    with pytest.raises(SessionNotFound):
        await getattr(session, call)()
    assert await host.runtime.sessions.list() == []


@pytest.mark.parametrize("made_again", [False, True])
async def test_a_stream_that_a_delete_overtakes_has_no_gap_and_no_stranger(
    host, monkeypatch, made_again
):
    async def delete_and_read(*args, **options):
        monkeypatch.undo()
        await session.rename("the last event")
        await host.runtime.sessions.delete("s")
        if made_again:
            await host.runtime.sessions.create("s")
        return await host.runtime.journal.read(*args, **options)

    session = await host.session()
    await say(session)
    monkeypatch.setattr(host.runtime.journal, "read", delete_and_read)
    with pytest.raises(SessionNotFound):
        await anext(session.events())


async def test_a_session_takes_input_again_as_soon_as_its_file_is_mended(host):
    session = await host.session()
    await say(session, "one")
    session = await host.restart()
    [path] = host.store.glob("sessions/*/s-*.jsonl")
    kept = path.rename(host.store / "kept")
    path.mkdir()
    with pytest.raises(SessionDamaged, match=path.name):
        await session.send("refused")
    path.rmdir()
    kept.rename(path)
    await say(session, "two")
    assert await texts(session) == ["one", "done", "two", "done"]


async def test_a_step_whose_admission_is_not_stored_is_asked_and_charged_once(host, disk):
    model = Script(first := Gate(), second := Gate(), usage=Usage(10))
    model.capacity = Capacity(1)
    runtime = await host.start(Agent(model=model))
    other = await runtime.sessions.create()
    await other.send("go")
    await first.reached()
    session = await runtime.tenant("acme").sessions.create()
    turn = await session.send("go")
    disk.failure_rate = 1
    first.open()
    with pytest.raises(JournalError):
        await session.rename("never stored")
    disk.failure_rate = 0
    await second.reached()
    second.open()
    assert (await turn.result(20)).text == "opened"
    assert (await runtime.tenant("acme").usage()).total_tokens == 10


async def test_a_result_that_an_unstored_cancel_found_in_its_hook_is_not_unknown(host, disk):
    gate, hook = Gate().open(), Gate()
    hooks = [Hook("on_result", hook.run)]
    session = await host.session(gate.call, tools=[gate], runtime={"hooks": hooks})
    turn = await session.send("go")
    await hook.reached()
    disk.failure_rate = 1
    with pytest.raises(JournalError):
        await session.cancel()
    disk.failure_rate = 0
    await turn.result(20)
    assert "The tool did run" in (await texts(session))[2]


async def test_a_step_ends_with_the_pause_that_stores_its_cost(host, monkeypatch):
    """A stop may wait for the disk to take a charge, long after it has paused the turns."""
    session = await host.session(gate := Gate(), runtime={"drain_seconds": 0})
    await session.send("go")
    await gate.reached()
    [cell] = host.runtime._local.actors
    steps = [*cell.actor._jobs._running.values()]

    async def settle(*_):
        await asyncio.wait([step.task for step in steps], timeout=5)
        ended.extend(step.task.done() for step in steps)

    ended = []
    monkeypatch.setattr(Billing, "settle", settle)
    await host.stop()
    assert ended == [True]
