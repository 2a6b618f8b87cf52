"""`Runtime`: wires a store, the bus, plugins, agents and supervision together."""

import asyncio
import heapq
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from datetime import datetime
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, Self

import pykka

from greenroom.actors import (
    Agent,
    DurableActor,
    Hook,
    Price,
    Provider,
    Retention,
    Session,
    Sessions,
    SessionView,
    Tool,
    Toolset,
)
from greenroom.actors.handles.ports import Ports
from greenroom.actors.ports.tracing import Tracer
from greenroom.actors.rules.listing import Listing
from greenroom.actors.session.agents import AgentRegistry
from greenroom.actors.session.billing import Billing
from greenroom.actors.session.family import Family
from greenroom.actors.session.instances import Instances
from greenroom.actors.session.job import JobServices
from greenroom.actors.session.local import LocalSessions
from greenroom.actors.session.mail import Mail
from greenroom.actors.session.retention import Sweeper
from greenroom.actors.session.settings import Settings
from greenroom.actors.session.store import Store as SessionStore
from greenroom.actors.tools.actor_classes import ActorHandle
from greenroom.actors.tools.hooks import Hooks
from greenroom.actors.tools.runner import ToolRunners
from greenroom.bus import Bus, InvalidArgument, RuntimeStopped, utc_now
from greenroom.bus.errors import check_loop
from greenroom.bus.event import VERSION_1_TOPICS
from greenroom.bus.tenancy import tenant_of
from greenroom.kernel import (
    Child,
    Environment,
    Limits,
    LoopActor,
    Node,
    Plugin,
    PluginError,
    Policy,
    Registry,
    Restart,
    Root,
    Subscriber,
    ask,
)
from greenroom.kernel.failures import Failures
from greenroom.kernel.journal import Journal, JsonlJournal, MemoryJournal
from greenroom.plugins.loops import ChatLoop
from greenroom.plugins.models import default_providers

from .tenant import Tenant

Store = str | os.PathLike[str] | Journal[Listing]

_PLUGIN_KINDS = (Tool, Toolset, Provider, Hook, Subscriber, Child, Tracer)
_STOP_SECONDS = 5.0


def journal_for(store: Store, *, read_only: bool = False) -> Journal[Listing]:
    """The journal that a folder, ":memory:" or a postgresql:// URL names, not yet opened."""
    if not isinstance(store, (str, os.PathLike)):
        if not hasattr(store, "read_back"):
            raise InvalidArgument(f"a store is a folder, ':memory:' or a URL, not {store!r}")
        return store
    if store == ":memory:":
        return MemoryJournal(SessionView())
    if isinstance(store, str) and store.startswith(("postgresql://", "postgres://")):
        from greenroom.plugins.postgres import PostgresJournal

        return PostgresJournal(store, SessionView(), read_only=read_only)
    if isinstance(store, str) and (not store or "://" in store):
        scheme = store.partition("://")[0]
        raise InvalidArgument(f"a store is a folder or a postgresql:// URL, not {scheme!r}")
    return JsonlJournal(Path(store), SessionView(), read_only=read_only)


