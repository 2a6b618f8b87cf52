"""One connection to a server. Only this module imports `mcp`, which takes a second.

The client must be entered and left in one task, and does not reconnect. So `run` holds it until
it is lost and then raises, and a supervisor makes the next connection. Any task may `call`.
"""

import asyncio
import base64
import json
import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from greenroom.actors import Image, OutcomeUnknown, ToolError, ToolOutput

from .config import Program, Remote, Server
from .tools import ListedTool

_LAUNCHER = str(Path(__file__).with_name("launcher.py"))
_STDERR_TAIL = 1000  # bytes of stderr
_PROBE_SECONDS = 5.0
_LISTEN_AGAIN_SECONDS = 5.0
_MODEL_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
# How the client's own errors start when the reply is not the server's, such as a proxy's 504.
_NO_ANSWER = (
    "Server returned an error response",
    "Unexpected content type",
    "Failed to parse",
    "SSE stream failed",
    "server answered a request with 202",
    "HTTP request failed",
)


class ConnectionLost(Exception):
    """The server is gone or does not answer. The text holds no secret and no message content."""


class Connection:
    def __init__(
        self, server: Server, timeout: float, on_tools: Callable[[list[ListedTool], str], None]
    ) -> None:
        self.open = False
        self._server = server
        self._timeout = timeout
        self._on_tools = on_tools
        self._client: Client
        self._stderr = _Tail(lambda: self._mark_lost("its process ended"))
        self._changed = asyncio.Event()
        self._why_lost = ""
        self._was_called = False

    async def run(self, start_timeout: float) -> NoReturn:
        """Connect, and call `on_tools` at each change of tools. Ends with `ConnectionLost`."""
        starting = asyncio.timeout(start_timeout)
        try:
            async with starting, self._connected():
                listing = await self._list_tools()
                starting.reschedule(None)
                self.open = not self._why_lost
                try:
                    await self._watch_tools(listing)
                finally:
                    self.open = False
        except Exception as error:
            self._mark_lost(_describe(error, self._was_called))
        if starting.expired():
            self._why_lost = f"it did not answer in {start_timeout:g} s"
        # Once it has been called, a server may print what it was sent.
        said = "" if self._was_called else self._stderr.text
        raise ConnectionLost(
            self._server.redact(f"{self._why_lost}: {said}" if said else self._why_lost)
        )

    async def call(
        self, name: str, arguments: dict[str, Any], show: Callable[[str], None]
    ) -> ToolOutput:
        """Raises `ConnectionLost` if the call did not run, and `OutcomeUnknown` if it may have."""

        async def report(progress: float, total: float | None, message: str | None) -> None:
            show(message or (f"{progress:g} of {total:g}" if total else f"{progress:g}"))

        self._was_called = True
        try:
            async with asyncio.timeout(self._timeout):
                result = await self._client.call_tool(name, arguments, progress_callback=report)
        except TimeoutError:
            await self._probe()
            raise self._unknown(f"gave no answer in {self._timeout:g} s") from None
        except ConnectionClosedError:
            self._mark_lost("the connection closed")
            raise self._unknown("was lost during the call") from None
        except SessionNotFoundError:
            self._mark_lost("it has forgotten our session")
            raise ConnectionLost(self._why_lost) from None
        except MCPError as error:
            # Not every server that has forgotten a session says so. Listing its tools will tell.
            if isinstance(self._server.place, Remote):
                self._changed.set()
            if error.message.startswith(_NO_ANSWER):
                raise self._unknown("gave an HTTP error or an unreadable reply") from None
            raise ToolError(self._server.redact(error.message)) from None
        except ValueError:
            raise self._unknown("gave a result that does not follow the protocol") from None
        return _output(result)

    def _unknown(self, what: str) -> OutcomeUnknown:
        return OutcomeUnknown(
            f"Outcome unknown: the MCP server {self._server.name!r} {what}. "
            "The call may have taken effect."
        )

    def _mark_lost(self, why: str) -> None:
        self.open = False
        self._why_lost = self._why_lost or why
        self._changed.set()

    async def _probe(self) -> None:
        """Mark the connection lost if the server hangs. Not every protocol version has a ping."""
        try:
            async with asyncio.timeout(min(self._timeout, _PROBE_SECONDS)):
                if self.open:
                    await self._client.list_tools()
        except (TimeoutError, MCPError):
            self._mark_lost("it stopped answering")

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[None]:
        async def notice(message: object) -> None:
            if isinstance(message, types.ToolListChangedNotification):
                self._changed.set()

        place = self._server.place
        transport = _stdio(place, self._stderr) if isinstance(place, Program) else _http(place)
        client = Client(transport, message_handler=notice, cache=None, validate_tool_results=False)
        async with client as self._client:
            yield

    async def _watch_tools(self, listing: list[ListedTool]) -> None:
        listening = asyncio.create_task(self._listen())
        try:
            while not self._why_lost:
                self._on_tools(listing, self._client.instructions or "")
                await self._changed.wait()
                self._changed.clear()
                if not self._why_lost:
                    async with asyncio.timeout(self._timeout):
                        listing = await self._list_tools()
        finally:
            listening.cancel()
            await asyncio.wait([listening])

    async def _listen(self) -> None:
        """Subscribe to tool changes, which newer servers send only on request."""
        tools = self._client.server_capabilities.tools
        with suppress(ListenNotSupportedError, MCPError):
            while tools and tools.list_changed:
                with suppress(SubscriptionLost):
                    async with self._client.listen(tools_list_changed=True) as changes:
                        self._changed.set()  # they may have changed while nobody listened
                        async for _ in changes:
                            self._changed.set()
                self._changed.set()
                await asyncio.sleep(_LISTEN_AGAIN_SECONDS)

    async def _list_tools(self) -> list[ListedTool]:
        if self._client.server_capabilities.tools is None:
            return []
        listing: list[ListedTool] = []
        cursor, seen = None, set[str | None]()
        while cursor not in seen:
            seen.add(cursor)
            page = await self._client.list_tools(cursor=cursor)
            cursor = page.next_cursor or None
            for each in page.tools:
                read_only = bool(each.annotations and each.annotations.read_only_hint)
                description = each.description or each.title or ""
                listing.append(ListedTool(each.name, description, each.input_schema, read_only))
        return listing


