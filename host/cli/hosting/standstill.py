"""Finds out whether a turn only waits, so that a command can end without cutting off a tool.

A status says what a turn waits for, but not whether other work goes on beside it. The turn's
stored events do, and they can be read through a server too.
"""

from contextlib import aclosing

from greenroom import Approval, Message, Question, Session, SessionNotFound, Status
from greenroom.actors import Sessions
from greenroom.actors import events as ev
from greenroom.actors.values.messages import INTERIM


class _Work:
    """The open work of one turn. A run is named by its call, and the turn's own by ""."""

    def __init__(self, seq: int) -> None:
        self.seq = seq
        self.last: object = None
        self.callers: dict[str, str] = {}
        self.children: dict[str, str] = {}
        self.runs: set[str] = set()
        self.blocked: set[str] = set()
        self.plain: dict[str, str] = {}
        """The tool of each started call that is not a run, so is never suspended."""
        self.askers: dict[str, str] = {}
        """Which of those asks each open question."""

    def add(self, data: object) -> None:
        self.last = data
        match data:
            case Message() if INTERIM not in data.metadata:
                self.callers |= {call.id: "" for call in data.tool_calls}
            case ev.StepCalled():
                self.callers[data.call.id] = data.step.run
                self.runs.add(data.step.run)
            case ev.ToolStarted() if data.child:
                self.children[data.call_id] = data.child
            case ev.ToolStarted() if not data.durable:
                self.plain[data.call_id] = data.name
            case Question() if data.step and data.step.run in self.plain:
                self.askers[data.id] = data.step.run
            case ev.QuestionResolved():
                self.askers.pop(data.id, None)
            case ev.ToolFinished():
                self.callers.pop(data.call_id, None)
            case Approval():
                self.blocked.add(data.call_id)
            case ev.ApprovalResolved():
                self.blocked.discard(data.call_id)
            case ev.RunSuspended() | ev.RunHeld():
                self.blocked.add(data.run)
            case ev.RunResumed():
                self.blocked.discard(data.run)

    def is_passing_a_signal(self, status: Status) -> bool:
        if isinstance(self.last, ev.SignalReceived):
            return any((w.kind, w.name) == ("signal", self.last.name) for w in status.waiting_for)
        return isinstance(self.last, ev.SignalPassed)


class Standstill:
    """Reads each event once, however often it is asked."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._turns: dict[tuple[str, str], _Work] = {}

    async def position(self, session_id: str) -> int | None:
        """None while anything works. Otherwise a number that changes when anything is stored.

        Asking wakes the session and its sub-agents, whose sleeps would not end on a store if
        nothing did.
        """
        try:
            session = await self._sessions.get(session_id)
            if (status := await session.status()).turn_id is None:
                return None
            work = await self._read(session, status.turn_id)
        except SessionNotFound:  # a sub-agent's is yet to be made
            return None
        below = await self._position_below(work, "")
        return None if below is None or work.is_passing_a_signal(status) else work.seq + below

    async def running_asker(self, question: Question) -> str | None:
        """The tool that asks, if it stays in memory meanwhile. A durable one does not."""
        session = await self._sessions.get(question.session_id)
        if (turn_id := (await session.status()).turn_id) is None:
            return None
        work = await self._read(session, turn_id)
        return work.plain[work.askers[question.id]] if question.id in work.askers else None

    async def _position_below(self, work: _Work, name: str) -> int | None:
        if name in work.blocked or name in work.askers.values():
            return 0
        if name in work.children:
            return await self.position(work.children[name])
        calls = [call for call, caller in work.callers.items() if caller == name]
        found = [await self._position_below(work, call) for call in calls]
        if not calls or None in found:
            return None
        # A run is suspended once its steps are done, unless it waits for a sub-agent.
        return sum(filter(None, found)) or (None if name in work.runs else 0)

    async def _read(self, session: Session, turn_id: str) -> _Work:
        if (work := self._turns.get((session.id, turn_id))) is None:
            async with aclosing((await session.turn(turn_id)).events()) as events:
                async for event in events:
                    if isinstance(event.data, ev.TurnStarted):
                        break
            work = self._turns[session.id, turn_id] = _Work(event.seq or 0)
        if work.seq < (end := (await session.info()).seq):
            async with aclosing(session.events(after=work.seq)) as events:
                async for event in events:
                    if event.seq:
                        work.seq = event.seq
                        work.add(event.data)
                    if work.seq >= end:
                        break
        return work
