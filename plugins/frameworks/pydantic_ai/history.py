"""Pydantic AI's messages as small JSON, and back.

An entry is `{"keep": n, "messages": [...]}`: the first `n` messages of the history so far, and then
these. Each is in the framework's own format, less the fields that have their default, and less
those of `_CARRIED` that are as in the last message of its kind.
"""

import dataclasses
from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter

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


def entry(before: Sequence[ModelMessage], after: Sequence[ModelMessage]) -> tuple[Any, bool]:
    """The entry that turns `before` into `after`, and whether it needs no earlier one."""
    keep = 0
    for old, new in zip(before, after, strict=False):
        if old is not new and old != new:
            break
        keep += 1
    if keep * 2 < len(before):  # most of what is stored is of no more use
        keep = 0
    last = {message.kind: message for message in after[:keep]}
    dumped = dump(after[keep:])
    for message, data in zip(after[keep:], dumped, strict=True):
        for name in _CARRIED[message.kind]:
            value = getattr(message, name, None)
            if value == getattr(last.get(message.kind), name, None):
                data.pop(name, None)
            else:
                data[name] = value
        last[message.kind] = message
    return {"keep": keep, "messages": dumped}, keep == 0


def load(entries: Sequence[Any]) -> list[ModelMessage]:
    """Raises `TurnFailed` for entries that are not ours, as those of an imported file may be."""
    whole: list[dict[str, Any]] = []
    try:
        for each in entries:
            del whole[each["keep"] :]
            for data in each["messages"]:
                kind = data["kind"]
                last = next((it for it in reversed(whole) if it["kind"] == kind), {})
                whole.append({name: last.get(name) for name in _CARRIED[kind]} | data)
        return parse(whole) if whole else []
    except (LookupError, TypeError, ValueError) as error:
        raise TurnFailed(
            f"the saved history is not one that Pydantic AI can read: {error!r:.300}"
        ) from None


def _drop_defaults(source: object, data: dict[str, Any]) -> None:
    kind: type = type(source)
    for name, default in _defaults(kind):
        if name in data and data[name] == default:
            del data[name]


@cache
def _defaults(kind: type) -> list[tuple[str, Any]]:
    """The fields that tell one class from another are kept, though they have defaults."""
    return [
        (field.name, field.default)
        for field in dataclasses.fields(kind)
        if field.default is None or (field.name in ("state", "outcome") and field.default)
    ]
