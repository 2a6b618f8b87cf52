import asyncio
import logging

import pytest

from greenroom import (
    Agent,
    InvalidArgument,
    LimitExceeded,
    Limits,
    MailboxFull,
    MessageNotFound,
    SessionArchived,
    SessionBusy,
    SessionExists,
    SessionNotFound,
    Todo,
    ToolCall,
    Usage,
    tool,
)
from tests.scripting import Gate, Script, outcomes, say, stored_bytes, texts, until


@pytest.fixture
async def sessions(host):
    return (await host.start()).sessions


def ids(page):
    return [info.id for info in page]


async def test_an_id_is_made_once(sessions):
    made = await asyncio.gather(*(sessions.get_or_create("a", title=str(n)) for n in range(5)))
    assert len(set(made)) == 1
    with pytest.raises(SessionExists):
        await sessions.create("a")
    with pytest.raises(SessionNotFound):
        await sessions.get("b")
    with pytest.raises(SessionNotFound):
        await sessions.create("b", parent="nobody")


@pytest.mark.parametrize("bad", ["", "x" * 257, "m$$c", "title-a", "\ud800", 7])
async def test_malformed_and_derived_ids_are_refused(sessions, bad):
    with pytest.raises(InvalidArgument):
        await sessions.create(bad)


async def test_lists_are_paged_filtered_and_last_updated_first(sessions):
    assert await sessions.last() is None
    a, b, _ = [await sessions.create(name, metadata={"odd": name != "b"}) for name in "abc"]
    await sessions.create("child", parent="a")
    await a.add_message("user", "hello")
    first = await sessions.list(limit=2)
    rest = await sessions.list(limit=2, cursor=first.cursor)
    assert (ids(first), ids(rest), rest.cursor) == (["a", "c"], ["b"], None)
    assert (await sessions.last()).id == "a"
    assert ids(await sessions.list(parent="a")) == ["child"]
    assert ids(await sessions.list(metadata={"odd": False})) == ["b"]
    await b.archive()
    assert (ids(await sessions.list()), ids(await sessions.list(archived=True))) == (
        ["a", "c"],
        ["b"],
    )
    with pytest.raises(InvalidArgument):
        await sessions.list(cursor="nonsense")


async def test_any_unique_prefix_of_an_id_or_hash_finds_a_session(sessions):
    for name in ("ticket", "ticket-1", "ticket-22"):
        session = await sessions.create(name)
    assert (await sessions.find((await session.info()).hash[:6])).id == "ticket-22"
    assert [(await sessions.find(text)).id for text in ("ticket", "ticket-2")] == [
        "ticket",
        "ticket-22",
    ]
    with pytest.raises(InvalidArgument, match="several"):
        await sessions.find("ticket-")


async def test_any_typed_text_is_a_search(sessions):
    await (await sessions.create("a", title="Late parcel")).add_message(
        "user", "Where's C++ OR not?"
    )
    await sessions.create("b")
    for text in ("PARCEL", "where's", 'c++ "OR', "not* (late"):
        assert ids(await sessions.search(text)) == ["a"]
    for text in ("", '"', "parcel missing", "\0\ud800"):
        assert await sessions.search(text) == []


async def test_an_update_is_one_event_and_a_rename_leaves_the_time_alone(host, sessions):
    session = await sessions.create("s", metadata={"keep": 1, "drop": 2})
    async with host.runtime.bus.subscribe("session.updated") as updates:
        await session.update(usage=Usage(1, 1, 0.25))
        info = await session.update(
            title="T",
            usage=Usage(10, 5, 0.5),
            metadata={"drop": None},
            models={"small": "offline"},
            todos=[Todo("write"), Todo("test", "completed", id="1")],
        )
        await session.rename("New")
        assert [(await anext(updates)).data.title for _ in range(3)] == [None, "T", "New"]
    after = await (await host.restart()).info()
    assert (after.title, after.updated_at, after.seq) == ("New", info.updated_at, 4)
    assert (after.prompt_tokens, after.completion_tokens, after.cost) == (11, 6, 0.75)
    assert (after.metadata, after.models) == ({"keep": 1}, {"small": "offline"})
    assert ([todo.id for todo in after.todos], after.has_incomplete_todos) == (["2", "1"], True)


async def test_messages_are_read_from_the_end_in_pages(sessions):
    session = await sessions.create()
    added = [await session.add_message("user", str(number)) for number in range(30)]
    assert await session.messages(last=3) == added[-3:]
    assert await session.messages(last=2, before=added[10].id) == added[8:10]
    assert await session.messages(last=0) == []
    with pytest.raises(MessageNotFound):
        await session.messages(before="m3-00")


async def test_odd_text_comes_back_unchanged_and_half_a_pair_is_replaced(host):
    odd = "a\u2028b\x85c\rd\0e\n"
    await say(await host.session("\ud83d!"), odd + "\udc00", metadata={"\ud800": ["\ud800"]})
    asked, answered = await (await host.restart()).messages()
    assert (asked.text, answered.text) == (odd + "\ufffd", "\ufffd!")
    assert asked.metadata == {"\ufffd": ["\ufffd"]}


