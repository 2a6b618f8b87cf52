"""A front end whose tools live in its main script, and so must travel to the shards by value."""

import asyncio
import os
import sys

from msgspec import Struct

from greenroom import Agent, tool
from greenroom.shards import Shards


class Order(Struct):
    items: list[str]


@tool(idempotent=True)
def process() -> str:
    """Say which process this is."""
    return f"<{os.getpid()}>"


@tool(isolation="process")
def count(order: Order) -> int:
    """Count an order's items."""
    return len(order.items) if isinstance(order, Order) else -1


async def main(url, address):
    agent = Agent(model="offline", tools=[process, count])
    async with Shards(url, ray=address, shards=1, agents=[agent]) as shards:
        turn = await (await shards.sessions.create("s")).send("!process {}")
        print((await turn.result()).text.partition("<")[2].partition(">")[0], flush=True)
        await asyncio.Event().wait()


asyncio.run(main(*sys.argv[1:]))