class _Tail(asyncio.Protocol):
    """Drains a server's stderr, so that it never blocks, and keeps the end."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._kept = b""
        self._on_end = on_end

    @property
    def text(self) -> str:
        return " ".join(self._kept.decode(errors="replace").split())

    def data_received(self, data: bytes) -> None:
        self._kept += data
        if len(self._kept) > _STDERR_TAIL:  # drop the first word: half a secret is not redacted
            self._kept = b" ".join(self._kept[-_STDERR_TAIL:].split(maxsplit=1)[1:])

    def eof_received(self) -> None:
        self._on_end()


@asynccontextmanager
async def _stdio(program: Program, stderr: _Tail) -> AsyncIterator[Any]:
    """The client gives the process only HOME, PATH and a few like them, beside `env`."""
    arguments = ["-I", "-S", _LAUNCHER, str(os.getpid()), *program.command]
    server = StdioServerParameters(
        command=sys.executable, args=arguments, env=program.env, cwd=program.cwd
    )
    ours, theirs = os.pipe()
    with open(ours, "rb") as reading, open(theirs, "w") as writing:
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: stderr, reading)
        try:
            async with stdio_client(server, writing) as streams:
                writing.close()  # so that the pipe ends when the process does
                yield streams
        finally:
            pipe.close()


@asynccontextmanager
async def _http(remote: Remote) -> AsyncIterator[Any]:
    if remote.sse:
        async with sse_client(remote.url, remote.headers) as streams:
            yield streams
        return
    statuses: list[int] = []

    async def note(response: httpx2.Response) -> None:
        if response.request.method == "POST":
            statuses[:] = [response.status_code]

    try:
        async with (
            httpx2.AsyncClient(
                headers=remote.headers, timeout=None, event_hooks={"response": [note]}
            ) as http,
            streamable_http_client(
                remote.url, http_client=http, max_sse_event_size=None
            ) as streams,
        ):
            yield streams
    except Exception:
        if statuses and statuses[0] >= 400:  # the client's own error leaves this out
            raise ConnectionLost(f"it answered with HTTP status {statuses[0]}") from None
        raise


def _describe(error: BaseException, may_quote_content: bool) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ConnectionLost):
        return str(error)
    if may_quote_content:
        return type(error).__name__
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return f"{type(error).__name__}: {error}"


def _output(result: types.CallToolResult) -> ToolOutput:
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    if not texts and result.structured_content is not None:
        texts = [json.dumps(result.structured_content, ensure_ascii=False)]
    images = [part for part in parts if isinstance(part, Image)]
    return ToolOutput("\n".join(texts), images, error=result.is_error)


def _part(block: types.ContentBlock) -> str | Image:
    match block:
        case types.TextContent():
            return block.text
        case types.ResourceLink():
            return f"[resource {block.name}: {block.uri}]"
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[resource {resource.uri}]\n{resource.text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as binary):
            return _binary(binary.blob, binary.mime_type, f"resource {binary.uri}")
        case types.ImageContent() | types.AudioContent():
            return _binary(block.data, block.mime_type, block.type)
    return f"[{block.type}, which cannot be shown]"


def _binary(encoded: str, media_type: str | None, what: str) -> str | Image:
    if media_type in _MODEL_IMAGES:
        with suppress(ValueError):
            return Image(base64.b64decode(encoded), media_type)
    return f"[{what} of type {media_type}, which cannot be shown]"
