"""Windows, compaction and status."""

import pytest

from greenroom import ContextOverflow, ModelError, ToolCall, TurnOptions, Usage, tool
from greenroom.actors import estimate_tokens
from greenroom.testing import FunctionModel
from tests.scripting import Script, say, texts


async def test_a_window_by_tokens_keeps_the_newest_rounds(host):
    session = await host.session(context_tokens=300)
    for number in range(10):
        await say(session, f"{number} " + "word " * 50)
    sent = host.model.seen[-1]
    assert 200 < sum(map(estimate_tokens, sent)) <= 300
    assert (sent[0].role, sent[-1].text[0]) == ("user", "9")


async def test_compaction_on_demand_outlives_a_restart_and_keeps_the_history(host):
    session = await host.session(small_model=Script("They said hello.", usage=Usage(8, 2, 0.1)))
    assert await session.compact() is None
    await say(session, "hello")
    summary = await session.compact()
    assert await session.compact() is None
    session = await host.restart()
    await say(session, "next")
    assert [message.text for message in host.model.seen[-1]] == [summary.text, "next"]
    assert "They said hello." in summary.text
    assert await texts(session) == ["hello", "done", "next", "done"]
    info = await session.info()
    assert (info.summary_message_id, info.cost) == (summary.id, 0.1)
    await say(await session.fork(), "forked")
    assert host.model.seen[-1][0].text == summary.text


@pytest.mark.parametrize("window_is_known", [True, False])
async def test_one_long_tool_loop_is_compacted_near_the_limit_or_on_overflow(host, window_is_known):
    steps, overflows = iter(range(20)), []

    def answer(messages):
        assert [c.id for m in messages for c in m.tool_calls] == [
            m.call_id for m in messages if m.call_id
        ]
        if sum(map(estimate_tokens, messages)) > 1000:
            overflows.append(1)
            raise ContextOverflow("too long")
        return ToolCall("page", {"n": n}) if (n := next(steps, None)) is not None else "done"

    model = FunctionModel(answer, context_window=1000 if window_is_known else None)
    page = tool(name="page")(lambda n: "text " * 60)
    session = await host.session(
        model=model, small_model=FunctionModel(lambda _: "so far"), tools=[page]
    )
    assert (await say(session)).text == "done"
    assert (await session.info()).summary_message_id
    assert bool(overflows) is not window_is_known


async def test_an_overflow_that_compaction_cannot_cure_fails_the_turn(host):
    session = await host.session("ok", *[ContextOverflow("too long")] * 9, small_model=Script())
    await say(session)
    result = await say(session)
    assert (result.status, result.error, len(host.model.seen)) == ("failed", "too long", 3)


async def test_a_transcript_too_long_for_the_small_model_is_read_in_pieces(host):
    small = Script("first half", "both halves", context_window=1000)
    session = await host.session(small_model=small)
    await session.add_message("user", "word " * 500)
    assert (await session.compact()).text.endswith("both halves")
    assert "first half" in small.seen[1][-1].text


async def test_a_failed_compaction_changes_nothing(host):
    session = await host.session(small_model=Script(*[ModelError("down")] * 9))
    await say(session, "hello")
    with pytest.raises(ModelError):
        await session.compact()
    await say(session)
    assert host.model.seen[-1][0].text == "hello"


@pytest.mark.parametrize("size", [8_000, 1_000_000])
@pytest.mark.parametrize(("percent", "level"), [(10, "ok"), (75, "warning"), (95, "critical")])
async def test_status_levels_suit_any_window(host, size, percent, level):
    used = size * percent // 100
    session = await host.session(
        model=Script(usage=Usage(used - 1, 1), context_window=size, name="p:m:1")
    )
    await say(session)
    status = await session.status()
    assert (status.tokens_used, status.tokens_max, status.percent, status.level) == (
        used,
        size,
        percent,
        level,
    )
    assert (status.state, status.provider, status.model, status.turn_count) == (
        "idle",
        "p",
        "m:1",
        1,
    )


async def test_a_turns_model_wins_over_the_sessions_and_that_over_the_agents(host):
    session = await host.session(small_model=Script(name="test:small"))
    await say(session)
    await session.update(models={"large": "offline"})
    await say(session)
    await say(session, options=TurnOptions(model="small"))
    written = [message.model for message in await session.messages() if message.model]
    assert written == ["test:function", "offline", "test:small"]
