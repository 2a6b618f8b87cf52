"""Chat Completions requests, for OpenAI and the many servers that speak its format."""

from collections.abc import Sequence
from functools import partial

from msgspec import structs

from greenroom.actors import (
    Document,
    Image,
    Message,
    ModelRequest,
    ModelStream,
    Reasoning,
    Text,
    ToolCall,
    ToolSpec,
)

from . import history, schemas
from .attachments import File, files_of
from .calls import write_json
from .history_cache import HistoryCache
from .openai_reader import OpenAIReader
from .remote import Json, Quirk, RemoteModel, effort, without_none

NEW_TOKEN_LIMIT = Quirk(r"max_completion_tokens")
NO_STREAM_OPTIONS = Quirk(r"stream_options")
TOOLS_OR_EFFORT = Quirk(r"tools with reasoning_effort are not supported")
NO_EFFORT = Quirk(r"reasoning_effort")
REASONING_EVERYWHERE = Quirk(r"reasoning_content.*(passed back|missing)|missing.*reasoning_content")
NO_REASONING = Quirk(r"reasoning(_content|_details)?\b|thought.signature", permanent=False)
SIGNED_CALLS = Quirk(r"missing a .?thought_signature")
SHORT_IDS = Quirk(r"call id.*length (of )?9")
STRICT_ROLES = Quirk(r"must alternate|unexpected role|expected last role|system message must be")
NO_FORMAT = Quirk(r"response_format|json_schema", permanent=False)

# What Google documents as the signature for a call that its model did not write.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class OpenAIModel(RemoteModel):
    path = "/chat/completions"
    takes_pdfs = True
    quirks = (
        NEW_TOKEN_LIMIT,
        NO_STREAM_OPTIONS,
        TOOLS_OR_EFFORT,
        NO_EFFORT,
        REASONING_EVERYWHERE,
        SIGNED_CALLS,
        NO_REASONING,
        SHORT_IDS,
        STRICT_ROLES,
        NO_FORMAT,
    )

    def reader(self, stream: ModelStream) -> OpenAIReader:
        return OpenAIReader(stream, self._endpoint.settings.max_reply_bytes)

    def body(self, request: ModelRequest, quirks: frozenset[Quirk]) -> Json:
        sampling, hosted = request.sampling, self._endpoint.hosted
        body = without_none(
            model=self._model,
            messages=_messages(
                history.schema_in_prompt(request), quirks, self._endpoint.histories, self.name
            ),
            stream=True,
            stream_options=None if NO_STREAM_OPTIONS in quirks else {"include_usage": True},
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            stop=list(sampling.stop) or None,
            seed=sampling.seed,
        )
        if sampling.max_tokens is not None:
            # Other servers tend to ignore the new name, and then nothing limits the answer.
            new = hosted or NEW_TOKEN_LIMIT in quirks
            body["max_completion_tokens" if new else "max_tokens"] = sampling.max_tokens
        if sampling.thinking:
            body["reasoning_effort"] = effort(sampling.thinking)
        elif (sampling.thinking == 0 and NO_EFFORT not in quirks) or (
            request.tools and TOOLS_OR_EFFORT in quirks
        ):
            body["reasoning_effort"] = "none"
        if request.tools:
            body["tools"] = [function(tool) for tool in request.tools]
            if (choice := request.tool_choice) in ("none", "required"):
                body["tool_choice"] = choice
            elif choice != "auto":
                body["tool_choice"] = {"type": "function", "function": {"name": choice}}
        if NO_FORMAT not in quirks and (spec := format_of(request, hosted)):
            body["response_format"] = {"type": "json_schema", "json_schema": spec}
        return body


def function(tool: ToolSpec) -> Json:
    tool = schemas.accepted_schema(tool)
    parameters = {"type": "object", "properties": {}} | tool.parameters
    spec = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": spec}


