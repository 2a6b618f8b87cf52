import asyncio
import sys
import threading
from typing import Literal

import msgspec
import pykka
import pytest

from greenroom import (
    Agent,
    Context,
    Image,
    InvalidArgument,
    Limits,
    Runtime,
    ToolCall,
    ToolError,
    ToolOutput,
    TurnOptions,
    actor_tools,
    tool,
)
from tests.scripting import Gate, Script, outcomes, say, texts


class Address(msgspec.Struct):
    city: str


@tool
def ship(to: Address, context: Context[dict], speed: Literal["slow", "fast"] = "slow") -> dict:
    """Ship a parcel.

    Args:
        to: Where it goes.
    """
    context.progress("packing")
    return {"city": to.city, "speed": speed, "by": context.deps["carrier"], "key": context.key}


async def result_of(host, function, arguments=None, **settings):
    session = await host.session(
        ToolCall(function.name, arguments or {}), tools=[function], **settings
    )
    assert (await say(session)).text == "done"
    return (await session.messages())[2].result


def test_the_schema_comes_from_annotations_and_docstring_and_hides_the_context():
    schema = ship.spec.parameters
    assert (ship.spec.description, schema["required"]) == ("Ship a parcel.", ["to"])
    assert schema["properties"] == {
        "to": {"$ref": "#/$defs/Address", "description": "Where it goes."},
        "speed": {"enum": ["fast", "slow"], "default": "slow"},
    }
    assert list(schema["$defs"]) == ["Address"]


async def test_a_tool_gets_typed_arguments_and_its_context(host):
    call = ToolCall("ship", {"to": {"city": "Oslo"}})
    session = await host.session(call, tools=[ship], runtime={"deps": {"carrier": "boat"}})
    async with host.runtime.bus.subscribe("tool.progress") as progress:
        await say(session)
        assert (await anext(progress)).data.text == "packing"
    answer = (await session.messages())[2]
    expected = {"city": "Oslo", "speed": "slow", "by": "boat", "key": answer.call_id}
    assert msgspec.json.decode(answer.text) == expected


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({}, "missing required field `to`"),
        ({"to": {"city": 1}}, "$.to.city"),
        ({"to": {"city": ""}, "x": 1}, "unknown field `x`"),
    ],
)
async def test_bad_arguments_are_an_error_that_the_model_can_act_on(host, arguments, problem):
    result = await result_of(host, ship, arguments)
    assert result.outcome == "error"
    assert problem in result.text


@pytest.mark.parametrize(
    "error", [ValueError("x"), SystemExit(3), KeyboardInterrupt(), asyncio.CancelledError()]
)
@pytest.mark.parametrize("blocking", [True, False])
async def test_whatever_a_tool_raises_is_a_tool_error(host, error, blocking):
    def bad():
        raise error

    async def async_bad():
        bad()

    result = await result_of(host, tool(bad if blocking else async_bad))
    assert (result.outcome, result.text.split(":")[0]) == ("error", type(error).__name__)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (b"caf\xe9", "caf\ufffd"),
        ("half \ud83d", "half \ufffd"),
        ({"k": "\udc00"}, "{'k': '\\udc00'}"),
        (None, ""),
        ("é" * 600, "é" * 500 + "\n[output cut at 1,000 bytes]"),
    ],
)
async def test_any_output_becomes_bounded_text(host, value, text):
    limits = {"limits": Limits(tool_output_bytes=1000)}
    assert (await result_of(host, tool(name="give")(lambda: value), runtime=limits)).text == text


async def test_images_are_stored_with_inputs_and_results(host):
    image = Image(b"\x89PNG\x00", "image/png")
    look = tool(name="look")(lambda: ToolOutput("here", [image]))
    session = await host.session(ToolCall("look"), tools=[look])
    await say(session, images=[image])
    session = await host.restart()
    assert [m.images for m in await session.messages()] == [[image], [], [image], []]


async def test_a_timeout_says_whether_the_tool_could_be_stopped(host):
    release = threading.Event()

    @tool(timeout=0.05)
    def stuck():
        release.wait(20)

    try:
        assert (await result_of(host, stuck)).outcome == "unknown"
    finally:
        release.set()
    await host.runtime.sessions.delete("s")
    result = await result_of(host, Gate(timeout=0.05))
    assert (result.outcome, result.text[:9]) == ("cancelled", "Timed out")


