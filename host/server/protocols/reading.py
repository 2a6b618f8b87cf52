"""Turns the events of one turn into updates. It does no I/O."""

from collections.abc import Iterator

from greenroom.actors import Approval, Message, Question, Reasoning, ToolCall, TurnResult
from greenroom.actors import events as ev
from greenroom.bus import Event

from .updates import (
    CallEnded,
    CallProgress,
    CallStarted,
    Finished,
    MessageEnded,
    MessageReset,
    ReasoningDelta,
    TextDelta,
    Update,
)


class TurnReader:
    """Reads a turn from its start, and gives the updates that follow the `seq` `after`."""

    def __init__(self, turn_id: str, after: int) -> None:
        self.seq = 0
        """Of the last stored event that was read."""
        self.requests: set[str] = set()
        """The ids of the approvals and questions that are open, as far as has been read."""
        self.running: set[str] = set()
        """The calls that have started and that will end without anyone's answer."""
        self._turn_id = turn_id
        self._after = after
        self._messages = 0
        self._text = self._reasoning = ""
        self._unstarted: dict[str, ToolCall] = {}
        self._started: set[str] = set()
        self._without_message: set[str] = set()

    def read(self, event: Event) -> list[Update]:
        self.seq = event.seq or self.seq
        is_new = self.seq > self._after or (event.seq is None and self.seq == self._after)
        updates = list(self._updates(event.data)) if event.built_in else []
        return updates if is_new else [each for each in updates if isinstance(each, Finished)]

    def reset(self) -> Iterator[Update]:
        """Take back the text that has not become a message."""
        if self._text or self._reasoning:
            self._text = self._reasoning = ""
            yield MessageReset(self._message_id)

    @property
    def _message_id(self) -> str:
        return f"{self._turn_id}-{self._messages}"

    def _updates(self, data: object) -> Iterator[Update]:
        match data:
            case ev.Delta():
                yield from self._deltas(data.text, data.reasoning)
            case ev.TurnReset():
                yield from self.reset()
            case Message(role="assistant"):
                yield from self._end_message(data)
            case Message(result=result) if result:
                yield CallEnded(result.call_id, result.outcome, result.text, tuple(data.images))
            case ev.StepCalled():
                self._unstarted[data.call.id] = data.call
                if data.step.run:  # a durable tool's own calls never enter the history
                    self._without_message.add(data.call.id)
            case Approval():
                self.requests.add(data.call_id)
                yield from self._start(CallStarted(data.call_id, data.name, data.arguments, True))
            case ev.ToolStarted():
                if not (data.durable or data.child):
                    self.running.add(data.call_id)
                yield from self._start(CallStarted(data.call_id, data.name, data.arguments))
            case ev.ToolProgress() if data.call_id in self._started:
                yield CallProgress(data.call_id, data.text)
            case ev.ToolFinished():
                self.running.discard(data.call_id)
                call = self._unstarted.get(data.call_id) or ToolCall(data.name)
                yield from self._start(CallStarted(data.call_id, data.name, call.arguments))
                if data.call_id in self._without_message:
                    yield CallEnded(data.call_id, data.outcome, data.preview)
            case Question():
                self.requests.add(data.id)
                self.running.discard(data.step.run if data.step else "")  # it now needs an answer
            case ev.ApprovalResolved(call_id=id) | ev.QuestionResolved(id=id):
                self.requests.discard(id)
            case TurnResult():
                yield from self.reset()
                yield Finished(data)

    def _deltas(self, text: str, reasoning: str) -> Iterator[Update]:
        self._text += text
        self._reasoning += reasoning
        if reasoning:
            yield ReasoningDelta(self._message_id, reasoning)
        if text:
            yield TextDelta(self._message_id, text)

    def _end_message(self, message: Message) -> Iterator[Update]:
        """The stored message is the truth, whatever was streamed."""
        calls = (call for call in message.tool_calls if call.id not in self._started)
        self._unstarted.update({call.id: call for call in calls})
        reasoning = "".join(part.text for part in message.parts if isinstance(part, Reasoning))
        if not message.text.startswith(self._text):
            yield from self.reset()
        yield from self._deltas(message.text[len(self._text) :], reasoning[len(self._reasoning) :])
        if self._text or self._reasoning or message.images:
            yield MessageEnded(self._message_id, tuple(message.images))
        self._text = self._reasoning = ""
        self._messages += 1

    def _start(self, call: CallStarted) -> Iterator[Update]:
        if call.call_id not in self._started:
            self._started.add(call.call_id)
            self._unstarted.pop(call.call_id, None)
            yield call
