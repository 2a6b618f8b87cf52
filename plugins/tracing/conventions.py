"""Span names and attributes, by OpenTelemetry's conventions for generative AI.

Those are not yet stable, and their Python package has deprecated its constants, so the names are
written out here and nowhere else. Only `input_of` and `output_of` give content.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from greenroom.actors import (
    Document,
    Image,
    ModelReply,
    ModelRequest,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    tracing,
)
from greenroom.actors.events import InputAccepted
from greenroom.bus.tenancy import tenant_of

from ..loops.workflows import WorkflowLoop

Attributes = dict[str, Any]


def describe(work: tracing.Work) -> tuple[str, Attributes]:
    """A span's name, and the attributes that are known at its start."""
    name, given = work.name, work.input
    operation: str | None
    own: Attributes
    if isinstance(given, ModelRequest):
        provider, _, model = name.partition(":")
        operation, name, sampling = "chat", model or provider, given.sampling
        own = {
            "gen_ai.provider.name": provider,
            "gen_ai.request.model": name,
            "gen_ai.request.max_tokens": sampling.max_tokens,
            "gen_ai.request.temperature": sampling.temperature,
            "gen_ai.request.top_p": sampling.top_p,
            "gen_ai.request.seed": sampling.seed,
            "gen_ai.output.type": "json" if given.output_schema else None,
        }
    elif isinstance(given, ToolCall):
        operation = "execute_tool"
        own = {
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.id": given.id,
            "gen_ai.tool.type": "function",
        }
    elif work.kind == "step":  # the conventions have no such operation
        operation, own = None, {"greenroom.step.name": name}
    elif work.agent and isinstance(work.agent.loop, WorkflowLoop):
        operation, own = "invoke_workflow", {"gen_ai.workflow.name": name}
    else:
        operation, own = "invoke_agent", {"gen_ai.agent.name": name}
    shared = {
        "gen_ai.operation.name": operation,
        "gen_ai.conversation.id": work.place.session_id,  # as stored, so unique among tenants
        "greenroom.tenant": tenant_of(work.place.session_id),
        "greenroom.turn.id": work.place.turn_id,
    }
    return f"{operation or 'step'} {name}", _known(shared | own)


def outcome_of(ended: tracing.Ended) -> Attributes:
    attributes: Attributes = {"greenroom.outcome": ended.outcome, "error.type": ended.error_type}
    if isinstance(reply := ended.output, ModelReply) and reply.parts:  # a hosted reply has none
        attributes["gen_ai.response.finish_reasons"] = [_finish_reason(reply)]
    if usage := ended.usage:
        attributes |= {
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.output_tokens": usage.completion_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens or None,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens or None,
            "greenroom.usage.cost": usage.cost,
        }
    return _known(attributes)


def input_of(work: tracing.Work) -> Attributes:
    match work.input:
        case InputAccepted(text=text, images=images, documents=documents):
            given = _message("user", [Text(text), *images, *documents])
            return {"gen_ai.input.messages": _json([given])}
        case ModelRequest(instructions=instructions, messages=messages):
            sent = [_message(message.role, message.parts) for message in messages]
            system = _json([*_parts([Text(instructions)])]) if instructions else None
            return _known(
                {"gen_ai.input.messages": _json(sent), "gen_ai.system_instructions": system}
            )
        case ToolCall(arguments=arguments):
            return {"gen_ai.tool.call.arguments": _json(arguments)}
    return {}


def output_of(kind: str, ended: tracing.Ended) -> Attributes:
    if not (output := ended.output):
        return {}
    if kind == "call":
        return {"gen_ai.tool.call.result": output}
    reply = ModelReply([Text(output)]) if isinstance(output, str) else output
    message = _message("assistant", reply.parts) | {"finish_reason": _finish_reason(reply)}
    return {"gen_ai.output.messages": _json([message])} if reply.parts else {}


def _finish_reason(reply: ModelReply) -> str:
    if reply.truncated:
        return "length"
    return "tool_call" if any(isinstance(part, ToolCall) for part in reply.parts) else "stop"


def _message(role: str, parts: Iterable[Part]) -> dict[str, Any]:
    return {"role": role, "parts": [*_parts(parts)]}


def _parts(parts: Iterable[Part]) -> Iterator[dict[str, Any]]:
    for part in parts:
        match part:
            case Text(text):
                yield {"type": "text", "content": text}
            case Reasoning(text):
                yield {"type": "reasoning", "content": text}
            case ToolCall(name, arguments, id):
                yield {"type": "tool_call", "id": id or None, "name": name, "arguments": arguments}
            case ToolResult(call_id=id, text=text):
                yield {"type": "tool_call_response", "id": id, "response": text}
            case Image(media_type=media_type):  # its bytes would swamp an exporter
                yield {"type": "image", "mime_type": media_type}
            case Document(media_type=media_type, name=name):
                yield {"type": "document", "mime_type": media_type, "name": name}


def _known(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
