"""OpenAI's chat completions and models. A model is an agent, and a completion is one turn."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec
from litestar.handlers import HTTPRouteHandler
from litestar.types import ASGIApp

from greenroom.actors import TurnResult, Usage
from greenroom.bus import GreenroomError
from greenroom.client import wire

from ..failures import status_of
from ..streaming import Chunks
from . import openai_wire
from .answers import what_waits, when_ready, why_it_ended
from .gateway import AnyRequest, Gateway, frame, json_reply, path_field
from .openai_requests import SESSION_HEADER, accept
from .openai_wire import CallId, ChatRequest
from .updates import (
    Broken,
    CallStarted,
    Finished,
    MessageReset,
    Paused,
    ReasoningDelta,
    TextDelta,
    Update,
)

_NO_RETRY = {"x-should-retry": "false"}
_TAKEN_BACK = (
    "the answer was begun again, and this protocol cannot take back text; "
    "the turn goes on, and the same Idempotency-Key rejoins it"
)


def routes(gateway: Gateway) -> list[HTTPRouteHandler]:
    async def models(request: AnyRequest) -> ASGIApp:
        listed = [_model(agent.name) for agent in await gateway.agents()]
        return json_reply({"object": "list", "data": listed})

    async def model(request: AnyRequest) -> ASGIApp:
        return json_reply(_model((await gateway.agent(path_field(request, "agent"))).name))

    return [
        gateway.route("GET /v1/models", models, _error_body),
        gateway.route("GET /v1/models/{agent}", model, _error_body),
        gateway.route("POST /v1/chat/completions", partial(_complete, gateway), _error_body),
    ]


async def _complete(gateway: Gateway, request: AnyRequest) -> ASGIApp:
    asked = await gateway.body(request, ChatRequest)
    asked.check()
    try:
        with gateway.stream_slot():  # so that a full server refuses before it stores anything
            conversation, turn_id, after = await accept(gateway, request, asked)
    except GreenroomError as error:
        if status_of(error) != 409:
            raise
        # The SDKs retry a conflict, which only a person can resolve.
        return json_reply(_error_body(gateway.failure(request, error).content, 409), 409, _NO_RETRY)
    completion = _Completion(asked, conversation.id, turn_id)
    updates = await conversation.follow(turn_id, after)
    if asked.stream:
        return gateway.stream(completion.frames(updates), completion.headers)

    async def reply() -> ASGIApp:
        with gateway.stream_slot():
            return await completion.whole(updates)

    return when_ready(reply)


class _Completion:
    """Writes a turn as a reply. The caller runs any call that it sees, so it sees only its own."""

    def __init__(self, asked: ChatRequest, session_id: str, turn_id: str) -> None:
        self.headers = {SESSION_HEADER: quote(session_id, safe="")}
        self._session_id = session_id
        self._turn_id = turn_id
        self._head = {
            "id": f"chatcmpl-{turn_id}",
            "created": int(time.time()),
            "model": asked.model,
        }
        self._with_usage = bool(asked.stream_options and asked.stream_options.include_usage)
        self._offered = asked.tool_names
        self._client_calls: dict[str, CallStarted] = {}

    async def whole(self, updates: AsyncGenerator[Update, None]) -> ASGIApp:
        async with aclosing(updates):
            async for update in updates:
                self._note(update)
        match update:
            case Broken(error):
                raise error  # a retry rejoins the turn
            case Finished(result) if result.status != "completed":
                return json_reply(_turn_error(result), 502, self.headers | _NO_RETRY)
            case Finished(result):
                said, reason, usage = {"content": result.text}, _finish_reason(result), result.usage
            case Paused():
                (said, reason), usage = self._pause(update, ""), Usage()
        message = {"role": "assistant", "content": None, "refusal": None} | said
        choice = {"index": 0, "message": message, "finish_reason": reason}
        body = {"choices": [choice], "usage": openai_wire.usage(usage)}
        return json_reply({"object": "chat.completion"} | self._head | body, 200, self.headers)

    async def frames(self, updates: AsyncGenerator[Update, None]) -> Chunks:
        yield self._delta({"role": "assistant", "content": ""})
        writing: str | None = None  # the last message of which text was sent
        taken_back = False
        async with aclosing(updates):
            async for update in updates:
                self._note(update)
                match update:
                    case Broken(error):
                        yield frame(_error_body(wire.Failure.of(error), status_of(error)))
                    case Finished(result) if result.status != "completed":
                        yield frame(_turn_error(result))
                    case _ if taken_back:
                        yield frame(openai_wire.error(_TAKEN_BACK, "answer_restarted", 502))
                        break
                    case MessageReset(message_id):  # an ending that follows gives a better reason
                        taken_back = message_id == writing
                    case TextDelta(message_id, text):
                        gap = "" if writing in (None, message_id) else "\n\n"
                        writing = message_id
                        yield self._delta({"content": gap + text})
                    case ReasoningDelta(text=text):
                        yield self._delta({"reasoning_content": text})
                    case Paused():
                        said, reason = self._pause(update, "\n\n" if writing else "")
                        yield self._delta(said) + self._end(reason, Usage())
                    case Finished(result):
                        yield self._end(_finish_reason(result), result.usage)
        yield b"data: [DONE]\n\n"

    def _note(self, update: Update) -> None:
        if isinstance(update, CallStarted) and update.name in self._offered:
            self._client_calls[update.call_id] = update

    def _pause(self, paused: Paused, gap: str) -> tuple[dict[str, Any], str]:
        """What the message holds, and the finish reason."""
        asking = {each.step.run for each in paused.questions if each.step and each.role == "chat"}
        calls = [call for call in self._client_calls.values() if call.call_id in asking]
        if not calls:
            return {"content": gap + what_waits(self._session_id, paused)}, "stop"
        listed = [
            {
                "index": index,
                "id": str(CallId(paused.after, self._turn_id, call.call_id, self._session_id)),
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": msgspec.json.encode(call.arguments).decode(),
                },
            }
            for index, call in enumerate(calls)
        ]
        return {"tool_calls": listed}, "tool_calls"

    def _end(self, finish_reason: str, usage: Usage) -> bytes:
        counts = self._chunk(choices=[], usage=openai_wire.usage(usage))
        return self._delta({}, finish_reason) + (counts if self._with_usage else b"")

    def _delta(self, delta: dict[str, Any], finish_reason: str | None = None) -> bytes:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _chunk(self, **fields: object) -> bytes:
        return frame({"object": "chat.completion.chunk", **self._head, **fields})


def _model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "greenroom"}


def _finish_reason(result: TurnResult) -> str:
    return "length" if result.reason == "length" else "stop"


def _turn_error(result: TurnResult) -> dict[str, Any]:
    return openai_wire.error(why_it_ended(result), result.reason or result.status, 502)


def _error_body(failure: wire.Failure, status: int) -> dict[str, Any]:
    code = "model_not_found" if failure.error == "AgentNotFound" else failure.error
    return openai_wire.error(failure.message, code, status)
