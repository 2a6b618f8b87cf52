"""Pydantic's types in the steps, calls, questions, signals and output of a workflow."""

from datetime import UTC, datetime
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr, computed_field

from greenroom import Agent, InvalidArgument, connect, tool, workflow
from tests.host.server.rig import TOKEN, served
from tests.plugins.loops.running import finish, replayed, start
from tests.scripting import Script, stored_bytes, until, waiting

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


def lucky(cents):
    if cents == 13:
        raise LookupError("unlucky")
    return cents


class Refund(BaseModel, strict=True, extra="forbid"):
    cents: Annotated[int, AfterValidator(lucky)] = Field(alias="Cents", le=500)
    at: datetime = NOON

    @computed_field
    def euros(self) -> float:
        return self.cents / 100


async def test_steps_calls_and_sub_agents_replay_as_models(host):
    ran, seen = [], []
    clerk = Agent(name="clerk", model=Script('{"Cents": 7}'), output=Refund)

    def double(refund: Refund) -> list[Refund]:
        ran.append(refund)
        return [Refund(Cents=refund.cents * 2)]

    async def flow(run, text):
        stepped = await run.step(double, Refund(Cents=1))
        called = await run.call(tool(double), refund=stepped[0])
        seen.append([*stepped, *called, await run.delegate(clerk, "How much?")])
        await run.wait("go")

    assert (await replayed(host, flow)).status == "completed"
    assert ran == [Refund(Cents=1), Refund(Cents=2)]
    assert seen[-1] == [Refund(Cents=cents) for cents in (2, 4, 7)]


async def test_a_step_that_returns_a_secret_fails_by_name(host):
    def fetch_key() -> SecretStr:
        return SecretStr("hunter2")

    async def flow(run, text):
        try:
            await run.step(fetch_key)
        except InvalidArgument as error:
            return str(error)

    text = (await finish(host, flow)).text
    assert "'fetch_key'" in text and "SecretStr" in text
    assert b"hunter2" not in stored_bytes(host.store)


@pytest.mark.parametrize(
    ("kind", "wrong", "right"),
    [(Refund, {"Cents": 13}, Refund(Cents=5)), (Annotated[int, AfterValidator(lucky)], 13, 5)],
)
async def test_a_validator_refuses_an_answer_after_a_restart(host, kind, wrong, right):
    async def flow(run, text):
        return await run.ask("How much?", kind) == right

    session, turn = await start(host, flow)
    await until(turn, "run.suspended")
    session = await host.restart()
    [question] = await session.questions()
    with pytest.raises(InvalidArgument, match=r"does not fit the question.*unlucky"):
        await session.answer(question.id, wrong)
    await session.answer(question.id, right)
    assert (await (await session.turn(turn.id)).result(20)).output is True


async def add_up(run, text):
    asked, signalled = await run.ask("How much?", Refund), await run.wait("paid", list[Refund])
    return Refund(Cents=asked.cents + signalled[0].cents)


async def drive(session):
    turn = await session.send("go")
    await waiting(session, "question")
    [question] = await session.questions()
    with pytest.raises(InvalidArgument, match=r"500 - at `\$.Cents`"):
        await session.answer(question.id, {"Cents": 501})
    await session.answer(question.id, Refund(Cents=5))
    await session.signal("paid", [Refund(Cents=6)])
    return (await turn.result(20)).output


async def test_a_model_can_be_an_answer_a_signal_and_the_output(host):
    runtime = await host.start(workflow(output=Refund)(add_up))
    assert await drive(await runtime.sessions.create()) == Refund(Cents=11)


async def test_the_http_client_sends_models_as_answers_and_signals(host):
    runtime = await host.start(workflow(add_up))
    async with served(runtime) as url, connect(url, token=TOKEN) as client:
        output = await drive(await client.sessions.create())
    assert output == {"Cents": 11, "at": "2026-01-01T12:00:00Z"}


async def test_a_typed_output_reaches_the_http_client_as_json(host):
    runtime = await host.start(workflow(output=Refund)(add_up))
    async with served(runtime) as url, connect(url, token=TOKEN) as client:
        output = await drive(await client.sessions.create())
    assert output == {"Cents": 11, "at": "2026-01-01T12:00:00Z"}
