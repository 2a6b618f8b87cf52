"""`@tool`: picks the kind of tool that suits a function."""

import inspect
from collections.abc import Callable
from typing import Any, Literal, Unpack, overload

from greenroom.bus import InvalidArgument

from ..ports.tools import DurableContext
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
    """Make a tool of a function, or of a method of an actor.

    Args:
        approval: Whether a call waits for `session.approve`: a bool, or a function of the
            `ToolCall` and the `Context`.
        idempotent: A call whose outcome a crash has hidden is simply made again.
        timeout: Seconds that a call may run; 300 unless given, and None for no limit.
        concurrency: Calls that may run at once; 8 for a blocking function unless given.
        isolation: "process" runs each call in a supervised worker process.

    Raises:
        InvalidArgument: The function has no JSON Schema, or an option does not suit it.
    """

    def make(function: Callable[..., Any]) -> FunctionTool:
        if not inspect.isroutine(function):
            raise InvalidArgument(f"{function!r} is not a function, so it cannot be a tool")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidArgument(
                f"{function.__qualname__} yields; a tool returns, and may call context.progress"
            )
        signature = Signature(function, name or function.__name__, description)
        is_async = inspect.iscoroutinefunction(function)
        if isolation not in (None, "process"):
            raise InvalidArgument(f"isolation is 'process' or None, not {isolation!r}")
        if issubclass(signature.context_type, DurableContext):
            if signature.is_method or isolation or not is_async or options.keys() - {"approval"}:
                raise InvalidArgument(
                    f"{function.__qualname__} takes a Run, so it must be an async function with "
                    "no timeout, concurrency, idempotent or isolation; its steps can have a timeout"
                )
            return DurableTool(function, signature, **ToolOptions(timeout=None) | options)
        if signature.is_method:
            if isolation:
                raise InvalidArgument(f"{function.__qualname__} runs in its actor, not a process")
            return MethodTool(function, signature, **options)
        if isolation:
            from .processes import ProcessTool

            return ProcessTool(function, signature, **options)
        if is_async:
            return FunctionTool(function, signature, **options)
        return BlockingTool(function, signature, **ToolOptions(concurrency=_THREADS) | options)

    return make(function) if function else make
