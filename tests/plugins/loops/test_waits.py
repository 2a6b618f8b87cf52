"""Questions, signals and sleeps outlive restarts, cost no memory, and count exactly once."""

import asyncio
from datetime import UTC, datetime, timedelta
from typing import Annotated

import pytest
from msgspec import Meta, Struct

from greenroom import (
    Agent,
    InvalidArgument,
    Limits,
    MailboxFull,
    QuestionNotFound,
    Wait,
    workflow,
)
from tests.plugins.loops.running import finish, start
from tests.scripting import Gate, stored, until, waiting


class Refund(Struct):
    cents: Annotated[int, Meta(le=500)]

    def __post_init__(self):
        if self.cents == 13:
            raise ValueError("unlucky")


async def asleep(host):
    async with asyncio.timeout(20):
        while host.runtime.awake:
            await asyncio.sleep(0.01)


async def test_a_question_waits_asleep_and_takes_one_answer_that_fits(host):
    async def flow(run, text):
        return str(await run.ask("How much?", Refund))

    session, turn = await start(host, flow)
    await until(turn, "run.suspended")
    await asleep(host)
    session = await host.restart()
    [question] = await host.runtime.sessions.questions()
    assert (question.prompt, question.schema["required"]) == ("How much?", ["cents"])
    assert (await session.info()).waiting_for == (Wait("question", question.id),)
    assert host.runtime.awake == 0
    for wrong in ("ten", {"cents": 501}, {"cents": 13}, None):
        with pytest.raises(InvalidArgument, match="does not fit the question"):
            await session.answer(question.id, wrong)
    assert await session.questions() == [question]
    answers = [session.answer(question.id, Refund(cents), by="ops") for cents in (5, 6)]
    refused = await asyncio.gather(*answers, return_exceptions=True)
    assert sorted(type(each).__name__ for each in refused) == ["NoneType", "QuestionNotFound"]
    assert (await (await session.turn(turn.id)).result(20)).text == str(
        Refund(5 + refused.index(None))
    )
    assert [(r.outcome, r.by) for r in await stored(host.runtime, "question.resolved")] == [
        ("answered", "ops")
    ]


async def test_a_runtime_without_the_code_checks_the_schema_and_the_run_asks_again_if_need_be(host):
    async def flow(run, text):
        return str((await run.ask("How much?", Refund)).cents)

    agent = workflow(flow)
    session, turn = await start(host, agent)
    first = await waiting(session, "question")
    session = await (await host.start()).sessions.get("s")
    with pytest.raises(InvalidArgument, match=r"501 is greater than the maximum of 500.*\$.cents"):
        await session.answer(first.name, {"cents": 501})
    await session.answer(first.name, {"cents": 13})
    session = await (await host.start(agent)).sessions.get("s")
    await session.answer((await waiting(session, "question")).name, {"cents": 12})
    assert (await (await session.turn(turn.id)).result(20)).text == "12"


async def test_a_wait_that_runs_out_raises_and_a_late_answer_is_refused(host):
    async def flow(run, text):
        waits = (run.ask("Yes?", bool, 0.01), run.wait("paid", timeout=timedelta(seconds=0.01)))
        return repr([type(e) for e in await asyncio.gather(*waits, return_exceptions=True)])

    session, turn = await start(host, flow)
    assert (await turn.result(20)).text == repr([TimeoutError, TimeoutError])
    [question] = await stored(host.runtime, "question.asked")
    with pytest.raises(QuestionNotFound):
        await session.answer(question.id, True)


async def test_a_sleep_ends_at_its_stored_time_after_a_restart(host):
    now = datetime(2030, 1, 1, tzinfo=UTC)

    async def flow(run, text):
        await run.sleep(timedelta(days=3))
        return run.now().isoformat()

    session, turn = await start(host, flow, clock=lambda: now)
    assert await waiting(session, "sleep") == Wait("sleep", "", now + timedelta(days=3))
    now += timedelta(days=2)
    assert (await (await host.restart()).status()).state == "tool_exec"
    now += timedelta(days=1)
    result = await (await (await host.restart()).turn(turn.id)).result(20)
    assert result.text == "2030-01-04T00:00:00+00:00"


