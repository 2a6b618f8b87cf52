"""Shows a turn until it ends, or only waits for something that cannot come from here."""

import asyncio
import signal
from collections.abc import Awaitable
from contextlib import aclosing, suppress
from datetime import UTC, datetime, timedelta

from greenroom import (
    Approval,
    ApprovalNotFound,
    GreenroomError,
    Message,
    Question,
    QuestionNotFound,
    Session,
    SessionNotFound,
    Status,
    Turn,
    TurnResult,
    Wait,
)
from greenroom.actors import events as ev
from greenroom.actors.values.messages import INTERIM

from ..config.settings import Settings
from ..exits import Interrupted, on_signal, race
from ..ui import display, terminal
from ..ui.keyboard import Keyboard
from ..ui.transcript import Transcript
from . import hosts
from .asking import Asking
from .guest import Guest
from .hosts import Host
from .standstill import Standstill

_POLL_SECONDS = 0.05
_LONGEST_POLL_SECONDS = 1.0
_QUIET_POLL_SECONDS = 0.2
_SETTLING_SECONDS = 1.0
_SHORT_SLEEP = timedelta(minutes=1)


class Follower:
    """Shows one session's turns, asks its approvals and questions, and cancels a turn on Ctrl-C."""

    def __init__(
        self,
        host: Host,
        settings: Settings,
        session: Session,
        transcript: Transcript,
        keyboard: Keyboard | None,
    ) -> None:
        self.session = session
        self.seen = 0
        """The `seq` of the last event that was shown or skipped."""
        self.unanswered = False
        """An approval or a question has come that nobody here can answer."""
        self._host = host
        self._settings = settings
        self._transcript = transcript
        self._keyboard = keyboard
        self._interrupted = asyncio.Event()
        self._standstill = Standstill(host.sessions)
        self._left: tuple[str, int] | None = None  # a turn's id, and its position
        self._announced: set[Wait] = set()

    @property
    def left_waiting(self) -> bool:
        """Whether the last `follow` left the session's turn unfinished."""
        return self._left is not None

    async def sent(self, sending: Awaitable[Turn]) -> Turn:
        """Await a `send`. Its turn may start meanwhile, so a Ctrl-C is kept for `follow`."""
        try:
            with on_signal(signal.SIGINT, self._interrupted.set):
                return await sending
        except GreenroomError:
            self._interrupted.clear()
            raise

    async def follow(
        self, turn: Turn, *, after: int = 0, with_input: bool = False
    ) -> TurnResult | None:
        """Show a turn's events past `after`. Returns its result, or None if it is left waiting."""
        self.unanswered, self._left, self._announced = False, None, set()
        try:
            with on_signal(signal.SIGINT, self._interrupted.set):
                return await race(
                    self._show(turn, after, with_input),
                    self._cancel(turn),
                    self._until_blocked(turn),
                )
        finally:
            self._interrupted.clear()
            self._transcript.end_line()

    async def next_turn(self, *, wait: bool) -> Turn | None:
        """The turn that was left waiting, once it moves. Or else the next to start after `seen`.

        That is a queued input, a timer or another client's.
        """
        if self._left:
            turn_id, position = self._left
            while await self._standstill.position(self.session.id) == position:
                if not wait:
                    return None
                await asyncio.sleep(_LONGEST_POLL_SECONDS)
            return await self.session.turn(turn_id)
        end = None if wait else (await self.session.info()).seq
        if end is not None and end <= self.seen:
            return None
        if wait and isinstance(self._host, Guest):
            return await race(self._next_started(end), self._keep_awake())
        return await self._next_started(end)

    async def _keep_awake(self) -> None:
        """A session's timers ring only if it is awake, and a new holder has not woken it."""
        while True:
            await asyncio.sleep(_LONGEST_POLL_SECONDS)
            await self.session.status()

    async def _next_started(self, end: int | None) -> Turn | None:
        async with aclosing(self.session.events(after=self.seen)) as events:
            async for event in events:
                if event.topic == ev.TurnStarted.topic and event.turn_id:
                    return await self.session.turn(event.turn_id)
                self.seen = event.seq or self.seen
                if end is not None and end <= self.seen:
                    return None
        raise SessionNotFound(f"session {self.session.id!r} was deleted")

    async def _show(self, turn: Turn, after: int, with_input: bool) -> TurnResult:
        reached, model = 0, None
        async with aclosing(turn.events()) as events:
            async for event in events:
                if reached >= after or (event.seq or 0) > after:
                    self._transcript.event(event, with_input=with_input)
                    if isinstance(event.data, Message):
                        model = await self._name_model(event.data, model)
                reached = event.seq or reached
                self.seen = max(self.seen, reached)
                if isinstance(event.data, (Approval, Question)):
                    await self._ask(event.data)
        return await turn.result()

    async def _name_model(self, message: Message, last: str | None) -> str | None:
        """Say so if another model than the session's has begun to answer, as in a fallback."""
        if message.model in (None, last) or INTERIM in message.metadata:
            return last
        if any(call.name.startswith("transfer_to_") for call in message.tool_calls):
            return last  # the status may by now be that of the next agent
        if (chosen := display.model(await self.session.status())) != message.model:
            said = f"(answered by {message.model}, in the place of {chosen})"
            self._transcript.notice(terminal.one_line(said), "yellow")
        return message.model

    async def _cancel(self, turn: Turn) -> None:
        await self._interrupted.wait()
        await turn.cancel()
        await asyncio.Future()  # `_show` sees the turn end

    async def _until_blocked(self, turn: Turn) -> None:
        """Return once the session only waits. Exiting earlier would interrupt running tools.

        It polls, since the session's events do not tell what its sub-agents wait for.
        """
        pause, before = _POLL_SECONDS, None
        while True:
            await asyncio.sleep(pause)
            status = await self.session.status()
            # A free slot is mostly a moment away, and is then not worth a line.
            is_late = pause > _QUIET_POLL_SECONDS
            waits = status.waiting_for
            self._transcript.waiting(w for w in waits if w.kind != "model" or w.error or is_late)
            if status.turn_id != turn.id and status.state == "awaiting_approval":
                for request in (await self._requests())[:1]:  # of a turn ahead of ours
                    await self._ask(request)
            position = await self._position_to_leave(status)
            if position and position == before and status.turn_id:  # `_show` has had time
                self._left = status.turn_id, position
                return
            before = position
            pause = _POLL_SECONDS if position else min(1.5 * pause, _LONGEST_POLL_SECONDS)

    async def _position_to_leave(self, status: Status) -> int | None:
        """Say what the session has begun to wait for. Returns None if that is worth staying for."""
        waits = status.waiting_for
        if self._interrupted.is_set() or not (waits or status.problem):
            return None
        position = await self._standstill.position(self.session.id)
        if status.problem:
            return position if await hosts.problem_of(self._host, self.session) else None
        if status.state == "awaiting_approval" and not self.unanswered:
            return None
        for wait in waits:
            if wait.kind in ("signal", "sleep") and wait not in self._announced:
                self._transcript.notice(f"(waiting for {display.wait(wait)})", "yellow")
        self._announced = set(waits)
        soon = datetime.now(UTC) + _SHORT_SLEEP
        wakes_soon = any(w.kind == "sleep" and w.until and w.until < soon for w in waits)
        return None if wakes_soon and not self.unanswered else position

    async def _ask(self, request: Approval | Question) -> None:
        if self._interrupted.is_set() or not await self._is_open(request):
            return
        if self._keyboard is None or self.unanswered:
            self.unanswered = True
            return
        asker = ""
        if request.session_id != self.session.id:
            info = await (await self._host.sessions.get(request.session_id)).info()
            asker = f"sub-agent {info.agent}: "
        if preview := await hosts.preview_for(self._host, self._settings, request):
            await self._settle()
        asking = Asking(self.session, self._keyboard, self._transcript, asker, preview)
        try:
            with suppress(ApprovalNotFound, QuestionNotFound):
                self.unanswered = not await race(asking.ask(request), self._until_resolved(request))
        except Interrupted:
            self._interrupted.set()

    async def _settle(self) -> None:
        """Give the calls that were just approved a moment to write, before a diff is made."""
        for _ in range(int(_SETTLING_SECONDS / _POLL_SECONDS)):
            if await self._standstill.position(self.session.id):
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def _until_resolved(self, request: Approval | Question) -> bool:
        """Return when it has expired, or was answered elsewhere."""
        while True:
            await asyncio.sleep(_LONGEST_POLL_SECONDS)
            if not await self._is_open(request):
                return True

    async def _is_open(self, request: Approval | Question) -> bool:
        return display.id_of(request) in map(display.id_of, await self._requests())

    async def _requests(self) -> list[Approval | Question]:
        return [*await self.session.approvals(), *await self.session.questions()]
