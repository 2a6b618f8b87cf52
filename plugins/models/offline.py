"""The `offline` model: a stand-in that needs no key and no server."""

import asyncio
import re
from collections.abc import Iterable
from itertools import takewhile

from greenroom.actors import (
    Message,
    Model,
    ModelReply,
    ModelRequest,
    ModelStream,
    Part,
    Provider,
    Text,
    Usage,
    estimate_tokens,
)
from greenroom.bus import InvalidArgument
from greenroom.kernel import Plugin

from .calls import tool_call

_NOTICE = "I am the offline stand-in, not a language model."
_COMMAND = re.compile(r"^[ \t]*!([A-Za-z_][\w.-]*)(.*)$", re.MULTILINE)
_DELTA_CHARACTERS = 24
_MOST_DELTAS = 32  # so that echoing a long message cannot flood a live subscriber


class Offline(Plugin):
    """Provides `offline`, which echoes, and turns each line `!name {"arg": 1}` into a tool call."""

    name = "offline"

    def provides(self) -> Iterable[object]:
        return [Provider(self.name, OfflineModel)]


class OfflineModel(Model):
    name = "offline"

    def __init__(self, model: str = "") -> None:
        if model:
            raise InvalidArgument(f"there is no model 'offline:{model}'; write 'offline'")

    async def generate(self, request: ModelRequest, stream: ModelStream) -> ModelReply:
        answer = Message("assistant", _answer(request))
        prompt = len(request.instructions) // 4 + sum(map(estimate_tokens, request.messages))
        stream.usage(Usage(prompt, estimate_tokens(answer)))
        text = answer.text
        size = max(_DELTA_CHARACTERS, len(text) // _MOST_DELTAS + 1)
        for start in range(0, len(text), size):
            stream.text(text[start : start + size])
            await asyncio.sleep(0)
        return ModelReply(answer.parts)

    def price(self, usage: Usage) -> float:
        return 0.0


def _answer(request: ModelRequest) -> tuple[Part, ...]:
    newest_first = [message for message in reversed(request.messages) if message.role != "system"]
    if results := [*takewhile(lambda message: message.result, newest_first)]:
        lines = [
            f"{result.name}: {result.text}{_attached(message)}"
            for message in reversed(results)
            if (result := message.result)
        ]
        return (Text("\n".join(lines)),)
    said = newest_first[0].text if newest_first else ""
    commands = _COMMAND.findall(said)
    if commands and request.tools and request.tool_choice != "none":
        return tuple(tool_call(name, arguments.strip()) for name, arguments in commands)
    if request.output_schema is not None:
        return (Text(said),)
    no_tools = " I have no tools to call." if commands else ""
    attached = _attached(newest_first[0]) if newest_first else ""
    return (Text(f"{_NOTICE}{no_tools} You said: {said}{attached}"),)


def _attached(message: Message) -> str:
    """Documents are named and not read, so that a line in one can call no tool."""
    names = [document.name or "a document" for document in message.documents]
    return f" (attached: {', '.join(names)})" if names else ""
