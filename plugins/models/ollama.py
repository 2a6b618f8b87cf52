"""Ollama's native API. Unlike its compatibility APIs, it can set and enforce the context window."""

import asyncio
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct, structs

from greenroom.actors import (
    Message,
    ModelReply,
    ModelRequest,
    ModelStream,
    Part,
    Reasoning,
    Text,
    ToolCall,
    Usage,
)

from . import history, schemas
from .body import Body
from .calls import read_struct, tool_call
from .endpoint import Endpoint
from .failures import Failure, ending_failure, stream_failure
from .framing import Lines
from .openai import function
from .reader import Reader
from .remote import Json, Quirk, RemoteModel, without_none

_DEFAULT_WINDOW = 16_384  # a model's longest window can need more memory than its weights


class _Description(Struct):
    capabilities: list[str] | None = None
    parameters: str = ""
    model_info: dict[str, Any] | None = None


class OllamaModel(RemoteModel):
    path = "/api/chat"

    def __init__(self, model: str, endpoint: Endpoint) -> None:
        super().__init__(model, endpoint)
        self._described = False
        self._describing = asyncio.Lock()

    async def generate(self, request: ModelRequest, stream: ModelStream) -> ModelReply:
        if not self._described:
            first = not self._describing.locked()
            async with self._describing:
                # Waiters reuse the first caller's result, or each would time out on a dead server.
                if first or self.context_window is None:
                    await self._describe()
        return await super().generate(request, stream)

    async def _describe(self) -> None:
        """Fetch the context window and capabilities. Errors are left to the chat request."""
        found = _Description()
        with suppress(Failure, ValueError):
            document = await self._endpoint.fetch("/api/show", Body({"model": self._model}))
            found = msgspec.json.decode(document, type=_Description)
            self._described = True
        self.context_window = _window(self._endpoint.settings.context_window, found)
        if found.capabilities:
            self._prompted |= "tools" not in found.capabilities
            self._refusals.omissions.takes_images = "vision" in found.capabilities

    def reader(self, stream: ModelStream) -> "OllamaReader":
        return OllamaReader(stream, self._endpoint.settings.max_reply_bytes)

    def body(self, request: ModelRequest, quirks: frozenset[Quirk]) -> Json:
        request = history.schema_in_prompt(history.tool_choice_in_prompt(request))
        sampling = request.sampling
        system = (
            [history.text_message("system", request.instructions)] if request.instructions else []
        )
        # Ollama passes on only the schema keywords that it knows, and `$ref` is not one.
        tools = [
            structs.replace(t, parameters=schemas.inlined(t.parameters)) for t in request.tools
        ]
        return without_none(
            model=self._model,
            messages=_wire(system)
            + self._endpoint.histories.encode(request.messages, _wire, self.name),
            stream=True,
            # By default, Ollama silently drops the start of a long prompt.
            truncate=False,
            shift=False,
            tools=[function(tool) for tool in tools] or None,
            # A format is enforced on every token, which leaves no way to call a tool.
            format=None if tools else request.output_schema,
            think=None if sampling.thinking is None else sampling.thinking > 0,
            options=without_none(
                num_ctx=self.context_window,
                num_predict=sampling.max_tokens,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                stop=list(sampling.stop) or None,
                seed=sampling.seed,
            ),
        )


def _wire(messages: Sequence[Message]) -> list[object]:
    return [_message(message) for message in messages]


def _message(message: Message) -> Json:
    wire: Json = {"role": message.role, "content": message.text}
    if result := message.result:
        wire |= {"tool_call_id": result.call_id, "tool_name": result.name}
    if message.images:
        wire["images"] = [image.base64() for image in message.images]
    for part in message.parts:
        if isinstance(part, Reasoning):
            wire["thinking"] = part.text
        elif isinstance(part, ToolCall):
            call = {"id": part.id, "function": {"name": part.name, "arguments": part.arguments}}
            wire.setdefault("tool_calls", []).append(call)
    return wire


def _window(chosen: int | None, model: _Description) -> int:
    """The user's choice, else the Modelfile's, the server's or ours, up to the model's limit."""
    in_modelfile = re.search(r"^num_ctx\s+(\d+)", model.parameters, re.MULTILINE)
    on_server = re.fullmatch(r"\s*(\d+)\s*", os.environ.get("OLLAMA_CONTEXT_LENGTH", ""))
    stated = in_modelfile or on_server
    window = chosen or (int(stated[1]) if stated else 0) or _DEFAULT_WINDOW
    info = model.model_info or {}
    longest = info.get(f"{info.get('general.architecture')}.context_length")
    return min(window, longest) if isinstance(longest, int) and longest > 0 else window


class _Function(Struct, gc=False):
    name: str = ""
    arguments: Any = None


class _Call(Struct, gc=False):
    function: _Function


class _Delta(Struct, gc=False):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[_Call] | None = None


class _Chunk(Struct, gc=False):
    message: _Delta | None = None
    done: bool = False
    done_reason: str = ""
    prompt_eval_count: int = 0
    eval_count: int = 0
    error: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk)


class OllamaReader(Reader):
    def __init__(self, stream: ModelStream, max_bytes: int) -> None:
        super().__init__(stream, Lines(), max_bytes)
        self._text = bytearray()
        self._reasoning = bytearray()
        self._calls: list[ToolCall] = []
        self._done_reason = ""

    def take(self, payload: bytes) -> bool:
        chunk = read_struct(_CHUNK, payload)
        if chunk.error:
            raise stream_failure(chunk.error)
        delta = chunk.message or _Delta()
        if delta.thinking:
            self._add_text(delta.thinking, self._reasoning, is_reasoning=True)
        if delta.content:
            self._add_text(delta.content, self._text)
        for call in delta.tool_calls or ():
            self._calls.append(tool_call(call.function.name, call.function.arguments))
            self._count_part(call)
        if chunk.done:
            self.done = True
            self._done_reason = chunk.done_reason
            self._stream.usage(Usage(chunk.prompt_eval_count, chunk.eval_count))
        return bool(delta.content or delta.thinking or delta.tool_calls)

    def reply(self) -> ModelReply:
        if not self.done:
            raise Failure("the stream stopped before the answer was whole")
        if failure := ending_failure(self._done_reason):
            raise failure
        parts: list[Part] = []
        if self._reasoning:
            parts.append(Reasoning(self._reasoning.decode()))
        if self._text:
            parts.append(Text(self._text.decode()))
        return ModelReply([*parts, *self._calls], self._done_reason == "length")
