"""Writes a turn's updates as AG-UI events.

AG-UI takes a message back only by a snapshot of all the others. So the writer keeps a copy of the
client's messages for the length of one response. That copy goes nowhere but back to the client.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, Self

import msgspec

from greenroom.actors import Approval, Image, Question, TurnResult
from greenroom.bus import InvalidArgument

from . import updates as up

Json = dict[str, Any]

_INTERRUPT_ID = re.compile(r"([\w-]+)\.([0-9]{1,15})\.([\w-]+)")
_VERDICT = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
    "additionalProperties": False,
}
_STARTS = {
    "assistant": ("TEXT_MESSAGE_START",),
    "reasoning": ("REASONING_START", "REASONING_MESSAGE_START"),
}
_CONTENT = {"assistant": "TEXT_MESSAGE_CONTENT", "reasoning": "REASONING_MESSAGE_CONTENT"}
_ENDS = {
    "assistant": ("TEXT_MESSAGE_END",),
    "reasoning": ("REASONING_MESSAGE_END", "REASONING_END"),
}


class InterruptId(NamedTuple):
    """It holds all that the next run needs to go on, so the server keeps nothing in between."""

    turn_id: str
    after: int
    request: str
    """The id of the call or the question."""

    def __str__(self) -> str:
        return f"{self.turn_id}.{self.after}.{self.request}"

    @classmethod
    def parse(cls, text: str) -> Self:
        if match := _INTERRUPT_ID.fullmatch(text):
            return cls(match[1], int(match[2]), match[3])
        raise InvalidArgument(f"{text!r:.80} is not the id of an interrupt from this server")


class EventWriter:
    """Writes one run.

    Args:
        messages: What the client holds.
        client_tools: The names of the tools that the client runs.
        client_calls: The calls of those tools that the client has already been sent.
    """

    def __init__(
        self,
        thread_id: str,
        run_id: str,
        turn_id: str,
        messages: list[Json],
        client_tools: Collection[str],
        client_calls: Collection[str],
    ) -> None:
        self._run = {"threadId": thread_id, "runId": run_id}
        self._turn_id = turn_id
        self._messages = {message["id"]: message for message in messages}
        self._client_tools = client_tools
        self._client_calls = set(client_calls)
        self._open: dict[str, list[str]] = {}
        """The deltas of each message that has started and has not ended."""

    def start(self, replayed: str | None) -> Iterator[Json]:
        """`replayed` is the first of the client's messages that this run sends again."""
        yield {"type": "RUN_STARTED", **self._run}
        if replayed is not None:
            yield from self._drop_from(replayed)

    def events(self, update: up.Update) -> Iterator[Json]:
        match update:
            case up.TextDelta():
                yield from self._delta("assistant", update.message_id, update.text)
            case up.ReasoningDelta():
                yield from self._delta("reasoning", f"{update.message_id}-reasoning", update.text)
            case up.MessageEnded():
                yield from self._close_messages()
                for image in update.images:
                    yield {"type": "CUSTOM", "name": "image", "value": _image(image)}
            case up.MessageReset():
                withdrawn = list(self._open)
                yield from self._close_messages()
                yield self._snapshot_without(withdrawn)
            case up.CallStarted():
                yield from self._call(update)
            case up.CallProgress():
                progress = {"toolCallId": update.call_id, "text": update.text}
                yield {"type": "CUSTOM", "name": "tool.progress", "value": progress}
            case up.CallEnded():
                yield self._result(update)
            case up.Paused():
                yield {"type": "RUN_FINISHED", **self._run, "outcome": self._outcome(update)}
            case up.Finished():
                yield self._last(update.result)
            case up.Broken(error):
                yield {"type": "RUN_ERROR", "message": str(error), "code": type(error).__name__}

    def _delta(self, role: str, id: str, text: str) -> Iterator[Json]:
        if id not in self._open:
            yield from self._add({"id": id, "role": role, "content": ""})
            self._open[id] = []
            *outer, inner = _STARTS[role]
            yield from ({"type": kind, "messageId": id} for kind in outer)
            yield {"type": inner, "messageId": id, "role": role}
        self._open[id].append(text)
        yield {"type": _CONTENT[role], "messageId": id, "delta": text}

    def _close_messages(self) -> Iterator[Json]:
        opened, self._open = self._open, {}
        for id, deltas in opened.items():
            role = "reasoning" if id.endswith("-reasoning") else "assistant"
            self._messages[id] = {"id": id, "role": role, "content": "".join(deltas)}
            yield from ({"type": kind, "messageId": id} for kind in _ENDS[role])

    def _call(self, call: up.CallStarted) -> Iterator[Json]:
        id, arguments = call.call_id, msgspec.json.encode(call.arguments).decode()
        if call.name in self._client_tools:
            self._client_calls.add(id)
        function = {"name": call.name, "arguments": arguments}
        calls = [{"id": id, "type": "function", "function": function}]
        yield from self._add({"id": id, "role": "assistant", "toolCalls": calls})
        named = {"toolCallId": id}
        yield {"type": "TOOL_CALL_START", **named, "toolCallName": call.name, "parentMessageId": id}
        yield {"type": "TOOL_CALL_ARGS", **named, "delta": arguments}
        yield {"type": "TOOL_CALL_END", **named}

    def _result(self, call: up.CallEnded) -> Json:
        parts = [{"type": "text", "text": call.text}, *map(_image, call.images)]
        id = f"{call.call_id}-result"
        result = {
            "role": "tool",
            "toolCallId": call.call_id,
            "content": parts if call.images else call.text,
            "metadata": {"outcome": call.outcome},
        }
        self._messages[id] = {"id": id, **result}
        return {"type": "TOOL_CALL_RESULT", "messageId": id, **result}

    def _add(self, message: Json) -> Iterator[Json]:
        """A client that holds the message from a broken run would append to it."""
        held = self._messages.get(message["id"], {})
        if held.get("content") or held.get("toolCalls"):
            yield from self._drop_from(message["id"])
        self._messages[message["id"]] = message

    def _drop_from(self, first: str) -> Iterator[Json]:
        ids = list(self._messages)
        yield self._snapshot_without(ids[ids.index(first) :])

    def _snapshot_without(self, ids: list[str]) -> Json:
        for id in ids:
            if self._messages[id]["role"] == "reasoning":  # a client keeps any that is left out
                self._messages[id] = {**self._messages[id], "content": ""}
            else:
                del self._messages[id]
        return {"type": "MESSAGES_SNAPSHOT", "messages": list(self._messages.values())}

    def _outcome(self, paused: up.Paused) -> Json:
        interrupts, pending = [self._approval(each, paused.after) for each in paused.approvals], []
        for question in paused.questions:
            call_id = question.step.run if question.step else ""
            if call_id in self._client_calls and question.role == "chat":
                pending.append(call_id)
            else:
                interrupts.append(self._question(question, paused.after))
        if interrupts:
            return {"type": "interrupt", "interrupts": interrupts}
        return {"type": "success", "pendingToolCallIds": pending}

    def _approval(self, approval: Approval, after: int) -> Json:
        return {
            "id": str(InterruptId(self._turn_id, after, approval.call_id)),
            "reason": "tool_call",
            "message": f"Allow {approval.name}?",
            "toolCallId": approval.call_id,
            "responseSchema": _VERDICT,
            **({"expiresAt": approval.expires_at} if approval.expires_at else {}),
        }

    def _question(self, question: Question, after: int) -> Json:
        return {
            "id": str(InterruptId(self._turn_id, after, question.id)),
            "reason": "input_required",
            "message": question.prompt,
            "responseSchema": question.schema,
            "metadata": {"role": question.role},
            **({"expiresAt": question.expires_at} if question.expires_at else {}),
        }

    def _last(self, result: TurnResult) -> Json:
        usage = {
            "inputTokens": result.usage.prompt_tokens,
            "outputTokens": result.usage.completion_tokens,
            "totalTokens": result.usage.total_tokens,
        }
        if result.status == "failed":
            why = {"message": result.error or "the turn failed", "code": result.reason or "error"}
            return {"type": "RUN_ERROR", **why, "usage": [usage]}
        outcome = {"type": "cancelled" if result.status == "cancelled" else "success"}
        output = {} if result.output is None else {"result": result.output}
        return {"type": "RUN_FINISHED", **self._run, "outcome": outcome, "usage": [usage], **output}


def _image(image: Image) -> Json:
    source = {"type": "data", "value": image.base64(), "mimeType": image.media_type}
    return {"type": "image", "source": source}
