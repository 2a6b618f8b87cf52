"""Tool actors: a pykka actor that all sessions share, and a durable one for each session."""

import asyncio
import tempfile

import pykka
from msgspec import Struct

from greenroom import Agent, DurableActor, Runtime, ToolError, actor_tools, tool, tool_actor


class Stockroom(pykka.ThreadingActor):
    """It handles one call at a time, so it needs no lock. Its state is lost at a restart."""

    def __init__(self, umbrellas: int) -> None:
        super().__init__()
        self.umbrellas = umbrellas

    @tool
    def reserve(self, count: int) -> str:
        """Reserve some umbrellas."""
        if count > self.umbrellas:
            raise ToolError(f"only {self.umbrellas} left")
        self.umbrellas -= count
        return f"reserved {count}"


class Basket(Struct):
    items: list[str] = []


@tool_actor(scope="session")
class Cart(DurableActor):
    state: Basket

    @tool
    async def add(self, item: str) -> str:
        """Put an item in the cart."""
        self.state.items.append(item)
        return f"in the cart: {', '.join(self.state.items)}"


async def say(runtime: Runtime, customer: str, text: str) -> None:
    turn = await (await runtime.sessions.get_or_create(customer)).send(text)
    print(f"{customer}: {(await turn.result()).text}")


async def main(store: str) -> None:
    shop = Agent(model="offline", tools=[actor_tools(Stockroom, umbrellas=5), Cart])
    async with Runtime(store, agents=[shop]) as runtime:
        for customer, item in [("ada", "hat"), ("bo", "coat"), ("cy", "boots")]:
            await say(runtime, customer, '!reserve {"count": 2}')
            await say(runtime, customer, f'!add {{"item": "{item}"}}')
    async with Runtime(store, agents=[shop]) as runtime:
        await say(runtime, "ada", '!add {"item": "scarf"}')


with tempfile.TemporaryDirectory() as folder:
    asyncio.run(main(folder))
