"""Commands beside other processes: writers, servers, pipes and signals."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from tests.fake_openai import Hold
from tests.host.cli.driving import COMMAND, write

pytestmark = pytest.mark.slow


def test_readers_work_beside_a_writer_and_others_are_pointed_to_url(start, cli, refused, server):
    tail = start("tail", "turn.*", "--json")
    tail.expect("Waiting")
    server.script(["so far", hold := Hold()])
    run = start("run", "--id", "live", "--json", "marmalade")
    hold.wait_reached()
    tail.expect("turn.started")
    assert cli("sessions", "status", "live", "--json").json["state"] == "streaming"
    for command in ("list", "show live", "search marmalade", "export live"):
        assert "marmalade" in cli("sessions", *command.split()).out
    assert "no damage" in cli("check").out
    for command in ("sessions fork live", "repair"):
        assert "--url" in (line := refused(*command.split())) and "connect" in line

    run.popen.send_signal(signal.SIGINT)
    assert run.finish() == 130
    tail.expect('"status": "cancelled"')
    tail.popen.send_signal(signal.SIGINT)
    assert tail.finish() == 130
    assert "message.added" not in tail.text


def test_a_broken_pipe_is_quiet(cli, offline):
    cli("run", "--id", "a", "hi")
    reader, writer = os.pipe()
    os.close(reader)
    commands = ("run --continue more", "sessions export a", "--help")
    started = [
        subprocess.Popen([COMMAND, *each.split()], stdout=writer, stderr=subprocess.PIPE)
        for each in commands
    ]
    os.close(writer)
    assert [(each.communicate()[1], each.returncode) for each in started] == [(b"", 141)] * 3


def test_closed_streams_do_not_stop_a_turn(cli, offline):
    ended = subprocess.run(["sh", "-c", '"$0" run --id a hi <&- >&-', COMMAND], capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")
    assert "You said: hi" in cli("sessions", "show", "a").out


def test_a_short_command_loads_no_heavy_library(offline):
    program = (
        "import sys; from greenroom.cli import main; main(['run', 'hi']); "
        "print(*sys.modules, file=sys.stderr)"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    heavy = {"aiohttp", "prompt_toolkit", "uvicorn", "litestar", "mcp", "ray", "asyncpg", "yaml"}
    heavy |= {"rich", "markdown_it", "prometheus_client"}
    assert "You said: hi" in ended.stdout and heavy.isdisjoint(ended.stderr.split())


def test_run_asks_and_delete_confirms_at_a_terminal(start, cli, offline, folder):
    run = start("run", "--id", "a", write("a.txt"), terminal=True)
    run.say("y")
    assert run.finish() == 0 and (folder / "a.txt").exists()
    delete = start("sessions", "delete", "a", terminal=True)
    delete.say("")
    assert delete.finish() == 1
    cli("sessions", "show", "a")


def serve(start, monkeypatch, *arguments):
    served = start("serve", "--port", 0, *arguments)
    served.expect("#token=")
    served.expect("\n")
    url, token = re.search(r"(http://\S+)/#token=(\S+)", served.text).groups()
    monkeypatch.setenv("GREENROOM_URL", url)
    monkeypatch.setenv("GREENROOM_TOKEN", token)
    return served


def test_every_command_works_through_a_server(start, cli, refused, offline, folder, monkeypatch):
    cli("run", "--id", "timed", "--at", "0.2s", "ring")
    served = serve(start, monkeypatch)
    tail = start("tail", "turn.delta")
    tail.expect("Waiting")
    assert "You said: hi" in cli("run", "--id", "a", "hi").out
    tail.expect("I am the offline")
    assert "You said: more" in cli("chat", "--session", "a", stdin="more\n/status\n").out
    left = cli("run", "--session", "a", "--json", write("a.txt"), code=3).json
    cli("approvals", "approve", left["approvals"][0]["call_id"])
    assert (folder / "a.txt").exists()
    assert "You said: ring" in cli("sessions", "show", "timed").out
    assert len(cli("tail", "turn.finished", "-s", "a", "--no-follow", "--json").lines) == 3
    for command in (
        "status a",
        "timers a",
        "rename a Title",
        "compact a",
        "fork a --id copy",
        "export copy -o copy.jsonl",
        "import copy.jsonl --id again",
        "close again",
        "restore",
        "archive again",
        "delete copy",
        "cancel a",
        "search more",
    ):
        cli("sessions", *command.split())
    listed = cli("sessions", "list", "--all", "--json").json["sessions"]
    assert {info["id"] for info in listed} == {"a", "again", "timed"}

    assert "server to set" in refused("run", "--allow", "all", "hi")
    monkeypatch.setenv("GREENROOM_TOKEN", "wrong")
    assert "token" in refused("sessions", "list")
    served.popen.send_signal(signal.SIGTERM)
    assert served.finish() == 0
    assert "127.0.0.1" in refused("sessions", "list")


def test_sigterm_leaves_a_turn_to_resume(start, cli, server):
    server.script([hold := Hold()], "at last")
    run = start("run", "hi")
    hold.wait_reached()
    run.popen.send_signal(signal.SIGTERM)
    assert run.finish() == 128 + signal.SIGTERM
    assert "at last" in cli("chat", "--continue").out


def test_a_named_mcp_file_gives_tools_that_need_approval(cli, offline, folder):
    pytest.importorskip("mcp")
    (folder / "adder.py").write_text(
        "from mcp.server.mcpserver import MCPServer\n"
        "server = MCPServer('adder')\n"
        "@server.tool()\n"
        "def add(a: int, b: int) -> int: return a + b\n"
        "server.run()\n"
    )
    entry = {"command": sys.executable, "args": [str(folder / "adder.py")]}
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": {"sums": entry}}))
    assert "sums__add" not in cli("plugins").out
    assert "sums__add" in cli("plugins", "--mcp", "mcp.json").out
    call = '!sums__add {"a": 20, "b": 22}'
    left = cli("run", "--mcp", "mcp.json", "--json", call, code=3).json
    assert (
        "42" in cli("approvals", "approve", left["approvals"][0]["call_id"], "--mcp=mcp.json").out
    )
    assert "42" in cli("run", "--mcp", "mcp.json", "--allow", "mcp", call).out


def test_every_line_of_the_servers_log_is_json(start):
    server = start("serve", "--model", "offline", "--port", "0", "--skills", "missing")
    server.expect("#token=")
    port = int(re.search(r"127\.0\.0\.1:(\d+)", server.text)[1])
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(b"not HTTP\r\n\r\n")
        server.expect("Invalid HTTP request")
    server.popen.terminate()
    assert server.finish() == 0
    lines = [json.loads(line) for line in server.text.splitlines() if "#token=" not in line]
    assert lines[0]["event"] == "skill not loaded"
    assert (lines[1]["logger"], lines[1]["level"]) == ("uvicorn.error", "warning")
