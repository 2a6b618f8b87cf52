"""Requests for Anthropic's Messages API."""

from collections.abc import Mapping, Sequence
from itertools import islice

from msgspec import structs

from greenroom.actors import (
    Document,
    Image,
    Message,
    ModelRequest,
    ModelStream,
    Part,
    ProviderBlock,
    Reasoning,
    Sampling,
    Text,
    ToolCall,
)

from . import attachments, history, schemas
from .anthropic_reader import AnthropicReader
from .endpoint import Endpoint
from .remote import Json, Quirk, RemoteModel, effort, without_none

NO_BUDGET = Quirk(r"thinking\.type\.enabled")
ALWAYS_THINKS = Quirk(r"thinking\.type\.disabled|between_tools")
NO_FORCED_TOOL = Quirk(r"tool_choice", permanent=False)
# Signed thinking is bound to all that came before it, so trimming or new instructions void it.
# Newer models can be asked to skip only the void blocks; for others all thinking is left out.
BOUND_THINKING = Quirk(r"bound to a different conversation|prefix_mismatch_behavior")
NO_BINDING = Quirk(r"block_binding.*(not permitted|unknown|unrecogni[sz]ed)|thinking-binding-contr")
STALE_THINKING = Quirk(
    r"signature.*thinking|thinking.*(cannot be modified|invalid)", permanent=False
)
# A tool loop that began without thinking, as under another model, must end without it.
LOOP_WITHOUT_THINKING = Quirk(
    r"expected .thinking. or|must start with a thinking block", permanent=False
)
NO_FORMAT = Quirk(r"output_config|output.format|grammar|schema is too", permanent=False)

_MAX_TOKENS = 32_000  # the API requires a limit, and Anthropic's own models allow this one
_LOWER_LIMITS = {Quirk(r"max_tokens"): limit for limit in (64_000, 32_000, 16_384, 8192, 4096)}
"""What to try in turn, when a model refuses our own limit."""
_BINDING = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
_BINDING_BETA = {"anthropic-beta": "thinking-binding-controls-2026-08-01"}
_LEAST_BUDGET = 1024
_CACHED = {"cache_control": {"type": "ephemeral"}}
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_MOST_IMAGE_BYTES = (5 << 20) * 3 // 4  # the limit is on the base64
_LONGEST_TITLE = 500


class AnthropicModel(RemoteModel):
    path = "/v1/messages"
    headers = {"anthropic-version": "2023-06-01"}
    takes_pdfs = True
    quirks = (
        NO_BUDGET,
        ALWAYS_THINKS,
        NO_FORCED_TOOL,
        LOOP_WITHOUT_THINKING,
        BOUND_THINKING,
        NO_BINDING,
        STALE_THINKING,
        NO_FORMAT,
        *_LOWER_LIMITS,
    )

    def __init__(self, model: str, endpoint: Endpoint, *, cache: bool) -> None:
        super().__init__(model, endpoint)
        self._cache = cache

    def reader(self, stream: ModelStream) -> AnthropicReader:
        return AnthropicReader(stream, self._endpoint.settings.max_reply_bytes)

    def headers_for(self, quirks: frozenset[Quirk]) -> Mapping[str, str]:
        return {**self.headers, **_BINDING_BETA} if _binds(quirks) else self.headers

    def body(self, request: ModelRequest, quirks: frozenset[Quirk]) -> Json:
        request = _acceptable(request, quirks)
        sampling = request.sampling
        recent = _start_of_last_two_rounds(request.messages)
        earlier = self._endpoint.histories.encode(request.messages[:recent], _turns, self.name)
        turns = _turns(request.messages[recent:])
        system = _text(request.instructions)
        if self._cache:
            # The last turn but one is where the previous request left its cache entry.
            user_turns = [turn["content"] for turn in turns if turn["role"] == "user"]
            for blocks in filter(None, [system, *user_turns[-2:]]):
                blocks[-1] |= _CACHED
        thinking, output = (
            (None, {}) if LOOP_WITHOUT_THINKING in quirks else _thinking(sampling, quirks)
        )
        if _binds(quirks) and not _thinking_is_off(sampling, quirks):
            thinking = (thinking or {"type": "adaptive"}) | _BINDING
        schema = request.output_schema and schemas.strict(request.output_schema)
        # Other servers enforce a format on every token, which leaves no way to call a tool.
        if schema and (self._endpoint.hosted or not request.tools) and NO_FORMAT not in quirks:
            output["format"] = {"type": "json_schema", "schema": schema}
        tools = [
            {
                "name": tool.name,
                "description": tool.description,
                "input_schema": {"type": "object"} | tool.parameters,
            }
            for tool in map(schemas.accepted_schema, request.tools)
        ]
        return without_none(
            model=self._model,
            stream=True,
            max_tokens=sampling.max_tokens or _max_tokens(sampling.thinking or 0, quirks),
            system=system or None,
            messages=[*earlier, *turns],
            tools=tools or None,
            tool_choice=_tool_choice(request.tool_choice) if tools else None,
            thinking=thinking,
            output_config=output or None,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            stop_sequences=list(sampling.stop) or None,
        )


