"""Agents and plugins whose effects can be seen from outside their shard."""

import asyncio
import os
from itertools import count
from pathlib import Path

from greenroom import Agent, Context, Plugin, Subscriber, tool
from greenroom.kernel.journal import partition_of
from greenroom.plugins.tools import Memory
from tests.host.client import cast


class Reach(Plugin):
    name = "reach"

    def __init__(self, folder):
        self._folder = Path(folder)

    def provides(self):
        @tool(idempotent=True)  # it is asked while shards are being killed
        async def place() -> str:
            """Say which process and node this is."""
            import ray

            self._die_if_told("place")
            return f"<{os.getpid()} {ray.get_runtime_context().get_node_id()}>"

        @tool
        async def effect(label: str, gate: str = "") -> str:
            """Leave a mark that cannot be taken back, and then wait for a file."""
            self._note("effects", label)
            await asyncio.sleep(0.02)
            while gate and not Path(gate).exists():
                await asyncio.sleep(0.01)
            return "done"

        @tool
        async def relay(to: str, text: str) -> str:
            """Ask another session, and follow its answer as a stream."""
            turn = await (await self._runtime.sessions.get(to)).send(text)
            streamed = cast.text_shown([event async for event in turn.events()])
            return f"{streamed == (await turn.result()).text} {streamed}"

        @tool
        async def branch(context: Context, id: str) -> str:
            """Fork this session."""
            await (await context.session.fork(id=id)).rename("branched")
            return "forked"

        audit = Subscriber("job.*", lambda event: self._note("audit", event.data), name="audit")
        picky = Subscriber("parcel.*", self._deliver, name="picky", concurrency=2, max_attempts=2)
        # The event is stored, and its caller has not heard.
        fatal = Subscriber("**", lambda event: self._die_if_told(event.topic))
        return [place, effect, relay, branch, audit, picky, fatal]

    def _deliver(self, event):
        (self._folder / "address").read_text()
        self._note("delivered", event.data)

    def _die_if_told(self, moment):
        if (order := self._folder / f"die at {moment}").exists():
            order.unlink()
            os._exit(1)

    async def start(self, runtime):
        self._runtime = runtime

    def _note(self, name, line):
        with open(self._folder / name, "a") as file:
            file.write(f"{line}\n")


def setup(folder):
    helper = Agent(name="helper", model="offline", tools=[cast.refund])
    worker = Agent(name="worker", model="offline", tools=["*", helper])
    titled = Agent(name="titled", model="offline", auto_title=True)
    return {
        "agents": [worker, titled, cast.agents()[1], *cast.waiting_agents()],
        "plugins": [Reach(folder), Memory(shared=["team"])],
        "drain_seconds": 0.5,
    }


def id_on(shard, stem="s", shards=2):
    """An id that, for a top-level session, belongs to this shard."""
    return next(name for n in count() if partition_of(name := f"{stem}{n}") % shards == shard)


async def said(session, text):
    result = await (await session.send(text)).result()
    assert result.status == "completed", result
    return result.text


async def place_of(session):
    """The process and the node that a session runs in."""
    pid, node = (await said(session, "!place {}")).partition("<")[2].partition(">")[0].split()
    return int(pid), node


async def eventually(check):
    while not (found := check()):
        await asyncio.sleep(0.02)
    return found


def lines_of(path):
    return path.read_text().split() if path.exists() else []
