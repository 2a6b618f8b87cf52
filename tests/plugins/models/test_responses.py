"""The Responses API: what is sent, how replies are read, and what goes back."""

import asyncio
import json
import random
from functools import partial

import pytest
from msgspec.structs import replace

from greenroom.actors import (
    ContextOverflow,
    Document,
    Image,
    ModelError,
    ProviderBlock,
    Reasoning,
    Sampling,
    Text,
    ToolCall,
    Usage,
)
from greenroom.plugins.models import OpenAI, responses
from greenroom.plugins.models.failures import Failure
from tests.fake_openai import Fail, Hold, event
from tests.plugins.models.asking import WEATHER, Recorder, ask, assistant, result, system, user
from tests.plugins.models.responses_wire import (
    USAGE,
    called,
    events,
    responses_reply,
    said,
    sdk_differences,
    stream,
    thought,
    whole,
)
from tests.plugins.models.test_history import random_history

IMAGE = Image(b"png", "image/png")
PDF = Document(b"%PDF-", "application/pdf", "a.pdf")
CALL = ToolCall("get_weather", {"city": "Oslo"}, "call_1")
OSLO = partial(called, "get_weather", {"city": "Oslo"})
SEARCH = {
    "type": "web_search_call",
    "id": "ws_1",
    "status": "completed",
    "action": {"type": "search", "query": "Oslo"},
}
EVERYTHING = [
    thought("a", "Hm.", "So."),
    SEARCH,
    said("I will look.", phase="commentary"),
    thought("b"),
    OSLO(),
]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}}


@pytest.fixture
def responding(connect):
    return partial(connect, OpenAI, api="responses")


def stored(parts, model="openai:m"):
    """A reply and its results, as a session would keep them."""
    parts = [replace(p, id=f"own_{id(p)}") if isinstance(p, ToolCall) else p for p in parts]
    message = assistant(*parts, model=model)
    return [message, *(result(call, "rain") for call in message.tool_calls)]


def ids(body):
    return [item["id"] for item in body["input"] if "id" in item]


# Requests


async def test_the_request_carries_every_setting_and_asks_that_nothing_be_stored(responding):
    model, server = await responding()
    sampling = Sampling(temperature=0, top_p=0.5, max_tokens=99, thinking=8000, extra={"user": "u"})
    await ask(model, instructions="Be brief.", sampling=sampling, tools=[WEATHER])
    tool = {"name": WEATHER.name, "description": WEATHER.description}
    assert server.paths == ["/v1/responses"]
    assert server.requests[0] == {
        "model": "m",
        "instructions": "Be brief.",
        "input": [{"type": "message", "role": "user", "content": "hi"}],
        "stream": True,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "max_output_tokens": 99,
        "temperature": 0,
        "top_p": 0.5,
        "tools": [{"type": "function", "strict": False, "parameters": WEATHER.parameters, **tool}],
        "user": "u",
    }


@pytest.mark.parametrize(
    ("choice", "sent"),
    [
        ("auto", None),
        ("none", "none"),
        ("required", "required"),
        ("get_weather", {"type": "function", "name": "get_weather"}),
    ],
)
async def test_tool_choice_is_sent(responding, choice, sent):
    model, server = await responding()
    await ask(model, tools=[WEATHER], tool_choice=choice)
    assert server.requests[0].get("tool_choice") == sent


async def test_an_output_schema_is_stated_and_enforced_where_the_server_can(responding):
    model, server = await responding(
        Fail(400, "'text.format' of type 'json_schema' is unsupported")
    )
    await ask(model, output_schema=SCHEMA)
    first, second = server.requests
    closed = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}
    schema = SCHEMA | closed | {"additionalProperties": False}
    form = {"type": "json_schema", "name": "answer", "schema": schema, "strict": True}
    assert first["text"] == {"format": form}
    assert "text" not in second and '"minimum":1' in second["instructions"]


