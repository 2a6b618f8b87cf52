"""Shows a turn until it ends, or is blocked on an approval that nobody here can answer."""

import asyncio
import signal
from collections.abc import Collection
from contextlib import aclosing, suppress

from greenroom import (
    Approval,
    ApprovalNotFound,
    Session,
    SessionNotFound,
    Turn,
    TurnResult,
    child_id,
)
from greenroom.actors import events as ev

from ..exits import Interrupted, on_signal, race
from ..ui import display
from ..ui.keyboard import Keyboard
from ..ui.transcript import Transcript
from .hosts import Host

_QUESTION = "Allow? [y]es, [a]lways in this session, [n]o [reason]: "
_POLL_SECONDS = 0.1
_MOST_ROUND_MESSAGES = 1000  # messages


class Follower:
    """Shows one session's turns, asks for its approvals, and cancels a turn on Ctrl-C."""

    def __init__(
        self, host: Host, session: Session, transcript: Transcript, keyboard: Keyboard | None
    ) -> None:
        self.session = session
        self.seen = 0
        """The `seq` of the last event that was shown or skipped."""
        self._host = host
        self._transcript = transcript
        self._keyboard = keyboard
        self._started = False
        self._interrupted = asyncio.Event()
        self._unanswered = asyncio.Event()

    async def follow(
        self, turn: Turn, *, after: int = 0, with_input: bool = False
    ) -> TurnResult | None:
        """Show a turn's events past `after`. Returns its result, or None if it awaits approval."""
        self._started = False
        self._interrupted.clear()
        self._unanswered.clear()
        try:
            with on_signal(signal.SIGINT, self._interrupted.set):
                return await race(
                    self._show(turn, after, with_input),
                    self._cancel(turn),
                    self._until_blocked(turn),
                )
        finally:
            self._transcript.end_line()

    async def next_turn(self, *, wait: bool) -> Turn | None:
        """The next turn that started after `seen`: a queued input, a timer or another client's."""
        end = None if wait else (await self.session.info()).seq
        if end is not None and end <= self.seen:
            return None
        async with aclosing(self.session.events(after=self.seen)) as events:
            async for event in events:
                if event.topic == ev.TurnStarted.topic and event.turn_id:
                    return await self.session.turn(event.turn_id)
                self.seen = event.seq or self.seen
                if end is not None and end <= self.seen:
                    return None
        raise SessionNotFound(f"session {self.session.id!r} was deleted")

    async def _show(self, turn: Turn, after: int, with_input: bool) -> TurnResult:
        reached = 0
        async with aclosing(turn.events()) as events:
            async for event in events:
                if reached >= after or (event.seq or 0) > after:
                    self._transcript.event(event, with_input=with_input)
                reached = event.seq or reached
                self._started |= event.topic == ev.TurnStarted.topic
                if event.topic == Approval.topic:
                    await self._ask(event.data)
        self.seen = max(self.seen, reached)
        return await turn.result()

    async def _cancel(self, turn: Turn) -> None:
        await self._interrupted.wait()
        await turn.cancel()
        await asyncio.Future()  # `_show` sees the turn end

    async def _until_blocked(self, turn: Turn) -> None:
        """Return once only approvals are pending. Exiting earlier would interrupt running tools."""
        while not (self._started or self._unanswered.is_set()):
            await asyncio.sleep(_POLL_SECONDS)
            waiting = await self.session.approvals()
            if waiting and (await self.session.status()).turn_id != turn.id:
                await self._ask(waiting[0])  # of a turn ahead of ours in the queue
        await self._unanswered.wait()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            pending = {each.call_id for each in await self.session.approvals()}
            if pending and await self._waits_only_for(self.session.id, pending):
                return

    async def _waits_only_for(self, session_id: str, pending: Collection[str]) -> bool:
        try:
            session = await self._host.sessions.get(session_id)
        except SessionNotFound:  # not a sub-agent, so a tool is still running
            return False
        answered: set[str | None] = set()
        for message in reversed(await session.messages(last=_MOST_ROUND_MESSAGES)):
            if message.role == "assistant":
                calls = [call.id for call in message.tool_calls if call.id not in answered]
                below = [child_id(message.id, call) for call in calls if call not in pending]
                return bool(calls) and all([await self._waits_only_for(c, pending) for c in below])
            answered.add(message.call_id)
        return False

    async def _ask(self, approval: Approval) -> None:
        if self._interrupted.is_set() or not await self._is_pending(approval):
            return
        if self._keyboard is None or self._unanswered.is_set():
            self._unanswered.set()
            return
        asker = ""
        if approval.session_id != self.session.id:
            info = await (await self._host.sessions.get(approval.session_id)).info()
            asker = f"sub-agent {info.agent}: "
        self._transcript.notice(asker + display.request(approval), "yellow")
        try:
            with suppress(ApprovalNotFound):
                await race(self._answer(approval, self._keyboard), self._until_resolved(approval))
        except Interrupted:
            self._interrupted.set()

    async def _answer(self, approval: Approval, keyboard: Keyboard) -> None:
        while (line := await keyboard.answer(_QUESTION)) is not None:
            word, _, reason = line.strip().partition(" ")
            match word.lower().rstrip(",.:"), reason.strip():
                case "y" | "yes", "":
                    return await self.session.approve(approval.call_id)
                case "a" | "always", "":
                    return await self.session.approve(approval.call_id, always=True)
                case "n" | "no", reason:
                    return await self.session.deny(approval.call_id, reason)
            if not keyboard.interactive:
                self._transcript.notice("The next line of input is not y, a or n.", "yellow")
                break
        self._unanswered.set()
        return None

    async def _until_resolved(self, approval: Approval) -> None:
        """Return when the question has expired, or was answered elsewhere."""
        while True:
            await asyncio.sleep(10 * _POLL_SECONDS)
            if not await self._is_pending(approval):
                return

    async def _is_pending(self, approval: Approval) -> bool:
        return any(each.call_id == approval.call_id for each in await self.session.approvals())
