"""A turn as an A2A task: its state, its stream of events, and the replies that it waits for."""

import secrets
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from typing import Any, Self

import msgspec
from litestar.types import Scope
from msgspec import Raw

from greenroom.actors import TurnNotFound, TurnResult, TurnTimeout
from greenroom.actors.values.ids import seq_of
from greenroom.bus import Event, InvalidArgument
from greenroom.kernel import SessionNotFound

from .a2a_wire import TASK_NOT_FOUND, UNSUPPORTED_OPERATION, Json, Message, Reply, RpcError, decode
from .answers import Answer, digest, shown_call, stored_events, why_it_ended
from .conversation import Conversation
from .gateway import Gateway
from .updates import (
    Broken,
    CallProgress,
    CallStarted,
    Finished,
    MessageReset,
    Paused,
    TextDelta,
    Update,
)

REPLIED = "a2a.replied"
"""The topic that records which approvals and questions a message is for, before it is applied."""

_STATES = {"completed": "COMPLETED", "cancelled": "CANCELED", "failed": "FAILED"}


class Task:
    """Its id holds the session's too, since some requests name nothing but the task."""

    def __init__(self, conversation: Conversation, turn_id: str) -> None:
        self.id = f"{turn_id}:{conversation.id}"
        self.conversation = conversation
        self.turn_id = turn_id
        self._names = {"taskId": self.id, "contextId": conversation.id}

    @classmethod
    async def find(cls, gateway: Gateway, scope: Scope, agent: str, task_id: str) -> Self:
        turn_id, _, session_id = task_id.partition(":")
        with suppress(SessionNotFound, TurnNotFound, InvalidArgument):
            conversation = await gateway.open(scope, agent, session_id, create=False)
            await conversation.session.turn(turn_id)
            return cls(conversation, turn_id)
        raise RpcError(TASK_NOT_FOUND, f"the agent {agent!r} has no task {task_id!r:.300}")

    async def has_ended(self) -> bool:
        with suppress(TurnTimeout):
            await (await self.conversation.session.turn(self.turn_id)).result(0)
            return True
        return False

    async def position(self) -> int:
        """The `seq` of the turn's last event so far."""
        return max(
            [e.seq or 0 async for e in self._stored() if e.turn_id == self.turn_id], default=0
        )

    async def now(self) -> Json:
        """The task as it stands."""
        if await self.conversation.running_turn() == self.turn_id:
            approvals, questions = await self.conversation.requests()
            if approvals or questions:
                return self._task(self._input_required(Paused(0, (*approvals,), (*questions,))))
            return self.working()
        return await self.settled() if await self.has_ended() else self._task(_state("SUBMITTED"))

    def working(self) -> Json:
        return self._task(_state("WORKING"))

    async def settled(self) -> Json:
        """The task, once it has ended or needs input."""
        answer = Answer()
        match await answer.read(await self.conversation.follow(self.turn_id)):
            case Broken(error):
                raise error
            case Paused() as paused:
                return self._task(self._input_required(paused))
            case Finished(result):
                parts = [{"text": result.text}, *_beside_text(result, answer)]
                artifacts = [_artifact(parts)] if result.status == "completed" else []
                return self._task(self._ended(result)) | {"artifacts": artifacts}

    async def events(self, updates: AsyncGenerator[Update, None]) -> AsyncGenerator[Json, None]:
        """Each message of the turn replaces the one artifact, so that the last is the answer."""
        answer, writing, pieces = Answer(), "", list[str]()
        async with aclosing(updates):
            async for update in updates:
                answer.add(update)
                match update:
                    case TextDelta(message_id, text):
                        if not (append := message_id == writing):
                            writing, pieces = message_id, []
                        pieces.append(text)
                        yield self._artifact_update([{"text": text}], append)
                    case MessageReset(message_id) if message_id == writing:
                        writing, pieces = "", []
                        yield self._artifact_update([{"text": ""}], False)
                    case CallStarted(name=name):
                        yield self._status_update(self._saying("WORKING", f"Calling {name}"))
                    case CallProgress(text=text):
                        yield self._status_update(self._saying("WORKING", text))
                    case Paused():
                        yield self._status_update(self._input_required(update))
                    case Finished(result):
                        if result.status == "completed":
                            sent = bool(pieces) and "".join(pieces) == result.text
                            rest = {"text": "" if sent else result.text}
                            parts = [rest, *_beside_text(result, answer)]
                            yield self._artifact_update(parts, sent, last=True)
                        yield self._status_update(self._ended(result))
                    case Broken(error):
                        raise error

    async def reply(self, message: Message) -> None:
        """Answer what the task waits for. A repeat of `message` never answers anything else."""
        conversation = self.conversation
        conversation.grant.require("chat")
        if any(part.raw or part.url for part in message.parts):
            raise InvalidArgument("a reply to a task holds text or data; send a file as a new task")
        replies = [decode(part.data, Reply) for part in message.parts if part.data]
        content = digest(message.parts)
        record = await self._record_of(message.message_id)
        if record is None:
            record = {"message": digest(message.message_id), "content": content}
            record["for"] = await self._addressed(replies)
            await conversation.session.record(REPLIED, record)
        elif record["content"] != content:
            raise InvalidArgument("this messageId was used for another reply")
        as_text = Reply(question=record["for"][0], value=Raw(msgspec.json.encode(message.text)))
        for reply in replies or [as_text]:
            if reply.approval:
                await conversation.approve(reply.approval, bool(reply.approved), reply.reason)
            else:
                await conversation.answer(reply.question, decode(reply.value, object))

    def _stored(self) -> AsyncGenerator[Event, None]:
        return stored_events(self.conversation, seq_of(self.turn_id) or 0)

    async def _record_of(self, message_id: str) -> Json | None:
        wanted = digest(message_id)
        async with aclosing(self._stored()) as events:
            async for event in events:
                match event.topic, event.data:
                    case topic, {"message": given} as record if (topic, given) == (REPLIED, wanted):
                        return dict(record)
        return None

    async def _addressed(self, replies: list[Reply]) -> list[str]:
        """The ids of what `replies` answer. Plain text answers a lone question, and no approval."""
        if await self.has_ended():
            raise RpcError(
                UNSUPPORTED_OPERATION, "the task has ended; send with only its contextId"
            )
        running = await self.conversation.running_turn() == self.turn_id
        approvals, questions = await self.conversation.requests() if running else ([], [])
        if not (approvals or questions):
            raise RpcError(UNSUPPORTED_OPERATION, "the task is not waiting for input")
        if not replies:
            if approvals or len(questions) > 1:
                raise InvalidArgument("text answers only a lone question; send a data part")
            return [questions[0].id]
        waiting = {(c.call_id, "") for c in approvals} | {("", each.id) for each in questions}
        for reply in replies:
            if (reply.approval, reply.question) not in waiting:
                named = reply.approval or reply.question
                raise InvalidArgument(f"the task is not waiting for {named!r:.80}; see GetTask")
        return [reply.approval or reply.question for reply in replies]

    def _task(self, status: Json) -> Json:
        return {"id": self.id, "contextId": self.conversation.id, "status": status}

    def _status_update(self, status: Json) -> Json:
        return {"statusUpdate": self._names | {"status": status}}

    def _artifact_update(self, parts: list[Json], append: bool, last: bool = False) -> Json:
        update = {"artifact": _artifact(parts), "append": append, "lastChunk": last}
        return {"artifactUpdate": self._names | update}

    def _saying(self, state: str, text: str, *data: Json) -> Json:
        parts = [{"text": text}, *({"data": each} for each in data)]
        message = {"messageId": secrets.token_hex(12), "role": "ROLE_AGENT", "parts": parts}
        return _state(state) | {"message": self._names | message}

    def _ended(self, result: TurnResult) -> Json:
        state = _STATES[result.status]
        if result.status == "completed":
            return _state(state)
        return self._saying(state, why_it_ended(result))

    def _input_required(self, paused: Paused) -> Json:
        lines, data = zip(*_requests(paused), strict=True)
        return self._saying("INPUT_REQUIRED", "\n".join(lines), *data)


def _requests(paused: Paused) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each as a line of text and as data."""
    for call in paused.approvals:
        how = f'Reply with the data part {{"approval": "{call.call_id}", "approved": true}}.'
        data = {"name": call.name, "arguments": call.arguments, "repeat": call.repeat}
        line = f"Approve {shown_call(call.name, call.arguments)}? {how}"
        yield line, {"approval": call.call_id} | data
    for each in paused.questions:
        yield each.prompt, {"question": each.id, "prompt": each.prompt, "schema": each.schema}


def _state(name: str) -> Json:
    return {"state": f"TASK_STATE_{name}"}


def _artifact(parts: list[Json]) -> Json:
    return {"artifactId": "answer", "name": "answer", "parts": parts}


def _beside_text(result: TurnResult, answer: Answer) -> Iterator[Json]:
    if result.output is not None:
        yield {"data": result.output, "mediaType": "application/json"}
    for image in answer.images:
        yield {"raw": image.base64(), "mediaType": image.media_type}
