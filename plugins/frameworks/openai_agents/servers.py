"""Connects an MCP server that the user has not, for as long as any run is using it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import Context

from agents.mcp import MCPServer

from greenroom.actors import TurnFailed


class _Connection:
    """One task opens and closes it, as the MCP client requires."""

    def __init__(self, server: MCPServer) -> None:
        self.users = 0
        self.ready = asyncio.Event()
        self.unused = asyncio.Event()
        self.error: Exception | None = None
        self.task = asyncio.create_task(self._keep(server), context=Context())

    async def _keep(self, server: MCPServer) -> None:
        try:
            try:
                await server.connect()  # type: ignore[no-untyped-call]
                self.ready.set()
                await self.unused.wait()
            finally:
                await server.cleanup()  # type: ignore[no-untyped-call]
        except Exception as error:
            self.error = error
        finally:
            self.unused.set()
            self.ready.set()
            del _connections[id(server)]


_connections: dict[int, _Connection] = {}


@asynccontextmanager
async def connected(server: MCPServer) -> AsyncIterator[None]:
    """Leaves alone a server that the user has connected, or whose class does not say."""
    while (connection := _connections.get(id(server))) and connection.unused.is_set():
        await asyncio.wait([connection.task])
    if connection is None:
        if getattr(server, "session", True) is not None:
            yield
            return
        connection = _connections[id(server)] = _Connection(server)
    connection.users += 1
    try:
        await connection.ready.wait()
        if connection.unused.is_set():
            raise TurnFailed(f"MCP server {server.name!r} failed to connect: {connection.error}")
        yield
    finally:
        connection.users -= 1
        if not connection.users:
            connection.unused.set()
            if not connection.ready.is_set():
                connection.task.cancel()
            await asyncio.wait([connection.task])
