"""A graph's values as JSON, and back.

What JSON lacks is an object with a tag under "$". A message is stored once, in a table, and a list
of messages is ranges of that table. So a conversation costs nothing more when a subgraph, a `Send`
or a handoff has it too. Decoding imports nothing and runs no code that the data names.
"""

import math
from base64 import b64decode, b64encode
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Send
from msgspec import json

from greenroom.kernel import well_formed

from . import records

_STRICT = JsonPlusSerializer(allowed_msgpack_modules=None)
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_BLANKS = (HumanMessage(""), AIMessage(""), SystemMessage(""), ToolMessage("", tool_call_id=""))
_KINDS: dict[str, type[BaseMessage]] = {blank.type: type(blank) for blank in _BLANKS}
_DEFAULTS: dict[type, dict[str, Any]] = {type(blank): vars(blank) for blank in _BLANKS}
_AS_THEY_ARE = frozenset({str, int, bool, type(None)})


class Codec:
    """Serves one turn of one session."""

    def __init__(self, table: list[Any]) -> None:
        self.table = list(table)
        self._inherited = len(table)
        self._kept: list[BaseMessage] = []  # so that no other object takes the id() of one
        self._by_object: dict[int, int] = {}
        self._by_id: dict[str | None, int] = {}
        self._texts: dict[int, bytes | None] = {}
        self._field_names = {kind: set(fields) for kind, fields in _DEFAULTS.items()}

    def extend(self, table: list[Any]) -> None:
        """Take the messages that this turn had added before it was cut off."""
        self.table += table[len(self.table) :]

    def release(self) -> None:
        """Free the decoded messages now. The garbage collector would take far longer over them."""
        self._by_object, self._by_id, self._texts, self._kept = {}, {}, {}, []

    def is_inherited(self, message: BaseMessage) -> bool:
        """Whether an earlier turn stored it."""
        place = self._place_of(message)
        return place is not None and place < self._inherited

    def encode(self, value: Any, adding: bool = False) -> Any:
        """Without `adding`, it refers only to earlier turns' messages, which any replay has.

        Raises:
            TypeError: It holds something that cannot be stored.
        """
        kind = type(value)
        if kind is str:
            if value.isascii() or well_formed(value) == value:
                return value
            return {"$": "text", "is": b64encode(value.encode(errors="surrogatepass")).decode()}
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if value.bit_length() < 64 else {"$": "int", "is": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"$": "float", "is": str(value)}
        if isinstance(value, dict):
            if "$" not in value and all(type(key) is str for key in value):
                return {key: self.encode(each, adding) for key, each in value.items()}
            return {"$": "dict", "is": [self.encode([*pair], adding) for pair in value.items()]}
        if isinstance(value, list):
            if value and all(isinstance(each, BaseMessage) for each in value):
                return {"$": "messages", "is": self._ranges(value, adding)}
            return [self.encode(each, adding) for each in value]
        if isinstance(value, BaseMessage):
            return {"$": "message", "is": self._ranges([value], adding)}
        if kind in _COLLECTIONS.values():
            return {"$": kind.__name__, "is": self.encode(list(value), adding)}
        if kind is Send:
            parts = [value.node, value.arg, getattr(value, "timeout", None)]
            return {"$": "send", "is": self.encode(parts, adding)}
        if records.is_record(kind):
            return self._record(value, adding)
        try:
            form, data = _STRICT.dumps_typed(value)
        except TypeError:
            raise TypeError(f"a value of type {kind.__qualname__} cannot be stored") from None
        return {"$": "packed", "as": form, "is": b64encode(data).decode()}

    def decode(self, data: Any) -> Any:
        """A new value, which shares nothing that can change with `data`."""
        if type(data) is list:
            return [self.decode(each) for each in data]
        if type(data) is not dict:
            return data
        if "$" not in data:
            return {
                key: each if type(each) in _AS_THEY_ARE else self.decode(each)
                for key, each in data.items()
            }
        tag, content = data["$"], data["is"]
        match tag:
            case "messages":
                return self._messages(content)
            case "message":
                return self._messages(content)[0]
            case "record":
                return records.rebuilt(data["of"], self.decode(content))
            case "dict":
                return dict(self.decode(content))
            case "send":
                node, argument, timeout = self.decode(content)
                return Send(node, argument, timeout=timeout)
            case "text":
                return b64decode(content).decode(errors="surrogatepass")
            case "int":
                return int(content, 16)
            case "float":
                return float(content)
            case "packed" if data["as"] in ("msgpack", "bytes", "bytearray"):
                return _STRICT.loads_typed((data["as"], b64decode(content)))
        if tag not in _COLLECTIONS:
            raise ValueError(f"the stored state has a value of the unknown kind {tag!r}")
        return _COLLECTIONS[tag](self.decode(content))

    def _record(self, value: Any, adding: bool) -> dict[str, Any]:
        name, fields = records.taken_apart(value)
        return {"$": "record", "of": name, "is": self.encode(fields, adding)}

    def _ranges(self, messages: list[BaseMessage], adding: bool) -> list[Any]:
        """Each item is `[start, end]` in the table, or a message that is not in it."""
        ranges: list[Any] = []
        for message in messages:
            place = self._place_of(message)
            if not adding and (place is None or place >= self._inherited):
                ranges.append(self._entry(message))
                continue
            if place is None:
                place = self._add(message)
            if ranges and type(ranges[-1]) is list and ranges[-1][1] == place:
                ranges[-1][1] += 1
            else:
                ranges.append([place, place + 1])
        return ranges

    def _place_of(self, message: BaseMessage) -> int | None:
        place = self._by_object.get(id(message))
        if place is None and (place := self._by_id.get(message.id)) is None:
            return None
        # A node may have changed it in place. The first test is quick, and enough for plain JSON.
        try:
            is_same = json.encode(message.__dict__) == self._texts.get(place)
        except (TypeError, ValueError):
            is_same = False
        if is_same and not message.__pydantic_extra__:
            return place
        return place if self._entry(message) == self.table[place] else None

    def _add(self, message: BaseMessage) -> int:
        self.table.append(entry := self._entry(message))
        self._remember(message, len(self.table) - 1, _plain_text(entry))
        return len(self.table) - 1

    def _remember(self, message: BaseMessage, place: int, text: bytes | None) -> None:
        self._kept.append(message)
        self._by_object[id(message)] = self._by_id[message.id] = place
        self._texts[place] = text

    def _entry(self, message: BaseMessage) -> dict[str, Any]:
        defaults = _DEFAULTS.get(type(message))
        if defaults is None or message.__pydantic_extra__:
            return self._record(message, False)
        fields = vars(message).items()
        given = {name: self.encode(value) for name, value in fields if value != defaults.get(name)}
        return given | {"type": message.type}

    def _messages(self, ranges: list[Any]) -> list[BaseMessage]:
        messages = []
        for item in ranges:
            if type(item) is dict:
                messages.append(self._message(item, None))
                continue
            for place in range(*item):
                text = _plain_text(entry := self.table[place])
                messages.append(message := self._message(entry, text))
                if text or isinstance(message, BaseMessage):  # or else its class is gone
                    self._remember(message, place, text)
        return messages

    def _message(self, entry: dict[str, Any], text: bytes | None) -> Any:
        if "$" in entry:
            return self.decode(entry)
        kind = _KINDS[entry["type"]]
        fields = json.decode(text) if text else self.decode(_DEFAULTS[kind] | entry)
        return records.model_with(kind, fields, self._field_names[kind], {})


def _plain_text(entry: dict[str, Any]) -> bytes | None:
    """All the fields of a message as JSON, if none needs a tag. It is quick to copy and compare."""
    if "$" in entry:
        return None
    text = json.encode(_DEFAULTS[_KINDS[entry["type"]]] | entry)
    return None if b'"$"' in text else text
