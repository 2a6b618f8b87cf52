"""Lets a step start only when its tenant has room and its model a slot. Until then it can sleep.

A turn that waits is paused in the journal, and all that is in memory is its `Slot`. When that is
granted, the session is woken, stores that the turn goes on, and starts the step. So a crash is
never held against a turn that only waited, and after a restart each joins the queue again.
"""

import asyncio
import sys
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Literal

from greenroom.bus import GreenroomError
from greenroom.kernel import MailboxFull

from ..ports.capacity import Capacity, Slot
from ..ports.model import Model
from ..rules.decision import Command
from ..rules.state import RunningTurn, SessionState
from ..rules.turns import Admit, AwaitAdmission
from ..values.events import TurnPaused
from ..values.fair_queue import Place
from ..values.options import TurnOptions
from .agents import AgentRegistry

StepStage = Literal["started", "held"] | None
"""A step is "held" while the report that its model is unavailable is on its way to the disk."""

_LONG_QUEUE = 1000


def place_of(state: SessionState) -> Place:
    row, has_steps = state.listing, bool(state.turn and state.turn.steps)
    return Place(row.tenant, row.root, has_steps or bool(row.ancestors), has_steps)


class Admission:
    """The slots of a runtime's steps that have yet to start. `wake` must not raise."""

    def __init__(self, agents: AgentRegistry, wake: Callable[[str], object]) -> None:
        self._agents = agents
        self._wake = wake
        self._slots: dict[str, tuple[str, Slot]] = {}
        """By session: the message that the step follows, and its slot."""
        self._rooms: dict[str, Capacity] = {}
        """By tenant, for those that have `turns_at_once`."""
        self._turns: dict[str, tuple[str, Slot]] = {}
        """By root session: its turn, and that turn's place in its tenant's room."""

    def __len__(self) -> int:
        return len(self._slots) + len(self._turns)

    def set_room(self, tenant: str, turns_at_once: int | None) -> None:
        if room := self._rooms.get(tenant):
            room.resize(turns_at_once or sys.maxsize)
        if turns_at_once is None:
            self._rooms.pop(tenant, None)
        elif room is None:
            self._rooms[tenant] = Capacity(turns_at_once)

    def require_room(self, state: SessionState, options: TurnOptions) -> None:
        """Refuse new input that would join too long a queue."""
        tenant, model = state.listing.tenant, self.model_of(state, options)
        for capacity in (model and model.capacity, self._rooms.get(tenant or "")):
            if capacity and capacity.waiting(tenant) >= capacity.max_waiting:
                raise MailboxFull(f"{capacity.max_waiting:,} turns are waiting; try again later")

    def review(self, state: SessionState, step: StepStage) -> Command | None:
        """Claim or give up slots to suit the state, and say what to store of that."""
        row, turn = state.listing, state.turn
        if row.damage or row.quarantined or not row.working or self._is_stuck(state):
            turn = None
        if self._turns and self._turns.get(row.id, ("",))[0] != (turn and turn.id):
            _release(self._turns, row.id)
        if step:  # a step does not wait for `Admit` to be stored, and that may have failed
            return Admit() if row.admission and step == "started" else None
        if turn is None or turn.calls:
            if turn and row.tenant:  # its calls go on whether or not there is room
                self._claim_room(state, turn)
            _release(self._slots, row.id)
            return None
        if paused := self._claim_room(state, turn):
            _release(self._slots, row.id)  # those who have the room may be waiting for it
        elif (paused := self._claim_slot(state, turn)) is None:
            return Admit() if row.admission else None
        is_stored = row.admission and row.admission.kind == paused.waits_for
        return None if is_stored else AwaitAdmission(turn.after, paused)

    def _is_stuck(self, state: SessionState) -> bool:
        """Whether a turn needs no room, as it waits for other code or stands behind an approval."""
        if not (state.listing.tenant and (turn := state.turn)):
            return False
        if self._agents.find(state.agent) is None:
            return True
        if turn.problem:  # it is replayed, but no further than its records
            return not state.listing.admission
        calls = turn.calls.values() if state.listing.approvals else ()
        return bool(calls) and not any(call.started or call.approved for call in calls)

    def _claim_room(self, state: SessionState, turn: RunningTurn) -> TurnPaused | None:
        row = state.listing
        if not (row.tenant and (room := self._rooms.get(row.tenant))) or row.ancestors:
            return None
        if row.id not in self._turns:
            self._turns[row.id] = turn.id, self._join(state, room)
        return None if self._turns[row.id][1].granted else TurnPaused("quota", "turns_at_once")

    def _claim_slot(self, state: SessionState, turn: RunningTurn) -> TurnPaused | None:
        model = self.model_of(state, turn.options)
        if model is None or (capacity := model.capacity) is None:
            _release(self._slots, state.listing.id)
            return None
        after, slot = self._slots.get(state.listing.id, ("", None))
        if not (slot and after == turn.after and slot.capacity is capacity):
            # Held before a restart. One that has a slot was held here, maybe for another model.
            was_held = slot is None and turn.held_since is not None
            slot = self.join(state, capacity, *(capacity.resume_held() if was_held else ()))
        return None if slot.granted else TurnPaused("model", model.name, capacity.problem)

    def join(
        self, state: SessionState, capacity: Capacity, after: float = 0, failed_at: float = inf
    ) -> Slot:
        """Queue the turn's next step for a model's slot, now or after some seconds."""
        assert state.turn is not None
        _release(self._slots, state.listing.id)
        slot = self._join(state, capacity, after, failed_at)
        self._slots[state.listing.id] = state.turn.after, slot
        return slot

    def _join(
        self, state: SessionState, capacity: Capacity, after: float = 0, failed_at: float = inf
    ) -> Slot:
        slot = Slot(capacity, place_of(state), failed_at)
        slot.join(after)
        if not slot.granted:
            soon = asyncio.get_running_loop().call_soon
            slot.on_grant = partial(soon, self._wake, state.listing.id)
        return slot

    def is_far_back(self, session_id: str) -> bool:
        """Whether the session has joined so long a queue that it should sleep at once.

        Every session that is awake makes the garbage collector's pauses longer, for all tenants.
        """
        if not (claim := self._slots.get(session_id) or self._turns.get(session_id)):
            return False
        _, slot = claim
        return slot.capacity.waiting(slot.place.tenant) > max(_LONG_QUEUE, slot.capacity.slots)

    def take(self, session_id: str) -> Slot | None:
        """Hand over the slot of a step that starts now."""
        return self._slots.pop(session_id, ("", None))[1]

    def withdraw(self, session_id: str) -> None:
        _release(self._slots, session_id)
        _release(self._turns, session_id)

    def close(self) -> None:
        # Those that wait go first, or each would be granted the slot of the one before.
        claims = [slot for _, slot in (*self._slots.values(), *self._turns.values())]
        for slot in sorted(claims, key=lambda slot: slot.granted):
            slot.release()
        self._slots.clear()
        self._turns.clear()

    def model_of(self, state: SessionState, options: TurnOptions) -> Model | None:
        bound = self._agents.find(state.agent)
        if not (bound and bound.loop.waits_for_model):
            return None
        try:
            return self._agents.model_for(bound.agent, state.listing.models, options.model)
        except GreenroomError:  # the step will say so
            return None


def _release(claims: dict[str, tuple[str, Slot]], session_id: str) -> None:
    if claim := claims.pop(session_id, None):
        claim[1].release()
