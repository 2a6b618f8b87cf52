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

from greenroom.kernel import well_formed

from . import records

_STRICT = JsonPlusSerializer(allowed_msgpack_modules=None)
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_BLANKS: dict[str, BaseMessage] = {
    blank.type: blank
    for blank in (
        HumanMessage(""),
        AIMessage(""),
        SystemMessage(""),
        ToolMessage("", tool_call_id=""),
    )
}
_DEFAULTS = {type(blank): vars(blank) for blank in _BLANKS.values()}
_AS_THEY_ARE = frozenset({str, int, bool, type(None)})


class Codec:
    """Serves one turn of one session."""

    def __init__(self, table: list[Any]) -> None:
        self.table = list(table)
        self._inherited = len(table)
        self._by_object: dict[int, tuple[BaseMessage, int]] = {}
        self._by_id: dict[str | None, int] = {}
        self._fields: dict[int, dict[str, Any]] = {}

    def extend(self, table: list[Any]) -> None:
        """Take the messages that this turn had added before it was cut off."""
        self.table += table[len(self.table) :]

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
        known = self._by_object.get(id(message))
        place = known[1] if known else self._by_id.get(message.id)
        if place is None:
            return None
        # A node may have changed it in place. The first test is quick, and enough for plain JSON.
        is_same = vars(message) == self._fields[place] and not message.__pydantic_extra__
        return place if is_same or self._entry(message) == self.table[place] else None

    def _add(self, message: BaseMessage) -> int:
        self.table.append(self._entry(message))
        self._remember(message, len(self.table) - 1)
        return len(self.table) - 1

    def _remember(self, message: BaseMessage, place: int) -> None:
        self._by_object[id(message)] = message, place
        self._by_id[message.id] = place
        self._fields[place] = _DEFAULTS.get(type(message), {}) | self.table[place]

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
                messages.append(self._message(item))
                continue
            for place in range(*item):
                messages.append(message := self._message(self.table[place]))
                if isinstance(message, BaseMessage):  # or its class is gone
                    self._remember(message, place)
        return messages

    def _message(self, entry: dict[str, Any]) -> Any:
        if "$" in entry:
            return self.decode(entry)
        kind = type(_BLANKS[entry["type"]])
        fields = self.decode(_DEFAULTS[kind] | entry)
        return records.model_with(kind, fields, set(entry), {})
