"""The sessions of this process: wakes their actors, deletes them, and drains them on stopping."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from greenroom.bus import Bus, Event, RuntimeStopped
from greenroom.bus.errors import check_loop
from greenroom.kernel import (
    Activations,
    Alarm,
    Environment,
    Restarted,
    SessionDamaged,
    SessionNotFound,
)

from ..rules import turns
from ..values.records import TurnResult
from .actor import SessionActor
from .admission import Admission
from .agents import AgentRegistry
from .job import JobServices
from .mail import Ending, Reload, SignalWanted, Watch
from .mail_hold import MailHolds
from .outbox import Batcher, Outbox
from .publisher import Publisher
from .settings import Settings
from .store import Store
from .waiters import TurnWaiters

_DRAIN_POLL = 0.005
_LAST_APPENDS_SECONDS = 5.0


class LocalSessions:
    """Implements `Mail`."""

    def __init__(
        self,
        store: Store,
        bus: Bus,
        agents: AgentRegistry,
        environment: Environment,
        settings: Settings,
    ) -> None:
        self.store = store
        self.waiters = TurnWaiters(store, agents, settings.read_only)
        self.publisher = Publisher(bus, self.waiters, self._tell_of_signal_wait)
        self.actors = Activations(
            self._constructor,
            lambda error: turns.Quarantine(f"its actor kept failing with {type(error).__name__}"),
            environment,
            settings.policy,
            max_active=settings.max_active,
            idle_seconds=settings.idle_seconds,
            mailbox=settings.limits.mailbox,
        )
        self.admission = Admission(agents, self._admit)
        self.holds: MailHolds | None = None
        self._bus = bus
        self._settings = settings
        self._batcher = Batcher()
        self._services: JobServices | None = None
        self._alarm = Alarm([store.journal, store.incognito], self.wake, settings.clock)
        self._alarm_task: asyncio.Task[None] | None = None
        environment.on_restart = self._announce_restart

    def open(self, services: JobServices) -> None:
        """Take commands. Jobs wait for `begin_work`, so that the plugins can start first."""
        self._services, self._settings.accepting = services, True
        services.billing.expect_repeats()

    def begin_work(self, resume: bool) -> None:
        self._settings.working = True
        if resume:
            self._alarm_task = asyncio.create_task(self._alarm.run())

    def _constructor(self, session_id: str) -> Callable[[], SessionActor]:
        if (services := self._services) is None:
            raise RuntimeStopped("the runtime is not running; use it with `async with`")
        outbox = Outbox(self.store, self.publisher, self._batcher)
        waking = (self.store, self.waiters, self._alarm, self.actors.put_away)
        return partial(SessionActor, session_id, outbox, services, *waking)

    async def wake(self, session_id: str) -> None:
        """Have a session do what is due."""
        with suppress(SessionNotFound, SessionDamaged):
            await self.ask(session_id, turns.Tick(), urgent=True)

    def _admit(self, session_id: str) -> None:
        """A session that cannot go on gives its slot back, and one whose store fails retries."""
        with suppress(RuntimeStopped):
            woken = self.actors.ask(session_id, turns.Tick(), urgent=True)
            woken.add_done_callback(asyncio.Future.exception)

    def _tell_of_signal_wait(self, ancestor: str) -> None:
        if cell := self.actors.get(ancestor):  # one that is asleep has no sub-agent running
            cell.post(SignalWanted(), urgent=True)

    def _announce_restart(self, restarted: Restarted, session_id: str | None) -> None:
        now = self._settings.clock()
        self._bus.emit(Event(restarted.topic, session_id, None, None, now, restarted))

    # The mail port

    def ask(self, session_id: str, message: object, *, urgent: bool = False) -> asyncio.Future[Any]:
        check_loop(self._settings.loop)
        if self.holds:
            return self.holds.ask(session_id, message, urgent)
        return self.actors.ask(session_id, message, urgent=urgent)

    async def wait(self, session_id: str, turn_id: str, ending: Ending | None = None) -> TurnResult:
        check_loop(self._settings.loop)
        return await self.waiters.wait(session_id, turn_id, ending)

    @asynccontextmanager
    async def watch(self, session_id: str) -> AsyncIterator[Watch]:
        async with self._bus.watch(session_id) as live:
            yield live, self.publisher.text_so_far(session_id)

    async def delete(self, session_id: str) -> None:
        evictions: list[asyncio.Task[None]] = []
        journal = self.store.journal_of(session_id)

        def on_commit(tombstones: list[Event]) -> None:
            # As a task, it comes after the publishing of the events that were stored before.
            evictions.append(asyncio.create_task(self._evict(tombstones)))

        async def delete_and_evict() -> None:
            try:
                await journal.delete(session_id, self._settings.clock(), on_commit)
            finally:
                await asyncio.gather(*evictions)

        await asyncio.shield(delete_and_evict())

    async def _evict(self, tombstones: list[Event]) -> None:
        for tombstone in tombstones:
            self.publisher.publish(tombstone)
        gone = [tombstone.session_id or "" for tombstone in tombstones]
        awake = [session_id for session_id in gone if self.actors.get(session_id)]
        # One that is awake gives up its place itself, as it cancels the request that it is making.
        for session_id in gone:
            if not self.actors.get(session_id):
                self.admission.withdraw(session_id)
        with suppress(RuntimeStopped):
            reloads = [self.ask(session_id, Reload(), urgent=True) for session_id in awake]
            ends = await asyncio.gather(*reloads, return_exceptions=True)
            for session_id, end in zip(awake, ends, strict=True):
                if isinstance(end, BaseException):
                    self.admission.withdraw(session_id)
        for session_id in awake:
            self.actors.put_away(session_id)
        if self._services:
            await self._services.instances.remove(gone)

    # Stopping

    async def stop(self, seconds: float) -> None:
        """Give turns half the time to finish, and the tools that are then running the rest."""
        self._settings.accepting = False
        if self._alarm_task:
            self._alarm_task.cancel()
            await asyncio.wait([self._alarm_task])
        await self._drain(seconds / 2, tools_only=False)
        self._settings.working = False
        self.admission.close()
        await self._drain(seconds / 2, tools_only=True)
        actors = list(self._running())
        for actor in actors:
            if actor.has_turn_to_pause:
                actor.actor_inbox.post(turns.Pause(), urgent=True)
        if self._services:
            await self._services.billing.settle(_LAST_APPENDS_SECONDS)
        await self.actors.stop(1.0)
        self.admission.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_APPENDS_SECONDS):
                for actor in actors:
                    await actor.outbox.settled()

    async def _drain(self, seconds: float, tools_only: bool) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while loop.time() < deadline and any(self.busy(tools_only)):
            await asyncio.sleep(_DRAIN_POLL)

    def busy(self, tools_only: bool = False) -> Iterator[str]:
        """The sessions that have mail, unsynced events or a job that is not merely waiting."""
        for cell in self.actors:
            if cell.depth or (isinstance(cell.actor, SessionActor) and cell.actor.busy(tools_only)):
                yield cell.name

    def _running(self) -> Iterator[SessionActor]:
        return (cell.actor for cell in self.actors if isinstance(cell.actor, SessionActor))
