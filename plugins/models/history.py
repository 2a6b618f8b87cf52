"""Reshapes a valid history, from whatever source, into the one that a given server accepts.

Where it can, a function passes on the same `Message` object, whose JSON may then be cached.
"""

import hashlib
import re
from collections.abc import Sequence

from msgspec import structs

from greenroom.actors import (
    Message,
    ModelRequest,
    Part,
    Reasoning,
    Role,
    Text,
    ToolCall,
    ToolResult,
)

from .attachments import File, files_of
from .calls import write_json

_CONTINUE = Message("user", (Text("(Continue.)"),))
_SAFE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_UNSAFE_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")


def seen_by(model: str, messages: Sequence[Message], known: int = 0) -> list[Message]:
    """Leave out what is private to other models, and assistant messages that say nothing.

    The first `known` messages are known to need no change.
    """
    seen = list(messages[:known])
    for message in messages[known:]:
        if message.role == "assistant":
            if not _says_something(message):
                continue
            if message.model != model and has_private_parts(message):
                message = public(message)
        seen.append(message)
    return seen or [_CONTINUE]


def _says_something(message: Message) -> bool:
    for part in message.parts:
        if type(part) is ToolCall or (type(part) is Text and part.text and not part.text.isspace()):
            return True
    return False


def has_private_parts(message: Message) -> bool:
    """Whether an assistant's message has what only its own model can take back."""
    return not all(map(_is_public, message.parts))


def public(message: Message) -> Message:
    """An assistant's message as any model can take it."""
    parts = [part for part in message.parts if isinstance(part, (Text, ToolCall))]
    return structs.replace(message, parts=tuple(map(_without_provider_data, parts)))


def _is_public(part: Part) -> bool:
    return isinstance(part, Text) or (isinstance(part, ToolCall) and not part.provider_data)


def _without_provider_data(part: Part) -> Part:
    return structs.replace(part, provider_data={}) if isinstance(part, ToolCall) else part


def without_reasoning(messages: Sequence[Message]) -> list[Message]:
    return [
        Message(message.role, tuple(p for p in message.parts if not isinstance(p, Reasoning)))
        for message in messages
    ]


def alternating(request: ModelRequest) -> ModelRequest:
    """For strict servers: no system messages, roles alternate, the user is first and last."""
    turns: list[Message] = []
    for message in request.messages:
        if message.role == "system":
            if not turns:
                request = add_instructions(request, message.text)
                continue
            message = text_message("user", f"<system>\n{message.text}\n</system>")
        if not turns and message.role == "assistant":
            turns.append(text_message("user", "(The conversation begins.)"))
        if turns and turns[-1].role == message.role != "tool":
            message = Message(message.role, (*turns.pop().parts, Text("\n\n"), *message.parts))
        turns.append(message)
    if not turns or turns[-1].role == "assistant":
        turns.append(_CONTINUE)
    return structs.replace(request, messages=turns)


def files_after_results(messages: Sequence[Message], *, only_failed: bool = False) -> list[Message]:
    """For tool results that can hold only text: show their images and PDFs in a user message."""
    moved: list[Message] = []
    shown: list[Part] = []
    for index, message in enumerate(messages, 1):
        moved.append(message)
        result = message.result if len(message.parts) > 1 else None
        if result and not (only_failed and result.outcome == "ok") and (files := files_of(message)):
            shown += [Text(f"From the tool {result.name}:"), *files]
        if shown and (index == len(messages) or messages[index].role != "tool"):
            moved.append(Message("user", tuple(shown)))
            shown = []
    return moved


def tools_as_text(messages: Sequence[Message]) -> list[Message]:
    """For requests that offer no native tools: write calls and results out as text."""
    worded = []
    for message in messages:
        if all(isinstance(part, Text | Reasoning | File) for part in message.parts):
            worded.append(message)
            continue
        parts: list[Part] = []
        for part in message.parts:
            if isinstance(part, ToolCall):
                call = write_json({"name": part.name, "arguments": part.arguments}).decode()
                gap = "\n" if parts and isinstance(parts[-1], Text) else ""
                parts.append(Text(f"{gap}<tool_call>\n{call}\n</tool_call>"))
            elif isinstance(part, Text | Reasoning | File):
                parts.append(part)
            elif isinstance(part, ToolResult):
                # A tool's output must not be able to close its own tag and speak as the user.
                text = part.text.replace("</tool_response", "<\\/tool_response")
                tag = f'<tool_response name="{tool_name(part.name)}">'
                parts.append(Text(f"{tag}\n{text}\n</tool_response>"))
        worded.append(Message("user" if message.role == "tool" else message.role, tuple(parts)))
    return worded


def add_instructions(request: ModelRequest, more: str) -> ModelRequest:
    both = "\n\n".join(filter(None, [request.instructions, more]))
    return structs.replace(request, instructions=both)


def schema_in_prompt(request: ModelRequest) -> ModelRequest:
    """Tell the model the output schema. A server that enforces one need not show it."""
    if request.output_schema is None:
        return request
    schema = write_json(request.output_schema).decode()
    return add_instructions(
        request, f"Your final answer must be only JSON that fits this schema:\n{schema}"
    )


def tool_choice_in_prompt(request: ModelRequest) -> ModelRequest:
    """For models without `tool_choice`: offer only the allowed tools, and say so in the prompt."""
    choice, tools = request.tool_choice, request.tools
    if choice == "none":
        tools = ()
    elif tools and choice == "required":
        request = add_instructions(request, "You must call a tool now.")
    elif tools and choice != "auto":
        tools = [tool for tool in tools if tool.name == choice]
        request = add_instructions(request, f"You must call the tool {choice} now.")
    return structs.replace(request, tools=tools, tool_choice="auto")


def text_message(role: Role, text: str) -> Message:
    return Message(role, (Text(text),))


def call_id(own: str, *, short: bool = False) -> str:
    """An id that the server accepts. It is deterministic, so that cached prompts still match."""
    if not short and _SAFE_ID.fullmatch(own):
        return own
    return hashlib.sha256(own.encode(errors="replace")).hexdigest()[: 9 if short else 32]


def tool_name(written: str) -> str:
    """Sanitise a name: a model can call one that its server rejects in later requests."""
    return _UNSAFE_IN_NAME.sub("_", written)[:64] or "unnamed"
