"""What the server gives each protocol: routes, bodies, sessions and streamed replies."""

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager, aclosing
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from litestar import Request, Response, route
from litestar.handlers import HTTPRouteHandler
from litestar.response.base import ASGIResponse
from litestar.types import ASGIApp, Message, Receive, Scope, Send

from greenroom.actors import AgentNotFound, ClientTool, SessionCalls, tracing
from greenroom.bus import InvalidArgument
from greenroom.client import Link, Remote, wire
from greenroom.client.runtime_calls import AgentInfo, GetAgents
from greenroom.kernel import LimitExceeded, SessionNotFound, well_formed
from greenroom.runtime import Runtime

from ..access import grant_of
from ..bodies import Bodies
from ..streaming import Chunks, write_frames
from .conversation import Conversation

T = TypeVar("T")
AnyRequest = Request[Any, Any, Any]

_MOST_PUNCTUATION = 2_000_000


@dataclass(frozen=True)
class Gateway:
    """A protocol is a function that takes this and returns its routes."""

    runtime: Runtime | Remote
    link: Link
    bodies: Bodies
    stream_slot: Callable[[], AbstractContextManager[None]]
    """Counts an open stream, or raises `MailboxFull`."""
    failure: Callable[[AnyRequest, Exception], Response[wire.Failure]]
    """The API's own reply to an error."""

    def route(
        self,
        line: str,
        handle: Callable[[AnyRequest], Awaitable[ASGIApp]],
        error_body: Callable[[wire.Failure, int], object] = lambda failure, status: failure,
    ) -> HTTPRouteHandler:
        """Serve a `line` such as "POST /v1/ag-ui/{agent}". See `path_field` for its fields.

        What `handle` raises gets the API's usual status and headers, with the JSON that
        `error_body(failure, status)` returns.
        """

        async def handler(request: AnyRequest) -> ASGIApp:
            tracing.receive(request.headers)
            return await handle(request)

        def refuse(request: AnyRequest, error: Exception) -> Response[Any]:
            reply: Response[Any] = self.failure(request, error)
            reply.content = error_body(reply.content, reply.status_code or 500)
            return reply

        method, _, path = line.partition(" ")
        return route(
            path.replace("}", ":str}"),
            http_method=method,  # type: ignore[arg-type]
            status_code=200,
            name=line,
            exception_handlers={Exception: refuse, 500: refuse},
        )(handler)

    async def body(self, request: AnyRequest, kind: type[T]) -> T:
        """The JSON body as a `kind`, or `InvalidArgument`. Undeclared fields are not decoded."""
        async with self.bodies.read(request) as body:
            # Decoded, `[],` takes 25 times its size, so a body's length does not bound its cost.
            if sum(map(body.count, b",[{")) > _MOST_PUNCTUATION:
                raise LimitExceeded(
                    f"the request's body has over {_MOST_PUNCTUATION:,} commas and brackets; "
                    "send only the last messages"
                )
            try:
                return _decode(body, kind)
            except (ValueError, RecursionError) as error:
                raise InvalidArgument(f"the request is not valid: {error!s:.300}") from None

    async def agents(self) -> list[AgentInfo]:
        """The default first. Raises `Unreachable` while the server stands by or stops."""
        return await self.link.call(GetAgents())

    async def agent(self, name: str) -> AgentInfo:
        """The agent of this name, or `AgentNotFound`."""
        agents = {each.name: each for each in await self.agents()}
        if name not in agents:
            raise AgentNotFound(f"there is no agent {name!r:.80}; there are: {', '.join(agents)}")
        return agents[name]

    async def open(
        self, scope: Scope, agent: str, session_id: str | None, *, create: bool = True
    ) -> Conversation:
        """Open a session of `agent` for the request's token. With `create`, make it if need be.

        A `session_id` of None makes a session with a random id, or means the token's own
        session if it is limited to one.

        Raises:
            AgentNotFound: There is no such agent.
            SessionNotFound: It lies outside the token's scope, or is missing and not to be made.
            InvalidArgument: It belongs to another agent.
        """
        grant = grant_of(scope)
        await self.agent(agent)
        sessions = grant.view(self.runtime).sessions
        session_id = grant.session if session_id is None else session_id
        if session_id is None:
            grant.require("admin")
            return Conversation(await sessions.create(agent=agent), grant)
        grant.require("read", session_id)
        try:
            session: SessionCalls = await sessions.get(session_id)
        except SessionNotFound:
            if not create:
                raise
            grant.require("chat" if grant.session == session_id else "admin", session_id)
            session = await sessions.get_or_create(session_id, agent=agent)
        await _require_agent(session, agent)
        return Conversation(session, grant)

    def stream(self, frames: Chunks, headers: Mapping[str, str] | None = None) -> ASGIApp:
        """A reply of server-sent events, with heartbeats. A hang-up closes `frames`."""
        extra = [(name.lower().encode(), value.encode()) for name, value in (headers or {}).items()]

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_with_headers(message: Message) -> None:
                if message["type"] == "http.response.start":
                    message["headers"] = [*message["headers"], *extra]
                await send(message)

            async with aclosing(frames):
                with self.stream_slot():
                    await write_frames(frames, receive, send_with_headers)

        return respond


class OfferedTool(msgspec.Struct):
    """A tool that a client says it can run."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


def client_tools(offered: Iterable[OfferedTool], agent: AgentInfo) -> tuple[ClientTool, ...]:
    """Those to add to the turn. One that the agent has as a durable tool asks the client itself."""
    new = (each for each in offered if each.name not in agent.durable_tools)
    return tuple(ClientTool(e.name, e.description or "", e.parameters or {}) for e in new)


def path_field(request: AnyRequest, name: str) -> str:
    """The value of `{name}` in the route's path."""
    return wire.read_segment(request.path_params[name])


def part_of_body(value: object, kind: type[T], what: str) -> T:
    """Plain JSON as a `kind`, or `InvalidArgument`, which calls it `what`."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"{what} is not valid: {error!s:.300}") from None


def frame(data: object) -> bytes:
    """One server-sent event, with `data` as JSON."""
    return b"data: %b\n\n" % msgspec.json.encode(data)


def json_reply(data: object, status: int = 200, headers: dict[str, str] | None = None) -> ASGIApp:
    body = msgspec.json.encode(data)
    return ASGIResponse(
        body=body, status_code=status, headers=headers, media_type="application/json"
    )


def _decode(body: bytearray, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:  # perhaps only for half a surrogate pair, which JavaScript sends
        mended = well_formed(json.dumps(json.loads(body), ensure_ascii=False))
        return msgspec.json.decode(mended, type=kind)


async def _require_agent(session: SessionCalls, agent: str) -> None:
    """After a handoff, a session also stays with the agent that it was made for."""
    if (current := (await session.info()).agent) == agent:
        return
    async with aclosing(session.events()) as events:
        if (await anext(events)).data.agent != agent:
            raise InvalidArgument(
                f"session {session.id!r} belongs to the agent {current!r}, not to {agent!r}; "
                "use that agent, or another session"
            )
