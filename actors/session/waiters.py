"""Callers who wait for a turn to end. Their waits outlive a session's restarts and its sleep."""

import asyncio

from msgspec.structs import replace

from greenroom.bus import GreenroomError
from greenroom.bus.copying import isolated
from greenroom.kernel import SessionDamaged, answer
from greenroom.kernel.journal import replay

from ..rules.listing import Listing
from ..values import ids
from ..values.errors import SessionQuarantined, TurnNotFound
from ..values.records import TurnResult
from .agents import AgentRegistry
from .mail import Ending
from .store import Store

POLL_SECONDS = 0.1
"""How often a read-only runtime looks for what the store's writer has done."""


def is_under_way(row: Listing, turn_id: str, agents: AgentRegistry, read_only: bool) -> bool:
    """Whether a turn has yet to end. Raises if something keeps it from ending."""
    if not row.awaits(turn_id):
        return False
    if row.damage:
        raise SessionDamaged(row.damage)
    if row.quarantined:
        raise SessionQuarantined.named(row.id, row.quarantined)
    if not read_only:
        agents.get(row.agent)
    return True


class TurnWaiters:
    def __init__(self, store: Store, agents: AgentRegistry, read_only: bool) -> None:
        self._store = store
        self._agents = agents
        self._read_only = read_only
        self._open: dict[str, dict[str, list[Ending]]] = {}

    def expect(self, session_id: str, turn_id: str) -> Ending:
        """A future for one waiter, who may cancel it."""
        turns = self._open.setdefault(session_id, {})
        ending: Ending = asyncio.get_running_loop().create_future()
        others = turns.get(turn_id)
        turns[turn_id] = [*(e for e in others if not e.done()), ending] if others else [ending]
        return ending

    def settle(
        self, session_id: str, turn_id: str, outcome: TurnResult | GreenroomError | None
    ) -> None:
        if turns := self._open.get(session_id):
            for ending in turns.pop(turn_id, ()):
                answer(ending, _own_copy(outcome) if isinstance(outcome, TurnResult) else outcome)
            if not turns:
                del self._open[session_id]

    def fail(self, session_id: str | None, error: GreenroomError) -> None:
        """End every wait on one session, or on all of them."""
        for each in list(self._open) if session_id is None else [session_id]:
            for turn_id in list(self._open.get(each, ())):
                self.settle(each, turn_id, error)

    async def wait(self, session_id: str, turn_id: str, ending: Ending | None) -> TurnResult:
        while ending is None or (outcome := await ending) is None:
            while self._read_only:
                if stored := await self._stored_result(session_id, turn_id):
                    return stored
                await asyncio.sleep(POLL_SECONDS)
            ending = self.expect(session_id, turn_id)  # first, so that no end slips past the search
            try:
                if stored := await self._stored_result(session_id, turn_id):
                    self.settle(session_id, turn_id, stored)
            except GreenroomError as error:
                self.settle(session_id, turn_id, error)
        if isinstance(outcome, GreenroomError):
            raise outcome.with_traceback(None)
        return outcome

    async def _stored_result(self, session_id: str, turn_id: str) -> TurnResult | None:
        row = await self._store.listing(session_id)
        if is_under_way(row, turn_id, self._agents, self._read_only):
            return None
        journal = self._store.journal_of(session_id)
        async for event in replay(journal, session_id, ids.seq_of(turn_id) or row.seq):
            if event.turn_id == turn_id and isinstance(event.data, TurnResult):
                return event.data
        raise TurnNotFound(f"session {session_id!r} has no turn {turn_id!r}")


def _own_copy(result: TurnResult) -> TurnResult:
    return replace(result, metadata=isolated(result.metadata), output=isolated(result.output))
