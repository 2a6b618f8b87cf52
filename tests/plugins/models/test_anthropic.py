import pytest

from greenroom.actors import (
    Document,
    Image,
    ModelError,
    ProviderBlock,
    Reasoning,
    Sampling,
    ToolCall,
    Usage,
)
from greenroom.plugins.models import Anthropic, anthropic_reader
from tests.fake_openai import Fail, event
from tests.plugins.models.asking import (
    WEATHER,
    Recorder,
    anthropic_reply,
    ask,
    assistant,
    result,
    system,
    user,
)

CALL = ToolCall("get_weather", {"city": "Oslo"}, "call_1")
CACHED = {"cache_control": {"type": "ephemeral"}}
PDF = Document(b"%PDF-", "application/pdf", "terms.pdf")
SIGNED = Reasoning("hm", {"signature": "sig"})


def kinds(turn):
    return [block["type"] for block in turn["content"]]


async def test_the_request_carries_every_setting(connect):
    model, server = await connect(Anthropic, api_key="k")
    sampling = Sampling(temperature=1, max_tokens=5000, stop=("x",), thinking=100)
    await ask(model, system("Rule."), user("hi"), instructions="Be brief.", sampling=sampling)
    assert server.paths == ["/v1/messages"]
    assert server.headers[0]["x-api-key"] == "k"
    assert server.headers[0]["anthropic-version"] == "2023-06-01"
    assert server.requests[0] == {
        "model": "m",
        "stream": True,
        "max_tokens": 5000,
        "system": [{"type": "text", "text": "Be brief.\n\nRule.", **CACHED}],
        "messages": [{"role": "user", "content": [{"type": "text", "text": "hi", **CACHED}]}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "temperature": 1,
        "stop_sequences": ["x"],
    }


async def test_the_default_token_limit_leaves_room_beyond_the_thinking_budget(connect):
    model, server = await connect(Anthropic)
    await ask(model, sampling=Sampling(thinking=50_000))
    assert server.requests[0]["max_tokens"] > 50_000


@pytest.mark.parametrize(("cache", "marked"), [(True, [2, 4]), (False, [])])
async def test_cache_marks_are_on_the_last_two_user_turns(connect, cache, marked):
    model, server = await connect(Anthropic, cache=cache)
    history = [user("a"), assistant("b"), user("c"), assistant(CALL), result(CALL, "r")]
    await ask(model, *history, tools=[WEATHER])
    turns = enumerate(server.requests[0]["messages"])
    assert [i for i, turn in turns if "cache_control" in turn["content"][-1]] == marked


async def test_cached_tokens_count_as_prompt_tokens(connect):
    counts = b'"input_tokens": 10, "cache_read_input_tokens": 90, "cache_creation_input_tokens": 7'
    model, _ = await connect(Anthropic, anthropic_reply("a").replace(b'"input_tokens": 10', counts))
    await ask(model, stream=(stream := Recorder()))
    assert stream.last_usage == Usage(107, 5, cache_read_tokens=90, cache_write_tokens=7)


async def test_thinking_and_server_tools_go_back_unchanged_and_only_to_their_own_model(connect):
    searched = {"type": "server_tool_use", "id": "srv_1", "name": "web_search"}
    reply = anthropic_reply(
        [
            {"type": "thinking", "thinking": ""},
            {"thinking": "h"},
            {"thinking": "m"},
            {"signature": "s"},
        ],
        [{"type": "redacted_thinking", "data": "opaque"}],
        [searched | {"input": {}}, {"partial_json": '{"q": 1}'}],
        "yes",
    )
    model, server = await connect(Anthropic, reply)
    parts = (await ask(model)).parts
    assert isinstance(parts[2], ProviderBlock) and not assistant(*parts).tool_calls
    for author in ("anthropic:m", "anthropic:other"):
        await ask(model, user("a"), assistant(*parts, model=author), user("b"), tools=[WEATHER])
    own, other = (body["messages"][1]["content"] for body in server.requests[1:])
    assert other == [{"type": "text", "text": "yes"}]
    assert own == [
        {"type": "thinking", "thinking": "hm", "signature": "s"},
        {"type": "redacted_thinking", "data": "opaque"},
        searched | {"input": {"q": 1}},
        *other,
    ]


async def test_a_failed_result_is_marked_and_its_files_follow_all_the_results(connect):
    model, server = await connect(Anthropic, cache=False)
    other = ToolCall("get_weather", {}, "call_2")
    failed = result(CALL, "no", Image(b"png", "image/png"), PDF, outcome="error")
    history = [user("a"), assistant(CALL, other), failed, result(other, "yes"), user("and?")]
    await ask(model, *history, tools=[WEATHER])
    turn = server.requests[0]["messages"][2]
    assert kinds(turn) == ["tool_result", "tool_result", "text", "image", "document", "text"]
    assert turn["content"][0] == {
        "type": "tool_result",
        "tool_use_id": "call_1",
        "content": [{"type": "text", "text": "no"}],
        "is_error": True,
    }


async def test_a_pdf_is_sent_from_the_user_and_inside_a_result(connect):
    model, server = await connect(Anthropic, cache=False)
    await ask(model, user("a", PDF), assistant(CALL), result(CALL, "r", PDF), tools=[WEATHER])
    asked, _, answered = server.requests[0]["messages"]
    source = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}
    block = {"type": "document", "source": source, "title": "terms.pdf"}
    assert asked["content"][1] == answered["content"][0]["content"][1] == block