def format_of(request: ModelRequest, hosted: bool) -> Json | None:
    """The output schema, if the server is to enforce it."""
    # Other servers enforce a format on every token, which leaves no way to call a tool.
    enforce = hosted or not request.tools or request.tool_choice == "none"
    if (schema := request.output_schema) is None or not enforce:
        return None
    strict = schemas.strict(schema)
    return {"name": "answer", "schema": strict or schemas.inlined(schema), "strict": bool(strict)}


def data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{file.base64()}"


def pdf(document: Document) -> Json:
    """The server requires a name, and may go by its ending."""
    name = document.name or "document"
    name += "" if name.lower().endswith(".pdf") else ".pdf"
    return {"filename": name, "file_data": data_url(document)}


def _messages(
    request: ModelRequest, quirks: frozenset[Quirk], cache: HistoryCache, model: str
) -> list[object]:
    if NO_REASONING in quirks:
        request = structs.replace(request, messages=history.without_reasoning(request.messages))
    if STRICT_ROLES in quirks:
        moved = history.files_after_results(request.messages)
        request = history.alternating(structs.replace(request, messages=moved))
    system = [{"role": "system", "content": request.instructions}] if request.instructions else []
    return [*system, *cache.encode(request.messages, partial(_wire, quirks=quirks), model, quirks)]


def _wire(messages: Sequence[Message], quirks: frozenset[Quirk]) -> list[Json]:
    if not (strict := STRICT_ROLES in quirks):
        messages = history.files_after_results(messages)
    wire: list[Json] = []
    for message in messages:
        if message.role == "assistant":
            wire.append(_assistant(message, quirks))
        elif result := message.result:
            call_id = history.call_id(result.call_id, short=SHORT_IDS in quirks)
            wire.append({"role": "tool", "tool_call_id": call_id, "content": message.text})
        else:
            if strict and wire and wire[-1]["role"] == "tool":
                wire.append(_assistant(history.text_message("assistant", "(Noted.)"), quirks))
            wire.append({"role": message.role, "content": _content(message)})
    return wire


def _content(message: Message) -> str | list[Json]:
    if message.role != "user" or not files_of(message):
        return message.text
    content: list[Json] = []
    for part in message.parts:
        if isinstance(part, Image):
            content.append({"type": "image_url", "image_url": {"url": data_url(part)}})
        elif isinstance(part, Document):
            content.append({"type": "file", "file": pdf(part)})
        elif isinstance(part, Text) and part.text.strip():
            content.append({"type": "text", "text": part.text})
    return content


def _assistant(message: Message, quirks: frozenset[Quirk]) -> Json:
    wire: Json = {"role": "assistant", "content": message.text}
    if REASONING_EVERYWHERE in quirks:
        wire["reasoning_content"] = " "
    for part in message.parts:
        if isinstance(part, ToolCall):
            wire.setdefault("tool_calls", []).append(_call(part, quirks))
        elif isinstance(part, Reasoning):
            # Reasoning goes back in the field that it came in.
            match part.provider_data:
                case {"details": details}:
                    wire["reasoning_details"] = details
                case {"field": "content"}:
                    thought = {
                        "type": "thinking",
                        "thinking": [{"type": "text", "text": part.text}],
                    }
                    words = [{"type": "text", "text": message.text}] if message.text else []
                    wire["content"] = [thought, *words]
                case {"field": "reasoning" | "reasoning_content" as field}:
                    wire[field] = part.text
    return wire


def _call(call: ToolCall, quirks: frozenset[Quirk]) -> Json:
    # Never the malformed text: servers parse these arguments, and would refuse every later request.
    arguments = write_json(call.arguments).decode()
    signature = None if NO_REASONING in quirks else call.provider_data.get("extra_content")
    return without_none(
        id=history.call_id(call.id, short=SHORT_IDS in quirks),
        type="function",
        function={"name": history.tool_name(call.name), "arguments": arguments},
        extra_content=signature or (_UNSIGNED if SIGNED_CALLS in quirks else None),
    )
