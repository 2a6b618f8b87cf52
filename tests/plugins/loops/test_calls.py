"""A run's tool call is like any other; and a tool that takes a `Run` is a run itself."""

import asyncio
import threading

import pytest
from msgspec import Struct

from greenroom import (
    Agent,
    Budget,
    CallDenied,
    Deny,
    Hook,
    InvalidArgument,
    Limits,
    OutcomeUnknown,
    Run,
    ToolCall,
    ToolError,
    TurnOptions,
    Usage,
    ask_user,
    tool,
    workflow,
)
from greenroom.testing import crash
from tests.plugins.loops.running import finish, replayed, start
from tests.scripting import Gate, Script, outcomes, stored, texts, until, waiting
from tests.simulation.cast import is_paired


class Receipt(Struct):
    number: int


def pay(cents: int) -> Receipt:
    return Receipt(cents)


@pytest.mark.parametrize("given", [pay, tool(pay), tool(isolation="process")(pay), "pay"])
async def test_a_call_gives_the_tool_s_value_and_enters_the_history_once(host, given):
    @workflow(tools=[pay])
    async def flow(run, text):
        receipt = await run.call(given, cents=7)
        await run.wait("go")
        return repr(receipt)

    assert (await replayed(host, flow)).text == repr(
        {"number": 7} if given == "pay" else Receipt(7)
    )
    _, called, result, _ = await (await host.runtime.sessions.get("s")).messages()
    assert (called.tool_calls[0].arguments, result.text) == ({"cents": 7}, '{"number":7}')


async def test_each_way_for_a_call_to_fail_has_its_exception(host):
    @tool(timeout=0.01)
    async def slow() -> None:
        await asyncio.sleep(9)

    def broken() -> None:
        raise ValueError("no")

    async def flow(run, text):
        calls = [
            run.call(pay, cents=13),
            run.call(pay, cents="x"),
            run.call(broken),
            run.call(slow),
        ]
        calls += [run.call(Gate("unlisted").open()), run.call("missing")]
        return [type(e).__name__ for e in await asyncio.gather(*calls, return_exceptions=True)]

    hook = Hook(
        "before_tool", lambda call, _: Deny("no") if call.arguments == {"cents": 13} else None
    )
    await host.start(workflow(flow), hooks=[hook])
    session = await host.runtime.sessions.create("s")
    turn = await session.send("go", options=TurnOptions(allowed_tools=("pay", "broken", "slow")))
    expected = [CallDenied, ToolError, ToolError, OutcomeUnknown, CallDenied, InvalidArgument]
    assert (await turn.result(20)).output == [kind.__name__ for kind in expected]
    assert is_paired(await session.messages())


async def test_a_call_that_a_crash_cut_off_is_not_made_again_and_a_retry_needs_approval(host):
    gate = Gate()

    async def flow(run, text):
        try:
            return await run.call(gate)
        except OutcomeUnknown:
            return await run.call(gate)

    session, turn = await start(host, flow)
    await gate.reached()
    await crash(session)
    approval = (await until(turn, "approval.requested")).data
    assert (approval.repeat, gate.runs) == (True, 1)
    gate.open()
    await until(turn, "run.suspended")
    session = await host.restart()
    await session.approve(approval.call_id)
    assert (await (await session.turn(turn.id)).result(20)).text == "opened"
    assert await outcomes(session) == ["unknown", "ok"]


async def test_a_cancel_gives_each_of_a_run_s_calls_a_truthful_result(host):
    running, asking = Gate("running"), Gate("asking", approval=True)

    async def flow(run, text):
        run.say("Working")
        await asyncio.gather(run.call(running), run.call(asking))

    session, turn = await start(host, flow)
    await running.reached()
    await waiting(session, "approval")
    await session.cancel()
    assert (await turn.result(20)).text == "Working"
    assert await outcomes(session) == ["cancelled", "never_ran"]
    assert is_paired(await session.messages()) and await session.approvals() == []


async def test_a_result_that_cannot_be_stored_says_that_the_tool_ran(host):
    def lock():
        return threading.Lock()

    async def flow(run, text):
        await run.call(lock)

    error = (await finish(host, flow)).error
    assert "the tool ran, but the result of the call of 'lock' cannot be stored" in error
    assert await outcomes(await host.runtime.sessions.get("s")) == ["ok"]


