"""`@tool`: picks the kind of tool that suits a function."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Unpack, overload

from greenroom.bus import InvalidArgument

from ..ports.tools import DurableContext, Tool
from .functions import BlockingTool, DurableTool, FunctionTool, ToolOptions
from .methods import MethodTool
from .signature import Signature

_THREADS = 8


@overload
def tool(function: Callable[..., Any], /) -> FunctionTool: ...


@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    isolation: Literal["process"] | None = None,
    **options: Unpack[ToolOptions],
) -> Callable[[Callable[..., Any]], FunctionTool]: ...


def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    isolation: Literal["process"] | None = None,
    **options: Unpack[ToolOptions],
) -> Any:
    """Make a tool of a function, a partial, a callable object, or a method of an actor.

    Args:
        approval: Whether a call waits for `session.approve`: a bool, or a function of the
            `ToolCall` and the `Context`.
        idempotent: A call whose outcome a crash has hidden is simply made again.
        timeout: Seconds that a call may run; 300 unless given, and None for no limit.
        concurrency: Calls that may run at once; 8 for a blocking function unless given.
        order: What a call touches: the name of a parameter, or a function of the arguments and the
            `Context`. Calls in one reply for which it is equal run one at a time, in their order.
        isolation: "process" runs each call in a supervised worker process.

    Raises:
        InvalidArgument: The function has no JSON Schema, or an option does not suit it.
    """

    def make(function: Callable[..., Any]) -> FunctionTool:
        if not callable(function) or isinstance(function, (type, Tool)):
            raise InvalidArgument(f"{function!r} is not a function, so it cannot be a tool")
        called = name or _name_of(function)
        if called == "<lambda>":
            raise InvalidArgument("a lambda has no name; give it one with tool(name=...)")
        if inspect.isasyncgenfunction(function):
            raise InvalidArgument(f"{called} yields; a tool returns, and may call context.progress")
        signature = Signature(function, called, description)
        is_async = _is_async(function)
        if isolation not in (None, "process"):
            raise InvalidArgument(f"isolation is 'process' or None, not {isolation!r}")
        if issubclass(signature.context_type, DurableContext):
            if signature.is_method or isolation or not is_async or options.keys() - {"approval"}:
                raise InvalidArgument(
                    f"{called} takes a Run, so it must be an async function with no timeout, "
                    "concurrency, order, idempotent or isolation; its steps can have a timeout"
                )
            return DurableTool(function, signature, **ToolOptions(timeout=None) | options)
        if signature.is_method:
            if isolation:
                raise InvalidArgument(f"{called} runs in its actor, not a process")
            if signature.context_name in signature.positional:  # shards send it on by its name
                raise InvalidArgument(f"{called} is a method, so it must take its context by name")
            return MethodTool(function, signature, **options)
        if isolation:
            from .processes import ProcessTool

            return ProcessTool(function, signature, **options)
        if is_async:
            return FunctionTool(function, signature, **options)
        return BlockingTool(function, signature, **ToolOptions(concurrency=_THREADS) | options)

    return make if function is None else make(function)


def _name_of(function: Any) -> str:
    if isinstance(function, partial) and not hasattr(function, "__name__"):
        return _name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)


def _is_async(function: Any) -> bool:
    if isinstance(function, partial):
        return _is_async(function.func)
    return any(map(inspect.iscoroutinefunction, (function, function.__call__)))