def _acceptable(request: ModelRequest, quirks: frozenset[Quirk]) -> ModelRequest:
    if NO_FORCED_TOOL in quirks and request.tool_choice != "none":
        request = history.tool_choice_in_prompt(request)
    messages = request.messages
    # The server can be asked to skip void thinking only while thinking is on.
    may_be_void = BOUND_THINKING in quirks and _thinking_is_off(request.sampling, quirks)
    if may_be_void or quirks & {STALE_THINKING, LOOP_WITHOUT_THINKING}:
        messages = history.without_reasoning(messages)
    if not (request.tools or request.sampling.extra.get("tools")):
        messages = history.tools_as_text(messages)
    return history.alternating(
        history.schema_in_prompt(structs.replace(request, messages=messages))
    )


def _max_tokens(budget: int, quirks: frozenset[Quirk]) -> int:
    lower = [limit for quirk, limit in _LOWER_LIMITS.items() if quirk in quirks and limit > budget]
    return min([max(_MAX_TOKENS, budget + 8192), *lower])


def _binds(quirks: frozenset[Quirk]) -> bool:
    return BOUND_THINKING in quirks and NO_BINDING not in quirks


def _thinking_is_off(sampling: Sampling, quirks: frozenset[Quirk]) -> bool:
    if "thinking" in sampling.extra:
        return bool(sampling.extra["thinking"] == {"type": "disabled"})
    return LOOP_WITHOUT_THINKING in quirks or (
        sampling.thinking == 0 and ALWAYS_THINKS not in quirks
    )


def _thinking(sampling: Sampling, quirks: frozenset[Quirk]) -> tuple[Json | None, Json]:
    """The `thinking` field, and what belongs with it in `output_config`."""
    budget = sampling.thinking
    if budget is None or "thinking" in sampling.extra:
        return None, {}
    if budget == 0:
        return (None, {"effort": "low"}) if ALWAYS_THINKS in quirks else ({"type": "disabled"}, {})
    if NO_BUDGET in quirks:
        return {"type": "adaptive", "display": "summarized"}, {"effort": effort(budget)}
    return {"type": "enabled", "budget_tokens": max(_LEAST_BUDGET, budget)}, {}


def _tool_choice(choice: str) -> Json | None:
    if choice == "auto":
        return None
    kind = {"none": "none", "required": "any"}.get(choice)
    return {"type": kind} if kind else {"type": "tool", "name": choice}


def _start_of_last_two_rounds(messages: Sequence[Message]) -> int:
    """Where the assistant's last message but one is. Two user turns follow it."""
    answers = (at for at in reversed(range(len(messages))) if messages[at].role == "assistant")
    return next(islice(answers, 1, None), 0)


def _turns(messages: Sequence[Message]) -> list[Json]:
    """Tool results, and what the user says after them, make one user turn."""
    turns: list[Json] = []
    # A result that is marked as an error may hold only text.
    for message in history.files_after_results(messages, only_failed=True):
        role = "assistant" if message.role == "assistant" else "user"
        if result := message.result:
            content = _text(message.text)
            if result.outcome == "ok":
                content += map(_file, attachments.files_of(message))
            block = without_none(
                type="tool_result",
                tool_use_id=history.call_id(result.call_id),
                content=content or _text("(no output)"),
                is_error=result.outcome != "ok" or None,
            )
            blocks = [block]
        else:
            blocks = [block for part in message.parts for block in _blocks(part, role)]
            while blocks and blocks[-1].get("type") in ("thinking", "redacted_thinking"):
                blocks.pop()  # the API refuses a turn that ends in a thinking block
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        else:
            turns.append({"role": role, "content": blocks or _text("(empty)")})
    return turns


def _blocks(part: Part, role: str) -> list[Json]:
    match part:
        case Text(text):
            return _text(text)
        case Image() | Document() if role == "user":
            return [_file(part)]
        case ToolCall(name, arguments, own_id):
            name, call_id = history.tool_name(name), history.call_id(own_id)
            return [{"type": "tool_use", "id": call_id, "name": name, "input": arguments}]
        case Reasoning(text, {"signature": signature}):
            return [{"type": "thinking", "thinking": text, "signature": signature}]
        case Reasoning(_, {"redacted": data}):
            return [{"type": "redacted_thinking", "data": data}]
        case ProviderBlock(data):
            return [dict(data)]
    return []


def _text(text: str) -> list[Json]:
    """The API refuses a blank block."""
    return [{"type": "text", "text": text}] if text.strip() else []


def _file(file: attachments.File) -> Json:
    if isinstance(file, Image) and (
        file.media_type not in _IMAGE_TYPES or len(file.data) > _MOST_IMAGE_BYTES
    ):
        return {"type": "text", "text": attachments.note(file)}
    source = {"type": "base64", "media_type": file.media_type, "data": file.base64()}
    if isinstance(file, Image):
        return {"type": "image", "source": source}
    return without_none(type="document", source=source, title=file.name[:_LONGEST_TITLE] or None)
