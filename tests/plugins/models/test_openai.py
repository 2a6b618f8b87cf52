import json

import pytest

from greenroom.actors import Image, ModelError, Reasoning, Sampling, Text, ToolCall, Usage
from greenroom.plugins.models import OpenAI
from tests.fake_openai import DONE, Call, Fail, chunk, event
from tests.plugins.models.asking import WEATHER, Recorder, ask, assistant, result, system, user

END = chunk({}, "stop") + DONE
CALL = ToolCall("get_weather", {"city": "Oslo"}, "call_1")
SCHEMA = {
    "$ref": "#/$defs/Answer",
    "$defs": {"Answer": {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}}},
}


def piece(index=None, id=None, name=None, arguments=None):
    call = {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}
    return chunk({"tool_calls": [call]})


TWO_CALLS = {
    "all at index 0": [(0, "a", "f", '{"x"'), (0, None, None, ":1}"), (0, "b", "f", '{"x":2}')],
    "no index": [(None, "a", "f", '{"x":1}'), (None, "b", "f", '{"x"'), (None, None, None, ":2}")],
    "no ids": [(0, None, "f", '{"x":1}'), (1, None, "f", ""), (1, None, None, '{"x":2}')],
    "neither": [(None, None, "f", '{"x":1}'), (None, None, "f", '{"x":2}')],
    "one id twice": [(0, "a", "f", '{"x":1}'), (1, "a", "f", '{"x":2}')],
    "interleaved": [
        (0, "a", "f", '{"x"'),
        (1, "b", "f", '{"x"'),
        (0, "", "", ":1}"),
        (1, "", "", ":2}"),
    ],
    "id and name on every delta": [
        (0, "a", "f", '{"x"'),
        (0, "a", "f", ":1}"),
        (0, "a", "f", ""),
        (1, "b", "f", '{"x":2}'),
    ],
    "an index for every delta": [
        (0, "a", "f", '{"x"'),
        (1, None, None, ":1}"),
        (2, "b", "f", '{"x":2}'),
    ],
    "objects for arguments": [(0, "a", "f", {"x": 1}), (1, "b", "f", {"x": 2})],
}


@pytest.mark.parametrize("dialect", TWO_CALLS)
async def test_parallel_calls_stay_apart(connect, dialect):
    model, _ = await connect(OpenAI, [*(piece(*it) for it in TWO_CALLS[dialect]), END])
    assert (await ask(model)).parts == [ToolCall("f", {"x": 1}), ToolCall("f", {"x": 2})]


async def test_a_name_may_come_in_pieces(connect):
    model, _ = await connect(OpenAI, [piece(0, "a", "get_"), piece(0, None, "time", "{}"), END])
    assert (await ask(model)).parts == [ToolCall("get_time")]


@pytest.mark.parametrize("arguments", ["", " ", None, "null", "{}", {}])
async def test_no_arguments_are_an_empty_object(connect, arguments):
    model, _ = await connect(OpenAI, [piece(0, "a", "f", arguments), END])
    assert (await ask(model)).parts == [ToolCall("f", {})]


@pytest.mark.parametrize("arguments", ['{"x": "ab', "[1]", '"x"', "x=1", "[" * 5000, '{"x":NaN}'])
async def test_arguments_that_are_no_json_object_make_a_malformed_call(connect, arguments):
    model, _ = await connect(OpenAI, Call("f", arguments))
    assert (await ask(model)).parts == [ToolCall("f", malformed=arguments)]


async def test_a_call_cut_off_before_its_arguments_does_not_run_without_them(connect):
    model, _ = await connect(OpenAI, [piece(0, "a", "wipe", ""), chunk({}, "length"), DONE])
    reply = await ask(model)
    assert reply.truncated and reply.parts[0].malformed


async def test_raw_line_breaks_in_arguments_are_accepted(connect):
    model, _ = await connect(OpenAI, Call("f", '{"x": "a\nb"}'))
    assert (await ask(model)).parts == [ToolCall("f", {"x": "a\nb"})]


