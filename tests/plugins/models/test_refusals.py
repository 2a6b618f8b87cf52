"""There is a way on from whatever a server refuses, even if it gives no reason."""

import asyncio
import json
import logging
from contextlib import asynccontextmanager, suppress

import pytest
from msgspec.structs import replace

from greenroom import Agent, Budget, Runtime, tool
from greenroom.actors import (
    ContextOverflow,
    Document,
    Image,
    ModelError,
    Reasoning,
    Sampling,
    Text,
    ToolCall,
)
from greenroom.plugins.loops.fitting import halved
from greenroom.plugins.models import Anthropic, OpenAI, omissions
from tests.fake_openai import Call, Fail, FakeOpenAI, Hold, event
from tests.plugins.models.asking import WEATHER, Recorder, ask, assistant, result, user

NO = Fail(400, "Bad request.")
CALL = ToolCall("get_weather", {}, "call_1")
TOOLS = [replace(WEATHER, name=f"tool_{n}") for n in range(32)]
ODD = {"type": "object", "odd": True}
CHAT = [user("a"), assistant("b"), user("c")]


@pytest.fixture
def refusing(connect):
    """Gives a model whose server refuses each request for whose JSON `is_bad` holds."""

    async def refusing(is_bad, kind=OpenAI, refusal=NO):
        model, server = await connect(kind, retries=0)
        answer = "ok" if kind is OpenAI else server.default
        server.default = lambda body: refusal if is_bad(json.dumps(body)) else answer
        return model, server

    return refusing


@asynccontextmanager
async def session_on(reply, **agent):
    async with FakeOpenAI(default=reply) as server:
        agents, plugins = [Agent(model="openai:m", **agent)], [OpenAI(base_url=server.url)]
        async with Runtime(":memory:", agents=agents, plugins=plugins) as runtime:
            yield await runtime.sessions.create(), server


async def say(session, text):
    return await (await session.send(text)).result()


def offered(body):
    return [each["function"]["name"] for each in body.get("tools", [])]


def with_odd(*places):
    return [replace(t, parameters=ODD) if n in places else t for n, t in enumerate(TOOLS)]


def image(n):
    return Image(b"picture %d" % n, "image/png")


def shown(server, files):
    return [file for file in files if file.base64() in json.dumps(server.requests[-1])]


# Settings


@pytest.mark.parametrize(("tools", "requests"), [([], 2), (TOOLS, 3)])
async def test_a_bad_setting_fails_quickly_in_the_servers_words(refusing, tools, requests):
    model, server = await refusing(lambda body: '"max_tokens": 999999' in body)
    with pytest.raises(ModelError, match=r"HTTP 400: Bad request\.$") as caught:
        await ask(model, *CHAT, tools=tools, sampling=Sampling(max_tokens=999_999))
    assert type(caught.value) is ModelError and len(server.requests) == requests
    await ask(model, *CHAT, tools=tools)
    assert len(offered(server.requests[-1])) == len(tools)


async def test_an_experiment_that_fails_in_another_way_blames_nothing(connect):
    model, server = await connect(OpenAI, NO, Fail(403, "Forbidden."))
    with pytest.raises(ModelError, match="Bad request") as caught:
        await ask(model, *CHAT, tools=TOOLS)
    assert type(caught.value) is ModelError and len(server.requests) == 2


async def test_a_refusal_that_does_not_recur_costs_nothing_of_the_history(connect):
    model, server = await connect(OpenAI, NO)
    assert (await ask(model, *CHAT)).parts == [Text("echo: c")]
    assert server.requests[-1] == server.requests[0]


# Tools


@pytest.mark.parametrize(
    ("words", "most"),
    [
        ("Bad request.", 16),
        ("Invalid schema for function 'tool_21'.", 7),
        ("tools.21.custom.input_schema: invalid", 7),
        ("tools[0].function_declarations[21].parameters: invalid", 9),
        ("Something is wrong near tool_3.", 17),
    ],
)
async def test_a_bad_tool_is_left_out_until_it_changes(refusing, caplog, words, most):
    model, server = await refusing(lambda body: '"odd"' in body, refusal=Fail(400, words))
    with caplog.at_level(logging.WARNING):
        await ask(model, tools=with_odd(21))
    assert len(server.requests) <= most
    assert len(caplog.records) == 1 and "tool_21" in str(vars(caplog.records[0]))
    server.requests.clear()
    await ask(model, tools=with_odd(21))
    await ask(model, tools=TOOLS)
    names = [each.name for each in TOOLS]
    assert [*map(offered, server.requests)] == [names[:21] + names[22:], names]


