"""Replies in the Responses format, and its rules for requests."""

import json
from functools import cache

from tests.fake_openai import event

USAGE = {
    "input_tokens": 10,
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens": 5,
    "output_tokens_details": {"reasoning_tokens": 0},
    "total_tokens": 15,
}


def thought(name, *summaries, sealed=True):
    summary = [{"type": "summary_text", "text": text} for text in summaries]
    item = {"type": "reasoning", "id": f"rs_{name}", "summary": summary}
    return item | {"encrypted_content": f"sealed-{name}"} if sealed else item


def said(text, name="1", **more):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    item = {"type": "message", "id": f"msg_{name}", "role": "assistant", "content": content}
    return item | {"status": "completed"} | more


def called(tool, arguments, name="1", **more):
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    item = {"type": "function_call", "id": f"fc_{name}", "call_id": f"call_{name}", "name": tool}
    return item | {"arguments": written, "status": "completed"} | more


def whole(*items, status="completed", **more):
    shell = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "tools": []}
    shell |= {"parallel_tool_calls": True, "tool_choice": "auto", "usage": USAGE}
    return shell | {"status": status, "output": [*items]} | more


def events(*items, status="completed", **more):
    """Each text comes in two deltas, and an item opens with only some of its encrypted content."""
    sent = [{"type": "response.created", "response": whole(status="in_progress", usage=None)}]
    for index, item in enumerate(items):
        blank = {"encrypted_content": "partial", "arguments": "", "content": [], "summary": []}
        blank |= {"status": "in_progress"}
        opening = item | {key: value for key, value in blank.items() if key in item}
        sent.append({"type": "response.output_item.added", "output_index": index, "item": opening})
        for kind, text, fields in _texts(item):
            at = {"type": f"response.{kind}.delta", "output_index": index, "item_id": item["id"]}
            sent += [at | fields | {"delta": half} for half in (text[:2], text[2:])]
        sent.append({"type": "response.output_item.done", "output_index": index, "item": item})
    sent.append({"type": f"response.{status}", "response": whole(*items, status=status, **more)})
    return [each | {"sequence_number": number} for number, each in enumerate(sent)]


def _texts(item):
    if "arguments" in item:
        yield "function_call_arguments", item["arguments"], {}
    for at, part in enumerate(item.get("summary", ())):
        yield "reasoning_summary_text", part["text"], {"summary_index": at}
    for at, part in enumerate(item.get("content", ())):
        text = part.get("text", part.get("refusal"))
        yield part["type"], text, {"content_index": at, "logprobs": []}


def stream(sent):
    return b"".join(map(event, sent))


def responses_reply(*items, **more):
    return stream(events(*[said(it) if isinstance(it, str) else it for it in items], **more))


def responses_fault(body):
    """Why OpenAI would refuse this request, or keep it, or None."""
    if body["store"] is not False:
        return "the response would be stored"
    if not body["input"] or ("tool_choice" in body and not body.get("tools")):
        return "there is no input, or a tool_choice without tools"
    items = body["input"]
    calls, outputs = (
        [item["call_id"] for item in items if item["type"] == kind]
        for kind in ("function_call", "function_call_output")
    )
    if sorted({*calls}) != sorted(outputs) or len(calls) != len(outputs):
        return f"the calls {calls} have the outputs {outputs}"
    if not all(0 < len(call_id) <= 64 for call_id in calls):
        return "a call id must have 1 to 64 characters"
    for item, after in zip(items, [*items[1:], {}], strict=True):
        if item["type"] == "reasoning" and not item.get("encrypted_content"):
            return "reasoning has no content, and nothing is stored"
        if item["type"] == "reasoning" and "id" not in after:
            return "reasoning lacks the item after it"
    return None


def sdk_differences(body):
    """The fields that the SDK's type does not know. Raises if it refuses the request."""
    return [*_lost(body, _request_type().validate_python(body))]


@cache
def _request_type():
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
    from pydantic import TypeAdapter

    return TypeAdapter(ResponseCreateParamsStreaming)


def _lost(sent, kept):
    """The SDK's iterables are validated only as they are read."""
    if isinstance(sent, dict):
        for key, value in sent.items():
            yield from _lost(value, kept[key]) if key in kept else [key]
    elif isinstance(sent, list):
        for pair in zip(sent, kept, strict=True):
            yield from _lost(*pair)
