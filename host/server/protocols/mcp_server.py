"""Serves one MCP request through the SDK. Each agent is a tool, and a call of it is one turn.

Nothing outlives a request, so a server needs no lifespan, and any server can take the next one.
"""

import re
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
from litestar.types import Receive, Scope, Send
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS
from msgspec import Meta, Struct

from greenroom.bus import GreenroomError, InvalidArgument
from greenroom.client.runtime_calls import AgentInfo

from . import mcp_forms
from .answers import Answer, digest, removed_if_unused, session_for_key, what_waits, why_it_ended
from .conversation import Conversation
from .files import file_from_url
from .gateway import AnyRequest, Gateway
from .updates import (
    Broken,
    CallProgress,
    CallStarted,
    Finished,
    Paused,
    ReasoningDelta,
    TextDelta,
    Update,
)

Context = ServerRequestContext[Any, Any]
Result = types.CallToolResult | types.InputRequiredResult

_VERSION = version("greenroom")
_REPEAT_PROGRESS_SECONDS = 2.0


class Arguments(Struct, forbid_unknown_fields=True):
    message: Annotated[str, Meta(description="What to say to the agent.")]
    session_id: Annotated[
        str, Meta(description="The session of an earlier call, to go on with that conversation.")
    ] = ""
    key: Annotated[
        str, Meta(description="A unique id for this message. A repeat gives the first answer.")
    ] = ""
    images: Annotated[list[str], Meta(description="Images, as base64 data: URLs.")] = []
    documents: Annotated[list[str], Meta(description="PDFs or text, as base64 data: URLs.")] = []


class Place(Struct):
    """A turn. In `requestState` it needs no seal, since it opens only what the token may."""

    session_id: str
    turn_id: str
    key: str


_INPUT_SCHEMA = msgspec.json.schema(Arguments)["$defs"]["Arguments"]