async def test_several_bad_tools_are_found_in_one_request(refusing):
    model, server = await refusing(lambda body: '"odd"' in body)
    await ask(model, tools=with_odd(0, 9, 31), tool_choice="tool_5")
    assert len(offered(server.requests[-1])) == 29


async def test_sessions_that_meet_one_bad_tool_together_look_for_it_once(refusing, caplog):
    model, server = await refusing(lambda body: '"odd"' in body)
    await asyncio.gather(*[ask(model, tools=with_odd(21)) for _ in range(10)])
    assert len(caplog.records) == 1 and len(server.requests) <= 15 + 9 * 4


async def test_experiments_are_bounded_and_the_next_turn_goes_on_from_them(refusing):
    model, server = await refusing(lambda body: '"odd"' in body)
    tools = with_odd(*range(0, 20, 2))
    with pytest.raises(ModelError, match="Bad request"):
        await ask(model, tools=tools)
    assert len(server.requests) == 65
    await ask(model, tools=tools)
    assert offered(server.requests[-1]) == [each.name for each in TOOLS[1:20:2] + TOOLS[20:]]


@pytest.mark.parametrize(
    ("is_bad", "choice"),
    [
        (lambda body: body.count('"parameters"') > 20, "auto"),
        (lambda body: '"tools"' in body, "auto"),
        (lambda body: '"odd"' in body, "tool_7"),
    ],
    ids=["too many", "any tool", "the forced tool"],
)
async def test_tools_that_the_turn_cannot_do_without_fail_it(refusing, is_bad, choice):
    model, server = await refusing(is_bad)
    with pytest.raises(ModelError, match="Bad request"):
        await ask(model, tools=with_odd(7), tool_choice=choice)
    assert len(server.requests) < 15


# Files


@pytest.mark.parametrize("refusal", [NO, Fail(413), Fail(422), Fail(500, "cannot load image")])
async def test_only_the_bad_file_is_left_out_and_only_once_looked_for(refusing, refusal):
    files = [image(n) for n in range(20)]
    model, server = await refusing(lambda body: files[3].base64() in body, refusal=refusal)
    history = [each for file in files for each in (user("See.", file), assistant("So."))]
    await ask(model, *history, user("And?"))
    assert shown(server, files) == files[:3] + files[4:]
    server.requests.clear()
    await ask(model, *history, user("And then?"))
    assert len(server.requests) == 1


async def test_a_file_that_one_message_lost_is_tried_again_in_another(refusing):
    broken = [image(0).base64()]
    model, server = await refusing(lambda body: any(each in body for each in broken))
    await ask(model, replace(user("See.", image(0)), id="m1"))
    broken.clear()
    await ask(model, replace(user("See.", image(0)), id="m2"))
    assert shown(server, [image(0)])


async def test_a_server_without_pdfs_gets_notes_for_a_while_and_still_gets_images(refusing):
    model, server = await refusing(lambda body: "application/pdf" in body, Anthropic)
    pdfs = [Document(b"%%PDF-%d" % n, "application/pdf", f"{n}.pdf") for n in range(3)]
    await ask(model, user("Read.", pdfs[0], image(0)))
    assert "0.pdf" in json.dumps(server.requests[-1]) and shown(server, [image(0)])
    server.requests.clear()
    await ask(model, user("Read.", pdfs[1]))
    assert len(server.requests) == 1
    model._refusals.omissions._kinds_until[Document] -= omissions._KIND_SECONDS
    await ask(model, user("Read.", *pdfs))
    assert all(pdf.base64() in json.dumps(server.requests[1]) for pdf in pdfs)


