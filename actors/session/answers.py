"""An answer that is still being streamed, held in as many bytes as its text has."""

from greenroom.bus import Event

from ..values import events as ev


class PartialAnswer:
    """The sum of a run of `turn.delta` events."""

    __slots__ = ("_last", "_reasoning", "_text", "turn_id")

    def __init__(self, first: Event) -> None:
        self.turn_id = first.turn_id
        self._text = bytearray()
        self._reasoning = bytearray()
        self.add(first)

    def add(self, event: Event) -> None:
        self._last, delta = event, event.data
        self._text += delta.text.encode()
        if delta.reasoning:
            self._reasoning += delta.reasoning.encode()

    def as_event(self) -> Event:
        return ev.live(self._last, ev.Delta(self._text.decode(), self._reasoning.decode()))
