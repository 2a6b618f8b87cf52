"""Tools made of the methods of a user's actor."""

import inspect
from collections.abc import Awaitable, Callable, Hashable, Mapping
from types import MethodType
from typing import Any

import pykka
from msgspec import Struct

from greenroom.bus import InvalidArgument
from greenroom.kernel import class_of

from ..ports.tools import Context, Tool
from ..rules.decision import StateChange
from ..values.events import ActorSaved
from .actor_classes import ActorClass, DurableActor
from .functions import FunctionTool
from .lazy import awaited
from .method_call import MethodCall, Request


class MethodTool(FunctionTool):
    """A method that is marked with `@tool`. `actor_tools` makes a tool of it that can be called."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self.function, instance)


class Changed(Struct, frozen=True):
    """The answer of a session's durable actor. Its session stores both in one decision."""

    value: Any
    change: StateChange


class InstanceCall(Struct, frozen=True):
    """What an `InstanceTool` is run with, since one tool may serve several runtimes."""

    send: Callable[[ActorClass, Request], Awaitable[Any]]
    arguments: dict[str, Any]
    states: Callable[[], Mapping[str, ActorSaved]]
    """Gives the states of the session's actors, as they are now."""


class _BoundMethod(FunctionTool):
    def __init__(self, method: MethodTool, attribute: str, kind: type, group: object) -> None:
        vars(self).update(vars(method))
        self.attribute, self.group, self.concurrency = attribute, group, 1
        self.interruptible = not issubclass(kind, pykka.ThreadingActor)
        if inspect.iscoroutinefunction(method.function) and not self.interruptible:
            raise InvalidArgument(
                f"{method.function.__qualname__} must be a plain blocking method; "
                "for async methods, subclass LoopActor"
            )

    @property
    def is_ordered(self) -> bool:
        return True

    def order_key(self, arguments: Any, context: Context[Any]) -> Hashable | None:
        own = super().order_key(arguments, context)
        return self._instance() if own is None else own

    def _instance(self) -> Hashable | None:
        return self.group


class InstanceTool(_BoundMethod):
    """A method of the instance that the runtime keeps for the call's scope."""

    def __init__(self, method: MethodTool, attribute: str, actor: ActorClass) -> None:
        super().__init__(method, attribute, actor.type, actor)
        self.actor = actor
        if actor.scope == "runtime":
            if method.concurrency < actor.pool:
                raise InvalidArgument(
                    f"the concurrency of {actor.name}.{attribute} is below its pool of "
                    f"{actor.pool}, which all its methods share; make the pool smaller"
                )
            self.concurrency = actor.pool
        else:
            self.concurrency = method.concurrency
            self.group = self  # its limit is over all sessions, and each instance has its own
            # A call with no stored result has had no effect on a session's state.
            if actor.scope == "session" and actor.state is not None:
                self.idempotent = True

    def _instance(self) -> Hashable | None:
        return self.actor if self.actor.pool == 1 else None

    async def run(self, arguments: InstanceCall, context: Context[Any]) -> object:
        actor, (args, kwargs) = self.actor, self.signature.bind(arguments.arguments, context)
        request = Request(
            *(actor.key_for(context), self.attribute, args, kwargs, self.timeout),
            incognito=context.incognito,
            before=arguments.states().get(actor.name) if actor.scope == "session" else None,
        )
        return await _finished(await arguments.send(actor, request))


class RefTool(_BoundMethod):
    """A method of an actor that somebody else has started. No failure of a call restarts it."""

    def __init__(self, method: MethodTool, attribute: str, ref: pykka.ActorRef[Any]) -> None:
        super().__init__(method, attribute, class_of(ref), ref)
        self._ref = ref

    async def run(self, arguments: Any, context: Context[Any]) -> object:
        call = MethodCall(self.attribute, *self.signature.bind(arguments, context), contained=True)
        made = call.make(self._ref, self.timeout, has_thread=not self.interruptible, owned=False)
        return await _finished(await made)


async def _finished(value: object) -> object:
    """A thread answers with a coroutine if the method is async behind a plain decorator."""
    return await awaited(lambda: value) if inspect.iscoroutine(value) else value


def actor_tools(
    actor_class: type[Any] | pykka.ActorRef[Any], *args: Any, **kwargs: Any
) -> list[Tool]:
    """The `@tool` methods of an actor class, or of the running actor behind a ref.

    The runtime makes each instance of a class as `actor_class(*args, **kwargs)`, and supervises
    it. `@tool_actor` says who shares one.

    Raises:
        InvalidArgument: It is no actor, or has no `@tool` method, or is a ref with arguments.
    """
    if not isinstance(actor_class, pykka.ActorRef):
        actor = ActorClass(actor_class, args, kwargs)
        return [InstanceTool(method, name, actor) for name, method in _methods(actor_class)]
    ref, kind = actor_class, class_of(actor_class)
    if args or kwargs:
        raise InvalidArgument(f"this {kind.__name__} is already running, so it takes no arguments")
    if issubclass(kind, DurableActor):
        raise InvalidArgument(f"{kind.__name__} is durable; give the agent its class")
    return [RefTool(method, name, ref) for name, method in _methods(kind)]


def _methods(kind: type) -> list[tuple[str, MethodTool]]:
    if found := inspect.getmembers_static(kind, lambda each: isinstance(each, MethodTool)):
        return found
    raise InvalidArgument(f"{kind.__name__} has no method that is marked with @tool")
