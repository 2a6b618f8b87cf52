"""Passes what one step says through the `on_output` hooks."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from greenroom.bus import InvalidArgument

from ..ports.agent import Agent, Reply
from ..ports.hooks import Deny
from ..ports.model import ModelReply
from ..ports.tools import Context
from ..tools.hooks import Hooks
from ..values.errors import TurnFailed
from ..values.messages import Part, Reasoning, Text, ToolCall
from ..values.types import codec_for


class AnswerScreen:
    """Each method returns what may be stored and shown, or raises `TurnFailed`."""

    def __init__(self, hooks: Hooks, context: Context[Any], agent: Agent) -> None:
        self._hooks = hooks
        self._context = context
        self._agent = agent
        self._passed = {""}

    async def text(self, text: str) -> str:
        if text in self._passed:
            return text
        verdict = await self._hooks.on_text("on_output", text, self._context)
        if isinstance(verdict, Deny):
            raise TurnFailed(f"the answer was denied: {verdict.reason}", "denied")
        self._passed.add(verdict)
        return verdict

    async def model_reply(self, reply: ModelReply, streamed: str) -> ModelReply:
        """A reply without parts is a framework's, which keeps the streamed text in its own form."""
        text = text_of(reply.parts) if reply.parts else streamed
        if (passed := await self.text(text)) == text:
            return reply
        if not reply.parts:
            raise TurnFailed(
                "a hook rewrote the answer, which a hosted agent cannot take", "denied"
            )
        return replace(reply, parts=_with_text(reply.parts, passed))

    async def reply(self, reply: Reply) -> Reply:
        text = text_of(reply.parts)
        if not text and reply.output is not None:
            text = msgspec.json.encode(reply.output).decode()
        if (passed := await self.text(text)) == text:
            return reply
        output = None if reply.output is None else self._output(passed)
        # A loop's own history would still hold the text. Without it, the loop goes by the messages.
        return replace(reply, parts=_with_text(reply.parts, passed), output=output, history=None)

    def _output(self, text: str) -> Any:
        try:
            codec_for(self._agent.output or Any).load(output := msgspec.json.decode(text))
        except (msgspec.DecodeError, InvalidArgument) as error:
            why = f"the rewritten answer does not fit its type: {error}"
            raise TurnFailed(why, "invalid_output") from None
        return output


def text_of(parts: Iterable[Part]) -> str:
    return "".join(part.text for part in parts if isinstance(part, Text))


def _with_text(parts: Sequence[Part], text: str) -> list[Part]:
    """Reasoning may repeat the old text, so it goes too, unless a provider needs it for calls."""
    calls = [part for part in parts if isinstance(part, ToolCall)]
    dropped = (Text, ToolCall) if calls else (Text, Reasoning)
    others = [part for part in parts if not isinstance(part, dropped)]
    return [*others, *([Text(text)] if text else []), *calls]
