import asyncio
import sys

import pytest

from greenroom import Agent, Runtime
from tests.actors.session.test_asking_tools import Confirm, outcome

HOST = """
import asyncio, sys
from greenroom import Agent, Runtime
from tests.actors.session.test_asking_tools import Confirm, next_question

async def main():
    agent = Agent(model="offline", tools=[Confirm(sys.argv[2] == "True")])
    async with Runtime(sys.argv[1], agents=[agent]) as runtime:
        session = await runtime.sessions.create("s")
        turn = await session.send("!confirm {}")
        await session.answer((await next_question(session, "Sure?")).id, "yes")
        print(turn.id, (await next_question(session, "Really?")).id, flush=True)
        await asyncio.sleep(100)

asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_kill_during_a_question_repeats_only_an_idempotent_tool(
    url, idempotent, pytestconfig
):
    command = (sys.executable, "-c", HOST, url, str(idempotent))
    process = await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.PIPE, cwd=pytestconfig.rootpath
    )
    try:
        turn_id, question_id = (await process.stdout.readline()).decode().split()
    finally:
        process.kill()
        await process.wait()

    tool = Confirm(idempotent)
    async with Runtime(url, agents=[Agent(model="offline", tools=[tool])]) as runtime:
        session = await runtime.sessions.get("s")
        if idempotent:
            await session.answer(question_id, "indeed")
            assert await outcome(session, turn_id) == ("ok", '["yes","indeed"]')
        else:
            assert ((await outcome(session, turn_id))[0], tool.runs) == ("unknown", 0)
