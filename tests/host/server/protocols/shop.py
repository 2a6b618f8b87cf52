"""Three agents of three kinds that do the same, and a server of them that can be killed.

The input names a folder. Each agent looks an order up, refunds it once that is approved, and says
"Hello, ". It says "world" when the folder holds the file `go`.
"""

import asyncio
import os
import sys
from pathlib import Path

from greenroom import Agent, Model, Run, Runtime, hosted, tool, workflow
from greenroom.actors import ModelReply, Text, ToolCall
from greenroom.server import serve
from tests.host.server.rig import ROOT, TOKEN, ServerProcess


async def look_up(folder: str) -> str:
    """Find the order."""
    return "found"


async def refund(folder: str) -> str:
    """Refund the order."""
    with Path(folder, "refunds").open("a") as refunds:
        refunds.write("refund\n")
    return "refunded"


async def go(folder: str) -> None:
    while not Path(folder, "go").exists():
        await asyncio.sleep(0.01)


STEPS = ["look_up", "refund"]
TOOLS = [tool(look_up), tool(approval=True)(refund)]


class Clerk(Model):
    name = "test:clerk"

    async def generate(self, request, stream):
        folder = request.messages[0].text
        if left := STEPS[sum(each.role == "tool" for each in request.messages) :]:
            return ModelReply([ToolCall(left[0], {"folder": folder})])
        stream.text("Hello, ")
        await go(folder)
        stream.text("world")
        return ModelReply([Text("Hello, world")])


def chat_agent():
    return Agent(name="shop", model=Clerk(), tools=TOOLS, instructions="A secret.")


@workflow(name="shop", tools=TOOLS)
async def claim(run: Run, folder: str) -> str:
    for name in STEPS:
        await run.call(name, folder=folder)
    run.say("Hello, ")
    await run.step(go, folder)
    return "world"


def hosted_agent():
    import json

    import pydantic_ai
    from pydantic_ai.models.function import DeltaToolCall, FunctionModel

    async def model(messages, info):
        folder = messages[0].parts[-1].content
        if left := STEPS[len(messages) // 2 :]:
            yield {0: DeltaToolCall(left[0], json.dumps({"folder": folder}))}
            return
        yield "Hello, "
        await go(folder)
        yield "world"

    pydantic_ai.BANNER_ENABLED = False
    model = FunctionModel(stream_function=model)
    guest = pydantic_ai.Agent(model, tools=[look_up, refund], instructions="A secret.")
    return hosted(guest, name="shop", approval=["refund"])


KINDS = {"chat": chat_agent, "workflow": lambda: claim, "hosted": hosted_agent}


class ShopProcess(ServerProcess):
    def __init__(self, store, kind):
        super().__init__(store)
        self._kind = kind

    async def start(self):
        self.process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", __name__, self._store, str(self._port), self._kind),
            cwd=ROOT,
            env={**os.environ, "GREENROOM_TOKEN": TOKEN},
            stdout=asyncio.subprocess.PIPE,
        )
        self.url = (await self.process.stdout.readline()).decode().split()[-1].rstrip("/")
        self._port = int(self.url.rpartition(":")[2])


async def main(store, port, kind):
    async with Runtime(store, agents=[KINDS[kind]()]) as runtime:
        await serve(runtime, port=int(port))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
