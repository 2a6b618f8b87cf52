"""The turn loop, against a loopback server that refuses an unpaired call or a repeated id."""

import asyncio

import pytest

from greenroom import (
    Agent,
    KeyConflict,
    SessionBusy,
    SessionNotFound,
    ToolCall,
    TurnNotFound,
    TurnTimeout,
    Usage,
    tool,
)
from greenroom.plugins.models import OpenAI
from greenroom.testing import crash
from tests.fake_openai import Call, Fail, FakeOpenAI, Hold, Tokens
from tests.scripting import Gate, Script, outcomes, say, stored_bytes, texts, until


@tool
async def add(a: int, b: int) -> int:
    return a + b


@pytest.fixture
async def talk(host):
    servers = []

    async def talk(*replies, provider=(), **settings):
        servers.append(server := await FakeOpenAI(*replies).__aenter__())
        plugin = OpenAI(base_url=server.url, retries=0, **dict(provider))
        session = await host.session(model="openai:m", runtime={"plugins": [plugin]}, **settings)
        return session, server

    yield talk
    await host.stop()
    for server in servers:
        await server.__aexit__(None, None, None)
        assert not server.refused


def contents(request):
    return [message["content"] for message in request["messages"]]


async def test_a_tool_turn_is_stored_as_these_events(talk):
    session, _ = await talk(Call("add", {"a": 2, "b": 3}), ["It is ", "5."], tools=[add])
    turn = await session.send("2 + 3?", metadata={"reply_to": 7})
    events = [event async for event in turn.events()]
    assert [event.topic for event in events if event.seq] == [
        *("input.accepted", "turn.started", "message.added", "message.added"),
        *("tool.started", "tool.finished", "message.added", "message.added", "turn.finished"),
    ]
    assert "".join(e.data.text for e in events if e.topic == "turn.delta") == "It is 5."
    result = await turn.result()
    assert (result.text, result.usage.total_tokens, result.metadata) == (
        "It is 5.",
        30,
        {"reply_to": 7},
    )
    assert events[-1].data == result


async def test_two_messages_at_once_are_answered_in_order_and_the_second_sees_the_first(talk):
    session, server = await talk("one", "two")
    results = await asyncio.gather(say(session, "A"), say(session, "B"))
    assert [result.text for result in results] == ["one", "two"]
    assert contents(server.requests[1]) == ["A", "one", "B"]


async def test_cancel_during_a_tool_leaves_a_history_that_says_it_had_started(talk):
    gate = Gate(concurrency=1)
    session, server = await talk([Call("gate"), Call("gate")], "fine", tools=[gate])
    turn = await session.send("go")
    await gate.reached()
    assert await session.cancel()
    assert (await turn.result()).status == (await session.status()).state == "cancelled"
    assert (await say(session)).text == "fine"
    assert await outcomes(session) == ["cancelled", "never_ran"]
    assert "had started" in contents(server.requests[1])[2]


async def test_a_call_id_that_the_model_reuses_is_made_unique(talk):
    call = Call("add", {"a": 1, "b": 1}, id="same")
    session, _ = await talk(call, "2", call, "2", tools=[add])
    assert [(await say(session)).status for _ in range(2)] == ["completed"] * 2
    assert len({c.id for m in await session.messages() for c in m.tool_calls}) == 2


@pytest.mark.parametrize("counted", [True, False])
async def test_cancel_mid_stream_keeps_the_text_and_the_usage(talk, counted):
    session, _ = await talk([Tokens(40, 2)] * counted + ["Once upon", hold := Hold()])
    turn = await session.send("a story")
    await until(turn, "turn.delta")
    await session.cancel()
    result = await turn.result()
    assert (result.status, result.text) == ("cancelled", "Once upon")
    assert await texts(session) == ["a story", "Once upon"]
    assert (await session.info()).usage == result.usage
    assert result.usage.estimated is not counted
    assert result.usage.total_tokens == 42 if counted else result.usage.completion_tokens > 0
    await hold.abandoned()


async def test_cancel_while_idle_does_nothing(talk):
    session, _ = await talk("hello")
    assert not await session.cancel()
    assert (await session.info()).seq == 1
    assert (await say(session)).text == "hello"


async def test_a_crash_during_a_tool_and_a_repeated_request_make_one_effect(talk):
    gate = Gate()
    session, _ = await talk(Call("gate"), "it may have run", tools=[gate])
    turn = await session.send("pay", key="k")
    await gate.reached()
    await crash(session)
    again = await session.send("pay", key="k")
    assert (again.id, (await again.result()).status) == (turn.id, "completed")
    assert (gate.runs, await outcomes(session)) == (1, ["unknown"])


@pytest.mark.parametrize("ending", [Fail(400), None])
async def test_queued_input_runs_after_the_running_turn_fails_or_times_out(talk, ending):
    hold = Hold()
    first_reply = ["a", hold, ending] if ending else hold
    session, _ = await talk(
        first_reply, "second", provider={} if ending else {"stall_timeout": 0.3}
    )
    first, second = await session.send("1"), await session.send("2")
    if ending:
        hold.release()
    assert ((await first.result()).status, (await second.result()).text) == ("failed", "second")


async def test_two_approvals_at_once_run_the_tool_once_and_a_message_leaves_it_pending(talk):
    gate = Gate(approval=True).open()
    session, _ = await talk(Call("gate"), "done", "later", tools=[gate])
    call_id = (await until(await session.send("go"), "approval.requested")).data.call_id
    later = await session.send("hello?")
    assert [each.call_id for each in await session.approvals()] == [call_id]
    answers = await asyncio.gather(
        *(session.approve(call_id) for _ in "ab"), return_exceptions=True
    )
    assert [type(each).__name__ for each in answers] == ["NoneType", "ApprovalNotFound"]
    assert ((await later.result()).text, gate.runs) == ("later", 1)


