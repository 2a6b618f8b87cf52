"""Agents that behave the same in any process, for tests that reach a runtime from outside."""

import asyncio
from pathlib import Path

from msgspec import Struct

from greenroom import Agent, Model, Run, Usage, ask_user, tool, workflow
from greenroom.actors import ModelReply, Text, Tool, ToolSpec
from tests.toy_framework import toy


class Halting(Model):
    """Streams "Hello, ", waits until the file that the input names exists, and streams "world"."""

    name = "test:halting"

    async def generate(self, request, stream):
        stream.text("Hel")
        stream.text("lo, ")
        while not Path(request.messages[-1].text).exists():
            await asyncio.sleep(0.01)
        stream.text("world")
        stream.usage(Usage(10, 3, 0.5))
        return ModelReply([Text("Hello, world")])


@tool(approval=True)
async def refund(cents: int) -> str:
    """Refund part of an order."""
    return f"refunded {cents}"


def agents():
    return [
        Agent(model="offline", tools=[refund], description="Echoes."),
        Agent(name="halting", model=Halting()),
    ]


class Receipt(Struct):
    number: int


def cents_of(text: str) -> int:
    return int(text)


@workflow
async def claim(run: Run, text: str) -> Receipt:
    """Takes a step, and waits for an answer, an approval and a signal."""
    cents = await run.step(cents_of, text)
    if await run.ask(f"Refund {cents}?", bool):
        run.say(await run.call(refund, cents=cents))
    return await run.wait("paid", Receipt)


@workflow
async def collector(run: Run, text: str) -> list[int]:
    """Gathers the values of the signals of this name, up to a 0."""
    values = []
    while value := await run.wait(text, int):
        values.append(value)
    return values


@workflow
async def manager(run: Run, text: str) -> int:
    """Passes its task to `claim`."""
    return (await run.delegate(claim, text)).number


@workflow
async def sleeper(run: Run, text: str) -> str:
    """Sleeps for so many seconds."""
    await run.sleep(float(text))
    return "awake"


async def recount(turn, history, stream):
    """A hosted agent's model. It refunds an input of digits, and otherwise tells its history."""
    stream.usage(Usage(10, 3, 0.5))
    if history[-1].isdigit():
        return [("refund", {"cents": int(history[-1])})]
    stream.text(text := ", ".join(history))
    return text


async def pay_back(cents):
    return f"refunded {cents}"


class Form(Tool):
    """Asks while it runs, as the tool of an MCP server may."""

    asks = True

    def __init__(self):
        super().__init__(ToolSpec("form", "Asks.", {"type": "object"}))

    async def run(self, arguments, context):
        return [await context.ask("Who?", {"type": ["object", "null"]}, 60) for _ in range(2)]


def waiting_agents():
    asker = Agent(name="asker", model="offline", tools=[ask_user, Form()])
    guest = toy("guest", recount, {"refund": pay_back}, approval=["refund"])
    return [claim, collector, manager, sleeper, asker, guest]


async def until(events, topic):
    """The next events, up to and including the first with this topic."""
    seen = [await anext(events)]
    while seen[-1].topic != topic:
        seen.append(await anext(events))
    return seen


def text_shown(events):
    """What a reader who follows deltas and resets has on screen."""
    text = ""
    for event in events:
        if event.topic == "turn.reset":
            text = ""
        elif event.topic == "turn.delta":
            text += event.data.text
    return text


async def until_shown(events, text):
    seen = []
    while text_shown(seen) != text:
        seen.append(await anext(events))
    return seen