async def test_the_sdk_knows_all_that_is_sent_and_all_that_these_tests_answer(responding):
    from openai.types import responses as sdk

    model, server = await responding(responses_reply(*EVERYTHING))
    reply = await ask(model, sampling=Sampling(thinking=0, max_tokens=99), output_schema=SCHEMA)
    history = [system("a"), user("b", IMAGE, PDF), *stored(reply.parts)]
    history += [*stored(reply.parts[2:4]), assistant("c", CALL), result(CALL, "d", IMAGE, PDF)]
    await ask(model, *history, tools=[WEATHER], tool_choice=WEATHER.name, instructions="e")
    assert [sdk_differences(body) for body in server.requests] == [[], []]
    for each in events(*EVERYTHING):
        name = each["type"].replace("output_text", "text").replace(".", "_").title()
        getattr(sdk, name.replace("_", "") + "Event").model_validate(each)


SHOWN = [
    {"type": "input_image", "image_url": "data:image/png;base64,cG5n", "detail": "auto"},
    {
        "type": "input_file",
        "filename": "a.pdf",
        "file_data": "data:application/pdf;base64,JVBERi0=",
    },
]


async def test_images_and_pdfs_go_in_messages_and_in_results(responding):
    model, server = await responding()
    await ask(model, user("see", IMAGE, PDF), assistant(CALL), result(CALL, "got", IMAGE, PDF))
    asked, _, answered = server.requests[0]["input"]
    assert asked["content"] == [{"type": "input_text", "text": "see"}, *SHOWN]
    assert answered["output"] == [{"type": "input_text", "text": "got"}, *SHOWN]


async def test_files_follow_the_results_on_a_server_whose_results_are_text(responding):
    model, server = await responding(Fail(400, "Output of tool call should be 'Input text'"))
    await ask(model, user("see"), assistant(CALL), result(CALL, "got", IMAGE, PDF))
    *_, answered, shown = server.requests[1]["input"]
    assert (answered["output"], shown["role"], shown["content"][1:]) == ("got", "user", SHOWN)


@pytest.mark.parametrize("prompted", [False, True])
async def test_any_valid_history_is_accepted_and_loses_no_words(responding, prompted):
    model, server = await responding(retries=0, prompted_tools=prompted)
    for seed in range(60):
        history, words = random_history(random.Random(seed), model.name)
        await ask(model, *history, tools=[WEATHER])
        sent = json.dumps(server.requests[-1])
        positions = [sent.index(word) for word in words]
        assert positions == sorted(positions), seed
        assert "foreign" not in sent and '{\\"cut' not in sent, seed


EFFORTS = {
    "takes none": ({}, ["none", "none"]),
    "always reasons": (
        {"none": "Unsupported value: 'none' is not supported. Supported values are: 'low'."},
        ["none", "low", "low"],
    ),
    "never reasons": (
        dict.fromkeys(["none", "low"], "Unsupported parameter: 'reasoning.effort'"),
        ["none", "low", None, None],
    ),
}


@pytest.mark.parametrize("kind", EFFORTS)
async def test_no_thinking_is_the_least_effort_that_the_model_takes(responding, kind):
    def effort(body):
        return body.get("reasoning", {}).get("effort")

    (refusals, sent), (model, server) = EFFORTS[kind], await responding()
    server.check = lambda body: refusals.get(effort(body))
    for _ in range(2):
        await ask(model, sampling=Sampling(thinking=0))
    assert [*map(effort, server.requests)] == sent


@pytest.mark.parametrize(
    ("field", "sampling"),
    [("reasoning.effort", Sampling(thinking=100)), ("temperature", Sampling(temperature=0))],
)
async def test_a_setting_that_the_model_refuses_is_not_dropped(responding, field, sampling):
    model, server = await responding(Fail(400, f"Unsupported parameter: '{field}'"))
    with pytest.raises(ModelError, match=field):
        await ask(model, sampling=sampling)
    assert len(server.requests) == 1


async def test_a_seed_is_refused_before_anything_is_sent(responding):
    model, server = await responding()
    with pytest.raises(ModelError, match="has no seed"):
        await ask(model, sampling=Sampling(seed=0))
    assert not server.requests


@pytest.mark.parametrize(
    ("field", "refusal"),
    [
        ("reasoning", "Your organization must be verified to generate reasoning summaries."),
        ("reasoning", "Unknown parameter: 'reasoning'."),
        ("include", "Encrypted content is not supported with this model."),
    ],
)
async def test_what_nobody_asked_for_is_given_up_for_good_once_refused(responding, field, refusal):
    model, server = await responding(Fail(400, refusal))
    for _ in range(2):
        await ask(model)
    assert [field in body for body in server.requests] == [True, False, False]


