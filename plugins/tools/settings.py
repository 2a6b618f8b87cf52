"""Validates the arguments of the tool plugins."""

from collections.abc import Iterable
from math import inf
from os import PathLike
from typing import Any, TypeVar

from greenroom.bus import InvalidArgument

T = TypeVar("T")

Allow = bool | Iterable[str]

OUTPUT = 50_000


def listed(given: Iterable[T], what: str) -> list[T]:
    """Return `given` as a list. A single name or path becomes a list of one."""
    items: Any = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    found = list(items)
    if not all(each and isinstance(each, (str, PathLike)) for each in found):
        raise InvalidArgument(f"{what} must be a list of names, not {given!r}")
    return found


def allowed(allow: Allow, plugin: str, *tools: str) -> set[str]:
    """Those of a plugin's `tools` that need no approval."""
    if isinstance(allow, bool):
        return set(tools if allow else ())
    names = listed(allow, "allow")
    return {tool for tool in tools if {"*", plugin, tool}.intersection(names)}


def check_positive(**limits: float) -> None:
    for name, value in limits.items():
        if not (isinstance(value, (int, float)) and 0 < value < inf):
            raise InvalidArgument(f"{name} must be a number above 0, not {value!r}")


def check_flags(**flags: bool) -> None:
    """Require real booleans, so that "false" or None cannot weaken the sandbox by accident."""
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise InvalidArgument(f"{name} must be True or False, not {value!r}")
