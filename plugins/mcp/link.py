"""The supervised actor of one server, and a handle on it that stays valid across restarts."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import pykka
from mcp import Client, types
from msgspec.structs import replace

from greenroom.actors import AskingContext, Message, OutcomeUnknown, ToolError, ToolOutput
from greenroom.bus import InvalidArgument, Log
from greenroom.kernel import ActorFailed, LoopActor, PluginError, Policy, ask

from . import content, listing, oauth
from .config import Program, Server
from .connection import Connection, ConnectionLost, Timeouts, Way
from .prompts import Prompt, check_arguments
from .tools import RESOURCE_TOOLS, Offering, ServerTools

log = Log("greenroom.mcp")

T = TypeVar("T")

_TRIES = 3  # an expired session, then its stopping actor, then the restarted actor
_STDIO_POLICY = Policy(max_restarts=5, within=300.0, backoff=0.25, max_backoff=30.0)
# Trying an address again costs nothing, and an outage there may be of any length.
_HTTP_POLICY = Policy(max_restarts=None, within=300.0, backoff=0.25, max_backoff=30.0)


class Link:
    """Implements `Peer`. Raises `PluginError` if the server's OAuth settings are wrong."""

    def __init__(
        self, server: Server, toolset: ServerTools, timeouts: Timeouts, token_folder: Path
    ) -> None:
        self.server = server
        self.timeouts = timeouts
        self.auth = oauth.auth_for(server, token_folder)
        self.way: Way | None = None
        """How it was last connected to."""
        self.problem: str | None = None
        """Why it is not connected."""
        self.offering = Offering([], "", False, {}, [])
        self.warnings: list[str] = []
        self._toolset = toolset
        self._ref: pykka.ActorRef[Any]
        self._tried = asyncio.Event()
        self._needs_login = False
        self._has_linked = False  # to a resource, which its list need not have

    async def start(self, runtime: Any, policy: Policy | None) -> None:
        """Return once the first attempt to connect has succeeded or failed."""
        self._warn([])
        usual = _STDIO_POLICY if isinstance(self.server.place, Program) else _HTTP_POLICY
        name = f"mcp:{self.server.name}"
        self._ref = await runtime.spawn(ServerActor, self, name=name, policy=policy or usual)
        self._toolset.peer = self
        await self._tried.wait()

    def connected(self, offering: Offering) -> None:
        for name, why in offering.left_out.items() - self.offering.left_out.items():
            log.warning("MCP tool left out", server=self.server.name, tool=name, problem=why)
        self._offer(offering)
        names = [*(each.name for each in offering.tools), *offering.left_out, *RESOURCE_TOOLS]
        aliases = [alias for name in names for alias in self._toolset.names_of(name)]
        untyped = (f'the tool {name!r} has a schema with no "type"' for name in offering.untyped)
        self._warn([*self.server.filter.misses(aliases), *untyped])
        self.problem, self._needs_login = None, False
        self._tried.set()

    def failed(self, problem: str, needs_login: bool) -> None:
        self._needs_login = needs_login
        if problem != self.problem:
            log.warning("MCP server failed", server=self.server.name, problem=problem)
        self.problem = problem
        self._tried.set()

    def _offer(self, offering: Offering) -> None:
        self.offering = replace(offering, has_resources=offering.has_resources or self._has_linked)
        self._toolset.update(self, self.offering)

    def _warn(self, about_tools: list[str]) -> None:
        ignored = ", ".join(f'"{key}"' for key in self.server.ignored)
        warnings = [f"these keys of its entry have no effect: {ignored}"] if ignored else []
        for warning in (warnings := warnings + about_tools):
            if warning not in self.warnings:
                log.warning("MCP server has a warning", server=self.server.name, warning=warning)
        self.warnings = warnings

    # Requests

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: AskingContext[Any]
    ) -> ToolOutput:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            context.progress(
                message or (f"{progress:g} of {total:g}" if total else f"{progress:g}")
            )

        async def send(client: Client) -> types.CallToolResult:
            result = await client.call_tool(name, arguments, progress_callback=report)
            links = any(isinstance(block, types.ResourceLink) for block in result.content)
            if links and client.server_capabilities.resources and not self._has_linked:
                self._has_linked = True
                self._offer(self.offering)
            return result

        return await content.tool_output(await self._request(send, context))

    async def list_resources(self, cursor: str | None, context: AskingContext[Any]) -> str:
        return await self._request(lambda client: listing.resources(client, cursor), context)

    async def read_resource(self, uri: str, context: AskingContext[Any]) -> ToolOutput:
        result = await self._request(lambda client: client.read_resource(uri), context)
        return await content.resource_output(result)

    async def prompts(self) -> list[Prompt]:
        """None while the server is down, so that it does not hold up a list of all servers'."""
        return [] if self.problem else await self._prompts()

    async def get_prompt(self, name: str, arguments: Mapping[str, str]) -> list[Message]:
        known = {prompt.name: prompt for prompt in await self._prompts()}
        if name not in known:
            raise InvalidArgument(
                f"the MCP server {self.server.name!r} has no prompt {name!r}; "
                f"it has {', '.join(known) or 'none'}"
            )
        check_arguments(known[name], arguments)
        result = await self._for_a_program(lambda client: client.get_prompt(name, {**arguments}))
        return await content.prompt_messages(result)

    async def _prompts(self) -> list[Prompt]:
        return await self._for_a_program(lambda client: listing.prompts(client, self.server.name))

    async def _for_a_program(self, send: Callable[[Client], Awaitable[T]]) -> T:
        try:
            return await self._request(send, None)
        except (ToolError, OutcomeUnknown) as error:
            raise PluginError(f"the MCP server {self.server.name!r} failed: {error}") from None

    async def _request(
        self, send: Callable[[Client], Awaitable[T]], context: AskingContext[Any] | None
    ) -> T:
        clock = asyncio.get_running_loop().time
        deadline = clock() + self.timeouts.start
        for _ in range(_TRIES):
            if self._needs_login:
                break  # so that the model can say so at once
            with suppress(ActorFailed, ConnectionLost, TimeoutError):
                connection: Connection = await ask(self._ref, "connection", deadline - clock())
                if connection.open:
                    return await connection.request(send, context)
        state = "is not connected" if self._ref.is_alive() else "kept failing, and was given up"
        raise ToolError(f"Not run: the MCP server {self.server.name!r} {state} ({self.problem}).")


class ServerActor(LoopActor):
    """Holds one connection, and ends when that is lost. An ask is answered once it is open."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link
        self._listed = asyncio.Event()
        self._connection = Connection(link.server, link.auth, link.timeouts, self._on_offering)

    def on_start(self) -> None:
        self.create_task(self._run_connection())

    async def on_receive(self, message: object) -> Connection:
        while not self._connection.open:
            self._listed.clear()
            await self._listed.wait()
        return self._connection

    def _on_offering(self, offering: Offering) -> None:
        self._link.way = self._connection.way
        self._link.connected(offering)
        self._listed.set()

    async def _run_connection(self) -> None:
        try:
            await self._connection.run(self._link.way)
        except ConnectionLost as lost:
            if self.actor_inbox.actor is self:
                self._link.failed(str(lost), self._connection.needs_login)
                self.actor_inbox.end(None)  # restarted as after a failure, but not logged as a bug