@pytest.mark.parametrize(("size", "kind"), [(9, "image/svg+xml"), (4 << 20, "image/png")])
async def test_an_image_that_the_api_would_refuse_is_replaced_by_a_note(connect, size, kind):
    model, server = await connect(Anthropic)
    await ask(model, user("see", Image(bytes(size), kind)))
    assert "left out" in server.requests[0]["messages"][0]["content"][1]["text"]


@pytest.mark.parametrize(
    ("choice", "sent"),
    [
        ("auto", None),
        ("none", {"type": "none"}),
        ("required", {"type": "any"}),
        ("get_weather", {"type": "tool", "name": "get_weather"}),
    ],
)
async def test_tool_choice_is_sent(connect, choice, sent):
    model, server = await connect(Anthropic)
    await ask(model, tools=[WEATHER], tool_choice=choice)
    assert server.requests[0].get("tool_choice") == sent


async def test_a_model_that_cannot_be_forced_to_call_a_tool_is_asked_to(connect):
    model, server = await connect(Anthropic, Fail(400, 'tool_choice: type "any" is not supported'))
    await ask(model, tools=[WEATHER], tool_choice="required")
    assert "tool_choice" not in server.requests[1]
    assert "must call a tool" in server.requests[1]["system"][0]["text"]


@pytest.mark.parametrize(
    ("budget", "refused", "thinking", "effort"),
    [
        (8000, "enabled", {"type": "adaptive", "display": "summarized"}, "medium"),
        (0, "disabled", None, "low"),
    ],
)
async def test_a_model_that_takes_no_budget_gets_an_effort(
    connect, budget, refused, thinking, effort
):
    refusal = Fail(400, f'"thinking.type.{refused}" is not supported for this model.')
    model, server = await connect(Anthropic, refusal, retries=0)
    for _ in range(2):
        await ask(model, sampling=Sampling(thinking=budget))
    sent = [(body.get("thinking"), body["output_config"]) for body in server.requests[1:]]
    assert sent == [(thinking, {"effort": effort})] * 2


async def test_thinking_that_the_server_no_longer_accepts_is_left_out_of_that_request(connect):
    refusal = Fail(400, "messages.1.content.0: Invalid `signature` in `thinking` block.")
    model, server = await connect(Anthropic, refusal, retries=0)
    for _ in range(2):
        await ask(model, user("a"), assistant(SIGNED, "b", model="anthropic:m"), user("c"))
    sent = [kinds(body["messages"][1]) for body in server.requests]
    assert sent == [["thinking", "text"], ["text"], ["thinking", "text"]]


VOID = Fail(
    400,
    "messages.1.content.0: Invalid `signature` in `thinking` block. The block is bound to a "
    "different conversation. Remove the block, or set "
    '`thinking.block_binding.prefix_mismatch_behavior` to "drop_block".',
)
THOUGHT_BEFORE = [user("a"), assistant(SIGNED, "b", model="anthropic:m"), user("c")]


