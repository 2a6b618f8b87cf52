import base64
import json
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from greenroom import (
    Agent,
    AgentNotFound,
    Document,
    Image,
    InvalidArgument,
    LimitExceeded,
    Limits,
    Runtime,
    SessionExists,
    Todo,
    tool,
)
from greenroom.plugins.models import OpenAI
from greenroom.testing import FunctionModel
from tests.fake_openai import FakeOpenAI

from .transcripts import check_refused_by_line_or_paired, exchanges, jsonl

CHAT = [{"role": "user", "content": "Où ça? 日本\u2028語"}, {"role": "assistant", "content": "Ici"}]


@tool
async def add(a: int, b: int) -> int:
    """Add."""
    return a + b


@tool(approval=True)
async def refund() -> str:
    """Refund."""
    return "refunded"


AGENTS = [Agent(model="offline", tools=[add, refund]), Agent(name="other", model="offline")]


@pytest.fixture
async def sessions():
    async with Runtime(":memory:", agents=AGENTS) as runtime:
        yield runtime.sessions


def calling(*calls):
    listed = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": "{}"}}
        for call_id, name in calls
    ]
    return {"role": "assistant", "content": None, "tool_calls": listed}


def result(call_id, content, **more):
    return {"role": "tool", "tool_call_id": call_id, "content": content, **more}


async def exported(session):
    return "".join([chunk async for chunk in session.export()])


async def said(session):
    return [(message.role, message.text) for message in await session.messages()]


# Our own files


async def test_an_export_comes_back_with_its_record(sessions):
    original = await sessions.create(title="Sums", metadata={"user": 7})
    turn = await original.send('!add {"a": 1, "b": 2}', images=[Image(b"\x89\0", "image/png")])
    await turn.result()
    await original.add_message("system", "note", {"by": "app"})
    await original.update(title="More sums", todos=[Todo("add")], models={"small": "offline"})
    await original.remember("kept", [1])
    await original.remember("gone", 2)
    await original.forget("gone")

    copy = await sessions.import_text(await exported(original))

    assert await said(copy) == await said(original)
    assert await exchanges(copy) == [("add", "ok", "3")]
    for old, new in zip(await original.messages(), await copy.messages(), strict=True):
        assert (old.at, old.model, old.images) == (new.at, new.model, new.images)
        assert old.metadata == new.metadata
    before, after = await original.info(), await copy.info()
    for field in ("title", "metadata", "todos", "models", "usage", "message_count"):
        assert getattr(after, field) == getattr(before, field)
    assert await copy.memories() == await original.memories()


async def test_the_topics_of_plugins_come_back(sessions):
    original = await sessions.create()
    await original.record("billing.charged", {"cents": 5})

    copy = await sessions.import_text(await exported(original))

    last = json.loads((await exported(copy)).splitlines()[-1])
    assert (last["topic"], last["data"]) == ("billing.charged", {"cents": 5})


async def test_live_work_is_left_behind(sessions):
    original = await sessions.create()
    await original.send("later", at=timedelta(hours=1))
    async for event in (await original.send("!refund", key="k")).events():
        if event.topic == "approval.requested":
            break
    await original.send("queued")

    copy = await sessions.import_text(await exported(original))

    status = await copy.status()
    assert (status.state, status.queued_inputs) == ("idle", 0)
    assert await copy.approvals() == await copy.timers() == []
    assert [outcome for _, outcome, _ in await exchanges(copy)] == ["unknown"]
    assert (await (await copy.send("new", key="k")).result()).status == "completed"


async def test_a_summary_still_stands_for_what_it_summarised():
    prompts = []
    model = FunctionModel(lambda messages: prompts.append([m.text for m in messages]) or "gist")
    async with Runtime(":memory:", agents=[Agent(model=model)]) as runtime:
        original = await runtime.sessions.import_text(
            jsonl(CHAT[0], calling(("a", "add")), result("a", "3"))
        )
        await original.compact()
        copy = await runtime.sessions.import_text(await exported(original))
        for session in (original, copy):
            await (await session.send("next")).result()
    assert prompts[-1] == prompts[-2]
    assert len(prompts[-1]) == 2


async def test_a_sessions_own_file_is_read_and_its_checksums_are_checked(tmp_path, sessions):
    async with Runtime(tmp_path) as runtime:
        await (await runtime.sessions.create(title="Raw")).add_message("user", "héllo")
    [file] = (tmp_path / "sessions").rglob("*.jsonl")

    assert await said(await sessions.import_file(file)) == [("user", "héllo")]
    with pytest.raises(InvalidArgument, match="line 2: its checksum does not match"):
        await sessions.import_text(file.read_bytes().replace(b"llo", b"LLO"))


