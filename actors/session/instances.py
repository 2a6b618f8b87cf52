"""The instances of users' actors: wakes one for each key, and stores what durable ones change.

A durable actor gets a new copy of its state for each call, so undoing a call takes nothing.

- A session's actor keeps no state between calls. It is given the session's, and answers with the
  change, which the session stores together with the call's result. Its calls reserve it before
  they read that state. The rule that stores a change refuses one whose start is out of date.
- Any other holds its `KeyedState`, and takes its next message only once that is synced.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from msgspec.structs import replace

from greenroom.bus import InvalidArgument, RuntimeStopped
from greenroom.bus.errors import check_loop
from greenroom.bus.tenancy import qualified, split
from greenroom.kernel import (
    ActorFailed,
    Child,
    Deadlock,
    LoopActor,
    OnDemand,
    Root,
    SessionNotFound,
    TimeLimits,
    well_formed,
)

from ..ports.tools import Context
from ..rules.decision import Command, Decision, StateChange
from ..tools.actor_classes import ActorClass, ActorHandle, DurableActor
from ..tools.method_call import Caller, MethodCall, Request, callers
from ..tools.methods import Changed, InstanceTool
from ..tools.runner import NEVER_GIVE_UP, calling_session
from ..values import ids
from ..values.errors import ToolError
from .agents import AgentRegistry
from .family import Family
from .keyed_state import KeyedState, Storage
from .mail import Inspect, Mail
from .publisher import Publisher
from .settings import Settings
from .store import Store

_LONGEST_KEY = 180  # with a name, it must fit in a session's id


class Instances:
    """The instances of this process. Shards replace `route` and `delete_session`."""

    def __init__(
        self,
        store: Store,
        mail: Mail,
        publisher: Publisher,
        agents: AgentRegistry,
        settings: Settings,
    ) -> None:
        self.route: Callable[[ActorClass, Request], Awaitable[Any]] = self.serve
        """Takes a call to the process that has its instance, and there to `serve`."""
        self.delete_session: Callable[[str], Awaitable[None]] = mail.delete
        self.classes: dict[str, ActorClass] = {}
        """Those that go by name, and have been used or given to an agent."""
        self._mail = mail
        self._settings = settings
        open_ledger = Family(store, mail, settings).open_ledger
        self._storage = Storage(
            store.journal, publisher.publish, mail.delete, settings.clock, open_ledger
        )
        self._supervisor: OnDemand | None = None
        self._reservations: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()
        self._running: set[Caller] = set()
        self._numbers = count()
        self._time_limits = TimeLimits()
        for bound in agents:
            for tool in bound.fixed_tools.values():
                if isinstance(tool, InstanceTool):
                    self._known(tool.actor)

    async def start(self, root: Root) -> None:
        self._supervisor = group = await root.group("actors", NEVER_GIVE_UP, OnDemand)
        group.max_active = self._settings.max_active
        group.idle_seconds = self._settings.idle_seconds

    # For tool calls

    def reserve(self, actor: ActorClass, context: Context[Any]) -> AbstractAsyncContextManager[Any]:
        """Wait for a session's instance to be free, before a call of it is stored as started."""
        is_shared = actor.scope == "runtime"  # then its tool's slots do that
        return nullcontext() if is_shared else self._reservation(actor, actor.key_for(context))

    async def call(self, actor: ActorClass, request: Request) -> Any:
        actor = self._known(actor)
        is_here = actor.scope == "session" or not actor.is_named
        return await (self._call if is_here else self.route)(actor, request)

    # For the application

    def handle(
        self, kind: type[DurableActor], key: str, timeout: float | None, tenant: str | None = None
    ) -> ActorHandle:
        actor = self._addressed(kind, key)
        return ActorHandle(actor, qualified(tenant, key), timeout, self.route, self._time_limits)

    async def delete(self, kind: type[DurableActor], key: str, tenant: str | None = None) -> bool:
        self.require_started()
        if (actor := self._addressed(kind, key)).scope == "session":
            raise InvalidArgument(f"{actor.name} belongs to its session; delete the session")
        self._refuse_circle(actor, key := qualified(tenant, key), callers.get())
        try:
            await self.delete_session(ids.actor_id(actor.name, key))
        except SessionNotFound:
            return False
        return True

    def serve(self, actor: ActorClass, request: Request) -> Awaitable[Any]:
        """Make a call whose instance lives in this process, and which no session will store."""
        if request.callers:
            self._refuse_circle(actor, request.key, request.callers)
        return (self._call_in_session if actor.scope == "session" else self._call)(actor, request)

    def _refuse_circle(self, actor: ActorClass, key: str, waiting: Iterable[Caller]) -> None:
        if any(call[:2] == (actor.name, key) and call in self._running for call in waiting):
            raise Deadlock(f"actor {actor.label(key)!r} was called from one of its own calls")

    async def _call_in_session(self, actor: ActorClass, request: Request) -> Any:
        async with self._reservation(actor, request.key):
            read = Inspect(lambda state: state.actors.get(actor.name))
            before = await self._mail.ask(request.key, read)
            changed: Changed = await self._call(actor, replace(request, before=before))
            if changed.change.after:
                await self._mail.ask(request.key, _SaveActor(changed.change))
            return changed.value

    async def remove(self, deleted: Sequence[str]) -> None:
        """Stop the instances of sessions and tenants that have been deleted."""
        if group := self._supervisor:
            pools = [(each, slot) for each in self.classes.values() for slot in range(each.pool)]
            homes = [*deleted]
            for tenant, name in map(split, deleted):
                if tenant and qualified(tenant, name) == ids.ledger_id(tenant):
                    homes += [ids.actor_id(each, qualified(tenant, "")) for each in self.classes]
            keys = ((home, *place) for home in homes for place in pools)
            await asyncio.gather(*(group.remove(key) for key in keys if key in group))

    @staticmethod
    def home_of(actor: ActorClass, key: str) -> str:
        """The id of the session that an instance lives beside, and is deleted with."""
        return key if actor.scope == "session" else ids.actor_id(actor.name, key)

    # Classes

    def _known(self, actor: ActorClass) -> ActorClass:
        known = self.classes.setdefault(actor.name, actor) if actor.is_named else actor
        if known is not actor and (
            (known.type, known.args, known.kwargs) != (actor.type, actor.args, actor.kwargs)
        ):
            raise InvalidArgument(
                f"two actors that differ in class or arguments are named {actor.name!r}; "
                "give each a class of its own, and a name with @tool_actor(name=...)"
            )
        return known

    def _addressed(self, kind: type[DurableActor], key: str) -> ActorClass:
        if not (isinstance(kind, type) and issubclass(kind, DurableActor)):
            raise InvalidArgument(f"{kind!r:.80} is not a subclass of DurableActor")
        actor = next((each for each in self.classes.values() if each.type is kind), None)
        actor = actor or self._known(ActorClass(kind))
        if actor.scope == "session":
            ids.check_id(key)
        elif not (isinstance(key, str) and len(key) <= _LONGEST_KEY and key == well_formed(key)):
            raise InvalidArgument(
                f"an actor's key is text of up to {_LONGEST_KEY} characters, not {key!r:.80}"
            )
        return actor

    # Calling

    def require_started(self) -> OnDemand:
        check_loop(self._settings.loop)
        if self._supervisor is None:
            raise RuntimeStopped("the runtime is not running; use it with `async with`")
        return self._supervisor

    def _reservation(self, actor: ActorClass, key: str) -> asyncio.Semaphore:
        return self._reservations.setdefault((actor.name, key), asyncio.Semaphore(actor.pool))

    async def _call(self, actor: ActorClass, request: Request) -> Any:
        group, home = self.require_started(), self.home_of(actor, request.key)
        key = (home, actor, 0)
        if actor.pool > 1:
            key = min(((home, actor, slot) for slot in range(actor.pool)), key=group.borrowers)
        # All share an instance that has no stored state, and would lose it if it slept.
        sleeps = actor.state is not None or actor.scope != "runtime"
        caller = request.key if actor.scope == "session" else calling_session()
        make = partial(self._child, actor, request.key)
        loan = await group.borrow(key, make, sleeps=sleeps, caller=caller)
        try:
            durable = actor.state is not None
            call = MethodCall(request.method, request.args, request.kwargs, contained=durable)
            around = partial(self._with_state, actor, request) if durable else None
            return await call.make(
                loan.cell.ref,
                request.timeout,
                has_thread=actor.has_thread,
                owned=True,
                around=around,
            )
        finally:
            group.give_back(loan)

    def _child(self, actor: ActorClass, key: str) -> Child:
        details: Any = {"name": actor.label(key), "mailbox": self._settings.limits.mailbox}
        if actor.state is None:
            return Child(actor.type, actor.args, actor.kwargs, **details)
        keyed = None if actor.scope == "session" else KeyedState(self._storage, actor.name, key)
        tenant, own_key = split(key)
        handle = partial(self.handle, tenant=tenant)
        given = {"key": own_key, "tenant": tenant, "_handle": handle, "_keyed": keyed}
        return _DurableChild(actor.type, actor.args, actor.kwargs, **details, given=given)

    async def _with_state(
        self, actor: ActorClass, request: Request, instance: Any, method: Callable[[Any], Any]
    ) -> Any:
        """Runs in the instance, as its handler."""
        state_type, keyed, before = actor.state, instance._keyed, request.before
        assert state_type is not None
        if keyed:
            if not keyed.is_current or self._settings.read_only:  # the writer will not tell us
                await keyed.load()
            before = keyed.saved
        instance.state, loaded = state_type.load(before, actor.label(request.key))
        self._running.add(own := (actor.name, request.key, next(self._numbers)))
        callers.set((*request.callers, own))
        try:
            value = await method(instance)
            after = state_type.save(instance.state, loaded, actor.name, self._settings.limits)
        finally:
            self._running.discard(own)
            vars(instance).pop("state", None)
        if not keyed:
            return Changed(value, StateChange(actor.name, before, after))
        if after and request.incognito:
            raise ToolError(f"An incognito session cannot change {actor.name}, which is shared.")
        if after:
            await keyed.save(after)
        return value


class _DurableChild(Child, frozen=True):
    given: dict[str, Any] = {}
    """Attributes for each incarnation."""

    def hatch(self) -> LoopActor:
        actor = super().hatch()
        vars(actor).update(self.given)
        return actor


class _SaveActor(Command, frozen=True):
    """Store what a call from outside the session has changed."""

    change: StateChange

    def decide(self, d: Decision) -> None:
        d.require_writable("change its actors")
        if self.change.is_stale(d.state):
            raise ActorFailed(f"the state of {self.change.name} changed during the call; repeat it")
        d.emit(self.change.after)