async def test_thinking_bound_to_another_prompt_is_refused_only_once(connect):
    model, server = await connect(Anthropic, VOID, headers={"Anthropic-Beta": "mine"})
    for thinking in (None, None, 0):
        await ask(model, *THOUGHT_BEFORE, sampling=Sampling(thinking=thinking))
    bound = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    assert [(body.get("thinking"), kinds(body["messages"][1])) for body in server.requests] == [
        (None, ["thinking", "text"]),
        (bound, ["thinking", "text"]),
        (bound, ["thinking", "text"]),
        ({"type": "disabled"}, ["text"]),
    ]
    betas = [headers.getall("anthropic-beta") for headers in server.headers[:2]]
    assert betas == [["mine"], ["mine,thinking-binding-controls-2026-08-01"]]


async def test_a_gateway_without_block_binding_gets_no_void_thinking(connect):
    unknown = Fail(400, "thinking.adaptive.block_binding: Extra inputs are not permitted")
    model, server = await connect(Anthropic, VOID, unknown, VOID)
    await ask(model, *THOUGHT_BEFORE)
    last = server.requests[3]
    assert "thinking" not in last and kinds(last["messages"][1]) == ["text"]
    assert "anthropic-beta" not in server.headers[3]


async def test_pings_are_a_sign_of_life_only_while_the_model_thinks(connect, monkeypatch):
    model, _ = await connect(Anthropic)
    reader, ping = model.reader(Recorder()), event({"type": "ping"})
    opens = event({"type": "content_block_start", "content_block": {"type": "thinking"}})
    alive = []
    for change in (b"", opens, event({"type": "content_block_stop"})):
        reader.feed(change + b"\n")
        alive.append(reader.feed(ping))
    assert alive == [False, True, False]
    monkeypatch.setattr(anthropic_reader, "_LONGEST_SILENT_THOUGHT", 0)
    assert reader.feed(opens) and not reader.feed(ping)


async def test_only_our_own_token_limit_is_lowered_for_a_model_that_refuses_it(connect):
    model, server = await connect(Anthropic)
    refusal, answer = Fail(400, "max_tokens: too many for this model"), server.default
    server.default = lambda body: refusal if body["max_tokens"] > 8192 else answer
    await ask(model)
    await ask(model)
    with pytest.raises(ModelError, match="too many"):
        await ask(model, sampling=Sampling(max_tokens=9000))
    assert [body["max_tokens"] for body in server.requests] == [32000, 16384, 8192, 8192, 9000]


async def test_a_tool_loop_begun_by_another_model_goes_on_without_thinking(connect):
    refusal = Fail(400, "Expected `thinking` or `redacted_thinking`, but found `tool_use`.")
    model, server = await connect(Anthropic, refusal, retries=0)
    history = [user("a"), assistant(CALL, model="openai:x"), result(CALL, "r")]
    await ask(model, *history, tools=[WEATHER], sampling=Sampling(thinking=2000))
    assert ["thinking" in body for body in server.requests] == [True, False]


async def test_an_output_schema_is_enforced(connect):
    model, server = await connect(Anthropic)
    await ask(model, output_schema=WEATHER.parameters)
    schema = WEATHER.parameters | {"additionalProperties": False}
    assert server.requests[0]["output_config"] == {
        "format": {"type": "json_schema", "schema": schema}
    }


async def test_extra_tools_join_the_agents_own(connect):
    model, server = await connect(Anthropic)
    search = {"type": "web_search_20250305", "name": "web_search"}
    await ask(model, tools=[WEATHER], sampling=Sampling(extra={"tools": [search]}))
    assert [tool["name"] for tool in server.requests[0]["tools"]] == ["get_weather", "web_search"]


async def test_an_overload_in_mid_stream_is_retried_and_a_bad_request_is_not(connect):
    def error(kind):
        return event({"type": "error", "error": {"type": kind, "message": "sorry"}})

    model, server = await connect(
        Anthropic, error("overloaded_error"), error("invalid_request_error")
    )
    with pytest.raises(ModelError, match="sorry"):
        await ask(model)
    assert len(server.requests) == 2


async def test_a_refusal_is_not_an_answer(connect):
    model, _ = await connect(Anthropic, anthropic_reply("Well", stop_reason="refusal"))
    with pytest.raises(ModelError, match="refused"):
        await ask(model)


async def test_a_call_cut_off_before_its_arguments_does_not_run_without_them(connect):
    opening = {"type": "tool_use", "id": "t", "name": "wipe", "input": {}}
    model, _ = await connect(Anthropic, anthropic_reply([opening], stop_reason="max_tokens"))
    assert (await ask(model)).parts[0].malformed