async def test_an_import_survives_a_restart(tmp_path):
    async with Runtime(tmp_path) as runtime:
        await runtime.sessions.import_text(jsonl(*CHAT), id="a")
    async with Runtime(tmp_path) as runtime:
        assert [info.id for info in await runtime.sessions.search("ici")] == ["a"]


async def test_the_agent_is_the_one_given_or_the_saved_one_or_the_default(sessions):
    text = await exported(await sessions.create(agent="other"))

    async def agent_of(text, **options):
        return (await (await sessions.import_text(text, **options)).info()).agent

    assert await agent_of(text) == "other"
    assert await agent_of(text, agent=AGENTS[0]) == "default"
    assert await agent_of(text.replace("other", "gone")) == "default"
    with pytest.raises(AgentNotFound):
        await agent_of(text, agent="gone")


async def test_an_import_never_replaces_a_session(sessions):
    session = await sessions.import_text(jsonl(CHAT[1]), id="a", title="Mine")
    with pytest.raises(SessionExists):
        await sessions.import_text(jsonl(*CHAT), id="a")
    assert await said(session) == [("assistant", "Ici")]
    assert (await session.info()).title == "Mine"


# Files as people save them


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        jsonl(*CHAT).strip(),
        jsonl(*CHAT, end="\r\n \r\n"),
        jsonl(*CHAT, end="\r"),
        jsonl(*CHAT, end="\n\ufeff"),
        json.dumps(CHAT, indent=2),
        json.dumps({"extra": {"messages": []}, "messages": CHAT}),
        "\n".join(json.dumps(message, indent=2) for message in CHAT),
    ],
    ids=["jsonl", "crlf", "cr", "joined", "list", "object", "pretty"],
)
async def test_every_layout_and_encoding_reads_the_same(sessions, text, encoding):
    session = await sessions.import_text(text.encode(encoding))
    assert await said(session) == [(each["role"], each["content"]) for each in CHAT]


async def test_parts_times_and_other_keys_are_kept(sessions):
    parts = [
        {"type": "text", "text": "One."},
        "Two \ud83d",
        {"type": "image_url", "image_url": {"url": "photos/cat.png"}},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAE="}},
    ]
    item = {"role": "Human", "content": parts, "timestamp": "2026-01-02T04:00+01:00", "turnId": 4}
    session = await sessions.import_text(json.dumps([item | {"metadata": {"a": 1}, "audio": None}]))

    [message] = await session.messages()
    assert (message.role, message.text) == ("user", "One.\nTwo \ufffd\n[image: photos/cat.png]")
    assert message.images == [Image(b"\0\1", "image/png")]
    assert message.at == datetime(2026, 1, 2, 3, tzinfo=UTC)
    assert message.metadata == {"turnId": 4, "a": 1}


async def test_a_saved_anthropic_request_is_read(sessions):
    call = {"type": "tool_use", "id": "t", "name": "add", "input": {"a": 1}}
    failure = {"type": "tool_result", "tool_use_id": "t", "is_error": True, "content": "no b"}
    messages = [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, call]},
        {"role": "user", "content": [failure, {"type": "text", "text": "Well?"}]},
    ]
    body = {"title": "Sums", "system": "Be brief.", "messages": messages}
    session = await sessions.import_text(json.dumps(body))

    assert await said(session) == [
        ("system", "Be brief."),
        ("assistant", ""),
        ("tool", "no b"),
        ("user", "Well?"),
    ]
    assert await exchanges(session) == [("add", "error", "no b")]
    assert (await session.info()).title == "Sums"


ANSWERED = [("f", "ok", "1"), ("g", "ok", "2")]
PAIRINGS = {
    "out of order": [calling(("b", "g"), ("a", "f")), result("a", "1"), result("b", "2")],
    "reused later": [calling(("a", "f")), result("a", "1"), calling(("a", "g")), result("a", "2")],
    "reused at once": [calling(("a", "f"), ("a", "g")), result("a", "1"), result("a", "2")],
    "no ids": [calling((None, "f"), (None, "g")), result(None, "1"), result(None, "2")],
    "names": [calling(("", "g"), ("", "f")), result("", "1", name="f"), result("", "2", name="g")],
    "late": [calling((0, "f"), (1, "g")), result(0, 1), CHAT[0], result(1, 2)],
    "functions": [
        {"role": "assistant", "function_call": {"name": "f", "arguments": '{"cut": '}},
        {"role": "function", "name": "f", "content": [{"type": "text", "text": "1"}]},
        {"type": "function_call", "id": "x", "call_id": "b", "name": "g", "arguments": ""},
        {"type": "function_call_output", "call_id": "b", "output": "2"},
    ],
}


