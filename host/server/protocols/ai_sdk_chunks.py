"""Writes a turn's updates as the chunks of the AI SDK's UI message stream.

A page sends its answers once the message's last step has no open tool call. So all that a paused
turn asks for goes into a step of its own, and a stream that ends a turn always begins a new step.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from greenroom.actors import Image, TurnResult

from . import updates as up
from .files import data_url

Chunk = dict[str, Any]

QUESTION = "question"
"""The name of the client-side tool that stands for a question."""

# Without `providerExecuted`, the page would be told to run the tool.
_OURS = {"providerExecuted": True, "dynamic": True}


class ChunkWriter:
    """Writes one response. `known` holds the calls and questions that the client already has."""

    def __init__(self, turn_id: str, can_reset: bool, known: Collection[str] = ()) -> None:
        self._turn_id = turn_id
        self._can_reset = can_reset
        self._known = known
        self._in_step = False
        self._step_is_one_message = False
        self._open: dict[str, str] = {}
        """The id of the open `text` part, and of the open `reasoning` part."""
        self._held: dict[str, up.CallStarted] = {}
        """Calls that need approval, and are kept for the step that asks for it."""

    def start(self) -> Chunk:
        return {"type": "start", "messageId": self._turn_id, **_metadata(after=None)}

    def chunks(self, update: up.Update) -> Iterator[Chunk]:
        match update:
            case up.TextDelta():
                yield from self._delta("text", update.message_id, update.text)
            case up.ReasoningDelta():
                yield from self._delta("reasoning", update.message_id, update.text)
            case up.MessageEnded():
                yield from self._close_parts()
                yield from _files(update.images)
            case up.MessageReset() if self._can_reset and self._step_is_one_message:
                self._open.clear()
                yield {"type": "reset-step"}
            case up.MessageReset():
                yield from self._close_parts(providerMetadata={"greenroom": {"withdrawn": True}})
            case up.CallStarted() if update.call_id in self._known:
                pass
            case up.CallStarted(needs_approval=True):
                self._held[update.call_id] = update
            case up.CallStarted():
                yield from self._call(update)
            case up.CallProgress():
                yield from self._release([update.call_id])
                data = {"toolCallId": update.call_id, "text": update.text}
                yield {"type": "data-progress", "data": data, "transient": True}
            case up.CallEnded():
                yield from self._release([update.call_id])
                yield _output(update)
                yield from _files(update.images)
            case up.Paused():
                yield from self._pause(update)
            case up.Finished():
                yield from self._finish(update.result)
            case up.Broken():
                yield {"type": "error", "errorText": str(update.error)}

    def _new_step(self) -> Iterator[Chunk]:
        if self._in_step:
            yield {"type": "finish-step"}
        self._in_step = True
        yield {"type": "start-step"}

    def _delta(self, kind: str, id: str, text: str) -> Iterator[Chunk]:
        if not self._open:
            yield from self._new_step()
            self._step_is_one_message = True
        if kind not in self._open:
            self._open[kind] = id
            yield {"type": f"{kind}-start", "id": id}
        yield {"type": f"{kind}-delta", "id": id, "delta": text}

    def _close_parts(self, **fields: object) -> Iterator[Chunk]:
        parts, self._open = self._open, {}
        return ({"type": f"{kind}-end", "id": id, **fields} for kind, id in parts.items())

    def _call(self, call: up.CallStarted) -> Iterator[Chunk]:
        if not self._in_step:
            yield from self._new_step()
        self._step_is_one_message = False
        yield _input(call.call_id, call.name, call.arguments) | _OURS

    def _release(self, call_ids: Iterable[str]) -> Iterator[Chunk]:
        for call_id in call_ids:
            if call := self._held.pop(call_id, None):
                yield from self._call(call)

    def _pause(self, paused: up.Paused) -> Iterator[Chunk]:
        waiting = [approval.call_id for approval in paused.approvals]
        questions = [each for each in paused.questions if each.id not in self._known]
        yield from self._release([each for each in self._held if each not in waiting])
        if self._held or questions:
            yield from self._new_step()
        yield from self._release(waiting)
        for call_id in waiting:
            yield {"type": "tool-approval-request", "approvalId": call_id, "toolCallId": call_id}
        for question in questions:
            asked = {"prompt": question.prompt, "schema": question.schema, "role": question.role}
            yield _input(question.id, QUESTION, asked) | {"dynamic": True}
        if self._in_step:
            yield {"type": "finish-step"}
        yield {"type": "finish", "finishReason": "tool-calls", **_metadata(after=paused.after)}

    def _finish(self, result: TurnResult) -> Iterator[Chunk]:
        if not self._in_step:
            yield from self._new_step()
        yield {"type": "finish-step"}
        if result.status == "failed":
            yield {"type": "error", "errorText": result.error or "the turn failed"}
        elif result.status == "cancelled":
            yield {"type": "abort", "reason": result.reason or "cancelled"}
        else:
            usage = {
                "inputTokens": result.usage.prompt_tokens,
                "outputTokens": result.usage.completion_tokens,
                "totalTokens": result.usage.total_tokens,
            }
            reason = "length" if result.reason == "length" else "stop"
            facts = _metadata(usage=usage, output=result.output)
            yield {"type": "finish", "finishReason": reason, **facts}


def _metadata(**facts: object) -> Chunk:
    return {"messageMetadata": {"greenroom": facts}}


def _input(call_id: str, name: str, arguments: dict[str, Any]) -> Chunk:
    kind = "tool-input-available"
    return {"type": kind, "toolCallId": call_id, "toolName": name, "input": arguments}


def _output(call: up.CallEnded) -> Chunk:
    named = {"toolCallId": call.call_id}
    if call.outcome == "ok":
        return {"type": "tool-output-available", **named, "output": call.text, **_OURS}
    if call.outcome == "denied":
        return {"type": "tool-output-denied", **named}
    return {"type": "tool-output-error", **named, "errorText": call.text, **_OURS}


def _files(images: Iterable[Image]) -> Iterator[Chunk]:
    return ({"type": "file", "url": data_url(i), "mediaType": i.media_type} for i in images)
