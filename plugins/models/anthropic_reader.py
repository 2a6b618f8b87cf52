"""Reads a stream of Anthropic's Messages API."""

import time
from typing import Any

import msgspec
from msgspec import Struct

from greenroom.actors import ModelReply, ModelStream, Part, ProviderBlock, Reasoning, Text, Usage

from .calls import read_struct, tool_call
from .failures import Failure, ending_failure, stream_failure
from .framing import ServerSentEvents
from .reader import Reader


class _Usage(Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Start(Struct, gc=False):
    usage: _Usage | None = None


class _Delta(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: _Delta | None = None
    content_block: dict[str, Any] | None = None
    message: _Start | str | None = None
    usage: _Usage | None = None
    error: Any = None


_EVENT = msgspec.json.Decoder(_Event)
_TRUNCATED = ("max_tokens", "model_context_window_exceeded", "pause_turn")
_LONGEST_SILENT_THOUGHT = 3600.0


class _Block(Struct):
    opening: dict[str, Any]
    streamed: bytearray = bytearray()
    signature: bytearray = bytearray()

    def part(self, cut_off: bool) -> Part | None:
        streamed, signature = self.streamed.decode(), self.signature.decode()
        match self.opening:
            case {"type": "text"}:
                return Text(streamed) if streamed else None
            case {"type": "thinking"}:
                return Reasoning(streamed, {"signature": signature} if signature else {})
            case {"type": "redacted_thinking", "data": data}:
                return Reasoning("", {"redacted": data})
            case {"type": "tool_use", "name": str() as name}:
                return tool_call(name, streamed or self.opening.get("input"), cut_off=cut_off)
        # Anything else, `server_tool_use` above all, is handled by the server and never run here.
        arguments = {"input": tool_call("", streamed).arguments} if streamed else {}
        return ProviderBlock(self.opening | arguments)


class AnthropicReader(Reader):
    def __init__(self, stream: ModelStream, max_bytes: int) -> None:
        super().__init__(stream, ServerSentEvents(), max_bytes)
        self._blocks: list[_Block] = []
        self._by_index: dict[int, _Block] = {}
        self._counts: dict[str, int] = {}
        self._stop_reason: str | None = None
        self._thinks_until = 0.0
        """While a model thinks and shows none of it, pings are its only sign of life."""

    def take(self, payload: bytes) -> bool:
        event = read_struct(_EVENT, payload)
        match event:
            case _Event("content_block_delta", index, _Delta() as delta):
                if index not in self._by_index:
                    raise ValueError("a delta belongs to no block")
                return self._add(self._by_index[index], delta)
            case _Event("content_block_start", index, content_block=dict() as opening):
                self._by_index[index] = block = _Block(opening)
                self._blocks.append(block)
                self._count_part(opening)
                self._add(block, msgspec.convert(opening, _Delta))
                thinks = opening.get("type") in ("thinking", "redacted_thinking")
                self._thinks_until = time.monotonic() + _LONGEST_SILENT_THOUGHT if thinks else 0
            case _Event("content_block_stop"):
                self._thinks_until = 0
            case _Event("message_start", message=_Start(usage)):
                self._count(usage)
            case _Event("message_delta", delta=delta, usage=usage):
                self._count(usage)
                self._stop_reason = (delta.stop_reason if delta else None) or self._stop_reason
            case _Event("message_stop"):
                self.done = True
            case _ if event.error or event.type == "error":
                raise stream_failure(event.error or event.message)
            case _:
                return time.monotonic() < self._thinks_until
        return True

    def _add(self, block: _Block, delta: _Delta) -> bool:
        if delta.text:
            self._add_text(delta.text, block.streamed)
        elif delta.thinking:
            self._add_text(delta.thinking, block.streamed, is_reasoning=True)
        elif delta.partial_json:
            self._keep(delta.partial_json, block.streamed)
        if delta.signature:
            self._keep(delta.signature, block.signature)
        return bool(delta.text or delta.thinking or delta.partial_json or delta.signature)

    def _count(self, usage: _Usage | None) -> None:
        """Each count is a running total, and one that is left out has not changed."""
        if usage is None:
            return
        counts = self._counts
        counts |= {name: n for name, n in msgspec.structs.asdict(usage).items() if n is not None}
        read = counts.get("cache_read_input_tokens", 0)
        written = counts.get("cache_creation_input_tokens", 0)
        prompt = counts.get("input_tokens", 0) + read + written
        self._stream.usage(Usage(prompt, counts.get("output_tokens", 0), None, read, written))

    def reply(self) -> ModelReply:
        reason = self._stop_reason
        if reason is None:
            raise Failure("the stream stopped before the answer was whole")
        if failure := ending_failure(reason):
            raise failure
        truncated = reason in _TRUNCATED
        parts = [block.part(truncated and block is self._blocks[-1]) for block in self._blocks]
        return ModelReply([part for part in parts if part is not None], truncated)
