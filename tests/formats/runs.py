"""The agents and sessions whose records need format version 2."""

import asyncio
import uuid

from msgspec import Struct

from greenroom import Agent, DurableActor, Run, TurnOptions, tool, tool_actor, workflow
from greenroom.actors import Loop, Reply, Text
from greenroom.actors.events import HistorySaved
from tests.scripting import say, until, waiting


class Payment(Struct):
    cents: int


def look_up(text: str) -> tuple[str, int]:
    if not text:
        raise KeyError("no order")
    return text, 7


@tool(approval=True)
async def refund(cents: int) -> int:
    return cents


@tool
async def confirm(run: Run) -> bool:
    return await run.ask("Sure?", bool)


@workflow
async def collect(run: Run, text: str) -> Payment:
    return await run.wait("paid", Payment)


@workflow
async def claim(run: Run, text: str) -> str:
    try:
        await run.step(look_up, "")
    except KeyError:
        run.say("Looking again.")
    order, lucky = await run.step(look_up, text)
    await run.sleep(0.01)
    paid = await run.delegate(collect, "wait")
    cents = await run.call(refund, cents=paid.cents + run.random.randrange(1000))
    sure = run.changed("confirm") and await run.call(confirm)
    return f"{order} {lucky} {cents} {sure} {await run.ask('Note?')}"


@workflow
async def careless(run: Run, text: str) -> None:
    await run.step(look_up, uuid.uuid4().hex)
    await run.wait("go")


class Counting(Loop):
    """Answers with the history that it has saved."""

    async def step(self, step):
        entries = step.history.entries if step.history else ()
        saved = HistorySaved("counting", len(entries), len(entries))
        return Reply([Text(str(list(entries)))], history=saved)


@tool_actor(scope="session")
class Tally(DurableActor):
    state: list[str]

    def add(self, item):
        self.state.append(item)


@tool_actor(scope="runtime")
class Stock(Tally):
    pass


AGENTS = [claim, careless, Agent(name="counting", loop=Counting())]


async def answer(session, value):
    await waiting(session, "question")
    await session.answer((await session.questions())[0].id, value)


async def write(runtime, hang):
    """Leaves "claim" suspended on its last question."""
    sessions = runtime.sessions
    await say(await sessions.create("counting", agent="counting"))
    await runtime.actor(Tally, "counting").add("one")
    await runtime.actor(Stock, "north").add("bolt")
    session = await sessions.create("claim", agent="claim")
    turn = await session.send("A-17")
    await waiting(session, "signal")
    await session.signal("paid", {"cents": 450}, key="evt-1")
    call_id = (await until(turn, "approval.requested")).data.call_id
    await session.approve(call_id, arguments={"cents": 200})
    await answer(session, True)
    while [question.prompt for question in await session.questions()] != ["Note?"]:
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.5)

    held = await sessions.create("held", agent="careless")
    turn = await held.send("go")
    await until(turn, "run.suspended")
    await held.signal("go")
    await until(turn, "run.held")

    counting = await sessions.get("counting")
    schedule = await counting.schedule("tick", cron="* * * * * *", zone="Europe/Oslo")
    await until(counting, "schedule.fired")
    await (await counting.turn(schedule.turn_id)).cancel()
    await counting.wait_idle()

    steered = await sessions.create("steered")
    await steered.send("!hang")
    await hang.reached()
    await steered.send("no more", when_busy="steer", options=TurnOptions(allowed_tools=()))
    await steered.cancel()
