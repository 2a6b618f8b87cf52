"""Approval that a function decides, and approval with other arguments."""

import pytest

from greenroom import (
    AgentNotFound,
    Deny,
    Hook,
    InvalidArgument,
    Rewrite,
    Run,
    ToolCall,
    tool,
    workflow,
)
from tests.scripting import Gate, outcomes, say, stored, until, waiting


def refunds(**options):
    ran = []

    @tool(**options)
    async def refund(cents: int) -> str:
        ran.append(cents)
        return f"refunded {cents}"

    return refund, ran


def call(cents):
    return ToolCall("refund", {"cents": cents})


async def is_large(call, context):
    return call.arguments["cents"] > context.deps


@pytest.mark.parametrize("decide", [is_large, lambda call, context: call.arguments["cents"] > 100])
async def test_a_function_decides_for_each_call(host, decide):
    refund, ran = refunds(approval=decide)
    session = await host.session(call(5), call(500), tools=[refund], runtime={"deps": 100})
    await session.send("go")
    await waiting(session, "approval")
    assert (ran, [each.arguments for each in await session.approvals()]) == ([5], [{"cents": 500}])


async def test_a_person_decides_if_the_function_fails(host):
    refund, ran = refunds(approval=lambda call, context: call.arguments["euros"])
    session = await host.session(call(5), tools=[refund])
    await session.send("go")
    await waiting(session, "approval")
    assert ran == []


@pytest.mark.parametrize(
    "options", [{"idempotent": lambda call: False}, {"approval": lambda: True}]
)
def test_a_function_that_would_be_taken_as_true_is_refused(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        refunds(**options)


async def test_an_edit_runs_and_everyone_sees_what_ran(host):
    refund, ran = refunds(approval=True)
    session = await host.session(call(500), tools=[refund])
    await session.send("go")
    call_id = (await waiting(session, "approval")).name
    for wrong in ({"cents": "all"}, {}, {"cents": 1, "more": 2}, [200]):
        with pytest.raises(InvalidArgument):
            await session.approve(call_id, arguments=wrong)
    session = await host.restart()
    await session.approve(call_id, "ops", arguments={"cents": 200})
    await session.wait_idle(20)
    assert ran == [200]
    copy = await host.runtime.sessions.import_text(
        "".join([line async for line in session.export()])
    )
    for each in (await session.fork(), copy, await host.restart()):
        each = await host.runtime.sessions.get(each.id)
        await say(each)
        for messages in (await each.messages(), host.model.seen[1], host.model.seen[-1]):
            assert messages[1].tool_calls[0].arguments == {"cents": 200}
    assert '"cents": 200' in "".join([line async for line in each.export("markdown")])


@pytest.mark.parametrize(("edit", "ran_with"), [(666, []), (300, [250]), (200, [200])])
async def test_an_edit_passes_the_hooks_again(host, edit, ran_with):
    def check(call, context):
        return {666: Deny("no"), 300: Rewrite({"cents": 250})}.get(call.arguments["cents"])

    refund, ran = refunds(approval=True)
    hooks = {"hooks": [Hook("before_tool", check)]}
    session = await host.session(call(500), tools=[refund], runtime=hooks)
    await session.send("go")
    await session.approve((await waiting(session, "approval")).name, arguments={"cents": edit})
    await session.wait_idle(20)
    assert (ran, await outcomes(session)) == (ran_with, ["ok" if ran else "denied"])


async def test_a_workflow_s_call_can_be_edited_while_it_sleeps_but_not_without_its_code(host):
    refund, _ = refunds(approval=True)

    @workflow
    async def flow(run, text):
        return await run.call(refund, cents=500)

    turn = await (await (await host.start(flow)).sessions.create("s")).send("go")
    call_id = (await waiting(await host.runtime.sessions.get("s"), "approval")).name
    session = await (await host.start()).sessions.get("s")
    with pytest.raises(AgentNotFound, match="cannot check the arguments of 'refund'"):
        await session.approve(call_id, arguments={"cents": 200})
    session = await (await host.start(flow)).sessions.get("s")
    with pytest.raises(InvalidArgument, match="does not fit 'refund'"):
        await session.approve(call_id, arguments={"cents": "all"})
    await session.approve(call_id, arguments={"cents": 200})
    assert (await (await session.turn(turn.id)).result(20)).text == "refunded 200"
    assert (await session.messages())[1].tool_calls[0].arguments == {"cents": 200}


async def test_a_tool_with_only_a_schema_has_the_edit_checked_against_that(host):
    gate = Gate(approval=True).open()
    gate.spec.parameters["required"] = ["to"]
    session = await host.session([gate.call, gate.call], tools=[gate])
    await session.send("go")
    while len(approvals := await session.approvals()) < 2:
        await waiting(session, "approval")
    with pytest.raises(InvalidArgument, match="'to' is a required property"):
        await session.approve(approvals[0].call_id, arguments={})
    await session.approve(approvals[0].call_id, always=True, arguments={"to": "a"})
    await session.wait_idle(20)
    assert [e.arguments for e in await stored(host.runtime, "tool.started")] == [{"to": "a"}, {}]


async def test_the_replay_that_checks_an_edit_gives_a_durable_tool_its_own_key(host):
    keys = []

    @tool(approval=True)
    async def pay(cents: int) -> int:
        return cents

    @tool
    async def errand(run: Run) -> int:
        keys.append(run.key)
        await run.step(str, run.key)
        return await run.call(pay, cents=5)

    session = await host.session(ToolCall("errand"), tools=[errand])
    asked = await until(turn := await session.send("go"), "approval.requested")
    await session.approve(asked.data.call_id, arguments={"cents": 3})
    await turn.result(20)
    assert len(keys) > 1 and len(set(keys)) == 1
