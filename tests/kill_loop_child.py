"""The process that `test_kill_loop.py` kills: it takes orders, and prints what it is told.

Its arguments are a folder, a JSON object with each session's first order, and how many orders
to place in each. A session whose name starts with "w" runs a workflow, and one with "t" is a
tenant's. The model has few slots.
"""

import asyncio
import json
import os
import random
import sys
import time
from contextlib import suppress
from pathlib import Path

from greenroom import (
    Agent,
    OutcomeUnknown,
    QuestionNotFound,
    Quota,
    Run,
    Runtime,
    ToolCall,
    Usage,
    workflow,
)
from greenroom.actors import Capacity, SessionView
from greenroom.kernel.journal import JsonlJournal
from greenroom.testing import FunctionModel


def say(*words):
    os.write(1, f"{' '.join(words)}\n".encode())


def charge(order: str) -> str:
    """Charge for an order. It must never happen twice."""
    time.sleep(random.random() / 500)
    with open(Path(sys.argv[1]) / "charges", "a") as charges:
        charges.write(f"{order}\n")
    time.sleep(random.random() / 500)
    return f"charged {order}"


def answer(messages):
    last = messages[-1]
    if messages[0].text.startswith("t"):
        with open(Path(sys.argv[1]) / "requests", "a") as requests:
            requests.write(f"{last.id}\n")
    return last.result.outcome if last.result else ToolCall("charge", {"order": last.text})


def stamp() -> str:
    """Differs at each call, and rises from one process to the next."""
    return f"{time.monotonic_ns():020}"


def pack(order: str) -> str:
    with open(Path(sys.argv[1]) / "steps", "a") as steps:
        steps.write(f"{order} {(parcel := stamp())}\n")
    time.sleep(random.random() / 500)
    return parcel


@workflow
async def fulfil(run: Run, order: str) -> list[str]:
    parcel = await run.step(pack, order)
    with suppress(OutcomeUnknown):
        await run.call(charge, order=order)
    return [parcel, await run.ask(parcel), await run.wait(order), await run.wait(order)]


async def attend(session, turn, order):
    """Send one signal early, answer the question, and send another."""

    async def signal(key):
        await session.signal(order, f"{key}/{(at := stamp())}", key)
        say(key, order, at)

    await signal("early")
    async for event in turn.events():
        if event.topic == "question.asked":
            say("asked", order, event.data.prompt)
            with suppress(QuestionNotFound):
                await session.answer(event.data.id, reply := stamp())
                say("answered", order, reply)
            await signal("late")


async def place_orders(runtime, name, numbers):
    is_workflow = name.startswith("w")
    sessions = (runtime.tenant("acme") if name.startswith("t") else runtime).sessions
    session = await sessions.get_or_create(name, agent=fulfil if is_workflow else None)
    for number in numbers:
        order = f"{name}:{number}"
        turn = await session.send(order, key=order)
        say("accepted", order, turn.id)
        if is_workflow:
            await attend(session, turn, order)
        if random.random() < 0.6:  # or else the next order queues behind it
            say("finished", order, (await turn.result()).status)
    await session.wait_idle()


async def main(folder, first, count):
    journal = JsonlJournal(Path(folder) / "store", SessionView(), checkpoint_bytes=50_000)
    model = FunctionModel(answer, usage=Usage(10))
    model.capacity = Capacity(3)
    agent = Agent(model=model, tools=[charge], context_messages=8)
    say("starting")
    async with Runtime(journal, agents=[agent, fulfil], max_active=4) as runtime:
        await runtime.tenant("acme").set_quota(Quota(turns_at_once=3))
        orders = {name: range(n, n + int(count)) for name, n in json.loads(first).items()}
        await asyncio.gather(*(place_orders(runtime, *each) for each in orders.items()))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
