"""Spans as the real SDK exports them."""

import asyncio
import gc
import json
import subprocess
import sys
from datetime import timedelta

import aiohttp
import pykka
import pytest

import greenroom
from greenroom import (
    Agent,
    InvalidArgument,
    LoopActor,
    ModelError,
    Price,
    Run,
    Runtime,
    ToolCall,
    Usage,
    hosted,
    step,
    tool,
    workflow,
)
from greenroom.actors import tracing
from greenroom.kernel.journal import replay
from greenroom.kernel.journal.record import version_of
from greenroom.testing import Clock
from tests.fake_openai import Call
from tests.host.server.rig import AUTH, TOKEN, served
from tests.scripting import Gate, Script, say, stored, until, waiting

CHAT = "chat function"
TRACE_ID, SPAN_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@tool
async def echo(text: str) -> str:
    """Say it back, or fail with it."""
    if text.startswith("fail"):
        raise ValueError(text)
    return text


async def test_a_turn_its_requests_and_its_tools_hang_under_the_callers_span(host, traces):
    @tool
    async def look_up() -> str:
        """Opens a span on the loop."""
        with traces.span("query"):
            return "found"

    @tool
    def print_label() -> str:
        """Opens a span on a thread."""
        with traces.span("printer"):
            return "printed"

    usage = Usage(120, 30, cache_read_tokens=100)
    model = Script(ToolCall("look_up"), ToolCall("print_label"), usage=usage)
    options = traces.on() | {"prices": {"test:function": Price(1000, 1000)}}
    session = await host.session(model=model, tools=[look_up, print_label], runtime=options)
    with traces.span("request"):
        turn = await session.send("go")
    await turn.result()

    assert traces.outline() == [
        "request",
        "  invoke_agent default: completed",
        f"    {CHAT}",
        "    execute_tool look_up",
        "      query",
        f"    {CHAT}",
        "    execute_tool print_label",
        "      printer",
        f"    {CHAT}",
    ]
    first, call = traces.named(CHAT)[0], traces.named("execute_tool look_up")[0]
    assert (first.kind.name, call.kind.name) == ("CLIENT", "INTERNAL")
    assert dict(first.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.conversation.id": "s",
        "gen_ai.provider.name": "test",
        "gen_ai.request.model": "function",
        "gen_ai.response.finish_reasons": ("tool_call",),
        "gen_ai.usage.input_tokens": 120,
        "gen_ai.usage.output_tokens": 30,
        "gen_ai.usage.cache_read.input_tokens": 100,
        "greenroom.usage.cost": pytest.approx(0.15),
        "greenroom.turn.id": turn.id,
        "greenroom.outcome": "ok",
    }
    started = await stored(host.runtime, "tool.started")
    assert call.attributes["gen_ai.tool.call.id"] == started[0].call_id


async def test_every_name_that_we_use_is_one_of_the_conventions(host, traces):
    from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as names

    model = Script(ToolCall("echo", {"text": "a"}), usage=Usage(3, 1, None, 1, 1))
    sampling = greenroom.Sampling(temperature=0.5, top_p=0.9, max_tokens=9, seed=1)
    options = {"instructions": "Help.", "sampling": sampling, "runtime": traces.on(content=True)}
    await say(await host.session(model=model, tools=[echo], **options))
    used = {key for span in traces.spans for key in span.attributes if key.startswith("gen_ai.")}
    assert len(used) == 22
    assert used <= {value for value in vars(names).values() if isinstance(value, str)}


async def test_turns_side_by_side_or_queued_each_join_their_own_caller(host, traces):
    gate = Gate()
    first = await host.session(gate, runtime=traces.on())
    other, turns = await host.runtime.sessions.create(), []
    for name, session in (("a", first), ("b", first), ("c", other)):
        with traces.span(name):
            turns.append(await session.send("go"))
    gate.open()
    await asyncio.gather(*(turn.result() for turn in turns))
    below = ["  invoke_agent default: completed", f"    {CHAT}"]
    assert traces.outline() == ["a", *below, "b", *below, "c", *below]


