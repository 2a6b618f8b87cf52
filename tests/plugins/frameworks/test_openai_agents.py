"""What is particular to the OpenAI Agents SDK. A restart at an approval forces a replay."""

import asyncio
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from itertools import count

import pytest
from pydantic import BaseModel

from greenroom import Image, InvalidArgument, hosted
from tests.fake_openai import Call, Fail, FakeOpenAI, Hold, event

pytestmark = pytest.mark.slow

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
sdk = pytest.importorskip("agents")
openai = pytest.importorskip("openai")
testing = pytest.importorskip("agents.testing")
filters = pytest.importorskip("agents.extensions.handoff_filters")

_ids = count()


def call(tool, /, **arguments):
    return Call(tool, arguments, f"call_{next(_ids)}")


@sdk.function_tool(needs_approval=True)
async def gate() -> str:
    return "passed"


class Weather(BaseModel):
    degrees: int


@dataclass
class Point:
    x: int


class Desk:
    """One session of a hosted agent, and the server behind its model."""

    def __init__(self, host, server, client):
        self.host, self.server, self.client = host, server, client
        self.model = sdk.OpenAIChatCompletionsModel("m", client)

    def agent(self, name="Front desk", **settings):
        return sdk.Agent(name, **{"model": self.model} | settings)

    async def open(self, agent, **settings):
        runtime = await self.host.start(hosted(agent, **settings))
        self.session = await runtime.sessions.create("s")

    async def send(self, *replies, text="hi", **options):
        self.server.script(*replies)
        self.turn = await self.session.send(text, **options)

    async def say(self, *replies, **options):
        await self.send(*replies, **options)
        return await self.result()

    async def result(self):
        return await asyncio.wait_for((await self.session.turn(self.turn.id)).result(), 20)

    async def approval(self):
        async with asyncio.timeout(20):
            async for each in self.turn.events():
                if each.topic == "approval.requested":
                    return each.data
        raise AssertionError(await self.result())

    async def restart(self):
        self.session = await self.host.restart()

    async def replay(self, *replies):
        """Run until an approval, restart, approve it, and return the turn's result."""
        await self.send(*replies)
        approval = await self.approval()
        await self.restart()
        await self.session.approve(approval.call_id)
        return await self.result()

    async def outcomes(self):
        results = [message.result for message in await self.session.messages()]
        return [(result.name, result.outcome) for result in results if result]

    def told(self, request=-1, role="tool"):
        messages = self.server.requests[request]["messages"]
        return [message["content"] for message in messages if message["role"] == role]


@pytest.fixture
async def desk(host):
    async with FakeOpenAI() as server:
        async with openai.AsyncOpenAI(base_url=server.url, api_key="x", max_retries=0) as client:
            yield Desk(host, server, client)
            await host.stop()
        assert not server.refused


# Models


def responses(*output, deltas=()):
    usage = {
        "input_tokens": 100,
        "output_tokens": 7,
        "total_tokens": 107,
        "input_tokens_details": {"cached_tokens": 60},
        "output_tokens_details": {"reasoning_tokens": 2},
    }
    done = {"id": "resp_1", "object": "response", "output": output, "usage": usage}
    events = [{"type": f"response.{kind}.delta", "delta": text} for kind, text in deltas]
    return [*map(event, events), event({"type": "response.completed", "response": done})]


