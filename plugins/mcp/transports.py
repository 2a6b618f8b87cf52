"""The ways to reach a server: a program's stdio, streamable HTTP, and the older SSE."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any

import httpx2
from mcp import MCPError, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from .config import Program, Remote, Server
from .web import http_client

_LAUNCHER = str(Path(__file__).with_name("launcher.py"))
_STDERR_TAIL = 1000  # bytes of stderr
_DISCOVERY_SECONDS = 2.0


async def short_discovery(
    message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]
) -> dict[str, Any]:
    """Client middleware that sends `initialize` sooner to a program that is silent on discovery.

    An old Python server that has choked on discovery exits only at its next line of input. A new
    server that is merely slow to start refuses that `initialize`, and the SDK then asks it again.
    """
    if message.method != "server/discover":
        return await call_next(message)
    try:
        async with asyncio.timeout(_DISCOVERY_SECONDS):
            return await call_next(message)
    except TimeoutError:
        raise MCPError(types.REQUEST_TIMEOUT, "it did not answer server/discover") from None


class Stdio(asyncio.Protocol):
    """Runs a program. It drains its stderr, so that it never blocks, and keeps the end of that."""

    def __init__(self, program: Program, on_end: Callable[[], None]) -> None:
        self._program = program
        self._on_end = on_end
        self._kept = b""

    @property
    def stderr(self) -> str:
        return " ".join(self._kept.decode(errors="replace").split())

    def data_received(self, data: bytes) -> None:
        self._kept += data
        if len(self._kept) > _STDERR_TAIL:  # drop the first word: half a secret is not redacted
            self._kept = b" ".join(self._kept[-_STDERR_TAIL:].split(maxsplit=1)[1:])

    def eof_received(self) -> None:
        self._on_end()

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        """The client gives the process only HOME, PATH and a few like them, beside `env`."""
        program = self._program
        arguments = ["-I", "-S", _LAUNCHER, str(os.getpid()), *program.command]
        server = StdioServerParameters(
            command=sys.executable, args=arguments, env=program.env, cwd=program.cwd
        )
        ours, theirs = os.pipe()
        with open(ours, "rb") as reading, open(theirs, "w") as writing:
            pipe, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: self, reading)
            try:
                async with stdio_client(server, writing) as streams:
                    writing.close()  # so that the pipe ends when the process does
                    yield streams
            finally:
                pipe.close()


class Http:
    def __init__(self, server: Server, remote: Remote, auth: httpx2.Auth | None, sse: bool) -> None:
        self.status = 0
        """Of the last reply that counts. The SDK's own errors leave it out."""
        self._server = server
        self._remote = remote
        self._auth = auth
        self._sse = sse

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        url = self._remote.url
        opening: AbstractAsyncContextManager[Any]
        if self._sse:
            opening = sse_client(url, httpx_client_factory=self._client, max_sse_event_size=None)
            async with opening as streams:
                yield streams
        else:
            async with self._client() as http:
                opening = streamable_http_client(url, http_client=http, max_sse_event_size=None)
                async with opening as streams:
                    yield streams

    def _client(self, *_: object, **__: object) -> httpx2.AsyncClient:
        hooks = {"response": [self._note]}
        return http_client(headers=self._remote.headers, auth=self._auth, event_hooks=hooks)

    async def _note(self, response: httpx2.Response) -> None:
        request = response.request
        if self._sse or request.method == "POST":
            self.status = response.status_code
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if self._auth and token and token not in self._server.tokens:
            self._server.tokens.append(token)