ODD_STREAMS = {
    "no choices": event({"choices": []})
    + event({"choices": None})
    + chunk({"content": "hi"})
    + END,
    "comments": b": ping\n\n:\nid: 1\nretry: 5\n" + chunk({"content": "hi"}) + END,
    "empty data": b"data:\n\n" + chunk({"content": "hi"}) + END,
    "content as a list": chunk({"content": [{"type": "text", "text": "hi"}]}) + END,
    "refusal": chunk({"content": None, "refusal": "hi"}) + END,
    "no final blank line": chunk({"content": "hi"}, "stop").rstrip(),
    "no finish reason": chunk({"content": "hi"}) + DONE,
    "a BOM": b"\xef\xbb\xbf" + chunk({"content": "hi"}) + END,
    "no space": chunk({"content": "hi"}).replace(b"data: ", b"data:") + END,
    "data on two lines": chunk({"content": "hi"}).replace(b"[", b"\ndata: [") + END,
    "not streamed": json.dumps(
        {"choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}]}, indent=1
    ).encode(),
}


@pytest.mark.parametrize("oddity", ODD_STREAMS)
async def test_odd_streams_are_accepted(connect, oddity):
    model, _ = await connect(OpenAI, ODD_STREAMS[oddity], retries=0)
    assert (await ask(model)).parts == [Text("hi")]


async def test_broken_characters_become_replacement_characters_both_ways(connect):
    not_utf8 = chunk({"content": "X"}).replace(b"X", b"\xff")
    model, server = await connect(OpenAI, ["a\u2028\x00\ud83d", not_utf8, END])
    reply = await ask(model, instructions="b\udc00")
    assert reply.parts == [Text("a\u2028\x00\ufffd\ufffd")]
    assert server.requests[0]["messages"][0]["content"] == "b\ufffd"


async def test_usage_has_cached_tokens_hidden_reasoning_and_a_reported_cost(connect):
    counts = {"prompt_tokens": 100, "completion_tokens": 5, "total_tokens": 130, "cost": 0.25}
    usage = event({"usage": counts | {"prompt_tokens_details": {"cached_tokens": 64}}})
    model, _ = await connect(OpenAI, ["hi", usage, END])
    await ask(model, stream=(stream := Recorder()))
    assert stream.last_usage == Usage(100, 30, 0.25, cache_read_tokens=64)


async def test_a_filtered_answer_fails_and_is_not_retried(connect):
    model, server = await connect(OpenAI, ["so", chunk({}, "content_filter"), DONE])
    with pytest.raises(ModelError, match="content filter"):
        await ask(model)
    assert len(server.requests) == 1


async def test_the_request_carries_every_setting(connect):
    model, server = await connect(OpenAI, api_key="k", headers={"X-Title": "app"})
    sampling = Sampling(
        temperature=0, top_p=0.5, max_tokens=9, stop=("x",), seed=1, thinking=8000, extra={"n": 1}
    )
    await ask(model, instructions="Be brief.", sampling=sampling)
    assert server.paths == ["/v1/chat/completions"]
    assert server.headers[0]["Content-Type"] == "application/json"
    assert "Content-Length" in server.headers[0]
    assert (server.headers[0]["Authorization"], server.headers[0]["X-Title"]) == ("Bearer k", "app")
    assert server.requests[0] == {
        "model": "m",
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}],
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": 0,
        "top_p": 0.5,
        "max_tokens": 9,
        "stop": ["x"],
        "seed": 1,
        "reasoning_effort": "medium",
        "n": 1,
    }


@pytest.mark.parametrize(
    ("choice", "sent"),
    [
        ("auto", None),
        ("none", "none"),
        ("required", "required"),
        ("get_weather", {"type": "function", "function": {"name": "get_weather"}}),
    ],
)
async def test_tool_choice_is_sent(connect, choice, sent):
    model, server = await connect(OpenAI)
    await ask(model, tools=[WEATHER], tool_choice=choice)
    assert server.requests[0].get("tool_choice") == sent
    assert server.requests[0]["tools"][0]["function"]["parameters"] == WEATHER.parameters


async def test_images_from_tools_follow_all_the_results(connect):
    model, server = await connect(OpenAI)
    image, other = Image(b"png", "image/png"), ToolCall("f", {}, "call_2")
    history = [
        user("see", image),
        assistant(CALL, other),
        result(CALL, "a", image),
        result(other, "b"),
    ]
    await ask(model, *history)
    sent = server.requests[0]["messages"]
    shown = {"type": "image_url", "image_url": {"url": "data:image/png;base64,cG5n"}}
    assert [message["role"] for message in sent] == ["user", "assistant", "tool", "tool", "user"]
    assert sent[0]["content"][1] == sent[4]["content"][1] == shown


async def test_an_output_schema_is_stated_and_enforced_unless_that_would_block_tools(connect):
    model, server = await connect(OpenAI)
    await ask(model, output_schema=SCHEMA)
    await ask(model, output_schema=SCHEMA, tools=[WEATHER])
    plain, with_tools = server.requests
    assert plain["response_format"]["json_schema"]["strict"] is True
    assert plain["response_format"]["json_schema"]["schema"]["required"] == ["n"]
    assert "response_format" not in with_tools
    assert all('"minimum":1' in body["messages"][0]["content"] for body in server.requests)


