"""Reads a Chat Completions stream, in every dialect we know of."""

from typing import Any

import msgspec
from msgspec import Struct, structs

from greenroom.actors import ModelReply, ModelStream, Part, Reasoning, Text, ToolCall, Usage

from .calls import read_json, read_struct, tool_call, write_json
from .endpoint import Reader
from .failures import Failure, stream_failure
from .framing import ServerSentEvents


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _CallDelta(Struct, gc=False):
    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None
    extra_content: dict[str, Any] | None = None


class _Piece(Struct, gc=False):
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[_Piece] | None" = None


class _Delta(Struct, gc=False):
    content: str | list[_Piece] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(Struct, gc=False):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    """From a server that ignored `stream`."""
    finish_reason: str | None = None
    error: Any = None


class _PromptDetails(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None
    cost: Any = None


class _Groq(Struct, gc=False):
    usage: _Usage | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    x_groq: _Groq | None = None
    error: Any = None
    message: Any = None
    """In place of `choices`, the text of an error that has no wrapper."""


_CHUNK = msgspec.json.Decoder(_Chunk, strict=False)


class _Call(Struct):
    index: int | None
    id: str | int | None
    name: str = ""
    arguments: list[str] = []
    provider_data: dict[str, Any] = {}

    def is_complete(self) -> bool:
        if not (self.arguments and self.arguments[-1].rstrip().endswith("}")):
            return False
        try:
            read_json("".join(self.arguments))
        except ValueError:
            return False
        return True


class OpenAIReader(Reader):
    def __init__(self, stream: ModelStream) -> None:
        self.framing = ServerSentEvents()
        self._stream = stream
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_field = ""
        self._details: list[dict[str, Any]] = []
        self._calls: list[_Call] = []
        self._finish_reason: str | None = None

    def take(self, payload: bytes) -> bool:
        if payload == b"[DONE]":
            self.done = True
            return True
        chunk = read_struct(_CHUNK, payload)
        if usage := chunk.usage or (chunk.x_groq and chunk.x_groq.usage):
            self._stream.usage(_usage(usage))
        if chunk.error:
            raise stream_failure(chunk.error)
        if chunk.message and chunk.choices is None:
            raise stream_failure(read_json(payload))
        if not chunk.choices or (choice := chunk.choices[0]).index:
            return False
        if choice.error:
            raise stream_failure(choice.error)
        if choice.finish_reason:
            self._finish_reason = choice.finish_reason
        delta = choice.delta or choice.message
        return delta is not None and self._take_delta(delta)

    def _take_delta(self, delta: _Delta) -> bool:
        if delta.reasoning_content:
            self._add_reasoning(delta.reasoning_content, "reasoning_content")
        elif delta.reasoning:
            self._add_reasoning(delta.reasoning, "reasoning")
        for detail in delta.reasoning_details or ():
            self._add_detail(detail)
        content = delta.content or delta.refusal
        if isinstance(content, str):
            self._add_text(content)
        elif content:
            for piece in content:
                self._add_text(piece.text or piece.refusal or "")
                if isinstance(thinking := piece.thinking, list):
                    thinking = "".join(inner.text or "" for inner in thinking)
                self._add_reasoning(thinking or "", "content")
        for call in delta.tool_calls or ():
            self._add_to_call(call)
        thought = delta.reasoning_content or delta.reasoning or delta.reasoning_details
        return bool(content or delta.tool_calls or thought)

    def _add_text(self, text: str) -> None:
        if text:
            self._text.append(text)
            self._stream.text(text)

    def _add_reasoning(self, text: str, field: str) -> None:
        if text:
            self._reasoning_field = field
            self._reasoning.append(text)
            self._stream.reasoning(text)

    def _add_detail(self, detail: dict[str, Any]) -> None:
        """OpenRouter streams a signed block in pieces, and takes it back only whole."""
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(
            str(detail.get("type"))
        )
        last = self._details[-1] if self._details else {}
        if field and all(last.get(key) == detail.get(key) for key in ("type", "index")):
            joined = f"{last.get(field) or ''}{detail.get(field) or ''}"
            last |= {key: value for key, value in detail.items() if value} | {field: joined}
        else:
            self._details.append(detail)

    def _add_to_call(self, delta: _CallDelta) -> None:
        function = delta.function or _Function()
        call = self._continued_by(delta, function)
        if call is None:
            self._calls.append(call := _Call(delta.index, delta.id))
        if function.name and function.name != call.name:
            call.name += function.name
        if delta.extra_content:
            call.provider_data = {"extra_content": delta.extra_content}
        if isinstance(arguments := function.arguments, str):
            call.arguments += filter(None, [arguments])
        elif arguments not in (None, {}):
            call.arguments.append(write_json(arguments).decode())

    def _continued_by(self, delta: _CallDelta, function: _Function) -> _Call | None:
        """The call that this delta adds to, or None if it opens one.

        Servers leave out or repeat any of the index, the id and the name, so none decides alone.
        """
        fitting = (
            call
            for call in reversed(self._calls)
            if delta.index in (None, call.index) and (not delta.id or delta.id == call.id)
        )
        call = next(fitting, None)
        if call is None:
            return None if delta.id or function.name or not self._calls else self._calls[-1]
        if function.name and call.name not in ("", function.name):
            return call if call.id and not call.arguments else None  # the rest of its name
        return None if function.name and function.arguments and call.is_complete() else call

    def reply(self) -> ModelReply:
        reason = self._finish_reason
        if reason is None and not (self.done and (self._text or self._calls)):
            raise Failure("the stream stopped before the answer was whole")
        if reason == "content_filter":
            raise Failure("the server's content filter stopped the answer", transient=False)
        if reason in ("error", "abort", "network_error", "insufficient_system_resource"):
            raise Failure(f"the server gave up on the answer ({reason})")
        truncated = reason in ("length", "model_length")
        parts: list[Part] = []
        if self._reasoning or self._details:
            replay = (
                {"details": self._details} if self._details else {"field": self._reasoning_field}
            )
            parts.append(Reasoning("".join(self._reasoning), dict(replay)))
        if self._text:
            parts.append(Text("".join(self._text)))
        parts += [
            _finished_call(call, truncated and call is self._calls[-1]) for call in self._calls
        ]
        return ModelReply(parts, truncated)


def _finished_call(call: _Call, cut_off: bool) -> ToolCall:
    whole = tool_call(call.name, "".join(call.arguments), cut_off=cut_off)
    return structs.replace(whole, provider_data=call.provider_data)


def _usage(usage: _Usage) -> Usage:
    prompt = usage.prompt_tokens or 0
    details = usage.prompt_tokens_details or _PromptDetails()
    return Usage(
        prompt,
        # Some servers count reasoning in the total alone.
        max(usage.completion_tokens or 0, (usage.total_tokens or 0) - prompt),
        float(usage.cost) if isinstance(usage.cost, (int, float)) else None,
        details.cached_tokens or 0,
        details.cache_write_tokens or 0,
    )