def answer(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
    return responses(message | {"content": content}, deltas=[("output_text", text)])


def by_name(desk, **settings):
    desk.server.check = None
    provider = sdk.OpenAIProvider(openai_client=desk.client)
    return sdk.RunConfig(model_provider=provider, **settings)


async def test_the_responses_api_keeps_reasoning_and_counts_cached_tokens(desk):
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
    asks = {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "gate", "arguments": ""}
    await desk.open(sdk.Agent("a", tools=[gate]), options={"run_config": by_name(desk)})
    first = responses(thought, asks, deltas=[("reasoning_summary_text", "hm")])
    result = await desk.replay(first, answer("done"))
    assert result.text == "done"
    assert (result.usage.prompt_tokens, result.usage.cache_read_tokens) == (200, 120)
    await desk.restart()
    await desk.say(answer("more"))
    assert desk.server.paths == ["/v1/responses"] * 3
    assert desk.server.requests[2]["input"][1:3] == [thought, asks]
    model = desk.server.requests[0]["model"]
    assert (await desk.session.messages())[-1].model == f"openai:{model}"


@pytest.mark.parametrize(
    ("own", "override"), [(None, None), ("gpt-5", None), ("gpt-4.1", None), ("gpt-4.1", "gpt-5")]
)
async def test_a_named_model_gets_the_request_that_it_gets_unhosted(desk, own, override):
    agent, config = sdk.Agent("a", model=own, tools=[gate]), by_name(desk, model=override)
    desk.server.script(answer("x"))
    async for _ in sdk.Runner.run_streamed(agent, "hi", run_config=config).stream_events():
        pass
    await desk.open(agent, options={"run_config": config})
    await desk.say(answer("x"))
    assert desk.server.requests[0] == desk.server.requests[1]


async def test_usage_is_not_asked_for_if_the_user_turned_it_off(desk):
    await desk.open(desk.agent(model_settings=sdk.ModelSettings(include_usage=False)))
    await desk.say("x")
    assert desk.server.requests[0]["stream_options"] == {"include_usage": False}


@pytest.mark.parametrize("base", ["Model", "OpenAIChatCompletionsModel"])
async def test_a_model_that_has_only_get_response_is_asked_with_it(desk, base):
    class Whole(getattr(sdk, base)):
        async def get_response(self, *arguments, **request):
            usage = sdk.Usage(input_tokens=3, output_tokens=1)
            return sdk.ModelResponse([testing.assistant_message("whole")], usage, None)

        if base == "Model":

            def stream_response(self, *arguments, **request):
                raise NotImplementedError

    await desk.open(desk.agent(model=Whole() if base == "Model" else Whole("m", desk.client)))
    result = await desk.say()
    assert (result.text, result.usage.total_tokens) == ("whole", 4)


@pytest.mark.parametrize("fault", [Fail(500), ["cut", Hold()]], ids=["error", "timeout"])
async def test_a_retried_request_is_not_made_again_in_a_replay(desk, fault):
    retry = sdk.ModelRetrySettings(
        max_retries=1, backoff={"initial_delay": 0}, policy=lambda context: True
    )
    settings = sdk.ModelSettings(retry=retry, timeout=1 if isinstance(fault, list) else None)
    await desk.open(desk.agent(tools=[gate], model_settings=settings))
    assert (await desk.replay(fault, call("gate"), "done")).text == "done"
    assert len(desk.server.requests) == 3
    assert "cut" not in str(await desk.session.messages())
    assert await desk.outcomes() == [("gate", "ok")]


async def test_a_server_that_refuses_to_stream_is_asked_for_a_whole_reply(desk):
    refusal = {"error": {"message": "verify your organization", "param": "stream"}}
    whole = {"choices": [{"index": 0, "message": {"role": "assistant", "content": "whole"}}]}
    await desk.open(desk.agent())
    replies = Fail(400, body=json.dumps(refusal).encode()), json.dumps(whole).encode()
    assert (await desk.say(*replies)).text == "whole"
    assert [bool(request.get("stream")) for request in desk.server.requests] == [True, False]


# Tools


async def test_failures_that_the_sdk_turns_into_text_have_the_outcome_error(desk):
    def fails(a: int = 0) -> str:
        raise ValueError("boom")

    async def slow() -> str:
        await asyncio.Event().wait()

    tools = [
        sdk.function_tool(fails),
        sdk.function_tool(fails, name_override="own", failure_error_function=lambda _, e: str(e)),
        sdk.function_tool(slow, timeout=0.01, timeout_error_function=lambda *_: "late"),
    ]
    config = {"tool_error_formatter": lambda details: f"formatted {details.tool_name}"}
    await desk.open(desk.agent(tools=[*tools, gate]), options={"run_config": config})
    calls = [call("fails"), call("own"), call("slow"), Call("fails", "{oops", "bad")]
    await desk.replay(calls, call("gate"), "done")
    assert desk.told(1) == desk.told()[:4] == ["formatted fails", "boom", "late", "formatted fails"]
    assert [outcome for _, outcome in await desk.outcomes()] == ["error"] * 4 + ["ok"]


async def test_a_tool_without_a_failure_function_fails_the_turn(desk):
    @sdk.function_tool(failure_error_function=None)
    def fails() -> str:
        raise ValueError("boom")

    await desk.open(desk.agent(tools=[fails]))
    assert "boom" in (await desk.say(call("fails"))).error
    assert (await desk.say("next")).text == "next"
    assert desk.told() == ["ValueError: boom"]


async def test_a_tools_value_has_its_type_and_its_text_in_a_replay(desk):
    picture = sdk.ToolOutputImage(image_url="data:image/png;base64,AAAA")
    values = [Weather(degrees=3), {"a": [1]}, 1.5, None, [sdk.ToolOutputText(text="t"), picture]]
    seen, runs = [], []

    @sdk.function_tool
    def give(n: int):
        runs.append(n)
        return [*values, (1, 2)][n]

    @sdk.function_tool
    def point() -> Point:
        return Point(1)

    def watch(context, results):
        seen.append([result.output for result in results])
        return sdk.ToolsToFinalOutputResult(False)

    await desk.open(desk.agent(tools=[give, point, gate], tool_use_behavior=watch))
    await desk.replay([*(call("give", n=n) for n in range(6)), call("point")], call("gate"), "ok")
    assert seen[0] == seen[1] == [*values, [1, 2], Point(1)]
    assert sorted(runs) == [*range(6)]
    assert desk.told(1) == desk.told()[:7]
    assert {"degrees=3", "{'a': [1]}", "(1, 2)", "Point(x=1)"} < set(map(str, desk.told()))
    assert [i for m in await desk.session.messages() for i in m.images] == [
        Image(b"\0\0\0", "image/png")
    ]


async def test_stop_on_first_tool_makes_the_result_the_answer(desk):
    await desk.open(desk.agent(tools=[gate], tool_use_behavior="stop_on_first_tool"))
    assert (await desk.replay(call("gate"))).text == "passed"


async def test_one_approval_can_edit_arguments_and_its_wait_is_not_timed(desk):
    async def is_large(context, arguments, call_id):
        return arguments["cents"] > 100

    @sdk.function_tool(needs_approval=is_large, timeout=0.2)
    async def refund(context: sdk.RunContextWrapper, cents: int) -> str:
        return f"{cents} for {context.context}"

    await desk.open(desk.agent(tools=[refund]), deps=lambda context: context.session_id)
    await desk.send(call("refund", cents=5), call("refund", cents=500), "done")
    approval = await desk.approval()
    await asyncio.sleep(0.3)
    with pytest.raises(InvalidArgument):
        await desk.session.approve(approval.call_id, arguments={"cents": "many"})
    await desk.session.approve(approval.call_id, arguments={"cents": 50})
    assert (await desk.result()).text == "done"
    assert desk.told() == ["5 for s", "50 for s"]


async def test_a_tool_named_in_approval_too_is_asked_about_once(desk):
    await desk.open(desk.agent(tools=[gate]), approval=["gate"])
    assert (await desk.replay(call("gate"), "done")).text == "done"


async def test_a_denial_is_told_even_for_a_tool_with_an_output_schema(desk):
    @sdk.function_tool(needs_approval=True, output_type=Weather)
    def weather() -> Weather:
        return Weather(degrees=1)

    await desk.open(sdk.Agent("a", tools=[weather]), options={"run_config": by_name(desk)})
    asks = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"}
    await desk.send(responses(asks), answer("sorry"))
    await desk.session.deny((await desk.approval()).call_id, "not today")
    assert (await desk.result()).text == "sorry"
    assert "not today" in desk.server.requests[1]["input"][-1]["output"]


@pytest.mark.parametrize("approved", [True, False])
async def test_an_agent_inside_a_tool_sleeps_on_its_own_approval(desk, approved):
    runs = []

    @sdk.function_tool
    def look() -> str:
        runs.append("look")
        return "seen"

    @sdk.function_tool(needs_approval=True)
    def pay(context: sdk.RunContextWrapper, cents: int) -> str:
        runs.append(context.context)
        return "paid"

    model = testing.ScriptedModel(
        [
            [testing.function_call("look", {}, call_id="a")],
            [testing.function_call("pay", {"cents": 5}, call_id="b")],
            [testing.assistant_message("inner")],
        ]
    )
    clerk = sdk.Agent("clerk", model=model, tools=[look, pay]).as_tool("clerk", "Pays.")
    deps = Point(7)
    await desk.open(desk.agent(tools=[clerk]), deps=lambda context: deps)
    await desk.send(call("clerk", input="go"), "outer")
    approval = await desk.approval()
    assert (approval.name, approval.arguments) == ("pay", {"cents": 5})
    await desk.restart()
    await (desk.session.approve if approved else desk.session.deny)(approval.call_id)
    assert (await desk.result()).text == "outer"
    assert runs == (["look", deps] if approved else ["look"])
    assert desk.told() == ["inner"]
    assert len(desk.server.requests) == 2


@pytest.mark.parametrize("approved", [True, False])
async def test_a_providers_mcp_approval_request_becomes_an_approval(desk, approved):
    tool = sdk.HostedMCPTool({"type": "mcp", "server_label": "shop", "require_approval": "always"})
    asks = {"type": "mcp_approval_request", "id": "r", "server_label": "shop", "name": "buy"}
    await desk.open(sdk.Agent("a", tools=[tool]), options={"run_config": by_name(desk)})
    await desk.send(responses(asks | {"arguments": '{"n": 1}'}), answer("done"))
    approval = await desk.approval()
    assert (approval.name, approval.arguments) == ("buy", {"n": 1})
    await desk.restart()
    await (desk.session.approve if approved else desk.session.deny)(approval.call_id)
    assert (await desk.result()).text == "done"
    assert desk.server.requests[1]["input"][-1]["approve"] is approved


MCP_SERVER = """
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    method, given = request["method"], request.get("params", {})
    reply = {"error": {"code": -32601, "message": "no such method"}}
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "t", "version": "1"}}
        reply = {"result": about | {"protocolVersion": given["protocolVersion"]}}
    elif method == "tools/list":
        tools = [{"name": n, "inputSchema": {"type": "object"}} for n in ("read", "bad", "write")]
        reply = {"result": {"tools": tools}}
    elif method == "tools/call":
        with open(sys.argv[1], "a") as log:
            print(given["name"], file=log)
        content = [{"type": "text", "text": given["name"]}]
        reply = {"result": {"content": content, "isError": given["name"] == "bad"}}
    if "id" in request:
        print(json.dumps(reply | {"jsonrpc": "2.0", "id": request["id"]}), flush=True)
"""


@pytest.mark.parametrize("connected", [True, False])
async def test_mcp_tools_run_once_and_the_server_is_left_as_it_was(desk, tmp_path, connected):
    command = {"command": sys.executable, "args": ["-c", MCP_SERVER, str(tmp_path / "calls")]}
    server = sdk.mcp.MCPServerStdio(command, require_approval={"write": "always"})
    if connected:
        await server.connect()
    try:
        policy = {"tool_needs_approval": lambda *_: False} if connected else {}
        await desk.open(desk.agent(mcp_servers=[server], mcp_config=policy))
        assert (await desk.replay(call("read"), call("bad"), call("write"), "ok")).text == "ok"
        assert (server.session is not None) == connected
    finally:
        await server.cleanup()
    assert (tmp_path / "calls").read_text().split() == ["read", "bad", "write"]
    assert await desk.outcomes() == [("read", "ok"), ("bad", "error"), ("write", "ok")]


async def test_an_mcp_server_that_cannot_start_fails_the_turn_by_name(desk, tmp_path):
    server = sdk.mcp.MCPServerStdio({"command": str(tmp_path / "absent")}, name="files")
    await desk.open(desk.agent(mcp_servers=[server]))
    assert "MCP server 'files' failed to connect" in (await desk.say()).error


# Handoffs and history


async def test_a_handoff_is_taken_once_and_the_next_turn_starts_at_its_agent(desk):
    taken = []
    billing = desk.agent("Billing", instructions="billing", tools=[gate])
    handoff = sdk.handoff(billing, on_handoff=lambda context: taken.append(1))
    front = desk.agent(instructions="front", handoffs=[handoff])
    billing.handoffs.append(front)
    before = [dict(vars(each)) for each in (front, billing, handoff, gate)]
    await desk.open(front, approval=["gate"])
    assert (await desk.replay(call("transfer_to_billing"), call("gate"), "paid")).text == "paid"
    await desk.restart()
    await desk.say(call("transfer_to_front_desk"), "back")
    await desk.say("still")
    speakers = [desk.told(n, "system")[0] for n in range(6)]
    assert speakers == ["front", "billing", "billing", "billing", "front", "front"]
    assert taken == [1]
    assert before == [vars(each) for each in (front, billing, handoff, gate)]


async def test_a_handoff_built_by_hand_leads_to_a_hosted_agent(desk):
    async def choose(context, arguments):
        return desk.agent("b", tools=[gate])

    await desk.open(desk.agent(handoffs=[sdk.Handoff("route", "", {}, choose, "b")]))
    assert (await desk.replay(call("route"), call("gate"), "done")).text == "done"
    assert await desk.outcomes() == [("gate", "ok")]


async def test_what_an_input_filter_removes_stays_out_of_later_turns(desk):
    handoff = sdk.handoff(desk.agent("b"), input_filter=filters.remove_all_tools)
    await desk.open(desk.agent(tools=[gate], handoffs=[handoff]))
    await desk.replay(call("gate"), "one")
    await desk.say(call("transfer_to_b"), "two")
    await desk.restart()
    await desk.say("three")
    said = [message["content"] for message in desk.server.requests[-1]["messages"]]
    assert said == ["hi", "one", "hi", "two", "hi"]


async def test_added_messages_and_images_join_the_history_once(desk):
    await desk.open(desk.agent())
    await desk.session.add_message("system", "be brief")
    await desk.say("a dot", images=[Image(b"\x89PNG\r\n\x1a\n", "image/png")])
    await desk.say("yes")
    assert desk.told(role="system") == ["be brief"]
    assert desk.told(role="user")[0][1]["image_url"]["url"].startswith("data:image/png;base64,")


async def test_the_output_type_is_known_only_if_every_agent_has_it(desk):
    agent = desk.agent(output_type=Weather)
    assert hosted(agent.clone(handoffs=[desk.agent("b")])).output is None
    assert hosted(agent).output is Weather
    await desk.open(agent)
    assert (await desk.say(json.dumps({"degrees": 3}))).output == Weather(degrees=3)


# Guardrails


async def test_a_guardrail_runs_once_however_often_the_turn_is_replayed(desk):
    runs = []

    @sdk.input_guardrail
    def fine(context, agent, input):
        runs.append(1)
        return sdk.GuardrailFunctionOutput(object(), False)

    await desk.open(desk.agent(tools=[gate], input_guardrails=[fine]))
    assert (await desk.replay(call("gate"), "done")).text == "done"
    assert runs == [1]


@pytest.mark.parametrize("side", ["input", "output"])
async def test_a_tripwire_fails_the_turn_and_what_it_blocked_is_forgotten(desk, side):
    hold = Hold()

    async def no_secrets(context, agent, subject):
        if side == "input":
            await hold.reached()
        return sdk.GuardrailFunctionOutput(None, "secret" in str(subject))

    guardrail = getattr(sdk, f"{side}_guardrail")(no_secrets)
    await desk.open(desk.agent(**{f"{side}_guardrails": [guardrail]}))
    if side == "input":
        result = await desk.say(["the secret is", hold], text="tell the secret")
    else:
        result = await desk.say("the secret is 7")
    assert (result.status, result.reason) == ("failed", "guardrail")
    assert result.error == f"the {side} guardrail 'no_secrets' tripped"
    assert (await desk.say("hello")).text == "hello"
    assert "secret" not in str(desk.server.requests[-1])


async def test_tool_guardrails_judge_edited_arguments_and_keep_a_result_out_of_the_store(desk):
    verdict = sdk.ToolGuardrailFunctionOutput

    @sdk.tool_input_guardrail
    def no_root(data):
        bad = "root" in data.context.tool_arguments
        return verdict.raise_exception() if bad else verdict.allow()

    @sdk.tool_output_guardrail
    def redact(data):
        return verdict.reject_content("redacted")

    @sdk.function_tool(
        needs_approval=lambda context, arguments, id: arguments["user"] == "bob",
        tool_input_guardrails=[no_root],
        tool_output_guardrails=[redact],
    )
    def password(user: str) -> str:
        return "hunter2"

    await desk.open(desk.agent(tools=[password]))
    await desk.send(call("password", user="al"), call("password", user="bob"))
    await desk.session.approve((await desk.approval()).call_id, arguments={"user": "root"})
    assert (await desk.result()).error == "the tool input guardrail 'no_root' tripped"
    assert desk.told() == ["redacted"]
    assert "hunter2" not in str(await desk.session.messages())


async def test_a_tool_guardrail_can_be_set_to_run_before_the_approval(desk):
    reject = sdk.ToolInputGuardrail(lambda _: sdk.ToolGuardrailFunctionOutput.reject_content("no"))

    @sdk.function_tool(needs_approval=True, tool_input_guardrails=[reject])
    def pay() -> str:
        return "paid"

    config = {"tool_execution": {"pre_approval_tool_input_guardrails": True}}
    await desk.open(desk.agent(tools=[pay]), options={"run_config": config})
    assert (await desk.say(call("pay"), "done")).text == "done"
    assert desk.told() == ["no"]


# What is refused


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"session": object()}, "'session'"),
        ({"context": 1}, "deps="),
        ({"max_turn": 1}, "'max_turn'"),
        ({"max_turns": "1"}, "max_turns"),
        ({"run_config": {"modle": "x"}}, "modle"),
    ],
)
def test_an_option_that_is_not_honoured_is_refused(options, named):
    with pytest.raises(InvalidArgument, match=named):
        hosted(sdk.Agent("a"), options=options)


