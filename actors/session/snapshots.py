"""Rebuilds a session's state from the journal, and keeps the cost of doing so bounded."""

import msgspec
from msgspec import Struct

from greenroom.kernel import Limits, SessionDamaged
from greenroom.kernel.journal import Journal, replay

from ..rules.listing import Listing
from ..rules.state import SessionState, apply
from ..values import events as ev
from ..values.history import memory_size, window
from . import backlog
from .agents import AgentRegistry

_VERSION = 3  # of `SessionState` and `apply`; a snapshot of any other is ignored
_EVERY = 512  # events


class _Snapshot(Struct):
    version: int
    window: tuple[int | None, int | None]
    state: SessionState


class StateLoader:
    """Loads one session's state, trims its context as it grows, and says when to snapshot it."""

    def __init__(self, agents: AgentRegistry, limits: Limits) -> None:
        self._agents = agents
        self._limits = limits
        self.snapshot_due = _EVERY
        self._trim_at = 64
        self._agent: str | None = None
        self._window: tuple[int | None, int | None] = (None, None)

    async def load(self, journal: Journal[Listing], session_id: str) -> SessionState:
        """A damaged session is loaded up to the damage, which `listing.damage` then names."""
        state = SessionState.blank(session_id)
        self._plan_snapshot(state)
        self._agent, self._window = None, (None, None)
        if (row := await journal.entry(session_id)) is None:
            return state
        self.follows(row.agent)
        state = self._decode(await journal.load_snapshot(session_id)) or state
        self._plan_snapshot(state)
        try:
            async for event in replay(journal, session_id, state.listing.seq):
                if event.turn_id in state.unloaded and event.topic == ev.TurnStarted.topic:
                    await backlog.load(journal, state, [event.turn_id])
                apply(state, event)
                backlog.unload(state, [event])
                self.trim(state)
        except SessionDamaged as damage:
            state.listing.damage = str(damage)
        return state

    def trim(self, state: SessionState) -> None:
        most = self._limits.context_bytes
        if state.context_bytes > most:
            state.set_context(window(state.context, None, most // 2, memory_size))
        if len(state.context) >= self._trim_at:
            if any(self._window):
                state.set_context(window(state.context, *self._window))
            self._trim_at = 2 * len(state.context) + 64

    def follows(self, agent: str) -> bool:
        """Trim for this agent from now on. False if it may need messages that are gone."""
        if agent == self._agent:
            return True
        self._agent, old, self._window = agent, self._window, self._window_of(agent)
        return old in ((None, None), self._window)

    def snapshot(self, state: SessionState) -> bytes | None:
        """A snapshot, if one is due. They grow with the context, so they also grow rarer."""
        if state.listing.seq < self.snapshot_due or state.listing.incognito:
            return None
        self._plan_snapshot(state)
        kept = msgspec.structs.replace(state, inherited={}, recent_inputs=None)
        return msgspec.json.encode(_Snapshot(_VERSION, self._window, kept))

    def _plan_snapshot(self, state: SessionState) -> None:
        records = sum(len(run.records) for run in state.turn.runs.values()) if state.turn else 0
        self.snapshot_due = state.listing.seq + max(_EVERY, 2 * len(state.context) + records // 2)

    def _decode(self, saved: bytes | None) -> SessionState | None:
        try:
            snapshot = msgspec.json.decode(saved or b"", type=_Snapshot)
        except msgspec.DecodeError:
            return None
        # An agent whose window has changed may need messages that the snapshot has dropped.
        fits = (snapshot.version, snapshot.window) == (_VERSION, self._window)
        return snapshot.state if fits else None

    def _window_of(self, agent: str) -> tuple[int | None, int | None]:
        bound = self._agents.find(agent)
        return (bound.agent.context_messages, bound.agent.context_tokens) if bound else (None, None)
