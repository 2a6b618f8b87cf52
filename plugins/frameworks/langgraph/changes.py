"""The difference between two JSON values, so that only what has changed is stored.

A change is `["=", value]`, `["+", kept, tail]` for a list or a text, or `["~", changes]` for an
object, in which a key that is gone has None. Neither function alters what it is given.
"""

from typing import Any

from msgspec.json import encode

_SHORT = 64


def difference(old: Any, new: Any) -> list[Any] | None:
    """The change that makes `new` of `old`, or None if they are the same."""
    if old is new:
        return None
    if type(old) is not type(new):
        return ["=", new]
    if isinstance(new, dict):
        changes: dict[str, Any] = {key: None for key in old if key not in new}
        for key, value in new.items():
            if change := (difference(old[key], value) if key in old else ["=", value]):
                changes[key] = change
        return ["~", changes] if changes else None
    if isinstance(new, list):
        kept = 0
        for before, after in zip(old, new, strict=False):
            if before is not after and encode(before) != encode(after):  # to Python, 1 == True
                break
            kept += 1
        return None if kept == len(old) == len(new) else ["+", kept, new[kept:]]
    if old == new:
        return None
    if isinstance(new, str) and len(old) > _SHORT and new.startswith(old):
        return ["+", len(old), new[len(old) :]]
    return ["=", new]


def changed(old: Any, change: list[Any] | None) -> Any:
    """`old` with a change applied."""
    if change is None:
        return old
    if change[0] == "=":
        return change[1]
    if change[0] == "+":
        return old[: change[1]] + change[2]
    new = dict(old)
    for key, each in change[1].items():
        if each is None:
            del new[key]
        else:
            new[key] = each[1] if each[0] == "=" else changed(old[key], each)
    return new
