import os
import shutil
import socket

import pytest

from greenroom import Agent, InvalidArgument, Runtime, ToolCall
from greenroom.plugins.tools import Shell, sandbox
from greenroom.testing import FunctionModel
from tests.plugins.tools.calling import Pulse, calling, first

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
either_way = pytest.mark.parametrize(
    "boxed",
    [pytest.param(True, marks=needs_bubblewrap), pytest.param(False, marks=pytest.mark.slow)],
)

HOLD = "exec 7>pulse; echo >&7; sleep 100 & sleep 100"
MIB = 2**20


@either_way
async def test_a_command_gives_its_output_and_status_and_is_counted(work, boxed):
    async with calling(work, Shell(allow=True, sandbox=boxed)) as call:
        text = await call.ok("shell", command=r"pwd; echo b >&2; cat; printf 'é\xff'; echo c >f")
        assert text == f"{work}\nb\né\ufffd"
        assert await call.error("shell", command="cat f; exit 3") == "c\n[exit status 3]"
        assert await call.error("shell", command="kill -9 $$") == "[exit status 137]"
        assert "NUL" in await call.error("shell", command="echo \0")
        assert "too long" in await call.error("shell", command=":" + " " * 3_000_000)
        assert (await call.session.summary()).commands_run == 3


async def test_a_command_waits_for_approval_unless_allowed(work):
    async with calling(work, Shell(allow=["write_file"], sandbox=False)) as call:
        turn = await call.send(("shell", {"command": "touch f"}))
        await call.session.deny((await first(turn, "approval.requested")).call_id)
        await turn.result()
    assert not (work / "f").exists()


@either_way
async def test_a_background_child_neither_holds_the_call_nor_outlives_it(work, boxed):
    pulse = Pulse(work / "pulse")
    async with calling(work, Shell(allow=True, sandbox=boxed)) as call:
        leave = "setsid" if boxed else ""
        command = f"exec 7>pulse; {leave} sleep 100 & echo left"
        assert await call.ok("shell", command=command) == "left\n"
        await pulse.stopped()


async def test_a_command_that_timed_out_is_not_repeated_without_approval(work):
    model = FunctionModel(lambda _: ToolCall("shell", {"command": "echo paid >>log; sleep 100"}))
    shell = Shell(allow=True, sandbox=False, timeout=0.5)
    agents = [Agent(model=model, tools=["*"])]
    async with Runtime(":memory:", agents=agents, plugins=[shell], workspace=work) as runtime:
        turn = await (await runtime.sessions.create()).send("Pay.")
        assert (await first(turn, "approval.requested")).repeat
    assert (work / "log").read_text() == "paid\n"


@either_way
async def test_a_timeout_kills_the_whole_group_and_keeps_the_output(work, boxed):
    pulse = Pulse(work / "pulse")
    async with calling(work, Shell(allow=True, sandbox=boxed, timeout=0.5)) as call:
        text = await call.unknown("shell", command=f"trap '' TERM; echo so far; {HOLD}", timeout=99)
        assert text.startswith("so far\n[killed: it timed out after 0.5 s")
        await pulse.stopped()


@either_way
async def test_a_cancel_kills_the_whole_group(work, boxed):
    pulse = Pulse(work / "pulse")
    async with calling(work, Shell(allow=True, sandbox=boxed)) as call:
        turn = await call.send(("shell", {"command": HOLD}))
        await pulse.started()
        await call.session.cancel()
        await pulse.stopped()
        assert (await call.results(turn))[0].result.outcome == "cancelled"


HOST = """
import asyncio, pathlib, sys
from greenroom.plugins.tools import Shell
from tests.plugins.tools.calling import calling

async def main(work, boxed, command):
    async with calling(pathlib.Path(work), Shell(allow=True, sandbox=boxed == "True")) as call:
        await call("shell", command=command)

asyncio.run(main(*sys.argv[1:]))
"""


