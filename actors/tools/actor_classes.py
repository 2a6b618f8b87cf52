"""What a user declares of an actor: `@tool_actor`, and `DurableActor`."""

import inspect
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from types import MethodType
from typing import Any, ClassVar, Literal, TypeVar, overload

import pykka
from msgspec import Struct

from greenroom.bus import InvalidArgument
from greenroom.bus.tenancy import qualified
from greenroom.kernel import Child, LoopActor, TimeLimits, check_choice

from ..ports.tools import DEFAULT_TIMEOUT, Context
from .actor_state import StateType
from .method_call import Request, callers

A = TypeVar("A", bound=type)

Scope = Literal["session", "tenant", "runtime"]

_NAME = re.compile(r"[\w.-]{1,64}")


class _Declared(Struct, frozen=True):
    scope: Scope = "runtime"
    pool: int = 1
    name: str | None = None


class ActorHandle:
    """Has the public methods of one durable actor, each to be awaited. It holds no instance."""

    def __init__(
        self,
        actor: "ActorClass",
        key: str,
        timeout: float | None,
        send: Callable[["ActorClass", Request], Awaitable[Any]],
        time_limits: TimeLimits,
    ) -> None:
        if not (timeout is None or (isinstance(timeout, (int, float)) and timeout > 0)):
            raise InvalidArgument(f"timeout is some seconds or None, not {timeout!r:.80}")
        self._actor, self._key, self._timeout = actor, key, timeout
        self._send = send
        self._time_limits = time_limits

    def __repr__(self) -> str:
        return f"<actor {self._actor.label(self._key)}>"

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._actor.methods:
            raise AttributeError(f"{self._actor.name} has no method {name!r} that can be called")
        return MethodType(self._call, name)  # a method, as `blocking` expects

    async def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        request = Request(self._key, name, args, kwargs, self._timeout, callers.get())
        with self._time_limits.of(self._timeout):
            return await self._send(self._actor, request)


class _OnlyInCalls:
    def __get__(self, actor: object, owner: type) -> Any:
        raise AttributeError(f"{owner.__name__}.state is there only while a call of it runs")


class DurableActor(LoopActor):
    """An actor whose `state` is in the journal. Annotate `state` with a struct that has defaults.

    It takes one call at a time. What a call does to `self.state` is on disk before its reply, and
    is undone if the method raises, times out or is cancelled. Reach one as an agent's tool, or
    with `runtime.actor(cls, key)`.
    """

    state: Any = _OnlyInCalls()
    key: str
    """Its key, or with `scope="session"` its session's id. Set after `__init__`."""
    tenant: str | None
    _handle: Callable[[type["DurableActor"], str, float | None], ActorHandle]
    _state_type: ClassVar[StateType]

    @staticmethod
    def upgrade(stored: Any) -> Any:
        """Override it to turn stored JSON that no longer fits `state` into JSON that does."""
        return stored

    def actor(
        self, kind: type["DurableActor"], key: str = "", *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> ActorHandle:
        """Another durable actor of the same tenant, as from `runtime.actor`."""
        return self._handle(kind, key, timeout)


@overload
def tool_actor(actor_class: A, /) -> A: ...


@overload
def tool_actor(
    *, scope: Scope = "runtime", pool: int = 1, name: str | None = None
) -> Callable[[A], A]: ...


def tool_actor(
    actor_class: Any = None, /, *, scope: Scope = "runtime", pool: int = 1, name: str | None = None
) -> Any:
    """Say who shares an instance of an actor class that has `@tool` methods.

    Args:
        scope: "session" or "tenant" gives each its own instance. With "runtime" all share one.
        pool: How many instances there may be in that scope. A call goes to one that is free.
        name: What its state is stored under, and shards know it by. The class's name if not given.

    Raises:
        InvalidArgument: The class is no actor, or an option is unknown or does not suit it.
    """
    check_choice("scope", scope, Scope)
    if type(pool) is not int or pool < 1:
        raise InvalidArgument(f"pool is a whole number from 1 up, not {pool!r:.80}")

    def declare(kind: A) -> A:
        Child(kind)
        kind._tool_actor = _Declared(scope, pool, name)  # type: ignore[attr-defined]
        _declaration(kind)
        return kind

    return declare if actor_class is None else declare(actor_class)


def _declaration(kind: type) -> _Declared:
    """A subclass has its base's scope and pool, and a name of its own."""
    declared: _Declared = getattr(kind, "_tool_actor", _Declared())
    name = declared.name if "_tool_actor" in vars(kind) else None
    if name is not None and not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InvalidArgument(f"an actor's name is 1 to 64 letters, digits or _.-; not {name!r}")
    if declared.pool > 1 and issubclass(kind, DurableActor):
        raise InvalidArgument(f"{kind.__name__} has one state, so it cannot have a pool")
    return _Declared(declared.scope, declared.pool, name or kind.__name__)


class ActorClass:
    """An actor class, its declaration, and the arguments that each instance is made with."""

    def __init__(
        self, kind: type[Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> None:
        Child(kind)
        declared = _declaration(kind)
        self.type = kind
        self.args, self.kwargs = args, kwargs or {}
        self.name, self.scope, self.pool = str(declared.name), declared.scope, declared.pool
        self.has_thread = issubclass(kind, pykka.ThreadingActor)
        self.state = _state_type(kind) if issubclass(kind, DurableActor) else None
        self.methods = {
            name
            for name in {*dir(kind)} - {*dir(DurableActor)}
            if callable(getattr(kind, name, None))
        }
        self.is_named = self.state is not None or hasattr(kind, "_tool_actor")
        """Whether its name stands for it, on every shard. Any other is this process's own."""

    def key_for(self, context: Context[Any]) -> str:
        """The key of the instance that serves a tool call, as it is stored."""
        if self.scope == "runtime":
            return ""
        return qualified(context.tenant, context.session_id if self.scope == "session" else "")

    def label(self, key: str) -> str:
        return f"{self.name}/{key}" if key else self.name


def _state_type(kind: type[DurableActor]) -> StateType:
    """Kept on the class, which may travel to a shard that cannot resolve its annotation."""
    if "_state_type" not in vars(kind):
        if not isinstance(inspect.getattr_static(kind, "state"), _OnlyInCalls):
            raise InvalidArgument(f"{kind.__name__}.state takes its defaults from its type")
        owner = next(each for each in kind.__mro__ if "state" in inspect.get_annotations(each))
        if owner is DurableActor:
            raise InvalidArgument(f"{kind.__name__} needs an annotation such as `state: Basket`")
        kind._state_type = StateType(owner, kind.upgrade)
    return kind._state_type
