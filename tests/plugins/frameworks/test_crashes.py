"""A finished request is not made again, and a tool starts at most once."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import pytest

from greenroom import hosted
from greenroom.testing import crash_test
from tests.fake_openai import Call, Hold

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]

APP = '''
import asyncio, os, time
from pathlib import Path
from tests.plugins.frameworks import their_agents

def note(name):
    with Path("effects").open("a") as effects:
        print(name, file=effects)

async def look_up() -> str:
    """Find the order."""
    note("look_up")
    return "A-17"

async def charge() -> str:
    """Charge the card."""
    note("charge")
    await asyncio.sleep(100)

def ship() -> str:
    """Send the parcel."""
    note("ship")
    time.sleep(100)

agent = getattr(their_agents, os.environ["FRAMEWORK"])(os.environ["URL"], [look_up, charge, ship])
'''


async def test_kill_9_in_parallel_tools_and_then_in_a_request(build, server, tmp_path):
    (tmp_path / "shop.py").write_text(APP)
    effects, hold = tmp_path / "effects", Hold()
    both = [Call("charge", {}, "c2"), Call("ship", {}, "c3")]
    server.script(Call("look_up", {}, "c1"), both, ["Let me ", hold], "Please check.")
    settings = {"FRAMEWORK": build.__name__, "URL": server.url, "PYTHONPATH": str(ROOT)}

    async def start():
        return await asyncio.create_subprocess_exec(
            *(Path(sys.executable).with_name("greenroom"), "run", "--app", "shop:agent"),
            *("--store", "data", "--id", "s", "--key", "k", "buy it"),
            cwd=tmp_path,
            env=os.environ | settings | {"HOME": str(tmp_path)},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
        )

    async def both_have_started():
        while not (effects.exists() and len(effects.read_text().split()) == 3):
            await asyncio.sleep(0.02)

    for moment in (both_have_started, hold.reached):
        process = await start()
        try:
            await asyncio.wait_for(moment(), 50)
        finally:
            process.kill()
        assert await process.wait() == -signal.SIGKILL
    process = await start()
    printed, _ = await process.communicate()
    assert (process.returncode, printed.decode().strip()) == (0, "Please check.")
    assert sorted(effects.read_text().split()) == ["charge", "look_up", "ship"]
    assert (len(server.requests), server.refused) == (4, [])
    results = [m["content"] for m in server.requests[-1]["messages"] if m["role"] == "tool"]
    assert ["Outcome unknown" in text for text in results] == [False, True, True]


async def test_a_crash_after_any_event_repeats_no_tool(build, server):
    effects = []

    async def charge() -> str:
        """Charge the card."""
        effects.append("charge")
        return "charged"

    def ship() -> str:
        """Send the parcel."""
        effects.append("ship")
        return "shipped"

    def answer(body):
        if len(body["messages"]) == 1:
            return ["One moment.", Call("charge", {}, "c1"), Call("ship", {}, "c2")]
        return f"{len(body['messages'])} messages"

    def fresh():
        effects.clear()
        server.requests.clear()
        return agent

    def check(results):
        assert [result.text for result in results] == ["4 messages", "6 messages"]
        assert len(effects) == len(set(effects))
        assert len(server.requests) <= 4  # the one that the crash cut off is made again

    server.default = answer
    agent = hosted(build(server.url, [charge, ship]), approval=["charge"])
    report = await crash_test(fresh, "buy it", "thanks", check=check, timeout=30)
    assert report, str(report)
    assert (report.crashes > 10, server.refused) == (True, [])
