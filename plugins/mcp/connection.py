"""One connection to a server.

The client must be entered and left in one task, and does not reconnect. So `run` holds it until
it is lost and then raises, and a supervisor makes the next connection. Any task may `request`.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Literal, NoReturn, TypeVar

import httpx2
from anyio import BrokenResourceError
from mcp import Client, InputRequiredRoundsExceededError, types
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import (
    ConnectionClosedError,
    MCPError,
    SessionNotFoundError,
    UrlElicitationRequiredError,
)
from msgspec import Struct
from pydantic import ValidationError

from greenroom.actors import AskingContext, OutcomeUnknown, ToolError

from . import listing, oauth
from .config import Program, Remote, Server
from .elicitation import Elicitations
from .tools import Offering
from .transports import Http, Stdio, short_discovery

T = TypeVar("T")

Way = Literal["usual", "older"]
"""The older way is, for a program, to open with `initialize`; and for a URL, SSE."""

_PROBE_SECONDS = 5.0
_LISTEN_AGAIN_SECONDS = 5.0
_PROCESS_ENDED = "its process ended"
_NOT_STREAMABLE = (400, 404, 405)
# How the client's own errors start when the reply is not the server's, such as a proxy's 504.
_NO_ANSWER = (
    "Server returned an error response",
    "Unexpected content type",
    "Failed to parse",
    "SSE stream failed",
    "server answered a request with 202",
    "HTTP request failed",
)
_CHANGES = (types.ToolListChangedNotification, types.ResourceListChangedNotification)


class Timeouts(Struct, frozen=True):
    """In seconds. See the options of `Mcp`."""

    call: float
    start: float
    question: float | None
    """None if servers may not ask."""


class ConnectionLost(Exception):
    """The server is gone or does not answer. The text holds no secret and no message content."""


class Connection:
    def __init__(
        self,
        server: Server,
        auth: httpx2.Auth | None,
        timeouts: Timeouts,
        on_offering: Callable[[Offering], None],
    ) -> None:
        self.open = False
        self.way: Way | None = None
        """The way in which it connected."""
        self.needs_login = False
        self._server = server
        self._auth = auth
        self._timeouts = timeouts
        self._on_offering = on_offering
        self._client: Client
        self._transport: Stdio | Http
        self._screen = listing.Screen(server.name)
        self._elicitations = Elicitations(server.name, timeouts.question or 0.0)
        self._changed = asyncio.Event()
        self._why_lost = ""
        self._was_called = False

    # The connection's life

    async def run(self, way: Way | None) -> NoReturn:
        """Connect, and call `on_offering` at each change. Ends with `ConnectionLost`.

        Without a `way`, the usual one is tried, and then the older one if the failure suggests it.
        """
        place = self._server.place
        if isinstance(place, Remote) and place.sse is not None:
            way = "older" if place.sse else "usual"
        deadline = asyncio.get_running_loop().time() + self._timeouts.start
        problem = await self._hold(way or "usual", deadline)
        if not (way or self.way) and self._may_be_older():
            second = await self._hold("older", deadline)
            transport = self._transport
            if self.way or isinstance(transport, Stdio) or transport.status in (401, 403):
                problem = second
        raise ConnectionLost(self._server.redact(problem))

    def _may_be_older(self) -> bool:
        if isinstance(self._transport, Http):
            return self._transport.status in _NOT_STREAMABLE
        return self._why_lost == _PROCESS_ENDED

    async def _hold(self, way: Way, deadline: float) -> str:
        """Connect, and keep the connection until it is lost. Returns why it was."""
        self._why_lost = ""
        self._changed.clear()
        starting = asyncio.timeout_at(deadline)
        try:
            async with starting, self._new_client(way) as self._client:
                try:
                    offering = await self._read_offering()
                    starting.reschedule(None)
                    self.open, self.way = not self._why_lost, way
                    await self._watch(offering)
                finally:
                    self.open = False
        except Exception as error:
            self._why_lost = self._cause(error, self._why_lost)
        if starting.expired():
            self._why_lost = f"it did not answer in {self._timeouts.start:g} s"
        # Once it has been called, a server may print what it was sent.
        if isinstance(self._transport, Stdio) and self._transport.stderr and not self._was_called:
            return f"{self._why_lost}: {self._transport.stderr}"
        return self._why_lost

    def _new_client(self, way: Way) -> Client:
        async def notice(message: object) -> None:
            if isinstance(message, _CHANGES):
                self._changed.set()

        place, is_older = self._server.place, way == "older"
        if isinstance(place, Program):
            self._transport = Stdio(place, lambda: self._mark_lost(_PROCESS_ENDED))
        else:
            self._transport = Http(self._server, place, self._auth, sse=is_older)
        return Client(
            self._transport.streams(),
            mode="legacy" if is_older or self._server.legacy else "auto",
            message_handler=notice,
            elicitation_callback=self._elicitations if self._timeouts.question else None,
            middleware=[self._screen, *([short_discovery] if isinstance(place, Program) else [])],
            cache=None,
            validate_tool_results=False,
        )

    def _cause(self, error: BaseException, noticed: str) -> str:
        """An error's own cause wins over the end of the process, which follows any failure."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if noticed and noticed != _PROCESS_ENDED:
            return noticed
        if isinstance(error, OAuthError):
            self.needs_login = isinstance(error, AuthorizationRequiredError)
            return oauth.explain(self._server, error)
        if isinstance(self._transport, Http):
            if self._transport.status >= 400:
                return f"it answered with HTTP status {self._transport.status}"
        elif isinstance(error, (ConnectionClosedError, ConnectionError, BrokenResourceError)):
            return _PROCESS_ENDED
        if isinstance(error, TimeoutError):
            return "it did not answer in time"
        if self._was_called:  # the error may quote a message
            return type(error).__name__
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            return f"its reply does not follow the protocol: {where}: {first['msg']}"
        if isinstance(error, OSError) and error.filename:
            return f"{error.filename}: {error.strerror}"
        return f"{type(error).__name__}: {error}"

    def _mark_lost(self, why: str) -> None:
        self.open = False
        self._why_lost = self._why_lost or why
        self._changed.set()

    async def _watch(self, offering: Offering) -> None:
        listening = asyncio.create_task(self._listen())
        try:
            while not self._why_lost:
                self._on_offering(offering)
                await self._changed.wait()
                self._changed.clear()
                if not self._why_lost:
                    async with asyncio.timeout(self._timeouts.call):
                        offering = await self._read_offering()
        finally:
            listening.cancel()
            await asyncio.wait([listening])

    async def _listen(self) -> None:
        """Subscribe to changes, which newer servers send only on request."""
        can = self._client.server_capabilities
        tools, resources = (bool(each and each.list_changed) for each in (can.tools, can.resources))
        with suppress(ListenNotSupportedError, MCPError, OAuthError):
            while tools or resources:
                with suppress(SubscriptionLost):
                    async with self._client.listen(
                        tools_list_changed=tools, resources_list_changed=resources
                    ) as changes:
                        self._changed.set()  # they may have changed while nobody listened
                        async for _ in changes:
                            self._changed.set()
                self._changed.set()
                await asyncio.sleep(_LISTEN_AGAIN_SECONDS)

    async def _read_offering(self) -> Offering:
        client, screen = self._client, self._screen
        screen.left_out, screen.untyped = {}, set()
        tools = await listing.tools(client)
        seconds = min(_PROBE_SECONDS, self._timeouts.start / 4)
        return Offering(
            tools,
            client.instructions or "",
            await listing.has_resources(client, seconds),
            {name: self._server.redact(why) for name, why in screen.left_out.items()},
            sorted(screen.untyped - screen.left_out.keys()),
        )

    # Requests

    async def request(
        self, send: Callable[[Client], Awaitable[T]], context: AskingContext[Any] | None
    ) -> T:
        """Return what `send` does. The server's questions meanwhile go to `context`.

        Raises:
            ConnectionLost: The request did not run.
            OutcomeUnknown: It may have.
            ToolError: The server refused it.
        """
        self._was_called = True
        name, seconds = self._server.name, self._timeouts.call
        try:
            async with self._elicitations.call(context, seconds):
                return await send(self._client)
        except TimeoutError:
            await self._probe()
            raise self._unknown(f"gave no answer in {seconds:g} s") from None
        except ConnectionClosedError:
            self._mark_lost("the connection closed")
            raise self._unknown("was lost during the call") from None
        except SessionNotFoundError:
            self._mark_lost("it has forgotten our session")
            raise ConnectionLost(self._why_lost) from None
        except OAuthError as error:
            self._changed.set()  # if it now refuses all requests, that becomes its problem
            why = oauth.explain(self._server, error)
            raise ToolError(f"The MCP server {name!r} did not take the call: {why}.") from None
        except MCPError as error:
            if error.code == types.URL_ELICITATION_REQUIRED and context and self._timeouts.question:
                raise ToolError(await self._send_to_pages(error, context)) from None
            # Not every server that has forgotten a session says so. Listing its tools will tell.
            if isinstance(self._server.place, Remote):
                self._changed.set()
            if error.message.startswith(_NO_ANSWER):
                raise self._unknown("gave an HTTP error or an unreadable reply") from None
            raise ToolError(self._server.redact(error.message)) from None
        except InputRequiredRoundsExceededError as error:
            raise self._unknown(f"still wanted input after {error.max_rounds} rounds") from None
        except ValueError:
            raise self._unknown("gave a result that does not follow the protocol") from None

    async def _send_to_pages(self, error: MCPError, context: AskingContext[Any]) -> str:
        """The server wants a visit to some pages first. Only the model makes a call again."""
        said = self._server.redact(error.message)
        try:
            pages = UrlElicitationRequiredError.from_error(error.error).elicitations
        except (ValueError, AttributeError, TypeError):
            pages = []
        for page in pages:
            reply = await self._elicitations.ask(context, page)
            if not (isinstance(reply, types.ElicitResult) and reply.action == "accept"):
                return f"{said}\nThe server needs the user to visit a page, and they have not."
        return f"{said}\nThe user has now done what was needed. Call it again." if pages else said

    def _unknown(self, what: str) -> OutcomeUnknown:
        return OutcomeUnknown(
            f"Outcome unknown: the MCP server {self._server.name!r} {what}. "
            "The call may have taken effect."
        )

    async def _probe(self) -> None:
        """Mark the connection lost if the server hangs. Not every protocol version has a ping."""
        try:
            async with asyncio.timeout(min(self._timeouts.call, _PROBE_SECONDS)):
                if self.open:
                    await self._client.list_tools()
        except (TimeoutError, ConnectionClosedError, SessionNotFoundError):
            self._mark_lost("it stopped answering")
        except (MCPError, OAuthError, ValueError):  # it has no tools, say; reading them will tell
            self._changed.set()
