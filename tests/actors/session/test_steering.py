"""The options of a steering input narrow the running turn, and never widen it."""

from pathlib import Path

import pytest

from greenroom import Budget, Context, Hook, InvalidArgument, ToolCall, TurnOptions, tool
from greenroom.kernel.journal.record import version_of
from tests.scripting import Gate, outcomes, until


def steer(session, **options):
    return session.send("also", when_busy="steer", options=TurnOptions(**options))


@pytest.mark.parametrize("restart", [False, True])
async def test_a_tool_that_steering_leaves_out_is_denied(host, restart):
    thinking, wipe = Gate(), Gate("wipe").open()
    session = await host.session(thinking, wipe.call, tools=[wipe, Gate("look")])
    await session.send("go")
    await thinking.reached()
    await steer(session, allowed_tools=("look",))
    session = await host.restart() if restart else session
    thinking.open()
    await session.wait_idle(20)
    assert (await outcomes(session), wipe.runs) == (["denied"], 0)


async def test_a_call_that_has_not_started_yet_is_denied_too(host):
    checking, wipe = Gate(), Gate("wipe").open()

    async def check(call, context):
        await checking.run(None, None)

    hooks = {"hooks": [Hook("before_tool", check)]}
    session = await host.session(wipe.call, tools=[wipe], runtime=hooks)
    await session.send("go")
    await checking.reached()
    await steer(session, tool_choice="none")
    checking.open()
    await session.wait_idle(20)
    assert (await outcomes(session), wipe.runs) == (["denied"], 0)


async def test_tools_see_the_narrowed_paths_and_only_a_narrowing_needs_format_2(host):
    @tool
    async def where(context: Context) -> str:
        return " ".join(context.options.allowed_paths)

    thinking = Gate()
    session = await host.session(thinking, ToolCall("where"), tools=[where])
    turn = await session.send("go", options=TurnOptions(allowed_paths=("src", "docs")))
    await thinking.reached()
    await steer(session, allowed_paths=(".",))
    await steer(session, allowed_paths=("src/a", "etc"))
    thinking.open()
    assert (await until(turn, "tool.finished")).data.preview == "src/a"
    stored = await host.runtime.journal.read("s")
    assert [version_of(e) for e in stored if e.topic == "input.accepted"] == [1, 1, 2]


@pytest.mark.parametrize(
    ("field", "running", "steering", "left"),
    [
        ("allowed_tools", None, ("a",), ("a",)),
        ("allowed_tools", ("a", "b"), ("b", "c"), ("b",)),
        ("allowed_tools", ("a",), None, ("a",)),
        ("allowed_tools", (), ("a",), ()),
        ("allowed_paths", ("src",), ("src/../etc",), ()),
        ("allowed_paths", ("src",), ("src2",), ()),
        ("allowed_paths", ("src",), ("/work/src/a",), ("/work/src/a",)),
        ("allowed_paths", ("src/a",), ("src",), ("src/a",)),
        ("max_steps", None, 99, 50),
        ("max_steps", 9, 3, 3),
        ("budget", Budget(tokens=5), Budget(tokens=9, cost=1), Budget(tokens=5, cost=1)),
        ("model", "small", "large", "small"),
    ],
)
def test_what_is_left_is_what_both_allow(field, running, steering, left):
    first, second = TurnOptions(**{field: running}), TurnOptions(**{field: steering})
    assert first.narrowed(second, Path("/work"), 50) == TurnOptions(**{field: left})


def test_a_budget_of_another_kind_is_refused():
    first, second = (TurnOptions(budget=Budget(tokens=5, per=per)) for per in ("turn", "session"))
    with pytest.raises(InvalidArgument, match="per session cannot narrow one per turn"):
        first.narrowed(second, Path("/work"), 50)
