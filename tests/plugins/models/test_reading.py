"""How a reply is read: in batches under load, and in bounded memory."""

import asyncio
import itertools
import json
import tracemalloc

import pytest

from greenroom.actors import ModelError, Text
from greenroom.plugins.models import Anthropic, Ollama, OpenAI, pacing
from greenroom.plugins.models.failures import Failure
from tests.fake_openai import DONE, Drop, Hold, chunk, event
from tests.plugins.models.asking import Recorder, ask

LIMIT = 50_000


class Watched(Recorder):
    def __init__(self):
        super().__init__()
        self.shown = asyncio.Queue()

    def text(self, delta):
        self.shown.put_nowait(delta)


@pytest.fixture
async def crowded(connect, monkeypatch):
    """Gives a model that has `others` streams open, and whose batches are never due."""
    monkeypatch.setattr(pacing, "_SECONDS_A_STREAM", 1000)
    tasks = []

    async def crowded(others, *replies, **settings):
        replies = [*(["other", Hold()] for _ in range(others)), *replies]
        model, _ = await connect(OpenAI, *replies, **{"max_batch_delay": 1000, **settings})
        for _ in range(others):
            tasks.append(asyncio.create_task(ask(model, stream=(stream := Watched()))))
            await stream.shown.get()
        return model

    yield crowded
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.mark.parametrize(("others", "settings"), [(0, {}), (5, {"max_batch_delay": 0})])
async def test_a_lone_stream_is_read_as_each_chunk_comes(crowded, others, settings):
    holds, stream = [Hold() for _ in "abc"], Watched()
    model = await crowded(others, [*itertools.chain(*zip("abc", holds, strict=True))], **settings)
    asking = asyncio.create_task(ask(model, stream=stream))
    for piece, hold in zip("abc", holds, strict=True):
        assert await stream.shown.get() == piece
        hold.release()
    assert (await asking).parts == [Text("abc")]


@pytest.mark.skipif(not pacing.CAN_HOLD, reason="batches need Linux")
async def test_under_load_the_first_text_is_prompt_and_the_rest_comes_in_batches(crowded):
    holds, stream = [Hold() for _ in "abc"], Watched()
    model = await crowded(5, [*itertools.chain(*zip("abc", holds, strict=True))], "next")
    asking = asyncio.create_task(ask(model, stream=stream))
    assert await stream.shown.get() == "a"
    for hold, following in itertools.pairwise(holds):
        hold.release()
        await following.reached()
    assert stream.shown.empty()
    model._endpoint._pacer._release()
    assert await stream.shown.get() == "bc"
    holds[-1].release()
    model._endpoint._pacer._release()
    assert (await asking).parts == [Text("abc")]


async def test_under_load_every_stream_ends_and_its_connection_serves_again(connect):
    holds = [Hold() for _ in range(8)]
    model, _ = await connect(OpenAI, *(["a", hold, "b"] for hold in holds))
    streams = [Watched() for _ in holds]
    asking = asyncio.gather(*(ask(model, stream=stream) for stream in streams))
    for stream in streams:
        await stream.shown.get()
    for hold in holds:
        hold.release()
    assert [reply.parts for reply in await asking] == [[Text("ab")]] * 8
    again = await asyncio.gather(*(ask(model) for _ in holds))
    assert [reply.parts for reply in again] == [[Text("echo: hi")]] * 8


async def test_a_hang_up_does_not_wait_for_a_batch(crowded):
    hold, stream = Hold(), Watched()
    model = await crowded(5, ["a", hold, Drop()], "whole")
    asking = asyncio.create_task(ask(model, stream=stream))
    await stream.shown.get()
    hold.release()
    assert (await asking).parts == [Text("whole")]


