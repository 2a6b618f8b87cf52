"""Crashes, restarts, sleep and shutdown."""

import asyncio

import pytest

from greenroom import (
    Agent,
    AgentNotFound,
    Policy,
    Runtime,
    RuntimeStopped,
    SessionDamaged,
    SessionQuarantined,
    StoreLocked,
)
from greenroom.actors import SessionView
from greenroom.kernel.journal import repair
from greenroom.testing import FunctionModel, crash
from tests.scripting import Gate, Script, outcomes, say, texts, until


async def test_unfinished_and_queued_turns_resume_by_themselves(host):
    session = await host.session(gate := Gate(), "one", "two")
    first, _ = await session.send("1"), await session.send("2")
    await gate.reached()
    waiter = asyncio.create_task(first.result())
    await host.stop()
    with pytest.raises(RuntimeStopped):
        await waiter
    with pytest.raises(RuntimeStopped):
        await session.send("late")
    runtime = await host.start(Agent(model=host.model))
    async with runtime.bus.subscribe("turn.finished", name="n", start="beginning") as finished:
        assert [(await anext(finished)).data.text for _ in "12"] == ["one", "two"]


async def test_stopping_lets_a_running_tool_finish(host):
    gate = Gate()
    session = await host.session(gate.call, tools=[gate], runtime={"drain_seconds": 30})
    turn = await session.send("go")
    await gate.reached()
    stopping = asyncio.create_task(host.stop())
    asyncio.get_running_loop().call_later(0.02, gate.open)
    await stopping
    assert (await turn.result()).status == "completed"


async def test_a_call_with_an_unknown_outcome_needs_approval_to_be_made_again(host):
    gate = Gate()
    session = await host.session(gate.call, gate.call, tools=[gate])
    await session.send("go")
    await gate.reached()
    session = await host.restart()
    approval = (await until(session, "approval.requested")).data
    assert (approval.repeat, gate.runs) == (True, 1)
    gate.open()
    await session.approve(approval.call_id)
    await session.wait_idle()
    assert await outcomes(session) == ["unknown", "ok"]


async def test_an_idempotent_tool_is_simply_run_again(host):
    gate = Gate(idempotent=True)
    session = await host.session(gate.call, tools=[gate])
    turn = await session.send("go")
    await gate.reached()
    gate.open()
    await crash(session)
    await turn.result()
    assert await outcomes(session) == ["ok"]


async def test_a_turn_fails_at_its_fifth_crash_but_survives_any_number_of_clean_stops(host):
    gate = Gate()
    session = await host.session(*[gate] * 20)
    turn_id = (await session.send("go")).id
    for _ in range(6):
        await gate.reached()
        session = await host.restart()
    for _ in range(5):
        await gate.reached()
        await crash(session)
    assert (await (await session.turn(turn_id)).result()).reason == "crashed"


async def test_a_session_past_its_restart_budget_is_quarantined_and_no_other(host):
    session = await host.session(runtime={"supervision": Policy(max_restarts=1)})
    await say(session, "before")
    await crash(session)
    await crash(session)
    with pytest.raises(SessionQuarantined, match="kept failing"):
        await session.send("no")
    assert (await say(await host.runtime.sessions.create())).status == "completed"
    session = await host.restart()
    assert "quarantined" in (await session.status()).problem
    assert await texts(session) == ["before", "done"]
    await session.unquarantine()
    assert (await say(session)).status == "completed"


async def test_mail_during_passivation_arrives_once_and_in_order(host):
    echo = FunctionModel(lambda messages: messages[-1].text)
    runtime = await host.start(Agent(model=echo), max_active=1, idle_seconds=0.001)
    sessions = [await runtime.sessions.create() for _ in range(8)]

    async def converse(session):
        for number in range(10):
            await say(session, str(number))
        return await texts(session)

    expected = [str(number) for number in range(10) for _ in "qa"]
    assert await asyncio.gather(*map(converse, sessions)) == [expected] * 8
    while runtime.awake:
        await asyncio.sleep(0.001)


async def test_busy_sessions_never_keep_another_from_waking(host):
    gate = Gate()
    session = await host.session(gate, runtime={"max_active": 1})
    await session.send("hang")
    await gate.reached()
    assert (await say(await host.runtime.sessions.create())).text == "done"


async def test_a_session_whose_agent_was_removed_waits_for_it(host):
    session = await host.session(gate := Gate(), name="old")
    turn_id = (await session.send("go")).id
    await gate.reached()
    session = await (await host.start(Agent(name="new", model="offline"))).sessions.get("s")
    assert await texts(session) == ["go"]
    with pytest.raises(AgentNotFound, match="'old'"):
        await session.send("more")
    with pytest.raises(AgentNotFound):
        await (await session.turn(turn_id)).result()
    session = await (await host.start(Agent(name="old", model=Script("back")))).sessions.get("s")
    assert (await (await session.turn(turn_id)).result()).text == "back"


async def test_a_snapshot_gives_the_same_context_and_follows_a_changed_window(host):
    session = await host.session(context_messages=4)
    for number in range(150):
        await say(session, str(number))
    await host.stop()
    for window in (4, 200):
        model = Script()
        runtime = await host.start(Agent(model=model, context_messages=window))
        assert await runtime.journal.load_snapshot("s")
        await say(session := await runtime.sessions.get("s"))
        assert model.seen[0] == (await session.messages())[-window:-1]


async def test_a_reader_works_beside_the_writer_and_a_second_writer_does_not(host):
    session = await host.session(gate := Gate())
    await session.send("go")
    await gate.reached()
    with pytest.raises(StoreLocked):
        await Runtime(host.store).start()
    async with Runtime(host.store, read_only=True) as reader:
        seen = await reader.sessions.get("s")
        assert (await texts(seen), (await seen.status()).state) == (["go"], "streaming")


@pytest.mark.parametrize("line", range(10))
async def test_a_session_goes_on_with_a_valid_history_whichever_record_a_repair_loses(host, line):
    gate = Gate().open()
    session = await host.session(gate.call, tools=[gate])
    await say(session)
    await say(session)
    await host.stop()
    (path,) = (host.store / "sessions").rglob("*.jsonl")
    lines = path.read_bytes().splitlines(keepends=True)
    lines[line] = b"\0" * 40 + lines[line][40:]
    path.write_bytes(b"".join(lines))
    with pytest.raises(SessionDamaged, match=f"line {line + 1}"):
        await (await host.restart()).send("no")
    await host.stop()
    repair(host.store, SessionView())
    assert (await say(await host.restart())).status == "completed"
    sent = host.model.seen[-1]
    assert [c.id for m in sent for c in m.tool_calls] == [m.call_id for m in sent if m.call_id]
    assert gate.runs == 1