async def test_of_too_many_images_the_oldest_are_left_out(refusing):
    model, server = await refusing(lambda body: body.count("data:image") > 5)
    await ask(model, user("See.", *(files := [image(n) for n in range(8)])))
    assert shown(server, files) == files[4:]


async def test_an_image_that_is_refused_only_in_a_result_is_left_out(refusing):
    def is_bad(body):
        return "tool_result" in body and image(1).base64() in body

    model, server = await refusing(is_bad, Anthropic, Fail(400, "No image is allowed here."))
    history = [user("a", image(0)), assistant(CALL), result(CALL, "r", image(1))]
    await ask(model, *history, tools=[WEATHER])
    assert shown(server, [image(0), image(1)]) == [image(0)]


# Text


async def test_a_refused_message_fails_its_own_turn_and_no_other():
    def reply(body):
        return NO if "forbidden" in json.dumps(body) else "ok"

    async with session_on(reply) as (session, server):
        await say(session, "Remember the parcel.")
        refused = await say(session, "word " * 3000 + "forbidden")
        server.requests.clear()
        assert (await say(session, "Never mind.")).text == "ok"
    assert refused.status == "failed" and "Bad request" in refused.error
    [body] = server.requests
    first, _, left_out, _ = (message["content"] for message in body["messages"])
    assert first == "Remember the parcel." and "left out" in left_out


async def test_an_old_refused_message_is_found_again_after_a_restart(refusing):
    model, server = await refusing(lambda body: "forbidden" in body)
    await ask(model, user("forbidden"), *CHAT)
    assert [each["content"] for each in server.requests[-1]["messages"][1:]] == ["a", "b", "c"]


async def test_a_refused_result_is_left_out_and_the_experiments_are_counted_but_not_shown():
    @tool
    async def page() -> str:
        return "word " * 2000 + "forbidden"

    answered = []

    def reply(body):
        if "forbidden" in json.dumps(body):
            return NO
        answered.append(last := body["messages"][-1]["content"])
        return Call("page") if last == "Read." else "Sorry." if "left out" in last else "OK"

    async with session_on(reply, tools=[page]) as (session, _):
        turn = await session.send("Read.")
        deltas = [each.data.text async for each in turn.events() if each.topic == "turn.delta"]
        outcome, stored = await turn.result(), await session.messages()
    assert outcome.text == "".join(deltas) == "Sorry." and "forbidden" in stored[2].text
    assert len(answered) > 2 and outcome.usage.total_tokens == 15 * len(answered)
    assert stored[-1].usage.total_tokens == 15


async def test_experiments_stop_once_the_budget_is_spent():
    answered = []

    def reply(body):
        if "forbidden" in json.dumps(body):
            return NO
        answered.append(body)
        return "OK"

    async with session_on(reply, budget=Budget(tokens=40)) as (session, _):
        await say(session, "Remember the parcel.")
        answered.clear()
        outcome = await say(session, "word " * 30_000 + "forbidden")
    assert (outcome.reason, outcome.usage.total_tokens, len(answered)) == ("budget", 45, 3)


async def test_an_experiment_hangs_up_on_a_long_answer_and_estimates_it(connect):
    model, _ = await connect(OpenAI, NO, ["word " * 100, hold := Hold()], NO)
    with pytest.raises(ModelError, match="Bad request"):
        await ask(model, tools=[WEATHER], stream=(stream := Recorder()))
    await hold.abandoned()
    assert stream.last_usage.estimated and stream.last_usage.completion_tokens == 125
    assert (stream.deltas, stream.resets) == ([], 1)


# The history


async def test_refused_reasoning_is_left_out_before_anything_is_compacted(refusing):
    model, server = await refusing(lambda body: "stale" in body, Anthropic)
    old = assistant(Reasoning("", {"signature": "stale"}), "b", model=model.name)
    new = assistant(Reasoning("", {"signature": "fresh"}), "d", model=model.name)
    await ask(model, user("a"), old, user("c"))
    server.requests.clear()
    await ask(model, user("a"), old, user("c"), new, user("e"))
    assert len(server.requests) == 1 and "fresh" in json.dumps(server.requests)


