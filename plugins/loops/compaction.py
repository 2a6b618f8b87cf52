"""Shrinks a context by having a model summarise its older rounds. The journal keeps them all."""

from collections.abc import Sequence
from math import inf

import msgspec

from greenroom.actors import (
    Compaction,
    ContextOverflow,
    Message,
    Model,
    ModelError,
    ModelRequest,
    Step,
    Text,
    estimate_tokens,
    last_rounds,
    tokens_used,
)

NEAR_LIMIT = 0.8
_KEPT_SHARE = 0.25
_CHARACTERS_A_TOKEN = 3
_SMALLEST_PIECE = 500
_LONGEST_RESULT = 40_000
_INSTRUCTIONS = (
    "Summarise this conversation for an assistant that will continue it and can see nothing else. "
    "Keep the user's goals and any request that is still open, decisions, names, paths and "
    "numbers, what the tools did, and which calls were denied or have an unknown outcome. "
    "Be brief, and answer with the summary alone."
)


def is_near_limit(messages: Sequence[Message], model: Model) -> bool:
    limit = model.context_window
    return limit is not None and tokens_used(messages) > NEAR_LIMIT * limit


def has_older_rounds(messages: Sequence[Message]) -> bool:
    """Whether there is more than a summary and the last round. Each compaction leaves less."""
    last = last_rounds(messages, 0, inf, estimate_tokens)
    return last > (1 if messages and messages[0].is_summary else 0)


def older_rounds(messages: Sequence[Message]) -> Sequence[Message]:
    """What to summarise: all but the newest quarter."""
    first = 1 if messages[0].is_summary else 0
    rounds = messages[first:]
    kept = _KEPT_SHARE * sum(map(estimate_tokens, rounds))
    return messages[: first + last_rounds(rounds, inf, kept, estimate_tokens)]


async def summarise(step: Step, messages: Sequence[Message]) -> Compaction:
    """A transcript too long for the model is read in pieces, each with the summary so far."""
    model, transcript, summary = step.model("small"), "\n\n".join(map(_transcribe, messages)), ""
    piece = (model.context_window or 100_000) * _CHARACTERS_A_TOKEN // 2
    while transcript:
        earlier = f"Summary of what came before:\n{summary}\n\n" if summary else ""
        prompt = Message("user", (Text(earlier + transcript[:piece]),))
        try:
            reply = await step.generate(model, ModelRequest(_INSTRUCTIONS, [prompt]), stream=False)
        except ContextOverflow:
            piece = min(piece, len(transcript)) // 2
            if piece < _SMALLEST_PIECE:
                raise
            continue
        if not (summary := Message("assistant", tuple(reply.parts)).text.strip()):
            raise ModelError(f"{model.name} wrote an empty summary")
        transcript = transcript[piece:]
    return Compaction(f"Summary of the conversation so far:\n\n{summary}", messages[-1].id)


def _transcribe(message: Message) -> str:
    speaker = f"tool {r.name} ({r.outcome})" if (r := message.result) else message.role
    calls = (
        f"calls {c.name} {msgspec.json.encode(c.arguments).decode()}" for c in message.tool_calls
    )
    text, half = message.text, _LONGEST_RESULT // 2
    if r and len(text) > _LONGEST_RESULT:  # reading it all could cost more than the conversation
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    return f"[{speaker}] " + "\n".join(filter(None, (text, *calls)))