async def test_options_reach_the_runner(desk):
    await desk.open(desk.agent(tools=[gate]), options={"max_turns": 1})
    assert "MaxTurnsExceeded" in (await desk.replay(call("gate"))).error


def test_other_local_tools_are_refused_by_name():
    tools = [
        sdk.ShellTool(print),
        sdk.LocalShellTool(print),
        sdk.ApplyPatchTool(object()),
        sdk.ComputerTool(print),
        sdk.CustomTool("sql", "", print),
    ]
    for tool in tools:
        with pytest.raises(InvalidArgument, match=f"'b' has the .* '{tool.name}'"):
            hosted(sdk.Agent("a", handoffs=[sdk.Agent("b", tools=[tool])]))
    assert hosted(sdk.Agent("a b", "Helps.", tools=[sdk.WebSearchTool()])).description == "Helps."


def test_what_is_not_an_agent_is_refused(tmp_path):
    with pytest.raises(InvalidArgument, match=r"takes an Agent, not .*FunctionTool"):
        hosted(gate)
    (tmp_path / "agents.py").write_text("class Mine: pass")
    code = "import agents, greenroom; greenroom.hosted(agents.Mine())"
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "which is not the OpenAI Agents SDK" in ran.stderr.splitlines()[-1]


def test_the_private_names_that_only_rare_paths_use_still_exist():
    """The other tests cover the rest of `internals`, which reads these with a default."""
    from greenroom.plugins.frameworks.openai_agents import internals

    def plain() -> None: ...

    assert internals.is_threaded(sdk.function_tool(plain))
    assert not internals.is_threaded(gate)
    client = openai.AsyncOpenAI(base_url="http://127.0.0.1:1/v1", api_key="x")
    for kind in (sdk.OpenAIResponsesModel, sdk.OpenAIChatCompletionsModel):
        assert internals.base_url(kind("m", client)) == "http://127.0.0.1:1/v1"
    assert {name for name in vars(sdk.Model) if not name.startswith(("__", "_abc"))} == {
        *(name for name in vars(internals.Delegating) if not name.startswith(("__", "_abc"))),
        *("close", "get_response", "stream_response"),
    }
    assert hasattr(sdk.ModelBehaviorError("cut short"), "_terminal_usage")
