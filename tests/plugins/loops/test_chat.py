"""The chat loop: whatever a model refuses there is a way on, and its answers are read rightly."""

import asyncio

import msgspec
import pytest

from greenroom import ContextOverflow, Document, ModelError, Sampling, ToolCall, tool
from greenroom.actors import estimate_tokens
from greenroom.testing import FunctionModel
from tests.scripting import Script, say, texts


def with_window(tokens, answer, *, known=False):
    def within(messages):
        if sum(map(estimate_tokens, messages)) > tokens:
            raise ContextOverflow("too long")
        return answer(messages)

    return FunctionModel(within, context_window=tokens if known else None)


async def test_results_go_back_in_the_order_of_their_calls(host):
    last_is_done = asyncio.Event()

    async def look(city: str) -> str:
        if city == "Oslo":
            await last_is_done.wait()
            await asyncio.sleep(0.01)
        last_is_done.set()
        return city

    calls = [ToolCall("look", {"city": city}) for city in ("Oslo", "Cairo")]
    session = await host.session(calls, tools=[look])
    await say(session), await say(session)
    assert (await texts(session))[2:4] == ["Cairo", "Oslo"]
    for sent in host.model.seen[1:]:
        assert [message.text for message in sent[2:4]] == ["Oslo", "Cairo"]


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("calls", [1, 4])
async def test_results_larger_than_the_window_are_cut_for_the_request_alone(host, known, calls):
    page, seen = "first " + "row " * 10_000 + "last", []

    def answer(messages):
        seen.append(messages)
        return [ToolCall("page", {"n": n}) for n in range(calls)] if len(seen) == 1 else "ok"

    session = await host.session(
        model=with_window(3000, answer, known=known),
        small_model=FunctionModel(lambda _: "so far"),
        tools=[tool(name="page")(lambda n: page)],
    )
    assert (await say(session)).text == "ok"
    cut = seen[-1][-1].text
    assert cut.startswith("first") and cut.endswith("last") and "characters left out" in cut
    assert (await session.messages())[2].text == page
    assert (await say(session)).text == "ok"


@pytest.mark.parametrize(
    "data, note",
    [("é ".encode() * 50_000, b"left out]"), (b"%PDF-" + b"0" * 10**6, b"too large")],
    ids=["text", "pdf"],
)
async def test_a_document_larger_than_the_window_is_cut_or_noted(host, data, note):
    model = with_window(3000, lambda messages: str(note in messages[-1].documents[0].data))
    session = await host.session(model=model)
    assert (await say(session, documents=[Document.from_bytes(data)])).text == "True"


async def test_a_summary_is_told_which_documents_are_pdfs(host):
    echo = FunctionModel(lambda messages: messages[-1].text)
    session = await host.session(model=FunctionModel(lambda _: "ok"), small_model=echo)
    files = [Document(b"", "text/plain", "empty"), Document(b"%PDF-", "application/pdf", "scan")]
    await say(session, documents=files)
    assert "attaches empty: \nattaches scan: (a PDF)" in (await session.compact()).text


async def test_a_users_own_message_is_never_cut_and_the_next_turn_goes_on(host):
    session = await host.session(model=with_window(3000, lambda _: "ok"))
    assert (await say(session, "word " * 10_000)).error == "too long"
    assert (await say(session)).text == "ok"


@pytest.mark.parametrize("refusal", [ModelError("filtered"), ContextOverflow("?"), ""])
async def test_compaction_leaves_out_only_the_part_that_the_model_refuses(host, refusal):
    read = []

    def summarise(messages):
        if "POISON" not in (text := messages[-1].text):
            read.append(text)
            return "so far"
        if refusal:
            raise refusal
        return refusal

    session = await host.session(small_model=FunctionModel(summarise))
    for text in ("early " * 5000, "POISON", "late " * 5000):
        await session.add_message("user", text)
    assert "so far\n\n(Part of the conversation is missing" in (await session.compact()).text
    assert "".join(read).count("early") > 4800 < "".join(read).count("late")
    assert len(read) < 40


async def test_compaction_reads_on_to_the_end_however_often_it_is_refused(host):
    read = []

    def summarise(messages):
        if "POISON" in (text := messages[-1].text):
            raise ModelError("filtered")
        read.append(text)
        return "so far"

    session = await host.session(small_model=FunctionModel(summarise))
    await session.add_message("user", ("POISON " + "early " * 200) * 30)
    await session.add_message("user", "late " * 10_000)
    await session.compact()
    assert "".join(read).count("late") > 9000


async def test_compaction_shrinks_a_history_of_which_the_model_reads_nothing(host):
    def summarise(messages):
        if "no" in messages[-1].text:
            raise ModelError("filtered")
        return "hello"

    session = await host.session(small_model=FunctionModel(summarise))
    await session.add_message("user", "no " * 100_000)
    assert len((await session.compact()).text) < 200


async def test_compaction_shrinks_though_the_summary_is_longer_than_the_history(host):
    session = await host.session(small_model=Script("long " * 10_000))
    await session.add_message("user", "word " * 2000)
    assert len((await session.compact()).text) < 6000


async def test_one_chance_failure_loses_no_part_of_a_summary(host):
    session = await host.session(small_model=Script(ModelError("HTTP 500"), "probe", "all of it"))
    await say(session)
    assert (await session.compact()).text.endswith("\n\nall of it")


@pytest.mark.parametrize("window", [{"context_messages": 4}, {"context_tokens": 40}, {}])
async def test_an_opening_system_message_outlasts_windows_and_compactions(host, window):
    session = await host.session(small_model=FunctionModel(lambda _: "so far"), **window)
    await session.add_message("system", "Answer in French.")
    for _ in range(3):
        for _ in range(40):
            await say(session)
        session = await host.restart()
        await say(session)
        assert host.model.seen[-1][0].text.count("Answer in French.") == 1
        await session.compact()


def test_a_stop_sequence_given_as_text_is_one_sequence():
    assert Sampling(stop="END") == Sampling(stop=("END",))


class Verdict(msgspec.Struct):
    refund: bool = False


@pytest.mark.parametrize(
    "answer",
    [
        '```json\n{"refund": true}\n```',
        '```JSON\n{"refund": true}',
        'My decision:\n```json\n{"refund": true}\n```\nAsk me {anything}.',
        'My decision: {"refund": true}',
        'My decision:\n{"refund": true}\nThat is all.',
    ],
)
async def test_the_only_json_in_an_answer_is_its_output(host, answer):
    session = await host.session(answer, output=Verdict)
    assert (await say(session)).output == Verdict(True)


@pytest.mark.parametrize(
    "answer",
    [
        'Either {"refund": false} or {"refund": true}',
        '```json\n{"refund": false}\n```\nor\n```json\n{"refund": true}\n```',
        'I cannot answer {"refund": false} without the order.',
        '{"refund": true, "why": {"a": 1}',
    ],
)
async def test_an_answer_that_would_need_a_guess_is_asked_for_again(host, answer):
    session = await host.session(answer, '{"refund": true}', output=Verdict)
    assert (await say(session)).output == Verdict(True)
    assert len(host.model.seen) == 2
