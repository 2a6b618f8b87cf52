"""The tests that need Ray are in `isolated/`. They run in a network namespace of their own."""

import asyncio
import pickle
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from greenroom import InvalidArgument, Runtime
from greenroom.shards import Shards
from greenroom.shards.wire import pack
from greenroom.testing import Clock
from tests.actors.tools.shopping import call
from tests.host.client.cast import agents, waiting_agents
from tests.host.shards import isolation

URL = "postgresql://127.0.0.1/unused"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("acting", "conforming", "crossing", "documented", "failing"),
        *("hanging", "joining", "operating", "tenants"),
    ],
)
def test_on_a_ray_cluster(name):
    if reason := isolation.obstacle():
        pytest.skip(reason)
    path = Path(__file__).with_name("isolated") / f"{name}.py"
    ended = isolation.run(
        *(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", path),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert ended.returncode == 0, ended.stdout


@pytest.mark.skipif(not find_spec("ray"), reason="the ray extra is not installed")
@pytest.mark.parametrize(
    ("store", "options", "complaint"),
    [
        ("data", {"shards": 2}, "postgresql://"),
        (URL, {"shards": 0}, "from 1 to 64"),
        (URL, {"shards": 65}, "from 1 to 64"),
        (URL, {"shards": 2, "hang_seconds": 0}, "at least 1"),
        (URL, {"shards": 2, "read_only": True}, "always write"),
        (URL, {"shards": 2, "clock": Clock()}, "one process"),
        (URL, {"shards": 2, "deps": (each for each in ())}, "another process"),
    ],
)
def test_what_can_never_work_is_refused_before_anything_starts(store, options, complaint):
    with pytest.raises(InvalidArgument, match=complaint):
        Shards(store, ray="127.0.0.1:6379", **options)


@pytest.mark.skipif(not find_spec("ray"), reason="the ray extra is not installed")
def test_every_kind_of_agent_can_be_sent_to_a_shard():
    sent = agents() + waiting_agents()
    assert [agent.name for agent in pickle.loads(pack(sent))] == [agent.name for agent in sent]


def test_an_actor_class_that_no_shard_can_import_is_sent_whole():
    code = """
import pickle, sys, msgspec
from greenroom import Agent, DurableActor, actor_tools, tool, tool_actor
from greenroom.shards.wire import pack

class Count(msgspec.Struct):
    calls: int = 0

@tool_actor(scope="session")
class Counter(DurableActor):
    state: "Count"

    @tool
    def bump(self) -> int:
        self.state.calls += 1
        return self.state.calls

sys.stdout.buffer.write(pack(Agent(model="offline", tools=actor_tools(Counter))))
"""
    agent = pickle.loads(subprocess.check_output([sys.executable, "-c", code]))

    async def bump_twice():
        async with Runtime(":memory:", agents=[agent]) as runtime:
            session = await runtime.sessions.create()
            return [await call(session, "bump") for _ in range(2)]

    assert asyncio.run(bump_twice()) == ["1", "2"]