@pytest.mark.parametrize(
    "refusal", [NO, event({"error": {"type": "invalid_request_error", "message": "Bad request."}})]
)
@pytest.mark.parametrize(
    ("history", "next_time"),
    [
        ([user("word " * 2000), assistant("word " * 2000), user("And?")], 4),
        ([user("a"), assistant(CALL), result(CALL, "word " * 20_000)], 2),
        ([user("word " * 20_000)], 3),
    ],
    ids=["history", "result", "message"],
)
async def test_too_much_is_an_overflow_in_any_words_and_is_soon_found_again(
    refusing, history, next_time, refusal
):
    model, server = await refusing(lambda body: len(body) > 15_000, refusal=refusal)
    for most in (8, next_time):
        server.requests.clear()
        with pytest.raises(ContextOverflow, match="Bad request"):
            await ask(model, *history)
        assert len(server.requests) <= most


async def test_a_session_outlives_overflows_in_unknown_words():
    def reply(body):
        return NO if len(json.dumps(body["messages"])) > 3000 else "ok"

    async with session_on(reply) as (session, _):
        assert [(await say(session, "word " * 120)).text for _ in range(12)] == ["ok"] * 12


async def test_a_refusal_that_does_not_recur_costs_no_reasoning(connect):
    model, server = await connect(Anthropic, NO)
    old = assistant(Reasoning("", {"signature": "signed"}), "b", model=model.name)
    await ask(model, user("a"), old, user("c"))
    assert server.requests[-1] == server.requests[0]


async def test_a_refused_result_stays_out_when_it_is_cut(refusing):
    model, server = await refusing(lambda body: "forbidden" in body)
    text = "word " * 2000 + "forbidden"
    history = [user("a"), assistant(CALL), replace(result(CALL, text), id="m3")]
    await ask(model, *history)
    server.requests.clear()
    await ask(model, *halved(history), assistant("b"), user("c"))
    assert len(server.requests) == 1


async def test_a_summary_of_refused_text_pays_for_little_more_than_one_reading():
    accepted = []

    def reply(body):
        if "forbidden" in (sent := json.dumps(body)):
            return NO
        accepted.append(len(sent))
        return "so far"

    async with session_on(reply) as (session, server):
        await session.add_message("user", text := "word " * 19_000 + "forbidden" + " word" * 9000)
        assert "so far" in (await session.compact()).text
    assert len(server.requests) < 50 and sum(accepted) < 1.3 * len(text)


# Other sessions


async def test_a_short_run_of_refusals_costs_no_tool(connect):
    model, server = await connect(OpenAI, NO, NO)
    with suppress(ModelError):
        await ask(model, tools=[WEATHER])
    await ask(model, tools=[WEATHER])
    assert offered(server.requests[-1]) == [WEATHER.name]


async def test_a_tool_that_clashes_with_one_turns_settings_stays_for_the_others(refusing):
    model, server = await refusing(lambda body: body.count('"tool_3"') > 1)
    again = Sampling(extra={"tools": [{"type": "function", "function": {"name": "tool_3"}}]})
    with pytest.raises(ModelError, match="Bad request"):
        await ask(model, tools=TOOLS, sampling=again)
    await ask(model, tools=TOOLS)
    assert len(offered(server.requests[-1])) == len(TOOLS)


async def test_images_that_clash_with_one_turns_settings_stay_for_the_others(refusing):
    model, server = await refusing(lambda body: "text-only" in body and "data:image" in body)
    await ask(model, user("See.", image(0)), sampling=Sampling(extra={"route": "text-only"}))
    await ask(model, user("See.", image(1)))
    assert shown(server, [image(1)])


async def test_one_odd_history_does_not_make_anothers_refused_message_an_overflow(refusing):
    model, _ = await refusing(lambda body: "forbidden" in body)
    with pytest.raises(ContextOverflow):
        await ask(model, user("word " * 2000), assistant("forbidden"), user("And?"))
    with pytest.raises(ModelError) as caught:
        await ask(model, user("word " * 3000), assistant("So."), user("forbidden"))
    assert type(caught.value) is ModelError
