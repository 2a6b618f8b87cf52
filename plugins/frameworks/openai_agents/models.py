"""A `Model` around the user's, whose requests are streamed, metered and stored."""

from collections.abc import AsyncIterator
from copy import copy
from inspect import iscoroutine
from typing import Any

from agents import (
    ItemHelpers,
    Model,
    ModelBehaviorError,
    ModelProvider,
    ModelResponse,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
)
from agents import Usage as SdkUsage
from openai import BadRequestError
from openai.types.responses import Response
from pydantic import TypeAdapter

from greenroom.actors import ModelStream, Usage

from ..turn import HostedTurn, current
from .internals import Delegating, base_url, streamed_reply, usage_of_failure

_USAGE = TypeAdapter(SdkUsage)
_TEXT = ("response.output_text.delta", "response.refusal.delta")
_REASONING = ("response.reasoning_text.delta", "response.reasoning_summary_text.delta")
_FAILED = ("response.failed", "response.incomplete", "response.error", "error")


class HostedProvider(ModelProvider):
    def __init__(self, provider: ModelProvider, turn: HostedTurn) -> None:
        self._provider, self._turn = provider, turn

    def get_model(self, model_name: str | None) -> Model:
        return HostedModel(self._provider.get_model(model_name), self._turn)


class HostedModel(Delegating):
    def __init__(self, model: Model, turn: HostedTurn) -> None:
        self.wrapped, self._turn = model, turn

    async def get_response(self, *arguments: Any, **request: Any) -> ModelResponse:
        if current.get() is not self._turn:  # a tool or a guardrail is using its agent's model
            return await self.wrapped.get_response(*arguments, **request)

        async def ask(stream: ModelStream) -> Any:
            return _dump(await _Request(self.wrapped, stream, arguments, request).make())

        return _load(await self._turn.request(_name(self.wrapped), base_url(self.wrapped), ask))

    def stream_response(self, *arguments: Any, **request: Any) -> AsyncIterator[Any]:
        """A hosted run never streams, so this is a run inside one of its tools."""
        return self.wrapped.stream_response(*arguments, **request)


class _Request:
    def __init__(
        self, model: Model, stream: ModelStream, arguments: tuple[Any, ...], request: dict[str, Any]
    ) -> None:
        self._model, self._stream = model, stream
        self._arguments, self._request = arguments, request
        self._started = self._told_text = self._told_reasoning = False

    async def make(self) -> ModelResponse:
        try:
            reply = await self._streamed() if _streams(type(self._model)) else None
            reply = reply or await self._model.get_response(*self._arguments, **self._request)
        except Exception as error:
            self._tell_usage(usage_of_failure(error))
            raise
        for item in reply.output:
            if item.type == "reasoning" and not self._told_reasoning:
                for part in item.content or item.summary:
                    self._stream.reasoning(part.text)
            elif item.type == "message" and not self._told_text:
                self._stream.text(ItemHelpers.extract_text(item) or "")
        self._tell_usage(reply.usage)
        return reply

    async def _streamed(self) -> ModelResponse | None:
        """None if the model, or its server, cannot stream."""
        settings: ModelSettings | None = self._request.get("model_settings")
        request = self._request
        if settings and settings.include_usage is None:
            request = request | {"model_settings": (settings := copy(settings))}
            settings.include_usage = True
        try:
            events: Any = self._model.stream_response(*self._arguments, **request)
            events = await events if iscoroutine(events) else events
            if not hasattr(events, "__aiter__"):
                return None
            try:
                return await self._read(events)
            finally:
                if hasattr(events, "aclose"):
                    await events.aclose()
        except (NotImplementedError, BadRequestError) as error:
            other_fault = isinstance(error, BadRequestError) and error.param != "stream"
            if self._started or other_fault:
                raise
            return None

    async def _read(self, events: AsyncIterator[Any]) -> ModelResponse | None:
        response, items, ending = None, [], "no completed response"
        async for event in events:
            self._started = True
            if event.type in _TEXT:
                self._told_text = True
                self._stream.text(event.delta)
            elif event.type in _REASONING:
                self._told_reasoning = True
                self._stream.reasoning(event.delta)
            elif event.type == "response.output_item.done":
                items.append(event.item)
            elif event.type == "response.completed":
                response = event.response
            elif event.type in _FAILED:
                ending = event.type
        if response is not None:
            return streamed_reply(response, response.output or items)
        if self._started:
            raise ModelBehaviorError(f"the model's stream ended with {ending}")
        return None

    def _tell_usage(self, usage: SdkUsage | None) -> None:
        if usage and (usage.input_tokens or usage.output_tokens):
            details = usage.input_tokens_details
            self._stream.usage(
                Usage(
                    usage.input_tokens,
                    usage.output_tokens,
                    cache_read_tokens=details.cached_tokens or 0,
                    cache_write_tokens=getattr(details, "cache_write_tokens", 0) or 0,
                )
            )


def _streams(kind: type) -> bool:
    """False for a subclass that overrides only `get_response`, which streaming would bypass."""
    names = {"get_response", "stream_response"}
    nearest = next((vars(each) for each in kind.__mro__ if names & vars(each).keys()), names)
    return "stream_response" in nearest


def _name(model: Model) -> str:
    name = getattr(model, "model", None)
    if not isinstance(name, str):
        return f"custom:{type(model).__name__}"
    if isinstance(model, (OpenAIChatCompletionsModel, OpenAIResponsesModel)):
        return f"openai:{name}"
    return name.replace("/", ":", 1) if "/" in name else f"custom:{name}"


def _dump(reply: ModelResponse) -> Any:
    usage = _USAGE.dump_python(reply.usage, mode="json", exclude_defaults=True, warnings=False)
    stored = {
        "output": [
            item.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
            | {"type": item.type}
            for item in reply.output
        ],
        "usage": usage,
        "response_id": reply.response_id,
        "request_id": reply.request_id,
        "raw_usage": reply.raw_usage,
    }
    return {name: value for name, value in stored.items() if value is not None}


def _load(stored: Any) -> ModelResponse:
    reply = ModelResponse(
        [],
        _USAGE.validate_python(stored["usage"]),
        stored.get("response_id"),
        stored.get("request_id"),
        stored.get("raw_usage"),
    )
    # As lenient as the client is with a server's reply, which may lack fields.
    reply.output = Response.construct(output=stored["output"]).output
    return reply