@pytest.mark.parametrize("items", PAIRINGS.values(), ids=PAIRINGS)
async def test_each_result_finds_its_call_and_a_provider_accepts_the_history(items):
    async with FakeOpenAI("fine") as server:
        plugins, agents = [OpenAI(base_url=server.url, retries=0)], [Agent(model="openai:m")]
        async with Runtime(":memory:", agents=agents, plugins=plugins) as runtime:
            session = await runtime.sessions.import_text(jsonl(CHAT[0], *items))
            assert await exchanges(session) == ANSWERED
            assert (await (await session.send("Go on")).result()).text == "fine"


async def test_a_call_without_a_result_has_an_unknown_outcome(sessions):
    text = jsonl(calling(("a", "f")), CHAT[0], calling(("a", "g")), result("a", {"ok": True}))
    first, second = await exchanges(await sessions.import_text(text))
    assert (first[:2], second) == (("f", "unknown"), ("g", "ok", '{"ok": true}'))


PDF = Document(b"%PDF-1.7\n\xff", "application/pdf", "a.pdf")
NOTES = Document("Crème brûlée, 日本語".encode(), "text/plain", "a.txt")
PDF_URL = f"data:application/pdf;base64,{PDF.base64()}"
UTF_16 = base64.b64encode(NOTES.text.encode("utf-16")).decode()


def document(title, **source):
    return {"type": "document", "title": title, "source": source}


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ({"type": "file", "file": {"filename": "a.pdf", "file_data": PDF_URL}}, PDF),
        ({"type": "input_file", "filename": "a.pdf", "file_data": PDF_URL}, PDF),
        ({"type": "input_file", "filename": "a.pdf", "file_data": PDF.base64()}, PDF),
        ({"type": "input_file", "filename": "a.txt", "file_data": UTF_16}, NOTES),
        (
            {"type": "input_file", "file_url": "data:text/csv,a%2Cb", "file_data": None},
            Document(b"a,b", "text/csv"),
        ),
        (document("a.pdf", type="base64", media_type=PDF.media_type, data=PDF.base64()), PDF),
        (document("a.txt", type="text", media_type="text/plain", data=NOTES.text), NOTES),
        (document("a.txt", type="content", content=[{"type": "text", "text": NOTES.text}]), NOTES),
    ],
)
async def test_a_file_becomes_a_document_in_a_message_and_in_a_result(sessions, part, expected):
    text = jsonl({"role": "user", "content": [part]}, calling(("a", "f")), result("a", [part]))
    session = await sessions.import_text(text)
    assert [each.documents for each in await session.messages()] == [[expected], [], [expected]]
    assert (await session.info()).metadata == {}


async def test_a_note_stands_in_for_a_file_that_is_elsewhere_or_binary(sessions):
    binary = base64.b64encode(b"PK\3\4" + bytes(range(256)) * 4).decode()
    parts = [
        {"type": "input_file", "file_id": "file-1"},
        document("Terms", type="url", url="https://shop.example/terms.pdf"),
        {"type": "input_image", "file_id": "file-2", "image_url": None},
        {"type": "input_file", "filename": "a.docx", "file_data": binary},
    ]
    session = await sessions.import_text(jsonl({"role": "user", "content": parts}))
    assert (await session.messages())[0].text.splitlines() == [
        "[file: file-1]",
        "[file: Terms, https://shop.example/terms.pdf]",
        "[image: file-2]",
        "[file: a.docx]",
    ]
    counts = {"linked file": 2, "linked image": 1, "binary file": 1}
    assert (await session.info()).left_out == counts


async def test_documents_survive_an_export_and_are_shown_in_markdown(sessions):
    original, odd = await sessions.create(), Document(b"```", "text/plain", "`a`\n# b")
    await (await original.send("Read", documents=[PDF, NOTES, odd])).result()

    copy = await sessions.import_text(await exported(original))

    assert (await copy.messages())[0].documents == [PDF, NOTES, odd]
    markdown = "".join([chunk async for chunk in copy.export("markdown")])
    assert "*(`a.pdf`, 10 bytes)*\n\n*(`a.txt`, 26 bytes)*" in markdown
    assert f"```text\n{NOTES.text}\n```" in markdown
    assert "*(`` `a` # b ``, 3 bytes)*\n\n````text\n```\n````" in markdown


# Refusals


def record(topic, data, **more):
    return {"v": 1, "session_id": "a", "topic": topic, "data": data, **more}


