import asyncio
import os
import signal
import sys

import pytest

from greenroom import Image, Policy
from greenroom.plugins.mcp.tools import safe_name
from tests.plugins.mcp.hosting import hosting, replying, running, scripted, until
from tests.plugins.mcp.scripted_server import NAMES, ODD_NAMES


@pytest.fixture
async def host(tmp_path):
    async with hosting({"s": scripted()}, tmp_path) as host:
        yield host


async def test_every_page_of_tools_appears_under_names_that_reach_the_right_tool(host):
    assert [tool.spec.description for tool in host.tools.values()] == NAMES
    for name, tool in host.tools.items():
        if tool.spec.description in ODD_NAMES:
            assert await host.value(name) == tool.spec.description
    [toolset] = host.plugin.provides()
    assert toolset.instructions().endswith("Be kind.")


def test_no_two_servers_can_give_one_name():
    pairs = [("a", "b__c"), ("a__b", "c"), ("a_", "b"), ("a", "_b"), ("a.", "b"), ("a-", "b")]
    assert len({safe_name(*pair) for pair in pairs}) == len(pairs)


async def test_a_tool_that_the_server_adds_appears_and_the_others_stay_the_same(host):
    before = host.tools
    await host.call("s__grow")
    await until(lambda: "s__grown" in host.tools)
    assert host.tools["s__about"] is before["s__about"]


async def test_every_kind_of_result_reaches_the_model(host):
    content = [
        {"type": "text", "text": "Look:"},
        {"type": "image", "data": "AAE=", "mimeType": "image/png"},
        {"type": "audio", "data": "AAE=", "mimeType": "audio/wav"},
        {"type": "resource_link", "name": "notes", "uri": "file:///notes"},
        {"type": "resource", "resource": {"uri": "file:///a", "text": "inside"}},
    ]
    mixed = await host.call("s__give", content=content)
    assert mixed.images == [Image(b"\0\1", "image/png")]
    assert mixed.text.splitlines() == [
        "Look:",
        "[audio of type audio/wav, which cannot be shown]",
        "[resource notes: file:///notes]",
        "[resource file:///a]",
        "inside",
    ]
    assert await host.value("s__give", content=[], structuredContent={"a": 1}) == {"a": 1}


async def test_an_error_of_the_server_is_an_error_of_the_call_alone(host):
    pid = (await host.value("s__about"))["pid"]
    failed = await host.call("s__give", content=[{"type": "text", "text": "no"}], isError=True)
    refused = await host.call("s__refuse")
    garbled = await host.call("s__give", content=5)

    assert (failed.result.outcome, failed.text) == ("error", "no")
    assert (refused.result.outcome, refused.text) == ("error", "not like that")
    assert garbled.result.outcome == "unknown" and "does not follow" in garbled.text
    assert (await host.value("s__about"))["pid"] == pid


async def test_a_death_leaves_every_pending_call_unknown_and_the_server_comes_back(host, caplog):
    child = await host.value("s__spawn")  # it holds the server's output open
    pending = await host.under_way("s__ignore")

    answers = [await host.call("s__die", of="private words"), await host.answer(*pending)]

    assert [answer.result.outcome for answer in answers] == ["unknown", "unknown"]
    assert await host.value("s__a_b") == "a_b"
    assert not running(child)
    assert host.plugin.problems == {}
    assert "MCP server failed" in caplog.text
    assert "actor failed" not in caplog.text
    assert "private words" not in caplog.text


async def test_a_server_that_dies_while_idle_is_restarted_before_the_next_call(host):
    pid = (await host.value("s__about"))["pid"]
    async with host.runtime.bus.subscribe("actor.restarted") as restarts:
        os.kill(pid, signal.SIGKILL)
        assert (await anext(restarts)).data.name == "mcp:s"
    assert (await host.value("s__about"))["pid"] != pid


async def test_a_flood_on_stderr_and_a_stray_line_on_stdout_harm_nothing(host, capfd):
    assert await host.value("s__flood") == "flood"
    assert "noise" not in capfd.readouterr().err


