"""Reads a stream of OpenAI's Responses API.

A reply is a list of items, and each becomes a part. Encrypted reasoning and the server's own tool
calls go back only with the ids of the items around them, so a reply that has either keeps the ids:

    reasoning      Reasoning(summary, {"item": item})
    message        ProviderBlock({"type": "message", "id": ..., "phase": ...}), then its Text
    function_call  ToolCall(provider_data={"id": ...})
    any other      ProviderBlock(item)
"""

import re
from typing import Any

import msgspec
from msgspec import Raw, Struct, structs

from greenroom.actors import (
    ModelReply,
    ModelStream,
    Part,
    ProviderBlock,
    Reasoning,
    Text,
    ToolCall,
    Usage,
)

from .calls import read_json, read_struct, tool_call
from .failures import Failure, stream_failure
from .framing import ServerSentEvents
from .reader import Reader

GAP = "\n\n"
"""Starts the text of each message of a reply after the first, and each further thought."""

_MESSAGE, _REASONING, _CALL = "message", "reasoning", "function_call"
_ITEM_OF_DELTA = {
    "response.output_text.delta": _MESSAGE,
    "response.refusal.delta": _MESSAGE,
    "response.reasoning_summary_text.delta": _REASONING,
    "response.reasoning_text.delta": _REASONING,
    "response.function_call_arguments.delta": _CALL,
}
_STATUS_OF_CODE = {"rate_limit_exceeded": 429, "server_is_overloaded": 503, "server_error": 500}
_REQUEST_AT_FAULT = re.compile(r"invalid_|image|policy|mismatch")


class _Event(Struct, gc=False):
    """The fields are loose, since an event of an unknown type may use their names otherwise."""

    type: str = ""
    delta: Any = None
    item_id: Any = None
    output_index: Any = None
    summary_index: Any = None
    item: Any = None
    response: Raw = Raw(b"{}")
    error: Any = None


