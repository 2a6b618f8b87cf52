"""The path that all protocols share: take the new input once, follow the turn, answer, cancel."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import Any

from greenroom.actors import (
    Approval,
    ApprovalNotFound,
    ClientTool,
    Document,
    Image,
    KeyConflict,
    MessageNotFound,
    Question,
    QuestionNotFound,
    SessionBusy,
    SessionCalls,
    TurnOptions,
)
from greenroom.bus import Event, GreenroomError

from ..access import Grant
from ..redaction import redacted, redacted_failure
from .files import File
from .reading import TurnReader
from .updates import Broken, CallEnded, Paused, Update

# Calls that are made together ask for approval one by one, and nothing marks the last of them.
_QUIET_SECONDS = 0.1
_RUNNING_CALL_SECONDS = 5.0

CANNOT_REWIND = (
    "a session cannot go back, so a message cannot be edited and an answer cannot be made again; "
    "send a new message, or fork the session"
)


class Conversation:
    """One session, as one request may use it. Each call checks the role that it needs."""

    def __init__(self, session: SessionCalls, grant: Grant) -> None:
        self.id = session.id
        self.session = session
        """For what has no call here. It checks no role, so use `grant.require` first."""
        self.grant = grant
        self._verdicts_below: list[CallEnded] = []

    async def send(
        self,
        text: str,
        *,
        key: str | None,
        files: Sequence[File] = (),
        options: TurnOptions | None = None,
    ) -> str:
        """Store an input, and return its turn's id. A repeat of `key` returns the first turn's.

        Raises:
            KeyConflict: `key` was used with other text.
            SessionBusy: The running turn waits for a person, so a new one might never start.
        """
        only_tools = options is None or options == TurnOptions(client_tools=options.client_tools)
        self.grant.require("chat" if only_tools else "admin", self.id)
        waits = any(await self.requests())
        try:
            turn = await self.session.send(
                text,
                key=key,
                images=[each for each in files if isinstance(each, Image)],
                documents=[each for each in files if isinstance(each, Document)],
                options=options,
                when_busy="reject" if waits else "queue",
            )
        except SessionBusy:
            raise SessionBusy(
                f"session {self.id!r} waits for an approval or an answer; give that, or cancel "
                "the turn, before you send another message"
            ) from None
        return turn.id

    async def send_message(
        self,
        message_id: str,
        text: str,
        files: Sequence[File],
        tools: tuple[ClientTool, ...] = (),
    ) -> str:
        """Like `send`, for a message with an id from a client that keeps a copy of the history.

        Raises:
            KeyConflict: The message is an edit, or is one of the session's own.
        """
        with suppress(KeyConflict):
            try:
                await self.session.messages(last=1, before=message_id)
            except MessageNotFound:
                options = TurnOptions(client_tools=tools) if tools else None
                return await self.send(text, key=message_id, files=files, options=options)
        raise KeyConflict(f"message {message_id!r:.80} is already stored: {CANNOT_REWIND}")

    async def requests(self) -> tuple[list[Approval], list[Question]]:
        """The open approvals and questions, those of sub-agents included."""
        if (await self.session.info()).state not in ("tool_exec", "awaiting_approval"):
            return [], []
        return await self.session.approvals(), await self.session.questions()

    async def running_turn(self) -> str | None:
        """The id of the turn that has started and has not ended. It may be paused."""
        return (await self.session.status()).turn_id

    async def approve(self, call_id: str, approved: bool, reason: str = "") -> bool:
        """Approve or deny a call. False, with nothing done, if it is not waiting."""
        approvals, _ = await self.requests()
        for approval in (each for each in approvals if each.call_id == call_id):
            self.grant.require("approve", self.id)
            with suppress(ApprovalNotFound):
                if approved:
                    await self.session.approve(call_id, self.grant.by())
                else:
                    await self.session.deny(call_id, reason, self.grant.by())
                if approval.session_id != self.id:
                    self._verdicts_below.append(_verdict(call_id, approved))
                return True
        return False

    async def answer(self, question_id: str, value: Any) -> bool:
        """Answer a question. False, with nothing done, if it is not open.

        Raises:
            InvalidArgument: `value` does not fit the question, which stays open.
        """
        _, questions = await self.requests()
        for question in (each for each in questions if each.id == question_id):
            self.grant.require("chat" if question.role == "chat" else "approve", self.id)
            with suppress(QuestionNotFound):
                await self.session.answer(question_id, value, self.grant.by())
                return True
        return False

    async def cancel(self, turn_id: str) -> bool:
        """Cancel a turn, or raise `TurnNotFound`. False if it had already ended."""
        self.grant.require("chat", self.id)
        return await (await self.session.turn(turn_id)).cancel()

    async def follow(self, turn_id: str, after: int = 0) -> AsyncGenerator[Update, None]:
        """The turn's updates from its start, or from the `after` of an earlier `Paused`.

        Await it for the stream: `updates = await conversation.follow(turn_id)`. Closing the stream
        leaves the turn running. It raises no `GreenroomError`, and ends with `Broken` instead.

        Raises:
            TurnNotFound: The session has no such turn.
        """
        turn = await self.session.turn(turn_id)
        verdicts = self._verdicts_below if after else []  # a replay does not start those calls
        return self._updates(verdicts, turn.events(), TurnReader(turn_id, after))

    async def _updates(
        self, verdicts: list[CallEnded], events: AsyncGenerator[Event, None], reader: TurnReader
    ) -> AsyncGenerator[Update, None]:
        for verdict in verdicts:
            yield verdict
        ending: Paused | Broken
        try:
            async with aclosing(events):
                while isinstance(step := await self._next(events, reader), Event):
                    for update in reader.read(redacted(step, self.grant)):
                        yield update
            if step is None:
                return
            ending = step
        except GreenroomError as error:
            ending = Broken(redacted_failure(error, self.grant).exception())
        for update in (*reader.reset(), ending):
            yield update

    async def _next(
        self, events: AsyncGenerator[Event, None], reader: TurnReader
    ) -> Event | Paused | None:
        async with self.grant.until_expiry():
            if reader.requests:
                return await self._next_or_pause(events, reader)
            return await anext(events, None)

    async def _next_or_pause(
        self, events: AsyncGenerator[Event, None], reader: TurnReader
    ) -> Event | Paused | None:
        """The next event, or `Paused` if none comes while a person's answer is awaited."""
        coming = asyncio.ensure_future(anext(events, None))
        try:
            patience = _RUNNING_CALL_SECONDS if reader.running else _QUIET_SECONDS
            await asyncio.wait([coming], timeout=patience)
            if not coming.done() and (paused := await self._paused(reader)) and not coming.done():
                return paused
            return await coming
        finally:
            coming.cancel()
            await asyncio.gather(coming, return_exceptions=True)

    async def _paused(self, reader: TurnReader) -> Paused | None:
        """What the reader has seen may be answered further on, so the session is asked."""
        approvals, questions = await self.requests()
        waiting = {each.call_id for each in approvals} | {each.id for each in questions}
        reader.requests &= waiting
        if waiting and waiting == reader.requests:
            return Paused(reader.seq, tuple(approvals), tuple(questions))
        return None


def _verdict(call_id: str, approved: bool) -> CallEnded:
    """A sub-agent's results stay in its own session, so its call ends here with the verdict."""
    if approved:
        return CallEnded(call_id, "ok", "Approved. The result goes to the sub-agent.")
    return CallEnded(call_id, "denied", "Denied, so the tool did not run.")
