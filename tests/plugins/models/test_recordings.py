"""Real servers' replies, read whole, over HTTP, and cut at arbitrary bytes."""

import json
import random
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pytest
from msgspec.structs import replace

from greenroom.actors import ContextOverflow, Message, ModelError, ProviderBlock, Reasoning, Usage
from greenroom.plugins.models import Anthropic, Ollama, OpenAI
from greenroom.plugins.models.failures import Failure
from tests.fake_openai import Fail
from tests.plugins.models.asking import Recorder, ask, assistant, result, user

LOCAL = Path(__file__).parent / "recorded"
PUBLIC = Path(__file__).parents[4] / "shared" / "streams" / "public"


@dataclass
class Answer:
    tokens: tuple
    """Prompt, completion and, if any, cached."""
    text: str = ""
    """With `...` for a middle that is not spelled out."""
    calls: list = field(default_factory=list)
    """Names with arguments, or with the start of the malformed text."""
    reasoning: str = ""
    truncated: bool = False


@dataclass
class Error:
    words: str
    status: int = 200
    kind: type = ModelError


PARIS = [("get_weather", {"city": "Paris"})]
HELLO = "Hello! I'm here to help...What seems to be the issue?"
RAINY = "Paris is currently experiencing a rainy day."
CUT = [("get_weather", '{"city": "')]
TOO_LONG = Error("exceeds the", 400, ContextOverflow)

EXPECTED = {
    "llama-openai/text": Answer((23, 25, 14), HELLO),
    "llama-openai/text_length": Answer((26, 8, 14), "The sea...mysterious,", truncated=True),
    "llama-openai/tool_call": Answer((148, 32, 140), calls=PARIS),
    "llama-openai/tool_call_cut_by_length": Answer((148, 22, 147), calls=CUT, truncated=True),
    "llama-openai/tool_followup": Answer((210, 34, 157), calls=PARIS),
    "llama-openai/tool_followup_answer": Answer((107, 9), RAINY),
    "llama-openai/unknown_model": Answer((21, 4, 14), "Hello! How can", truncated=True),
    "llama-openai/context_overflow": TOO_LONG,
    "llama-anthropic/text": Answer((23, 25, 14), HELLO),
    "llama-anthropic/text_length": Answer((26, 8, 25), "The sea...mysterious,", truncated=True),
    "llama-anthropic/tool_call": Answer((148, 32, 147), calls=PARIS),
    "llama-anthropic/tool_call_cut_by_length": Answer((148, 22, 147), calls=CUT, truncated=True),
    "llama-anthropic/tool_followup": Answer((210, 34, 157), calls=PARIS),
    "llama-anthropic/tool_followup_answer": Answer((107, 9, 106), RAINY),
    "llama-anthropic/unknown_model": Answer((21, 4, 20), "Hello! How can", truncated=True),
    "llama-anthropic/context_overflow": TOO_LONG,
    "ollama-native/text": Answer((23, 29), "Hello, I'm here...What seems to be the issue?"),
    "ollama-native/text_length": Answer((26, 8), "The sea...mysterious body", truncated=True),
    "ollama-native/tool_call": Answer((116, 25), calls=PARIS),
    "ollama-native/tool_call_cut_by_length": Answer((116, 15), '{"name"..."city":', truncated=True),
    "ollama-native/tool_followup": Answer((170, 30), '<tool_call>\n..."Paris"} }\n'),
    "ollama-native/tool_followup_answer": Answer((105, 8), "The weather in Paris is rainy."),
    "ollama-native/unknown_model": Error("model 'no-such-model' not found", 404),
    "ollama-native/context_overflow": TOO_LONG,
    "ollama-native/context_overflow_default": Answer((256, 4), "You are an AI", truncated=True),
    "anthropic_incomplete_partial_json_response": Answer(
        (450, 124), "I'll...now.", [("make_file", '{"filename": "taxes.txt"')], truncated=True
    ),
    "anthropic_thinking_0": Answer((43, 282), "Here are...streets.", reasoning="This is...."),
    "anthropic_tool_search_0": Answer(
        (1591, 175),
        "Let me...for you.",
        [("get_exchange_rate", {"from_currency": "USD", "to_currency": "EUR"})],
    ),
    "anthropic_tool_use_response": Answer(
        (377, 65), "I'll...for you.", [("get_weather", {"location": "Paris"})]
    ),
    "groq_tool_use_failed_0": Error("Tool call validation failed"),
    "mistral_thinking_0": Answer((10, 232), "To cross...crossing.", reasoning="Okay...response."),
    "openai_length_4cc50a": Answer((79, 1), '{"', truncated=True),
    "openai_refusal_173417": Answer((79, 11), "I'm sorry...request."),
    "openai_responses_error": Error("You exceeded your current quota"),
    "openai_responses_reasoning_encrypted": Answer(
        (63, 69),
        "I\u2019ll check...PotatoLand.\u201d",
        [("get_capital", {"country": "PotatoLand"})],
    ),
    "openai_responses_text": Answer((278, 9), "The capital of France is Paris."),
    "openai_responses_tool_call": Answer((255, 16), calls=[("get_capital", {"country": "France"})]),
    "openai_tool_calls_1_2018fe": Answer(
        (44, 16), calls=[("get_weather", {"city": "New York City"})]
    ),
    "openai_tool_calls_2_f82268": Answer(
        (149, 60),
        calls=[
            ("GetWeatherArgs", {"city": "Edinburgh", "country": "GB", "units": "c"}),
            ("get_stock_price", {"ticker": "AAPL", "exchange": "NASDAQ"}),
        ],
    ),
    "openrouter_error_0": Error("Token limit reached"),
    "zai_thinking_0": Answer((13, 564), "4", reasoning='\n1. ..."4".'),
}
STREAMS = [name for name, it in EXPECTED.items() if isinstance(it, Answer) or it.status == 200]


