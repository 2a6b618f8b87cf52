import asyncio
import json

import pytest

from greenroom import Agent, Policy, Runtime, Todo
from greenroom.testing import FunctionModel, crash
from tests.host.cli.driving import write
from tests.postgres_server import MISSING, PostgresServer, programs


def ids(cli, *arguments):
    return [info["id"] for info in cli("sessions", *arguments, "--json").json["sessions"]]


def texts(cli, session, *arguments):
    messages = cli("sessions", "show", session, "--json", *arguments).json["messages"]
    return [message["parts"][0]["text"] for message in messages]


@pytest.fixture
def stored(folder):
    async def fill():
        async with Runtime(".greenroom") as runtime:
            for name, team in (("tea", "red"), ("toast", "blue"), ("jam", "red")):
                session = await runtime.sessions.create(name, metadata={"team": team})
                await session.add_message("user", f"pass the {name}")
                await session.add_message("assistant", "here it is")
            await session.update(todos=[Todo("find spoon", "completed"), Todo("spread")])

    asyncio.run(fill())


@pytest.fixture
def cut_off(folder):
    """A session whose turn was under way when its runtime stopped."""

    async def leave():
        agent = Agent(model=FunctionModel(lambda _: asyncio.Event().wait()))
        async with Runtime(".greenroom", agents=[agent], drain_seconds=0) as runtime:
            await (await runtime.sessions.create("cut")).send("unanswered")

    asyncio.run(leave())


def test_listing_a_missing_store_makes_none(cli, folder):
    assert "no store" in cli("sessions", "list").err
    assert ids(cli, "list") == [] and list(folder.iterdir()) == []


def test_lists_are_filtered_and_paged(cli, stored):
    page = cli("sessions", "list", "--limit", 2, "--json").json
    assert [info["id"] for info in page["sessions"]] == ["jam", "toast"]
    assert page["cursor"] in cli("sessions", "list", "--limit", 2).err
    assert ids(cli, "list", "--cursor", page["cursor"]) == ["tea"]
    assert ids(cli, "list", "--metadata", "team=red") == ["jam", "tea"]
    assert ids(cli, "search", "TOAST", "pass") == ["toast"]
    assert ids(cli, "search", '"(*') == []


def test_lists_are_filtered_by_state_agent_and_tenant(cli, stored, cut_off):
    assert ids(cli, "list", "--state", "streaming", "--state", "error") == ["cut"]
    assert ids(cli, "list", "--state", "idle", "--agent", "default") == ["jam", "toast", "tea"]
    assert ids(cli, "list", "--agent", "other") == ids(cli, "list", "--tenant", "acme") == []
    assert "awaiting_approval" in cli("sessions", "list", "--state", "waiting", code=2).err


def test_shared_flags_may_stand_before_the_command(cli, stored, folder):
    (folder / ".greenroom").rename("moved")
    assert len(cli("--store", "moved", "sessions", "--json", "list").json["sessions"]) == 3


def test_a_session_is_named_by_a_prefix_of_its_id_or_hash(cli, refused, stored):
    short = cli("sessions", "show", "ja", "--json").json["session"]["hash"]
    assert short in cli("sessions", "list").out
    assert texts(cli, short[:5]) == ["pass the jam", "here it is"]
    assert "several" in refused("sessions", "show", "t")


def test_show_has_the_record_todos_usage_and_messages(cli, stored):
    shown = cli("sessions", "show", "jam").out
    for part in ("2 messages", "0 tokens in", "[x] find spoon\n[ ] spread", "> pass the jam"):
        assert part in shown
    assert texts(cli, "jam", "--last", 1) == ["here it is"]