class Runtime:
    """Hosts sessions. Use it with `async with`, or call `start` and `stop`.

    Args:
        store: A folder, ":memory:", or a postgresql:// URL.
        agents: The first is the default. Sessions find theirs again by name after a restart.
        plugins: One that is named like a built-in provider takes that provider's place.
        hooks: Beside those of the plugins.
        deps: Anything; tools and hooks get it as `context.deps`.
        prices: By `provider:model`. They win over the built-in prices.
        workspace: Where file tools work. The current folder unless given.
        max_active: Idle sessions are put away when more than this many are awake.
        idle_seconds: A session is put away after between one and two such spans unused.
        drain_seconds: How long stopping waits for running work.
        supervision: The restart budget of each session. Past it, the session is quarantined.
        retention: When sessions are archived and deleted by age. None keeps them.
        read_only: Open the store beside its writer. Nothing runs, and nothing can be changed.
        resume: With False, only the sessions that are called carry on, and no sleeping timer rings.
        reveal_errors: With False, a model is told only the type of a tool's unexpected exception.
        clock: The time of day, for tests: a function, or a `greenroom.testing.Clock`.
        random: The source of ids and jitter, for tests.
    """

    _bus_type: type[Bus] = Bus
    _runners_type: type[ToolRunners] = ToolRunners

    def __init__(
        self,
        store: Store,
        *,
        agents: Iterable[Agent] = (),
        plugins: Iterable[Plugin] = (),
        hooks: Iterable[Hook] = (),
        deps: Any = None,
        prices: Mapping[str, Price] | None = None,
        workspace: str | os.PathLike[str] | None = None,
        max_active: int = 10_000,
        idle_seconds: float = 300.0,
        drain_seconds: float = 5.0,
        supervision: Policy = Policy(),
        limits: Limits = Limits(),
        retention: Retention | None = None,
        read_only: bool = False,
        resume: bool = True,
        reveal_errors: bool = True,
        clock: Callable[[], datetime] = utc_now,
        random: Random | None = None,
    ) -> None:
        if max_active < 1 or idle_seconds <= 0 or drain_seconds < 0:
            raise InvalidArgument("max_active, idle_seconds and drain_seconds must be positive")
        plugins, hooks = list(plugins), list(hooks)
        for value, kind in [(supervision, Policy), (limits, Limits), *((h, Hook) for h in hooks)]:
            if not isinstance(value, kind):
                raise InvalidArgument(f"expected a {kind.__name__}, not {value!r:.80}")
        if not isinstance(retention, Retention | None):
            raise InvalidArgument(f"expected a Retention, not {retention!r:.80}")
        if retention and (read_only or not resume):
            raise InvalidArgument("retention needs a runtime that writes and resumes")
        names = {getattr(plugin, "name", None) for plugin in plugins}
        built_in = [plugin for plugin in default_providers() if plugin.name not in names]
        self._registry = Registry([*built_in, *plugins], _PLUGIN_KINDS)
        tracers = [tracer for _, tracer in self._registry.each(Tracer)]  # type: ignore[type-abstract]
        if len(tracers) > 1:
            raise PluginError("more than one plugin provides a tracer; keep one")
        self._environment = Environment(random or Random())
        self._drain_seconds = drain_seconds
        self._resume = resume
        self._root: Root | None = None
        self._exits = AsyncExitStack()
        self._started = asyncio.Event()
        self._stopping: asyncio.Future[None] | None = None

        self.loop: asyncio.AbstractEventLoop | None = None
        """The loop that it runs on, once started."""
        self.clock = clock
        self.workspace = Path(workspace or os.getcwd()).resolve()
        self.store_path = _folder_of(store)
        """The store's folder, if it is one."""
        self.journal = journal_for(store, read_only=read_only)
        self.bus = self._bus_type(self.journal, ask, built_in=VERSION_1_TOPICS, clock=clock)
        self._settings = settings = Settings(
            deps=deps,
            workspace=self.workspace,
            limits=limits,
            policy=supervision,
            max_active=max_active,
            idle_seconds=idle_seconds,
            read_only=read_only,
            resume=resume,
            reveal_errors=reveal_errors,
            clock=clock,
            random=self._environment.random,
            tracer=tracers[0] if tracers else None,
        )
        registry = AgentRegistry(agents, self._registry, prices or {}, limits, ChatLoop())
        self._hooks = Hooks([*(hook for _, hook in self._registry.each(Hook)), *hooks], limits)
        incognito = MemoryJournal(SessionView(), limits.incognito_bytes)
        own = SessionStore(self.journal, incognito, settings)
        self._environment.failures = Failures(settings.clock)
        self._local = LocalSessions(own, self.bus, registry, self._environment, settings)
        self._sweeper = Sweeper(retention, self._local, clock) if retention else None
        reads, mail = self._route(self._local)
        family, billing = Family(reads, mail, settings), Billing(mail, registry, settings)
        self._ports = Ports(reads, mail, family, registry, settings, billing, self._local.admission)
        self.sessions = Sessions(self._ports)
        self._instances = Instances(own, self._local, self._local.publisher, registry, settings)

    def _route(self, local: LocalSessions) -> tuple[SessionStore, Mail]:
        """How callers read and reach sessions. Shards put their own ports here."""
        return local.store, local

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        """Open the store, start the plugins, and then resume what was left unfinished.

        Raises:
            StoreLocked: Another process writes the store.
            PluginError: A plugin failed to start.
        """
        if self.loop or self._stopping:
            raise InvalidArgument("a Runtime starts only once; make a new one")
        self.loop = self.bus.loop = self._settings.loop = asyncio.get_running_loop()
        local, ports, exits = self._local, self._ports, self._exits
        try:
            await self.journal.open()
            end_waits = partial(local.waiters.fail, None, RuntimeStopped("the runtime has stopped"))
            exits.callback(end_waits)
            exits.push_async_callback(self.journal.close)
            self._root = root = await Root.start(self._environment)
            exits.push_async_callback(self._registry.stop, _STOP_SECONDS)
            exits.push_async_callback(root.stop, 4 * _STOP_SECONDS)
            exits.push_async_callback(self.bus.stop, min(self._drain_seconds, _STOP_SECONDS))
            exits.callback(end_waits)  # already here, since subscribers and actors may be waiting
            exits.push_async_callback(local.stop, self._drain_seconds)
            tools = self._runners_type(await root.group("tools", Policy(max_restarts=None)))
            shared = (ports.settings, ports.agents, ports.family, self._hooks, tools)
            await self._instances.start(root)
            local.open(
                JobServices(
                    *shared, local.admission, ports.billing, self._own_handle, self._instances
                )
            )
            if not ports.settings.read_only:
                await self._start_plugins(root)
                local.begin_work(self._resume)
                if self._sweeper and self._resume:
                    self._sweeper.start()
                    exits.push_async_callback(self._sweeper.stop)
                if drive := getattr(self.clock, "_drive", None):  # a test's clock rings the timers
                    exits.enter_context(drive(self))
        except BaseException:
            self._started.set()
            await self.stop()
            raise
        self._started.set()

    def _own_handle(self, session_id: str) -> Session:
        """What a session's tools and hooks get. It reaches nothing of another tenant."""
        return Session(self._ports.of_tenant(tenant_of(session_id)), session_id)

    async def _start_plugins(self, root: Root) -> None:
        for plugin, child in self._registry.each(Child):
            try:
                await root.spawn(child, Policy())
            except Exception as error:
                raise PluginError(
                    f"plugin {plugin!r} cannot start {child.label}: {error}"
                ) from error
        for _, wanted in self._registry.each(Subscriber):
            await self.bus.attach(
                wanted.pattern,
                wanted.target,
                name=wanted.name,
                start=wanted.start,
                concurrency=wanted.concurrency,
                max_attempts=wanted.max_attempts,
            )
        await self._registry.start(self)

    async def stop(self) -> None:
        """Drain to the deadline and release the store. Unfinished turns resume next time."""
        if self.loop and not self.loop.is_closed():
            check_loop(self.loop)
        self._root = None
        self._stopping = self._stopping or asyncio.ensure_future(self._release())
        await asyncio.shield(self._stopping)

    async def _release(self) -> None:
        if self.loop:
            await self._started.wait()  # or what starts later would never be stopped
        self._root = None
        await self._exits.aclose()

    async def spawn(
        self,
        actor_class: type[LoopActor] | type[pykka.ThreadingActor],
        *args: Any,
        name: str = "",
        restart: Restart = "permanent",
        policy: Policy = Policy(),
        **kwargs: Any,
    ) -> pykka.ActorRef[Any]:
        """Start `actor_class(*args, **kwargs)` under a supervisor of its own.

        The ref stays valid across restarts. From a coroutine, use `await greenroom.ask(ref, ...)`.
        """
        if self._root is None:
            raise RuntimeStopped("the runtime is not running; use it with `async with`")
        check_loop(self.loop)
        return await self._root.spawn(Child(actor_class, args, kwargs, name, restart), policy)

    def tenant(self, name: str) -> Tenant:
        """A view of one customer's sessions and events, in which nothing of others shows.

        Raises:
            InvalidArgument: The name is not 1 to 64 of `A-Z a-z 0-9 _ . @ -`.
        """
        return Tenant(self._ports, self.bus, self._instances, name)

    @property
    def ready(self) -> bool:
        """Whether it has started, and has not begun to stop."""
        return self._started.is_set() and self._root is not None

    @property
    def limits(self) -> Limits:
        return self._settings.limits

    def actor(
        self, actor_class: type[DurableActor], key: str = "", *, timeout: float | None = 300.0
    ) -> ActorHandle:
        """A handle on one durable actor. Await its methods; `timeout` is for each call.

        With `scope="session"`, the key is a session's id.

        Raises:
            InvalidArgument: It is no `DurableActor`, or the key is not text of a fit length.
        """
        return self._instances.handle(actor_class, key, timeout)

    async def delete_actor(self, actor_class: type[DurableActor], key: str = "") -> bool:
        """Stop a durable actor and purge its state. Returns whether it had stored any.

        Raises:
            InvalidArgument: As for `actor`; or it is a session's, and is deleted with that.
        """
        return await self._instances.delete(actor_class, key)

    @property
    def awake(self) -> int:
        """How many sessions are in memory."""
        return len(self._local.actors)

    @property
    def agents(self) -> list[Agent]:
        """The default agent first."""
        return [bound.agent for bound in self._ports.agents]

    @property
    def plugins(self) -> Mapping[str, Sequence[object]]:
        """What each plugin provides, by the plugin's name."""
        return self._registry.provided

    def tree(self, sessions: int = 50) -> Node:
        """The supervision tree, with those `sessions` that have the most restarts and mail."""
        cells = list(self._local.actors)
        shown = heapq.nlargest(sessions, reversed(cells), key=lambda c: (c.restarts, c.depth))
        group = Node(
            "sessions",
            "Activations",
            self._root is not None,
            self._local.actors.restarts,
            sum(cell.depth for cell in cells),
            tuple(Node.of(cell, "SessionActor") for cell in shown),
        )
        others = self._root.nodes() if self._root else ()
        failures = self._environment.failures.latest()
        return Node("greenroom", "Runtime", group.running, 0, 0, (group, *others), failures)


def _folder_of(store: Store) -> Path | None:
    if isinstance(store, str) and (store == ":memory:" or "://" in store):
        return None
    return Path(store).resolve() if isinstance(store, (str, os.PathLike)) else None
