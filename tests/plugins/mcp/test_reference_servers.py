"""Against the MCP project's own servers and an old SDK, which `.ci/mcp-servers` installs."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.plugins.mcp.hosting import hosting, until

OLD_SERVER = """
import os
from mcp.server.fastmcp import FastMCP

server = FastMCP("old")
server.tool("pid")(lambda: os.getpid())
server.resource("notes://today", name="today")(lambda: "Buy milk.")
server.prompt("greet")(lambda name: f"Greet {name}.")
server.run()
"""


def program(name, place="node_modules/.bin"):
    folder = os.environ.get("GREENROOM_TEST_MCP_DIR")
    if not (folder and shutil.which("node")):
        pytest.skip("needs node, and GREENROOM_TEST_MCP_DIR as built by .ci/mcp-servers")
    return str(Path(folder, place, name).absolute())


async def test_the_filesystem_server_reads_freely_and_writes_once_approved(tmp_path):
    files = {"command": program("mcp-server-filesystem"), "args": ["${workspaceFolder}"]}
    note = tmp_path / "note.txt"
    async with hosting({"files": files}, tmp_path, approval="writes") as host:
        session, turn = await host.begin("files__write_file", path=str(note), content="héllo")
        async for event in turn.events():
            if event.topic == "approval.requested":
                assert not note.exists()
                await session.approve(event.data.call_id)

        assert note.read_text() == "héllo"
        assert (await host.call("files__read_text_file", path=str(note))).text == "héllo"
        missing = await host.call("files__read_text_file", path=str(tmp_path / "missing"))
        assert missing.result.outcome == "error"


async def test_the_everything_server_works_and_comes_back_when_killed_mid_call(tmp_path):
    noting_its_pid = ["-c", 'echo $$ > pid; exec "$0"', program("mcp-server-everything")]
    async with hosting({"all": {"command": "sh", "args": noting_its_pid}}, tmp_path) as host:
        assert "5" in (await host.call("all__get-sum", a=2, b=3)).text
        [image] = (await host.call("all__get-tiny-image")).images
        assert image.data.startswith(b"\x89PNG")
        pending = await host.under_way(
            "all__trigger-long-running-operation", duration=30, steps=300
        )

        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)

        assert (await host.answer(*pending)).result.outcome == "unknown"
        assert (await host.call("all__echo", message="back")).text == "Echo: back"


@pytest.mark.slow
async def test_the_everything_server_has_resources_prompts_and_a_form():
    async with hosting({"all": {"command": program("mcp-server-everything")}}) as host:
        listed = await host.value("all__list_resources")
        first = await host.call("all__read_resource", uri=listed["resources"][0]["uri"])
        assert first.result.outcome == "ok" and first.text
        blob = next(each for each in listed["templates"] if "blob" in each["uri_template"])
        uri = blob["uri_template"].replace("{resourceId}", "1")
        [document] = (await host.call("all__read_resource", uri=uri)).documents
        assert "Resource 1" in document.text

        [message] = await host.plugin.get_prompt("all", "args-prompt", {"city": "Oslo"})
        assert "Oslo" in message.text

        await until(lambda: "all__trigger-elicitation-request" in host.tools)
        session, turn, question = await host.asked("all__trigger-elicitation-request")
        await session.answer(question.id, {"name": "Ada"})
        assert "Ada" in (await host.answer(session, turn)).text


@pytest.mark.slow
async def test_a_server_on_an_old_python_sdk_connects_and_comes_back():
    old = {"command": program("python", "old-sdk/bin"), "args": ["-c", OLD_SERVER]}
    async with hosting({"old": old}) as host:
        assert host.plugin.problems == {}
        assert (await host.call("old__read_resource", uri="notes://today")).text == "Buy milk."
        [message] = await host.plugin.get_prompt("old", "greet", {"name": "Ada"})
        assert message.text == "Greet Ada."

        async with host.runtime.bus.subscribe("actor.restarted") as restarts:
            os.kill(pid := await host.value("old__pid"), signal.SIGKILL)
            await anext(restarts)
        assert await host.value("old__pid") != pid