async def test_a_cancelled_call_is_cancelled_at_the_server_too(host):
    session, turn = await host.under_way("s__ignore")
    await session.cancel()
    assert (await host.answer(session, turn)).result.outcome == "unknown"
    assert (await host.value("s__about"))["cancelled"] == 1


@pytest.mark.slow
async def test_a_slow_call_times_out_but_only_a_hung_server_is_replaced():
    async with hosting({"s": scripted()}, timeout=0.5) as host:
        pid = (await host.value("s__about"))["pid"]
        assert (await host.call("s__ignore")).result.outcome == "unknown"
        assert (await host.value("s__about"))["pid"] == pid

        assert (await host.call("s__hang")).result.outcome == "unknown"
        assert (await host.value("s__about"))["pid"] != pid
        assert not running(pid)


async def test_a_server_that_keeps_failing_is_given_up_and_stops_no_other(tmp_path):
    servers = {"s": scripted("once"), "good": scripted()}
    async with hosting(servers, tmp_path, supervision=Policy(max_restarts=2)) as host:
        await host.call("s__die")
        await until(lambda: "mcp:s" not in [node.name for node in host.runtime.tree().children])

        answer = await host.call("s__about")

        assert answer.result.outcome == "error"
        assert "was given up" in answer.text
        assert "never again" in answer.text
        assert (tmp_path / "starts").read_text() == "xxx"
        assert await host.value("good__a_b") == "a_b"


async def test_servers_that_cannot_start_say_why_and_stop_no_other(tmp_path, caplog):
    leaky = "import os, sys; sys.exit('bad token ' + os.environ['TOKEN'])"
    servers = {
        "missing": {"command": str(tmp_path / "nothing")},
        "leaky": {"command": sys.executable, "args": ["-c", leaky], "env": {"TOKEN": "tok-12345"}},
        "mute": {"command": sys.executable, "args": ["-c", "import sys; sys.stdin.read()"]},
        "astray": scripted(cwd="nowhere"),
        "empty": {},
        "good": scripted(),
    }
    async with hosting(servers, start_timeout=2, supervision=Policy(max_restarts=0)) as host:
        problems = host.plugin.problems
        assert await host.value("good__a_b") == "a_b"
    assert "nothing: No such file" in problems.pop("missing")
    assert "bad token *** (exit status 1)" in problems.pop("leaky")
    assert "did not answer in 2 s" in problems.pop("mute")
    assert "nowhere" in problems.pop("astray")
    assert problems == {"empty": 'it has neither a "command" nor a "url"'}
    assert "tok-12345" not in caplog.text


async def test_a_server_gets_the_variables_that_its_entry_names_and_no_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    monkeypatch.setenv("WANTED", "yes")
    async with hosting({"s": scripted(env={"GIVEN": "${WANTED}"})}, tmp_path) as host:
        about = await host.value("s__about")
    assert about["env"]["GIVEN"] == "yes"
    assert {"OPENAI_API_KEY", "WANTED"}.isdisjoint(about["env"])
    assert about["cwd"] == str(tmp_path)


@pytest.mark.parametrize(
    ("options", "free"),
    [
        ({"approval": "writes"}, {"about"}),
        ({"approval": "writes", "allow": ["s__g*", "s__a.b"]}, {"about", "give", "grow", "a.b"}),
        ({"approval": True}, set()),
        ({"approval": False}, set(NAMES)),
    ],
)
async def test_which_tools_need_approval(options, free):
    async with hosting({"s": scripted()}, **options) as host:
        assert {tool.spec.description for tool in host.tools.values() if not tool.approval} == free


@pytest.mark.parametrize("mood", ["calm", pytest.param("stubborn", marks=pytest.mark.slow)])
async def test_stopping_the_runtime_ends_the_server_and_its_children(mood):
    async with hosting({"s": scripted(mood)}) as host:
        pids = [(await host.value("s__about"))["pid"], await host.value("s__spawn")]
    assert not any(map(running, pids))


HOST = """
import asyncio
from tests.plugins.mcp.hosting import hosting, scripted

async def main():
    async with hosting({"s": scripted("stubborn")}) as host:
        print((await host.value("s__about"))["pid"], await host.value("s__spawn"), flush=True)
        await asyncio.sleep(100)

asyncio.run(main())
"""


