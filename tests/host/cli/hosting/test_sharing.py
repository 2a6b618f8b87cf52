"""A second command works through the process that holds the store, and takes over from it."""

import asyncio
import json
import os
import signal
import stat
import time

import pytest

from greenroom import Runtime
from greenroom.cli.config.settings import Settings
from greenroom.cli.hosting import guest, hosts, profile
from tests.fake_openai import Call, Hold
from tests.host.cli.driving import APP, CTRL_C, CTRL_D, advised, effects, write
from tests.postgres_server import MISSING, PostgresServer, programs

slow = pytest.mark.slow


@pytest.fixture
def holder(start):
    """Starts a chat, and waits until it holds the store."""

    def holder(*flags):
        chat = start("chat", *flags)
        chat.type("/help\n")
        chat.expect("Alt-Enter")
        return chat

    return holder


def leave(chat, how):
    chat.kill() if how == "kill" else chat.type("/quit\n")
    assert chat.finish() == (-signal.SIGKILL if how == "kill" else 0)


def until_a_tool_begins(run):
    run.expect("* slow")
    while not effects():
        time.sleep(0.01)
        assert run.popen.poll() is None


def said(cli, session, *flags):
    events = cli("tail", "message.added", "-s", session, "--no-follow", "--json", *flags).lines
    return [part["text"] for each in events for part in each["data"]["parts"] if "text" in part]


def test_a_second_command_keeps_its_own_flags_or_is_refused_by_name(
    holder, cli, refused, server, folder, monkeypatch
):
    holder("--model", "offline")
    assert stat.S_IMODE((folder / ".greenroom/socket").stat().st_mode) == 0o600
    flags = ("--id", "a", "--temperature", "0.5", "--tools", "grep")
    assert cli("run", *flags, "hi \udcff").out == "echo: hi \ufffd\n"
    [request] = server.requests
    assert (request["model"], request["temperature"], len(request["tools"])) == ("scripted", 0.5, 1)
    assert "echo: more" in cli("chat", "-c", stdin="more\n/status\n/fork\n/sessions\n").out
    cli(*advised(cli("run", "-m", "offline", write("a.txt"), code=3), "approve"))
    assert (folder / "a.txt").exists()

    (folder / "sub").mkdir()
    (folder / "shop.py").write_text(APP)
    (folder / "mcp.json").write_text('{"mcpServers": {}}')
    (folder / "a.toml").write_text("[plugins.shell]\nnetwork = true")
    for flag, named in {
        "--app shop:clerk": "--app (none there, shop:clerk here)",
        "--workspace sub": "--workspace",
        "--allow shell": "--allow (none there, shell here)",
        "--no-sandbox": "--sandbox (on there, off here)",
        "--mcp mcp.json": "--mcp",
        "--skills sub": "--skills",
        "--config a.toml": "[plugins]",
        "--instructions terse": "--instructions",
        "--no-agents-md": "--agents-md",
        "--auto-title": "--auto-title",
        "--no-reveal-errors": "--reveal-errors",
    }.items():
        assert named in refused("run", *flag.split(), "hi")

    for name, named in {"OPENAI_WIRE_API": "OPENAI_WIRE_API", "https_proxy": "proxy"}.items():
        with monkeypatch.context() as patch:
            patch.setenv(name, "chat")
            assert named in refused("run", "hi")
    monkeypatch.setenv("OPENAI_API_KEY", "hunter2")
    assert "OPENAI_API_KEY" in (line := refused("run", "hi")) and "hunter2" not in line
    monkeypatch.setenv("GREENROOM_MODEL", "offline")
    assert "OPENAI_API_KEY" in refused("run", "--session", "a", "hi")
    cli("run", "hi")
    assert len(server.requests) == 2


