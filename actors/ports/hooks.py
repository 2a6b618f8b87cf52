"""Hooks: code that runs at fixed points of a session's life."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from greenroom.bus import InvalidArgument
from greenroom.kernel import check_choice

from .tools import Context, takes

Point = Literal[
    "session_start",
    "session_end",
    "session_restore",
    "before_turn",
    "after_turn",
    "before_tool",
    "after_tool",
]


class Deny(Struct, frozen=True):
    """A before-tool hook's refusal. The model is told the reason."""

    reason: str


class Rewrite(Struct, frozen=True):
    """A before-tool hook's replacement for the arguments."""

    arguments: dict[str, Any]


class Hook(Struct, frozen=True):
    """Calls `function(subject, context)`, async or blocking. A higher `priority` runs earlier.

    The subject is the `ToolCall` at `before_tool`, and the stored `Event` everywhere else.
    """

    point: Point
    function: Callable[[Any, Context[Any]], object]
    priority: int = 0
    timeout: float = 10.0

    def __post_init__(self) -> None:
        check_choice("a hook's point", self.point, Point)
        if not takes(self.function, "subject", "context"):
            raise InvalidArgument(f"hook {self.name} must take (subject, context)")

    @property
    def name(self) -> str:
        return getattr(self.function, "__qualname__", repr(self.function))
