"""The Vercel AI SDK's chat routes. A chat is a session, and an assistant's message is a turn."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any, Literal

from litestar.handlers import HTTPRouteHandler
from litestar.response.base import ASGIResponse
from litestar.types import ASGIApp
from msgspec import Struct

from greenroom.bus import InvalidArgument
from greenroom.client import wire
from greenroom.kernel import SessionNotFound

from ..access import grant_of
from ..streaming import Chunks
from .ai_sdk_chunks import QUESTION, ChunkWriter
from .conversation import CANNOT_REWIND, Conversation
from .files import File, file_from_url
from .gateway import AnyRequest, Gateway, frame, path_field
from .updates import Update

_HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}


class _Verdict(Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class _Part(Struct, rename="camel"):
    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    state: str = ""
    tool_name: str = ""
    tool_call_id: str = ""
    provider_executed: bool | None = None
    output: Any = None
    approval: _Verdict | None = None

    @property
    def is_question(self) -> bool:
        return self.tool_name == QUESTION and not self.provider_executed


class _Message(Struct):
    id: str
    role: Literal["system", "user", "assistant"]
    parts: list[_Part]
    metadata: Any = None


class _Chat(Struct):
    id: str
    messages: list[_Message] = []
    message: _Message | None = None
    """The SDK's guide sends only the last message, under this name."""
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"


def routes(gateway: Gateway) -> list[HTTPRouteHandler]:
    return [
        gateway.route("POST /v1/ai-sdk/{agent}", partial(_submit, gateway), _error),
        gateway.route("GET /v1/ai-sdk/{agent}/{id}/stream", partial(_resume, gateway), _error),
    ]


async def _submit(gateway: Gateway, request: AnyRequest) -> ASGIApp:
    chat, agent = await gateway.body(request, _Chat), path_field(request, "agent")
    can_reset, last = _can_reset(request), chat.message or next(reversed(chat.messages), None)
    if chat.trigger == "regenerate-message":
        raise InvalidArgument(f"{CANNOT_REWIND}. To retry a request, call sendMessage()")
    if last is None or last.role == "system":
        raise InvalidArgument("the last message must be the user's, or answer what the turn asked")
    if last.role == "user":
        text, files = _input(last)
        conversation = await gateway.open(request.scope, agent, chat.id)
        turn_id = await conversation.send_message(last.id, text, files)
        updates, writer = await conversation.follow(turn_id), ChunkWriter(turn_id, can_reset)
    else:
        after = _place(last)
        conversation = await gateway.open(request.scope, agent, chat.id, create=False)
        updates = await _answer(conversation, last, after)
        writer = ChunkWriter(last.id, can_reset, {part.tool_call_id for part in last.parts})
    return gateway.stream(_frames(updates, writer), _HEADERS)


async def _resume(gateway: Gateway, request: AnyRequest) -> ASGIApp:
    """Replay the running turn from its start."""
    agent, chat_id = path_field(request, "agent"), path_field(request, "id")
    can_reset = _can_reset(request)
    try:
        conversation = await gateway.open(request.scope, agent, chat_id, create=False)
    except SessionNotFound:
        grant_of(request.scope).require("read", chat_id)
        return ASGIResponse(status_code=204)
    if (turn_id := await conversation.running_turn()) is None:
        return ASGIResponse(status_code=204)
    updates = await conversation.follow(turn_id)
    return gateway.stream(_frames(updates, ChunkWriter(turn_id, can_reset)), _HEADERS)


def _can_reset(request: AnyRequest) -> bool:
    """Version 6 fails on the chunk `reset-step`, and a request does not show its version."""
    query = request.scope["query_string"]
    if query not in (b"", b"sdk=6", b"sdk=7"):
        raise InvalidArgument("the only query parameter is `sdk`, which is 6 or 7")
    return query == b"sdk=7"


def _input(message: _Message) -> tuple[str, list[File]]:
    for part in message.parts:
        if part.type not in ("text", "file"):
            raise InvalidArgument(f"a message holds text and files, not {part.type!r:.80}")
    text = "\n".join(part.text for part in message.parts if part.type == "text")
    return text, [file_from_url(p.url, p.filename) for p in message.parts if p.type == "file"]


def _place(message: _Message) -> int:
    """Where the stream that wrote this message paused."""
    match message.metadata:
        case {"greenroom": {"after": int(after)}}:
            return after
    raise InvalidArgument(
        "the last message is the assistant's, and its stream did not end with an approval or a "
        "question; to get the rest of it, remove it and call sendMessage()"
    )


async def _answer(
    conversation: Conversation, message: _Message, after: int
) -> AsyncGenerator[Update, None]:
    """Give the answers that the message holds, and follow its turn from where it paused."""
    await conversation.session.turn(message.id)
    approvals, questions = await conversation.requests()
    waiting = {each.call_id for each in approvals} | {each.id for each in questions}
    for part in message.parts:
        match part:
            case _Part(approval=_Verdict(id, bool(approved), reason)) if id in waiting:
                await conversation.approve(id, approved, reason or "")
            case _Part(is_question=True, state="output-available", tool_call_id=id) if (
                id in waiting
            ):
                await conversation.answer(id, part.output)
            case _Part(is_question=True, state="output-error", tool_call_id=id) if id in waiting:
                await conversation.cancel(message.id)
    return await conversation.follow(message.id, after)


async def _frames(updates: AsyncGenerator[Update, None], writer: ChunkWriter) -> Chunks:
    yield frame(writer.start())
    async with aclosing(updates):
        async for update in updates:
            yield b"".join(map(frame, writer.chunks(update)))
    yield b"data: [DONE]\n\n"


def _error(failure: wire.Failure, status: int) -> object:
    return {"type": "error", "errorText": failure.message, "code": failure.error}