def test_sessions_are_changed_through_a_holder_which_starts_none_of_their_work(
    holder, cli, refused, offline, folder
):
    cli("run", "--id", "done", "hi")
    cli("run", "--id", "asks", write("a.txt"), code=3)
    cli("run", "--id", "later", "--at", "1d", write("b.txt"))
    holder("--allow", "all", "--no-sandbox", "--instructions", "terse")
    for command in ("rename later x", "cancel later", "compact later", "rename asks x"):
        assert "would start in the process" in refused("sessions", *command.split())
    assert cli("sessions", "rename", "done", "Done", "--json").json["title"] == "Done"
    assert cli("sessions", "compact", "done", "--json").json["summary"]
    assert cli("sessions", "cancel", "asks", "--json").json["cancelled"]
    assert cli("sessions", "archive", "asks", "--json").json["archived"]
    cli("sessions", "delete", "later")
    assert [each["id"] for each in cli("sessions", "list", "--json").json["sessions"]] == ["done"]
    assert not list(folder.glob("*.txt"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("written", ["${SHOP_DB}", "${env:SHOP_DB}", "${SHOP_DB:-test}"])
def test_the_variables_of_an_mcp_file_are_part_of_it(folder, monkeypatch, written, encoding):
    (folder / "mcp.json").write_text(json.dumps({"db": {"url": written}}), encoding)
    before = profile.of(settings := Settings(mcp=("mcp.json",)))
    monkeypatch.setenv("SHOP_DB", "live")
    assert profile.differences(settings, before, profile.of(settings), [], turns=True) == ["--mcp"]


async def test_an_input_whose_reply_was_lost_with_the_holder_runs_once(monkeypatch):
    settings = Settings(model="offline")
    opening, second = hosts.running(settings), hosts.running(settings)
    async with opening as first, second as visitor:
        session, replies = await visitor.sessions.create("a"), guest._replies

        async def cut_off(*arguments):
            monkeypatch.setattr(guest, "_replies", replies)
            await anext(replies(*arguments))
            await first.stop()
            yield await anext(replies(*arguments))

        monkeypatch.setattr(guest, "_replies", cut_off)
        await (await session.send("hi")).result()
        assert visitor.runtime.ready and (await session.info()).turn_count == 1


async def test_another_user_is_neither_served_nor_trusted(monkeypatch):
    async with hosts.running(Settings()):
        monkeypatch.setattr(os, "geteuid", lambda: 54321)
        reader, writer = await asyncio.open_unix_connection(".greenroom/socket")
        assert await reader.read() == b""
        writer.close()
        with pytest.raises(guest.CommandError, match="another user"):
            await hosts.running(Settings()).__aenter__()


@slow
def test_a_sandboxed_command_is_not_served_by_the_holder_of_another_store(holder, cli, offline):
    holder("--no-sandbox")
    code = "import socket as s; c = s.socket(s.AF_UNIX); c.connect('.greenroom/socket')"
    command = {"command": f'/usr/bin/python3 -c "{code}; print(len(c.recv(1)))"'}
    ended = cli("run", "--store", "other", "--allow", "shell", f"!shell {json.dumps(command)}")
    assert ended.out.strip() == "shell: 0"


async def test_a_writer_that_takes_no_guests_is_said_to_be_one(monkeypatch):
    monkeypatch.setattr(guest, "_NO_SOCKET_SECONDS", 0)
    async with Runtime(".greenroom"):
        with pytest.raises(guest.StoreLocked, match="takes no commands"):
            await hosts.running(Settings()).__aenter__()


async def test_a_store_with_a_long_path_is_shared(folder):
    (deep := folder / ("long" * 40)).mkdir()
    settings = Settings(store=str(deep / "store"))
    async with hosts.running(settings) as first, hosts.running(settings) as second:
        await second.sessions.create("a")
        assert (await first.sessions.last()).id == "a"
    assert not (deep / "store/socket").exists()


@slow
def test_looser_settings_are_not_inherited(holder, cli, refused, offline, folder):
    holder("--allow", "files", "--no-sandbox", "--small-model", "offline")
    line = refused("run", write("a.txt"))
    assert all(name in line for name in ("--allow", "--sandbox", "--small-model"))
    assert not (folder / "a.txt").exists()
    same = ("--allow", "write_file,edit_file", "--no-sandbox", "--small-model", "offline")
    cli("run", *same, write("a.txt"))


@slow
def test_an_app_must_have_the_same_code_and_model(holder, cli, refused, server, folder):
    (folder / "shop.py").write_text(APP)
    holder("--app", "shop:clerk", "--model", "openai:other")
    assert "--model (openai:other there, none here)" in refused("run", "--app", "shop:clerk", "hi")
    run = ("run", "--app", "shop.py:clerk", "--model", "offline", "hi")
    assert "You said: hi" in cli(*run).out
    (folder / "shop.py").write_text(APP + "# changed")
    assert "its code is not the same" in refused(*run)


@slow
def test_an_app_must_have_the_same_modules_variables_and_folder(
    holder, cli, refused, folder, monkeypatch
):
    (folder / "rules.py").write_text("import os\ndef is_dry(): return os.getenv('DRY_RUN')")
    (folder / "shop.py").write_text("import rules" + APP)
    run = ("run", "--app", folder / "shop.py:clerk", "--workspace", folder)
    run += ("--store", folder / "store")
    holder(*run[1:])
    monkeypatch.setenv("UNRELATED", "1")
    cli(*run, "hi")
    monkeypatch.setenv("DRY_RUN", "1")
    monkeypatch.chdir(folder.parent)
    (folder / "rules.py").write_text("import os\ndef is_dry(): return not os.getenv('DRY_RUN')")
    line = refused(*run, "hi")
    assert all(each in line for each in ("DRY_RUN", "current folder", "its code is not the same"))


@slow
def test_cancelling_through_a_holder_does_not_pick_up_the_turn(holder, start, cli, server):
    server.script([hold := Hold()])
    run = start("run", "--id", "a", "hi")
    hold.wait_reached()
    run.kill()
    first = holder()
    assert cli("sessions", "cancel", "a", "--json").json["cancelled"]
    leave(first, "quit")
    assert len(server.requests) == 1


@slow
def test_a_signal_is_stored_beside_a_holder_that_lacks_the_app(holder, cli, flows, offline):
    cli("run", "--app", "flows:claim", "--id", "a", "go", code=3)
    holder()
    assert cli("signal", "a", "paid", "--json", code=0).json["status"] == "stored"


@slow
@pytest.mark.parametrize("interrupted", [False, True])
def test_a_holder_that_leaves_waits_for_a_guests_tool(holder, start, folder, interrupted):
    (folder / "shop.py").write_text(APP)
    first = holder("--app", "shop:clerk")
    run = start("run", "--app", "shop:clerk", f'!slow {{"seconds": {60 if interrupted else 9}}}')
    until_a_tool_begins(run)
    first.type("/quit\n")
    first.expect("waiting for another command's tool")
    if interrupted:
        first.popen.send_signal(signal.SIGINT)
    assert (first.finish(), run.finish()) == (0, 0)
    assert effects() == ["began"] + ["ended"] * (not interrupted)


async def test_a_holder_that_leaves_starts_no_tool_that_it_might_cut_off(server, monkeypatch):
    monkeypatch.setattr("greenroom.cli.hosting.holder._GRACE_SECONDS", 0)
    settings = Settings(model="openai:scripted")
    server.script([hold := Hold(), Call("read_file", {"path": "a.txt"})])
    async with hosts.running(settings) as first, hosts.running(settings) as second:
        await (await second.sessions.create("a")).send("hi")
        await hold.reached()
        stop = first.stop
        monkeypatch.setattr(first, "stop", lambda: hold.release() or stop())
    async with Runtime(".greenroom", read_only=True) as stored:
        messages = await (await stored.sessions.get("a")).messages()
    assert [message.role for message in messages] == ["user", "assistant"]


@slow
def test_a_new_holder_with_looser_settings_is_refused_too(holder, offline, folder):
    first, second = holder(), holder()
    leave(first, "quit")
    holder("--allow", "all")
    second.type(write("a.txt") + "\n/quit\n")
    second.expect("--allow (all there, none here)")
    assert second.finish() == 1 and not (folder / "a.txt").exists()


@slow
@pytest.mark.parametrize("how", ["quit", "kill"])
def test_several_guests_in_mid_turn_outlive_their_holder(holder, start, cli, server, how):
    first, runs = holder(), {}
    for name in "abc":
        server.script(["half", hold := Hold()])
        runs[name] = start("run", "--id", name, name)
        hold.wait_reached()
    leave(first, how)
    for name, run in runs.items():
        assert run.finish() == 0 and run.text.count(f"echo: {name}") == 1
        assert said(cli, name) == [name, f"echo: {name}"]


@slow
def test_many_runs_at_once_each_run_once(start, cli, offline):
    runs = [start("run", "--id", "all", f"n{number}") for number in range(8)]
    assert [run.finish() for run in runs] == [0] * 8, [run.text for run in runs]
    assert sorted(said(cli, "all")[::2]) == [f"n{number}" for number in range(8)]


@slow
@pytest.mark.parametrize(
    ("how", "seconds", "done"), [("quit", 1, ["began", "ended"]), ("kill", 60, ["began"])]
)
def test_a_guests_tool_is_never_started_twice(holder, start, folder, how, seconds, done):
    (folder / "shop.py").write_text(APP)
    first = holder("--app", "shop:clerk")
    run = start("run", "--app", "shop:clerk", f'!slow {{"seconds": {seconds}}}')
    until_a_tool_begins(run)
    leave(first, how)
    assert run.finish() == 0 and effects() == done


@slow
def test_a_chat_keeps_its_approval_timers_and_keys_through_takeovers(holder, start, server, folder):
    first = holder()
    server.script(Call("write_file", {"path": "a.txt", "content": "text"}), "written")
    chat = start("chat", terminal=True)
    chat.say("write")
    chat.expect("+text")
    leave(first, "kill")
    chat.say("y")
    chat.expect("written")

    second = start("chat", terminal=True)
    server.script([hold := Hold()])
    second.say("wait")
    hold.wait_reached()
    second.type(CTRL_C)
    second.expect("(cancelled)")
    second.say("/at 2s ring")
    second.expect("TIMER")
    chat.at_prompt(CTRL_D)
    assert chat.finish() == 0
    second.expect("echo: ring")


@slow
def test_a_run_beside_serve_goes_on_when_the_server_stops(start, cli, server):
    served = start("serve", "--model", "offline", "--port", 0)
    served.expect("#token=")
    assert cli("run", "hi").out == "echo: hi\n"
    server.script([hold := Hold()])
    run = start("run", "again")
    hold.wait_reached()
    served.popen.terminate()
    assert (served.finish(), run.finish()) == (0, 0) and "echo: again" in run.text


@slow
def test_a_suspended_guest_does_not_hold_up_the_holder(holder, start, server):
    first = holder()
    server.script([hold := Hold(), *["x" * 10_000] * 200])
    run = start("run", "--json", "hi")
    hold.wait_reached()
    run.popen.send_signal(signal.SIGSTOP)
    hold.release()
    leave(first, "quit")
    run.popen.send_signal(signal.SIGCONT)
    assert run.finish() == 0 and len(json.loads(run.text.splitlines()[-1])["text"]) == 2_000_000


@slow
def test_a_guest_says_that_its_holder_is_suspended(holder, start, offline):
    (first := holder()).popen.send_signal(signal.SIGSTOP)
    run = start("run", "hi")
    run.expect("is it suspended?")
    first.popen.send_signal(signal.SIGCONT)
    assert run.finish() == 0 and "You said: hi" in run.text


@slow
def test_an_incognito_chat_stays_in_its_own_process(holder, cli, offline):
    first, private = holder("--allow", "all"), holder("--incognito")
    private.type('!read_file {"path": ".greenroom/.gitignore"}\n')
    private.expect("is in the session store")
    leave(first, "kill")
    private.type("/history\n")
    private.expect("> !read_file")
    assert cli("sessions", "list", "--json").json["sessions"] == []


@slow
def test_a_database_is_shared_and_taken_over(holder, start, cli, server, tmp_path, monkeypatch):
    if not programs():
        pytest.skip(MISSING)
    with PostgresServer() as database:
        monkeypatch.setenv("HOME", str(tmp_path))
        store = ("--store", database.new_store())
        first = holder(*store)
        server.script([hold := Hold()])
        run = start("run", *store, "--id", "a", "hi")
        hold.wait_reached()
        leave(first, "kill")
        assert run.finish() == 0 and said(cli, "a", *store) == ["hi", "echo: hi"]
