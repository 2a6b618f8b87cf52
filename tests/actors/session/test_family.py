"""Sub-agents, titles, cost and budgets."""

import pytest

from greenroom import (
    Agent,
    Budget,
    Context,
    Limits,
    ModelError,
    Price,
    ToolCall,
    TurnOptions,
    Usage,
    child_id,
    is_child_id,
    parse_child_id,
    tool,
)
from greenroom.testing import FunctionModel, crash
from tests.scripting import Gate, Script, say, texts, until

DELEGATE = ToolCall("helper", {"task": "look"})
TEN = Usage(7, 3, 0.5)


async def with_helper(host, *answers, tools=(), **settings):
    helper = Agent(name="helper", model=Script(*answers, usage=TEN), tools=tools)
    return await host.session(model=Script(DELEGATE, usage=TEN), tools=[helper], **settings)


async def only_child(host):
    (info,) = await host.runtime.sessions.list(parent="s")
    return info


async def test_a_child_is_named_after_its_call_and_counted_once(host):
    session = await with_helper(host, "found it")
    result = await say(session)
    _, asked, answered, _ = await session.messages()
    child = await only_child(host)
    assert child.id == child_id(asked.id, answered.call_id) == f"{asked.id}$${answered.call_id}"
    assert parse_child_id(child.id) == (asked.id, answered.call_id)
    assert [is_child_id(each) for each in (child.id, "s", f"title-{child.id}")] == [
        True,
        False,
        False,
    ]
    assert answered.text == "found it"
    assert result.usage == (await (await host.restart()).info()).usage == Usage(21, 9, 1.5)


@pytest.mark.parametrize("fault", ["actor", "runtime"])
async def test_a_parent_rejoins_the_same_child(host, fault):
    gate = Gate(idempotent=True)
    session = await with_helper(host, gate.call, "found it", tools=[gate])
    await session.send("go")
    await gate.reached()
    if fault == "actor":
        await crash(session)
    else:
        session = await host.restart()
    gate.open()
    await session.wait_idle()
    assert ((await only_child(host)).turn_count, (await texts(session))[2]) == (1, "found it")
    assert (await session.info()).usage.total_tokens == 40


async def test_cancel_cascades_and_the_childs_usage_still_counts(host):
    gate = Gate()
    session = await with_helper(host, gate.call, tools=[gate])
    await session.send("go")
    await gate.reached()
    await session.cancel()
    assert (await only_child(host)).state == "cancelled"
    assert (await session.info()).usage.total_tokens == 20


async def test_a_failed_childs_usage_reaches_the_parent(host):
    gate = Gate().open()
    session = await with_helper(host, gate.call, ModelError("overloaded"), tools=[gate])
    assert (await say(session)).usage.total_tokens == 30
    assert "overloaded" in (await texts(session))[2]


async def test_a_child_made_by_hand_counts_up_the_whole_tree(host):
    session = await host.session(model=Script(usage=TEN))
    await host.runtime.sessions.create("child", parent="s")
    await say(await host.runtime.sessions.create("grandchild", parent="child"))
    await until(session, "session.updated")
    assert (await session.info()).usage == TEN


async def test_depth_is_bounded(host):
    model = FunctionModel(lambda messages: messages[-1].text if messages[1:] else DELEGATE)
    settings = {"runtime": {"limits": Limits(session_depth=3), "max_active": 1}}
    session = await host.session(name="helper", model=model, tools=["helper"], **settings)
    assert "nested 3 deep" in (await say(session)).text


async def test_a_child_that_waits_for_its_waiting_parent_gets_a_named_error(host):
    @tool
    async def ask_parent():
        return await say(await host.runtime.sessions.get("s"), "are you there?")

    await say(await with_helper(host, ToolCall("ask_parent"), tools=[ask_parent]))
    child = await host.runtime.sessions.get((await only_child(host)).id)
    assert "waiting for that tool" in (await texts(child))[2]


async def test_a_child_inherits_the_paths_and_what_is_left_of_the_budget(host):
    seen = []

    @tool
    async def peek(context: Context):
        seen.append(context.options)

    session = await with_helper(host, ToolCall("peek"), tools=[peek], budget=Budget(tokens=15))
    result = await say(session, options=TurnOptions(allowed_paths=["docs"]))
    assert seen == [TurnOptions(allowed_paths=("docs",), budget=Budget(tokens=5))]
    assert (result.reason, result.usage.total_tokens) == ("budget", 20)


async def test_a_title_is_written_by_the_small_model_off_the_turns_path(host):
    small = Script(gate := Gate(), usage=TEN)
    session = await host.session(small_model=small, auto_title=True)
    assert (await say(session, "Where is my parcel?")).text == "done"
    await gate.reached()
    async with host.runtime.bus.subscribe("session.updated") as updates:
        gate.open()
        while not (await anext(updates)).data.title:
            pass
    info = await session.info()
    assert (info.title, info.usage, (await only_child(host)).id) == ("opened", TEN, "title-s")


async def test_an_unknown_price_is_unknown_and_the_users_own_price_is_used(host):
    model = Script(usage=Usage(1_000_000, 500_000, cache_read_tokens=500_000), name="mine:m")
    session = await host.session(
        model=model, runtime={"prices": {"mine:m": Price(2, 4, cache_read=1)}}
    )
    assert (await say(session)).usage.cost == 3.5
    session = await (await host.start(Agent(model=model))).sessions.get("s")
    assert ((await say(session)).usage.cost, (await session.info()).cost) == (None, None)


@pytest.mark.parametrize(
    ("usage", "budget", "steps", "words"),
    [
        (TEN, Budget(tokens=25), 3, "token budget"),
        (TEN, Budget(cost=1.0), 2, "cost budget is spent"),
        (Usage(7, 3), Budget(cost=1.0), 1, "price is unknown"),
        (TEN, None, 5, "same tool calls"),
    ],
)
async def test_a_budget_or_a_loop_ends_a_turn_with_its_reason(host, usage, budget, steps, words):
    gate = Gate().open()
    session = await host.session(
        model=Script(*[gate.call] * 9, usage=usage), tools=[gate], budget=budget
    )
    result = await say(session)
    assert (result.status, gate.runs) == ("failed", steps)
    assert words in result.error


async def test_a_session_budget_spans_turns(host):
    session = await host.session(model=Script(usage=TEN), budget=Budget(tokens=20, per="session"))
    assert [(await say(session)).reason for _ in range(3)] == [None, None, "budget"]


async def test_polling_with_changing_results_is_no_loop(host):
    counter = iter(range(99))
    poll = tool(name="poll")(lambda: next(counter))
    assert (await say(await host.session(*[ToolCall("poll")] * 9, tools=[poll]))).text == "done"


async def test_a_cancel_reaches_a_task_that_is_queued_behind_other_input(host, monkeypatch):
    async def create_and_interject(session_id, *args):
        await create(session_id, *args)
        for _ in range(3):
            await (await host.runtime.sessions.get(session_id)).send("a person came first")

    gate = Gate()
    helper = Agent(name="helper", model=Script(*[gate] * 4))
    session = await host.session(ToolCall("helper", {"task": "work"}), tools=[helper])
    create = host.runtime._ports.family.create
    monkeypatch.setattr(host.runtime._ports.family, "create", create_and_interject)
    async with host.runtime.bus.subscribe("input.accepted") as inputs:
        await session.send("go")
        task = [await anext(inputs) for _ in range(5)][-1]
    await session.cancel()
    turn = await (await host.runtime.sessions.get(task.session_id)).turn(task.turn_id)
    assert (await turn.result(3)).status == "cancelled"