class Exchange:
    """An ASGI app for one request, whose body has been read."""

    def __init__(
        self, gateway: Gateway, request: AnyRequest, body: bytes, agents: list[AgentInfo]
    ) -> None:
        self._gateway = gateway
        self._request = request
        self._body: bytes | None = body
        self._agents = {_tool_name(agent.name): agent for agent in agents}
        self._cancel_on_hang_up: tuple[Conversation, str] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        hung_up = False

        async def receive_again() -> Any:
            nonlocal hung_up
            if self._body is not None:
                body, self._body = self._body, None
                return {"type": "http.request", "body": body, "more_body": False}
            message = await receive()
            hung_up |= message["type"] == "http.disconnect"
            return message

        server: Server[Any] = Server(
            "greenroom", version=_VERSION, on_list_tools=self._list, on_call_tool=self._call
        )
        manager = StreamableHTTPSessionManager(server, stateless=True)
        with self._gateway.stream_slot():
            async with manager.run():
                await manager.handle_request(scope, receive_again, send)  # type: ignore[arg-type]
        if hung_up and self._cancel_on_hang_up:
            conversation, turn_id = self._cancel_on_hang_up
            with suppress(GreenroomError):  # it was this server that hung up, and has stopped
                await conversation.cancel(turn_id)

    async def _list(self, context: Context, params: object) -> types.ListToolsResult:
        tools = [
            types.Tool(
                name=name,
                description=agent.description or f"Ask the agent {agent.name}.",
                input_schema=_INPUT_SCHEMA,
            )
            for name, agent in self._agents.items()
        ]
        return types.ListToolsResult(tools=tools)

    async def _call(self, context: Context, params: types.CallToolRequestParams) -> Result:
        if (agent := self._agents.get(params.name)) is None:
            why = f"there is no tool {params.name!r:.80}; there are: {', '.join(self._agents)}"
            raise MCPError(types.INVALID_PARAMS, why)
        place, after = None, 0
        try:
            if params.request_state is None:
                conversation, place = await self._send(agent.name, params)
            else:
                conversation, place, after = await self._rejoin(agent.name, params.request_state)
            complete = await mcp_forms.submit(conversation, params.input_responses or {})
            return await self._follow(context, conversation, place, after, complete)
        except Exception as error:  # the SDK would log a bug's text, and send it to older clients
            self._cancel_on_hang_up = None
            return _result(
                self._gateway.failure(self._request, error).content.message, "error", place
            )

    async def _send(
        self, agent: str, params: types.CallToolRequestParams
    ) -> tuple[Conversation, Place]:
        if params.input_responses:
            raise InvalidArgument("answers need the `requestState` that came with their forms")
        try:
            given = msgspec.convert(params.arguments or {}, Arguments)
        except msgspec.ValidationError as error:
            raise InvalidArgument(f"the arguments are not valid: {error!s:.300}") from None
        scope, key = self._request.scope, given.key or secrets.token_hex(12)
        files = [file_from_url(url) for url in (*given.images, *given.documents)]
        session_id = given.session_id or session_for_key(scope, agent, key)
        conversation = await self._gateway.open(scope, agent, session_id)
        async with removed_if_unused(self._gateway, conversation, not given.session_id):
            turn_id = await conversation.send(given.message, key=key, files=files)
        return conversation, Place(conversation.id, turn_id, key)

    async def _rejoin(self, agent: str, state: str) -> tuple[Conversation, Place, int]:
        try:
            place, after = msgspec.json.decode(state, type=tuple[Place, int])
        except (ValueError, RecursionError):
            raise InvalidArgument("this server gave no such `requestState`") from None
        scope = self._request.scope
        conversation = await self._gateway.open(scope, agent, place.session_id, create=False)
        conversation.grant.require("chat")
        await conversation.session.turn(place.turn_id)
        return conversation, place, after

    async def _follow(
        self, context: Context, conversation: Conversation, place: Place, after: int, may_ask: bool
    ) -> Result:
        # In older revisions a hang-up is no cancel, and forms need a connection that lasts.
        is_modern = context.protocol_version not in HANDSHAKE_PROTOCOL_VERSIONS
        self._cancel_on_hang_up = (conversation, place.turn_id) if is_modern else None
        answer, updates = Answer(), await conversation.follow(place.turn_id, after)
        ending = await answer.read(_with_progress(context, updates))
        self._cancel_on_hang_up = None
        match ending:
            case Broken(error):
                raise error
            case Finished(result) if result.status != "completed":
                return _result(why_it_ended(result), result.status, place)
            case Finished(result):
                reply = _result(result.text, "completed", place, output=result.output)
                reply.content[1:1] = [
                    types.ImageContent(data=image.base64(), mime_type=image.media_type)
                    for image in answer.images
                ]
                return reply
            case Paused():
                forms: dict[str, Any] = mcp_forms.forms(ending, conversation.grant)
                if forms and may_ask and is_modern and _shows_forms(context):
                    state = msgspec.json.encode((place, ending.after)).decode()
                    return types.InputRequiredResult(input_requests=forms, request_state=state)
                return _result(what_waits(place.session_id, ending), "waiting", place)


def _result(text: str, status: str, place: Place | None, **more: object) -> types.CallToolResult:
    """Many hosts show their model only the text, so a second text says how to go on."""
    texts, known = [text], {}
    if place:
        known = msgspec.structs.asdict(place)
        texts.append(f"session_id: {place.session_id}")
        if status in ("waiting", "error"):
            texts[1] += f"\nTo rejoin this turn, send the same message with the key {place.key}"
    return types.CallToolResult(
        content=[types.TextContent(text=each) for each in texts],
        structured_content={"status": status, "text": text, **known, **more},
        is_error=status not in ("completed", "waiting"),
    )


async def _with_progress(
    context: Context, updates: AsyncGenerator[Update, None]
) -> AsyncGenerator[Update, None]:
    count, last, last_at = 0, "", 0.0
    async with aclosing(updates):
        async for update in updates:
            doing = _doing(update)
            if doing and (doing != last or time.monotonic() > last_at + _REPEAT_PROGRESS_SECONDS):
                count, last, last_at = count + 1, doing, time.monotonic()
                await context.session.report_progress(count, message=doing)
            yield update


def _doing(update: Update) -> str:
    match update:
        case TextDelta():
            return "Writing"
        case ReasoningDelta():
            return "Thinking"
        case CallStarted(name=name):
            return f"Calling {name}"
        case CallProgress(text=text):
            return text
    return ""


def _shows_forms(context: Context) -> bool:
    capabilities = context.session.client_capabilities
    offered = capabilities.elicitation if capabilities else None
    return offered is not None and (offered.form is not None or offered.url is None)


def _tool_name(agent: str) -> str:
    """Hosts pass it to model providers, which refuse a whole request for one odd name."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", agent)[:64]
    return agent if plain == agent else f"{plain[:55]}-{digest(agent)[:8]}"