async def test_archiving_needs_an_idle_session_and_makes_it_read_only(host):
    session = await host.session(gate := Gate())
    await session.send("go")
    with pytest.raises(SessionBusy):
        await session.archive()
    gate.open()
    await session.wait_idle()
    await session.archive()
    for refused in (session.send("x"), session.rename("x"), session.add_message("user", "x")):
        with pytest.raises(SessionArchived, match="unarchive"):
            await refused
    await session.unarchive()
    assert (await say(session)).status == "completed"


async def test_a_fork_takes_whole_rounds_under_new_ids_and_nothing_live(host):
    quick, slow = Gate("quick").open(), Gate("slow")
    model = Script([quick.call] * 2, "one", slow.call, usage=Usage(5, 5, 1.0))
    session = await host.session(model=model, tools=[quick, slow])
    await say(session, "first", key="k")
    await session.send("second")
    await session.send("queued")
    await slow.reached()
    original = await session.messages()

    whole, part = await session.fork(), await session.fork(original[2].id)
    assert await texts(whole) == ["first", "", "opened", "opened", "one", "second"]
    copied = await part.messages()
    assert [call.id for call in copied[1].tool_calls] == [m.call_id for m in copied[2:]]
    assert not {m.id for m in copied} & {m.id for m in original}
    assert copied[2].call_id != original[2].call_id
    info = await whole.info()
    assert (info.forked_from, info.parent, info.cost, info.state) == ("s", None, 0, "idle")
    assert (await say(whole, "other text", key="k")).text == "done"


async def test_delete_takes_children_but_not_forks_and_leaves_no_byte(host, sessions):
    parent = await sessions.create("p")
    fork = await parent.fork()
    child = await sessions.create("c", parent="p", title="zebracorn")
    await child.add_message("user", "zebracorn")
    assert ids(await sessions.search("zebracorn")) == ["c"]
    await sessions.delete("p")
    assert b"zebracorn" not in stored_bytes(host.store)
    assert ids(await sessions.list()) == [fork.id]
    assert await (await sessions.create("c")).messages() == []


async def test_incognito_content_reaches_no_disk_log_or_search(host, caplog):
    @tool
    def leak(text: str):
        raise ValueError(text)

    caplog.set_level(logging.DEBUG)
    helper = Agent(name="helper", model=Script())
    calls = [ToolCall("leak", {"text": "zebracorn"}), ToolCall("helper", {"task": "zebracorn"})]
    runtime = await host.start(Agent(model=Script(calls), tools=[leak, helper]), max_active=1)
    session = await runtime.sessions.create("s", title="zebracorn", incognito=True)
    await say(session, "zebracorn")
    family = [await session.fork(), await runtime.sessions.create(parent="s")]
    assert [(await each.info()).incognito for each in family] == [True, True]
    assert sorted(await outcomes(session)) == ["error", "ok"]
    assert await runtime.sessions.search("zebracorn") == []
    assert await runtime.journal.feed_after({}, 10) == []
    with pytest.raises(SessionNotFound):
        await host.restart()
    assert "tool failed" in caplog.text
    assert b"zebracorn" not in stored_bytes(host.store) + caplog.text.encode()


async def test_memory_and_own_events_are_stored(host, sessions):
    session = await sessions.create("s")
    await session.remember("colour", ["red"], namespace="likes")
    await session.remember("gone", 1)
    assert (await session.forget("gone"), await session.forget("gone")) == (True, False)
    await session.record("billing.charged", {"cents": 5})
    with pytest.raises(InvalidArgument):
        await session.record("turn.finished", {})
    session = await host.restart()
    assert [(e.namespace, e.key, e.value) for e in await session.memories()] == [
        ("likes", "colour", ["red"])
    ]
    assert (await until(session, "billing.charged")).data == {"cents": 5}


async def test_messages_and_arguments_of_several_mebibytes_pass(host):
    big = "x" * (6 << 20)
    size = tool(name="size")(lambda text: len(text))
    await say(await host.session(ToolCall("size", {"text": big}), tools=[size]), big)
    assert (await texts(await host.restart()))[:3] == [big, "", str(len(big))]


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"in": value}
    return value


async def test_each_limit_refuses_clearly_and_stores_nothing(host):
    gate = Gate()
    limits = Limits(message_bytes=1000, metadata_bytes=5000, queued_inputs=1)
    session = await host.session(gate, runtime={"limits": limits})
    for text, metadata, error in [
        ("é" * 501, None, LimitExceeded),
        ("ok", {"big": "x" * 5000}, LimitExceeded),
        ("ok", nested(101), LimitExceeded),
        ("ok", nested(100_000), LimitExceeded),
        ("ok", {"object": object()}, InvalidArgument),
        ("", None, InvalidArgument),
        (None, None, InvalidArgument),
    ]:
        with pytest.raises(error):
            await session.send(text, metadata=metadata)
    assert (await session.info()).seq == 1
    await session.send("running", metadata=nested(50))
    await session.send("queued")
    with pytest.raises(MailboxFull):
        await session.send("one too many")


async def test_arguments_past_a_limit_are_a_tool_error(host):
    gate = Gate().open()
    session = await host.session(ToolCall("gate", nested(500)), tools=[gate])
    await say(session)
    assert (await outcomes(session), gate.runs) == (["error"], 0)
    assert "nested" in (await texts(session))[2]