def test_an_archived_session_is_set_aside_until_it_is_unarchived(cli, refused, stored, offline):
    cli("sessions", "archive", "tea", "jam")
    assert ids(cli, "list") == ["toast"] and len(ids(cli, "list", "--all")) == 3
    assert sorted(ids(cli, "list", "--archived")) == ["jam", "tea"]
    for command in (["run", "hi"], ["chat"]):
        line = refused(*command, "--session", "tea")
        assert "`greenroom sessions unarchive" in line and "()" not in line
    cli("sessions", "unarchive", "tea")
    assert "hi" in cli("run", "--session", "tea", "hi").out


def test_rename_sets_the_title(cli, stored):
    assert cli("sessions", "rename", "tea", "High", "tea", "--json").json["title"] == "High tea"


def test_delete_takes_nothing_unless_every_name_is_found(cli, refused, stored):
    refused("sessions", "delete", "tea", "coffee")
    assert len(ids(cli, "list")) == 3
    cli("sessions", "delete", "tea", "te", "jam")
    assert ids(cli, "list") == ["toast"]


def test_a_fork_has_the_history_through_a_message_and_the_same_model(cli):
    for text in ("one", "two"):
        cli("run", "--model", "offline", "--id", "a", text)
    first = cli("sessions", "show", "a", "--json").json["messages"][1]["id"]
    assert first in cli("sessions", "show", "a").out
    cli("sessions", "fork", "a", "--through", first, "--id", "copy")
    cli("run", "--session", "copy", "three")
    assert texts(cli, "copy")[::2] == ["one", "three"]


def test_an_export_can_be_imported_into_another_store(cli, refused, stored, folder):
    cli("sessions", "export", "tea", "-o", "tea.jsonl")
    assert cli("sessions", "export", "tea").out == (folder / "tea.jsonl").read_text()
    cli("sessions", "import", "tea.jsonl", "--store", "other", "--id", "new")
    assert texts(cli, "new", "--store", "other") == texts(cli, "tea")
    assert "--force" in refused("sessions", "export", "jam", "-o", "tea.jsonl")
    assert "cannot write gone/x" in refused("sessions", "export", "jam", "-o", "gone/x")
    cli("sessions", "export", "jam", "-o", "jam.md")
    assert (folder / "jam.md").read_text().startswith("#")


