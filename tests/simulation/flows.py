"""The simulation's workflows and its durable tool. Each notes all that it is given, in order."""

import asyncio
from random import Random

from greenroom import Run, ToolError, step, tool, workflow
from tests.simulation.guards import tainted


@step(retries=1, backoff=0.05)
async def compute(life, word: str) -> str:
    life.record.note("stepped", word=word)
    await life.pause()
    if life.random.random() < 0.15:
        raise ValueError("a step failed")
    return f"{word}={life.word()}"


async def improvise(run, text, tools, agents, is_tool=False):
    """Branches side by side, whose course depends on what their steps give them."""
    life, name, trail = run.deps, f"{run.key}:{text}", []
    if life.rolled_back and run._replayer.replaying:
        await run.step(compute, life, "changed code")

    async def race(timeout):
        racers = [asyncio.create_task(each) for each in (run.wait("go"), run.sleep(timeout or 3))]
        await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        ended = [racer for racer in racers if not racer.cancel()]
        return ended[0].result()

    def act(word):
        chance = Random(repr((word, trail)))
        timeout = chance.choice([None, None, 0.05, 3])
        acts = [
            *[lambda: run.step(compute, life, word)] * 3,
            *(lambda each=each: run.call(each, what=word) for each in tools),
            *(lambda each=each: run.delegate(each, word) for each in agents),
            lambda: run.ask(word, chance.choice([str, list[str]]), timeout),
            lambda: run.wait("go", str, timeout),
            lambda: run.sleep(timeout or 0),
            lambda: race(timeout),
        ]
        if chance.random() < 0.2:
            run.say(word if is_tool else tainted(life, word))  # a tool's is progress
        return chance.choice(acts)()

    async def branch(number):
        for place in range(run.random.randint(1, 3)):
            try:
                got = await act(f"{name}~{number}~{place}x")
            except (ValueError, TimeoutError, ToolError) as error:
                got = type(error).__name__
            trail.append((number, got, run.now()))
            life.record.note("saw", run=name, place=len(trail), got=trail[-1])

    await asyncio.gather(*map(branch, range(run.random.randint(1, 3))))
    return f"done {run.key}"


def errand(tools):
    @tool
    async def errand(what: str, run: Run) -> str:
        """Is a run inside whatever calls it."""
        return await improvise(run, what, tools, [], is_tool=True)

    return errand


def flows(tools, agents, approval_timeout, actors):
    @workflow(approval_timeout=approval_timeout)
    async def inner(run, text):
        return await improvise(run, text, tools, [])

    @workflow(tools=[*agents, *actors], approval_timeout=approval_timeout)
    async def flow(run, text):
        own = tools + ["keep"] * 3 * len(actors)
        return await improvise(run, text, own, [inner, *agents] if agents else [])

    return flow
