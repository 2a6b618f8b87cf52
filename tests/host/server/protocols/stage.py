"""A runtime in this process behind a real server, with agents for each thing that a turn can do."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp

from greenroom import Agent, Model, Run, Runtime, ask_user, tool, workflow
from greenroom.actors import Image, ModelError, ModelReply, Reasoning, Text, ToolOutput, Usage
from tests.host.client.cast import Halting, claim, refund
from tests.host.server.rig import AUTH, served

PNG = Image(b"\x89PNG", "image/png")


class Fickle(Model):
    """Breaks off its first answer, and gives another when it is asked again."""

    name = "test:fickle"

    def __init__(self):
        self.seen = asyncio.Event()
        self._asked = False

    async def generate(self, request, stream):
        if not self._asked:
            self._asked = True
            stream.reasoning("Perhaps.")
            stream.text("No")
            await self.seen.wait()
            stream.reset()
        stream.reasoning("Surely.")
        stream.text("Yes.")
        stream.usage(Usage(10, 3))
        return ModelReply([Reasoning("Surely."), Text("Yes.")])


class Failing(Model):
    name = "test:failing"

    async def generate(self, request, stream):
        stream.text("So")
        raise ModelError("the model is out of order")


@tool
async def photograph() -> ToolOutput:
    """Take a picture."""
    return ToolOutput("taken", images=[PNG])


@tool
async def locate(run: Run) -> str:
    """Find where the user is."""
    return await run.ask("Where are you?", role="chat")


@workflow
async def greeter(run: Run, text: str) -> str:
    run.say("Welcome. ")
    return f"Hello, {await run.ask('Your name?', role='chat')}."


@asynccontextmanager
async def stage(**options):
    fickle, clerk = Fickle(), Agent(name="clerk", model="offline", tools=[refund])
    tools = [refund, clerk, ask_user, locate, photograph]
    agents = [
        Agent(
            name="echo", model="offline", tools=tools, handoffs=[clerk], instructions="A secret."
        ),
        Agent(name="halting", model=Halting()),
        Agent(name="fickle", model=fickle),
        Agent(name="failing", model=Failing()),
        *(claim, greeter),
    ]
    async with (
        Runtime(":memory:", agents=agents, drain_seconds=0) as runtime,
        served(runtime, **options) as url,
        aiohttp.ClientSession(url, headers=AUTH) as http,
    ):
        yield SimpleNamespace(runtime=runtime, url=url, http=http, fickle=fickle)