async def test_a_sub_agents_turn_hangs_under_its_call_and_a_handoff_starts_a_span(host, traces):
    helper, billing = (Agent(name=name, model=Script()) for name in ("helper", "billing"))
    calls = ToolCall("helper", {"task": "help"}), ToolCall("transfer_to_billing")
    await say(await host.session(*calls, tools=[helper], handoffs=[billing], runtime=traces.on()))
    assert traces.outline() == [
        "send",
        "  invoke_agent default: handed_off",
        f"    {CHAT}",
        "    execute_tool helper",
        "      invoke_agent helper: completed",
        f"        {CHAT}",
        f"    {CHAT}",
        "    execute_tool transfer_to_billing",
        "  invoke_agent billing: completed",
        f"    {CHAT}",
    ]


async def test_a_turn_stays_in_its_trace_through_an_approval_and_restarts(host, traces):
    gate = Gate(approval=True, idempotent=True)
    session = await host.session(gate.call, tools=[gate], runtime=traces.on())
    turn = await session.send("go")
    asked = await until(session, "approval.requested")
    session = await host.restart()
    await session.approve(asked.data.call_id)
    await gate.reached()
    session = await host.restart()
    await gate.reached()
    gate.open()
    await (await session.turn(turn.id)).result()

    assert traces.outline() == [
        "send",
        "  invoke_agent default: waiting",
        f"    {CHAT}",
        "  invoke_agent default: interrupted",
        "    execute_tool gate: interrupted",
        "  invoke_agent default: completed",
        "    execute_tool gate",
        f"    {CHAT}",
    ]
    assert {version_of(event) async for event in replay(host.runtime.journal, "s")} == {1}


async def test_a_turn_that_is_cancelled_while_it_waits_says_so(host, traces):
    gate = Gate(approval=True)
    session = await host.session(gate.call, tools=[gate], runtime=traces.on())
    await session.send("go")
    await until(session, "approval.requested")
    await session.cancel()
    assert traces.outline()[-1] == "  invoke_agent default: cancelled"


async def test_a_sleeping_workflow_holds_no_span_and_its_replay_repeats_none(host, traces):
    failures = [OSError("the first attempt")]

    @step(retries=1, backoff=0)
    def fetch() -> int:
        with traces.span("http"):
            pass
        if failures:
            raise failures.pop()
        return 1

    @tool
    async def ship(run: Run) -> str:
        """A durable tool."""
        await run.step(int)
        return await run.call(echo, text="shipped")

    @workflow
    async def order(run: Run, text: str) -> str:
        await run.step(fetch)
        await run.sleep(timedelta(days=3))
        return await run.call(ship)

    def spans_in_memory():
        gc.collect()
        return sum(tracing.Span in type(each).__mro__ for each in gc.get_objects())

    clock, before = Clock(), spans_in_memory()
    runtime = await host.start(order, clock=clock, **traces.on())
    turn = await (await runtime.sessions.create()).send("go")
    await until(turn, "run.suspended")
    while runtime.awake:
        await asyncio.sleep(0.01)
    assert spans_in_memory() <= before
    await clock.advance(timedelta(days=3))
    assert (await turn.result()).text == "shipped"

    assert traces.outline() == [
        "send",
        "  invoke_workflow order: waiting",
        "    step fetch: error",
        "      http",
        "    step fetch",
        "      http",
        "  invoke_workflow order: completed",
        "    execute_tool ship",
        "      step int",
        "      execute_tool echo",
    ]


async def test_a_durable_tool_that_waits_has_a_span_for_each_stretch(host, traces):
    ask = ToolCall("ask_user", {"question": "Which?"})
    session = await host.session(ask, tools=[greenroom.ask_user], runtime=traces.on())
    turn = await session.send("go")
    await until(turn, "run.suspended")
    await session.answer((await waiting(session, "question")).name, "That one.")
    await turn.result()
    calls = [line.strip() for line in traces.outline() if "execute_tool" in line]
    assert calls == ["execute_tool ask_user: waiting", "execute_tool ask_user"]


