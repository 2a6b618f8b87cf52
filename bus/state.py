"""What is stored about a named subscription beside its cursor, and the port that stores it.

It refers to events by session and `seq`, and holds none of their data. So deleting a session
leaves no content behind here, and the references stay true when a store is migrated.
"""

from collections.abc import Mapping
from datetime import datetime
from typing import Literal, Protocol

from msgspec import Struct

from .event import DELETED, Deleted, Event

Verdicts = Mapping[str, Literal["retry", "discard"]]
"""What is to become of parked events, by their `ticket`."""


class Span(Struct, frozen=True, omit_defaults=True):
    """Matching events of one session that the cursor has passed, and that are not yet handled."""

    session_id: str
    partition: int
    seq: int
    through: int
    topic: str
    """Like `at`, that of the event `through`. They tell a session from a later one of its id."""
    at: datetime
    count: int = 1
    attempts: int = 0
    """How often the first event has failed."""
    error: str = ""
    """The type of the last exception. Its text might quote a message."""
    ticket: str = ""
    """Set anew each time an event is parked. Such a span is never extended."""

    @classmethod
    def of(cls, partition: int, event: Event) -> "Span":
        seq = event.seq or 0
        return cls(event.session_id or "", partition, seq, seq, event.topic, event.at)


class SubscriptionState(Struct, frozen=True):
    name: str
    pattern: str
    held: tuple[Span, ...] = ()
    """In the order of delivery within each session."""
    parked: tuple[Span, ...] = ()


class SubscriptionStore(Protocol):
    """A journal offers one as its attribute `subscriptions`. Writes are durable and atomic.

    Only a subscription's consumer saves its state. Others ask for changes through verdicts, so
    the consumer may be in any process. Like a cursor, a state covers the journal's own partitions.
    """

    async def states(self) -> list[SubscriptionState]: ...

    async def load(self, name: str) -> SubscriptionState | None: ...

    async def save(self, state: SubscriptionState) -> None: ...

    async def load_verdicts(self, name: str) -> Verdicts: ...

    async def save_verdicts(self, name: str, verdicts: Verdicts) -> None: ...

    async def drop(self, name: str) -> None:
        """Forget the state and the verdicts."""


class MemorySubscriptions:
    """See `SubscriptionStore`."""

    def __init__(self) -> None:
        self._states: dict[str, SubscriptionState] = {}
        self._verdicts: dict[str, Verdicts] = {}

    async def states(self) -> list[SubscriptionState]:
        return list(self._states.values())

    async def load(self, name: str) -> SubscriptionState | None:
        return self._states.get(name)

    async def save(self, state: SubscriptionState) -> None:
        self._states[state.name] = state

    async def load_verdicts(self, name: str) -> Verdicts:
        return self._verdicts.get(name, {})

    async def save_verdicts(self, name: str, verdicts: Verdicts) -> None:
        self._verdicts[name] = dict(verdicts)

    async def drop(self, name: str) -> None:
        self._states.pop(name, None)
        self._verdicts.pop(name, None)


class Reader(Protocol):
    """The `read` of a journal."""

    async def __call__(self, session_id: str, *, after: int, limit: int) -> list[Event]: ...


async def read_span(read: Reader, span: Span, limit: int) -> list[Event]:
    """The first events from `seq` to `through`, of any topic. Empty if the session was deleted."""
    if span.topic == DELETED:
        return [Event(DELETED, span.session_id, None, span.seq, span.at, Deleted())]
    limit = min(limit, span.through - span.seq + 1)
    last = events = await read(span.session_id, after=span.seq - 1, limit=limit)
    if events and events[-1].seq != span.through:
        last = await read(span.session_id, after=span.through - 1, limit=1)
    if last and (last[-1].at == span.at or last[-1].topic == "journal.lost"):
        return events
    return []