# What goes back


async def test_a_reply_goes_back_whole_and_in_order_and_only_to_its_own_model(responding):
    model, server = await responding(responses_reply(*EVERYTHING))
    parts = (await ask(model, stream=(shown := Recorder()))).parts
    assert ("".join(shown.thoughts), "".join(shown.deltas)) == ("Hm.\n\nSo.", "I will look.")
    for author in ("openai:m", "openai:other"):
        await ask(model, user("a"), *stored(parts, author))
    (_, *own, call, output), (_, *foreign) = (body["input"] for body in server.requests[1:])
    assert own == EVERYTHING[:-1]
    assert (call["id"], call["call_id"]) == ("fc_1", output["call_id"])
    assert [item["type"] for item in foreign] == ["message", "function_call", output["type"]]
    assert not ids(server.requests[2])


async def test_each_message_keeps_its_phase_and_their_texts_do_not_run_together(responding):
    both = said("One.", phase="commentary"), said("Two.", "2", phase="final_answer")
    model, server = await responding(responses_reply(*both))
    [message] = stored((await ask(model, stream=(shown := Recorder()))).parts)
    await ask(model, user("a"), message, user("b"))
    assert message.text == "".join(shown.deltas) == "One.\n\nTwo."
    sent = [(item["phase"], item["content"]) for item in server.requests[1]["input"][1:3]]
    assert sent == [("commentary", "One."), ("final_answer", "Two.")]