def test_plain_messages_are_imported_and_can_be_continued(cli, refused, server, folder):
    plain = json.dumps([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
    cli("sessions", "import", "-", "--title", "Old", stdin=plain)
    cli("run", "--continue", "c")
    assert [each["content"] for each in server.requests[0]["messages"][1:]] == ["a", "b", "c"]
    (folder / "bad.jsonl").write_text('{"role": "user", "content": "a"}\n{"role": 7}\n')
    assert "bad.jsonl, line 2" in refused("sessions", "import", "bad.jsonl")


def test_an_import_says_what_it_left_out(cli):
    items = '[{"role": "user", "content": "a"}, {"type": "compaction", "encrypted_content": "b"}]'
    assert "Left out: encrypted summary (1)" in cli("sessions", "import", "-", stdin=items).err
    info = cli("sessions", "import", "-", "--json", stdin=items).json
    assert info["metadata"] == {"greenroom.left_out": {"encrypted summary": 1}}


def test_compact_shrinks_the_context_that_status_reports(cli, server):
    server.script("word " * 2000, "short")
    cli("run", "--id", "a", "talk " * 2000)
    assert "short" in cli("sessions", "compact", "a").out
    assert "nothing new" in cli("sessions", "compact", "a").err
    status = cli("sessions", "status", "a", "--json").json
    assert (status["provider"], status["model"], status["problem"]) == ("openai", "scripted", None)
    assert status["tokens_used"] < 100 and len(texts(cli, "a")) == 2


def test_status_needs_no_model(cli, stored):
    assert cli("sessions", "status", "tea", "--json").json["problem"] is None


def test_close_and_restore_report_what_the_session_held(cli, refused, stored, offline):
    closing = cli("sessions", "close", "jam", "--metric", "score:=0.9", "--json").json
    assert closing["state"]["metrics"] == {"score": 0.9}
    assert "sessions restore" in refused("run", "--session", "jam", "hi")
    restored = cli("sessions", "restore")
    assert "Restored" in restored.out and "warning" in restored.err
    assert "files modified" in cli("sessions", "close", "jam").out


def test_no_command_resumes_a_turn_that_it_was_not_asked_about(
    cli, refused, stored, cut_off, server
):
    before = cli("tail", "--no-follow", "--session", "cut").out
    for command in (
        "sessions list",
        "sessions status cut",
        "sessions timers cut",
        "sessions archive jam",
        "sessions compact tea",
        "sessions close toast",
        "run hello",
    ):
        cli(*command.split())
    assert "unfinished turn" in refused("sessions", "compact", "cut")
    assert cli("tail", "--no-follow", "--session", "cut").out == before
    cli("sessions", "rename", "cut", "Still cut")
    cli("sessions", "fork", "cut")
    assert not any("unanswered" in str(request) for request in server.requests)
    assert "echo: unanswered" in cli("chat", "--session", "cut").out


def test_a_turn_is_picked_up_with_the_model_that_a_flag_names(cli, cut_off, server):
    async def choose():
        async with Runtime(".greenroom") as runtime:
            await (await runtime.sessions.get("cut")).update(models={"large": "openai:stuck"})

    asyncio.run(choose())
    cli("chat", "--continue", "--model", "openai:fresh")
    assert [request["model"] for request in server.requests] == ["fresh"]


def test_cancel_ends_an_unfinished_turn_and_its_approval(cli, refused, offline):
    cli("run", "--id", "a", write("a.txt"), code=3)
    assert "sessions cancel" in refused("sessions", "archive", "a")
    assert cli("sessions", "cancel", "a", "--json").json == {"cancelled": True}
    assert cli("approvals", "--json").json == []
    assert cli("sessions", "cancel", "a").out == "No turn was running.\n"


def test_unquarantine_lets_a_session_take_input_again(cli, refused, offline):
    async def quarantine():
        async with Runtime(".greenroom", supervision=Policy(max_restarts=0)) as runtime:
            session = await runtime.sessions.create("bad")
            await crash(session)
            async for event in session.events():
                if event.topic == "session.quarantined":
                    return

    asyncio.run(quarantine())
    assert "quarantined" in cli("sessions", "status", "bad").out
    assert "sessions unquarantine" in refused("run", "--session", "bad", "hi")
    cli("sessions", "unquarantine", "bad")
    cli("run", "--session", "bad", "hi")


def test_check_finds_damage_and_repair_mends_it(cli, stored, folder):
    assert cli("check").out == "3 sessions, 10 records: no damage\n"
    [path] = [p for p in folder.rglob("sessions/**/*.jsonl") if "toast" in p.read_text()]
    path.write_text(path.read_text().replace("pass the", "drop the"))
    found = cli("check", code=1)
    assert f"{path.name}, line 2" in found.out and "greenroom repair" in found.err
    assert "damaged" in cli("sessions", "show", "toast").err
    assert "1 lost" in cli("repair").out
    assert cli("check", "--json").json["ok"] and texts(cli, "toast") == ["here it is"]


@pytest.mark.slow
@pytest.mark.skipif(not programs(), reason=MISSING)
def test_migrate_copies_a_store_to_postgresql_and_back(cli, refused, stored):
    with PostgresServer() as postgres:
        url = postgres.new_store()
        assert "gone" in refused("migrate", "gone", url)
        ended = cli("migrate", url)
        assert ended.out == "Copied and verified 3 sessions with 10 events.\n"
        assert "verify: 100%" in ended.err
        assert ids(cli, "list", "--store", url) == ids(cli, "list")
        cli("run", "--store", url, "--model", "offline", "--session", "tea", "hi")
        assert len(cli("tail", "--store", url, "--no-follow", "--json", "turn.*").lines) == 2
        cli("migrate", url, "back")
    assert texts(cli, "tea", "--store", "back")[2] == "hi"