def recording(name):
    path = LOCAL / f"{name}.raw" if "/" in name else PUBLIC / f"{name}.sse"
    if not path.exists():
        pytest.skip("recordings of hosted providers are under their own licences, and are absent")
    return path.read_bytes()


def connection(connect, name):
    if "responses" in name:
        return partial(connect, OpenAI, api="responses")
    kind = Anthropic if "anthropic" in name else Ollama if name.startswith("ollama") else OpenAI
    return partial(connect, kind)


def fits(text, outline):
    start, gap, end = outline.partition("...")
    return text.startswith(start) and text.endswith(end) if gap else text == outline


def test_every_recording_has_an_expected_result():
    names = {f"{path.parent.name}/{path.stem}" for path in LOCAL.glob("*/*.raw")}
    public = {path.stem for path in PUBLIC.glob("*.sse")}
    assert names | public <= set(EXPECTED)


@pytest.mark.parametrize("name", [name for name, it in EXPECTED.items() if isinstance(it, Answer)])
async def test_a_recorded_answer_is_read_rightly(connect, name):
    expected, stream = EXPECTED[name], Recorder()
    model, _ = await connection(connect, name)(recording(name), retries=0)
    reply = await ask(model, stream=stream)

    message = Message("assistant", tuple(reply.parts))
    reasoning = "".join(part.text for part in reply.parts if isinstance(part, Reasoning))
    assert fits(message.text, expected.text)
    assert fits(reasoning, expected.reasoning)
    assert ("".join(stream.deltas), "".join(stream.thoughts)) == (message.text, reasoning)
    for call, (tool, arguments) in zip(message.tool_calls, expected.calls, strict=True):
        assert call.name == tool
        if isinstance(arguments, str):
            assert call.malformed.startswith(arguments)
        else:
            assert (call.arguments, call.malformed) == (arguments, None)
    prompt, completion, *cached = expected.tokens
    assert stream.last_usage == Usage(prompt, completion, cache_read_tokens=sum(cached))
    assert reply.truncated == expected.truncated


@pytest.mark.parametrize("name", [name for name, it in EXPECTED.items() if isinstance(it, Error)])
async def test_a_recorded_error_is_never_a_success(connect, name):
    expected, body = EXPECTED[name], recording(name)
    reply = body if expected.status == 200 else Fail(expected.status, body=body)
    model, _ = await connection(connect, name)(reply, retries=0)
    with pytest.raises(ModelError, match=expected.words) as caught:
        await ask(model)
    assert type(caught.value) is expected.kind


def read(model, pieces):
    stream = Recorder()
    reader = model.reader(stream)
    try:
        for piece in [*filter(None, pieces), b""]:
            reader.feed(piece)
        outcome = reader.reply()
    except Failure as failure:
        outcome = str(failure)
    return outcome, "".join(stream.deltas), "".join(stream.thoughts), stream.last_usage


@pytest.mark.parametrize("name", STREAMS)
async def test_chunk_boundaries_and_line_ends_change_nothing(connect, name):
    model, _ = await connection(connect, name)()
    body, chance = recording(name), random.Random(name)
    whole = read(model, [body])
    for variant in (body, body.replace(b"\n", b"\r\n"), body.rstrip()):
        assert read(model, [variant[i : i + 1] for i in range(len(variant))]) == whole
        for _ in range(10):
            cuts = [0, *sorted(chance.sample(range(len(variant)), 20)), None]
            assert read(model, [variant[cuts[i] : cuts[i + 1]] for i in range(21)]) == whole


@pytest.mark.parametrize("name", [name for name in STREAMS if name.endswith("tool_call")])
async def test_a_stream_cut_at_any_byte_gives_the_whole_answer_or_none(connect, name):
    model, _ = await connection(connect, name)()
    body = recording(name)
    whole, *_ = read(model, [body])
    for end in range(len(body)):
        try:
            outcome, *_ = read(model, [body[:end]])
        except ValueError:
            continue
        assert outcome in (whole, "the stream stopped before the answer was whole")


async def test_a_tool_that_the_server_ran_is_kept_but_is_no_call(connect):
    model, _ = await connect(Anthropic, recording("anthropic_tool_search_0"))
    blocks = [part.data for part in (await ask(model)).parts if isinstance(part, ProviderBlock)]
    assert [block["type"] for block in blocks] == ["server_tool_use", "tool_search_tool_result"]
    assert blocks[0]["input"] == {"query": "USD EUR exchange rate currency conversion"}


async def test_recorded_thinking_keeps_its_signature(connect):
    body = recording("anthropic_thinking_0")
    [line] = [line for line in body.splitlines() if b"signature_delta" in line]
    model, _ = await connect(Anthropic, body)
    thought = (await ask(model)).parts[0]
    assert thought.provider_data == {"signature": json.loads(line[5:])["delta"]["signature"]}


async def test_recorded_reasoning_goes_back_as_it_was_when_done(connect):
    body = recording("openai_responses_reasoning_encrypted")
    lines = [line for line in body.splitlines() if b'"response.output_item.done"' in line]
    thought, said, call = (json.loads(line[5:])["item"] for line in lines)
    model, server = await connect(OpenAI, body, body, api="responses")
    *parts, written = (await ask(model)).parts
    own = replace(written, id="own")
    await ask(model, user("a"), assistant(*parts, own, model=model.name), result(own, "r"))
    sent = server.requests[1]["input"][1:4]
    assert sent[0] == thought and sent[1]["phase"] == "commentary"
    assert [item["id"] for item in sent[1:]] == [said["id"], call["id"]]