class _InputDetails(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _InputDetails | None = None
    cost: Any = None


class _Incomplete(Struct, gc=False):
    reason: str | None = None


class _Response(Struct, gc=False):
    status: str | None = None
    output: list[dict[str, Any]] | None = None
    usage: _Usage | None = None
    max_output_tokens: int | None = None
    incomplete_details: _Incomplete | None = None
    error: Any = None


class _Piece(Struct, gc=False):
    text: str | None = None
    refusal: str | None = None


class _Fields(Struct, gc=False):
    """What is read of an item of a known type."""

    id: str | None = None
    status: str | None = None
    phase: str | None = None
    name: str | None = None
    arguments: Any = None
    content: list[_Piece] | None = None
    summary: list[_Piece] | None = None


_EVENT = msgspec.json.Decoder(_Event)
_RESPONSE = msgspec.json.Decoder(_Response, strict=False)


class _Item(Struct):
    kind: str
    fields: _Fields
    streamed: bytearray = bytearray()
    section: object = None
    """The summary that the last delta belonged to."""
    has_text: bool = False
    done: bool = False
    whole: dict[str, Any] | None = None
    """The finished item, if it goes back to the server as it came."""

    def parts(self, with_id: bool, truncated: bool) -> list[Part]:
        fields, text = self.fields, self.streamed.decode()
        ids = {"id": fields.id} if with_id and fields.id else {}
        if self.kind == _MESSAGE:
            if label := ids | ({"phase": fields.phase} if fields.phase else {}):
                return [ProviderBlock({"type": _MESSAGE} | label), Text(text)]
            return [Text(text)] if text else []
        if self.kind == _REASONING:
            if self.whole:
                return [Reasoning(text, {"item": self.whole})]
            return [Reasoning(text)] if text or with_id else []
        if self.kind == _CALL:
            name = fields.name or ""
            if fields.status == "incomplete" or (truncated and not self.done):
                written = text or str(fields.arguments or "")
                call = ToolCall(name, malformed=written or "(cut off by the token limit)")
            else:
                arguments = (self.done and fields.arguments) or text or fields.arguments
                call = tool_call(name, arguments, cut_off=truncated and not fields.status)
            return [structs.replace(call, provider_data=ids)]
        return [ProviderBlock(self.whole)] if self.whole else []


class ResponsesReader(Reader):
    def __init__(self, stream: ModelStream, max_bytes: int) -> None:
        super().__init__(stream, ServerSentEvents(), max_bytes)
        self._items: list[_Item] = []
        self._open: dict[tuple[str, object], _Item] = {}
        """By kind and id, and by kind and index: servers leave out either, or change the id."""
        self._kinds_with_text: set[str] = set()
        self._truncated = False

    def take(self, payload: bytes) -> bool:
        event = read_struct(_EVENT, payload)
        if kind := _ITEM_OF_DELTA.get(event.type):
            return self._add(kind, event)
        match event.type:
            case "response.output_item.added":
                self._begin(*_known(event.item), event.output_index)
            case "response.output_item.done":
                self._finish(event.item, event.output_index)
            case "response.completed" | "response.incomplete" | "response.failed":
                response = read_struct(_RESPONSE, bytes(event.response))
                self._end(response, event.type.removeprefix("response."))
            case "error":
                raise _failure(event.error or read_json(payload))
            case "" if (response := read_struct(_RESPONSE, payload)).status or event.error:
                self._end(response, "failed" if event.error else "")  # the server ignored `stream`
            case _:
                # A model that reasons without a summary sends nothing but keep-alives.
                last = self._items[-1] if self._items else None
                is_thinking = last is not None and last.kind == _REASONING and not last.done
                return is_thinking or event.output_index is not None
        return True

    def _begin(self, kind: str, fields: _Fields, index: object) -> _Item:
        self._items.append(item := _Item(kind, fields))
        self._open[kind, fields.id] = self._open[kind, str(index)] = item
        self._count_part(fields)
        return item

    def _find(self, kind: str, item_id: str | None, index: object) -> _Item | None:
        item = (item_id and self._open.get((kind, item_id))) or self._open.get((kind, str(index)))
        return None if item is None or (item.done and item.fields.id != item_id) else item

    def _add(self, kind: str, event: _Event) -> bool:
        if not (type(event.delta) is str and event.delta):
            return False
        item_id = event.item_id if type(event.item_id) is str else None
        item = self._find(kind, item_id, event.output_index)
        item = item or self._begin(kind, _Fields(item_id), event.output_index)
        if kind == _CALL:
            self._keep(event.delta, item.streamed)
        else:
            self._show(item, event.delta, event.summary_index)
        return True

    def _show(self, item: _Item, text: str, section: object = None) -> None:
        if not item.has_text or section != item.section:
            text = GAP + text if item.kind in self._kinds_with_text else text
            item.has_text, item.section = True, section
            self._kinds_with_text.add(item.kind)
        self._add_text(text, item.streamed, is_reasoning=item.kind == _REASONING)

    def _finish(self, whole: Any, index: object) -> None:
        kind, fields = _known(whole)
        item = self._find(kind, fields.id, index)
        if item is None or (item.done and kind == _CALL and not fields.id):
            item = self._begin(kind, _Fields(fields.id), index)
        if kind in (_MESSAGE, _REASONING) and not item.has_text:
            for at, piece in enumerate(fields.summary or fields.content or ()):
                if text := piece.text or piece.refusal:
                    self._show(item, text, at if kind == _REASONING else None)
        fields.name = fields.name or item.fields.name
        fields.phase = fields.phase or item.fields.phase
        item.fields, item.done = structs.replace(fields, content=None, summary=None), True
        if kind not in (_MESSAGE, _CALL) and (kind != _REASONING or whole.get("encrypted_content")):
            item.whole = whole
        self._count_part(item.whole or item.fields)

    def _end(self, response: _Response, named: str) -> None:
        if response.usage:
            self._stream.usage(_usage(response.usage))
        status = response.status if named in ("", "completed") and response.status else named
        if status not in ("completed", "incomplete"):
            raise _failure(response.error or f"the server gave up on the answer ({status})")
        if (response.incomplete_details or _Incomplete()).reason == "content_filter":
            raise Failure("the server's content filter stopped the answer", transient=False)
        nothing_streamed = not self._items
        for index, whole in enumerate(response.output or ()):
            kind, fields = _known(whole)
            if nothing_streamed or ((item := self._find(kind, fields.id, index)) and not item.done):
                self._finish(whole, index)
        # Ollama calls an answer completed even when the limit has cut it off.
        written, limit = response.usage and response.usage.output_tokens, response.max_output_tokens
        self._truncated = status == "incomplete" or bool(written and limit and written >= limit)
        self.done = True

    def reply(self) -> ModelReply:
        if not self.done:
            raise Failure("the stream stopped before the answer was whole")
        with_ids = any(item.whole for item in self._items)
        parts = [part for item in self._items for part in item.parts(with_ids, self._truncated)]
        return ModelReply(parts, self._truncated)


def _known(item: object) -> tuple[str, _Fields]:
    match item:
        case {"type": "message" | "reasoning" | "function_call" as kind}:
            return kind, msgspec.convert(item, _Fields)
        case {"type": str() as kind, **rest}:
            return kind, _Fields(str(rest.get("id") or ""))
    raise ValueError("an item has no type")


def _failure(error: object) -> Failure:
    """These errors have a word for a code. Retries and workarounds go by the status for it."""
    if isinstance(error, dict):
        words = [str(error.get("code")), str(error.get("type"))]
        status = next(filter(None, map(_STATUS_OF_CODE.get, words)), None)
        if status := status or (_REQUEST_AT_FAULT.search(" ".join(words)) and 400):
            error = {"status_code": status} | error
    return stream_failure(error)


def _usage(usage: _Usage) -> Usage:
    details = usage.input_tokens_details or _InputDetails()
    return Usage(
        usage.input_tokens or 0,
        usage.output_tokens or 0,
        float(usage.cost) if isinstance(usage.cost, (int, float)) else None,
        details.cached_tokens or 0,
        details.cache_write_tokens or 0,
    )
