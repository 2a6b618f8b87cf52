"""Where a reader of a session's events stands, so that a broken stream can be resumed."""

from greenroom.bus import Event

from .events import Delta, TurnReset, live
from .messages import Message


class StreamPosition:
    """A resumed stream repeats an unfinished answer whole, so its reader must drop what it has."""

    def __init__(self, after: int = 0, *, may_hold_text: bool = False) -> None:
        self.after = after
        """The `seq` of the last stored event that the reader has."""
        self._may_hold_text = may_hold_text
        self._last_delta: Event | None = None

    def advance(self, event: Event) -> list[Event]:
        """Note an event, and return what to give the reader for it."""
        self.after = event.seq or self.after
        if isinstance(event.data, (Delta, TurnReset, Message)):
            self._last_delta = event if isinstance(event.data, Delta) else None
            stale, self._may_hold_text = self._may_hold_text, False
            if stale and self._last_delta:
                return [live(event, TurnReset()), event]
        return [event]

    def restart(self) -> list[Event]:
        """What to give the reader when the stream has broken: a `turn.reset`, if it holds text."""
        delta, self._last_delta = self._last_delta, None
        return [live(delta, TurnReset())] if delta else []
