"""Hooks: code that runs at fixed points of a session's life."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import force_setattr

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
    "on_input",
    "before_model",
    "on_result",
    "on_output",
]


class Deny(Struct, frozen=True):
    """A hook's refusal. Whoever made the subject is told the reason."""

    reason: str


class Rewrite(Struct, frozen=True):
    """A hook's replacement for its subject. At `before_tool`, it replaces the call's arguments."""

    subject: Any = None
    arguments: Any = None
    """Another name for `subject`."""

    def __post_init__(self) -> None:
        if self.subject is None:
            force_setattr(self, "subject", self.arguments)
        if self.subject is None or self.arguments not in (None, self.subject):
            raise InvalidArgument("Rewrite takes one replacement")
        force_setattr(self, "arguments", self.subject)


class Hook(Struct, frozen=True):
    """Calls `function(subject, context)`, async or blocking. A higher `priority` runs earlier.

    Five points can act, by returning `Deny` or `Rewrite`. Their subjects are the text at `on_input`
    and `on_output`, the `ModelRequest` at `before_model`, the `ToolCall` at `before_tool`, and the
    `ToolResult` at `on_result`. At every other point, the subject is an `Event` that is stored.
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
