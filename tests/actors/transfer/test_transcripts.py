"""What holds for the transcripts of every program."""

from functools import partial

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from greenroom import Agent, InvalidArgument, LimitExceeded, Limits, Runtime, tool
from greenroom.plugins.models import Anthropic, Ollama, OpenAI
from tests.fake_openai import FakeOpenAI, history_fault
from tests.plugins.models.asking import anthropic_fault, anthropic_reply, ollama_reply
from tests.plugins.models.responses_wire import responses_fault, responses_reply

from .transcripts import (
    CLAUDE_CODE,
    CODEX,
    check_refused_by_line_or_paired,
    items,
    jsonl,
    left_out,
    outline,
    said,
    user,
)

both = pytest.mark.parametrize("lines", [CLAUDE_CODE, CODEX], ids=["claude code", "codex"])


@tool
async def look() -> str:
    """Look."""
    return "nothing"


@both
@pytest.mark.parametrize(
    ("provider", "model", "rules"),
    [
        (OpenAI, "openai:gpt-x", {"default": "fine"}),
        (
            Anthropic,
            "anthropic:claude-x",
            {"default": anthropic_reply("fine"), "check": anthropic_fault},
        ),
        (
            partial(OpenAI, api="responses"),
            "openai:gpt-x",
            {"default": responses_reply("fine"), "check": responses_fault},
        ),
        (
            Ollama,
            "ollama:m",
            {
                "default": ollama_reply("fine"),
                "check": lambda body: "messages" in body and history_fault(body),
            },
        ),
    ],
)
async def test_every_provider_accepts_the_history(lines, provider, model, rules):
    async with FakeOpenAI(**rules) as server:
        plugins = [provider(base_url=server.url, api_key="none", retries=0)]
        agents = [Agent(model=model, tools=[look])]
        async with Runtime(":memory:", agents=agents, plugins=plugins) as runtime:
            session = await runtime.sessions.import_text(jsonl(*lines))
            assert (await (await session.send("Go on")).result()).text == "fine"
    assert server.refused == []


@both
@pytest.mark.parametrize("torn", [b'{"type": "us', b'{"message":', b'{"text": "\xe6\x97', b"\0\0"])
async def test_a_torn_line_is_counted_and_costs_nothing_else(sessions, lines, torn):
    whole = await sessions.import_text(jsonl(*lines))
    head, tail = jsonl(*lines[:8]).encode(), jsonl(*lines[8:]).encode()
    at_the_end, within = head + tail + torn, head + torn + b"\n" + tail
    # NULs at the end are padding, and half a character before the end is no UTF-8.
    for content in [at_the_end] * (torn != b"\0\0") + [within] * torn.isascii():
        session = await sessions.import_text(content)
        assert await outline(session) == await outline(whole)
        assert await left_out(session) == await left_out(whole) | {"torn line": 1}


@both
async def test_a_file_that_is_not_a_transcript_after_all_is_refused(sessions, lines):
    for rest, place in (("Dear diary", 1), ("{oops\n" * 200, 101), ("7", 1)):
        with pytest.raises(InvalidArgument, match=f"line {len(lines) + place}: it is not"):
            await sessions.import_text(jsonl(*lines) + rest)
    assert await sessions.list() == []


@pytest.mark.parametrize(
    "lines",
    [
        [user("a", None, toolUseResult="x" * 99_000), user("b", "a", "x" * 1001)],
        items(said("user", "a"), said("user", "x" * 1001)),
    ],
    ids=["claude code", "codex"],
)
async def test_the_limits_hold_for_what_is_kept(lines):
    limits = Limits(message_bytes=1000, metadata_bytes=1000)
    async with Runtime(":memory:", limits=limits) as runtime:
        with pytest.raises(LimitExceeded, match="line 2: the message"):
            await runtime.sessions.import_text(jsonl(*lines))


BARE_ITEMS = [each["payload"] for each in CODEX if each["type"] == "response_item"]
ODD = st.sampled_from([None, True, 1, "", "a", "\ud83d", [], {}, [[]], [{}], {"type": []}])


@st.composite
def damaged(draw, value):
    if isinstance(value, (dict, list)) and value and draw(st.integers(0, 3)):
        key = draw(st.sampled_from(list(value if isinstance(value, dict) else range(len(value)))))
        value = value.copy()
        value[key] = draw(damaged(value[key]))
        return value
    return draw(ODD)


@st.composite
def transcripts(draw):
    lines = list(draw(st.sampled_from([CLAUDE_CODE, CODEX, BARE_ITEMS])))
    for place in draw(st.lists(st.integers(0, len(lines) - 1), max_size=3)):
        lines[place] = draw(damaged(lines[place]))
    return (
        draw(st.permutations(lines))[: draw(st.integers(1, 30))] if draw(st.booleans()) else lines
    )


@pytest.mark.slow
@settings(max_examples=500, deadline=None, suppress_health_check=list(HealthCheck))
@given(transcripts())
async def test_a_damaged_transcript_is_refused_by_line_or_gives_a_paired_history(lines):
    await check_refused_by_line_or_paired(lines)