async def test_signals_are_kept_in_order_and_a_key_counts_once_across_restarts_and_turns(host):
    async def flow(run, text):
        return [await run.wait("paid", int) for _ in range(int(text))]

    await host.start(workflow(flow))
    session = await host.runtime.sessions.create("s")
    await session.signal("paid", 1, key="a")
    await session.signal("other", 9, key="a")
    session = await host.restart()
    await asyncio.gather(
        *(session.signal("paid", n, key=key) for n, key in [(1, "a"), (2, "b")] * 2)
    )
    turn = await session.send("3", key="a")
    assert await waiting(session, "signal") == Wait("signal", "paid")
    await session.signal("paid", 3)
    await session.signal("paid", 4)
    assert (await turn.result(20)).output == [1, 2, 3]
    await session.signal("paid", 2, key="b")
    turn = await session.send("2")
    await session.signal("paid", 5)
    assert (await turn.result(20)).output == [4, 5]


async def test_a_signal_of_the_wrong_type_raises_in_the_run_and_kept_ones_are_bounded(host):
    async def flow(run, text):
        await run.wait("paid", Refund)

    session, turn = await start(host, flow, limits=Limits(queued_inputs=1))
    await waiting(session, "signal")
    await session.signal("noise")
    with pytest.raises(MailboxFull, match="keeps 1 signals"):
        await session.signal("noise")
    await session.signal("paid", "lots")
    assert "the signal 'paid' does not fit its type" in (await turn.result(20)).error


async def test_the_loser_of_a_race_is_withdrawn_and_its_signal_is_kept(host):
    async def flow(run, text):
        waits = [run.wait("first"), run.wait("second"), run.ask("Well?"), run.sleep(999)]
        racers = [asyncio.create_task(each) for each in waits]
        await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        for racer in racers:
            racer.cancel()
        await run.wait("go")
        return await run.wait("second")

    session, turn = await start(host, flow)
    await until(turn, "run.suspended")
    await asyncio.gather(session.signal("first"), session.signal("second", "kept"))
    await until(turn, "question.resolved")
    session = await host.restart()
    assert await session.questions() == []
    await session.signal("go")
    assert (await (await session.turn(turn.id)).result(20)).text == "kept"
    assert len(await stored(host.runtime, "signal.received")) == 4


async def test_a_cancel_closes_what_a_run_waits_for(host):
    async def flow(run, text):
        await asyncio.gather(run.ask("Well?"), run.sleep(999))

    session, turn = await start(host, flow)
    await until(turn, "run.suspended")
    await session.cancel()
    assert (await turn.result(20)).status == "cancelled"
    assert (await session.questions(), (await session.info()).waiting_for) == ([], ())
    assert [r.outcome for r in await stored(host.runtime, "question.resolved")] == ["withdrawn"]


async def test_a_finally_block_does_nothing_when_the_run_is_only_suspended(host):
    cleaned, unwound = [], []

    async def flow(run, text):
        try:
            await run.wait("go")
        finally:
            unwound.append(1)
            await run.step(cleaned.append, 1)

    session, turn = await start(host, flow)
    await until(turn, "run.suspended")
    await asleep(host)
    assert (unwound, cleaned) == ([1], [])
    await session.signal("go")
    assert ((await turn.result(20)).status, cleaned) == ("completed", [1])


async def test_a_short_wait_stays_in_memory(host):
    async def flow(run, text):
        await run.sleep(0.3)

    assert (await finish(host, flow)).status == "completed"
    assert await stored(host.runtime, "run.suspended") == []


@pytest.mark.parametrize("early", [True, False])
async def test_a_sub_agent_s_questions_and_signals_are_reached_from_above(host, early):
    @workflow
    async def inner(run, text):
        return f"{await run.ask('Who?')} {await run.wait('paid')}"

    @workflow
    async def middle(run, text):
        return await run.delegate(inner, text)

    outer = Agent(model="offline", tools=[middle])
    session, turn = await start(host, outer, '!middle {"task": "go"}')
    question = (await until(turn, "question.asked")).data
    assert await session.questions() == [question] and question.session_id != "s"
    status = await session.status()
    assert (status.state, status.waiting_for) == (
        "awaiting_approval",
        (Wait("question", question.id),),
    )
    if early:
        await session.signal("paid", 450)
    session = await host.restart()
    await session.answer(question.id, "Ada")
    if not early:
        await waiting(session, "signal")
        await session.signal("paid", 450)
    assert (await (await session.turn(turn.id)).result(20)).text == "middle: Ada 450"


async def test_sessions_that_ask_do_not_crowd_out_those_that_wait_for_approval(host):
    async def flow(run, text):
        await (run.ask("Well?") if text == "ask" else run.call(gate))

    gate = Gate(approval=True)
    session, _ = await start(host, flow)
    await waiting(session, "approval")
    for _ in range(3):
        other = await host.runtime.sessions.create()
        await other.send("ask")
        await waiting(other, "question")
    assert len(await host.runtime.sessions.approvals(limit=1)) == 1
    assert len(await host.runtime.sessions.questions(limit=2)) == 2
