"""The SDK's input list, stored as one entry a turn: the last agent's name, and the new items."""

from typing import Any

import msgspec

from greenroom.actors import Document, Image, Message, TurnFailed
from greenroom.bus.copying import isolated

from ..turn import HostedTurn
from .guardrails import without_blocked
from .internals import FAKE_ID
from .values import jsonable

Item = dict[str, Any]


class _Entry(msgspec.Struct):
    agent: str
    items: list[Item]


class History:
    def __init__(self, turn: HostedTurn) -> None:
        try:
            entries = msgspec.convert(turn.saved, list[_Entry])
        except msgspec.ValidationError as error:
            raise TurnFailed(f"the session's saved history is damaged: {error}") from None
        self.agent = entries[-1].agent if entries else None
        self._past = [item for entry in entries for item in entry.items]
        messages = [*without_blocked(turn.unsaved), turn.input]
        self._new = [item for message in messages for item in _items(message)]

    def input(self) -> list[Any]:
        """A copy, since a filter may change the items in place."""
        items: list[Any] = isolated(self._past + self._new)
        return items

    def entry(self, agent: str, items: list[Any]) -> tuple[Any, bool]:
        """The entry for a run that ended with `items`, and whether it replaces the earlier ones."""
        replaces = items[: len(self._past)] != self._past
        new = jsonable(items if replaces else items[len(self._past) :])
        if new and not any(item.get("type") == "reasoning" for item in new):
            new[-1] = _shortened(new[-1])
        return {"agent": agent, "items": new}, replaces


def _shortened(item: Item) -> Item:
    """A plain answer from Chat Completions, without the fields that are never sent back."""
    match item:
        case {"type": "message", "content": [{"type": "output_text", "text": text} as part]}:
            plain = item.get("provider_data", {}).keys() <= {"model", "response_id"}
            if plain and item.get("id") == FAKE_ID and not part.get("annotations"):
                return {"role": "assistant", "content": text}
    return item


def _items(message: Message) -> list[Item]:
    content: Any = message.text
    if message.role != "assistant" and (message.images or message.documents):
        text = [{"type": "input_text", "text": content}] if content else []
        content = [*text, *map(_image, message.images), *map(_pdf, message.documents)]
    if message.role == "tool":
        return [{"type": "function_call_output", "call_id": message.call_id, "output": content}]
    items = [{"role": message.role, "content": content}]
    if message.role == "assistant" and not content:
        items = []
    for call in message.tool_calls:
        arguments = msgspec.json.encode(call.arguments).decode()
        items.append(
            {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments}
        )
    return items


def _image(image: Image) -> Item:
    url = f"data:{image.media_type};base64,{image.base64()}"
    return {"type": "input_image", "image_url": url, "detail": "auto"}


def _pdf(pdf: Document) -> Item:
    url = f"data:{pdf.media_type};base64,{pdf.base64()}"
    return {"type": "input_file", "file_data": url, "filename": pdf.name or "document.pdf"}
