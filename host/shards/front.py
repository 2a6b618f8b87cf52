"""`Shards`: a runtime that hosts no session itself, and reaches them all."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

from msgspec.structs import replace

from greenroom.actors import SessionView
from greenroom.bus import GreenroomError, InvalidArgument
from greenroom.kernel import Node, Root, StoreLocked
from greenroom.kernel.journal import PARTITIONS

from . import placement
from .bus import FrontBus
from .directory import Directory
from .link import Link
from .routing import RoutedRuntime
from .wire import HEARTBEAT_SECONDS, SILENCE_SECONDS, ShardUnavailable, pack

_STOP_SECONDS = 45.0  # after this and the drain, a stopping shard must show that it is alive


class Shards(RoutedRuntime):
    """A front end of the shards that serve one store. It has the calls of a `Runtime`.

    The first front end starts the shards, later ones join them, and the last to stop stops them.
    Plugins start in each shard, and not here.

    Args:
        store: A postgresql:// URL that works from every node.
        ray: The cluster's address, as `ray.init` takes it. Unused if this process has joined one.
        shards: How many. Every front end must give the same number.
        setup: Returns more of `Runtime`'s options. It is called here and in each shard, so what
            it makes need not be picklable.
        patience: For how many seconds a call, or starting, waits for a shard that is away.
        hang_seconds: A shard whose event loop stands still for so long is killed, and started
            again. None turns that off.
        actor_options: For Ray, such as `resources` or `runtime_env`. Each shard asks for one CPU.
        options: Those of `Runtime`. They are pickled.
    """

    _bus_type = FrontBus
    bus: FrontBus

    def __init__(
        self,
        store: str,
        *,
        ray: str,
        shards: int,
        setup: Callable[[], Mapping[str, Any]] | None = None,
        patience: float = 60.0,
        hang_seconds: float | None = 30.0,
        actor_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not (isinstance(store, str) and store.startswith(("postgresql://", "postgres://"))):
            raise InvalidArgument("shards share their store, so it must be a postgresql:// URL")
        if not (isinstance(shards, int) and 1 <= shards <= PARTITIONS):
            raise InvalidArgument(f"shards must be from 1 to {PARTITIONS}, not {shards!r}")
        if not (
            hang_seconds is None or (isinstance(hang_seconds, (int, float)) and hang_seconds >= 1)
        ):
            raise InvalidArgument(f"hang_seconds is None or at least 1, not {hang_seconds!r}")
        if find_spec("ray") is None:
            raise GreenroomError(
                "shards need the ray extra; in a clone of greenroom, run: pip install '.[ray]'"
            )
        from greenroom.plugins.postgres import PostgresJournal

        self._tables = PostgresJournal(store, SessionView(), partitions=(), patience=patience)
        self._directory = Directory(None, shards)
        super().__init__(self._tables, **placement.options_of(setup, options))
        if self._settings.read_only or not self._resume:
            raise InvalidArgument("shards always write and resume; to read, use a Runtime")
        if hasattr(self.clock, "_drive"):
            raise InvalidArgument("a Clock works in one process; to advance time, use a Runtime")
        self._resume, self.bus.links = False, self._directory.links
        self._address = ray
        self._actor_options = actor_options or {}
        self._reports: dict[int, tuple[int, Node]] = {}
        self._plan = placement.Plan(
            store=store,
            store_id="",
            shards=shards,
            patience=patience,
            hang_seconds=hang_seconds,
            application=pack((setup, {**options, "workspace": self.workspace})),
        )

    async def _start_plugins(self, root: Root) -> None:
        """Here, that means starting or joining the shards in which they run."""
        plan = self._plan = replace(self._plan, store_id=self._tables.store_id)
        await placement.join(self._address)
        for name in await placement.strangers(plan):
            with suppress(ValueError):  # it has just gone
                if not await self._let_go(stranger := await placement.find(plan, name), ""):
                    raise StoreLocked(
                        f"front ends are serving this store with another shard count ({name}); "
                        f"stop them first. One that was killed counts for {SILENCE_SECONDS:g} s"
                    )
                await placement.end(stranger)
        links = self._directory.links
        self._exits.push_async_callback(self._leave)
        for number in range(plan.shards):
            find = partial(self._find, number)
            links[number] = Link(number, find, plan.patience, front=True)
        await self._await_shards()
        listening = asyncio.gather(*map(self._listen, links.values()), return_exceptions=True)
        self._exits.push_async_callback(_cancel, listening)

    async def _find(self, number: int) -> Any:
        from .shard import Shard  # it needs the extra

        if self._stopping:
            raise ShardUnavailable("this front end is stopping")
        return await placement.find_or_start(Shard, self._plan, number, self._actor_options)

    async def _await_shards(self) -> None:
        loop, patience = asyncio.get_running_loop(), self._plan.patience
        deadline = loop.time() + patience
        while away := [link for link in self._directory.links.values() if not link.up.is_set()]:
            for link in away:
                if isinstance(link.failure, GreenroomError):
                    raise link.failure
                if isinstance(link.failure, (TypeError, ValueError)):
                    raise InvalidArgument(f"Ray refused the shards: {link.failure}")
            if loop.time() > deadline:
                why = str(away[0].failure or "") or "has the cluster a free CPU for each shard?"
                raise ShardUnavailable(
                    f"shard {away[0].number} did not start within {patience:g} s; {why}"
                )
            await asyncio.sleep(0.02)

    async def _listen(self, link: Link) -> None:
        while True:
            with suppress(GreenroomError):
                awake, tree, commits = await link.call("status")
                self._reports[link.number] = awake, tree
                for seconds in commits:
                    if self.journal.on_sync:
                        self.journal.on_sync(seconds)
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _leave(self) -> None:
        async def leave(link: Link) -> None:
            unused = link.actor and await self._let_go(link.actor, link.id, placed=link.was_up)
            await link.close()
            if unused:
                await placement.end(link.actor)

        self._settings.accepting = False
        # Subscribers save their place and give up their names while the shards are still there.
        await self.bus.stop(min(self._drain_seconds, 5.0))
        await asyncio.gather(*map(leave, self._directory.links.values()))

    async def _let_go(self, actor: Any, link: str, *, placed: bool = True) -> bool:
        """Have a shard drain unless another front end uses it, and say whether it may be ended."""
        from ray.exceptions import RayError

        seconds = self._drain_seconds + _STOP_SECONDS if placed else 2
        try:
            leaving = actor.leave.remote(link)
            while True:
                with suppress(TimeoutError):
                    return bool(await asyncio.wait_for(leaving, seconds))
                if not placed:
                    return True
                # Its actors may have longer `shutdown` times, so wait for as long as it answers.
                await asyncio.wait_for(actor.__ray_ready__.remote(), SILENCE_SECONDS)
        except (TimeoutError, RayError):
            return True  # a front end that still wants it starts it again

    @property
    def awake(self) -> int:
        """How many sessions are in the shards' memory, as of about a second ago."""
        return sum(awake for awake, _ in self._reports.values())

    def tree(self, sessions: int = 50) -> Node:
        """Each shard's supervision tree, as of about a second ago, with up to 50 sessions."""
        shards = []
        for number, link in self._directory.links.items():
            node = Node(self._plan.name(number), "Runtime", link.up.is_set(), 0, 0, ())
            if number in self._reports:
                report = self._reports[number][1]
                group, *others = report.children
                group = replace(group, children=group.children[:sessions])
                node = replace(node, children=(group, *others), failures=report.failures)
            shards.append(node)
        own = self._root.nodes() if self._root else ()
        failures = self._environment.failures.latest()
        return Node("greenroom", "Shards", self._root is not None, 0, 0, (*shards, *own), failures)


async def _cancel(work: asyncio.Future[Any]) -> None:
    work.cancel()
    await asyncio.wait([work])
    with suppress(asyncio.CancelledError):
        work.result()
