"""Makes a graph's input of what was sent, and the turn's answer of the graph's output."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages
from langgraph.channels import LastValue
from langgraph.constants import START
from langgraph.pregel import Pregel

from greenroom.actors import TurnFailed

from ..turn import HostedTurn
from .messages import converted, plain
from .saver import Saver

_USUAL_NAMES = {
    "input",
    "message",
    "prompt",
    "query",
    "question",
    "request",
    "task",
    "text",
    "topic",
}
_WHOLE_STATE = "__root__"


class Inputs:
    """What a graph takes."""

    def __init__(self, graph: Pregel[Any, Any, Any, Any]) -> None:
        self._fields: dict[str, Any] = {}
        self._takes_text = False
        if builder := getattr(graph, "builder", None):
            self._fields = dict(builder.schemas[builder.input_schema])
        elif START in graph.channels:  # an @entrypoint, which takes one value
            self._takes_text = _is_text(graph.channels[START])
        elif not isinstance(graph.input_channels, str):
            self._fields = {name: graph.channels[name] for name in graph.input_channels}
        self._fields.pop(_WHOLE_STATE, None)
        texts = [name for name, it in self._fields.items() if _is_text(it)]
        texts = texts if len(texts) == 1 else [name for name in texts if name in _USUAL_NAMES]
        self._text_field = texts[0] if len(texts) == 1 else None

    def make(self, turn: HostedTurn, saver: Saver) -> Any:
        """Raises `TurnFailed` if the graph has no place for what was sent."""
        text, has_messages = turn.input.text, "messages" in self._fields
        if turn.make_input:
            made = turn.make_input(text)
            if has_messages and turn.unsaved and isinstance(made, dict) and "messages" in made:
                own = made["messages"] if isinstance(made["messages"], list) else [made["messages"]]
                return made | {"messages": [*converted(turn.unsaved), *own]}
            return made
        if has_messages:
            is_replaced = isinstance(self._fields["messages"], LastValue)  # it has no reducer
            earlier = saver.value("messages") if is_replaced else None
            return {"messages": [*(earlier or ()), *converted([*turn.unsaved, turn.input])]}
        if turn.input.images or turn.input.documents:
            raise TurnFailed("the graph's input has no `messages`, so it takes no images or PDFs")
        if self._takes_text:
            return text
        with suppress(msgspec.DecodeError):
            value = msgspec.json.decode(text)
            if isinstance(value, dict) and value and value.keys() <= self._fields.keys():
                return value
            if isinstance(value, dict | list) and not self._fields:
                return value
        if self._text_field:
            return {self._text_field: text}
        if not self._fields:
            return text
        raise TurnFailed(
            "the graph's input has no `messages` and no one field for text; send a JSON object "
            f"with some of the keys {', '.join(self._fields)}, or give hosted() an input= function"
        )


def answer(output: Any, is_new: Callable[[BaseMessage], bool], is_structured: bool) -> Any:
    """The structured response, else the last reply of this turn, else the output as JSON."""
    if isinstance(output, AIMessage):
        return str(output.text)
    if not isinstance(output, dict):
        return plain(output)
    if is_structured and output.get("structured_response") is not None:
        return plain(output["structured_response"])
    messages = output["messages"] if isinstance(output.get("messages"), list) else []
    for message in reversed(messages):
        if not isinstance(message, BaseMessage):
            try:
                [message] = convert_to_messages([message])
            except (ValueError, NotImplementedError):
                return plain(output)  # the field is not a conversation
            if message.type == "human":
                break
        if not is_new(message):
            break
        is_direct = isinstance(message, ToolMessage) and message is messages[-1]
        if message.text and (isinstance(message, AIMessage) or is_direct):
            return str(message.text)
    return plain({name: value for name, value in output.items() if name != "messages"}) or None


def _is_text(channel: Any) -> bool:
    return getattr(channel, "UpdateType", None) in (str, str | None)