@either_way
async def test_a_command_dies_with_a_killed_host_and_is_not_run_again(work, boxed):
    pulse = Pulse(work / "pulse")
    await pulse.kill_host(HOST, work, str(boxed), f"echo ran >>log; {HOLD}")
    async with calling(work, Shell(allow=True, sandbox=boxed)) as call:
        await call.session.wait_idle()
        assert (await call.session.messages())[2].result.outcome == "unknown"
    assert (work / "log").read_text() == "ran\n"


@either_way
async def test_long_output_keeps_both_ends_and_endless_output_is_stopped(work, boxed):
    async with calling(work, Shell(allow=True, sandbox=boxed, output=14)) as call:
        text = await call.ok("shell", command="seq 100000")
        assert text == "1\n2\n3\n4\n[588,881 bytes of output cut]\n100000\n"
        text = await call.unknown("shell", command="yes")
        assert "[killed: it wrote more than" in text
        assert len(text) < 200


@either_way
async def test_a_command_gets_no_keys(work, boxed, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "swordfish")
    async with calling(work, Shell(allow=True, sandbox=boxed, env={"GIVEN": "yes"})) as call:
        text = await call.ok("shell", command="env; cat /proc/*/environ; :" if boxed else "env")
    assert "GIVEN=yes" in text
    assert "swordfish" not in text


@needs_bubblewrap
async def test_memory_is_bounded_for_one_process_for_several_and_in_tmp(work):
    hog = "dd if=/dev/zero bs={}M count=1 | sleep 100"
    async with calling(work, Shell(allow=True, memory=64 * MIB)) as call:
        assert "memory" in await call.error("shell", command="dd if=/dev/zero bs=99M count=1")
        text = await call.unknown(
            "shell", command=f"for i in 1 2 3; do {hog.format(30)} & done; wait"
        )
        assert "[killed: it used more than 67,108,864 bytes of memory" in text
        if "--size" in sandbox._options(shutil.which("bwrap")):
            assert "No space" in await call.error("shell", command="head -c 20M /dev/zero >/tmp/f")


@needs_bubblewrap
async def test_a_command_with_too_many_processes_is_killed(work, monkeypatch):
    monkeypatch.setattr("greenroom.plugins.tools.command._PROCESSES", 8)
    async with calling(work, Shell(allow=True)) as call:
        text = await call.unknown("shell", command="for i in {1..9}; do sleep 100 & done; wait")
    assert "more than 8 processes" in text


@needs_bubblewrap
async def test_only_the_workspace_is_writable_and_nothing_beside_it_shows(work):
    outside = work.parent / "outside"
    (work / "link").symlink_to(outside)
    async with calling(work, Shell(allow=True)) as call:
        for path in (outside / "secret.txt", "link/secret.txt"):
            assert "No such file" in await call.error("shell", command=f"cat {path}")
        places = "/ /usr /etc /dev /proc/sys/kernel/hostname /etc/passwd . /tmp"
        probe = f"for p in {places}; do [ -w $p ] && echo $p; done"
        assert await call.ok("shell", command=probe) == ".\n/tmp\n"
        await call.ok("shell", command="touch /tmp/leftover ~/note; [ ! -e /etc/shadow ]")
        await call.error("shell", command="ls /tmp/leftover")
        assert "0000000000000000" in await call.ok("shell", command="grep CapEff /proc/self/status")
        held = await call.ok("shell", command="ls -l /proc/[0-9]*/fd/ 2>&1; :")
        assert str(work) not in held
    async with calling(work, Shell(allow=True, readable=[work.parent])) as call:
        assert await call.ok("shell", command="cat link/secret.txt; touch f") == "swordfish\n"
        assert "Read-only" in await call.error("shell", command="touch link/new")
    assert os.listdir(outside) == ["secret.txt"]


