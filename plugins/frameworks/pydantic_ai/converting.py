"""A session's messages as Pydantic AI's."""

from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic_ai import messages as theirs

from greenroom.actors import Message

_OUTCOMES: dict[str, Literal["success", "denied"]] = {"ok": "success", "denied": "denied"}


def user_content(message: Message) -> str | list[theirs.UserContent]:
    if not (files := _files(message)):
        return message.text
    return [message.text, *files] if message.text else [*files]


def converted(messages: Sequence[Message]) -> list[theirs.ModelMessage]:
    """Reasoning is left out, since a provider takes back only what it has signed."""
    made: list[theirs.ModelMessage] = []
    for message in messages:
        if message.role == "assistant":
            if parts := [*_response_parts(message)]:
                made.append(theirs.ModelResponse(parts))
        elif made and isinstance(last := made[-1], theirs.ModelRequest):
            last.parts = [*last.parts, _request_part(message)]
        else:
            made.append(theirs.ModelRequest([_request_part(message)]))
    return made


def _response_parts(message: Message) -> Iterator[theirs.ModelResponsePart]:
    if message.text:
        yield theirs.TextPart(message.text)
    for call in message.tool_calls:
        yield theirs.ToolCallPart(call.name, dict(call.arguments), call.id)


def _request_part(message: Message) -> theirs.ModelRequestPart:
    if result := message.result:
        content = [result.text, *files] if (files := _files(message)) else result.text
        outcome = _OUTCOMES.get(result.outcome)
        return theirs.ToolReturnPart(
            result.name, content, result.call_id, outcome=outcome or "failed"
        )
    if message.role == "system":
        return theirs.SystemPromptPart(message.text)
    return theirs.UserPromptPart(user_content(message))


def _files(message: Message) -> list[theirs.BinaryContent]:
    return [
        *(theirs.BinaryImage(each.data, media_type=each.media_type) for each in message.images),
        *(theirs.BinaryContent(pdf.data, media_type=pdf.media_type) for pdf in message.documents),
    ]
