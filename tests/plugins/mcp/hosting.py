"""Runs an `Mcp` plugin in a runtime, and calls its tools as a model would."""

import asyncio
import json
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import uvicorn
from starlette.responses import Response

from greenroom import Agent, Policy, Runtime
from greenroom.plugins.mcp import Mcp


def scripted(*moods, **entry):
    program = Path(__file__).with_name("scripted_server.py")
    return {"command": sys.executable, "args": ["-S", str(program), *moods], **entry}


def replying(replies, **entry):
    """The scripted server, with a result for each of these methods. A number is an error's code."""
    full = {
        method: {"error": {"code": it, "message": "no"}} if isinstance(it, int) else {"result": it}
        for method, it in replies.items()
    }
    return scripted(json.dumps(full), **entry)


class Host:
    def __init__(self, runtime, plugin):
        self.runtime = runtime
        self.plugin = plugin

    @property
    def tools(self):
        return {tool.name: tool for toolset in self.plugin.provides() for tool in toolset.tools()}

    async def begin(self, tool, /, **arguments):
        session = await self.runtime.sessions.create()
        return session, await session.send(f"!{tool} {json.dumps(arguments)}")

    async def under_way(self, tool, /, **arguments):
        """Begin a call, and wait for its first report of progress."""
        async with self.runtime.bus.subscribe("tool.progress") as progress:
            begun = await self.begin(tool, **arguments)
            await anext(progress)
        return begun

    async def asked(self, tool, /, **arguments):
        """Begin a call, and wait for its question."""
        session, turn = await self.begin(tool, **arguments)
        return session, turn, await question_of(turn)

    async def answer(self, session, turn):
        await turn.result(timeout=30)
        [message] = [each for each in await session.messages() if each.role == "tool"]
        return message

    async def call(self, tool, /, **arguments):
        return await self.answer(*await self.begin(tool, **arguments))

    async def value(self, tool, /, **arguments):
        message = await self.call(tool, **arguments)
        assert message.result.outcome == "ok", message.text
        return json.loads(message.text)


async def question_of(turn):
    async for event in turn.events():
        if event.topic == "question.asked":
            return event.data
    raise AssertionError(f"nothing was asked: {await turn.result()}")


@asynccontextmanager
async def hosting(servers, workspace=None, store=":memory:", **options):
    options = {"approval": False, "supervision": Policy(max_restarts=50), **options}
    plugin = servers if isinstance(servers, Mcp) else Mcp(servers, **options)
    agents = [Agent(model="offline", tools=["mcp"])]
    async with Runtime(store, agents=agents, plugins=[plugin], workspace=workspace) as runtime:
        yield Host(runtime, plugin)


@asynccontextmanager
async def serving(make_app, port=0):
    """Serve `make_app(port)` on loopback, and at the end drop every connection as a crash would."""
    listener = socket.create_server(("127.0.0.1", port))
    app = make_app(port := listener.getsockname()[1])
    config = uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=0, ws="none")
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup([listener])
    try:
        yield port
    finally:
        server.servers[0].close()
        for connection in [*server.server_state.connections]:
            connection.transport.abort()
        await server.shutdown()


@asynccontextmanager
async def served(server, kind="http"):
    """The entry of an SDK server: `http` in the newest protocol, `old` before 2026, or `sse`."""
    inner = server.sse_app() if kind == "sse" else server.streamable_http_app()

    async def app(scope, receive, send):
        is_probe = dict(scope.get("headers", ())).get(b"mcp-method") == b"server/discover"
        chosen = Response(status_code=400) if is_probe and kind == "old" else inner
        await chosen(scope, receive, send)

    async with serving(lambda _: app) as port:
        yield {"url": f"http://127.0.0.1:{port}/{'sse' if kind == 'sse' else 'mcp'}"}


def running(pid):
    """A zombie, which only waits for a parent to notice, does not count."""
    listed = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return listed.stdout.strip()[:1] not in ("", "Z")


async def until(condition):
    """For what another process does, and no event tells of."""
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)
