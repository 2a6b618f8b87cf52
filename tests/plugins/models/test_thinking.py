"""`<think>` tags in an answer's text."""

import msgspec
import pytest

from greenroom import Agent, Runtime
from greenroom.actors import ModelReply, Reasoning, Text, ToolCall
from greenroom.plugins.models import Anthropic, Ollama, OpenAI
from greenroom.plugins.models.thinking import InlineThinking
from tests.fake_openai import DONE, Drop, FakeOpenAI, chunk
from tests.plugins.models.asking import WEATHER, Recorder, anthropic_reply, ask, ollama_reply

THINKING = {
    "<think>\nA short name.\n</think>\n\nLate parcel": ("A short name.", "Late parcel"),
    "\n <think>hm</think>ok": ("hm", "ok"),
    "<think> So it is. </think> Yes.": ("So it is.", "Yes."),
    "<think>\n\n</think>\n\nNo thought.": ("", "No thought."),
    "<think>Is `</think>` a tag?</think>Yes, </think> is.": (
        "Is `</think>` a tag?",
        "Yes, </think> is.",
    ),
    "<think>\nIt never ends": ("It never ends", ""),
}
UNOPENED = {
    "They want a name.\n</think>\n\nLate parcel": ("They want a name.", "Late parcel"),
    'So "a" it is.</think>{"a": 1}': ('So "a" it is.', '{"a": 1}'),
}
TALK = [
    "Models write <think>\nlike this\n</think> first.",
    "<think> and </think> enclose the reasoning.",
    "<think>-tags are common.",
    "End it with </think> or `</think>`.",
    "It ends so:\n```\n</think>\n```",
    'Split at "\\n</think>" first.',
    '{"template": "a\\n</think>"}',
    "<thin",
    "<b>Bold</b>",
]


async def read(reader, text, size, truncated=False):
    """The parts of the reply, and the reasoning and the text that were streamed."""

    async def write(request, stream):
        for start in range(0, len(text), size):
            stream.text(text[start : start + size])
        return ModelReply([Text(text)], truncated)

    reply = await reader.ask(write, None, stream := Recorder())
    return reply.parts, "".join(stream.thoughts).strip(), "".join(stream.deltas)


def parts(thought, answer):
    return [part for part in (Reasoning(thought), Text(answer)) if part.text]


@pytest.mark.parametrize("text", THINKING)
async def test_thinking_is_reasoning_wherever_the_deltas_are_cut(text):
    for size in range(1, len(text) + 1):
        assert await read(InlineThinking(), text, size) == (parts(*THINKING[text]), *THINKING[text])


@pytest.mark.parametrize("text", UNOPENED)
async def test_a_lone_closing_tag_ends_thinking_and_later_replies_stream_as_such(text):
    reader, expected = InlineThinking(), UNOPENED[text]
    assert (await read(reader, text, 3))[0] == parts(*expected)
    for size in range(1, len(text) + 1):
        assert await read(reader, text, size) == (parts(*expected), *expected)
    assert await read(reader, "Cut short", 3, True) == (parts("Cut short", ""), "Cut short", "")
    assert await read(reader, '{"a": 12345}', 3) == (parts("", '{"a": 12345}'), "", '{"a": 12345}')


async def test_a_model_that_stops_thinking_loses_no_answer():
    reader, plain = InlineThinking(), "An answer with no thought before it."
    await read(reader, "Hm.\n</think>Yes.", 3)
    assert (await read(reader, plain, 3))[::2] == ([Text(plain)], plain)
    assert await read(reader, plain, 3) == ([Text(plain)], "", plain)


@pytest.mark.parametrize("text", TALK)
async def test_an_answer_that_talks_about_the_tags_stays_whole(text):
    for size in range(1, len(text) + 1):
        assert (await read(InlineThinking(), text, size))[::2] == ([Text(text)], text)


@pytest.mark.parametrize(
    ("kind", "wire"), [(OpenAI, str), (Anthropic, anthropic_reply), (Ollama, ollama_reply)]
)
async def test_it_is_read_in_every_format(connect, kind, wire):
    model, _ = await connect(kind, wire("<think>hm</think>ok"))
    assert (await ask(model)).parts == parts("hm", "ok")


async def test_a_closing_tag_is_text_if_the_server_gave_the_reasoning_itself(connect):
    deltas = chunk({"reasoning": "hm"}) + chunk({"content": "It is\n</think>"}, "stop") + DONE
    model, _ = await connect(OpenAI, deltas)
    assert (await ask(model)).parts[1:] == [Text("It is\n</think>")]


async def test_a_retry_forgets_the_open_tag(connect):
    model, _ = await connect(OpenAI, ["<think>\nA thought that breaks off", Drop()], "ok")
    assert (await ask(model, stream=(stream := Recorder()))).parts == [Text("ok")]
    assert (stream.thoughts, stream.deltas) == ([], ["ok"])


@pytest.mark.parametrize("opening", ["<think>", ""])
async def test_a_call_that_the_model_only_thinks_about_is_not_made(connect, opening):
    call = '<tool_call>{"name": "get_weather", "arguments": {"city": "%s"}}</tool_call>'
    written = f"{opening}Maybe {call % 'Rome'}\n</think>\n{call % 'Oslo'}"
    model, _ = await connect(OpenAI, written, prompted_tools=True)
    thought, made = (await ask(model, tools=[WEATHER])).parts
    assert "Rome" in thought.text and made == ToolCall("get_weather", {"city": "Oslo"})


async def test_thinking_is_no_part_of_an_agents_output():
    class Sum(msgspec.Struct):
        total: int

    async with FakeOpenAI(["<thi", 'nk>Not {"total": 3}.</th', 'ink>{"total": 2}']) as server:
        agents, plugins = [Agent(model="openai:m", output=Sum)], [OpenAI(base_url=server.url)]
        async with Runtime(":memory:", agents=agents, plugins=plugins) as runtime:
            result = await (await (await runtime.sessions.create()).send("1 + 1")).result()
    assert result.output == Sum(2) and len(server.requests) == 1
