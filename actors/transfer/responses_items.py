"""Reads the items of OpenAI's Responses API, which the Agents SDK and Codex save too.

There, one reply is several items: its reasoning, its text, and each of its calls.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from ..values.messages import Message, Outcome, Reasoning, Text, ToolCall
from .chat_formats import listed, read_call, read_result, read_time
from .reading import Entry, Reading

_RESULT_KEYS = ("output", "outputs", "results", "result", "tools", "error")
_NOT_ARGUMENTS = {"type", "id", "call_id", "status", "caller", "created_by", *_RESULT_KEYS}


def is_fragment(item: dict[str, Any]) -> bool:
    """Whether it is a Responses item other than a message. Later kinds are known by their id."""
    match item:
        case {"type": "reasoning" | "additional_tools" | "compaction" | "compaction_trigger"}:
            return True
        case {"type": str(kind)} if kind != "message" and "role" not in item:
            has_id = "id" in item or "call_id" in item or "approval_request_id" in item
            return kind.endswith(("_call", "_output")) or (has_id and "content" not in item)
    return False


def read_fragment(item: dict[str, Any], reading: Reading) -> Iterator[Message]:
    kind = str(item.get("type"))
    if kind == "reasoning":
        messages = _reasoning(item, reading)
    elif kind.endswith("_output"):
        messages = [_output(item, item.get("call_id", item.get("id")), reading)]
    elif kind.endswith("_call") or kind == "program":
        messages = _call(kind, item, reading)
    else:
        reading.leave_out("encrypted summary" if "compaction" in kind else f"{kind} item")
        messages = []
    at = read_time(dict(item))
    return (replace(message, at=at) for message in messages)


def _reasoning(item: dict[str, Any], reading: Reading) -> list[Message]:
    if item.get("encrypted_content"):
        reading.leave_out("encrypted reasoning")
    blocks = listed(item.get("content")) or listed(item.get("summary"))
    texts = [each.get("text") if isinstance(each, dict) else each for each in blocks]
    text = "\n\n".join(each for each in texts if isinstance(each, str))
    return [Message("assistant", (Reasoning(text),))] if text else []


def _call(kind: str, item: dict[str, Any], reading: Reading) -> list[Message]:
    name, call_id = kind.removesuffix("_call"), item.get("call_id") or item.get("id")
    match item:
        case {"type": "function_call" | "mcp_call"}:
            call = item
        case {"type": "custom_tool_call"}:
            call = item | {"arguments": {"input": item.get("input")}}
        case {"action": dict(given)} | {"operation": dict(given)} | {"arguments": dict(given)}:
            call = {"name": name, "id": call_id, "arguments": _stated(given)}
        case _:
            given = {key: item[key] for key in item if key not in _NOT_ARGUMENTS}
            call = {"name": name, "id": call_id, "arguments": _stated(given)}
    calling = Message("assistant", (read_call(call, reading.limits),))
    # A tool that the provider ran has no `call_id`. Its result, if it was saved, is in the item.
    if item.get("call_id") or name in ("function", "custom_tool", "local_shell", "tool_search"):
        return [calling]
    if any(item.get(key) is not None for key in _RESULT_KEYS):
        return [calling, _output(item, call_id, reading)]
    reading.leave_out(f"{kind} item")
    return []


def _stated(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if value is not None}


def _output(item: dict[str, Any], call_id: object, reading: Reading) -> Message:
    output = next((item[key] for key in _RESULT_KEYS if item.get(key) is not None), "")
    failed = item.get("status") in ("failed", "incomplete") or item.get("error")
    outcome: Outcome = "error" if failed else "ok"
    if item["type"] == "image_generation_call" and isinstance(item.get("result"), str):
        url = f"data:image/{item.get('output_format') or 'png'};base64,{item['result']}"
        output = {"type": "input_image", "image_url": url}
    return Message("tool", read_result(call_id, None, outcome, output, reading))


def whole_replies(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Make one assistant message of the items of each reply."""
    run: list[tuple[Entry, Message]] = []
    has_text = False
    for entry in entries:
        data = entry.data
        reply = data if isinstance(data, Message) and data.role == "assistant" else None
        if run and not (reply and _goes_on(run[-1][0], has_text, entry, reply)):
            yield _joined(run)
            run, has_text = [], False
        if reply:
            run.append((entry, reply))
            has_text |= any(isinstance(part, Text) for part in reply.parts)
        else:
            yield entry
    if run:
        yield _joined(run)


def _goes_on(last: Entry, has_text: bool, entry: Entry, reply: Message) -> bool:
    """A call belongs to what came before it, and so does anything until the reply has text."""
    if entry.is_fragment and isinstance(reply.parts[0], ToolCall):
        return True
    return last.is_fragment and not has_text


def _joined(run: list[tuple[Entry, Message]]) -> Entry:
    entry, first = run[0]
    if len(run) == 1:
        return entry
    parts = tuple(part for _, message in run for part in message.parts)
    metadata = {key: value for _, message in run for key, value in message.metadata.items()}
    at = next((message.at for _, message in run if message.at), None)
    return Entry(entry.place, replace(first, parts=parts, at=at, metadata=metadata))
