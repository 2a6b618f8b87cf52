"""Starts workflows, and has them replayed."""

from greenroom import Agent, workflow
from greenroom.testing import crash
from tests.scripting import until


async def start(host, function, text="go", agents=(), **settings):
    """The session "s" of a workflow, and its first turn."""
    agent = function if isinstance(function, Agent) else workflow(name="flow")(function)
    await host.start(agent, *agents, **settings)
    session = await host.runtime.sessions.create("s")
    return session, await session.send(text)


async def finish(host, function, **settings):
    return await (await start(host, function, **settings))[1].result(20)


async def deploy(host, function, turn):
    """Restart with other code."""
    await host.start(workflow(name="flow")(function))
    session = await host.runtime.sessions.get("s")
    return session, await session.turn(turn.id)


async def replayed(host, function):
    """The result of a workflow that is cut off when it first waits for the signal "go"."""
    session, turn = await start(host, function)
    await until(turn, "step.waiting")
    await crash(session)
    await session.signal("go")
    return await turn.result(20)
