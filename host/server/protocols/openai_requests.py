"""Finds the session of a chat completion, and stores its input once however often it is retried.

OpenAI's SDKs retry with no idempotency key, and only say that they are retrying. A digest of the
body is no key either, since people say "yes" twice. So each first attempt gets a key of its own
that starts with the digest, and a retry looks in the journal for a recent key that starts so.
"""

import secrets
from contextlib import aclosing, suppress
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from typing import NamedTuple
from urllib.parse import unquote

import msgspec
from msgspec.structs import replace

from greenroom.actors import KeyConflict, TurnResult
from greenroom.actors import events as ev
from greenroom.bus import InvalidArgument
from greenroom.client import wire
from greenroom.kernel import SessionExists

from ..access import grant_of
from .answers import digest, removed_if_unused, session_for_key, stored_events
from .conversation import Conversation
from .gateway import AnyRequest, Gateway
from .openai_wire import CallId, ChatRequest

SESSION_HEADER = "Greenroom-Session"
MADE_FOR = "greenroom.openai"
"""The metadata key of a session that was made for one request. It holds the request's digest."""

_RETRIES_END = timedelta(minutes=15)  # the SDKs give up on an attempt after 10
_RECENT_EVENTS = 256


class Accepted(NamedTuple):
    conversation: Conversation
    turn_id: str
    after: int = 0
    """Where the turn's last reply ended."""


async def accept(gateway: Gateway, request: AnyRequest, asked: ChatRequest) -> Accepted:
    """Take the request's new message, or the results of client-side tools."""
    if asked.messages[-1].role == "tool":
        return await _give_results(gateway, request, asked)
    grant, headers = grant_of(request.scope), request.headers
    last, options = asked.messages[-1], asked.options(await gateway.agent(asked.model))
    text, files = last.text, last.files()
    body = digest(grant.subject, replace(asked, stream=None, stream_options=None))
    if (key := headers.get(wire.KEY_HEADER)) == "":
        raise InvalidArgument(f"{wire.KEY_HEADER} is empty; give a unique key, or leave it out")
    is_retry = key is None and headers.get("x-stainless-retry-count", "0") != "0"

    async def send(conversation: Conversation, key: str) -> Accepted:
        turn_id = await conversation.send(text, key=key, files=files, options=options)
        return Accepted(conversation, turn_id)

    if SESSION_HEADER in headers or grant.session:
        conversation = await gateway.open(request.scope, asked.model, _named_session(request))
        if is_retry:
            key = await _key_of_last_attempt(conversation, body)
        return await send(conversation, f"{body}-{secrets.token_hex(8)}" if key is None else key)

    grant.require("admin")
    session_id = None if key is None else session_for_key(request.scope, asked.model, key)
    if is_retry:
        session_id = await _session_of_last_attempt(gateway, request, body)
    conversation = await _own_session(gateway, request, asked, session_id, body)
    async with removed_if_unused(gateway, conversation):
        return await send(conversation, body)


async def _give_results(gateway: Gateway, request: AnyRequest, asked: ChatRequest) -> Accepted:
    """A result answers the question that its call has open. A repeat finds none, and rejoins."""
    messages = [*takewhile(lambda message: message.role == "tool", reversed(asked.messages))]
    ids = [CallId.parse(message.tool_call_id) for message in messages]
    after, turn_id, _, session_id = ids[0]
    if any((id.turn_id, id.session_id) != (turn_id, session_id) for id in ids):
        raise InvalidArgument("the results belong to more than one turn")
    if _named_session(request) not in (None, session_id):
        raise InvalidArgument(f"the results belong to another session than {SESSION_HEADER}'s")
    if any(message.files() for message in messages):
        raise InvalidArgument("the result of a client-side tool must be text")
    conversation = await gateway.open(request.scope, asked.model, session_id, create=False)
    await conversation.session.turn(turn_id)
    results = {id.call_id: message.text for id, message in zip(ids, messages, strict=True)}
    for question in (await conversation.requests())[1]:
        if question.role == "chat" and question.step and question.step.run in results:
            await conversation.answer(question.id, results[question.step.run])
    return Accepted(conversation, turn_id, after)


def _named_session(request: AnyRequest) -> str | None:
    if (named := request.headers.get(SESSION_HEADER)) is None:
        return None
    with suppress(UnicodeDecodeError):
        if named.isascii():
            return unquote(named, errors="strict")
    raise InvalidArgument(f"{SESSION_HEADER} holds a session's id as percent-encoded UTF-8")


async def _own_session(
    gateway: Gateway, request: AnyRequest, asked: ChatRequest, session_id: str | None, body: str
) -> Conversation:
    """Make the session with the earlier messages in one write, unless an earlier attempt has."""
    sessions = grant_of(request.scope).view(gateway.runtime).sessions
    history, metadata = asked.messages[:-1], {MADE_FOR: body}
    for message in history:
        message.files()  # an import would put a note in place of a file that it cannot fetch
    with suppress(SessionExists):
        if history:
            text = msgspec.json.encode({"metadata": metadata, "messages": history})
            made = sessions.import_text(text, name="`messages`", id=session_id, agent=asked.model)
            session_id = (await made).id
        else:
            session_id = (
                await sessions.create(session_id, agent=asked.model, metadata=metadata)
            ).id
    conversation = await gateway.open(request.scope, asked.model, session_id, create=False)
    if (await conversation.session.info()).metadata.get(MADE_FOR) != body:
        raise KeyConflict(f"this {wire.KEY_HEADER} was used for another request")
    return conversation


async def _session_of_last_attempt(gateway: Gateway, request: AnyRequest, body: str) -> str | None:
    sessions = grant_of(request.scope).view(gateway.runtime).sessions
    for info in await sessions.list(metadata={MADE_FOR: body}, limit=1):
        if info.state in ("streaming", "tool_exec") or _is_recent(info.updated_at):
            return info.id
    return None


async def _key_of_last_attempt(conversation: Conversation, body: str) -> str | None:
    """The key of the last input with this body, unless the conversation has moved on since."""
    end, count = (await conversation.session.info()).seq, _RECENT_EVENTS
    while True:
        key, turn_id, ended_at, moved_on = None, None, None, False
        any_ended = False
        async with aclosing(stored_events(conversation, max(0, end - count))) as events:
            async for event in events:
                if isinstance(event.data, ev.InputAccepted):
                    moved_on |= any_ended
                    if (event.data.key or "").startswith(f"{body}-"):
                        key, turn_id, ended_at = event.data.key, event.turn_id, None
                    elif ended_at:
                        key = None
                elif isinstance(event.data, TurnResult):
                    any_ended = True
                    ended_at = event.at if event.turn_id == turn_id else ended_at
        if turn_id or moved_on or count >= end:
            return key if ended_at is None or _is_recent(ended_at) else None
        count *= 8


def _is_recent(at: datetime) -> bool:
    return datetime.now(UTC) - at < _RETRIES_END
