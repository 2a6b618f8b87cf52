"""Tools made of the methods of a user's actor."""

import inspect
from copy import copy
from types import MethodType
from typing import Any

import pykka
from pykka.messages import ProxyCall

from greenroom.bus import InvalidArgument
from greenroom.kernel import Cell, Child

from ..ports.tools import Context, Tool
from .functions import FunctionTool


class MethodTool(FunctionTool):
    """A method of a `pykka.ThreadingActor`. An actor that overruns the timeout is replaced."""

    interruptible = False
    attribute = ""

    def __set_name__(self, owner: type, name: str) -> None:
        self.attribute = name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self.function, instance)

    def request(self, arguments: Any, context: Context[Any]) -> object:
        return ProxyCall((self.attribute,), (), self.signature.with_context(arguments, context))

    def abandon(self, worker: Cell, timed_out: bool) -> None:
        if timed_out:
            worker.end(TimeoutError())


def actor_tools(actor_class: type[pykka.ThreadingActor], *args: Any, **kwargs: Any) -> list[Tool]:
    """The `@tool` methods of one supervised `actor_class(*args, **kwargs)`, which they share."""
    worker, group = Child(actor_class, args, kwargs), object()
    tools: list[Tool] = []
    for _, method in inspect.getmembers(actor_class, lambda each: isinstance(each, MethodTool)):
        if inspect.iscoroutinefunction(method.function):
            raise InvalidArgument(f"{method.function.__qualname__} must be a plain blocking method")
        bound = copy(method)
        bound.worker, bound.group, bound.concurrency = worker, group, 1
        tools.append(bound)
    if not tools:
        raise InvalidArgument(f"{actor_class.__name__} has no method that is marked with @tool")
    return tools
