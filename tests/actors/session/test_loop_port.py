"""A loop of a stranger's, built on exported names alone, gets all that the chat loop gets."""

import asyncio

import pytest

from greenroom import Agent, Budget, InvalidArgument, ToolCall, TurnOptions, Usage, tool
from greenroom.actors import Compaction, Loop, ModelRequest, Reply, Text, TurnFailed
from greenroom.testing import crash
from tests.scripting import Gate, Script, outcomes, say, texts, until


class Menu(Loop):
    """Has no model: the input names a tool, and the answer is that tool's result."""

    async def step(self, step):
        last = step.messages[-1]
        if last.role == "tool":
            step.say(f"You got {last.text}")
            return Reply([Text(f"You got {last.text}")], output={"outcome": last.result.outcome})
        if last.text not in [spec.name for spec in step.tools()]:
            raise TurnFailed(f"{last.text} is not on the menu", "unknown_choice")
        return Reply([ToolCall(last.text)])


class Does(Loop):
    def __init__(self, step):
        self._step = step

    async def step(self, step):
        return await self._step(step)


async def test_a_loop_with_no_model_runs_tools_streams_and_gives_an_output(host):
    session = await host.session(model="", loop=Menu(), tools=[Gate().open()])
    turn = await session.send("gate")
    deltas = [event.data.text async for event in turn.events() if event.topic == "turn.delta"]
    assert deltas == ["You got opened"]
    assert (await turn.result()).output == {"outcome": "ok"}
    assert await texts(session) == ["gate", "", "opened", "You got opened"]
    status = await session.status()
    assert (status.state, status.model, status.problem) == ("idle", None, None)
    failed = await say(session, "soup")
    assert (failed.status, failed.reason) == ("failed", "unknown_choice")


async def test_its_calls_wait_for_approval_across_a_restart_and_start_at_most_once(host):
    gate = Gate(approval=True)
    session = await host.session(model="", loop=Menu(), tools=[gate])
    turn = await session.send("gate")
    approval = (await until(turn, "approval.requested")).data
    session = await host.restart()
    await session.approve(approval.call_id)
    await gate.reached()
    await crash(session)
    assert (await (await session.turn(turn.id)).result(20)).output == {"outcome": "unknown"}
    assert gate.runs == 1


async def test_it_can_be_a_sub_agent_of_the_chat_loop(host):
    menu = Agent(name="menu", loop=Menu(), tools=[Gate().open()])
    session = await host.session(ToolCall("menu", {"task": "gate"}), tools=[menu])
    await say(session)
    assert (await texts(session))[2] == "You got opened"


async def test_every_request_of_a_step_is_counted_and_a_cancel_keeps_what_was_shown(host):
    gate = Gate()

    async def ask_thrice(step):
        request = ModelRequest("", step.messages)
        await asyncio.gather(*(step.generate(step.model(), request, stream=False) for _ in "ab"))
        step.say("I think: ")
        await step.generate(step.model(), request)
        await gate.run(None, None)

    session = await host.session(model=Script(usage=Usage(10, 1)), loop=Does(ask_thrice))
    turn = await session.send("go")
    await gate.reached()
    await session.cancel()
    result = await turn.result()
    assert (result.text, result.usage) == ("I think: done", Usage(30, 3))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (TurnOptions(max_steps=2), "step_limit"),
        (TurnOptions(budget=Budget(tokens=15)), "budget"),
        (TurnOptions(), "loop"),
    ],
)
async def test_the_limits_hold_for_a_loop_that_never_looks_at_them(host, options, reason):
    @tool
    async def look() -> str:
        return "nothing"

    async def for_ever(step):
        await step.generate(step.model(), ModelRequest("", step.messages), stream=False)
        return Reply([ToolCall("look")])

    model = Script(usage=Usage(10, 0))
    session = await host.session(model=model, loop=Does(for_ever), tools=[look])
    assert (await say(session, options=options)).reason == reason
    assert set(await outcomes(session)) == {"ok"}


@pytest.mark.parametrize(
    ("result", "error"),
    [
        ("text", "a loop returns a Reply or a Compaction, not str"),
        (Reply(["text"]), "a reply holds parts such as Text, not str"),
        (Reply([], output=object()), "the output cannot be stored"),
        (Compaction("summary", "no such message"), "must end with the last message of a round"),
    ],
)
async def test_a_loop_s_mistake_fails_the_turn_and_leaves_the_session_sound(host, result, error):
    async def slip(step):
        return result

    session = await host.session(model="", loop=Does(slip))
    assert error in (await say(session)).error
    assert await texts(await host.restart()) == ["go"]


async def test_what_a_loop_does_not_offer_is_refused(host):
    session = await host.session(model="", loop=Menu())
    with pytest.raises(InvalidArgument, match="cannot compact"):
        await session.compact()
    with pytest.raises(InvalidArgument, match="cannot have auto_title"):
        await host.start(Agent(loop=Menu(), auto_title=True))
    with pytest.raises(InvalidArgument, match="needs a Model"):
        Agent()
