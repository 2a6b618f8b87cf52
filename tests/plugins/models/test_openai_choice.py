"""Which of OpenAI's two APIs a request takes, and sessions that move between all four formats."""

import json
import logging
import re
import subprocess
import sys
from itertools import count, pairwise, permutations
from pathlib import Path

import pytest

from greenroom import Agent, Runtime, ToolOutput, TurnOptions, tool
from greenroom.actors import Document, Image, ModelError, Sampling, Text, ToolCall
from greenroom.bus import InvalidArgument
from greenroom.plugins.models import Anthropic, Ollama, OpenAI
from greenroom.plugins.models.openai_choice import CHAT_FIELDS
from tests.fake_openai import DONE, Call, Fail, FakeOpenAI, chunk, history_fault
from tests.plugins.models.asking import (
    WEATHER,
    anthropic_fault,
    anthropic_reply,
    ask,
    assistant,
    ollama_description,
    ollama_reply,
    result,
    user,
)
from tests.plugins.models.responses_wire import (
    called,
    responses_fault,
    responses_reply,
    said,
    thought,
)

NO_TOOLS = (
    "Function tools with reasoning_effort are not supported for m in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
)
NO_NONE = "Unsupported value: 'reasoning_effort' does not support 'none' with this model."


@pytest.fixture
def serve(connect):
    """A model that takes tools on Chat Completions only if it does not reason."""

    async def serve(*replies, takes_none=True, has_responses=True, **settings):
        def reply(body):
            if "input" in body:
                return responses_reply("responses") if has_responses else Fail(404, "Not Found")
            if body.get("reasoning_effort") == "none":
                return "chat" if takes_none else Fail(400, NO_NONE)
            return Fail(400, NO_TOOLS) if "tools" in body else "chat"

        model, server = await connect(OpenAI, *replies, retries=0, **settings)
        server.default, server.check = reply, either_fault
        return model, server

    return serve


def either_fault(body):
    return responses_fault(body) if "input" in body else history_fault(body)


def apis(server):
    return [path.split("/")[2] for path in server.paths]


@pytest.mark.parametrize("thinking", [None, 100])
@pytest.mark.parametrize(
    "refusal",
    [
        Fail(400, NO_TOOLS),
        Fail(500, f"The upstream said: {NO_TOOLS}"),
        Fail(404, "This model is only supported in v1/responses and not in v1/chat/completions."),
    ],
)
async def test_a_refusal_that_names_responses_is_followed_and_remembered(serve, refusal, thinking):
    model, server = await serve(refusal)
    for tools in ([WEATHER], [WEATHER], []):
        reply = await ask(model, tools=tools, sampling=Sampling(thinking=thinking))
        assert reply.parts == [Text("responses")]
    assert apis(server) == ["chat", "responses", "responses", "responses"]
    assert "none" not in json.dumps(server.requests)


@pytest.mark.parametrize(
    "failure",
    [Fail(400, "Bad request to https://upstream.example/v1/responses"), Fail(500, "/v1/responses")],
)
async def test_a_gateways_own_trouble_with_responses_moves_nothing(serve, failure):
    model, server = await serve(failure)
    with pytest.raises(ModelError, match="/v1/responses"):
        await ask(model)
    await ask(model)
    assert apis(server) == ["chat", "chat"]


@pytest.mark.parametrize(
    ("name", "at_openai"),
    [
        *((name, "responses") for name in ("gpt-6-astra", "gpt-6.1-sol", "gpt-5.6-luna")),
        *((name, "responses") for name in ("o3-pro", "gpt-5.1-codex-max", "o3-deep-research")),
        *((name, "chat") for name in ("gpt-5.4", "gpt-4o-search-preview", "ft:gpt-4.1:a:my-pro:1")),
    ],
)
async def test_a_models_name_decides_only_at_openai_itself(serve, name, at_openai):
    _, server = await serve()
    for hosted_url in (server.url, OpenAI.hosted_url):
        plugin = OpenAI(base_url=server.url, api_key="k")
        plugin.hosted_url = hosted_url
        await ask(plugin.provides()[0].make(name))
        await plugin.stop()
    assert apis(server) == [at_openai, "chat"]


CHAT_ONLY = {
    "seed": Sampling(seed=0),
    "logit_bias": Sampling(extra={"logit_bias": {"1": 5}}),
    "max_tokens": Sampling(max_tokens=1),
}


