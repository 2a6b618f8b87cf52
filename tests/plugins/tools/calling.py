"""Calls tools as a model does, through a real runtime, and watches the processes they start."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from greenroom import Agent, Runtime, ToolCall, TurnOptions
from greenroom.testing import FunctionModel

ROOT = Path(__file__).parents[3]


def obey(messages):
    if messages[-1].role != "user":
        return "done"
    return [ToolCall(name, arguments) for name, arguments in json.loads(messages[-1].text)]


class Caller:
    def __init__(self, runtime, session):
        self.runtime = runtime
        self.session = session

    async def send(self, *calls, paths=None):
        return await self.session.send(json.dumps(calls), options=TurnOptions(allowed_paths=paths))

    async def results(self, turn):
        await turn.result()
        messages = [e.data async for e in turn.events() if e.topic == "message.added"]
        return [message for message in messages if message.role == "tool"]

    async def __call__(self, name, /, paths=None, **arguments):
        (message,) = await self.results(await self.send((name, arguments), paths=paths))
        return message.result

    async def ok(self, name, /, **arguments):
        result = await self(name, **arguments)
        assert result.outcome == "ok", result.text
        return result.text

    async def error(self, name, /, **arguments):
        result = await self(name, **arguments)
        assert result.outcome == "error", result
        return result.text

    async def unknown(self, name, /, **arguments):
        result = await self(name, **arguments)
        assert result.outcome == "unknown", result
        return result.text

    async def another(self, id=None, **details):
        return Caller(self.runtime, await self.runtime.sessions.create(id, **details))


@asynccontextmanager
async def calling(workspace, *plugins, tools=("*",), store=".greenroom", **settings):
    agent = Agent(model=FunctionModel(obey), tools=list(tools))
    store = store if store == ":memory:" else workspace / store
    async with Runtime(
        store, agents=[agent], plugins=plugins, workspace=workspace, **settings
    ) as runtime:
        yield Caller(runtime, await runtime.sessions.get_or_create("main"))


async def first(turn, topic):
    async for event in turn.events():
        if event.topic == topic:
            return event.data
    raise AssertionError(f"the turn ended without {topic}")


class Pulse:
    """A named pipe. It shows when a process has opened it, and when every holder has died."""

    def __init__(self, path):
        os.mkfifo(path)
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    async def _read(self):
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._descriptor, ready.set)
        try:
            await asyncio.wait_for(ready.wait(), 30)
        finally:
            loop.remove_reader(self._descriptor)
        return os.read(self._descriptor, 100)

    async def started(self):
        assert await self._read()

    async def stopped(self):
        while await self._read():
            pass
        os.close(self._descriptor)

    async def kill_host(self, script, *arguments):
        """Run a host until its tool opens the pipe, kill -9 it, and wait for the tool to die."""
        host = await asyncio.create_subprocess_exec(
            sys.executable, "-c", script, *arguments, cwd=ROOT
        )
        try:
            await self.started()
        finally:
            host.kill()
            await host.wait()
        await self.stopped()
