"""Pydantic AI's messages as small JSON, and back.

An entry lists the whole history after a turn. `[start, stop]` in it stands for that slice of the
history before the turn, since the framework and its history processors change old messages too.
Any other item is a message in the framework's own format, less the fields that have their default,
and less those of `_CARRIED` that are as they were last stored.
"""

import dataclasses
from collections.abc import Sequence
from copy import copy
from functools import cache
from typing import Any

import msgspec
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, ModelResponse

from greenroom.actors import TurnFailed

_CARRIED = {
    "request": ("instructions", "conversation_id", "run_id"),
    "response": (
        *("model_name", "model_id", "provider_name", "provider_url", "pricing_provider"),
        *("canonical_system", "conversation_id", "run_id"),
    ),
}


def dump(messages: Sequence[ModelMessage]) -> list[dict[str, Any]]:
    """Each message, without its defaults."""
    dumped: list[dict[str, Any]] = msgspec.json.decode(
        ModelMessagesTypeAdapter.dump_json([*messages])
    )
    for message, data in zip(messages, dumped, strict=True):
        _drop_defaults(message, data)
        for part, part_data in zip(message.parts, data["parts"], strict=True):
            _drop_defaults(part, part_data)
        if usage := data.get("usage"):
            data["usage"] = {name: count for name, count in usage.items() if count}
    return dumped


def parse(dumped: Sequence[Any]) -> list[ModelMessage]:
    return ModelMessagesTypeAdapter.validate_json(msgspec.json.encode(dumped))


class History:
    """The saved entries of one session, for one turn.

    Raises:
        TurnFailed: The entries are not ours, as those of an imported file may not be.
    """

    def __init__(self, entries: Sequence[Any]) -> None:
        self._carried: dict[str, dict[str, Any]] = {kind: {} for kind in _CARRIED}
        self._stored = 0
        whole: list[Any] = []
        try:
            for entry in entries:
                whole = self._after(entry, whole)
            self.messages = parse(whole) if whole else []
        except (LookupError, TypeError, ValueError) as error:
            raise TurnFailed(
                f"the saved history is not one that Pydantic AI can read: {error!r:.300}"
            ) from None

    def _after(self, entry: Any, before: list[Any]) -> list[Any]:
        after: list[Any] = []
        for item in entry:
            if isinstance(item, dict):
                carried = self._carried[kind := item["kind"]]
                after.append(carried | item)
                carried.update({name: item[name] for name in _CARRIED[kind] if item.get(name)})
                self._stored += 1
            else:
                start, stop = item
                after += before[start:stop]
            if len(after) > self._stored:  # slices that overlap could double it with each entry
                raise ValueError("a message is used twice")
        return after

    def entry(self, messages: Sequence[ModelMessage]) -> tuple[list[Any], bool]:
        """The entry for a turn that ended with `messages`, and whether it needs no earlier one."""
        places = self._places(messages)
        kept = len(places) - places.count(None)
        if replaces := kept * 2 <= self._stored:  # much of what is stored is of no more use
            places = [None] * len(messages)
            self._carried = {kind: {} for kind in _CARRIED}
        new = iter(dump([it for it, at in zip(messages, places, strict=True) if at is None]))
        entry: list[Any] = []
        for place in places:
            if place is None:
                entry.append(self._without_carried(next(new)))
            elif entry and isinstance(entry[-1], list) and entry[-1][1] == place:
                entry[-1][1] += 1
            else:
                entry.append([place, place + 1])
        return entry, replaces

    def _places(self, messages: Sequence[ModelMessage]) -> list[int | None]:
        """Where each message is in the saved history, if it is there unchanged."""
        saved = self.messages
        by_identity = {id(message): place for place, message in enumerate(saved)}
        by_time = {message.timestamp: place for place, message in enumerate(saved)}
        places: list[int | None] = []
        unused = 0
        for message in messages:
            place = by_identity.get(id(message), by_time.get(message.timestamp, unused))
            if unused <= place < len(saved) and _is_same(saved[place], message):
                places.append(place)
                unused = place + 1
            else:
                places.append(None)
        return places

    def _without_carried(self, data: dict[str, Any]) -> dict[str, Any]:
        carried = self._carried[data["kind"]]
        for name in _CARRIED[data["kind"]]:
            if (value := data.pop(name, None)) != carried.get(name):
                data[name] = value
                if value:
                    carried[name] = value
        return data


def _is_same(old: ModelMessage, new: ModelMessage) -> bool:
    return old is new or old == new or _lasting(old) == _lasting(new)


def _lasting(message: ModelMessage) -> ModelMessage:
    """Without the text of dynamic system prompts, which each run writes again."""
    if isinstance(message, ModelResponse):
        return message
    parts: list[Any] = [getattr(part, "dynamic_ref", None) or part for part in message.parts]
    lasting = copy(message)
    lasting.parts = parts
    return lasting


def _drop_defaults(source: object, data: dict[str, Any]) -> None:
    kind: type = type(source)
    for name, default in _defaults(kind):
        if name in data and data[name] == default:
            del data[name]


@cache
def _defaults(kind: type) -> list[tuple[str, Any]]:
    """Not all that have a default: some, such as `part_kind`, tell one class from another."""
    return [
        (field.name, field.default)
        for field in dataclasses.fields(kind)
        if field.default is None or field.name in ("state", "outcome", "scope")
    ]