async def test_chunks_that_arrive_together_are_one_delta_and_keep_their_order(connect):
    model, _ = await connect(OpenAI)
    stream, seen = Recorder(), []
    stream.text, stream.reasoning = seen.append, lambda delta: seen.append(delta.upper())
    deltas = [{"reasoning": "a"}, {"reasoning": "b"}, {"content": "c"}, {"content": "d"}]
    with pytest.raises(Failure, match="broke"):
        model.reader(stream).feed(b"".join(map(chunk, deltas * 2)) + event({"error": "broke"}))
    assert seen == ["AB", "cd", "AB", "cd"]


def call(**fields):
    return chunk({"tool_calls": [fields]})


def block(**opening):
    return event({"type": "content_block_start", "index": 0, "content_block": opening})


def more(**delta):
    return event({"type": "content_block_delta", "index": 0, "delta": delta})


def line(**message):
    return json.dumps({"message": message}).encode() + b"\n"


PIECE = "ten bytes."
ENDLESS = {
    "text": (OpenAI, b"", lambda _: chunk({"content": PIECE})),
    "reasoning": (OpenAI, b"", lambda _: chunk({"reasoning": PIECE})),
    "arguments": (OpenAI, b"", lambda _: call(index=0, function={"arguments": PIECE})),
    "calls": (OpenAI, b"", lambda n: call(index=n, id=f"c{n}")),
    "a name": (OpenAI, b"", lambda _: call(id="c", function={"name": PIECE + str(_)})),
    "details": (OpenAI, b"", lambda _: chunk({"reasoning_details": [{}]})),
    "one detail": (
        OpenAI,
        b"",
        lambda _: chunk({"reasoning_details": [{"type": "reasoning.text", "text": PIECE}]}),
    ),
    "a line": (OpenAI, chunk({}) + b"data: ", lambda _: PIECE.encode()),
    "an event": (OpenAI, chunk({}), lambda _: b"data: 123456789\n"),
    "no event": (OpenAI, b"", lambda _: b"<p>\n</p>\n"),
    "anthropic text": (Anthropic, block(type="text"), lambda _: more(text=PIECE)),
    "anthropic thinking": (Anthropic, block(type="thinking"), lambda _: more(thinking=PIECE)),
    "anthropic signature": (Anthropic, block(type="thinking"), lambda _: more(signature=PIECE)),
    "anthropic arguments": (Anthropic, block(type="tool_use"), lambda _: more(partial_json=PIECE)),
    "anthropic blocks": (Anthropic, b"", lambda _: block(type="text")),
    "ollama text": (Ollama, b"", lambda _: line(content=PIECE)),
    "ollama thinking": (Ollama, b"", lambda _: line(thinking=PIECE)),
    "ollama calls": (Ollama, b"", lambda _: line(tool_calls=[{"function": {"name": "f"}}])),
    "ollama line": (Ollama, b"", lambda _: PIECE.encode()),
}


class Discarding(Recorder):
    def text(self, delta):
        pass

    reasoning = text


@pytest.mark.parametrize("name", ENDLESS)
async def test_an_endless_reply_in_small_pieces_is_refused_in_bounded_memory(connect, name):
    kind, opening, piece = ENDLESS[name]
    model, _ = await connect(kind, max_reply_bytes=LIMIT)
    reader, pieces = model.reader(Discarding()), [opening, *map(piece, range(50))]
    tracemalloc.start()
    try:
        with pytest.raises(Failure, match="over 50,000 bytes") as caught:
            for data in itertools.islice(
                itertools.chain(pieces, itertools.cycle(pieces[1:])), LIMIT
            ):
                if data:
                    reader.feed(data)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 2 * LIMIT and not caught.value.transient


async def test_a_reply_within_the_limit_is_whole_and_one_past_it_is_not_retried(connect):
    def reply(size):
        return [chunk({"content": "x" * size}), chunk({}, "stop"), DONE]

    model, server = await connect(
        OpenAI, reply(LIMIT - 1000), reply(LIMIT + 2), max_reply_bytes=LIMIT
    )
    assert (await ask(model)).parts == [Text("x" * (LIMIT - 1000))]
    with pytest.raises(ModelError, match="max_reply_bytes"):
        await ask(model)
    assert len(server.requests) == 2
