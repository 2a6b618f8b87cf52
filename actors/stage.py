"""What the sessions of one runtime share, and the way to each of them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from greenroom.bus import Bus, Event, InvalidArgument, RuntimeStopped
from greenroom.bus.retry import backoff
from greenroom.kernel import (
    Activations,
    Alarm,
    Environment,
    JournalError,
    LimitExceeded,
    Limits,
    MailboxFull,
    Policy,
    Restarted,
    SessionDamaged,
    SessionNotFound,
)
from greenroom.kernel.journal import Journal, MemoryJournal

from . import commands as cmd
from . import compaction
from . import events as ev
from .endings import Endings
from .hooks import Hooks
from .listing import Listing, SessionView
from .messages import Message
from .outbox import Courier, Outbox
from .pen import quarantined
from .roster import Roster
from .session_actor import Reload, SessionActor
from .tool_actor import Toolbox

T = TypeVar("T")

_FIRST_RETRY, _LONGEST_RETRY = 0.02, 2.0
_DRAIN_POLL = 0.005
_LAST_APPENDS_SECONDS = 5.0


class Settings(Struct, frozen=True, kw_only=True):
    """See `Runtime`."""

    deps: Any
    workspace: Path
    limits: Limits
    policy: Policy
    max_active: int
    idle_seconds: float
    read_only: bool
    resume: bool
    clock: Callable[[], datetime]


class Stage:
    toolbox: Toolbox
    _loop: asyncio.AbstractEventLoop

    def __init__(
        self,
        journal: Journal[Listing],
        bus: Bus,
        roster: Roster,
        hooks: Hooks,
        environment: Environment,
        settings: Settings,
    ) -> None:
        self.journal = journal
        self.incognito = MemoryJournal(SessionView(), settings.limits.incognito_bytes)
        self.bus = bus
        self.roster = roster
        self.hooks = hooks
        self.settings = settings
        self.limits = settings.limits
        self.clock = settings.clock
        self.random = environment.random
        self.courier = Courier()
        self.endings = Endings(self)
        self.drafts: dict[str, list[Event]] = {}
        """For each session, the deltas published since its last message."""
        self.accepting = False
        """Whether new input is taken."""
        self.working = False
        """Whether sessions start new work."""
        self.alarm = Alarm([journal, self.incognito], self._wake, self.clock)
        self.sessions = Activations(
            self._constructor,
            lambda error: cmd.Quarantine(f"its actor kept failing with {type(error).__name__}"),
            environment,
            settings.policy,
            max_active=settings.max_active,
            idle_seconds=settings.idle_seconds,
            mailbox=settings.limits.mailbox,
        )
        self.ask: Callable[..., asyncio.Future[Any]] = _not_started
        """Sends a command to a session, and wakes it if need be."""
        self._alarm_task: asyncio.Task[None] | None = None
        environment.on_restart = self._announce_restart

    def open(self) -> None:
        """Take commands. Work waits for `begin_work`, so that the plugins can start first."""
        self.ask, self.accepting = self.sessions.ask, True
        self._loop = asyncio.get_running_loop()

    def begin_work(self, resume: bool) -> None:
        self.working = True
        if resume:
            self._alarm_task = asyncio.create_task(self.alarm.run())

    # Reaching sessions

    def _constructor(self, session_id: str) -> Callable[[], SessionActor]:
        if asyncio.get_running_loop() is not self._loop:
            raise InvalidArgument(
                "the runtime was started on another event loop; keep to one asyncio.run(), "
                "or use greenroom.blocking() from other threads"
            )
        return partial(SessionActor, self, session_id, Outbox(self))

    def journal_of(self, session_id: str) -> Journal[Listing]:
        return self.incognito if session_id in self.incognito else self.journal

    async def listing(self, session_id: str) -> Listing:
        if (row := await self.journal_of(session_id).entry(session_id)) is None:
            raise SessionNotFound.named(session_id)
        return row

    async def require_same(self, row: Listing) -> None:
        """Call it after reading many pages: a delete cuts them short, and raises nothing."""
        if (await self.listing(row.id)).created_at != row.created_at:
            raise SessionNotFound(f"session {row.id!r} was deleted")

    async def event(self, session_id: str, seq: int | None) -> Event | None:
        if not seq:
            return None
        page = await self.journal_of(session_id).read(session_id, after=seq - 1, limit=1)
        return page[0] if page else None

    async def input_with_key(self, session_id: str, key: str) -> Event | None:
        return await self.event(session_id, await self.journal_of(session_id).find(session_id, key))

    async def create(
        self,
        session_id: str,
        created: ev.SessionCreated,
        parent: str | None = None,
        history: Sequence[object] = (),
    ) -> None:
        if parent is not None:
            above = await self.listing(parent)
            if len(above.ancestors) >= self.limits.session_depth:
                raise LimitExceeded(
                    f"sessions may be nested {self.limits.session_depth} deep, and no deeper"
                )
            if created.incognito and not above.incognito:
                raise InvalidArgument(f"an incognito session cannot be a child of {parent!r}")
            created = replace(
                created, ancestors=(*above.ancestors, parent), incognito=above.incognito
            )
        await self.ask(session_id, cmd.Create(created, history))

    async def compact(self, session_id: str) -> Message | None:
        return await compaction.on_demand(self, session_id)

    async def insist(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Try until the store takes it. This is how finished work is held through a full disk."""
        failures = 0
        while True:
            try:
                return await attempt()
            except (JournalError, MailboxFull):
                failures += 1
                await asyncio.sleep(self.backoff(failures))

    def backoff(self, failures: int) -> float:
        return backoff(failures, _FIRST_RETRY, _LONGEST_RETRY, self.random)

    async def _wake(self, session_id: str) -> None:
        with suppress(SessionNotFound, SessionDamaged):
            await self.ask(session_id, cmd.Tick(), urgent=True)

    # Publishing

    def publish(self, event: Event) -> None:
        """Tell of an event that is now stored."""
        session_id, topic = event.session_id or "", event.topic
        self.bus.emit(event)
        if topic == "message.added":
            self.drafts.pop(session_id, None)
        elif topic == "turn.finished":
            self.endings.settle(session_id, event.turn_id or "", event.data)
            if (draft := self.drafts.get(session_id)) and draft[0].turn_id == event.turn_id:
                del self.drafts[session_id]
        elif topic.startswith("approval."):
            self._show_ancestors(session_id, event)
        elif topic == "session.quarantined":
            self.endings.fail(session_id, quarantined(session_id, event.data.reason))

    def publish_live(self, event: Event) -> None:
        if event.topic == "turn.delta":
            self.drafts.setdefault(event.session_id or "", []).append(event)
        elif event.topic == "turn.reset":
            if not (draft := self.drafts.pop(event.session_id or "", None)):
                return
            event = replace(event, turn_id=draft[0].turn_id)
        self.bus.emit(event)

    def _show_ancestors(self, session_id: str, event: Event) -> None:
        actor = (cell := self.sessions.get(session_id)) and cell.actor
        for ancestor in actor.ancestors if isinstance(actor, SessionActor) else ():
            self.bus.show(ancestor, replace(event, seq=None))

    def _announce_restart(self, restarted: Restarted, session_id: str | None) -> None:
        self.bus.emit(Event("actor.restarted", session_id, None, None, self.clock(), restarted))

    # Ending

    async def delete(self, session_id: str) -> None:
        evictions: list[asyncio.Task[None]] = []

        def on_commit(tombstones: list[Event]) -> None:
            # As a task, it comes after the publishing of the events that were stored before.
            evictions.append(asyncio.create_task(self._evict(tombstones)))

        async def delete_and_evict() -> None:
            try:
                await self.journal_of(session_id).delete(session_id, self.clock(), on_commit)
            finally:
                await asyncio.gather(*evictions)

        await asyncio.shield(delete_and_evict())

    async def _evict(self, tombstones: list[Event]) -> None:
        gone = [tombstone.session_id or "" for tombstone in tombstones]
        for session_id, tombstone in zip(gone, tombstones, strict=True):
            self.drafts.pop(session_id, None)
            self.endings.fail(session_id, SessionNotFound(f"session {session_id!r} was deleted"))
            self.bus.emit(tombstone)
        awake = [session_id for session_id in gone if self.sessions.get(session_id)]
        with suppress(RuntimeStopped):
            reloads = [self.ask(session_id, Reload(), urgent=True) for session_id in awake]
            await asyncio.gather(*reloads, return_exceptions=True)
        for session_id in awake:
            self.sessions.put_away(session_id)

    async def stop(self, seconds: float) -> None:
        """Give turns half the time to finish, and the tools that are then running the rest."""
        self.accepting = False
        if self._alarm_task:
            self._alarm_task.cancel()
            await asyncio.wait([self._alarm_task])
        await self._drain(seconds / 2, tools_only=False)
        self.working = False
        await self._drain(seconds / 2, tools_only=True)
        for cell in self.sessions:
            if isinstance(cell.actor, SessionActor) and cell.actor.has_turn_to_pause:
                cell.post(cmd.Pause(), urgent=True)
        outboxes = [
            cell.actor.outbox for cell in self.sessions if isinstance(cell.actor, SessionActor)
        ]
        await self.sessions.stop(1.0)
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_APPENDS_SECONDS):
                for outbox in outboxes:
                    await outbox.settled()

    async def _drain(self, seconds: float, tools_only: bool) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while loop.time() < deadline and any(
            cell.depth or (isinstance(cell.actor, SessionActor) and cell.actor.busy(tools_only))
            for cell in self.sessions
        ):
            await asyncio.sleep(_DRAIN_POLL)


def _not_started(*_: object, **__: object) -> NoReturn:
    raise RuntimeStopped("the runtime is not running; use it with `async with`")
