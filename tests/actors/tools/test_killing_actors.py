"""A real process on a real store, killed again and again while durable actors are called."""

import asyncio
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from random import Random

import pytest

from greenroom import Runtime
from tests.actors.tools import killed_shop
from tests.actors.tools.shopping import Cart, Shelf
from tests.plugins.postgres.conftest import server, url  # noqa: F401
from tests.scripting import stored

KILLS = 10


def live(store, life, orders, told, kill_after=None, delay=0):
    command = [sys.executable, "-m", killed_shop.__name__, store, str(life), str(orders)]
    root = Path(__file__).parents[3]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as child:
        try:
            for number, line in enumerate(child.stdout):
                told[line.split()[0]].append(line.split()[1])
                if number == kill_after:
                    time.sleep(delay)
                    child.kill()
        except BaseException:
            child.kill()
            raise
    return child.returncode


async def audit(store, told):
    """Gives how many calls were started again because a kill had cut them off."""
    again = 0
    async with Runtime(store, read_only=True) as runtime:
        for name in killed_shop.CUSTOMERS:
            if name.startswith("shelf"):
                items = await runtime.actor(Shelf, name).show()
                assert [item for item in items if item in told[name]] == told[name]
                assert len(items) == len(set(items))
                continue
            starts = await stored(runtime, "tool.started", name)
            asked = {start.call_id: start.arguments["item"] for start in starts}
            ends = await stored(runtime, "tool.finished", name)
            succeeded = [asked[end.call_id] for end in ends if end.outcome == "ok"]
            assert await runtime.actor(Cart, name).show() == succeeded
            turns = Counter(each.status for each in await stored(runtime, "turn.finished", name))
            calls_a_turn = 2 if name.startswith("flow") else 1
            assert len(set(succeeded)) == len(succeeded) >= calls_a_turn * turns["completed"]
            assert turns["completed"] + turns["failed"] >= len(told[name])
            again += len(starts) - len(asked)
    return again


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["files", "url"])
def test_a_kill_neither_loses_nor_repeats_a_change(request, tmp_path, kind):
    store = str(tmp_path) if kind == "files" else request.getfixturevalue(kind)
    random, told = Random(KILLS), defaultdict(list)
    for life in range(KILLS):
        killed = live(store, life, 10**4, told, random.randint(30, 120), random.random() / 50)
        assert killed == -signal.SIGKILL
    assert live(store, KILLS, 1, told) == 0
    again = asyncio.run(audit(store, told))
    assert again, "no kill fell within a call"
    print(f"{KILLS} kills, {sum(map(len, told.values()))} orders, {again} calls made again")
