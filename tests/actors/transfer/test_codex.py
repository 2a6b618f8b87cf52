import json

import pytest

from .transcripts import (
    AT,
    CODEX,
    context,
    function_call,
    function_output,
    items,
    jsonl,
    left_out,
    outline,
    rollout,
    said,
)

TURNS = [said("user", "u1"), said("assistant", "a1"), said("user", "u2"), said("assistant", "a2")]
ENCRYPTED = {"type": "compaction", "encrypted_content": "gAAA"}
UNDO = rollout("event_msg", type="thread_rolled_back", num_turns=1)


async def test_a_rollout_gives_its_conversation_and_counts_the_rest(sessions):
    session = await sessions.import_text(jsonl(*CODEX))

    assert (await outline(session))[:-1] == [
        *("Où est le bug ?", "looking shell() apply_patch()"),
        *("no such file", "patched", "local_shell()"),
    ]
    messages, info = await session.messages(), await session.info()
    assert [call.arguments for message in messages for call in message.tool_calls] == [
        *({"path": "a"}, {"input": "*** Begin"}, {"command": ["ls"]})
    ]
    assert [m.result.outcome for m in messages if m.result] == ["error", "ok", "unknown"]
    assert (messages[1].parts[0].text, messages[1].model) == ("hm", "openai:gpt-x")
    assert (info.title, messages[0].at.year) == ("Le bug", 2026)
    assert info.left_out == {
        "bookkeeping": 3,
        "injected context": 3,
        "duplicate": 2,
        "encrypted reasoning": 1,
        "ghost_snapshot item": 1,
        "web_search_call item": 1,
        "missing result": 1,
    }


@pytest.mark.parametrize(
    ("turns", "kept", "undone"), [(0, "u1 a1 u2 a2", 0), (1, "u1 a1", 2), (9, "", 4)]
)
async def test_a_rollback_undoes_the_users_last_turns(sessions, turns, kept, undone):
    aborted = said("user", "<turn_aborted>Interrupted</turn_aborted>")
    undo = rollout("event_msg", type="thread_rolled_back", num_turns=turns)
    lines = [*items(*TURNS, aborted), undo, *items(said("user", "u3"))]
    session = await sessions.import_text(jsonl(*lines))
    assert await outline(session) == [*kept.split(), "u3"]
    assert (await left_out(session)).get("abandoned branch", 0) == undone


@pytest.mark.parametrize(
    ("text", "is_kept"),
    [
        ("Warning: apply_patch was requested via shell. Use the tool.", False),
        ("Warning: The maximum number of unified exec processes is near.", False),
        ('<codex_internal_context source="goal">Ship it</codex_internal_context>', True),
        ('<hook_prompt hook_run_id="1">Run the tests</hook_prompt>', True),
    ],
)
async def test_what_codex_writes_in_the_users_name_is_no_turn(sessions, text, is_kept):
    lines = items(*TURNS, said("user", text), said("assistant", "a3"))
    whole = await sessions.import_text(jsonl(*lines))
    assert await outline(whole) == ["u1", "a1", "u2", "a2", *[text] * is_kept, "a3"]
    undone = await sessions.import_text(jsonl(*lines, UNDO))
    assert await outline(undone) == ["u1", "a1"]


def from_agent(*content):
    return rollout("response_item", type="agent_message", author="scout", content=content)


SEALED = {"type": "encrypted_content", "encrypted_content": "gAAA"}


@pytest.mark.parametrize(
    ("line", "kept", "counts"),
    [
        (from_agent({"type": "input_text", "text": "Found"}), ["Found"], {}),
        (
            rollout("inter_agent_communication", author="scout", content="Found"),
            ["Found"],
            {},
        ),
        (from_agent(SEALED), [], {"encrypted_content part": 1}),
        (from_agent(), [], {"agent_message item": 1}),
    ],
    ids=["item", "line", "encrypted", "empty"],
)
async def test_a_message_from_another_agent_is_kept_and_is_a_turn(sessions, line, kept, counts):
    lines = [*items(*TURNS), line, *items(said("assistant", "a3"))]
    whole = await sessions.import_text(jsonl(*lines))
    assert [(m.role, m.text, m.metadata) for m in (await whole.messages())[4:-1]] == [
        ("user", text, {"author": "scout"}) for text in kept
    ]
    assert await left_out(whole) == counts
    undone = await sessions.import_text(jsonl(*lines, UNDO))
    assert await outline(undone) == ["u1", "a1", "u2", "a2"]


@pytest.mark.parametrize(
    ("message", "replacement", "seen"),
    [
        ("gist", None, ["gist"]),
        ("gist", [said("user", "u2"), said("user", "So far: gist")], ["u2", "", "So far: gist"]),
        ("", [said("user", "u2"), ENCRYPTED], ["u1", "a1", "u2", "a2"]),
    ],
    ids=["summary", "with requests", "encrypted"],
)
async def test_a_compaction_shortens_the_context_if_it_can_be_read(
    sessions, message, replacement, seen
):
    compacted = rollout("compacted", message=message, replacement_history=replacement)
    lines = [*items(*TURNS), compacted, compacted, *items(said("user", "u3"))]
    session = await sessions.import_text(jsonl(*lines))
    assert await left_out(session) == ({} if message else {"encrypted summary": 2})
    assert await context(session) == [*seen, "u3"]


async def test_a_file_that_continues_another_says_so(sessions):
    header = rollout("session_meta", id="s", history_base={"thread_id": "before"})
    compacted = rollout("compacted", message="", replacement_history=[TURNS[0], ENCRYPTED])
    session = await sessions.import_text(jsonl(header, compacted))
    assert await outline(session) == ["u1"]
    counts = {"earlier history": 1, "bookkeeping": 1, "encrypted summary": 1}
    assert await left_out(session) == counts


async def test_the_layouts_of_early_versions_are_read(sessions):
    header = {"id": "s", "timestamp": AT, "instructions": None}
    saved = [TURNS[0], function_call("shell"), function_output("shell", "ok")]
    for text in (
        jsonl(header, {"record_type": "state"}, *saved),
        json.dumps({"session": header, "items": saved}),
    ):
        assert await outline(await sessions.import_text(text)) == ["u1", "shell()", "ok"]