DAMAGE = {
    "no encrypted content": ([thought("a", "Hm.", sealed=False), OSLO()], list, []),
    "one of two has none": (
        [thought("a"), said("x"), thought("b", sealed=False), OSLO()],
        list,
        [],
    ),
    "nothing follows": ([thought("a"), said("x"), thought("b")], list, ["rs_a", "msg_1"]),
    "an empty message": ([thought("a"), said(""), OSLO()], list, ["rs_a", "msg_1", "fc_1"]),
    "its text is gone": ([thought("a"), said("x"), OSLO()], lambda p: [*p[:2], p[3]], []),
    "its call is gone": ([thought("a"), OSLO()], lambda p: [p[0], Text("new")], []),
    "the reasoning is gone": ([thought("a"), said("x"), OSLO()], lambda p: p[1:], []),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_reasoning_and_the_ids_after_it_go_back_together_or_not_at_all(responding, damage):
    items, edit, kept = DAMAGE[damage]
    model, server = await responding(responses_reply(*items))
    await ask(model, user("a"), *stored(edit((await ask(model)).parts)), user("b"))
    assert ids(server.requests[1]) == kept


@pytest.mark.parametrize(
    "refusal",
    [
        Fail(400, "The encrypted content for item rs_old could not be verified."),
        Fail(404, "Item with id 'rs_old' not found. Items are not persisted."),
    ],
)
async def test_void_reasoning_is_left_out_and_later_reasoning_is_carried(responding, refusal):
    def reply(body):
        name = ["old", "new", "newer", "last"][len(history) // 2]
        return refusal if "rs_old" in ids(body) else responses_reply(thought(name), OSLO(name))

    model, server = await responding()
    server.default, history = reply, [user("a")]
    for _ in range(4):
        history += stored((await ask(model, *history, tools=[WEATHER])).parts)
    carried = [ids(body)[::2] for body in server.requests if ids(body)]
    assert carried == [["rs_old"], ["rs_old"], ["rs_new"], ["rs_new", "rs_newer"]]


async def test_a_request_encodes_only_the_end_of_a_history_that_was_sent(responding, monkeypatch):
    model, server = await responding(responses_reply(*EVERYTHING))
    parts, history = (await ask(model)).parts, []
    for number in range(100):
        call = replace(parts[-1], id=f"call_{number}")
        history += [user("a"), assistant(*parts[:-1], call, model=model.name), result(call, "b")]
    await ask(model, *history)
    encoded, wire = [], responses._wire
    monkeypatch.setattr(responses, "_wire", lambda m, **how: encoded.extend(m) or wire(m, **how))
    await ask(model, *history, assistant("c"), user("d"))
    _, first, second = (body["input"] for body in server.requests)
    assert second[:-2] == first and len(first) == 700 and len(encoded) < 25


# Replies


def without(*keys):
    return lambda sent: [{k: v for k, v in each.items() if k not in keys} for each in sent]


def skipping(*kinds):
    return lambda sent: [each for each in sent if not each["type"].endswith(kinds)]


DIALECTS = {
    "as it is": list,
    "no indexes": without("output_index"),
    "no item ids": without("item_id"),
    "neither": without("output_index", "item_id"),
    "one index": lambda sent: [each | {"output_index": 0} for each in sent],
    "new ids": lambda sent: [each | {"item_id": str(at)} for at, each in enumerate(sent)],
    "no deltas": skipping(".delta"),
    "no openings": skipping(".added"),
    "no item ends": skipping(".done"),
    "only ends": skipping(".added", ".delta"),
    "only the last event": lambda sent: sent[-1:],
    "no output at the end": lambda sent: [*sent[:-1], sent[-1] | {"response": whole()}],
    "unknown events": lambda sent: [{"type": "new", "delta": {}, "item": 1, "response": 2}, *sent],
}


@pytest.mark.parametrize("dialect", [*DIALECTS, "not streamed"])
async def test_servers_that_stream_otherwise_give_the_same_reply(responding, dialect):
    items = thought("a", "Hm.", sealed=False), said("Looking."), OSLO(), called("f", {"n": 2}, "2")
    if dialect in DIALECTS:
        body = stream(DIALECTS[dialect](events(*items)))
    else:
        body = json.dumps(whole(*items), indent=1).encode()
    model, _ = await responding(body, retries=0)
    reply = await ask(model, stream=(shown := Recorder()))
    calls = [replace(CALL, id=""), ToolCall("f", {"n": 2})]
    assert reply.parts == [Reasoning("Hm."), Text("Looking."), *calls]
    assert ("".join(shown.thoughts), "".join(shown.deltas)) == ("Hm.", "Looking.")
    assert shown.last_usage == Usage(10, 5)


async def test_a_refusal_and_broken_characters_are_text(responding):
    refusal = said("", content=[{"type": "refusal", "refusal": "No\ud83d."}])
    model, _ = await responding(responses_reply(refusal))
    assert (await ask(model)).parts == [Text("No\ufffd.")]


async def test_a_tool_that_the_server_ran_is_kept_but_is_no_call(responding):
    model, _ = await responding(responses_reply(SEARCH))
    assert (await ask(model)).parts == [ProviderBlock(SEARCH)]


async def test_usage_has_cached_tokens_and_may_be_null(responding):
    details = {"cached_tokens": 6, "cache_write_tokens": 3}
    counted = USAGE | {"input_tokens_details": details, "cost": 0.25}
    model, _ = await responding(*(responses_reply("a", usage=it) for it in (counted, None)))
    for usage in (Usage(10, 5, 0.25, cache_read_tokens=6, cache_write_tokens=3), None):
        await ask(model, stream=(shown := Recorder()))
        assert shown.last_usage == usage


@pytest.mark.parametrize("arguments", ["", '{"city": "Os', '{"city": "Oslo"}'])
@pytest.mark.parametrize("dialect", ["as it is", "no deltas", "no item ends"])
async def test_a_call_that_the_token_limit_cut_off_does_not_run(responding, arguments, dialect):
    cut = called("wipe", arguments, "2", status="incomplete")
    ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    model, _ = await responding(stream(DIALECTS[dialect](events(OSLO(), cut, **ending))))
    reply = await ask(model)
    assert reply.truncated and [bool(call.malformed) for call in reply.parts] == [False, True]


async def test_an_answer_that_uses_up_its_limit_is_truncated_whatever_its_status(responding):
    model, _ = await responding(*(responses_reply("So", max_output_tokens=n) for n in (5, 6)))
    assert [(await ask(model)).truncated for _ in range(2)] == [True, False]


async def test_a_filtered_answer_fails_at_once_and_its_usage_counts(responding):
    ending = {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}
    model, server = await responding(responses_reply("So", **ending))
    with pytest.raises(ModelError, match="content filter"):
        await ask(model, stream=(shown := Recorder()))
    assert (len(server.requests), shown.last_usage) == (1, Usage(10, 5))


FORMS_OF_ERROR = {
    "failed": lambda error: responses_reply("So", status="failed", error=error),
    "flat": lambda error: event({"type": "error", **error}),
    "nested": lambda error: event({"type": "error", "error": error}),
    "bare": lambda error: event({"error": error}),
}


@pytest.mark.parametrize("form", FORMS_OF_ERROR)
@pytest.mark.parametrize(
    ("code", "attempts", "kind"),
    [
        ("server_error", 2, ModelError),
        ("rate_limit_exceeded", 2, ModelError),
        ("invalid_prompt", 1, ModelError),
        ("insufficient_quota", 1, ModelError),
        ("context_length_exceeded", 1, ContextOverflow),
    ],
)
async def test_an_error_in_the_stream_is_retried_by_its_code(
    responding, form, code, attempts, kind
):
    model, server = await responding(retries=1)
    server.default = FORMS_OF_ERROR[form]({"code": code, "message": "Its own words."})
    with pytest.raises(ModelError, match="Its own words") as caught:
        await ask(model)
    assert (len(server.requests), type(caught.value)) == (attempts, kind)


async def test_an_image_that_is_refused_in_the_stream_does_not_end_the_session(responding):
    error = {"code": "image_parse_error", "message": "The image is damaged."}
    model, server = await responding(retries=0)
    refusal, answer = responses_reply(status="failed", error=error), server.default
    server.default = lambda body: refusal if IMAGE.base64() in json.dumps(body) else answer
    reply = await ask(model, user("a", IMAGE), assistant("b"), user("c"))
    assert reply.parts == [Text("ok")] and "left out" in json.dumps(server.requests[-1])


async def test_a_stream_without_its_last_event_is_tried_again(responding):
    model, _ = await responding(stream(events(said("Whole?"))[:-1]))
    reply = await ask(model, stream=(shown := Recorder()))
    assert (reply.parts, shown.resets) == ([Text("ok")], 1)


async def test_the_last_event_ends_the_reply_though_the_connection_stays_open(responding):
    model, _ = await responding([responses_reply("ok"), Hold()])
    async with asyncio.timeout(30):
        assert (await ask(model)).parts == [Text("ok")]


async def test_keep_alives_are_progress_only_while_the_model_reasons(responding):
    model, _ = await responding()
    reader, beat = model.reader(Recorder()), event({"type": "keepalive"})
    beats = [(reader.feed(event(each)), reader.feed(beat)) for each in events(thought("a"))[:-1]]
    assert beats == [(False, False), (True, True), (True, False)]


@pytest.mark.parametrize(
    "piece",
    [
        {"type": "response.output_text.delta", "delta": "x" * 100},
        {"type": "response.function_call_arguments.delta", "delta": "x" * 100},
        {"type": "response.output_item.added", "item": {"type": "message"}},
        {"type": "response.output_item.done", "item": SEARCH},
    ],
)
async def test_an_endless_reply_is_refused(responding, piece):
    model, _ = await responding(max_reply_bytes=10_000)
    reader = model.reader(Recorder())
    with pytest.raises(Failure, match="max_reply_bytes"):
        for _ in range(101):
            reader.feed(event(piece))


# Stop sequences


@pytest.mark.parametrize(
    ("stop", "kept"),
    [
        (("END",), "One EN two "),
        (("three", "two"), "One EN "),
        (("EN two END", "two"), "One EN "),
        (("One",), ""),
        (("three!", ""), None),
    ],
)
async def test_a_stop_sequence_ends_the_answer_and_no_delta_shows_it(responding, stop, kept):
    text = "One EN two END three"
    delta = {"type": "response.output_text.delta", "item_id": "msg_1"}
    sent = events(said(text), OSLO())
    sent[2:4] = [delta | {"delta": letter} for letter in text]
    model, server = await responding([*map(event, sent)])
    reply = await ask(model, sampling=Sampling(stop=stop), stream=(shown := Recorder()))
    assert reply.parts == ([Text(text), replace(CALL, id="")] if kept is None else [Text(kept)])
    assert "".join(shown.deltas) == reply.parts[0].text
    assert shown.last_usage == Usage(10, 5) and "stop" not in server.requests[0]


async def test_a_stop_in_a_failed_attempt_does_not_silence_the_next(responding):
    model, _ = await responding(stream(events(said("a END"))[:-1]), responses_reply("b END c"))
    await ask(model, sampling=Sampling(stop=("END",)), stream=(shown := Recorder()))
    assert "".join(shown.deltas) == "b "
