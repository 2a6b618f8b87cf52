"""Turns the `<think>` tags of open models into reasoning, for servers that leave them in the text.

Thinking comes only at the start of an answer. Some chat templates write the opening tag into the
prompt, so that the answer has only the closing one. That shows only once the thinking has been
streamed as text: the first such reply is put right when it ends, and later ones as they come.
"""

import re
from typing import Literal

from msgspec import structs

from greenroom.actors import (
    ModelReply,
    ModelRequest,
    ModelStream,
    Reasoning,
    Text,
    ToolCall,
    Usage,
)

from .experiments import Ask

_OPEN, _CLOSE = "<think>", "</think>"
_OPENING = re.compile(rf"\s*{_OPEN}(?! [a-z]|[,.:])")  # not "<think> is a tag"
_CLOSING = re.compile(rf"(?<!`){_CLOSE}")
_LONE_CLOSING = re.compile(rf"(?<![ `'(]){_CLOSE}")
_DATA_BEGINS = ("{", "[", "```", "<tool_call>")
_ENOUGH_TO_TELL = len("<tool_call>")


class InlineThinking:
    """Reads the replies of one model."""

    def __init__(self) -> None:
        self._template_opens = False

    async def ask(self, ask: Ask, request: ModelRequest, stream: ModelStream) -> ModelReply:
        live = _ThinkingStream(stream, self._template_opens)
        reply = await ask(request, live)
        parts = list(reply.parts)
        for place, part in enumerate(parts):
            if isinstance(part, Text):
                thought, answer = self._split(part.text, reply, live)
                live.finish(answer)
                if answer != part.text:
                    new = Reasoning(thought.strip()), Text(answer)
                    parts[place : place + 1] = [each for each in new if each.text]
                    return structs.replace(reply, parts=parts)
                break
        return reply

    def _split(self, text: str, reply: ModelReply, live: "_ThinkingStream") -> tuple[str, str]:
        """The thinking and the answer."""
        if opening := _OPENING.match(text):
            rest = text[opening.end() :]
            if closing := _CLOSING.search(rest):
                return rest[: closing.start()], rest[closing.end() :].lstrip()
            calls = any(isinstance(part, ToolCall) for part in reply.parts)
            return (rest, "") if reply.truncated or calls or rest.startswith("\n") else ("", text)
        if live.has_own_reasoning or text.lstrip().startswith(_DATA_BEGINS):
            return "", text
        closing = _LONE_CLOSING.search(text)
        if closing and not _quotes_what_follows(text[: closing.start()]):
            self._template_opens = True
            return text[: closing.start()], text[closing.end() :].lstrip()
        if live.template_opens and reply.truncated:
            return text, ""
        self._template_opens = False
        return "", text


def _quotes_what_follows(text: str) -> bool:
    line = text.rpartition("\n")[2]
    return _OPEN in text or any(n % 2 for n in (text.count("```"), *map(line.count, '`"')))


class _ThinkingStream:
    """Passes each delta on as text or as reasoning, and holds back what might be part of a tag."""

    def __init__(self, stream: ModelStream, template_opens: bool) -> None:
        self._stream = stream
        self.template_opens = template_opens
        self._begin()

    def _begin(self) -> None:
        self.has_own_reasoning = False
        self._state: Literal["start", "thinking", "gap", "answer"] = "start"
        self._held = ""
        self._before = ""  # the character before `_held`, which tells whether a tag is quoted
        self._closing = _CLOSING

    def text(self, delta: str) -> None:
        if self._state == "answer":
            self._stream.text(delta)
            return
        self._held += delta
        if self._state == "start" and not delta.isspace():
            self._read_start()
        if self._state == "thinking":
            self._read_thinking()
        if self._state == "gap":
            self._held = self._held.lstrip()
            self._state = "answer" if self._held else "gap"
        if self._state == "answer":
            self._stream.text(self._held)

    def _read_start(self) -> None:
        start = self._held.lstrip()
        unopened = self.template_opens and not self.has_own_reasoning
        if f"{_OPEN} ".startswith(start) or (unopened and len(start) < _ENOUGH_TO_TELL):
            return
        if opening := _OPENING.match(start):
            self._state, self._held = "thinking", start[opening.end() :]
        elif unopened and not start.startswith(_DATA_BEGINS):
            self._state, self._closing = "thinking", _LONE_CLOSING
        else:
            self._state = "answer"

    def _read_thinking(self) -> None:
        text, start = self._before + self._held, len(self._before)
        if closing := self._closing.search(text, start):
            end, self._held, self._state = closing.start(), text[closing.end() :], "gap"
        else:
            end = max(start, len(text) - len(_CLOSE))  # a tag may have begun
            self._before, self._held = text[:end][-1:], text[end:]
        if end > start:
            self._stream.reasoning(text[start:end])

    def reasoning(self, delta: str) -> None:
        self.has_own_reasoning = True
        self._stream.reasoning(delta)

    def usage(self, usage: Usage) -> None:
        self._stream.usage(usage)

    def reset(self) -> None:
        self._begin()
        self._stream.reset()

    def finish(self, answer: str) -> None:
        """Show what is still held, now that it is known what the answer is."""
        if answer and self._state != "answer":
            self._stream.text(answer)
        elif self._held and self._state in ("start", "thinking"):
            self._stream.reasoning(self._held)