async def test_a_session_deleted_during_a_turn_stays_deleted(talk, host):
    gate = Gate()
    session, _ = await talk(Call("gate"), tools=[gate])
    turn = await session.send("xyzzyplugh")
    await gate.reached()
    await host.runtime.sessions.delete("s")
    gate.open()
    with pytest.raises(SessionNotFound):
        await turn.result()
    with pytest.raises(SessionNotFound):
        await session.send("again")
    assert b"xyzzyplugh" not in stored_bytes(host.store)
    with pytest.raises(SessionNotFound):
        await host.restart()


async def test_a_window_cuts_whole_rounds_and_shrinks_one_long_tool_loop(talk):
    loop = [[Call("add", {"a": n, "b": 0}), Call("add", {"a": n, "b": 1})] for n in range(6)]
    session, server = await talk(*loop, "done", tools=[add], context_messages=5)
    assert (await say(session, "count")).text == "done"
    roles = [message["role"] for message in server.requests[-1]["messages"]]
    assert roles == ["user", "assistant", "tool", "tool"]
    assert contents(server.requests[-1])[::3] == ["count", "6"]
    assert len(await session.messages()) == 20


async def test_parents_hold_no_model_slot_while_they_wait_for_children(talk):
    child = Agent(name="child", model="openai:m")
    session, _ = await talk(
        Call("child", {"task": "t"}),
        "found",
        "all done",
        tools=[child],
        provider={"max_concurrent": 1},
    )
    assert (await say(session)).text == "all done"


async def test_steering_joins_the_running_turn_at_its_next_step(talk):
    gate = Gate()
    session, server = await talk(Call("gate"), "in French", tools=[gate])
    turn = await session.send("go")
    await gate.reached()
    steered = await session.send("use French", when_busy="steer")
    gate.open()
    assert (steered.id, (await steered.result()).text) == (turn.id, "in French")
    assert contents(server.requests[1])[-2:] == ["opened", "use French"]


async def test_steering_that_arrives_during_the_last_answer_is_still_answered(host):
    session = await host.session(gate := Gate(), "second")
    turn = await session.send("go")
    await gate.reached()
    await session.send("and more", when_busy="steer")
    gate.open()
    assert (await turn.result()).text == "second"
    assert await texts(session) == ["go", "opened", "and more", "second"]


async def test_reject_refuses_and_interrupt_cancels(host):
    session = await host.session(gate := Gate(), "new")
    old = await session.send("old")
    await gate.reached()
    with pytest.raises(SessionBusy):
        await session.send("no", when_busy="reject")
    assert (await say(session, "now", when_busy="interrupt")).text == "new"
    assert (await old.result()).reason == "interrupted"


async def test_calls_of_one_step_run_in_parallel(host):
    gate = Gate()
    session = await host.session([gate.call] * 3, tools=[gate])
    turn = await session.send("go")
    for _ in range(3):
        await gate.reached()
    assert (await session.status()).state == "tool_exec"
    gate.open()
    assert ((await turn.result()).status, await outcomes(session)) == ("completed", ["ok"] * 3)


async def test_the_step_limit_ends_a_turn_with_every_call_answered(host):
    calls = [ToolCall("add", {"a": n, "b": 0}) for n in range(9)]
    session = await host.session(*calls, tools=[add], max_steps=3)
    result = await say(session)
    assert (result.status, result.reason, await outcomes(session)) == (
        "failed",
        "step_limit",
        ["ok"] * 3,
    )
    assert (await session.status()).state == "error"


async def test_a_key_gives_the_first_turn_after_a_restart_and_refuses_other_text(host):
    session = await host.session("first")
    turns = await asyncio.gather(*(session.send("hi", key="k") for _ in range(3)))
    await turns[0].result()
    session = await host.restart()
    again = await session.send("hi", key="k")
    assert {turn.id for turn in turns} == {again.id}
    assert (
        (await again.result()).text
        == (await (await session.turn(again.id)).result()).text
        == "first"
    )
    with pytest.raises(KeyConflict):
        await session.send("other", key="k")
    with pytest.raises(TurnNotFound):
        await session.turn("t1-abc")


async def test_a_turn_that_has_ended_never_times_out(host):
    turn = await (await host.session()).send("go")
    await turn.result()
    assert (await (await (await host.restart()).turn(turn.id)).result(0)).text == "done"


async def test_giving_up_on_a_turn_does_not_stop_it(host):
    session = await host.session(gate := Gate())
    turn, queued = await session.send("go"), await session.send("never mind")
    with pytest.raises(TurnTimeout):
        await turn.result(0.01)
    await until(turn, "turn.started")
    assert await queued.cancel()
    gate.open()
    await session.wait_idle()
    assert ((await turn.result()).text, (await queued.result()).status) == ("opened", "cancelled")


@pytest.mark.parametrize("price", [lambda _: {}["x"], lambda _: "a lot", lambda _: float("nan")])
async def test_a_price_that_fails_leaves_the_cost_unknown_and_is_logged(host, caplog, price):
    model = Script(usage=Usage(10, 5))
    model.price = price
    result = await say(await host.session(model=model))
    assert (result.status, result.usage, len(model.seen)) == ("completed", Usage(10, 5), 1)
    assert caplog.text.count("model has no price") == 1
