"""A runtime belongs to one event loop. Other threads reach it through `blocking` alone."""

import asyncio
import inspect
from functools import partial

import pytest

from greenroom import Agent, Context, InvalidArgument, LoopActor, Runtime, blocking, tool
from tests.scripting import Gate, Script, outcomes, say, texts

ARGUMENTS = {
    **dict.fromkeys(["title", "key", "value", "name", "prefix", "pattern"], "x"),
    **dict.fromkeys(["call_id", "turn_id", "id"], "t1-0"),
    "role": "user",
    "grace": 0,
    "topic": "app.x",
    "target": print,
    "text": '{"role": "user", "content": "hi"}',
}


def calls_of(handle, arguments):
    for name, call in inspect.getmembers(handle, inspect.ismethod):
        if name[0] != "_" and (inspect.iscoroutinefunction(call) or name in ("events", "export")):
            needed = [
                arguments[p.name]
                for p in inspect.signature(call).parameters.values()
                if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
            ]
            yield name, partial(call, cron="@daily") if name == "schedule" else call, needed


async def finish(call, arguments):
    made = call(*arguments)
    await (anext(made) if inspect.isasyncgen(made) else made)


async def test_every_call_from_another_event_loop_is_refused_and_nothing_notices(tmp_path):
    gate, given = Gate(), ARGUMENTS | {"path": tmp_path / "chat.json"}
    given["path"].write_text(given["text"])
    async with Runtime(tmp_path / "store", agents=[Agent(model=Script(gate))]) as runtime:
        session = await runtime.sessions.create("s")
        turn = await session.send("go")
        await gate.reached()
        events = await runtime.bus.subscribe("app.*").__aenter__()
        attachment = await runtime.bus.attach("app.*", print)
        calls = [
            *(
                call
                for h in (runtime.sessions, session, turn, attachment)
                for call in calls_of(h, given)
            ),
            *(call for call in calls_of(runtime.bus, given) if call[0] != "stop"),
            ("spawn", runtime.spawn, [LoopActor]),
            ("stop", runtime.stop, []),
            ("anext", anext, [events]),
        ]
        assert len(calls) > 45
        for _, call, arguments in calls:
            with pytest.raises(InvalidArgument, match="another event loop"):
                await asyncio.to_thread(asyncio.run, finish(call, arguments))
        gate.open()
        assert (await turn.result(20)).status == "completed"
        assert await texts(session) == ["go", "opened"]


async def test_a_blocking_tool_reaches_its_session_through_blocking():
    @tool
    def note(context: Context) -> str:
        session = blocking(context.session)
        session.remember("seen", True)
        return str(session.memories()[0].value)

    @tool
    def wait(context: Context) -> None:
        blocking(context.session).turn(context.turn_id).result()

    async with Runtime(":memory:", agents=[Agent(model="offline", tools=[note, wait])]) as runtime:
        session = await runtime.sessions.create()
        assert (await say(session, "!note {}")).text == "note: True"
        assert "which is waiting for that tool" in (await say(session, "!wait {}")).text
        assert await outcomes(session) == ["ok", "error"]
