"""The stored state of a durable actor that belongs to no session.

It is a hidden session of `actor.saved` events, of which only the last counts. The actor appends to
it directly, so it has no session actor.

A journal cannot drop a session's older events, so a busy actor moves on to a new *segment*: one of
two hidden children, which take turns. The one that is reused is deleted first. It is never the
newest, so a crash at any point leaves the last state in place.
"""

from collections.abc import Awaitable, Callable
from datetime import datetime

import msgspec
from msgspec import Struct

from greenroom.bus import Event
from greenroom.bus.tenancy import tenant_of
from greenroom.kernel import ActorFailed, SessionDamaged, SessionNotFound
from greenroom.kernel.journal import Journal

from ..rules.listing import Listing
from ..values import events as ev
from ..values import ids

_SEGMENT_BYTES = 8 * 1024 * 1024
_RECORD_BYTES = 200  # of a line, beside its state


class Storage(Struct, frozen=True):
    """What keyed state needs of the runtime."""

    journal: Journal[Listing]
    publish: Callable[[Event], None]
    delete: Callable[[str], Awaitable[None]]
    clock: Callable[[], datetime]
    open_ledger: Callable[[str], Awaitable[None]]


class KeyedState:
    """One actor's place in the journal. Use it for one call at a time."""

    def __init__(self, storage: Storage, name: str, key: str) -> None:
        self._storage = storage
        self._name, self._key = name, key
        self._segment = self._seq = 0
        self._id = self._root = ids.actor_id(name, key)
        self._tenant = tenant_of(key)
        self._above = (ids.ledger_id(self._tenant),) if self._tenant else ()
        self.saved: ev.ActorSaved | None = None
        self.is_current = False
        """False until it is loaded, and after a save whose outcome is not known."""

    async def load(self) -> None:
        """Raises `SessionDamaged` rather than go by an older state."""
        journal = self._storage.journal
        rows = [await journal.entry(self._root)]
        if rows[0]:
            rows += [await journal.entry(self._segment_id(number)) for number in (1, 2)]
        found = sorted(filter(None, rows), key=_segment_of, reverse=True)
        for row in found:
            if row.damage:
                raise SessionDamaged(row.damage)
        self._id, self._seq, self._segment, self.saved = self._root, 0, 0, None
        if found:
            self._id, self._seq, self._segment = found[0].id, found[0].seq, _segment_of(found[0])
        for row in found:  # past the first only if a repair has lost all that it held
            self.saved = self.saved or await self._last_in(row)
        self.is_current = True

    async def _last_in(self, row: Listing) -> ev.ActorSaved | None:
        before = row.seq + 1
        while page := await self._storage.journal.read_back(row.id, before=before, limit=1):
            if isinstance(data := page[0].data, ev.ActorSaved) and data.name == self._name:
                return data
            before -= 1
        return None

    async def save(self, saved: ev.ActorSaved) -> None:
        """Returns once it is synced. After a `JournalError` it may or may not be stored."""
        storage, self.is_current = self._storage, False
        if not self._seq:
            if self._tenant:
                await storage.open_ledger(self._tenant)
            events = [self._next_event(self._created(self._above, {}))]
        elif self._seq * (len(msgspec.json.encode(saved)) + _RECORD_BYTES) > _SEGMENT_BYTES:
            events = [self._next_event(await self._next_segment())]
        else:
            events = []
        events.append(self._next_event(saved))
        try:
            await storage.journal.append(events)
        except SessionNotFound:
            raise ActorFailed(f"actor {self._name!r} was deleted during the call") from None
        self.saved, self.is_current = saved, True
        for event in events:
            storage.publish(event)

    def _next_event(self, fact: ev.Fact) -> Event:
        self._seq += 1
        return Event(fact.topic, self._id, None, self._seq, self._storage.clock(), fact, True)

    async def _next_segment(self) -> ev.SessionCreated:
        self._segment += 1
        self._id, self._seq = self._segment_id(self._segment), 0
        if await self._storage.journal.entry(self._id):
            await self._storage.delete(self._id)
        return self._created((*self._above, self._root), {"segment": self._segment})

    def _created(self, ancestors: tuple[str, ...], metadata: dict[str, int]) -> ev.SessionCreated:
        return ev.SessionCreated("", "", metadata, ancestors, hidden=True, tenant=self._tenant)

    def _segment_id(self, number: int) -> str:
        return ids.actor_id(self._name, self._key, number % 2)


def _segment_of(row: Listing) -> int:
    return int(row.metadata.get("segment", 0))
