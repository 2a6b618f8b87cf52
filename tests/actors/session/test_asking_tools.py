"""A tool that asks a person while it runs, and is not replayed."""

import asyncio

import pytest

from greenroom import Agent, Run, Runtime, workflow
from greenroom.actors import Tool, ToolSpec


class Confirm(Tool):
    asks = True

    def __init__(self, idempotent=False, prompts=("Sure?", "Really?")):
        super().__init__(ToolSpec("confirm", "Asks.", {"type": "object"}), idempotent=idempotent)
        self.prompts = prompts
        self.runs = 0

    async def run(self, arguments, context):
        self.runs += 1
        return [await context.ask(each, {"type": "string"}, None) for each in self.prompts]


async def next_question(session, prompt):
    async with asyncio.timeout(20):
        async for event in session.events(after=0):
            if event.topic == "question.asked" and event.data.prompt == prompt:
                return event.data
    raise AssertionError(f"{prompt} was not asked")


async def stopped_at_the_second_question(store, tool):
    async with Runtime(store, agents=[Agent(model="offline", tools=[tool])]) as runtime:
        session = await runtime.sessions.create("s")
        turn = await session.send("!confirm {}")
        await session.answer((await next_question(session, "Sure?")).id, "yes")
        return turn.id, await next_question(session, "Really?")


async def outcome(session, turn_id):
    await (await session.turn(turn_id)).result(timeout=20)
    [message] = [each for each in await session.messages() if each.role == "tool"]
    assert await session.questions() == []
    return message.result.outcome, message.text


async def test_after_a_restart_its_outcome_is_unknown_and_it_does_not_run_again(tmp_path):
    turn_id, _ = await stopped_at_the_second_question(tmp_path, tool := Confirm())
    async with Runtime(tmp_path, agents=[Agent(model="offline", tools=[tool])]) as runtime:
        assert (await outcome(await runtime.sessions.get("s"), turn_id))[0] == "unknown"
    assert tool.runs == 1


async def test_an_idempotent_one_finds_its_answers_and_its_open_question_again(tmp_path):
    turn_id, question = await stopped_at_the_second_question(tmp_path, tool := Confirm(True))
    async with Runtime(tmp_path, agents=[Agent(model="offline", tools=[tool])]) as runtime:
        session = await runtime.sessions.get("s")
        await session.answer(question.id, "indeed")
        assert await outcome(session, turn_id) == ("ok", '["yes","indeed"]')


async def test_a_question_that_it_does_not_ask_again_is_withdrawn(tmp_path):
    await stopped_at_the_second_question(tmp_path, Confirm(True))
    agents = [Agent(model="offline", tools=[Confirm(True, ["Other?"])])]
    async with Runtime(tmp_path, agents=agents) as runtime:
        session = await runtime.sessions.get("s")
        question = await next_question(session, "Other?")
        assert await session.questions() == [question]


@pytest.mark.parametrize("answer", ["yes", ""])
async def test_a_workflow_may_call_it(answer):
    tool = Confirm(prompts=["Sure?"])

    @workflow
    async def flow(run: Run, text: str):
        return await run.call(tool)

    async with Runtime(":memory:", agents=[flow]) as runtime:
        session = await runtime.sessions.create()
        turn = await session.send("Go")
        await session.answer((await next_question(session, "Sure?")).id, answer)
        assert (await turn.result(timeout=20)).output == [answer]
