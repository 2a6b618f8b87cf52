"""The process that `test_killing_actors.py` kills. It prints each order once it is acknowledged.

Its arguments are a store, a name for this life, and how many orders each customer places.
"""

import asyncio
import os
import sys

from greenroom import Agent, Runtime, workflow
from greenroom.actors.session import keyed_state
from tests.actors.tools.shopping import Cart, Shelf


@workflow(tools=[Cart])
async def both(run, item):
    await asyncio.gather(run.call("add", item=f"{item}a"), run.call("add", item=f"{item}b"))


AGENTS = [Agent(model="offline", tools=[Cart], context_messages=8), both]
CUSTOMERS = [f"{kind}{number}" for kind in ("chat", "flow", "shelf") for number in range(4)]


async def order(runtime, name, items):
    for item in items:
        if name.startswith("shelf"):
            await runtime.actor(Shelf, name).add(item)
        else:
            is_flow = name.startswith("flow")
            session = await runtime.sessions.get_or_create(name, agent=both if is_flow else None)
            await (await session.send(item if is_flow else f'!add {{"item": "{item}"}}')).result()
        os.write(1, f"{name} {item}\n".encode())


async def main(store, life, count):
    keyed_state._SEGMENT_BYTES = 4000
    items = [f"{life}.{number}" for number in range(int(count))]
    async with Runtime(store, agents=AGENTS, max_active=3) as runtime:
        await asyncio.gather(*(order(runtime, name, items) for name in CUSTOMERS))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
