from datetime import UTC, datetime

import pytest

from greenroom import Document, Image

from .transcripts import (
    CLAUDE_CODE,
    assistant,
    context,
    jsonl,
    left_out,
    line,
    outline,
    tool_result,
    tool_use,
    user,
)

START = [user("u1", None), assistant("a1", "u1"), user("u2", "a1"), assistant("a2", "u2")]


def compaction(parent, **segment):
    details = {"trigger": "auto"} | ({"preservedSegment": segment} if segment else {})
    boundary = line("cut", None, "system", subtype="compact_boundary", logicalParentUuid=parent)
    return [boundary | {"compactMetadata": details}, user("gist", "cut", isCompactSummary=True)]


async def test_a_transcript_gives_its_conversation_and_counts_the_rest(sessions):
    session = await sessions.import_text(jsonl(*CLAUDE_CODE))

    assert (await outline(session))[:-1] == [
        "Où est le bug ?",
        "looking Read() Grep() Task()",
        *("read", "no match", "done", "And test", "Bash()"),
    ]
    messages, info = await session.messages(), await session.info()
    assert [m.result.outcome for m in messages if m.result] == ["ok", "error", "ok", "unknown"]
    assert (messages[1].parts[0].text, messages[1].model) == ("hm", "anthropic:claude-x")
    assert {m.at for m in messages[:-1]} == {datetime(2026, 3, 1, 9, tzinfo=UTC)}
    assert (info.title, info.prompt_tokens) == ("Le bug", 0)
    assert info.left_out == {
        "bookkeeping": 3,
        "sidechain": 2,
        "injected context": 2,
        "local command": 1,
        "error notice": 1,
        "missing result": 1,
    }


TREES = {
    "rewind": ([*START, user("u3", "a1")], "u1 a1 u3", {"abandoned branch": 2}),
    "rewind to the start": ([*START, user("u3", None)], "u3", {"abandoned branch": 4}),
    "retry": ([*START, assistant("a3", "u2")], "u1 a1 u2 a3", {"abandoned branch": 1}),
    "replayed lines": ([*START, *START[:2], user("u3", "a2")], "u1 a1 u2 a2 u3", {"duplicate": 2}),
    "lost parent": ([*START, user("u3", "gone")], "u1 a1 u2 a2 u3", {}),
    "child first": ([START[0], START[2], START[1], START[3]], "u1 a1 u2 a2", {}),
    "cycle": ([user("u1", "a1"), assistant("a1", "u1")], "u1 a1", {}),
    "late error": (
        [*START, line("e", "u2", "system", subtype="api_error"), user("u3", "e")],
        "u1 a1 u2 a2 u3",
        {"bookkeeping": 1},
    ),
    "subagent's file": ([each | {"isSidechain": True} for each in START], "u1 a1 u2 a2", {}),
    "no links": ([{"type": m["type"], "message": m["message"]} for m in START], "u1 a1 u2 a2", {}),
    "stray": ([tool_result("r", None, "f"), user("u", "r")], "u", {"result without a call": 1}),
}


@pytest.mark.parametrize(("lines", "texts", "counts"), TREES.values(), ids=TREES)
async def test_the_conversation_is_the_one_that_leads_to_the_last_message(
    sessions, lines, texts, counts
):
    session = await sessions.import_text(jsonl(*lines))
    assert await outline(session) == texts.split()
    assert await left_out(session) == counts


COMPACTIONS = {
    "whole": ([*compaction("a2"), user("u3", "gist")], "gist u3"),
    "parent not on file": ([*compaction("gone"), user("u3", "gist")], "gist u3"),
    "beside the path": ([*compaction("a2"), user("u3", "a2")], "gist u3"),
    "keeps the end": (
        [*compaction("a2", headUuid="u2", anchorUuid="gist", tailUuid="a2"), user("u3", "gist")],
        "gist u2 a2 u3",
    ),
}


@pytest.mark.parametrize(("lines", "seen"), COMPACTIONS.values(), ids=COMPACTIONS)
async def test_a_compaction_shortens_the_context_and_not_the_history(sessions, lines, seen):
    session = await sessions.import_text(jsonl(*START, *lines))
    assert [text for text in await outline(session) if text != "gist"] == [
        *("u1", "a1", "u2", "a2", "u3")
    ]
    assert await left_out(session) == {}
    assert await context(session) == seen.split()


async def test_a_file_may_open_with_a_summary_and_a_summary_may_follow_what_is_kept(sessions):
    opening = await sessions.import_text(jsonl(*compaction("gone"), user("u3", "gist")))
    assert await context(opening) == ["gist", "u3"]
    partial = compaction("a1", headUuid="u1", anchorUuid="cut", tailUuid="a1")
    assert await context(await sessions.import_text(jsonl(*START, *partial))) == [
        *("u1", "a1", "gist")
    ]


async def test_files_are_kept_wherever_they_stand(sessions):
    pdf, image = Document(b"%PDF-1.4", "application/pdf"), Image(b"\x89PNG", "image/png")
    named = {"type": "text", "file": {"filePath": "/a.py", "content": "x = 1"}}
    mention = {"type": "file", "filename": "/a.py", "content": named}

    def block(kind, file):
        return {"type": kind, "source": {"media_type": file.media_type, "data": file.base64()}}

    lines = [
        user("u", None, [{"type": "text", "text": "See"}, {"type": "hologram"}]),
        line("at", "u", "attachment", attachment=mention),
        assistant("a", "at", tool_use("Read")),
        tool_result("r", "a", "Read", [block("image", image), {"type": "tool_reference"}]),
        user("pdf", "r", [block("document", pdf)], isMeta=True),
    ]
    session = await sessions.import_text(jsonl(*lines))

    _, mentioned, _, result, read = await session.messages()
    assert mentioned.documents == [Document(b"x = 1", "text/plain", "/a.py")]
    assert (result.images, result.text) == ([image], '{"type": "tool_reference"}')
    assert read.documents == [pdf]
    assert await left_out(session) == {"hologram part": 1}
