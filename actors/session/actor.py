"""The session's actor: a thin shell around the rules.

For each command it decides, hands the events to the outbox, and starts or cancels jobs to match
the new state. It does not wait for the disk, so its state may run ahead of the journal. Replies,
events and tools wait for the sync, so none sees unsynced state. If an append fails, the state is
dropped and rebuilt, and jobs repeat their reports until they are stored.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from greenroom.bus import Event, GreenroomError, RuntimeStopped
from greenroom.bus.tenancy import tenant_of
from greenroom.kernel import (
    Alarm,
    JournalError,
    SessionDamaged,
    SessionNotFound,
    VirtualActor,
)

from ..rules.decision import Command, Decision, decide
from ..rules.record import Create
from ..rules.state import SessionState
from ..rules.turns import Resume, Send, Tick
from ..values import events as ev
from . import backlog, inputs
from .billing import MINUTE
from .job import JobServices
from .mail import Ending, Inspect, PendingReplies, Reload, SignalWanted
from .outbox import Outbox
from .requests import InputLine, ScreenedSend, SlowRequest
from .scheduler import Scheduler
from .snapshots import StateLoader
from .step import StepJob
from .store import Store
from .waiters import TurnWaiters

_MOST_PENDING = 256  # events that may wait for the disk before the mailbox waits too
_AT_A_TIME = 1024  # items of a fork's or an import's history in one round of the loop
_RETRY_SECONDS = 0.25
_UNWIND_SECONDS = 0.02
_LONGEST_TIMER = 60.0  # the wall clock may jump, and the loop's does not


class SessionActor(VirtualActor):
    def __init__(
        self,
        session_id: str,
        outbox: Outbox,
        services: JobServices,
        store: Store,
        waiters: TurnWaiters,
        alarm: Alarm,
        put_away: Callable[[str], object],
    ) -> None:
        super().__init__()
        self._id = session_id
        self.outbox = outbox
        self._services = services
        self._settings = services.settings
        self._agents = services.agents
        self._store = store
        self._waiters = waiters
        self._alarm = alarm
        self._put_away = put_away
        self._loader = StateLoader(services.agents, services.settings.limits)
        self._jobs = Scheduler(services, self.actor_inbox, outbox, self._update_jobs)
        self._state: SessionState | None = None
        self._nonce = ""
        self._resumed = False
        self._sync_before_jobs = False
        self._timer: asyncio.TimerHandle | None = None
        is_screened = "on_input" in services.hooks.points or tenant_of(session_id)
        self._screening = InputLine() if is_screened else None
        outbox.on_failure = self._roll_back

    def on_start(self) -> None:
        if self.actor_inbox.restarts:
            self._services.billing.expect_repeats()
            reset, now = ev.TurnReset(), self._settings.clock()
            self.outbox.show(Event(reset.topic, self._id, None, None, now, reset))
            self._tick_after()

    def deliver(self, message: Any) -> Any:
        """In place of `on_receive`, since a session takes no proxy calls."""
        state = self._state
        if type(message) is SignalWanted:
            self._jobs.signals_checked_at = 0
            return self._update_jobs()
        if (
            state is None
            or self.outbox.pending >= _MOST_PENDING
            or state.listing.damage
            or type(message) in (Reload, Create)
            or (state.has_keys and inputs.key_of(message) is not None)
            or (state.unloaded and backlog.needed(state, message))
            or (self.outbox.pending and backlog.is_large(message))
        ):
            return self._receive_after_reading(message)
        return self._receive(state, message)

    async def _receive_after_reading(self, message: Any) -> None:
        if isinstance(message, Reload) or await self._was_mended():
            await self.outbox.settled()
            self._state = None
        state = await self._settled_state()
        if isinstance(message, Reload):
            return
        if isinstance(message, Create) and not state.listing.seq:
            ancestors = message.created.ancestors
            state.inherited = await self._store.inherited_metadata(self._id, ancestors)
        if state.unloaded and not state.listing.damage:
            await self._load_inputs(state, backlog.needed(state, message))
        first = await inputs.earlier(self._store, state, message)
        if self._state is not state:  # an append of `_resume` has failed meanwhile
            raise JournalError("the store failed; retrying with the same key is safe")
        if first:
            self.outbox.reply(self.actor_inbox.defer(), (first.turn_id, None))
        elif type(message) is Create and len(message.history) > _AT_A_TIME:
            await self._create_in_steps(state, message)
        else:
            self._receive(state, message)
        if self._settings.read_only:  # the writer will not tell us of changes
            self._state = None

    def _receive(
        self, state: SessionState, message: Command | Inspect | PendingReplies | SlowRequest
    ) -> None:
        value: object
        if self._screening and type(message) is Send and not message.screened:
            message = ScreenedSend(message.input, self._screening)
        try:
            if type(message) is Send:
                value = self._accept(state, message)
            elif isinstance(message, Command):
                value = self._decide(state, message)
            elif not (state.listing.seq or state.listing.damage):
                raise SessionNotFound.named(self._id)
            elif isinstance(message, Inspect):
                value = message.read(state)
            elif isinstance(message, PendingReplies):
                value = self._jobs.pending_replies()
            else:
                message.serve(self._jobs.make(StepJob, state, ""), partial(self._decision, state))
                return
        except GreenroomError as refusal:  # it, too, may rest on events that are not yet stored
            value = refusal
        self.outbox.reply(self.actor_inbox.defer(), value)

    async def _create_in_steps(self, state: SessionState, create: Create) -> None:
        decision = self._decision(state)
        for count, _ in enumerate(create.steps(decision), 1):
            if not count % _AT_A_TIME:
                await asyncio.sleep(0)
        self._commit(state, decision.events)
        self.outbox.reply(self.actor_inbox.defer(), None)

    def _accept(self, state: SessionState, send: Send) -> tuple[str, Ending | None]:
        if state.listing.seq:
            send = inputs.checked(self._services, state, send)
        turn_id = str(self._decide(state, send)[0].turn_id)
        return turn_id, None if send.input.due else self._waiters.expect(self._id, turn_id)

    def _decision(self, state: SessionState) -> Decision:
        settings = self._settings
        if state.listing.damage:
            raise SessionDamaged(state.listing.damage)
        if settings.read_only:
            raise JournalError("the store was opened read-only")
        in_flight = partial(self._jobs.in_flight, state)
        return Decision(state, settings.clock(), self._nonce, settings.limits, in_flight)

    def _decide(self, state: SessionState, command: Command) -> list[Event]:
        turn = state.turn
        events = decide(self._decision(state), command)
        if events and self._jobs.trace:
            self._jobs.trace.follow(turn, state, events)
        return self._commit(state, events)

    def _commit(self, state: SessionState, events: list[Event]) -> list[Event]:
        if events:
            self.outbox.store(events, state.listing)
            if self._services.hooks.topics:
                self._jobs.run_hooks(state, events)
            if not self._loader.follows(state.listing.agent):
                self._state = None  # the new agent may see more of the history than is in memory
                self._tick_after()
                return events
            self._loader.trim(state)
            if state.waiting:
                backlog.unload(state, events)
            if state.listing.seq >= self._loader.snapshot_due:
                self._save_snapshot(state)
            last = type(events[-1].data)
            if (last is ev.RunSuspended and not state.listing.working) or (
                last is ev.TurnPaused and self._services.admission.is_far_back(self._id)
            ):
                self.outbox.stored().add_done_callback(self._sleep_soon)
        self._update_jobs(events)
        return events

    def _update_jobs(self, events: Sequence[Event] | None = None) -> None:
        """`events`, if given, are all that has happened since the last time."""
        if (state := self._state) is None:
            return
        review = self._services.admission.review
        if self._settings.working and (command := review(state, self._jobs.step_stage(state))):
            self._decide(state, command)
            return
        unsynced = self._sync_before_jobs and self.outbox.pending > 0
        self._jobs.reconcile(state, self._settings.working and not unsynced, events)
        if unsynced:
            self.outbox.stored().add_done_callback(self._start_jobs_once_synced)
        row = state.listing
        if state.unloaded and backlog.needed(state) and not row.damage:
            self._tick_after()
        if (row.timers or row.approvals or row.waits) and (due := row.next_due()):
            self._tick_after(min((due - self._settings.clock()).total_seconds(), _LONGEST_TIMER))

    def _start_jobs_once_synced(self, stored: asyncio.Future[None]) -> None:
        if not stored.exception() and self._sync_before_jobs and self.actor_inbox.actor is self:
            self._sync_before_jobs = False
            self._update_jobs()

    # Reading the journal

    async def _settled_state(self) -> SessionState:
        """The state, with nothing on its way to the disk."""
        await self.outbox.settled()
        while self._state is None:
            try:
                state = await self._loader.load(self._store.journal_of(self._id), self._id)
                await self._read_surroundings(state)
            except JournalError:
                self._tick_after(_RETRY_SECONDS)
                raise
            self._state = state
            self._nonce = f"{self._settings.random.getrandbits(64):016x}"
            if state.listing.damage:
                self._waiters.fail(self._id, SessionDamaged(state.listing.damage))
            self._resume(state)
            self._save_snapshot(state)
            self._update_jobs()
        return self._state

    async def _read_surroundings(self, state: SessionState) -> None:
        row, services = state.listing, self._services
        if row.ancestors:
            state.inherited = await self._store.inherited_metadata(self._id, row.ancestors)
        elif row.tenant and (row.running or row.queued or row.timers):
            with suppress(RuntimeStopped, SessionDamaged):  # its next request will say so
                quota = await services.billing.quota(row.tenant)
                services.admission.set_room(row.tenant, quota.turns_at_once)

    async def _load_inputs(self, state: SessionState, turn_ids: set[str]) -> None:
        try:
            await backlog.load(self._store.journal_of(self._id), state, turn_ids)
            if self._state is not state:  # an append of `_resume` has failed meanwhile
                raise JournalError("the store failed; retrying with the same key is safe")
        except GreenroomError:
            self._roll_back()
            raise
        if turn_ids and not state.turn and not self._settings.read_only:
            self._decide(state, Tick())

    async def _was_mended(self) -> bool:
        if not (self._state and self._state.listing.damage):
            return False
        row = await self._store.journal_of(self._id).entry(self._id)
        return row is not None and not row.damage

    def _resume(self, state: SessionState) -> None:
        row, settings = state.listing, self._settings
        paused = state.turn and state.turn.paused and settings.working  # `Resume` was not stored
        if (self._resumed and not paused) or row.damage or settings.read_only:
            return
        self._resumed = True
        if row.seq and self._agents.find(state.agent):
            # The count of crashes must be on disk before the work that may crash again.
            self._sync_before_jobs = row.working
            self._decide(state, Resume())

    def _roll_back(self) -> None:
        self._state, self._sync_before_jobs = None, True
        self._services.billing.expect_repeats()
        self._tick_after(_RETRY_SECONDS)

    def _save_snapshot(self, state: SessionState) -> None:
        async def save(stored: asyncio.Future[None], seq: int, snapshot: bytes) -> None:
            with suppress(GreenroomError):  # it is only a cache
                await stored
                await self._store.journal.save_snapshot(self._id, seq, snapshot)

        if not self._settings.read_only and (snapshot := self._loader.snapshot(state)):
            self.create_task(save(self.outbox.stored(), state.listing.seq, snapshot))

    # Time and sleep

    def _tick_after(self, seconds: float = 0) -> None:
        """Look for work after a while, even if no mail comes."""

        def tick() -> None:
            self._timer = None
            if self.actor_inbox.actor is self and not self._settings.read_only:
                # Nobody waits for the answer, and a failure to store brings the next tick.
                done = self.actor_inbox.ask(Tick(), urgent=True)
                done.add_done_callback(asyncio.Future.exception)

        loop = self.actor_inbox.loop
        if self._timer is None or self._timer.when() > loop.time() + seconds:
            if self._timer:
                self._timer.cancel()
            self._timer = loop.call_later(max(seconds, 0.001), tick, context=Context())

    def _sleep_soon(self, _: object) -> None:
        """A long wait should hold no memory. The job's task needs a moment to unwind."""
        self.actor_inbox.loop.call_later(_UNWIND_SECONDS, self._put_away, self._id)

    @property
    def has_turn_to_pause(self) -> bool:
        if (state := self._state) is None or not (state.listing.working and self._resumed):
            return False
        return not state.listing.admission and self._agents.find(state.agent) is not None

    def busy(self, tools_only: bool) -> bool:
        return self.outbox.pending > 0 or self._jobs.busy(tools_only)

    def can_sleep(self) -> bool:
        if self.outbox.pending or self._jobs.holding or self.has_turn_to_pause:
            return False
        sent = self._state and self._state.recent_inputs
        if sent and self._settings.accepting and sent[-1] > self._settings.clock() - MINUTE:
            return False  # a ledger would forget them
        return self._state is not None or self._timer is None

    def on_cut_off(self) -> None:
        self._jobs.stop()
        if self._timer:
            self._timer.cancel()

    def on_sleep(self) -> None:
        self.on_cut_off()
        if self._state and (due := self._state.listing.next_due()):
            self._alarm.expect(due)
        self._state = None  # the actor is in a cycle, which only a collection frees
