"""Code that does not fit a stored run holds it, does nothing new, and names the step."""

import pytest

from greenroom import Agent, ToolCall, ask_user, tool
from greenroom.testing import crash
from tests.plugins.loops.running import deploy, start
from tests.scripting import Script, until, waiting

effects = []


def find(order: str) -> int:
    effects.append(f"find {order}")
    return 7


def pay(cents: int) -> None:
    effects.append(f"pay {cents}")


async def original(run, text):
    await run.call(pay, cents=await run.step(find, text))
    return await run.wait("go")


async def renamed(run, text):
    await run.step(effects.append, "new")


async def other_arguments(run, text):
    await run.call(pay, cents=await run.step(find, text) + 1)


async def removed(run, text):
    await run.step(find, text)
    return await run.wait("go")


async def ends_early(run, text):
    await run.step(find, text)


async def raises(run, text):
    raise KeyError(text)


async def other_type(run, text):
    def find(order: str) -> str: ...

    await run.step(find, text)


@pytest.fixture(autouse=True)
def no_effects():
    effects.clear()


@pytest.mark.parametrize(
    ("changed", "problem"),
    [
        (renamed, "step 'find': it takes the step 'append'"),
        (other_arguments, "step 'pay': it takes that step with other arguments"),
        (removed, "step 'pay': it waits for something else"),
        (ends_early, "step 'pay': it returned"),
        (raises, "step 'find': it raised KeyError"),
        (other_type, "step 'find': its stored result does not fit"),
    ],
)
async def test_the_run_is_held_and_goes_on_with_the_old_code(host, changed, problem):
    _, turn = await start(host, original)
    await until(turn, "step.waiting")
    session, turn = await deploy(host, changed, turn)
    await session.signal("go", "done")
    await until(turn, "run.held")
    assert problem in (await session.status()).problem
    session, turn = await deploy(host, original, turn)
    assert (await turn.result(20)).text == "done"
    assert (effects, (await session.status()).problem) == (["find go", "pay 7"], None)


async def test_crashes_do_not_fail_a_held_run_and_a_cancel_ends_it(host):
    _, turn = await start(host, original)
    await until(turn, "step.waiting")
    session, turn = await deploy(host, renamed, turn)
    await session.signal("go")
    await until(turn, "run.held")
    for _ in range(2):
        for _ in range(4):
            await crash(session)
        session = await host.restart()
    assert (await session.status()).turn_id == turn.id
    assert await session.cancel()
    assert (await session.status()).problem is None


async def test_a_marker_keeps_old_runs_on_the_old_branch_and_new_ones_on_the_new(host):
    async def branched(run, text):
        if run.changed("audit"):
            await run.step(effects.append, f"audit {text}")
        answer = await original(run, text)
        return f"{answer} {run.changed('audit')} {run.changed('later')}"

    _, old = await start(host, original, "old")
    await until(old, "step.waiting")
    session, old = await deploy(host, branched, old)
    new = await session.send("new")
    await session.signal("go", "a")
    assert (await old.result(20)).text == "a False True"
    await until(new, "step.waiting")
    await crash(session)
    await session.signal("go", "b")
    assert (await new.result(20)).text == "b True True"
    assert effects == ["find old", "pay 7", "audit new", "find new", "pay 7"]


async def test_a_durable_tool_that_has_gone_holds_its_call(host):
    @tool(name="ask_user")
    async def plain(question: str) -> str:
        effects.append("plain")

    session = await host.session(ToolCall("ask_user", {"question": "Who?"}), tools=[ask_user])
    turn = await session.send("go")
    question = await waiting(session, "question")
    session = await (await host.start(Agent(model=Script(), tools=[plain]))).sessions.get("s")
    await session.answer(question.name, "Ada")
    await until(session, "run.held")
    assert "the call of 'ask_user' cannot go on" in (await session.status()).problem
    session = await (await host.start(Agent(model="offline", tools=[ask_user]))).sessions.get("s")
    assert ((await (await session.turn(turn.id)).result(20)).text, effects) == ("ask_user: Ada", [])
