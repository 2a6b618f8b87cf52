"""The session's messages as LangChain's, and a graph's values as JSON for people to read."""

from collections.abc import Iterable
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)
from pydantic_core import to_jsonable_python

from greenroom.actors import Document, Image, Message


def converted(messages: Iterable[Message]) -> list[BaseMessage]:
    """Each keeps its id, so that a replay gives the graph the same ones."""
    return [
        _converted(message)
        for message in messages
        if message.role != "assistant" or message.text or message.tool_calls
    ]


def plain(value: Any) -> Any:
    """What JSON cannot hold is shown as text."""
    return to_jsonable_python(value, fallback=str, bytes_mode="base64", inf_nan_mode="strings")


def _converted(message: Message) -> BaseMessage:
    id = message.id or None
    if result := message.result:
        status = "success" if result.outcome == "ok" else "error"
        return ToolMessage(
            _content(message), id=id, tool_call_id=result.call_id, name=result.name, status=status
        )
    if message.role == "assistant":
        calls = [
            {"name": it.name, "args": plain(it.arguments), "id": it.id} for it in message.tool_calls
        ]
        return AIMessage(message.text, id=id, tool_calls=calls)
    return (SystemMessage if message.role == "system" else HumanMessage)(_content(message), id=id)


def _content(message: Message) -> Any:
    files = [{"type": "image"} | _inline(image) for image in message.images] + [
        {"type": "file", "filename": pdf.name or "document.pdf"} | _inline(pdf)
        for pdf in message.documents
    ]
    if not files:
        return message.text
    return [{"type": "text", "text": message.text}, *files] if message.text else files


def _inline(file: Image | Document) -> dict[str, str]:
    return {"base64": file.base64(), "mime_type": file.media_type}
