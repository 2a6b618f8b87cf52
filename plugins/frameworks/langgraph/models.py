"""A chat model's request, made through the turn."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.constants import TAG_NOSTREAM

from greenroom.actors import ModelStream, Usage

from .internals import model_name
from .places import Place

Send = Callable[[BaseChatModel, RunnableConfig], Awaitable[AIMessage]]

_URL_FIELDS = ("openai_api_base", "anthropic_api_url", "base_url", "api_base")


async def request(
    place: Place,
    model: BaseChatModel,
    config: RunnableConfig | None,
    arguments: dict[str, Any],
    send: Send,
) -> Any:
    """The stored reply, or else the one that `send` gets."""
    codec = place.round.codec

    async def ask(stream: ModelStream) -> Any:
        own = ensure_config(config)
        tap = _Tap(stream, TAG_NOSTREAM not in (*own["tags"], *(model.tags or ())))
        own["callbacks"] = _with_handler(own.get("callbacks"), tap)
        try:
            reply = await send(_reporting_usage(model), own)
            tap.finish(reply)
        finally:
            tap.is_open = False
        return codec.encode(reply)

    name = model_name(model, arguments)
    return codec.decode(await place.round.turn.request(name, _url(model), ask, place.scope()))


def joined(chunks: Iterable[Any]) -> Any:
    """A streamed reply as one chunk."""
    first, *rest = chunks
    return add_ai_message_chunks(first, *rest) if rest else first


class _Tap(BaseCallbackHandler):
    """Passes a reply on as it arrives. Its `tap_output` methods make even `invoke` stream."""

    run_inline = raise_error = is_open = True

    def __init__(self, stream: ModelStream, is_shown: bool) -> None:
        self._stream, self._is_shown = stream, is_shown
        self._loop = asyncio.get_running_loop()
        self._has_streamed = False
        self._refusal: Exception | None = None

    def tap_output_aiter(self, run_id: object, output: Any) -> Any:
        return output

    def tap_output_iter(self, run_id: object, output: Any) -> Any:
        return output

    def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        """Without this method, LangChain would write the whole conversation out as text for it."""

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **details: Any) -> None:
        if not self.is_open:  # nothing else can stop a request on a thread
            raise asyncio.CancelledError("the request was cancelled")
        if self._refusal:
            raise self._refusal
        if chunk is None:
            return
        self._has_streamed = True
        if asyncio._get_running_loop() is self._loop:
            self._show(chunk.message)
        else:
            self._loop.call_soon_threadsafe(self._show, chunk.message)

    def finish(self, reply: AIMessage) -> None:
        if not self._has_streamed:
            self._show(reply)
        if self._refusal:
            raise self._refusal
        if usage := reply.usage_metadata:
            details = usage.get("input_token_details", {})
            self._stream.usage(
                Usage(
                    usage["input_tokens"],
                    usage["output_tokens"],
                    cache_read_tokens=details.get("cache_read") or 0,
                    cache_write_tokens=details.get("cache_creation") or 0,
                )
            )

    def _show(self, message: BaseMessage) -> None:
        if not (self.is_open and self._is_shown):
            return
        try:
            if reasoning := _reasoning(message):
                self._stream.reasoning(reasoning)
            if text := message.text:
                self._stream.text(str(text))
        except Exception as error:  # raised in the request, which may be on another thread
            self._refusal = error


def _reasoning(message: BaseMessage) -> str:
    if isinstance(message.content, str):
        return str(message.additional_kwargs.get("reasoning_content") or "")
    blocks = message.content_blocks
    return "".join(block.get("reasoning", "") for block in blocks if block["type"] == "reasoning")


def _with_handler(callbacks: Any, handler: BaseCallbackHandler) -> Any:
    if not isinstance(callbacks, BaseCallbackManager):
        return [*(callbacks or ()), handler]
    manager = callbacks.copy()
    manager.add_handler(handler, inherit=False)
    return manager


def _reporting_usage(model: BaseChatModel) -> BaseChatModel:
    """OpenAI's client asks a custom server for a stream's usage only if it is told to."""
    if getattr(model, "stream_usage", False) is None:
        return model.model_copy(update={"stream_usage": True})
    return model


def _url(model: BaseChatModel) -> str:
    url = getattr(vars(model).get("root_async_client"), "base_url", None)
    return str(url or next(filter(None, map(vars(model).get, _URL_FIELDS)), "")).rstrip("/")
