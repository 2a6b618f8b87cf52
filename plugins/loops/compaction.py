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
    ModelUnavailable,
    Step,
    Text,
    estimate_tokens,
    last_rounds,
    opening,
    tokens_used,
)

from .fitting import ends_of

NEAR_LIMIT = 0.8
_KEPT_SHARE = 0.25
_CHARACTERS_A_TOKEN = 3
_SMALLEST_PIECE = 500
_ALWAYS_SHORT_ENOUGH = 2000
_LONGEST_RESULT = 40_000
_MOST_GAPS = 16
_LEFT_OUT = "(Part of the conversation is missing here, because the model refused to summarise it.)"
_HARMLESS = "[user] Hello.\n\n[assistant] Hello."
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
    """Whether there is more than the opening and the last round. Each compaction leaves less."""
    return _last_round(messages) > opening(messages)


def ends_heavily(messages: Sequence[Message]) -> bool:
    """Whether most of the context is in its last round, which a compaction would keep."""
    sizes, last = [*map(estimate_tokens, messages)], _last_round(messages)
    return sum(sizes[last:]) > 3 * sum(sizes[:last])


def _last_round(messages: Sequence[Message]) -> int:
    return last_rounds(messages, 0, inf, estimate_tokens)


def older_rounds(messages: Sequence[Message]) -> Sequence[Message]:
    """What to summarise: all but the newest quarter."""
    rounds = messages[(first := opening(messages)) :]
    kept = _KEPT_SHARE * sum(map(estimate_tokens, rounds))
    return messages[: first + last_rounds(rounds, inf, kept, estimate_tokens)]


async def summarise(step: Step, messages: Sequence[Message]) -> Compaction:
    """A summary that is shorter than any long transcript, whatever the model refuses to read.

    Raises:
        ModelError: The model answers no request at all, so nothing is given up.
    """
    transcript = "\n\n".join(map(_transcribe, messages))
    summary = await _Summariser(step).read(transcript)
    summary = ends_of(summary, max(len(transcript) // 2, _ALWAYS_SHORT_ENOUGH))
    return Compaction(f"Summary of the conversation so far:\n\n{summary}", messages[-1].id)


class _Summariser:
    """Reads a transcript in pieces, each with the summary so far.

    A piece that is refused, for its size or for what it says, is halved, and at the smallest size
    left out. The pieces then grow again. Each gap is wider than the last, up to a share of the
    whole, which bounds the number of requests.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self._model = step.model("small")
        self._largest = (self._model.context_window or 100_000) * _CHARACTERS_A_TOKEN // 2

    async def read(self, transcript: str) -> str:
        summary, size, accepted, left_out = "", self._largest, 0, 0
        widest_gap = len(transcript) // _MOST_GAPS
        while transcript:
            so_far = ends_of(summary, max(self._largest, _SMALLEST_PIECE))
            earlier = f"Summary of what came before:\n{so_far}\n\n" if summary else ""
            prompt, half = earlier + transcript[:size], min(size, len(transcript)) // 2
            written = await self._try(prompt)
            if written is None and half < _SMALLEST_PIECE:  # one failure may have been chance
                written = await self._try(prompt)
            if written:
                summary, transcript, accepted = written, transcript[size:], accepted + 1
                size = min(2 * size, self._largest) if accepted % 2 == 0 else size
            elif half >= _SMALLEST_PIECE:
                size, accepted = half, 0
            else:
                gap = max(size, min(size << left_out, widest_gap))
                transcript, left_out = transcript[gap:], left_out + 1
        return f"{summary}\n\n{_LEFT_OUT}".lstrip() if left_out else summary

    async def _try(self, text: str) -> str | None:
        """None if the text is at fault, which a request that holds none of it can show."""
        try:
            return await self._ask(text)
        except ModelUnavailable:
            raise
        except ModelError as error:
            if isinstance(error, ContextOverflow) and len(text) > _ALWAYS_SHORT_ENOUGH:
                return None
            try:
                await self._ask(_HARMLESS)
            except ModelUnavailable:
                raise
            except ModelError:
                raise error from None
            return None

    async def _ask(self, text: str) -> str:
        request = ModelRequest(_INSTRUCTIONS, [Message("user", (Text(text),))])
        reply = await self._step.generate(self._model, request, stream=False)
        if not (summary := Message("assistant", tuple(reply.parts)).text.strip()):
            raise ModelError(f"{self._model.name} wrote an empty summary")
        return summary


def _transcribe(message: Message) -> str:
    """Reading all of a result or a document could cost more than the conversation did."""
    speaker = f"tool {r.name} ({r.outcome})" if (r := message.result) else message.role
    calls = (
        f"calls {c.name} {msgspec.json.encode(c.arguments).decode()}" for c in message.tool_calls
    )
    documents = (
        f"attaches {each.name or 'a file'}: "
        + ("(a PDF)" if each.text is None else ends_of(each.text, _LONGEST_RESULT))
        for each in message.documents
    )
    text = ends_of(message.text, _LONGEST_RESULT) if r else message.text
    return f"[{speaker}] " + "\n".join(filter(None, (text, *documents, *calls)))
