"""A real runtime behind a real server on loopback, and a model that a test speaks through."""

import asyncio
import socket
from contextlib import nullcontext

import uvicorn

from greenroom import Agent, Runtime, tool
from greenroom.actors import Model, ModelReply, Reasoning, Text, ToolCall, Usage
from greenroom.server import create_app

TOKEN = "let+me/in="
END = object()


class Puppet(Model):
    """Streams what it is told to `say`, and holds its answer open until END or a tool call."""

    name = "test:puppet"
    context_window = 1000

    def __init__(self):
        self._steps = asyncio.Queue()

    def say(self, *steps):
        for step in steps:
            self._steps.put_nowait(step)

    async def generate(self, request, stream):
        parts = []
        while (step := await self._steps.get()) is not END:
            match step:
                case str():
                    stream.text(step)
                    parts.append(Text(step))
                case Reasoning():
                    stream.reasoning(step.text)
                    parts.append(step)
                case Usage():
                    stream.usage(step)
                case ToolCall():
                    return ModelReply([*parts, step])
                case _:
                    raise step
        return ModelReply(parts)


class _Server(uvicorn.Server):
    def capture_signals(self):
        return nullcontext()


class Rig:
    """`start` again after `stop` or `hang_up` serves the same store on the same port."""

    def __init__(self, store):
        self.model = Puppet()
        self.refunds = []
        self.more_agents = []
        self.hooks = []
        self.plugins = []
        self.runtime = None
        self._store = store
        self._port = 0
        self._server = None

    def agents(self):
        @tool(approval=True)
        async def refund(order: str) -> str:
            """Refund an order."""
            self.refunds.append(order)
            return f"refunded {order}"

        clerk = Agent(name="clerk", model="offline", tools=[refund])
        puppet = Agent(name="puppet", model=self.model, tools=[refund, clerk], auto_compact=False)
        return [puppet, clerk, *self.more_agents]

    @property
    def url(self):
        return f"http://127.0.0.1:{self._port}/"

    @property
    def sessions(self):
        return self.runtime.sessions

    async def start(self, *, token=TOKEN, wrap=lambda app: app):
        if self.runtime is None:
            self.runtime = Runtime(
                self._store,
                agents=self.agents(),
                hooks=self.hooks,
                plugins=self.plugins,
                drain_seconds=0,
            )
            await self.runtime.start()
        listener = socket.create_server(("127.0.0.1", self._port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._port = listener.getsockname()[1]
        app = wrap(create_app(self.runtime, token=token))
        config = uvicorn.Config(app, interface="asgi3", lifespan="off", ws="none", log_config=None)
        self._server = _Server(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))

    async def hang_up(self):
        """Cut every connection and stop listening, while the runtime works on."""
        if server := self._server:
            self._server = None
            server.should_exit = True
            while not self._serving.done():
                for connection in list(server.server_state.connections):
                    connection.transport.abort()
                await asyncio.wait([self._serving], timeout=0.02)

    async def deploy(self, *agents):
        """Start again, with these agents beside the usual ones."""
        await self.stop()
        self.more_agents = agents
        await self.start()

    async def stop(self):
        await self.hang_up()
        await self.runtime.stop()
        self.runtime = None
