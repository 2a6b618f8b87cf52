"""The supervised actor of one server, and a handle on it that stays valid across restarts."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pykka

from greenroom.actors import ToolError, ToolOutput
from greenroom.bus import Log
from greenroom.kernel import ActorFailed, LoopActor, Policy, ask

from .config import Program, Server
from .connection import Connection, ConnectionLost
from .tools import ListedTool, ServerTools

log = Log("greenroom.mcp")

_TRIES = 3  # an expired session, then its stopping actor, then the restarted actor
_STDIO_POLICY = Policy(max_restarts=5, within=300.0, backoff=0.25, max_backoff=30.0)
# Trying an address again costs nothing, and an outage there may be of any length.
_HTTP_POLICY = Policy(max_restarts=None, within=300.0, backoff=0.25, max_backoff=30.0)


class Link:
    def __init__(
        self, server: Server, toolset: ServerTools, timeout: float, start_timeout: float
    ) -> None:
        self.server = server
        self.timeout = timeout
        self.start_timeout = start_timeout
        self.problem: str | None = None
        """Why it is not connected."""
        self._toolset = toolset
        self._ref: pykka.ActorRef[Any]
        self._tried = asyncio.Event()

    async def start(self, runtime: Any, policy: Policy | None) -> None:
        """Return once the first attempt to connect has succeeded or failed."""
        usual = _STDIO_POLICY if isinstance(self.server.place, Program) else _HTTP_POLICY
        name = f"mcp:{self.server.name}"
        self._ref = await runtime.spawn(ServerActor, self, name=name, policy=policy or usual)
        await self._tried.wait()

    def connected(self, listing: list[ListedTool], instructions: str) -> None:
        self._toolset.update(self._call, listing, instructions)
        self.problem = None
        self._tried.set()

    def failed(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("MCP server failed", server=self.server.name, problem=problem)
        self.problem = problem
        self._tried.set()

    async def _call(
        self, name: str, arguments: dict[str, Any], progress: Callable[[str], None]
    ) -> ToolOutput:
        clock = asyncio.get_running_loop().time
        deadline = clock() + self.start_timeout
        for _ in range(_TRIES):
            with suppress(ActorFailed, ConnectionLost, TimeoutError):
                connection: Connection = await ask(self._ref, "connection", deadline - clock())
                if connection.open:
                    return await connection.call(name, arguments, progress)
        state = "is not connected" if self._ref.is_alive() else "kept failing, and was given up"
        raise ToolError(f"Not run: the MCP server {self.server.name!r} {state} ({self.problem}).")


class ServerActor(LoopActor):
    """Holds one connection, and ends when that is lost. An ask is answered once it is open."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link
        self._listed = asyncio.Event()
        self._connection = Connection(link.server, link.timeout, self._on_tools)

    def on_start(self) -> None:
        self.create_task(self._run_connection())

    async def on_receive(self, message: object) -> Connection:
        while not self._connection.open:
            self._listed.clear()
            await self._listed.wait()
        return self._connection

    def _on_tools(self, listing: list[ListedTool], instructions: str) -> None:
        self._link.connected(listing, instructions)
        self._listed.set()

    async def _run_connection(self) -> None:
        try:
            await self._connection.run(self._link.start_timeout)
        except ConnectionLost as lost:
            if self.actor_inbox.actor is self:
                self._link.failed(str(lost))
                self.actor_inbox.end(None)  # restarted as after a failure, but not logged as a bug
