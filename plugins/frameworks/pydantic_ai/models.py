"""Passes each model request through the turn."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from copy import copy
from functools import cache, partial
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai import messages as theirs
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from greenroom.actors import ModelStream, Usage

from ..turn import HostedTurn, current
from . import history
from .deadlines import Deadlines


class StoredRequests(AbstractCapability[Any]):
    def __init__(self, turn: HostedTurn) -> None:
        self._turn = turn
        self._deadlines = Deadlines(turn)

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def get_wrapper_model(self, model: Model) -> Model | None:
        if current.get() is not self._turn:  # a request made inside a tool is part of that call
            return None
        return _StoredModel(model, self._turn, self._deadlines)


class _StoredModel(WrapperModel):
    def __init__(self, wrapped: Model, turn: HostedTurn, deadlines: Deadlines) -> None:
        super().__init__(wrapped)
        self._turn = turn
        self._deadlines = deadlines

    async def request(
        self,
        messages: list[theirs.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> theirs.ModelResponse:
        model, request = self.wrapped, (messages, model_settings, model_request_parameters)
        if isinstance(model, FallbackModel):
            # Each model that it tries is a request of its own, with its own name and price.
            chain = copy(model)
            chain.models = [
                _StoredModel(each, self._turn, self._deadlines) for each in model.models
            ]
            return await chain.request(*request)

        async def ask(stream: ModelStream) -> theirs.ModelResponse:
            if not _can_stream(model):
                return _tell_whole(await model.request(*request), stream)
            async with model.request_stream(*request, run_context) as events:
                try:
                    async for event in events:
                        if isinstance(event, theirs.PartStartEvent):
                            _tell(event.part, stream)
                        elif isinstance(event, theirs.PartDeltaEvent):
                            _tell(event.delta, stream)
                finally:
                    _tell_usage(events.usage, stream)
            return events.get()

        return await self._stored(ask, model_settings)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[theirs.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        """The run's own event handlers get the reply once it is stored, a part at a time."""
        parameters = model_request_parameters
        reply = await self.request(messages, model_settings, parameters, run_context)
        yield CompletedStreamedResponse(
            reply, model_request_parameters=parameters, replay_events=True
        )

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> theirs.ModelResponse:
        async def ask(stream: ModelStream) -> theirs.ModelResponse:
            reply = await self.wrapped.compact_messages(request_context, instructions=instructions)
            _tell_usage(reply.usage, stream)
            return reply

        return await self._stored(ask, request_context.model_settings, "compaction")

    async def _stored(
        self,
        ask: Callable[[ModelStream], Awaitable[theirs.ModelResponse]],
        settings: ModelSettings | None,
        scope: str = "",
    ) -> theirs.ModelResponse:
        async def as_json(stream: ModelStream) -> Any:
            return history.dump([await ask(stream)])

        name, url = f"{self.system}:{self.model_name}", self.base_url or ""
        send = partial(self._turn.request, name, url, scope=scope)
        settings = (self.settings or {}) | (settings or {})
        if seconds := settings.get("request_timeout") or settings.get("first_event_timeout"):
            dumped = await self._deadlines.request(self.model_name, seconds, send, as_json)
        else:
            dumped = await send(as_json)
        [reply] = history.parse(dumped)
        assert isinstance(reply, theirs.ModelResponse)
        return reply


def _can_stream(model: Model) -> bool:
    if not _streams_as_it_requests(type(model)):
        return False
    if isinstance(model, WrapperModel):
        return _can_stream(model.wrapped)
    if isinstance(model, FunctionModel):
        return model.stream_function is not None
    return not isinstance(model, FallbackModel)  # it would not fall back once a stream has begun


@cache
def _streams_as_it_requests(kind: type) -> bool:
    """False for a class that overrides only `request`, which a stream would go around."""
    nearest = next(it for it in kind.__mro__ if vars(it).keys() & {"request", "request_stream"})
    return "request_stream" in vars(nearest)


def _tell(piece: object, stream: ModelStream) -> None:
    match piece:
        case theirs.TextPart(content=text) | theirs.TextPartDelta(content_delta=text) if text:
            stream.text(text)
        case theirs.ThinkingPart(content=thought) if thought:
            stream.reasoning(thought)
        case theirs.ThinkingPartDelta(content_delta=delta) if delta:
            stream.reasoning(delta)


def _tell_whole(reply: theirs.ModelResponse, stream: ModelStream) -> theirs.ModelResponse:
    for part in reply.parts:
        _tell(part, stream)
    _tell_usage(reply.usage, stream)
    return reply


def _tell_usage(used: RequestUsage, stream: ModelStream) -> None:
    if used.input_tokens or used.output_tokens:
        cached = used.cache_read_tokens, used.cache_write_tokens
        stream.usage(Usage(used.input_tokens, used.output_tokens, None, *cached))
