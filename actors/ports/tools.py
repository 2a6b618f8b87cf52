"""The port that tools implement, and what they receive."""

import inspect
import re
from collections.abc import (
    Awaitable,
    Callable,
    Hashable,
    Mapping,
    Sequence,
)
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from msgspec import Struct

from greenroom.bus import InvalidArgument
from greenroom.kernel import Cell, Child

from ..values.messages import ToolCall
from ..values.options import TurnOptions
from .model import ToolSpec
from .runs import RunLog
from .session import SessionCalls

Deps = TypeVar("Deps")
T = TypeVar("T")

DEFAULT_TIMEOUT = 300.0
_SAFE_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # what every provider accepts


class Context(Struct, Generic[Deps], frozen=True, kw_only=True):
    """What a tool, a hook or callable instructions can know, and the model cannot see."""

    deps: Deps
    """As given to the `Runtime`."""
    session: SessionCalls
    """Await its calls. In a blocking tool, use `greenroom.blocking(context.session)`."""
    session_metadata: Mapping[str, Any]
    """A sub-agent's also holds its parents'. The nearest session's value wins."""
    incognito: bool
    workspace: Path
    turn_id: str | None
    turn_metadata: Mapping[str, Any]
    options: TurnOptions
    call_id: str | None = None
    message_id: str | None = None
    """Of the message that made the call."""
    progress: Callable[[str], None] = lambda text: None
    """Publishes `tool.progress`. Any thread may call it."""
    tenant: str | None = None
    """Session ids are unique only within a tenant."""
    _key: str | None = None

    @property
    def session_id(self) -> str:
        return self.session.id

    @property
    def key(self) -> str:
        """An idempotency key for other systems.

        It is unique to this tool call, step or event, and the same after a crash.
        """
        return self._key or self.call_id or self.turn_id or self.session.id


class DurableContext(Context[Deps], frozen=True, kw_only=True):
    """The base of a context, such as `Run`, that makes a function which takes it a durable tool."""

    @classmethod
    async def execute(
        cls, function: Callable[[Self], Awaitable[T]], context: Context[Any], log: RunLog
    ) -> T:
        """Call `function` with a context of this class, replaying it over `log`."""
        raise NotImplementedError


class AskingContext(Context[Deps], frozen=True, kw_only=True):
    """What `Tool.run` is given if the tool sets `asks`."""

    ask: Callable[[str, dict[str, Any], float | None], Awaitable[Any]]
    """`await ask(prompt, schema, timeout)` gives a person's answer, or raises `TimeoutError`."""


NeedsApproval = bool | Callable[[ToolCall, Context[Any]], bool | Awaitable[bool]]


class Tool:
    """Something that a model can call. `@tool` makes one of a function; plugins may subclass it.

    A subclass either overrides `run`, which runs on the event loop, or sets `worker` and
    overrides `request`. Each call is then an ask of one of up to `concurrency` such actors.
    """

    worker: Child | None = None
    interruptible = True
    """Whether giving up on a call stops it. If it does not, the call's outcome is unknown."""
    warmup = 0.0
    """Seconds beyond `timeout`, for a tool that starts slowly and keeps the time itself."""
    durable = False
    """Whether it overrides `run_durably`. It then holds no slot, and has no timeout."""
    asks = False
    """Whether `run` gets an `AskingContext`. The call keeps its slot while a question is open."""
    returns: Any = Any
    """The type of its result, for a workflow that calls it."""
    has_opaque_results = False
    """Whether a run cannot make its result again from text, should a hook rewrite that."""

    def __init__(
        self,
        spec: ToolSpec,
        *,
        approval: NeedsApproval = False,
        idempotent: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT,
        concurrency: int = 10_000,
    ) -> None:
        if not _SAFE_NAME.fullmatch(spec.name):
            raise InvalidArgument(f"tool name {spec.name!r} must be 1 to 64 of A-Z a-z 0-9 _ -")
        if concurrency < 1 or (timeout is not None and timeout <= 0):
            raise InvalidArgument(f"tool {spec.name!r} needs a positive timeout and concurrency")
        if callable(idempotent):
            raise InvalidArgument(f"idempotent of tool {spec.name!r} is True or False")
        if callable(approval) and not takes(approval, "call", "context"):
            raise InvalidArgument(f"approval of tool {spec.name!r} must take (call, context)")
        self.spec = spec
        self.name = spec.name
        self.approval = approval
        self.idempotent = idempotent
        self.timeout = timeout
        self.concurrency = concurrency
        self.group: object = self
        """Tools of one group share their workers and their concurrency limit."""

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    def parse(self, arguments: dict[str, Any]) -> Any:
        """Check a call before anything is stored for it, or raise `ToolError`."""
        return arguments

    @property
    def is_ordered(self) -> bool:
        """Whether `order_key` is worth asking."""
        return type(self).order_key is not Tool.order_key

    def order_key(self, arguments: Any, context: Context[Any]) -> Hashable | None:
        """What a call touches, such as a file's path. `arguments` is what `parse` returned.

        Calls in one reply that have the same key run one at a time, in the reply's order,
        whatever their tools. None, the default, runs the call beside all others.
        """
        return None

    async def run(self, arguments: Any, context: Context[Any]) -> object:
        """Do the work. `arguments` is what `parse` returned."""
        raise NotImplementedError

    async def run_durably(self, arguments: Any, context: Context[Any], log: RunLog) -> object:
        """Do the work as a run. It is called again after each crash and each long wait."""
        raise NotImplementedError

    def request(self, arguments: Any, context: Context[Any]) -> object:
        """The message that makes a worker do the work. It answers with the result."""
        raise NotImplementedError

    def abandon(self, worker: Cell, timed_out: bool) -> None:
        """Called when a running call is given up. `worker.end(error)` replaces its worker."""


class Toolset:
    """Tools that are known only at run time, such as those of an MCP server."""

    def tools(self) -> Sequence[Tool]:
        """Asked before each model step, so it must be quick and keep returning the same objects."""
        return ()

    def instructions(self) -> str:
        """Added to the instructions of each agent that has this toolset."""
        return ""


def takes(function: Any, *arguments: str) -> bool:
    """Whether `function` can be called with these positional arguments."""
    try:
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return True