THOUGHTS = {
    "reasoning_content": ([{"reasoning_content": "hm"}], {"reasoning_content": "hm"}),
    "reasoning": ([{"reasoning": "hm"}], {"reasoning": "hm"}),
    "signed details": (
        [
            {"reasoning": "h", "reasoning_details": [{"type": "reasoning.text", "text": "h"}]},
            {"reasoning": "m", "reasoning_details": [{"type": "reasoning.text", "text": "m"}]},
            {"reasoning_details": [{"type": "reasoning.text", "signature": "s"}]},
        ],
        {"reasoning_details": [{"type": "reasoning.text", "text": "hm", "signature": "s"}]},
    ),
    "in the content": (
        [{"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}]}],
        {
            "content": [
                {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]},
                {"type": "text", "text": "yes"},
            ]
        },
    ),
}


@pytest.mark.parametrize("dialect", THOUGHTS)
async def test_reasoning_goes_back_as_it_came_and_only_to_its_own_model(connect, dialect):
    deltas, replayed = THOUGHTS[dialect]
    model, server = await connect(OpenAI, [*map(chunk, deltas), "yes", END])
    parts = (await ask(model)).parts
    assert isinstance(parts[0], Reasoning) and parts[0].text == "hm"
    for author in ("openai:m", "openai:other"):
        await ask(model, user("a"), assistant(*parts, model=author), user("b"))
    plain = {"role": "assistant", "content": "yes"}
    assert [body["messages"][1] for body in server.requests[1:]] == [plain | replayed, plain]


async def test_a_signed_call_goes_back_signed_and_only_to_its_own_model(connect):
    signature = {"google": {"thought_signature": "s"}}
    opening = {"id": "a", "function": {"name": "f"}, "extra_content": signature}
    model, server = await connect(OpenAI, [chunk({"tool_calls": [opening]}), END])
    [written] = (await ask(model)).parts
    call = ToolCall("f", {}, "call_1", provider_data=written.provider_data)
    for author in ("openai:m", "openai:other"):
        await ask(model, user("a"), assistant(call, model=author), result(call, "r"))
    sent = [body["messages"][1]["tool_calls"][0] for body in server.requests[1:]]
    assert [call.get("extra_content") for call in sent] == [signature, None]


def roles(body):
    return [message["role"] for message in body["messages"]]


def first_call(body):
    return next(m for m in body["messages"] if "tool_calls" in m)["tool_calls"][0]


DEMANDS = {
    "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.": (
        lambda body: body.get("max_completion_tokens") == 9 and "max_tokens" not in body
    ),
    "Unknown parameter: 'stream_options'": lambda body: "stream_options" not in body,
    "Unsupported value: 'reasoning_effort' does not support 'none'": (
        lambda body: "reasoning_effort" not in body
    ),
    "The `reasoning_content` in the thinking mode must be passed back to the API.": (
        lambda body: all("reasoning_content" in m for m in body["messages"] if "tool_calls" in m)
    ),
    "Function call is missing a thought_signature in functionCall parts.": (
        lambda body: "extra_content" in first_call(body)
    ),
    "Tool call id was call_1 but must be a-z, A-Z, 0-9, with a length of 9.": (
        lambda body: len(id := first_call(body)["id"]) == 9 and id.isalnum()
    ),
    "Unexpected role 'user' after role 'tool'": (
        lambda body: roles(body) == ["user", "assistant", "tool", "assistant", "user"]
    ),
}


@pytest.mark.parametrize("refusal", DEMANDS)
async def test_a_servers_demand_is_met_at_once_and_remembered(connect, refusal):
    model, server = await connect(OpenAI, retries=0)
    server.default = lambda body: "ok" if DEMANDS[refusal](body) else Fail(400, refusal)
    history = [user("a"), user("b"), assistant(CALL), result(CALL, "r"), system("c"), user("d")]
    for _ in range(2):
        reply = await ask(model, *history, sampling=Sampling(max_tokens=9, thinking=0))
        assert reply.parts == [Text("ok")]
    assert len(server.requests) == 3


async def test_thinking_gives_way_to_tools_unless_it_was_asked_for(connect):
    refusal = Fail(400, "Function tools with reasoning_effort are not supported for m")
    model, server = await connect(OpenAI, refusal, "ok", "ok")
    server.default = refusal
    await ask(model, tools=[WEATHER])
    await ask(model)
    with pytest.raises(ModelError, match="not supported"):
        await ask(model, tools=[WEATHER], sampling=Sampling(thinking=100))
    efforts = [body.get("reasoning_effort") for body in server.requests]
    assert efforts == [None, "none", None, *["low"] * 3]


async def test_a_server_without_schemas_still_gets_the_schema_in_words(connect):
    model, server = await connect(OpenAI, Fail(400, "This response_format type is unavailable"))
    await ask(model, output_schema=SCHEMA)
    assert ["response_format" in body for body in server.requests] == [True, False]


async def test_a_refusal_that_no_change_can_meet_fails_without_looping(connect):
    model, server = await connect(OpenAI)
    server.default = Fail(400, "stream_options, reasoning_effort and json_schema are all wrong")
    with pytest.raises(ModelError, match="all wrong"):
        await ask(model)
    assert len(server.requests) == 2
