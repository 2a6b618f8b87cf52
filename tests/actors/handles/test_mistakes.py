"""A caller's slip gets a clear refusal, and harms neither the session nor the store."""

import asyncio
import functools
import math
from decimal import Decimal

import pytest

import greenroom as g
from greenroom.actors import ModelReply
from greenroom.testing import FunctionModel
from tests.scripting import Gate, Script, outcomes, say, texts, until

SLIPS = {
    "the approval for its id": lambda s, approval: s.approve(approval),
    "the same in a denial": lambda s, approval: s.deny(approval),
    "always as a number": lambda s, approval: s.approve(approval.call_id, always=1),
    "a list of keys": lambda s, _: s.forget(["key"]),
    "no timer": lambda s, _: s.cancel_timer(None),
    "no media type": lambda s, _: s.send("x", images=[g.Image(b"x", None)]),
    "one image": lambda s, _: s.send("x", images=g.Image(b"x", "image/png")),
    "an iterator of images": lambda s, _: s.send("x", images=iter([g.Image(b"x", "image/png")])),
    "misspelt options": lambda s, _: s.send("x", options={"allowed_tool": []}),
}


@pytest.mark.parametrize("slip", SLIPS)
async def test_a_wrong_argument_leaves_the_running_turn_alone(host, slip):
    running, guarded = Gate(), Gate("guarded", approval=True).open()
    session = await host.session([running.call, guarded.call], tools=[running, guarded])
    await session.remember("key", 1)
    approval = (await until(await session.send("go"), "approval.requested")).data
    await running.reached()
    with pytest.raises(g.InvalidArgument):
        await SLIPS[slip](session, approval)
    running.open()
    await session.approve(approval.call_id)
    await session.wait_idle(20)
    assert await outcomes(await host.restart()) == ["ok", "ok"]


async def test_cancel_timer_does_not_cancel_a_running_turn(host):
    session = await host.session(gate := Gate())
    turn = await session.send("go")
    with pytest.raises(g.TurnNotFound):
        await session.cancel_timer(turn.id)
    gate.open()
    assert (await turn.result(20)).status == "completed"


async def test_wait_idle_times_out_only_on_a_busy_session(host):
    session = await host.session(Gate())
    await session.wait_idle(0)
    await session.send("go")
    with pytest.raises(g.TurnTimeout, match="still busy"):
        await session.wait_idle(0)


async def test_an_unlisted_agent_is_not_mistaken_for_the_default(host):
    await host.session()
    with pytest.raises(g.AgentNotFound, match="another one"):
        await host.runtime.sessions.create(agent=g.Agent(model=Script(), instructions="Other."))
    await host.runtime.sessions.create(agent=host.runtime.agents[0])


async def test_a_reply_that_cannot_be_stored_fails_only_its_turn(host):
    class Careless(Script):
        async def generate(self, request, stream):
            return ModelReply(["bare text"])

    session = await host.session(model=Careless())
    assert (await say(session)).reason == "model_error"
    assert await texts(await host.restart()) == ["go"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: g.Agent(model="offline", instructions=None),
        lambda: g.Agent(model="offline", instructions=lambda: "no context"),
        lambda: g.Agent(model="offline", approval_timeout=math.inf),
        lambda: g.Agent(model="offline", budget=100),
        lambda: g.Agent(model="offline", sampling={"temperature": 0}),
        lambda: g.Agent(model="offline", max_steps=None),
        lambda: g.Price(Decimal(1), Decimal(2)),
        lambda: FunctionModel(str, usage=g.Usage(2.5, 1)),
        lambda: g.Runtime(":memory:", agents=g.Agent(model="offline")),
        lambda: g.Runtime(":memory:", hooks=[print]),
        lambda: g.Runtime(":memory:", prices={"offline": (1, 2)}),
        lambda: g.Runtime(":memory:", supervision=3),
    ],
)
def test_a_bad_setting_is_refused_before_any_turn(make):
    with pytest.raises(g.InvalidArgument):
        make()


async def test_an_async_tool_behind_a_plain_decorator_runs(host):
    async def track():
        return "found"

    logged = functools.wraps(track)(lambda: track())
    session = await host.session(g.ToolCall("track"), tools=[logged])
    await say(session)
    assert (await texts(session))[2] == "found"


async def test_work_that_a_tool_left_undone_is_no_success(host):
    async def lazy():
        return asyncio.get_running_loop().create_future()

    async def yields():
        yield "a"

    with pytest.raises(g.InvalidArgument, match="yields"):
        g.tool(yields)
    session = await host.session(g.ToolCall("lazy"), tools=[lazy])
    await say(session)
    assert await outcomes(session) == ["error"]


async def test_one_command_given_as_text_counts_once(host):
    async def run():
        return g.ToolOutput("ok", commands="ls -l", files="a.txt")

    session = await host.session(g.ToolCall("run"), tools=[run])
    await say(session)
    summary = await session.summary()
    assert (summary.commands_run, summary.files_modified) == (1, 1)


@pytest.mark.parametrize("incognito", [False, True])
async def test_changing_what_a_call_returned_changes_no_session(host, incognito):
    ran = []

    @g.tool(approval=True)
    async def pay(to: dict):
        ran.append(to)

    await host.session(g.ToolCall("pay", {"to": {"card": "42"}}), tools=[pay])
    sessions = host.runtime.sessions
    async with host.runtime.bus.subscribe("approval.requested") as requests:
        session = await sessions.create(metadata={"tags": ["a"]}, incognito=incognito)
        await session.remember("key", ["a"])
        (await session.info()).metadata["tags"].clear()
        (await session.add_message("user", "first", {"n": 1})).metadata.clear()
        (await session.messages())[0].metadata.clear()
        turn = await session.send("go")
        request = (await anext(requests)).data
    (await session.approvals())[0].arguments.clear()
    assert (await sessions.approvals())[0].arguments == {"to": {"card": "42"}}
    request.arguments["to"]["card"] = "redacted for display"
    await session.approve(request.call_id)
    await turn.result(20)
    (await session.close()).state.memory[0].value.clear()
    first, _, asking, *_ = await session.messages()
    assert ran == [{"card": "42"}] == [asking.tool_calls[0].arguments["to"]]
    assert ((await session.info()).metadata, first.metadata) == ({"tags": ["a"]}, {"n": 1})
    assert (await session.memories())[0].value == ["a"]
