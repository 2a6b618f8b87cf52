"""A request is the same with the cache of encoded history as without, and the cache is bounded."""

import asyncio
import random

import pytest
from msgspec.structs import replace

from greenroom.actors import Image, ModelError, ModelRequest, Reasoning, Sampling, Text, ToolCall
from greenroom.plugins.models import Anthropic, Ollama, OpenAI, body, history, history_cache, openai
from greenroom.plugins.models.body import Body
from greenroom.plugins.models.calls import read_json
from tests.fake_openai import Fail
from tests.plugins.models.asking import WEATHER, ask, assistant, result, system, user

PICTURE = Image(b"pixels", "image/png")


def rounds(chance, model, count):
    """Some rounds of every shape that a format treats in its own way."""
    for _ in range(count):
        words = f"{chance.random()} é\ud83d" + "." * chance.choice([0, 0, 300])
        call = ToolCall("get_weather", {"city": words}, f"c{chance.getrandbits(40)}")
        thought = Reasoning("hm", {"signature": "s", "field": "reasoning"})
        yield from chance.choice(
            [
                [user(words), assistant(words, model=model)],
                [user(words, PICTURE), system(words)],
                [assistant(thought, call, model=model), result(call, words, PICTURE)],
                [assistant(call, model="another"), result(call, words)],
                [assistant(call, model=model), result(call, words), user(words)],
            ]
        )


def chat(count, model="openai:m", size=10):
    pairs = ((user(f"{n}?"), assistant(f"{n:.<{size}}", model=model)) for n in range(count))
    return [*(message for pair in pairs for message in pair), user("and now?")]


@pytest.mark.parametrize(
    ("kind", "quirks"),
    [(OpenAI, ()), (OpenAI, [openai.STRICT_ROLES]), (Anthropic, ()), (Ollama, ())],
)
async def test_no_change_to_a_history_leaves_stale_json(connect, monkeypatch, kind, quirks):
    (model, _), (plain, _) = await connect(kind), await connect(kind)
    monkeypatch.setattr(plain._endpoint.histories, "encode", lambda m, wire, *_: [*wire(m)])
    for module in (body, history_cache):
        monkeypatch.setattr(module, "WRITE_BYTES", 4000)
    chance, messages = random.Random(1), []
    for _ in range(30):
        messages += rounds(chance, model.name, chance.randint(1, 6))
        at = chance.choice([at for at, each in enumerate(messages) if each.role != "tool"])
        match chance.randrange(8):
            case 0:
                messages = messages[at:]
            case 1:
                messages[at] = replace(messages[at], parts=(Text("edit"), *messages[at].parts))
            case 2:
                messages.insert(at, assistant(Reasoning("private"), chance.choice(["", "x"])))
            case 3:
                messages = [user("a summary"), *messages[at:]]
        now = frozenset([*quirks, *chance.choice([(), (), (), [openai.SHORT_IDS]])])
        known = model._endpoint.histories.known(messages, model.name)
        seen = history.seen_by(model.name, messages, known)
        assert seen == history.seen_by(model.name, messages)
        request = ModelRequest("Be brief.", seen, [WEATHER])
        cached, fresh = model._encode(request, now), plain._encode(request, now)
        assert b"".join(cached.writes()) == bytes(cached)
        assert read_json(bytes(cached)) == read_json(bytes(fresh))
    assert model._endpoint.histories.size


async def test_a_request_encodes_only_the_end_of_a_history_that_was_sent(connect, monkeypatch):
    model, server = await connect(OpenAI)
    messages, encoded, wire = chat(200, size=3000), [], openai._wire
    await ask(model, *messages)
    monkeypatch.setattr(openai, "_wire", lambda m, quirks: encoded.extend(m) or wire(m, quirks))
    extra = Sampling(extra={"messages": [{"role": "user", "content": "extra"}]})
    await ask(model, *messages, assistant("so", model=model.name), user("more"), sampling=extra)
    first, second = (request["messages"] for request in server.requests)
    assert second[:-3] == first and [each["content"] for each in second[-2:]] == ["more", "extra"]
    assert len(first) == 401 and len(encoded) < 20


async def test_what_one_model_was_sent_is_still_private_to_it(connect):
    model, server = await connect(OpenAI)
    other = openai.OpenAIModel("other", model._endpoint)
    thought = Reasoning("secret", {"field": "reasoning"})
    messages = [user("hi"), assistant(thought, "so", model=model.name), *chat(20)]
    for each in (model, other):
        await ask(each, *messages)
    assert ["secret" in str(request) for request in server.requests] == [True, False]


async def test_a_refusal_that_no_workaround_changes_is_not_sent_again(connect):
    model, server = await connect(OpenAI)
    server.default = Fail(400, "no image, and no reasoning_content")
    with pytest.raises(ModelError, match="HTTP 400"):
        await ask(model, *chat(20))
    assert [len(body["messages"]) for body in server.requests] == [41, 1]


def test_bodies_of_the_same_bytes_are_equal_however_they_were_cut():
    one, two = {"a": 1}, {"b": 2}
    cut = Body({"messages": [body.Encoded.of([one]), two], "model": "m"})
    assert cut == Body({"model": "m", "messages": [one, two]}) != Body({"messages": [one, two]})


async def test_the_cache_is_bounded_and_lets_go_of_what_is_not_used(connect, monkeypatch):
    monkeypatch.setattr(history_cache, "_MOST_BYTES", 100_000)
    model, server = await connect(OpenAI)
    cache = model._endpoint.histories
    for _ in range(5):
        await ask(model, *chat(30, size=1000))
        assert 0 < cache.size <= 100_000
    assert all(request == server.requests[0] for request in server.requests)
    cache.clear()
    monkeypatch.setattr(history_cache, "_SWEEP_SECONDS", 0)
    cache.encode(chat(30), lambda messages: [each.text for each in messages], "m")
    assert cache.size
    while cache.size:
        await asyncio.sleep(0)
    assert not cache._blocks
