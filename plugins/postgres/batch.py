"""Validates appends against the stored entries, and turns them into rows. No I/O."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from typing import Generic, TypeVar

from greenroom.bus import Event
from greenroom.kernel import JournalError, SessionExists, SessionNotFound
from greenroom.kernel.journal import DELETED, Codec, Entry, View, partition_of

from . import rows

E = TypeVar("E", bound=Entry)


class Batch(Generic[E]):
    """The rows of one transaction. `stored` has every existing session that it may touch."""

    def __init__(
        self, view: View[E], stored: Mapping[str, E], owned: Collection[int], position: int
    ) -> None:
        self._view = view
        self._stored = stored
        self._owned = owned
        self.position = position
        self.size = 0
        self._added: list[tuple[Event, str | None, int, int, bytes]] = []
        self.entries: dict[str, E] = {}
        self.partitions: set[int] = set()

    def add(self, session_id: str, events: Sequence[Event]) -> None:
        """Add all of a decision's events, or raise as `Journal.append` does and add none."""
        view, head = self._view, self._head(session_id)
        if head is None and events[0].seq != 1:
            raise SessionNotFound.named(session_id)
        if head is not None and events[0].seq == 1:
            raise SessionExists.named(session_id)
        entry = view.entry_type(id=session_id) if head is None else copy(head)
        for seq, event in enumerate(events, entry.seq + 1):
            if event.seq != seq or event.session_id != session_id or event.topic == DELETED:
                raise JournalError(f"session {session_id!r} does not continue at seq {event.seq}")
            view.fold(entry, event)
        if head is None and entry.parent is not None and self._head(entry.parent) is None:
            raise SessionNotFound.named(entry.parent)
        last = self.position + len(events)
        placed = list(enumerate(events, self.position + 1))
        lines = [Codec.encode(event, position, last - position) for position, event in placed]
        if (partition := partition_of(entry.root)) not in self._owned:
            raise not_ours(session_id)
        self._added += [
            (event, entry.tenant, partition, position, line)
            for (position, event), line in zip(placed, lines, strict=True)
        ]
        self.position, self.entries[session_id] = last, entry
        self.size += sum(map(len, lines))
        self.partitions.add(partition)

    def events(self) -> list[rows.Row]:
        """It finds the words of every text, which takes long for a large batch."""
        return [rows.event_row(self._view, *each) for each in self._added]

    def sessions(self) -> list[rows.Row]:
        return [rows.session_row(new, self._stored.get(name)) for name, new in self.entries.items()]

    def _head(self, session_id: str) -> E | None:
        return self.entries.get(session_id) or self._stored.get(session_id)


def not_ours(session_id: str) -> JournalError:
    return JournalError(f"session {session_id!r} lies in a partition that another writer has")
