"""What is particular to Pydantic AI. `test_every_framework.py` has the rest."""

import asyncio
import json
import sys
import threading
from contextlib import aclosing
from datetime import date

import pytest

pytest.importorskip("pydantic_ai")

import pydantic_ai as pai
from opentelemetry import trace
from pydantic import BaseModel
from pydantic_ai import Agent, DeferredToolRequests, RunContext, Tool
from pydantic_ai.capabilities import (
    AbstractCapability,
    HandleDeferredToolCalls,
    Hooks,
    Instrumentation,
    ProcessHistory,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import DeltaThinkingPart, FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.test import TestModel as AnyModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.toolsets import CombinedToolset, ExternalToolset, FunctionToolset
from pydantic_ai.usage import RequestUsage, UsageLimits

from greenroom import Image, InvalidArgument, hosted
from greenroom.actors import TurnFailed
from greenroom.plugins.frameworks.pydantic_ai import FrameworkAdapter, history, private
from tests.fake_openai import Call, Fail, Hold

pytestmark = pytest.mark.slow

PNG = b"\x89PNG\r\n\x1a\n\xff\x00"
GATE = Call("gate", id="gate")


class City(BaseModel):
    name: str
    founded: date


class Refusal(BaseModel):
    why: str


ROME = City(name="Rome", founded=date(1871, 2, 3))
ROME_JSON = ROME.model_dump(mode="json")


async def gate() -> str:
    return "open"


@pytest.fixture(autouse=True)
def no_version_check(monkeypatch):
    monkeypatch.setenv("PYDANTIC_AI_NO_VERSION_CHECK", "1")


def chat(server, name="fake"):
    from openai import AsyncOpenAI

    closing = {"Connection": "close"}  # so that no connection outlives the test's loop
    client = AsyncOpenAI(base_url=server.url, api_key="k", max_retries=0, default_headers=closing)
    return OpenAIChatModel(name, provider=OpenAIProvider(openai_client=client))


async def open_session(host, agent, **settings):
    runtime = await host.start(hosted(agent, name="default", **settings))
    return await runtime.sessions.create("s")


async def say(session, text="go", **options):
    return await (await session.send(text, **options)).result()


async def until(turn, topic, count=1):
    found = []
    async with aclosing(turn.events()) as events:
        async for event in events:
            assert event.topic != "turn.finished", event.data
            found += [event.data] * (event.topic == topic)
            if len(found) == count:
                return found[-1]
    return None


async def restarted(host, turn):
    session = await host.restart()
    return session, await session.turn(turn.id)


async def replayed(host, agent, **settings):
    """The result of a turn that is replayed while its call of `gate` waits for approval."""
    session = await open_session(host, agent, approval=["gate"], **settings)
    turn = await session.send("go")
    asked = await until(turn, "approval.requested")
    session, turn = await restarted(host, turn)
    await session.approve(asked.call_id)
    return await turn.result()


def told(server):
    return [it["content"] for it in server.requests[-1]["messages"] if it["role"] == "tool"]


async def streamed(agent, *arguments, **options):
    """Outside greenroom. The fake server only streams."""

    async def drain(ctx, events):
        async for _ in events:
            pass

    return await agent.run(*arguments, event_stream_handler=drain, infer_name=False, **options)


async def saved(session):
    lines = [json.loads(line) async for part in session.export() for line in part.splitlines()]
    return [line for line in lines if "history.saved" in line.values()]


# Tools


def fails(error):
    raise error


RESULTS = {
    "none": lambda: None,
    "model": lambda: [ROME],
    "lookalike": lambda: {"kind": "image-url", "url": "a.png", "media_type": "image/png"},
    "image": lambda: ["a chart", pai.BinaryContent(PNG, media_type="image/png")],
    "tool return": lambda: pai.ToolReturn(
        {"rows": 2},
        content=["see this", pai.BinaryImage(PNG, media_type="image/png")],
        metadata={"lock": threading.Lock()},
    ),
    "retry": lambda: fails(pai.ModelRetry("try another")),
    "failed": lambda: fails(pai.ToolFailed("no stock")),
    "invalid": lambda: City.model_validate({"name": 1}),
    "caught": lambda: fails(KeyError("A-17")),
}


@pytest.mark.parametrize("kind", RESULTS)
async def test_after_a_replay_the_model_is_told_what_it_would_be_unhosted(host, server, kind):
    calls, hooks = [], Hooks()

    @hooks.on.tool_execute_error
    async def recover(ctx, *, call, tool_def, args, error):
        return f"missing {error.args[0]}" if type(error) is KeyError else fails(error)

    def work():
        calls.append(kind)
        return RESULTS[kind]()

    agent = Agent(chat(server), tools=[work, gate], capabilities=[hooks])
    server.script(*[Call("work"), GATE, "done"] * 2)
    assert (await replayed(host, agent)).text == "done"
    assert (len(calls), len(server.requests), agent.name) == (1, 3, None)
    await streamed(agent, "go")
    assert (len(calls), server.requests[2]) == (2, server.requests[5])


async def test_a_tools_metadata_and_images_are_kept(host, server):
    def chart():
        image = pai.BinaryImage(PNG, media_type="image/png")
        return pai.ToolReturn("drawn", content=[image], metadata={"rows": 2})

    server.script(Call("chart"), GATE, "done")
    agent = Agent(chat(server), tools=[chart, gate])
    result = await replayed(host, agent, output=lambda it: it.all_messages()[2].parts[0].metadata)
    messages = await (await host.runtime.sessions.get("s")).messages()
    assert result.output == {"rows": 2}
    assert [(it.text, it.images) for it in messages if it.images] == [
        ("drawn", [Image(PNG, "image/png")])
    ]


async def test_an_uncaught_exception_fails_the_turn_and_the_next_turn_sees_it(host, server):
    def work():
        raise OSError("disk full")

    server.script(Call("work"), "sorry")
    session = await open_session(host, Agent(chat(server), tools=[work], system_prompt="Be brief."))
    assert (await say(session)).error == "OSError: disk full"
    assert (await say(session, "well?")).text == "sorry"
    assert "disk full" in told(server)[0]
    assert server.requests[-1]["messages"][0] == {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize("sequential", [False, True])
async def test_calls_overlap_unless_their_tool_is_sequential(host, server, sequential):
    order, both = [], asyncio.Barrier(1 if sequential else 2)

    async def work(n: int):
        order.append("start")
        await both.wait()
        order.append("end")
        return n

    server.script([Call("work", {"n": 1}), Call("work", {"n": 2})], "done")
    agent = Agent(chat(server), tools=[Tool(work, sequential=sequential)])
    await say(await open_session(host, agent))
    assert (order[1], told(server)) == ("end" if sequential else "start", ["1", "2"])


async def test_a_timeout_is_stored_as_the_retry_that_it_causes(host, server):
    calls = []

    async def slow():
        calls.append(1)
        await asyncio.Event().wait()

    server.script(Call("slow"), GATE, "done")
    await replayed(host, Agent(chat(server), tools=[slow, gate], tool_timeout=0.02))
    assert ("Timed out" in told(server)[0], told(server)[1], calls) == (True, "open", [1])


async def test_deps_reach_tools_and_a_delegate_is_part_of_its_call(host, server):
    helper, runs = Agent(AnyModel(), deps_type=str), []

    @helper.tool
    def whose(ctx: RunContext[str]) -> str:
        runs.append(ctx.deps)
        return ctx.deps

    async def delegate(ctx: RunContext[str]) -> str:
        return (await helper.run("who?", deps=ctx.deps, usage=ctx.usage)).output

    server.script(Call("delegate"), GATE, "done")
    agent = Agent(chat(server), tools=[delegate, gate], deps_type=str)
    await replayed(host, agent, deps=lambda context: context.session_id)
    messages = await (await host.runtime.sessions.get("s")).messages()
    assert (runs, told(server)[0]) == (["s"], '{"whose":"s"}')
    assert [it.result.name for it in messages if it.result] == ["delegate", "gate"]


MCP_SERVER = """
import sys
from mcp.server.mcpserver import MCPServer

server = MCPServer("sums", log_level="CRITICAL")

@server.tool()
def add(a: int, b: int) -> int:
    with open(sys.argv[1], "a") as calls:
        calls.write("x")
    return a + b

server.run()
"""


async def test_an_mcp_tool_is_called_once_across_a_restart(host, server, tmp_path):
    from fastmcp.client.transports import StdioTransport
    from pydantic_ai.mcp import MCPToolset

    calls = tmp_path / "calls"
    transport = StdioTransport(sys.executable, ["-c", MCP_SERVER, str(calls)])
    server.script(Call("add", {"a": 1, "b": 2}), GATE, "done")
    agent = Agent(chat(server), tools=[gate], toolsets=[MCPToolset(transport)])
    try:
        assert (await replayed(host, agent)).text == "done"
    finally:
        await transport.close()
    assert (told(server), calls.read_text()) == (["3", "open"], "x")


# Approvals and questions


def guarded(how, paid):
    def pay(ctx: RunContext, cents: int, on: date = date(2020, 1, 1)) -> str:
        if how == "raised" and not ctx.tool_call_approved:
            raise pai.ApprovalRequired({"why": "large"})
        paid.append((cents, on))
        return "paid"

    def validator(ctx, **arguments):
        if not ctx.tool_call_approved:
            raise pai.ApprovalRequired

    check = validator if how == "validator" else None
    tools = FunctionToolset([Tool(pay, requires_approval=how == "flag", args_validator=check)])
    if how == "added":

        class Adds(AbstractCapability):
            def get_wrapper_toolset(self, toolset):
                added = FunctionToolset([Tool(pay, requires_approval=True)])
                return CombinedToolset([toolset, added])

        return {"capabilities": [Adds()]}
    return {"toolsets": [tools.approval_required() if how == "toolset" else tools]}


@pytest.mark.parametrize("also", [[], ["pay"]])
@pytest.mark.parametrize("how", ["flag", "raised", "toolset", "validator", "added"])
async def test_its_own_approval_is_asked_once_and_can_be_edited(host, server, how, also):
    paid = []
    server.script(Call("pay", {"cents": 900}), "done")
    agent = Agent(chat(server), output_type=[str, DeferredToolRequests], **guarded(how, paid))
    turn = await (await open_session(host, agent, approval=also)).send("go")
    asked = await until(turn, "approval.requested")
    session, turn = await restarted(host, turn)
    assert (asked.arguments, paid) == ({"cents": 900}, [])
    await session.approve(asked.call_id, arguments={"cents": 5, "on": "2024-05-06"})
    assert (await turn.result()).text == "done"
    assert (paid, len(server.requests)) == ([(5, date(2024, 5, 6))], 2)


async def test_a_denial_is_told_to_the_model_and_an_edit_is_validated_again(host, server):
    paid = []

    def positive(ctx, cents):
        if cents < 0:
            raise pai.ModelRetry("not negative")

    def pay(cents: int):
        paid.append(cents)

    server.script(Call("pay", {"cents": 900}), Call("pay", {"cents": 9}, "again"), "done")
    tool = Tool(pay, requires_approval=True, args_validator=positive)
    session = await open_session(host, Agent(chat(server), tools=[tool]))
    turn = await session.send("go")
    await session.deny((await until(turn, "approval.requested")).call_id, "too much")
    asked = await until(turn, "approval.requested", 2)
    with pytest.raises(InvalidArgument, match="does not fit"):
        await session.approve(asked.call_id, arguments={"cents": "many"})
    await session.approve(asked.call_id, arguments={"cents": -1})
    assert ((await turn.result()).text, paid) == ("done", [])
    assert "too much" in told(server)[0]
    assert "not negative" in told(server)[1]


async def test_an_approver_sees_what_the_agents_own_hook_made_of_the_arguments(host, server):
    paid, hooks = [], Hooks()

    @hooks.on.before_tool_execute
    async def double(ctx, *, call, tool_def, args):
        return args | {"cents": args["cents"] * 2}

    server.script(Call("pay", {"cents": 4}), "done")
    agent = Agent(chat(server), capabilities=[hooks], **guarded("flag", paid))
    session = await open_session(host, agent)
    turn = await session.send("go")
    asked = await until(turn, "approval.requested")
    await session.approve(asked.call_id)
    await turn.result()
    assert asked.arguments["cents"] == paid[0][0] == 8


async def test_the_agents_own_handler_answers_first(host, server):
    paid = []
    handler = HandleDeferredToolCalls(lambda ctx, asked: asked.build_results(approve_all=True))
    server.script(Call("pay", {"cents": 4}), "done")
    agent = Agent(chat(server), capabilities=[handler], **guarded("flag", paid))
    assert ((await say(await open_session(host, agent))).text, len(paid)) == ("done", 1)


@pytest.mark.parametrize("how", ["external", "raised", "approved first"])
async def test_a_deferred_call_is_a_question_that_outlasts_a_restart(host, server, how):
    starts = []

    def locate(who: str):
        starts.append(who)
        raise pai.CallDeferred({"job": 7})

    tools = FunctionToolset([Tool(locate, requires_approval=how == "approved first")])
    if how == "external":
        tools = ExternalToolset([pai.ToolDefinition(name="locate")])
    server.script(Call("locate", {"who": "Ann"}), "done")
    session = await open_session(host, Agent(chat(server), toolsets=[tools]))
    turn = await session.send("go")
    if how == "approved first":
        await session.approve((await until(turn, "approval.requested")).call_id)
    question = await until(turn, "question.asked")
    session, turn = await restarted(host, turn)
    await session.answer(question.id, {"city": "Rome"})
    assert (await turn.result()).text == "done"
    assert question.prompt.startswith('What is the result of locate {"who":"Ann"}?')
    assert ('{"job":7}' in question.prompt, len(starts)) == (how != "external",) * 2
    assert told(server) == ['{"city":"Rome"}']


# Models


async def test_reasoning_and_cached_tokens_come_from_a_model_that_cannot_stream(host):
    def model(messages, info):
        used = RequestUsage(input_tokens=9, output_tokens=2, cache_read_tokens=4)
        return pai.ModelResponse([pai.ThinkingPart("hm"), pai.TextPart("yes")], usage=used)

    session = await open_session(host, Agent(FunctionModel(model, model_name="m")))
    result, reply = await say(session), (await session.messages())[-1]
    assert (result.usage.prompt_tokens, result.usage.cache_read_tokens) == (9, 4)
    assert ([part.text for part in reply.parts], reply.model) == (["hm", "yes"], "function:m")


async def test_a_stream_reaches_the_session_and_the_agents_own_handler(host):
    seen = []

    async def model(messages, info):
        for text in ("h", "m"):
            yield {0: DeltaThinkingPart(content=text)}
        for text in ("y", "es"):
            yield text

    async def handler(ctx, events):
        seen.extend([it.part.content async for it in events if type(it) is pai.PartStartEvent])

    agent = Agent(FunctionModel(stream_function=model))
    session = await open_session(host, agent, options={"event_stream_handler": handler})
    await say(session)
    assert [part.text for part in (await session.messages())[-1].parts] == seen == ["hm", "yes"]


async def test_a_wrapper_that_overrides_only_request_is_not_streamed_around(host):
    class Censor(WrapperModel):
        async def request(self, *request):
            return pai.ModelResponse([pai.TextPart("censored")])

    assert (await say(await open_session(host, Agent(Censor(AnyModel()))))).text == "censored"


@pytest.mark.parametrize("failure", [[Fail(503)], ["half", Fail(500)]], ids=["at once", "midway"])
async def test_each_model_of_a_fallback_is_a_stored_request(host, server, failure):
    model = FallbackModel(chat(server, "first"), chat(server, "second"))
    models = list(model.models)
    server.script(failure, ["Wait.", GATE], "done")
    assert (await replayed(host, Agent(model, tools=[gate]))).text == "done"
    messages = await (await host.runtime.sessions.get("s")).messages()
    assert [it["model"] for it in server.requests] == ["first", "second", "first"]
    assert told(server) == ["open"]
    assert [(it.text, it.model) for it in messages if it.model and it.text] == [
        ("Wait.", "openai:second"),
        ("done", "openai:first"),
    ]
    assert all(now is before for now, before in zip(model.models, models, strict=True))


async def test_a_request_that_passed_its_deadline_is_not_made_again(host, server):
    first = chat(server, "first")
    first = OpenAIChatModel("first", provider=first.provider, settings={"request_timeout": 0.3})
    server.script(Hold(), GATE, "done")
    agent = Agent(FallbackModel(first, chat(server, "second")), tools=[gate])
    assert (await replayed(host, agent)).text == "done"
    assert [it["model"] for it in server.requests] == ["first", "second", "first"]
    assert told(server) == ["open"]


async def test_a_request_that_a_stop_cut_off_has_not_timed_out(host, server):
    server.script(hold := Hold(), "done")
    agent = Agent(chat(server), model_settings={"request_timeout": 60})
    turn = await (await open_session(host, agent)).send("go")
    await hold.reached()
    _, turn = await restarted(host, turn)
    assert (await turn.result()).text == "done"


# Output


def to_city(name: str) -> City:
    return City(name=name, founded=ROME.founded)


UNION = json.dumps({"result": {"kind": "City", "data": ROME_JSON}})
OUTPUTS = {
    "model": (City, Call("final_result", ROME_JSON), ROME),
    "deferred": ([City, DeferredToolRequests], Call("final_result", ROME_JSON), ROME),
    "union": (City | Refusal, Call("final_result_Refusal", {"why": "no"}), Refusal(why="no")),
    "list": (list[City], Call("final_result", {"response": [ROME_JSON]}), [ROME]),
    "tool": (pai.ToolOutput(City, name="city"), Call("city", ROME_JSON), ROME),
    "native": (pai.NativeOutput([City, Refusal]), UNION, ROME),
    "prompted": (pai.PromptedOutput(City), json.dumps(ROME_JSON), ROME),
    "function": (to_city, Call("final_result", {"name": "Rome"}), ROME),
    "text function": (pai.TextOutput(to_city), "Rome", ROME),
    "or text": ([City, str], Call("final_result", ROME_JSON), ROME_JSON),
    "schema": (pai.StructuredDict({"type": "object"}), Call("final_result", {"a": 1}), {"a": 1}),
    "false": (bool, Call("final_result", {"response": False}), False),
}


@pytest.mark.parametrize("kind", OUTPUTS)
async def test_structured_output(host, server, kind):
    spec, reply, expected = OUTPUTS[kind]
    server.script(reply, reply)
    session = await open_session(host, Agent(chat(server), output_type=spec))
    results = [await say(session), await say(session)]
    assert [(it.error, it.output) for it in results] == [(None, expected)] * 2


async def test_a_validators_verdict_is_stored(host, server):
    agent, seen = Agent(chat(server), tools=[gate]), []

    @agent.output_validator
    def check(text: str) -> str:
        seen.append(text)
        return text.upper() if text == "good" else fails(pai.ModelRetry("again"))

    server.script("bad", GATE, "good")
    assert ((await replayed(host, agent)).text, seen) == ("GOOD", ["bad", "good"])


async def test_an_output_function_that_has_finished_does_not_run_again(host, server):
    runs = []

    def found(name: str) -> City:
        runs.append(name)
        return to_city(name)

    server.script([Call("final_result", {"name": "Rome"}), GATE])
    agent = Agent(chat(server), tools=[gate], output_type=found, end_strategy="graceful")
    result = await replayed(host, agent, output=lambda it: it.output.founded.year)
    assert (result.output, runs) == (1871, ["Rome"])


# History


@pytest.mark.parametrize("output", [str, City])
async def test_history_is_as_it_would_be_unhosted_and_each_entry_is_small(host, server, output):
    agent = Agent(chat(server), output_type=output, instructions="Rules. " * 500, tools=[gate])
    agent.system_prompt(dynamic=True)(lambda: "Be brief.")
    for n in [*range(4)] * 2:
        last = "done" if output is str else Call("final_result", ROME_JSON, f"out{n}")
        server.script(Call("gate", id=f"gate{n}"), last)
    session, messages = await open_session(host, agent), []
    for n in range(4):
        await say(session, f"turn {n}")
    for n in range(4):
        messages = (await streamed(agent, f"turn {n}", message_history=messages)).all_messages()
    assert server.requests[7] == server.requests[15]
    entries = [line["data"]["data"] for line in await saved(session)]
    loaded = history.History(entries).messages
    assert [getattr(it, "instructions", 0) for it in loaded] == [
        getattr(it, "instructions", 0) for it in messages
    ]
    sizes = [len(json.dumps(line)) for line in await saved(session)]
    assert (len(sizes), max(sizes[1:]) < 3000) == (4, True), sizes


async def test_a_history_processor_that_drops_the_past_drops_it_from_the_store(host, server):
    agent = Agent(chat(server), capabilities=[ProcessHistory(lambda messages: messages[-3:])])
    session = await open_session(host, agent, output=lambda it: len(it.all_messages()))
    assert [(await say(session, str(n))).output for n in range(4)] == [2, 4, 4, 4]
    await say(await host.restart(), "4")
    assert [it["content"] for it in server.requests[-1]["messages"]] == ["3", "echo: 3", "4"]


async def test_added_messages_and_images_follow_the_system_prompt_once(host, server):
    server.script("one", "two")
    session = await open_session(host, Agent(chat(server), system_prompt="Be brief."))
    await session.add_message("user", "I am Ann.")
    await session.add_message("assistant", "Hello, Ann.")
    await say(session, "look", images=[Image(PNG, "image/png")])
    await session.add_message("system", "Ann has paid.")
    await say(await host.restart(), "and?")
    seen = [it["content"] for it in server.requests[-1]["messages"]]
    assert seen[:3] + seen[4:] == [
        *("Be brief.", "I am Ann.", "Hello, Ann.", "one", "Ann has paid.", "and?")
    ]
    assert seen[3][1]["image_url"]["url"].endswith(Image(PNG, "image/png").base64())


@pytest.mark.parametrize(
    "entry",
    [
        None,
        [["x", 1]],
        [{"kind": "os.system"}],
        [{"kind": "request", "parts": 3}],
    ],
)
def test_a_damaged_entry_is_named_as_such(entry):
    with pytest.raises(TurnFailed, match="saved history"):
        history.History([entry])


def test_an_imported_history_cannot_multiply_itself():
    first, _ = history.History([]).entry([pai.ModelRequest.user_text_prompt("hello")])
    with pytest.raises(TurnFailed, match="used twice"):
        history.History([first, *[[[0, 2**40], [0, 2**40]]] * 10])


async def test_tracing_is_as_the_user_set_it(host, server):
    names = []

    class Tracer(trace.NoOpTracer):
        def start_span(self, name, *arguments, **options):
            names.append(name)
            return super().start_span(name, *arguments, **options)

    class Provider(trace.NoOpTracerProvider):
        def get_tracer(self, *arguments, **options):
            return Tracer()

    tracing = Instrumentation(settings=pai.InstrumentationSettings(tracer_provider=Provider()))
    agent = Agent(chat(server), tools=[gate], capabilities=[tracing])
    server.script(*[GATE, "done"] * 2)
    await say(await open_session(host, agent))
    await streamed(agent, "go")
    assert (len(names), names[:4]) == (8, names[4:])


# Construction


async def test_options_reach_the_run(host, server):
    options = {"instructions": "Rhyme.", "usage_limits": UsageLimits(request_limit=1)}
    server.script(GATE)
    session = await open_session(
        host, Agent(tools=[gate]), options=options | {"model": chat(server)}
    )
    assert "UsageLimitExceeded" in (await say(session)).error
    assert server.requests[0]["messages"][0]["content"] == "Rhyme."


@pytest.mark.parametrize("name", ["max_turns", "message_history", "deps", "timeout", "self"])
def test_an_option_that_is_unknown_or_ours_is_refused_by_name(name):
    with pytest.raises(InvalidArgument, match=repr(name)):
        hosted(Agent(), options={name: 1})


def test_what_is_not_an_agent_is_refused():
    with pytest.raises(InvalidArgument, match="not its FunctionToolset"):
        hosted(FunctionToolset())


def test_the_name_description_and_tools_are_the_agents():
    sets = [FunctionToolset([gate]).prefixed("x"), FunctionToolset([gate]).renamed({"y": "gate"})]
    agent = Agent(name="desk", description="Helps.", tools=[to_city], toolsets=sets)
    assert (hosted(agent).name, hosted(agent).description) == ("desk", "Helps.")
    assert FrameworkAdapter(agent, {}).tool_names() == ({"to_city", "x_gate", "y"}, True)
    agent.toolset(lambda ctx: None)
    assert FrameworkAdapter(agent, {}).tool_names()[1] is False


async def test_contract_of_the_private_names():
    threaded, hooks = {}, Hooks()

    @hooks.on.before_model_request
    async def look(ctx, request):
        threaded.update({k: private.is_threaded(v) for k, v in ctx.tool_manager.tools.items()})
        return request

    sets = [CombinedToolset([FunctionToolset([gate, to_city]).prefixed("x")])]
    agent = Agent(AnyModel(), tools=[gate, to_city], toolsets=sets, capabilities=[hooks])
    await agent.run("go")
    assert threaded == {"gate": False, "to_city": True, "x_gate": False, "x_to_city": True}
    assert not private.has_output_validators(agent)
    agent.output_validator(lambda text: text)
    assert private.has_output_validators(pai.agent.WrapperAgent(agent))
