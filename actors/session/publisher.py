"""The port for publishing: tells the bus, and callers who wait, what sessions have done."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from greenroom.bus import Bus, Event
from greenroom.kernel import SessionNotFound

from ..values import events as ev
from ..values.errors import SessionQuarantined
from ..values.messages import INTERIM, Message
from ..values.records import Approval, Question, TurnResult
from .answers import PartialAnswer
from .waiters import TurnWaiters

_SHOWN_ABOVE = {Approval, ev.ApprovalResolved, Question, ev.QuestionResolved}


class Publisher:
    def __init__(
        self, bus: Bus, waiters: TurnWaiters, on_signal_wanted: Callable[[str], None]
    ) -> None:
        self._on_signal_wanted = on_signal_wanted
        self._bus = bus
        self.waiters = waiters
        self._answers: dict[str, PartialAnswer] = {}

    def text_so_far(self, session_id: str) -> list[Event]:
        """The deltas published since the session's last message, as one event or none."""
        return [answer.as_event()] if (answer := self._answers.get(session_id)) else []

    def publish(self, event: Event, ancestors: Sequence[str] = ()) -> None:
        """Publish an event that is now stored."""
        session_id, kind = event.session_id or "", type(event.data)
        if kind is Message and INTERIM in event.data.metadata:
            self._publish_interim(event)
            return
        self._bus.emit(event)
        if kind is Message:
            self._answers.pop(session_id, None)
        elif kind is TurnResult:
            self.waiters.settle(session_id, event.turn_id or "", event.data)
            if (answer := self._answers.get(session_id)) and answer.turn_id == event.turn_id:
                del self._answers[session_id]
        elif kind in _SHOWN_ABOVE:
            for ancestor in ancestors:
                self._bus.show(ancestor, replace(event, seq=None))
        elif kind is ev.StepWaiting and event.data.signal:
            for ancestor in ancestors:
                self._on_signal_wanted(ancestor)
        elif kind is ev.RunSuspended:  # so that a handle which was dropped holds no memory
            self.waiters.settle(session_id, event.turn_id or "", None)
        elif kind is ev.Quarantined:
            self.waiters.fail(session_id, SessionQuarantined.named(session_id, event.data.reason))
        elif kind is ev.Deleted:
            self._answers.pop(session_id, None)
            self.waiters.fail(session_id, SessionNotFound(f"session {session_id!r} was deleted"))

    def _publish_interim(self, event: Event) -> None:
        """A run's branches stream side by side, and a message must follow its own deltas alone."""
        session_id = event.session_id or ""
        shown = "".join(delta.data.text for delta in self.text_so_far(session_id))
        text = event.data.text if event.data.role == "assistant" else ""
        if shown != text:
            self.publish_live(ev.live(event, ev.TurnReset()))
            if text:
                self.publish_live(ev.live(event, ev.Delta(text)))
        self._bus.emit(event)
        self._answers.pop(session_id, None)
        if shown != text and shown.startswith(text):
            self.publish_live(ev.live(event, ev.Delta(shown[len(text) :])))

    def publish_live(self, event: Event) -> None:
        session_id, kind = event.session_id or "", type(event.data)
        if kind is ev.Delta:
            if (answer := self._answers.get(session_id)) and answer.turn_id == event.turn_id:
                answer.add(event)
            else:
                if answer:  # one of the two turns was taken back by a failed append
                    self.publish_live(ev.live(event, ev.TurnReset()))
                self._answers[session_id] = PartialAnswer(event)
        elif kind is ev.TurnReset:
            if not (answer := self._answers.pop(session_id, None)):
                return
            event = replace(event, turn_id=answer.turn_id)
        self._bus.emit(event)
