"""Durable actors that several tests share, and ways to call and see tool actors."""

import asyncio
import json
import os

from msgspec import Struct

from greenroom import Context, DurableActor, ToolError, tool, tool_actor
from tests.scripting import say


class Basket(Struct):
    items: list[str] = []


class Shelf(DurableActor):
    state: Basket

    @tool(timeout=10)
    async def add(self, item: str) -> str:
        self.state.items.append(item)
        await asyncio.sleep(0)
        if item == "bomb":
            raise ValueError("no bombs")
        if item == "gun":
            raise ToolError("no guns")
        return " ".join(self.state.items)

    @tool
    def show(self) -> list[str]:
        return self.state.items

    @tool
    def whoami(self, context: Context) -> str:
        context.progress("looking")
        return f"{context.session_id} {dict(context.session_metadata)} {os.getpid()}"

    def process(self):
        return os.getpid()

    async def relay(self, key, *rest):
        """Add to the last shelf of a chain."""
        other = self.actor(type(self), key)
        return await (other.relay(*rest) if rest else other.add(self.key))

    async def run(self, function):
        return await function(self)


@tool_actor(scope="session")
class Cart(Shelf):
    pass


async def call(session, name, /, **arguments):
    """Have the offline model make one call, and give its result's text."""
    await say(session, f"!{name} {json.dumps(arguments)}")
    return next(m.result.text for m in reversed(await session.messages()) if m.result)


def awake(runtime):
    """The instances in the supervision tree, with their restarts."""
    [group] = [node for node in runtime.tree().children if node.name == "actors"]
    return {node.name: node.restarts for node in group.children}


async def eventually(check):
    async with asyncio.timeout(20):
        while not check():
            await asyncio.sleep(0.005)
