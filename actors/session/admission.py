"""Lets a step start only when its model has a slot for it. Until then the session can sleep.

A turn that waits is paused in the journal, and all that is in memory is its `Slot`. When that is
granted, the session is woken, stores that the turn goes on, and starts the step. So a crash is
never held against a turn that only waited, and after a restart each joins the queue again.
"""

import asyncio
from collections.abc import Callable
from functools import partial

from greenroom.bus import GreenroomError
from greenroom.kernel import MailboxFull

from ..ports.capacity import Capacity, Slot
from ..ports.model import Model
from ..rules.decision import Command
from ..rules.state import SessionState
from ..rules.turns import Admit, AwaitModel
from ..values.fair_queue import Place
from ..values.options import TurnOptions
from .agents import AgentRegistry


def place_of(state: SessionState) -> Place:
    row, has_steps = state.listing, bool(state.turn and state.turn.steps)
    return Place(None, row.root, has_steps or bool(row.ancestors), has_steps)


class Admission:
    """The slots of a runtime's steps that have yet to start. `wake` must not raise."""

    def __init__(self, agents: AgentRegistry, wake: Callable[[str], object]) -> None:
        self._agents = agents
        self._wake = wake
        self._slots: dict[str, tuple[str, Slot]] = {}
        """By session: the message that the step follows, and its slot."""

    def __len__(self) -> int:
        return len(self._slots)

    def require_room(self, state: SessionState, options: TurnOptions) -> None:
        """Refuse new input for a model that has too long a queue."""
        model = self._model(state, options)
        if model is None or (capacity := model.capacity) is None:
            return
        if capacity.waiting(place_of(state).tenant) >= capacity.max_waiting:
            raise MailboxFull(
                f"{capacity.max_waiting:,} turns are waiting for {model.name}; try again later"
            )

    def review(self, state: SessionState) -> Command | None:
        """For a session with no step running: claim or give up a slot, and say what to store."""
        row, turn = state.listing, state.turn
        if turn is None or turn.calls or row.damage or row.quarantined:
            self.withdraw(row.id)
            return None
        model = self._model(state, turn.options)
        if model is None or model.capacity is None:
            self.withdraw(row.id)
            return Admit() if row.model_wait else None
        after, slot = self._slots.get(row.id, ("", None))
        if not (slot and after == turn.after and slot.capacity is model.capacity):
            model.capacity.has_answered |= turn.held_since is not None  # before a restart
            slot = self.join(state, model.capacity)
        if slot.granted:
            return Admit() if row.model_wait else None
        return None if turn.paused else AwaitModel(turn.after, model.name, model.capacity.problem)

    def join(self, state: SessionState, capacity: Capacity, after: float = 0) -> Slot:
        assert state.turn is not None
        self.withdraw(session_id := state.listing.id)
        slot = Slot(capacity, place_of(state))
        self._slots[session_id] = state.turn.after, slot
        slot.join(after)
        if not slot.granted:
            slot.on_grant = partial(asyncio.get_running_loop().call_soon, self._wake, session_id)
        return slot

    def take(self, session_id: str) -> Slot | None:
        """Hand over the slot of a step that starts now."""
        return self._slots.pop(session_id, ("", None))[1]

    def withdraw(self, session_id: str) -> None:
        if slot := self.take(session_id):
            slot.release()

    def close(self) -> None:
        # Those that wait go first, or each would be granted the slot of the one before.
        for session_id in sorted(self._slots, key=lambda each: self._slots[each][1].granted):
            self.withdraw(session_id)

    def _model(self, state: SessionState, options: TurnOptions) -> Model | None:
        bound = self._agents.find(state.agent)
        if not (bound and bound.loop.waits_for_model):
            return None
        try:
            return self._agents.model_for(bound.agent, state.listing.models, options.model)
        except GreenroomError:  # the step will say so
            return None
