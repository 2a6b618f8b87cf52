import json
import tracemalloc

import pytest

from greenroom import (
    Agent,
    Image,
    InvalidArgument,
    Runtime,
    SessionDamaged,
    SessionNotFound,
    tool,
)


@tool
async def quote(text: str) -> str:
    """Say it back."""
    return text


@pytest.fixture
async def runtime():
    async with Runtime(":memory:", agents=[Agent(model="offline", tools=[quote])]) as runtime:
        yield runtime


async def exported(session, format="jsonl"):
    return "".join([chunk async for chunk in session.export(format)])


async def test_jsonl_holds_every_stored_event_and_the_topics_of_plugins(runtime):
    session = await runtime.sessions.create("a")
    await (await session.send('!quote {"text": "hi"}')).result()
    await session.record("billing.charged", {"cents": 5})

    records = [json.loads(line) for line in (await exported(session)).splitlines()]

    assert [record["seq"] for record in records] == [*range(1, (await session.info()).seq + 1)]
    assert {"tool.started", "turn.finished"} < {record["topic"] for record in records}
    assert (records[-1]["topic"], records[-1]["data"]) == ("billing.charged", {"cents": 5})


async def test_no_reader_finds_a_line_break_inside_a_record(runtime):
    session, text = await runtime.sessions.create(), "a\u2028b\u2029c\x85d\re\x0bf\0"
    await session.add_message("user", text)

    _, line = (await exported(session)).splitlines()

    assert json.loads(line)["data"]["parts"][0]["text"] == text


async def test_markdown_shows_the_conversation_with_its_calls_and_results(runtime):
    session = await runtime.sessions.create(title="Late\nparcel")
    turn = await session.send(
        '!quote {"text": "``` x"}\n!gone', images=[Image(b"123", "image/png")]
    )
    await turn.result()

    text = await exported(session, "markdown")

    assert text.startswith("# Late parcel\n")
    assert "## User\n" in text
    assert "*(image/png, 3 bytes)*" in text
    assert "## Assistant (offline)\n\nCalls `quote`:" in text
    assert "### Result of `quote`\n\n````text\n``` x\n````\n" in text
    assert "### Result of `gone` (never_ran)" in text


async def test_an_unclosed_code_block_does_not_swallow_the_next_message(runtime):
    session = await runtime.sessions.create()
    await session.add_message("assistant", "```\nwhole\n```\n```python\ncut")
    await session.add_message("user", "```\nwhole\n```")

    text = await exported(session, "markdown")

    assert text.endswith("cut\n```\n\n## User\n\n```\nwhole\n```\n")


async def test_an_export_ends_where_the_session_stood_when_it_began(runtime):
    session = await runtime.sessions.create()
    await session.add_message("user", "first")
    lines = []
    async for line in session.export():
        lines.append(line)
        await session.add_message("user", "later")
    assert len(lines) == 2


async def test_an_export_that_a_delete_cuts_short_ends_in_an_error(runtime):
    session = await runtime.sessions.create()
    chunks = session.export("markdown")
    await anext(chunks)
    await runtime.sessions.delete(session.id)
    with pytest.raises(SessionNotFound, match="deleted"):
        await anext(chunks)


async def test_a_damaged_session_exports_what_is_sound_and_then_says_so(tmp_path):
    async with Runtime(tmp_path) as runtime:
        session = await runtime.sessions.create("a")
        for text in ("sound", "spoilt", "beyond"):
            await session.add_message("user", text)
    [file] = (tmp_path / "sessions").rglob("*.jsonl")
    file.write_bytes(file.read_bytes().replace(b"spoilt", b"\0" * 6))

    lines = []
    async with Runtime(tmp_path) as runtime:
        with pytest.raises(SessionDamaged):
            async for line in (await runtime.sessions.get("a")).export():
                lines.append(line)
    assert "sound" in lines[-1]


async def test_an_unknown_format_is_refused_at_once(runtime):
    session = await runtime.sessions.create()
    with pytest.raises(InvalidArgument, match="jsonl, markdown"):
        session.export("pdf")


@pytest.mark.slow
async def test_an_export_holds_only_a_small_part_of_a_large_session(tmp_path):
    async with Runtime(tmp_path) as runtime:
        session = await runtime.sessions.create("a")
        for _ in range(200):
            await session.add_message("user", "." * 2**20)
    async with Runtime(tmp_path, read_only=True) as runtime:
        session = await runtime.sessions.get("a")
        tracemalloc.start()
        try:
            size = sum([len(chunk) async for chunk in session.export()])
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert size > 200 * 2**20
    assert peak < size / 4