STRAY_RESULT = {"type": "tool_result", "call_id": "x", "name": "f", "outcome": "ok", "text": ""}
REFUSALS = [
    ("", "line 1: the file holds no messages"),
    ('{"messages": []}', "line 1: the file holds no messages"),
    (jsonl(CHAT[0]) + '\n{"role": \n' + jsonl(*CHAT), "line 3: it is not JSON"),
    (jsonl(CHAT[0]) + '{"role": "user", "content": "cu', "line 2: it is not JSON"),
    ('[\n{"role": "user", "content": "a"},\noops\n]', "line 3: it is not JSON"),
    (json.dumps({"messages": [CHAT[0], {"role": "user"}]}, indent=1), 'line 7: .* no "content"'),
    (jsonl(CHAT[0], {"content": "a"}), 'line 2: it has no "role"'),
    (jsonl(CHAT[0], 5), "line 2: it is not an object"),
    (jsonl({"role": "narrator", "content": "a"}), "line 1: the role 'narrator'"),
    (jsonl({"role": "user", "content": [{"type": "audio"}]}), "line 1: content of type 'audio'"),
    (jsonl(calling(("a", "f")) | {"role": "user"}), "line 1: a user message cannot call"),
    (
        jsonl({"role": "user", "content": [document("a", media_type=PDF.media_type, data="AA==")]}),
        "line 1: the document 'a' .* is not a PDF",
    ),
    (jsonl({"type": "human", "id": "1", "content": "a"}), 'line 1: it has no "role"'),
    (jsonl(calling(("a", ""))), "line 1: a tool call does not name"),
    (jsonl(calling(("a", "f")), result("a", "1"), result("a", "2")), "line 3: .* no call 'a'"),
    (jsonl({"messages": CHAT, "system": [{"type": "tool_result"}]}), "line 1: the system prompt"),
    (jsonl({"messages": CHAT}, {"messages": CHAT}), "line 2: a second conversation"),
    (jsonl(CHAT[1]).encode() + '{"content": "é"}'.encode("cp1252"), "line 2: it is not UTF-8"),
    (jsonl(record("a.b", 1, v=3)), "line 1: it is in format 3"),
    (jsonl(record("a.b", 1), record("a.b", 1, session_id="b")), "line 2: a second session"),
    (jsonl(record("turn.delta", {})), "line 1: 'turn.delta' is a built-in topic"),
    (jsonl(record("message.added", {"role": "user"})), "line 1: .*parts"),
    (jsonl(record("message.added", {"role": "user", "parts": [STRAY_RESULT]})), "line 1: a tool"),
]


@pytest.mark.parametrize(("content", "reason"), REFUSALS, ids=[each[1] for each in REFUSALS])
async def test_a_refusal_names_file_and_line_and_stores_nothing(sessions, content, reason):
    with pytest.raises(InvalidArgument, match=f"^chat.json, {reason}"):
        await sessions.import_text(content, name="chat.json")
    assert await sessions.list() == []


async def test_a_file_that_cannot_be_read_is_named(sessions, tmp_path):
    with pytest.raises(InvalidArgument, match=r"gone\.json: No such file"):
        await sessions.import_file(tmp_path / "gone.json")


@pytest.mark.parametrize(
    "line",
    [
        jsonl({"role": "user", "content": "é" * 501}),
        jsonl({"role": "assistant", "content": "a", "thinking": "b" * 1000}),
        jsonl({"role": "user", "content": "a", "metadata": {"a": "b" * 100}}),
        jsonl(record("session.updated", {"title": "t" * 101})),
        jsonl(record("a.b", "c" * 1001)),
        jsonl({"role": "user", "content": ["a" * 501, document("", type="text", data="b" * 500)]}),
        jsonl(record("memory.stored", {"namespace": "n", "key": "k", "value": "v" * 101})),
        '{"role": "user", "content": "a", "deep": ' + "[" * 200 + "]" * 200 + "}",
        '{"deep": ' + "[" * 200_000,
    ],
    ids="message reasoning metadata title record document memory nesting recursion".split(),  # noqa: SIM905
)
async def test_the_limits_hold(line):
    async with Runtime(
        ":memory:", limits=Limits(message_bytes=1000, metadata_bytes=100)
    ) as runtime:
        with pytest.raises(LimitExceeded, match="line 2"):
            await runtime.sessions.import_text(jsonl(CHAT[0]) + line)


WORDS = st.sampled_from(
    "role content tool_calls function name id tool_call_id arguments type text tool_use "  # noqa: SIM905
    "tool_result image_url url metadata at messages system topic data parts".split()
)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | WORDS | st.just("message.added"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
ITEMS = st.builds(
    dict.__or__,
    st.sampled_from([*CHAT, calling(("a", "f")), result("a", "1"), record("a.b", 1), {}]),
    st.dictionaries(WORDS, VALUES, max_size=2),
)


@pytest.mark.slow
@settings(max_examples=300, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(ITEMS, max_size=5))
async def test_any_file_is_either_refused_by_line_or_gives_a_paired_history(items):
    await check_refused_by_line_or_paired(items)