async def test_an_abandoned_thread_keeps_its_slot_and_stalls_nothing_else(host):
    release, runs = threading.Event(), []

    @tool(timeout=0.05, concurrency=1)
    def stuck(n: int):
        runs.append(n)
        release.wait(20)

    calls = [ToolCall("stuck", {"n": n}) for n in range(3)]
    session = await host.session(*calls[:2], "done", calls[2], tools=[stuck])
    await say(session)
    assert (await outcomes(session), runs) == (["unknown", "never_ran"], [0])
    release.set()
    await say(session)
    assert runs == [0, 2]


async def test_the_concurrency_limit_holds_across_sessions(host):
    gate = Gate(concurrency=2)
    runtime = await host.start(Agent(model=Script(*[gate.call] * 5), tools=[gate]))
    sessions = [await runtime.sessions.create() for _ in range(5)]
    turns = [await session.send("go") for session in sessions]
    await gate.reached()
    await gate.reached()
    assert [(await session.status()).state for session in sessions] == ["tool_exec"] * 5
    assert gate.runs == 2
    gate.open()
    assert {(await turn.result()).status for turn in turns} == {"completed"}


class Counter(pykka.ThreadingActor):
    def __init__(self, count=0):
        super().__init__()
        self.count = count

    @tool
    def bump(self, by: int = 1) -> int:
        if by < 0:
            raise ToolError("only upwards")
        self.count += by
        return self.count

    @tool(timeout=0.2)
    def misbehave(self, how: str) -> None:
        threading.Event().wait(2) if how == "hang" else sys.exit()


@pytest.mark.parametrize(("how", "outcome"), [("exit", "error"), ("hang", "unknown")])
async def test_a_stateful_actor_keeps_its_state_until_it_fails(host, how, outcome):
    bump, refused = ToolCall("bump"), ToolCall("bump", {"by": -1})
    calls = [bump, refused, bump, ToolCall("misbehave", {"how": how}), bump]
    session = await host.session(*calls, tools=actor_tools(Counter, 10))
    await say(session)
    answers = (await texts(session))[2::2]
    assert (answers[:3], answers[4]) == (["11", "only upwards", "12"], "11")
    assert (await outcomes(session))[3] == outcome


async def test_a_tool_that_waits_for_its_own_session_gets_a_named_error(host):
    @tool
    async def wait(context: Context):
        await context.session.wait_idle()

    assert "waiting for that tool" in (await result_of(host, wait)).text


async def test_options_are_enforced_and_outlive_a_restart(host):
    allowed, other = Gate("allowed").open(), Gate("other").open()
    answers = gate, *_ = Gate(), [allowed.call, other.call, ToolCall("missing")]
    session = await host.session(*answers, tools=[allowed, other])
    turn = await session.send("go", options=TurnOptions(allowed_tools=["allowed"], max_steps=1))
    await gate.reached()
    session = await host.restart()
    assert (await (await session.turn(turn.id)).result()).reason == "step_limit"
    assert sorted(await outcomes(session)) == ["denied", "never_ran", "ok"]
    assert other.runs == 0


async def test_tool_choice_is_enforced(host):
    gate = Gate().open()
    session = await host.session(gate.call, "ok", "no call", tools=[gate])
    await say(session, options=TurnOptions(tool_choice="none"))
    assert (await outcomes(session), gate.runs) == (["denied"], 0)
    assert (await say(session, options=TurnOptions(tool_choice="gate"))).reason == "tool_choice"
    for options in ({"tool_choice": "nope"}, {"allowed_tools": ["nope"]}, {"model": "nope:x"}):
        with pytest.raises(InvalidArgument, match="nope"):
            await session.send("go", options=TurnOptions(**options))


@pytest.mark.parametrize(
    "tools", [[ship, tool(name="ship")(lambda: 1)], [42], ["nope"], [lambda *a: 1], [Counter.bump]]
)
def test_bad_tools_are_refused_when_the_runtime_is_made(tools):
    with pytest.raises(InvalidArgument):
        Runtime(":memory:", agents=[Agent(model="offline", tools=tools)])


async def test_structured_output_is_validated_and_the_model_is_corrected(host):
    session = await host.session(
        "Oslo", '```json\n{"city": "Oslo"}\n```', *["no"] * 3, output=Address
    )
    turn = await session.send("where?")
    assert (await turn.result()).output == Address("Oslo")
    assert "does not fit" in host.model.seen[1][-1].text
    assert (await say(session)).reason == "invalid_output"
    session = await host.restart()
    assert (await (await session.turn(turn.id)).result()).output == Address("Oslo")


async def test_callable_instructions_see_the_turn(host):
    session = await host.session(instructions=lambda context: f"Hi {context.turn_metadata['name']}")
    await say(session, metadata={"name": "you"})
    assert (host.model.seen[0][0].role, host.model.seen[0][0].text) == ("system", "Hi you")