@pytest.mark.parametrize("field", CHAT_ONLY)
async def test_what_responses_lacks_keeps_its_request_on_chat_completions(serve, field, caplog):
    model, server = await serve()
    with caplog.at_level(logging.WARNING):
        for tools in ([WEATHER], [WEATHER], []):
            await ask(model, tools=tools, sampling=CHAT_ONLY[field])
    await ask(model, tools=[WEATHER])
    assert apis(server) == ["chat"] * 4 + ["responses"]
    sent = [(field in body, body.get("reasoning_effort")) for body in server.requests[1:4]]
    assert sent == [(True, "none"), (True, "none"), (True, None)]
    assert caplog.text.count("reasoning is off") == 1


@pytest.mark.parametrize(("takes_none", "thinking"), [(False, None), (True, 100)])
async def test_a_request_that_neither_api_can_honour_says_why(serve, takes_none, thinking):
    model, server = await serve(takes_none=takes_none)
    with pytest.raises(ModelError, match=r"Function tools .* not used: it has no seed") as caught:
        await ask(model, tools=[WEATHER], sampling=Sampling(seed=1, thinking=thinking))
    assert type(caught.value) is ModelError and "responses" not in apis(server)


async def test_a_stop_sequence_does_not_cost_the_reasoning(serve):
    model, _ = await serve()
    reply = await ask(model, tools=[WEATHER], sampling=Sampling(stop=("ses",)))
    assert reply.parts == [Text("respon")]


async def test_a_gateway_that_only_passes_the_refusal_on_still_takes_tools(serve):
    model, server = await serve(has_responses=False)
    for _ in range(2):
        assert (await ask(model, tools=[WEATHER])).parts == [Text("chat")]
    assert apis(server) == ["chat", "responses", "chat", "chat"]


@pytest.mark.parametrize("on_responses", [Fail(404, "Not Found"), Fail(403, "Forbidden")])
async def test_a_refusal_that_only_quotes_one_users_words_moves_nobody_else(connect, on_responses):
    def reply(body):
        if "input" in body:
            return on_responses
        said = body["messages"][-1]["content"]
        return Fail(400, f"Invalid input: {said}") if "API" in said else "chat"

    model, server = await connect(OpenAI)
    server.default, server.check = reply, either_fault
    with pytest.raises(ModelError):
        await ask(model, user("What is the Responses API?"), tools=[WEATHER])
    assert (await ask(model, tools=[WEATHER])).parts == [Text("chat")]
    assert "reasoning_effort" not in server.requests[-1]


async def test_a_404_from_a_server_that_has_had_responses_is_only_a_failure(serve):
    model, server = await serve()
    await ask(model, tools=[WEATHER])
    server.script(Fail(404, "The model is being moved"))
    with pytest.raises(ModelError, match="being moved"):
        await ask(model)
    assert (await ask(model)).parts == [Text("responses")]


@pytest.mark.parametrize(
    ("variable", "api", "used"),
    [
        ("responses", None, ["responses"]),
        ("responses", "auto", ["chat", "responses"]),
        ("", "chat", ["chat", "chat"]),
    ],
)
async def test_the_api_can_be_chosen(serve, monkeypatch, variable, api, used):
    monkeypatch.setenv("OPENAI_WIRE_API", variable)
    model, server = await serve(api=api)
    await ask(model, tools=[WEATHER])
    assert apis(server) == used


def test_an_unknown_api_is_refused(monkeypatch):
    with pytest.raises(InvalidArgument, match="api must be auto, chat or responses"):
        OpenAI(api="response")
    monkeypatch.setenv("OPENAI_WIRE_API", "new")
    with pytest.raises(InvalidArgument, match="OPENAI_WIRE_API must be"):
        OpenAI().provides()[0].make("m")


def test_the_fields_that_only_chat_completions_has_are_the_sdks():
    from openai.types.chat.completion_create_params import CompletionCreateParamsBase as Chat
    from openai.types.responses.response_create_params import ResponseCreateParamsBase as Responses

    assert Chat.__annotations__.keys() - Responses.__annotations__.keys() == CHAT_FIELDS


async def test_pdfs_go_to_chat_completions_in_user_messages(connect):
    model, server = await connect(OpenAI)
    call, pdf = ToolCall("read", {}, "call_1"), Document(b"%PDF-", "application/pdf")
    await ask(model, user("see", pdf), assistant(call), result(call, "got", pdf))
    asked, _, answered, after = server.requests[0]["messages"]
    file = {"filename": "document.pdf", "file_data": "data:application/pdf;base64,JVBERi0="}
    assert asked["content"][1] == after["content"][1] == {"type": "file", "file": file}
    assert (answered["content"], after["role"]) == ("got", "user")


