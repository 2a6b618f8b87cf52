"""Reads a final answer as the agent's `output` type."""

import re
from contextlib import suppress
from typing import Any

import msgspec

from greenroom.actors import Message, ModelReply, Reply, Step, TurnFailed, codec_for
from greenroom.bus import InvalidArgument

_CORRECTION = "Your answer does not fit the required schema: "
_FENCE = re.compile(r"```(?:json)?", re.IGNORECASE)


def with_output(step: Step, reply: ModelReply) -> Reply:
    """The model gets three tries."""
    text = Message("assistant", tuple(reply.parts)).text.strip()
    is_list = (step.output_schema or {}).get("type") == "array"
    try:
        codec_for(step.agent.output).load(output := _json_in(text, "[]" if is_list else "{}"))
        return Reply(reply.parts, output)
    except (msgspec.DecodeError, InvalidArgument, RecursionError) as error:
        if sum(message.text.startswith(_CORRECTION) for message in step.messages[-4:]) >= 2:
            why = f"the answer does not fit its type: {error}"
            raise TurnFailed(why, "invalid_output") from None
        correction = f"{_CORRECTION}{error}. Answer again, with the JSON alone."
        return Reply(reply.parts, correction=correction)


def _json_in(text: str, brackets: str) -> Any:
    """The JSON that is the whole text, or its only code block, or its only value.

    Where there could be two, the model is asked again rather than guessed at.
    """
    with suppress(msgspec.DecodeError):
        return _decode(text)
    fences = list(_FENCE.finditer(text))
    inside = text[fences[0].end() : fences[-1].start() if fences[1:] else None] if fences else ""
    with suppress(msgspec.DecodeError):
        return _decode(inside)
    start, end = text.find(brackets[0]), text.rfind(brackets[1]) + 1
    before, after = text[:start], text[end:]
    is_set_apart = not after or (before.endswith("\n") and after.startswith("\n"))
    return _decode(text[start:end] if 0 <= start < end and is_set_apart else inside or text)


def _decode(text: str) -> Any:
    return msgspec.json.decode(text.encode(errors="replace"))
