import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from greenroom import Agent, InvalidArgument, Run, Runtime, ToolCall, blocking, step, workflow
from greenroom.testing import Clock
from tests.scripting import Gate, Script, outcomes

START = datetime(2030, 1, 1, tzinfo=UTC)
DAY = timedelta(days=1)


@pytest.fixture
def clock():
    return Clock(START)


@pytest.fixture
async def start(tmp_path, clock):
    """Gives the session "s" in a new runtime on the same store."""
    running = []

    async def start(agent=None, **options):
        while running:
            await running.pop().stop()
        if agent is None:
            return None
        runtime = Runtime(tmp_path, agents=[agent], clock=clock, drain_seconds=0, **options)
        running.append(await runtime.__aenter__())
        return await runtime.sessions.get_or_create("s")

    yield start
    await start()


@workflow
async def two_days(run: Run, text: str) -> str:
    await run.sleep(DAY)
    first = run.now()
    await run.sleep(DAY)
    return f"{first.day} {run.now().day}"


async def inputs(session):
    return [(m.text, m.at) for m in await session.messages() if m.role == "user"]


async def test_two_sleeps_in_a_row_end_in_one_advance_right_after_the_send(start, clock):
    turn = await (await start(two_days)).send("go")
    await clock.advance(2 * DAY)
    assert (await turn.result(0)).text == "2 3"
    assert clock() == START + 2 * DAY


async def test_a_run_that_awaits_something_else_after_a_record_is_waited_for(start, clock):
    @workflow
    async def flow(run: Run, text: str) -> str:
        await run.sleep(1)
        await asyncio.sleep(0.03)
        await run.sleep(1)
        return "done"

    turn = await (await start(flow)).send("go")
    await clock.advance(2)
    assert (await turn.result(0)).text == "done"


async def test_nothing_fires_early(start, clock):
    session = await start(two_days)
    await session.send("go")
    await clock.advance(2 * DAY - timedelta(microseconds=1))
    assert [wait.until for wait in (await session.status()).waiting_for] == [START + 2 * DAY]


async def test_timers_and_each_day_of_a_schedule_fire_in_order_in_a_sleeping_session(start, clock):
    agent = Agent(model="offline")
    session = await start(agent)
    await session.schedule("daily", cron="0 9 * * *")
    await session.send("once", at=DAY)
    session = await start(agent)
    await clock.advance(3 * DAY)
    hours = [(text, (at - START) // timedelta(hours=1)) for text, at in await inputs(session)]
    assert hours == [("daily", 9), ("once", 24), ("daily", 33), ("daily", 57)]
    assert (await session.status()).state == "idle"


async def test_time_that_passes_with_no_runtime_is_downtime(start, clock):
    agent = Agent(model="offline")
    await (await start(agent)).schedule("daily", cron="0 9 * * *")
    await start()
    await clock.advance(3 * DAY)
    session = await start(agent)
    await clock.advance(0)
    assert await inputs(session) == [("daily", START + 3 * DAY)]


async def test_a_runtime_that_does_not_resume_leaves_sleeping_timers(start, clock):
    agent = Agent(model="offline")
    await (await start(agent)).send("later", at=DAY)
    session = await start(agent, resume=False)
    await clock.advance(2 * DAY)
    assert await inputs(session) == []


async def test_an_approval_expires(start, clock):
    gate = Gate(approval=True)
    session = await start(Agent(model=Script(ToolCall("gate")), tools=[gate], approval_timeout=60))
    await session.send("go")
    await clock.advance(59)
    assert len(await session.approvals()) == 1
    await clock.advance(1)
    assert await outcomes(session) == ["denied"]


async def test_timeouts_and_backoffs_pass_in_sub_agents_too(start, clock):
    attempts = []

    @step(retries=2, backoff=1)
    def flaky() -> None:
        attempts.append(clock())
        if len(attempts) < 3:
            raise OSError

    @workflow
    async def child(run: Run, text: str) -> str:
        waits = run.ask("Well?", timeout=DAY), run.wait("paid", timeout=2 * DAY)
        errors = await asyncio.gather(*waits, return_exceptions=True)
        return " ".join(type(error).__name__ for error in errors)

    @workflow
    async def parent(run: Run, text: str) -> str:
        answer = await run.delegate(child, text)
        await run.step(flaky)
        return answer

    turn = await (await start(parent)).send("go")
    await clock.advance(3 * DAY)
    assert (await turn.result(0)).text == "TimeoutError TimeoutError"
    assert START + 2 * DAY == attempts[0] < attempts[1] < attempts[2] < START + 3 * DAY


async def test_many_sessions_fire_at_the_same_time_incognito_ones_too(clock):
    async with Runtime(":memory:", agents=[two_days], clock=clock, max_active=5) as runtime:
        sessions = [await runtime.sessions.create(incognito=n % 9 == 0) for n in range(100)]
        turns = [await session.send("go") for session in sessions]
        await clock.advance(2 * DAY)
        assert {(await turn.result(0)).text for turn in turns} == {"2 3"}


async def test_a_tool_that_never_returns_is_named_and_the_clock_stays(start, clock):
    gate = Gate()
    await (await start(Agent(model=Script(gate.call), tools=[gate]))).send("go")
    await gate.reached()
    with pytest.raises(TimeoutError, match=r"\['s'\] are still busy"):
        await clock.advance(DAY, timeout=0.05)
    assert clock() == START


def test_blocking_code_advances_it_through_the_runtime(clock):
    with blocking(Runtime(":memory:", agents=[two_days], clock=clock)) as runtime:
        turn = runtime.sessions.create().send("go")
        runtime.clock.advance(2 * DAY)
        assert turn.result(0).text == "2 3"


async def test_what_a_clock_cannot_do_is_refused(clock):
    for span in (-1, -DAY, float("nan"), float("inf"), timedelta.max, START, "1"):
        with pytest.raises(InvalidArgument):
            await clock.advance(span)
    with pytest.raises(InvalidArgument, match="zone"):
        Clock(datetime(2030, 1, 1))
