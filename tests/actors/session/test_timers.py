from datetime import UTC, datetime, timedelta

import pytest

from greenroom import Agent, InvalidArgument, TurnNotFound
from tests.scripting import Gate, Script, say, texts, until

SOON, TOMORROW = timedelta(milliseconds=50), timedelta(days=1)


async def start_in_two_days(host):
    return await host.start(Agent(model=Script()), clock=lambda: datetime.now(UTC) + 2 * TOMORROW)


async def test_a_timer_wakes_a_sleeping_session(host):
    session = await host.session(runtime={"idle_seconds": 0.001})
    began = datetime.now(UTC)
    assert (await say(session, "ring", at=SOON)).text == "done"
    assert (await session.messages())[0].at >= began + SOON


async def test_timers_are_durable_listed_in_order_and_can_be_cancelled(host):
    session = await host.session()
    late, early = (
        await session.send("late", at=1.5 * TOMORROW),
        await session.send("early", at=TOMORROW),
    )
    await session.wait_idle()
    assert [timer.text for timer in await session.timers()] == ["early", "late"]
    await session.cancel_timer(early.id)
    assert (await early.result()).status == "cancelled"
    with pytest.raises(TurnNotFound):
        await session.cancel_timer(early.id)
    session = await (await start_in_two_days(host)).sessions.get("s")
    await (await session.turn(late.id)).result()
    assert (await texts(session), await session.timers()) == (["late", "done"], [])


async def test_a_timer_queues_when_due_and_not_when_set(host):
    session = await host.session(gate := Gate())
    await session.send("running")
    await session.send("timer", at=6 * SOON)
    await session.send("queued")
    await until(session, "input.due")
    gate.open()
    await session.wait_idle()
    assert (await texts(session))[::2] == ["running", "queued", "timer"]


async def test_archiving_holds_timers(host):
    session = await host.session()
    turn_id = (await session.send("ring", at=TOMORROW)).id
    await session.archive()
    session = await (await start_in_two_days(host)).sessions.get("s")
    assert len(await session.timers()) == 1
    await session.unarchive()
    assert (await (await session.turn(turn_id)).result()).text == "done"


@pytest.mark.parametrize("at", [datetime(2999, 1, 1), 5, timedelta.max])
async def test_a_time_that_means_nothing_is_refused(host, at):
    with pytest.raises(InvalidArgument):
        await (await host.session()).send("ring", at=at)
