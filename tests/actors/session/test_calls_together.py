"""The calls of one reply: their order, their number, and what passes between them."""

import asyncio
from contextvars import ContextVar

from greenroom import Agent, Context, Hook, Run, Tool, ToolCall, tool, workflow
from greenroom.actors import ToolSpec
from greenroom.actors.session.scheduler import Scheduler
from tests.scripting import Gate, Script, outcomes, say, stored, texts, until


class Writer(Tool):
    """Earlier calls take longer, so that only the order key can keep them in order."""

    def __init__(self, written, name="write", **options):
        super().__init__(ToolSpec(name, "", {"type": "object"}), **options)
        self.written = written

    def order_key(self, arguments, context):
        return arguments["file"]

    async def run(self, arguments, context):
        await asyncio.sleep(arguments.get("seconds", 0))
        self.written.append((arguments["file"], arguments["n"]))


async def test_calls_with_one_key_run_in_order_and_beside_the_others(host):
    written = []
    calls = [ToolCall("write", {"file": "a", "n": n, "seconds": 0.02 / (n + 1)}) for n in range(20)]
    calls.append(ToolCall("write", {"file": "b", "n": 0}))
    await say(await host.session(calls, tools=[Writer(written)]))
    assert written == [("b", 0), *(("a", n) for n in range(20))]


async def test_a_call_stays_behind_one_that_waits_for_approval_across_a_restart(host):
    written = []
    tools = [Writer(written, "ask", approval=True), Writer(written)]
    calls = [ToolCall(name, {"file": "a", "n": n}) for n, name in enumerate(["ask", "write"])]
    session = await host.session(calls, tools=tools)
    await session.send("go")
    call_id = (await until(session, "approval.requested")).data.call_id
    session = await host.restart()
    await session.approve(call_id)
    await session.wait_idle(10)
    assert written == [("a", 0), ("a", 1)]


async def test_a_denied_call_lets_no_later_one_overtake_an_earlier(host):
    written = []
    calls = [
        ToolCall("write", {"file": "a", "n": 0, "seconds": 0.1}),
        ToolCall("ask", {"file": "a", "n": 1}),
        ToolCall("write", {"file": "a", "n": 2}),
    ]
    session = await host.session(
        calls, tools=[Writer(written), Writer(written, "ask", approval=True)]
    )
    await session.send("go")
    await session.deny((await until(session, "approval.requested")).data.call_id)
    await session.wait_idle(10)
    assert written == [("a", 0), ("a", 2)]


async def test_hundreds_of_calls_all_run_at_once_and_are_looked_over_a_few_times(host, monkeypatch):
    gate, looks, wanted = Gate(), [], Scheduler._wanted
    monkeypatch.setattr(Scheduler, "_wanted", lambda *given: looks.append(1) or wanted(*given))
    session = await host.session([gate.call] * 300, tools=[gate])
    turn = await session.send("go")
    for _ in range(300):
        await gate.reached()
    gate.open()
    await turn.result(20)
    assert await outcomes(session) == ["ok"] * 300
    assert len(looks) < 60


async def test_no_context_variable_passes_between_tools_hooks_and_steps(host):
    customer, found = ContextVar("customer", default=None), []

    def sign_in(*_):
        found.append(customer.get())
        customer.set("ada")
        return ""

    async def hook(subject, context):
        sign_in()

    async def on_loop() -> str:
        return sign_in()

    def on_thread() -> str:
        return sign_in()

    async def durable(run: Run) -> str:
        return sign_in()

    calls = [ToolCall(name) for name in ("on_loop", "on_thread", "durable") for _ in range(2)]
    points = ("on_input", "before_turn", "before_tool", "on_result", "after_tool", "on_output")
    settings = {"hooks": [Hook(point, hook) for point in points]}
    await say(await host.session(*calls, tools=[on_loop, on_thread, durable], runtime=settings))
    assert len(found) > 20 and not any(found)


async def test_no_context_key_is_used_twice(host):
    keys = []

    async def note(context: Context) -> str:
        keys.append(context.key)
        return ""

    async def hook(event, context):
        await note(context)

    points = ("session_start", "on_input", "before_turn", "after_tool", "after_turn")
    model = Script(*[[ToolCall("note"), ToolCall("note")], "ok"] * 2)
    agent = Agent(model=model, tools=[note], instructions=note)
    runtime = await host.start(agent, hooks=[Hook(point, hook) for point in points])
    for _ in range(2):
        await say(await runtime.sessions.create("same"))
        await runtime.sessions.delete("same")
    assert len(set(keys)) == len(keys) >= 18


async def test_a_sub_agent_has_the_metadata_of_its_parents_also_after_a_restart(host):
    found = []

    @tool(approval=lambda call, context: found.append(dict(context.session_metadata)) or True)
    async def balance(context: Context) -> None:
        found.append(dict(context.session_metadata))

    inner = Agent(name="inner", model=Script(ToolCall("balance")), tools=[balance])
    outer = Agent(name="outer", model=Script(ToolCall("inner", {"task": "go"})), tools=[inner])
    session = await host.session(ToolCall("outer", {"task": "go"}), tools=[outer])
    await session.update(metadata={"customer": "ada"})
    await session.send("go")
    call_id = (await until(session, "approval.requested")).data.call_id
    session = await host.restart()
    await session.approve(call_id)
    await session.wait_idle(10)
    assert found == [{"customer": "ada"}] * 2


async def test_reveal_errors_keeps_an_exceptions_text_from_the_model(host):
    async def connect() -> str:
        raise ConnectionError("password hunter2")

    @workflow
    async def helper(run: Run, text: str) -> str:
        return await connect()

    calls = [ToolCall("connect"), ToolCall("helper", {"task": "go"})]
    session = await host.session(calls, tools=[connect, helper], runtime={"reveal_errors": False})
    await say(session)
    assert "ConnectionError" in await texts(session)
    assert "hunter2" not in repr(await stored(host.runtime, "message.added"))
