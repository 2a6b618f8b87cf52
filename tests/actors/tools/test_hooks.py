import asyncio
import sys
import threading
from typing import get_args

import pytest

from greenroom import Deny, Hook, InvalidArgument, Rewrite, ToolCall, tool, workflow
from greenroom.actors.ports.hooks import Point
from tests.scripting import outcomes, say, texts, until

CALL = ToolCall("echo", {"text": "a"})


def echo(text: str):
    return text


async def hang(subject, context):
    await asyncio.Event().wait()


async def with_hooks(host, *hooks, **options):
    tools = [tool(**options)(echo)]
    return await host.session(CALL, tools=tools, runtime={"hooks": hooks, "drain_seconds": 10})


async def test_hooks_run_at_every_point_in_order(host):
    seen = []
    hooks = [Hook(point, lambda *_, point=point: seen.append(point)) for point in get_args(Point)]
    session = await with_hooks(host, *hooks)
    await say(session)
    await session.close()
    await session.restore()
    await host.stop()
    assert seen == [
        *("session_start", "on_input", "before_turn", "before_model"),
        *("before_tool", "on_result", "after_tool", "before_model", "on_output", "after_turn"),
        *("session_end", "session_restore"),
    ]


async def test_rewrites_chain_by_priority_and_the_approval_shows_what_will_run(host):
    def append(letter):
        return lambda call, context: Rewrite({"text": call.arguments["text"] + letter})

    hooks = Hook("before_tool", append("c")), Hook("before_tool", append("b"), priority=1)
    session = await with_hooks(host, *hooks, approval=True)
    approval = (await until(await session.send("go"), "approval.requested")).data
    await session.approve(approval.call_id)
    await session.wait_idle()
    assert approval.arguments["text"] == (await texts(session))[2] == "abc"


@pytest.mark.parametrize(
    "function",
    [lambda *_: Deny("no"), lambda *_: 1 / 0, lambda *_: sys.exit(), lambda *_: False, hang],
)
async def test_a_before_tool_hook_that_denies_or_fails_denies_the_call(host, function):
    session = await with_hooks(host, Hook("before_tool", function, timeout=0.05))
    await say(session)
    assert await outcomes(session) == ["denied"]


@pytest.mark.parametrize("function", [lambda *_: 1 / 0, hang])
async def test_other_hooks_fail_into_the_log_and_harm_nothing(host, caplog, function):
    acting = {"on_input", "before_model", "before_tool", "on_result", "on_output"}
    points = set(get_args(Point)) - acting
    session = await with_hooks(host, *(Hook(point, function, timeout=0.01) for point in points))
    assert ((await say(session)).text, await outcomes(session)) == ("done", ["ok"])
    assert "hook failed" in caplog.text


async def test_the_log_names_a_tenants_session_by_its_stored_id(host, caplog):
    @workflow
    async def broken(run, text):
        raise ValueError

    hooks = [Hook("before_turn", lambda *_: 1 / 0), Hook("before_turn", lambda *_: Deny("no"))]
    runtime = await host.start(broken, hooks=hooks)
    await say(await runtime.tenant("acme").sessions.create("s"))
    for what in ("hook failed", "hook cannot act", "workflow failed"):
        [line] = [line for line in caplog.text.splitlines() if what in line]
        assert "acme$$:s" in line


def test_a_malformed_hook_is_refused():
    with pytest.raises(InvalidArgument, match="before_tool"):
        Hook("before-tool", hang)
    with pytest.raises(InvalidArgument, match="subject, context"):
        Hook("before_tool", echo)


async def test_a_stuck_blocking_hook_starves_no_other(host):
    free = threading.Event()
    stuck = Hook("session_start", lambda *_: free.wait(), timeout=0.02)
    try:
        session = await with_hooks(host, stuck, Hook("before_tool", lambda *_: None))
        for _ in range(40):  # more than the loop's own executor has threads
            await host.runtime.sessions.create()
        await say(session)
        assert await outcomes(session) == ["ok"]
        assert sum(thread.name == "hook" for thread in threading.enumerate()) <= 9
        await asyncio.wait_for(session.close(), 20)
    finally:
        free.set()
