import asyncio

import pytest

from greenroom import Agent, InvalidArgument, LoopActor, Runtime, RuntimeStopped
from tests.scripting import Gate, Script, until


async def test_a_stopped_runtime_does_not_start(tmp_path):
    runtime = Runtime(tmp_path)
    await runtime.stop()
    with pytest.raises(InvalidArgument):
        await runtime.start()


async def test_stopping_during_the_start_releases_the_store(tmp_path):
    runtime = Runtime(tmp_path)
    await asyncio.gather(runtime.start(), runtime.stop())
    with pytest.raises(RuntimeStopped):
        await runtime.sessions.create()
    async with Runtime(tmp_path) as second:
        assert await second.sessions.list() == []


async def test_an_actor_that_waits_for_a_turn_hears_of_the_stop():
    heard, waiting = [], asyncio.Event()

    class Waiter(LoopActor):
        async def on_receive(self, turn):
            waiting.set()
            try:
                await turn.result()
            except RuntimeStopped as error:
                heard.append(error)

    async with Runtime(
        ":memory:", agents=[Agent(model=Script(Gate()))], drain_seconds=0
    ) as runtime:
        turn = await (await runtime.sessions.create()).send("go")
        (await runtime.spawn(Waiter)).tell(turn)
        await waiting.wait()
    assert len(heard) == 1


async def test_a_read_only_runtime_follows_the_writer(tmp_path):
    agent = Agent(model=Script(gate := Gate()))
    async with Runtime(tmp_path, agents=[agent]) as writer:
        turn = await (await writer.sessions.create("s")).send("go")
        async with Runtime(tmp_path, read_only=True) as reader:
            session = await reader.sessions.get("s")
            assert (await session.status()).state == "streaming"
            seen = await session.turn(turn.id)
            waits = asyncio.gather(
                seen.result(20), until(seen, "turn.finished"), session.wait_idle(20)
            )
            await until(seen, "message.added")
            gate.open()
            result, finished, _ = await waits
            assert result.text == finished.data.text == "opened"
            assert (await session.status()).state == "idle"


async def test_without_resume_a_turn_that_is_asked_for_carries_on(tmp_path):
    agent = Agent(model=Script(gate := Gate()))
    async with Runtime(tmp_path, agents=[agent], drain_seconds=0) as runtime:
        turn = await (await runtime.sessions.create("s")).send("go")
        await gate.reached()
    async with Runtime(tmp_path, agents=[agent], resume=False) as runtime:
        again = await (await runtime.sessions.get("s")).turn(turn.id)
        assert (await again.result(20)).text == "done"
