"""Tool calling through the prompt, for models that have no native tools.

The session cannot tell the difference: it gets the same parts, and no delta shows a call's text.
"""

import json
import re

from msgspec import structs

from greenroom.actors import (
    Message,
    ModelReply,
    ModelRequest,
    ModelStream,
    Part,
    Text,
    ToolCall,
    Usage,
)

from . import history
from .calls import read_json, tool_call, write_json
from .experiments import Ask

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_CALL_BEGINS = re.compile(rf"{_OPEN}\s*(```(json)?\s*)?(?=\{{|\Z)")
_CALL_ENDS = re.compile(rf"\s*(```\s*)?({_CLOSE}|\Z|(?={_OPEN}))")
_NAME = re.compile(r'"name"\s*:\s*"([^"]*)"')
_JSON = json.JSONDecoder(strict=False)

_HOW_TO_CALL = f"""\
You have these tools:
<tools>
%s
</tools>
To call a tool, write this, once for each call, and then stop:
{_OPEN}
{{"name": "the tool's name", "arguments": {{"parameter": "value"}}}}
{_CLOSE}
Each result will come back in a <tool_response> tag, in the order of your calls."""


async def ask_with_prompted_tools(
    ask: Ask,
    request: ModelRequest,
    stream: ModelStream,
) -> ModelReply:
    request = structs.replace(request, messages=history.tools_as_text(request.messages))
    request = history.tool_choice_in_prompt(history.alternating(request))
    if not request.tools:
        return await ask(request, stream)
    listing = "\n".join(write_json(tool).decode() for tool in request.tools)
    request = history.schema_in_prompt(history.add_instructions(request, _HOW_TO_CALL % listing))
    hider = _CallHider(stream)
    # An enforced schema would leave the model no way to write a call.
    reply = await ask(structs.replace(request, tools=(), output_schema=None), hider)
    hider.finish()
    words, calls = _split(Message("assistant", tuple(reply.parts)).text)
    others: list[Part] = [part for part in reply.parts if not isinstance(part, Text)]
    return ModelReply([*others, *([Text(words)] if words else []), *calls], reply.truncated)


class _CallHider:
    """Passes text on up to the first call, and holds back whatever might be the start of one."""

    def __init__(self, stream: ModelStream) -> None:
        self._stream = stream
        self._held = bytearray()  # a list of small pieces would take many times their size
        self._calling = False

    def text(self, delta: str) -> None:
        self._held += delta.encode()
        if self._calling or delta.isspace():
            return
        text = self._held.decode()
        end = text.find(_OPEN)
        self._calling = end >= 0
        if not self._calling:
            end = text.rfind("<")
            if end < 0 or not _OPEN.startswith(text[end:]):
                end = len(text)
        safe = text[:end].rstrip()
        self._show(safe)
        self._held = bytearray(text[len(safe) :].encode())

    def reasoning(self, delta: str) -> None:
        self._stream.reasoning(delta)

    def usage(self, usage: Usage) -> None:
        self._stream.usage(usage)

    def reset(self) -> None:
        self._held, self._calling = bytearray(), False
        self._stream.reset()

    def finish(self) -> None:
        self._show(_split(self._held.decode())[0])

    def _show(self, text: str) -> None:
        if text:
            self._stream.text(text)


def _split(text: str) -> tuple[str, list[ToolCall]]:
    """Split output into text and calls. It stops at any tool result that the model invented."""
    words, position = "", 0
    calls: list[ToolCall] = []
    while True:
        begins = _CALL_BEGINS.search(text, position)
        between = text[position : begins.start() if begins else None]
        if not (calls or begins):
            return between, calls
        between, made_up, _ = between.partition("<tool_response") if calls else (between, "", "")
        words += between.rstrip()
        if made_up or not begins:
            return words, calls
        written, position = _call_at(text, begins.end())
        calls.append(_parsed(written))


def _call_at(text: str, start: int) -> tuple[str, int]:
    """A call's JSON, and where its tag ends. The JSON may itself quote the closing tag."""
    try:
        _, end = _JSON.raw_decode(text, start)
        if ends := _CALL_ENDS.match(text, end):
            return text[start:end], ends.end()
    except (ValueError, RecursionError):
        pass
    written, close, _ = text[start:].partition(_CLOSE)
    return written.strip(), start + len(written) + len(close)


def _parsed(written: str) -> ToolCall:
    try:
        call = read_json(written)
    except ValueError:
        call = None
    match call:
        case {"name": str() as name, "arguments": arguments}:
            return tool_call(name, arguments)
        case {"name": str() as name, "parameters": arguments}:
            return tool_call(name, arguments)
        case {"name": str() as name, **rest} if not rest:
            return ToolCall(name)
    named = _NAME.search(written)
    return ToolCall(named[1] if named else "unnamed", malformed=written or "(nothing)")