@pytest.mark.slow
async def test_a_hosted_agents_requests_and_tools_have_spans(host, traces, build, server):
    async def refund() -> str:
        """Opens a span on the loop."""
        with traces.span("bank"):
            return "refunded"

    def print_label() -> str:
        """Opens a span on a thread."""
        with traces.span("printer"):
            return "printed"

    server.script(Call("refund", {}, "c1"), Call("print_label", {}, "c2"), "Done.")
    agent = hosted(build(server.url, [refund, print_label]), name="desk")
    await say(await (await host.start(agent, **traces.on())).sessions.create())
    assert traces.outline() == [
        "send",
        "  invoke_agent desk: completed",
        "    chat fake",
        "    execute_tool refund",
        "      bank",
        "    chat fake",
        "    execute_tool print_label",
        "      printer",
        "    chat fake",
    ]
    assert all(span.attributes["gen_ai.usage.input_tokens"] for span in traces.named("chat fake"))


async def tell_secrets(host, options, **details):
    calls = [ToolCall("echo", {"text": text}) for text in ("secret", "fail secret")]
    model = Script(["secret", *calls, ToolCall("secret")], ModelError("secret"))
    await host.start(Agent(model=model, tools=[echo], instructions="secret"), **options)
    session = await host.runtime.sessions.create(title="secret", **details)
    assert (await say(session, "secret", metadata={"secret": 1})).status == "failed"


@pytest.mark.parametrize("incognito", [False, True])
async def test_content_and_error_texts_stay_out_unless_asked_for_and_always_if_incognito(
    host, traces, incognito
):
    await tell_secrets(host, traces.on(content=incognito), incognito=incognito)
    assert "secret" not in traces.everything()
    failed = [span for span in traces.spans if not span.status.is_ok]
    assert {span.name: span.attributes["error.type"] for span in failed} == {
        "invoke_agent default": "model_error",
        "execute_tool echo": "ValueError",
        "execute_tool unknown": "never_ran",
        CHAT: "ModelError",
    }


async def test_content_is_recorded_when_it_is_asked_for(host, traces):
    await tell_secrets(host, traces.on(content=True))
    first, second = traces.named(CHAT)
    text = [{"type": "text", "content": "secret"}]
    assert json.loads(first.attributes["gen_ai.system_instructions"]) == text
    assert json.loads(first.attributes["gen_ai.input.messages"]) == [
        {"role": "user", "parts": text}
    ]
    [answer] = json.loads(first.attributes["gen_ai.output.messages"])
    assert [part["type"] for part in answer["parts"]] == ["text", *["tool_call"] * 3]
    assert second.status.description == "secret"
    [call] = [span for span in traces.named("execute_tool echo") if span.status.is_ok]
    assert call.attributes["gen_ai.tool.call.arguments"] == '{"text":"secret"}'
    assert call.attributes["gen_ai.tool.call.result"] == "secret"


async def test_a_timer_joins_its_caller_and_each_run_of_a_schedule_is_a_trace(host, traces):
    clock = Clock()
    session = await host.session(runtime=traces.on() | {"clock": clock})
    with traces.span("request"):
        await session.send("later", at=timedelta(seconds=1))
        await clock.advance(1)
        await session.schedule("again", cron="0 * * * *")
    await clock.advance(timedelta(hours=2))
    run = ["invoke_agent default: completed", f"  {CHAT}"]
    assert traces.outline() == ["request", *(f"  {line}" for line in run), *run, *run]


async def test_a_clients_span_is_the_parent_even_through_a_server_in_between(host, traces):
    await host.session(runtime=traces.on())

    def send_from_a_thread(url):
        with greenroom.connect(url, token=TOKEN) as client, traces.span("thread"):
            client.sessions.get("s").send("go").result()

    async with (
        served(host.runtime) as url,
        greenroom.connect(url, token=TOKEN) as client,
        served(client) as in_between,
    ):
        with traces.span("client"):
            await say(await client.sessions.get("s"))
        await asyncio.to_thread(send_from_a_thread, in_between)
        await say(await client.sessions.get("s"))
    below = ["  invoke_agent default: completed", f"    {CHAT}"]
    assert traces.outline() == ["client", *below, "thread", *below, "send", *below]