@needs_bubblewrap
@pytest.mark.parametrize("store", [".greenroom", "var/lib/store", "../outside/store"])
async def test_the_store_cannot_be_read_changed_or_moved(work, store):
    async with calling(work, Shell(allow=True, readable=[work.parent]), store=store) as call:
        assert await call.ok("shell", command=f"ls -A {store}") == "[no output]"
        top = store.removeprefix("../").split("/")[0]
        for command in (f"touch {store}/x", f"rm -r {store}", f"mv {top} moved"):
            await call.error("shell", command=command)
        assert (work / store / "index.sqlite").exists()


@needs_bubblewrap
async def test_the_home_folder_is_hidden_even_inside_the_workspace(work, monkeypatch):
    (work / "home").mkdir()
    (work / "home/key").write_text("swordfish")
    async with calling(work, Shell(allow=True)) as call:
        monkeypatch.setenv("HOME", str(work / "home"))
        assert await call.ok("shell", command="ls -A home ~/key 2>&-; :") == "home:\n"
        monkeypatch.setenv("HOME", str(work))
        assert "Choose a project's folder" in await call.error("shell", command="ls")


@needs_bubblewrap
@pytest.mark.parametrize("network", [False, True])
async def test_the_network_is_out_of_reach_unless_granted(work, network):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        command = f"echo hello >/dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        async with calling(work, Shell(allow=True, network=network)) as call:
            result = await call("shell", command=command)
        if network:
            with listener.accept()[0] as connection:
                assert connection.recv(10) == b"hello\n"
        else:
            assert "Connection refused" in result.text
            with pytest.raises(BlockingIOError):
                listener.accept()


@needs_bubblewrap
@pytest.mark.parametrize("old_bubblewrap", [False, True])
async def test_a_command_sees_only_the_turns_allowed_paths(work, monkeypatch, old_bubblewrap):
    if old_bubblewrap:
        monkeypatch.setattr(sandbox, "_options", lambda program: frozenset())
    (work / "src").mkdir()
    (work / "note").touch()
    (work / "private").touch()
    (work / "link").symlink_to(work.parent / "outside")
    paths = ("src", "note", "link", ".greenroom", "missing")
    async with calling(work, Shell(allow=True)) as call:
        command = "ls -A; echo a >src/a; echo b >note"
        assert await call.ok("shell", paths=paths, command=command) == "note\nsrc\n"
        assert "Read-only" in await call.error("shell", paths=paths, command="touch new")
        assert await call.ok("shell", paths=(), command="ls -A") == "[no output]"
    assert ((work / "src/a").read_text(), (work / "note").read_text()) == ("a\n", "b\n")


async def test_without_a_sandbox_a_turn_with_allowed_paths_runs_no_command(work):
    async with calling(work, Shell(allow=True, sandbox=False)) as call:
        assert "only a sandbox" in await call.error("shell", paths=("src",), command="touch f")
    assert not (work / "f").exists()


@pytest.mark.parametrize(
    ("place", "remedy"),
    [
        ("nowhere", "apt install bubblewrap"),
        ("work", "apt install bubblewrap"),
        ("outside", "(no permission). Let it make user namespaces"),
    ],
)
async def test_where_no_sandbox_is_to_be_had_it_refuses_and_names_the_remedy(
    work, monkeypatch, place, remedy
):
    if (folder := work.parent / place).exists():
        (folder / "bwrap").write_text("#!/bin/sh\necho no permission >&2; exit 1")
        (folder / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    async with calling(work, Shell(allow=True)) as call:
        text = await call.error("shell", command=">f")
    assert remedy in text
    assert "Shell(sandbox=False)" in text
    assert not (work / "f").exists()


@pytest.mark.parametrize(
    "bad",
    [{"sandbox": None}, {"network": "no"}, {"timeout": 0}, {"readable": ["?"]}, {"env": {"A": 1}}],
)
def test_bad_settings_are_refused_by_name(bad):
    with pytest.raises(InvalidArgument, match=next(iter(bad))):
        Shell(**bad)
