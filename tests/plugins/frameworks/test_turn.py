"""What `HostedTurn` promises to any adapter."""

import asyncio
from functools import partial

from greenroom import Agent
from greenroom.plugins.frameworks.adapter import Ending
from greenroom.plugins.frameworks.calls import Call, Returned
from greenroom.plugins.frameworks.hosting import HostedLoop
from greenroom.plugins.frameworks.turn import Hosting
from tests.scripting import say, until
from tests.toy_framework import Toy


def agent_of(run):
    adapter = Toy(None, {})
    adapter.run = run
    return Agent(loop=HostedLoop(adapter, Hosting("toy", {}, (), None, None), None))


async def test_a_request_that_the_agent_timed_out_is_not_made_again_in_a_replay(host):
    asked = []

    async def ask(seconds, stream):
        asked.append(seconds)
        await asyncio.sleep(seconds if len(asked) == 1 else 0)
        return f"after {seconds}"

    async def run(turn):
        try:
            async with asyncio.timeout(0.05):
                reply = await turn.request("toy:slow", "", partial(ask, 60))
        except TimeoutError:
            reply = await turn.request("toy:quick", "", partial(ask, 0))
        return Ending(f"{reply} {await turn.ask('q', 'Well?')}", None, None)

    runtime = await host.start(agent_of(run))
    turn = await (await runtime.sessions.create("s")).send("go")
    await until(turn, "run.suspended")
    session = await host.restart()
    await session.answer((await session.questions())[0].id, "yes")
    assert ((await (await session.turn(turn.id)).result(20)).text, asked) == (
        "after 0 yes",
        [60, 0],
    )


async def test_a_call_that_comes_again_runs_again_only_if_it_has_failed(host):
    runs = []

    async def body(arguments):
        runs.append(len(runs))
        return Returned(runs[-1], "", failed=len(runs) == 1)

    async def run(turn):
        call = Call(name="my.tool", arguments={}, body=body, id="c1")
        return Ending([(await turn.call(call)).value for _ in range(3)], None, None)

    runtime = await host.start(agent_of(run))
    assert (await say(await runtime.sessions.create())).output == [0, 1, 1]