async def test_a_run_gets_the_whole_value_where_the_history_has_it_cut(host):
    async def flow(run, text):
        return str(len(await run.call(tool(name="long")(lambda: "x" * 99))))

    assert (await finish(host, flow, limits=Limits(tool_output_bytes=10))).text == "99"


async def test_a_pipeline_passes_typed_outputs_and_shares_one_budget(host):
    reader = Agent(name="reader", model=Script('{"number": 4}', usage=Usage(10)), output=Receipt)
    writers = [Agent(name="writer", model=Script("Thanks", "Again", usage=Usage(10)))]

    @workflow(budget=Budget(tokens=20))
    async def flow(run, text):
        receipt = await run.delegate(reader, text)
        run.say(await run.delegate(writers[0], f"Thank for {receipt.number}"))
        await run.wait("go")
        run.say("!")
        await run.delegate(writers[0], "Once more")

    result = await replayed(host, flow)
    assert (result.status, result.reason, result.usage) == ("failed", "budget", Usage(20))
    assert [messages[-1].text for messages in writers[0].model.seen] == ["Thank for 4"]
    assert result.text == "!"


async def test_an_agent_that_the_runtime_lacks_is_named(host):
    async def flow(run, text):
        await run.delegate(Agent(name="stranger", model="offline"), text)

    assert "no agent named 'stranger'" in (await finish(host, flow)).error


async def test_a_durable_tool_asks_waits_and_calls_inside_the_chat_loop(host):
    steps, charge = [], Gate("charge", approval=True).open()

    @tool
    async def checkout(run: Run, cents: int) -> str:
        await run.step(steps.append, cents)
        assert await run.ask("Sure?", bool)
        return f"{await run.call(charge)} {await run.wait('paid')}"

    other = Gate("other").open()
    session = await host.session(
        [ToolCall("checkout", {"cents": 5}), other.call], tools=[checkout, other]
    )
    turn = await session.send("go")
    await until(turn, "run.suspended")
    session = await host.restart()
    await session.answer((await waiting(session, "question")).name, True)
    approval = await waiting(session, "approval")
    session = await host.restart()
    await session.approve(approval.name)
    await waiting(session, "signal")
    await crash(session)
    await session.signal("paid", "in full")
    await (await session.turn(turn.id)).result(20)
    assert await texts(session) == ["go", "", "opened", "opened in full", "done"]
    assert (steps, charge.runs, len(host.model.seen)) == ([5], 1, 2)
    assert [each.name for each in await stored(host.runtime, "tool.started")].count("checkout") == 1


async def test_a_workflow_sleeps_on_a_durable_tool_s_question(host):
    async def flow(run, text):
        return await run.call(ask_user, question="Which?", choices=["red", "blue"])

    session, turn = await start(host, flow)
    while len(await stored(host.runtime, "run.suspended")) < 2:
        await asyncio.sleep(0.01)
    session = await host.restart()
    [question] = await session.questions()
    assert (question.role, sorted(question.schema["enum"])) == ("chat", ["blue", "red"])
    with pytest.raises(InvalidArgument, match="green"):
        await session.answer(question.id, "green")
    await session.answer(question.id, "red")
    assert (await (await session.turn(turn.id)).result(20)).text == "red"


async def test_a_cancel_ends_a_durable_tool_that_is_asleep(host):
    session = await host.session(ToolCall("ask_user", {"question": "Who?"}), tools=[ask_user])
    await until(await session.send("go"), "run.suspended")
    await session.cancel()
    assert (await outcomes(session), await session.questions()) == (["cancelled"], [])


@pytest.mark.parametrize(
    "options", [{"timeout": 5}, {"idempotent": True}, {"concurrency": 1}, None]
)
def test_a_durable_tool_refuses_what_it_would_not_honour(options):
    async def durable(run: Run) -> None: ...

    def plain(run: Run) -> None: ...

    with pytest.raises(InvalidArgument, match="takes a Run"):
        tool(**options)(durable) if options else tool(plain)