async def test_a_traceparent_header_is_followed_and_a_bad_one_starts_a_trace(host, traces):
    session = await host.session(runtime=traces.on())

    async def send(**headers):
        traces.exporter.clear()
        reply = await http.post("/v1/sessions/s/turns", json={"text": "go"}, headers=headers)
        assert reply.ok
        await session.wait_idle()
        return traces.spans

    async with served(host.runtime) as url, aiohttp.ClientSession(url, headers=AUTH) as http:
        sampled = f"00-{TRACE_ID}-{SPAN_ID}-01"
        turn, _ = await send(traceparent=sampled, tracestate="shop=1", baggage="user=ann")
        assert (turn.context.trace_id, turn.parent.span_id) == (int(TRACE_ID, 16), int(SPAN_ID, 16))
        [accepted] = await stored(host.runtime, "input.accepted")
        assert accepted.trace == {"traceparent": sampled, "tracestate": "shop=1"}
        assert await send(traceparent=f"00-{TRACE_ID}-{SPAN_ID}-00") == []
        assert (await send(traceparent="nonsense"))[0].name == "send"
        assert (await send())[0].name == "send"


@pytest.mark.parametrize("method", ["on_start", "on_end"])
async def test_a_failing_span_processor_fails_no_turn(host, traces, method):
    from opentelemetry.sdk.trace import SpanProcessor

    def fail(*_, **__):
        raise RuntimeError

    traces.provider.add_span_processor(type("Failing", (SpanProcessor,), {method: fail})())
    session = await host.session(ToolCall("echo", {"text": "a"}), tools=[echo], runtime=traces.on())
    assert (await say(session)).text == "done"


async def test_without_the_plugin_no_trace_is_made_or_stored(host, traces):
    with traces.span("request"):
        await say(await host.session())
    assert traces.outline() == ["request"]
    assert (await stored(host.runtime, "input.accepted"))[0].trace is None


@pytest.mark.slow
def test_without_the_plugin_the_tracing_api_is_not_imported():
    program = """
import asyncio, sys, greenroom
from tests.host.server.rig import TOKEN, served

async def main():
    async with (
        greenroom.Runtime(":memory:", agents=[greenroom.Agent(model="offline")]) as runtime,
        served(runtime) as url,
        greenroom.connect(url, token=TOKEN) as client,
    ):
        await (await (await client.sessions.create()).send("hi")).result()

asyncio.run(main())
print([name for name in sys.modules if name.startswith("opentelemetry.trace")])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_options_that_cannot_be_honoured_are_refused(traces, monkeypatch):
    from greenroom.plugins.tracing import Tracing

    for options in ({"provider": "jaeger"}, {"content": "no"}):
        with pytest.raises(InvalidArgument):
            Tracing(**options)
    with pytest.raises(InvalidArgument, match="not both"):
        Tracing(traces.provider, otlp=True)
    second = type("Second", (Tracing,), {"name": "second"})()
    with pytest.raises(greenroom.PluginError, match="keep one"):
        Runtime(":memory:", plugins=[Tracing(), second])
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(InvalidArgument, match="http/json"):
        Tracing(otlp=True)


@pytest.mark.parametrize("base", [LoopActor, pykka.ThreadingActor])
async def test_a_span_in_an_actors_method_hangs_under_its_own_call(host, traces, base):
    class Clerk(base):
        @tool
        def file(self) -> None:
            with traces.span("filing"):
                pass

    calls = [ToolCall("file")] * 2
    await say(await host.session(*calls, tools=[Clerk], runtime=traces.on()))
    assert traces.outline().count("      filing") == 2