@pytest.mark.slow
async def test_even_a_stubborn_server_does_not_outlive_a_killed_host(pytestconfig):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", HOST, stdout=asyncio.subprocess.PIPE, cwd=pytestconfig.rootpath
    )
    try:
        server, child = map(int, (await process.stdout.readline()).split())
        assert running(server) and running(child)
    finally:
        process.kill()
        await process.wait()
    await until(lambda: not (running(server) or running(child)))


async def test_a_server_that_wants_initialize_first_is_probed_only_once(tmp_path):
    async with hosting({"s": scripted("strict")}, tmp_path) as host:
        assert host.plugin.problems == {}
        await host.call("s__die")
        assert await host.value("s__a_b") == "a_b"
    assert (tmp_path / "probes").read_text() == "x"


async def test_a_tool_that_is_turned_off_is_neither_offered_nor_run(caplog):
    entry = scripted(includeTools=["give", "s__die"], disabledTools=["die", "dye"], trust=False)
    async with hosting({"s": entry}) as host:
        assert [*host.tools] == ["s__give"]
        assert (await host.call("s__die")).result.outcome == "never_ran"
        assert host.plugin.warnings["s"] == [
            'these keys of its entry have no effect: "trust"',
            "\"disabledTools\" has 'dye', which matches none of its tools",
        ]
    assert "trust" in caplog.text and "dye" in caplog.text


def offer(name, **more):
    return {"name": name, "inputSchema": {"type": "object"}, **more}


async def test_a_bad_tool_is_left_out_by_name_and_an_untyped_one_is_kept(caplog):
    tools = [
        offer("give"),
        offer("input", inputSchema={"properties": {"a": {}}}),
        offer("output", outputSchema={"description": "Anything."}),
        offer("bad", inputSchema={"type": "string"}),
        offer("worse", annotations=5),
        "no tool",
    ]
    async with hosting({"s": replying({"tools/list": {"tools": tools}})}) as host:
        assert [*host.tools] == ["s__give", "s__input", "s__output"]
        assert await host.value("s__output") == "output"
        assert [*host.plugin.problems] == ["s__bad", "s__worse", "s__(no name)"]
        assert "inputSchema.type" in host.plugin.problems["s__bad"]
        assert ["'input'" in each for each in host.plugin.warnings["s"]] == [True, False]
    assert "worse" in caplog.text


@pytest.mark.parametrize(
    ("second", "tools"),
    [
        ({"tools": [offer("b")]}, ["s__a", "s__b"]),
        ({"tools": [offer("a")], "nextCursor": ""}, ["s__a"]),
        (-32602, ["s__a"]),
    ],
)
async def test_an_empty_cursor_is_followed_and_may_be_the_end(second, tools):
    pages = {"tools/list": {"tools": [offer("a")], "nextCursor": ""}, "tools/list ": second}
    async with hosting({"s": replying(pages)}) as host:
        assert ([*host.tools], host.plugin.problems) == (tools, {})


async def test_the_cause_of_a_failure_wins_over_the_exit_that_follows_it():
    servers = {
        "list": replying({"tools/list": {"tools": 5}}),
        "hello": replying({"initialize": -32603}),
    }
    async with hosting(servers, supervision=Policy(max_restarts=0)) as host:
        problems = host.plugin.problems
    assert problems["list"].startswith("its reply does not follow the protocol: tools:")
    assert problems["hello"].startswith("MCPError: no")


SLOW_SERVER = """
import time
from mcp.server.mcpserver import Context, MCPServer

def version(context: Context) -> str:
    return context.protocol_version

time.sleep(2.5)
(server := MCPServer("slow")).add_tool(version)
server.run()
"""


@pytest.mark.slow
async def test_a_new_server_that_is_slow_to_start_still_gets_the_newest_protocol():
    async with hosting({"s": {"command": sys.executable, "args": ["-c", SLOW_SERVER]}}) as host:
        assert (await host.call("s__version")).text >= "2026-07-28"
