"""Scripted models and tools, and ways to wait on a session without sleeping."""

import asyncio
from contextlib import aclosing

from greenroom import Tool, ToolCall
from greenroom.actors import ToolSpec
from greenroom.kernel.journal import replay
from greenroom.testing import FunctionModel


class Script(FunctionModel):
    """Gives `answers` in order, then "done". An answer may be an exception, or a `Gate`."""

    def __init__(self, *answers, **settings):
        super().__init__(self._answer, **settings)
        self.answers = list(answers)
        self.seen = []

    async def _answer(self, messages):
        self.seen.append(list(messages))
        answer = self.answers.pop(0) if self.answers else "done"
        if isinstance(answer, Exception):
            raise answer
        return await answer.run(None, None) if isinstance(answer, Gate) else answer


class Gate(Tool):
    """A tool, or a model's answer, that hangs until `open()`."""

    def __init__(self, name="gate", **options):
        super().__init__(ToolSpec(name, "Waits.", {"type": "object"}), **options)
        self.call = ToolCall(name)
        self.runs = 0
        self._arrivals = asyncio.Semaphore(0)
        self._open = asyncio.Event()

    async def run(self, arguments, context):
        self.runs += 1
        self._arrivals.release()
        await self._open.wait()
        return "opened"

    async def reached(self):
        await asyncio.wait_for(self._arrivals.acquire(), 20)

    def open(self):
        self._open.set()
        return self


async def say(session, text="go", **options):
    return await (await session.send(text, **options)).result(20)


async def until(source, topic, seconds=20):
    """The first event with this topic, of a session or a turn."""
    async with asyncio.timeout(seconds), aclosing(source.events()) as events:
        async for event in events:
            if event.topic == topic:
                return event
    raise AssertionError(f"the stream ended with no {topic}")


async def texts(session):
    return [message.text for message in await session.messages()]


async def outcomes(session):
    return [message.result.outcome for message in await session.messages() if message.result]


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


async def waiting(session, kind):
    """Wait until a session's turn waits for something of this kind, and return that."""
    async with asyncio.timeout(20):
        while True:
            for wait in (await session.status()).waiting_for:
                if wait.kind == kind:
                    return wait
            await asyncio.sleep(0.005)


async def stored(runtime, topic, session_id="s"):
    """The data of a session's stored events of one topic."""
    return [e.data async for e in replay(runtime.journal, session_id) if e.topic == topic]
