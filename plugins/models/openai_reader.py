"""Reads a Chat Completions stream, in every dialect we know of."""

from itertools import product
from typing import Any

import msgspec
from msgspec import Struct, structs

from greenroom.actors import ModelReply, ModelStream, Part, Reasoning, Text, ToolCall, Usage

from .calls import read_json, read_struct, tool_call, write_json
from .failures import Failure, ending_failure, stream_failure
from .framing import ServerSentEvents
from .reader import Reader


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


_STREAMED_FIELDS = {"reasoning.text": "text", "reasoning.summary": "summary"}
_CHUNK = msgspec.json.Decoder(_Chunk, strict=False)


class _Call(Struct):
    index: int | None
    id: str | int | None
    name: str = ""
    arguments: bytearray = bytearray()
    provider_data: dict[str, Any] = {}

    def is_complete(self) -> bool:
        if not self.arguments[-64:].rstrip().endswith(b"}"):
            return False
        try:
            read_json(self.arguments.decode())
        except ValueError:
            return False
        return True


class _Detail(Struct):
    """OpenRouter streams a signed block in pieces, and takes it back only whole."""

    fields: dict[str, Any]
    streamed: str | None
    """The field that comes in pieces."""
    text: bytearray = bytearray()

    def whole(self) -> dict[str, Any]:
        if self.streamed and self.text:
            return self.fields | {self.streamed: self.text.decode()}
        return self.fields


class OpenAIReader(Reader):
    def __init__(self, stream: ModelStream, max_bytes: int) -> None:
        super().__init__(stream, ServerSentEvents(), max_bytes)
        self._text = bytearray()
        self._reasoning = bytearray()
        self._reasoning_field = ""
        self._details: list[_Detail] = []
        self._calls: list[_Call] = []
        self._latest: dict[tuple[int | None, str | int | None], _Call] = {}
        """The last call with an index and an id, where None stands for any."""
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
        if choice.finish_reason and not ending_failure(self._finish_reason or ""):
            self._finish_reason = choice.finish_reason
        delta = choice.delta or choice.message
        return delta is not None and self._take_delta(delta)

    def _take_delta(self, delta: _Delta) -> bool:
        if thought := delta.reasoning_content or delta.reasoning or delta.reasoning_details:
            field = "reasoning_content" if delta.reasoning_content else "reasoning"
            self._add_thought(delta.reasoning_content or delta.reasoning or "", field)
            for detail in delta.reasoning_details or ():
                self._add_detail(detail)
        content = delta.content or delta.refusal
        if type(content) is str and content:
            self._add_text(content, self._text)
        elif type(content) is list:
            for piece in content:
                if text := piece.text or piece.refusal:
                    self._add_text(text, self._text)
                if isinstance(thinking := piece.thinking, list):
                    thinking = "".join(inner.text or "" for inner in thinking)
                self._add_thought(thinking or "", "content")
        if delta.tool_calls:
            for call in delta.tool_calls:
                self._add_to_call(call)
        return bool(content or delta.tool_calls or thought)

    def _add_thought(self, text: str, field: str) -> None:
        if text:
            self._reasoning_field = field
            self._add_text(text, self._reasoning, is_reasoning=True)

    def _add_detail(self, piece: dict[str, Any]) -> None:
        field = _STREAMED_FIELDS.get(str(piece.get("type")))
        last = self._details[-1].fields if self._details else {}
        if not field or any(last.get(key) != piece.get(key) for key in ("type", "index")):
            self._details.append(_Detail(piece, field))
            self._count_part(piece)
        elif new := {k: v for k, v in piece.items() if v and k != field and v != last.get(k)}:
            last |= new
            self._count_part(new)
        if field:
            self._keep(str(piece.get(field) or ""), self._details[-1].text)

    def _add_to_call(self, delta: _CallDelta) -> None:
        function = delta.function or _Function()
        call = self._continued_by(delta, function)
        if call is None:
            self._calls.append(call := _Call(delta.index, delta.id))
            self._latest |= dict.fromkeys(product((call.index, None), (call.id, None)), call)
            self._count_part(delta.id)
        if function.name and function.name != call.name:
            call.name += function.name
            self._size += len(call.name)  # all of it, since adding to it copies it
        if delta.extra_content and delta.extra_content != call.provider_data.get("extra_content"):
            call.provider_data = {"extra_content": delta.extra_content}
            self._count_part(delta.extra_content)
        if isinstance(arguments := function.arguments, str):
            self._keep(arguments, call.arguments)
        elif arguments not in (None, {}):
            self._keep(write_json(arguments).decode(), call.arguments)

    def _continued_by(self, delta: _CallDelta, function: _Function) -> _Call | None:
        """The call that this delta adds to, or None if it opens one.

        Servers leave out or repeat any of the index, the id and the name, so none decides alone.
        """
        call = self._latest.get((delta.index, delta.id or None))
        if call is None:
            return None if delta.id or function.name or not self._calls else self._calls[-1]
        if function.name and call.name not in ("", function.name):
            return call if call.id and not call.arguments else None  # the rest of its name
        return None if function.name and function.arguments and call.is_complete() else call

    def reply(self) -> ModelReply:
        reason = self._finish_reason
        if reason is None and not (self.done and (self._text or self._calls)):
            raise Failure("the stream stopped before the answer was whole")
        if failure := ending_failure(reason or ""):
            raise failure
        truncated = reason in ("length", "model_length")
        parts: list[Part] = []
        if self._reasoning or self._details:
            details = [detail.whole() for detail in self._details]
            replay: dict[str, Any] = (
                {"details": details} if details else {"field": self._reasoning_field}
            )
            parts.append(Reasoning(self._reasoning.decode(), replay))
        if self._text:
            parts.append(Text(self._text.decode()))
        parts += [
            _finished_call(call, truncated and call is self._calls[-1]) for call in self._calls
        ]
        return ModelReply(parts, truncated)


def _finished_call(call: _Call, cut_off: bool) -> ToolCall:
    whole = tool_call(call.name, call.arguments.decode(), cut_off=cut_off)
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