async def test_one_models_history_is_not_cached_in_the_wrong_format(serve):
    model, server = await serve()
    history = [message for n in range(30) for message in (user(f"{n}?"), assistant(f"{n}."))]
    for sampling in (Sampling(), Sampling(seed=1), Sampling()):
        await ask(model, *history, user("So?"), tools=[WEATHER], sampling=sampling)
    _, first, chat, again = server.requests
    assert first == again and all("type" in item for item in first["input"])
    assert len(chat["messages"]) == 61 and not any("type" in each for each in chat["messages"])


@pytest.mark.slow
def test_the_program_that_opens_the_page_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/openai.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    calls = responses_reply(thought("a"), called("track", {"order": "A-17"}))
    with FakeOpenAI(Fail(400, NO_TOOLS), calls, check=either_fault) as server:
        server.default = lambda body: responses_reply(body["input"][-1]["output"])
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed == "A-17 arrives on Tuesday\n"
    assert server.requests[-1]["input"][1] == thought("a")


@tool
async def photograph(number: int) -> ToolOutput:
    """Take a photograph."""
    return ToolOutput(f"taken-{number}.", [Image(f"shot-{number}".encode(), "image/png")])


def step_of(name, number):
    """A reply that reasons and calls the tool, and one that answers."""
    secret, arguments, answer = f"{name}-secret-{number}.", {"number": number}, f"answer-{number}."
    if name == "responses":
        call = called("photograph", arguments, str(number))
        said_so = said("A moment.", str(number), phase="commentary")
        return responses_reply(thought(secret), said_so, call), responses_reply(answer)
    if name == "chat":
        return [chunk({"reasoning_content": secret}), Call("photograph", arguments), DONE], answer
    if name == "anthropic":
        thinking = [{"type": "thinking"}, {"thinking": secret}, {"signature": "signed"}]
        call = [{"type": "tool_use", "id": "toolu_1", "name": "photograph", "input": arguments}]
        return anthropic_reply(thinking, call), anthropic_reply(answer)
    call = {"tool_calls": [{"function": {"name": "photograph", "arguments": arguments}}]}
    return ollama_reply({"thinking": secret}, call), ollama_reply(answer)


async def test_a_session_moves_in_every_direction_between_the_four_formats(tmp_path):
    async with (
        FakeOpenAI(check=responses_fault) as responses,
        FakeOpenAI() as chat,
        FakeOpenAI(check=anthropic_fault) as anthropic,
        FakeOpenAI(check=None) as ollama,
    ):
        servers = {"responses": responses, "chat": chat, "anthropic": anthropic, "ollama": ollama}
        plugins = [
            OpenAI(name="responses", base_url=responses.url, api="responses"),
            OpenAI(name="chat", base_url=chat.url),
            Anthropic(base_url=anthropic.url),
            Ollama(base_url=ollama.url),
        ]
        route = [[*servers][int(at)] for at in "0102031213230"]
        assert set(pairwise(route)) == set(permutations(servers, 2))
        agents, numbers = [Agent(model="chat:m", tools=[photograph])], count()
        for leg in (route[:6], route[6:]):  # with a restart between them
            ollama.script(ollama_description("tools", "vision"))
            async with Runtime(tmp_path, agents=agents, plugins=plugins) as runtime:
                session = await runtime.sessions.get_or_create("trip")
                for name, number in zip(leg, numbers, strict=False):
                    servers[name].script(*step_of(name, number))
                    image = Image(f"sent-{number}".encode(), "image/png")
                    options = TurnOptions(model=f"{name}:m")
                    turn = await session.send("Go.", images=[image], options=options)
                    assert (await turn.result()).text == f"answer-{number}."
                    check_request(json.dumps(servers[name].requests[-1]), route[: number + 1])
    assert not any(server.refused for server in servers.values())


def check_request(sent, route):
    """It has every image, result and earlier answer, and only its own model's reasoning."""
    for number, name in enumerate(route):
        images = (Image(f"{kind}-{number}".encode(), "").base64() for kind in ("sent", "shot"))
        assert all(image in sent for image in images) and f"taken-{number}." in sent
        assert (f"answer-{number}." in sent) == (number < len(route) - 1)
        assert (f"{name}-secret-{number}." in sent) == (name == route[-1])
