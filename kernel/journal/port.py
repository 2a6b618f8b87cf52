"""The journal port: what every store promises, and what a view tells it about events.

A store keeps each session's events and knows nothing of their meaning. A `View` supplies that:
it folds events into one `Entry` a session, which the store indexes. Every read, of events or of
entries, sees every append that has been acknowledged and none that has not.
"""

import asyncio
import hashlib
import zlib
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Protocol, TypeVar

from msgspec import Struct

from greenroom.bus import Event, Feed
from greenroom.bus.event import DELETED as DELETED
from greenroom.bus.event import Deleted as Deleted

PARTITIONS = 64
LOST = "journal.lost"
"""The topic of the placeholder that repair leaves at the `seq` of a record that is gone."""
AT_ONCE = datetime(1970, 1, 1, tzinfo=UTC)
"""The `wake_at` of a session with unfinished work."""


def partition_of(root_id: str) -> int:
    """The partition that a root session shares with its descendants."""
    return zlib.crc32(root_id.encode()) % PARTITIONS


def short_hash(session_id: str) -> str:
    """A short, stable name for a session, for people to type."""
    return hashlib.sha256(session_id.encode()).hexdigest()[:10]


class Entry(Struct, kw_only=True):
    """What a store indexes about one session. A view's subclass adds fields with defaults."""

    id: str
    seq: int = 0
    ancestors: tuple[str, ...] = ()
    """The root first and the parent last. The first event sets it for good."""
    updated_at: datetime = AT_ONCE
    archived: bool = False
    hidden: bool = False
    """Left out of `search`, and of `entries` unless the query asks for hidden ones."""
    flagged: bool = False
    """Waits for an answer from outside."""
    metadata: dict[str, Any] = {}
    wake_at: datetime | None = None
    damage: str | None = None
    """Set by the store, never by the view: where the session's records are damaged."""
    tenant: str | None = None
    """Whose session it is. The first event sets it for good."""

    @property
    def parent(self) -> str | None:
        return self.ancestors[-1] if self.ancestors else None

    @property
    def root(self) -> str:
        return self.ancestors[0] if self.ancestors else self.id

    @property
    def facets(self) -> Mapping[str, str]:
        """The values that `Query.facets` filters by. A subclass derives them from its fields."""
        return {}


E = TypeVar("E", bound=Entry)


class View(Protocol[E]):
    """The meaning of events, as far as a store needs it. Every method is pure."""

    @property
    def entry_type(self) -> type[E]: ...

    @property
    def topics(self) -> Mapping[str, type]:
        """The type of each stored topic's data. An application's events are read as plain JSON."""

    def fold(self, entry: E, event: Event) -> None:
        """Bring `entry` up to `event`, `entry.seq` included.

        Fields are replaced and their values never changed, so `copy.copy` isolates an entry.
        """

    def key(self, event: Event) -> str | None:
        """The key under which `find` knows this event, if any."""

    def text(self, event: Event) -> str | None:
        """The text under which `search` finds this event's session, if any."""


class Query(Struct, frozen=True, kw_only=True):
    """Which entries to list. They come in falling order of `(updated_at, id)`."""

    top_level: bool = False
    parent: str | None = None
    root: str | None = None
    """Only this root session and its descendants."""
    archived: bool | None = None
    flagged: bool | None = None
    metadata: Mapping[str, Any] = {}
    """Each of these keys must be present, with an equal value."""
    prefix: str | None = None
    """The start of the id, or of its `short_hash`."""
    before: tuple[datetime, str] | None = None
    limit: int = 100
    tenant: str | None = None
    """Only this tenant's sessions. None is no filter."""
    facets: Mapping[str, Collection[str]] = {}
    """Each of these facets must have one of its values."""
    hidden: bool = False
    """The hidden entries, and no others."""

    def matches(self, entry: Entry) -> bool:
        prefix = self.prefix
        return not (
            entry.hidden != self.hidden
            or (self.top_level and entry.ancestors)
            or self.tenant not in (None, entry.tenant)
            or self.parent not in (None, entry.parent)
            or self.root not in (None, entry.root)
            or self.archived not in (None, entry.archived)
            or self.flagged not in (None, entry.flagged)
            or any(entry.metadata.get(key, ...) != want for key, want in self.metadata.items())
            or any(entry.facets.get(name) not in values for name, values in self.facets.items())
            or (prefix and not any(s.startswith(prefix) for s in (entry.id, short_hash(entry.id))))
            or (self.before and (entry.updated_at, entry.id) >= self.before)
        )


class Journal(Feed, Protocol[E]):
    """A store of sessions. Any call may raise `JournalError`."""

    on_sync: Callable[[float], None] | None
    """If set, it is told on the event loop how many seconds each commit took."""

    async def open(self) -> None:
        """Take the store and recover it, or raise `StoreLocked`."""

    async def close(self) -> None:
        """Settle pending appends and release the store. Later calls raise `RuntimeStopped`."""

    def append(self, events: Sequence[Event]) -> asyncio.Future[None]:
        """Store one decision: consecutive events of one session, all of them or none.

        The future resolves once they would survive power loss. A caller need not wait before it
        appends again; one session's futures settle in the order of the calls. Cancelling one
        withdraws nothing. Errors come through the future:

        - `SessionExists`: `seq` is 1 and the id is taken.
        - `SessionNotFound`: the session, or a new session's parent, does not exist.
        - `SessionDamaged`: the session needs repair.
        - `JournalError`: the write failed, or `seq` does not continue the session.

        When an append fails, so do that session's appends that were made before the failure was
        reported. Failed events are never read and their `seq` is free again. They may still turn
        up after a crash, whole and in order, if nothing has been stored since.
        """

    async def read(self, session_id: str, *, after: int = 0, limit: int = 512) -> list[Event]:
        """The next events after `seq` `after`; empty only at the end, or if there is no session.

        A page may be cut short to bound its bytes. The sound events before any damage are
        returned; a read that would begin at the damage raises `SessionDamaged`.
        """

    async def read_back(
        self, session_id: str, *, before: int | None = None, limit: int = 512
    ) -> list[Event]:
        """Like `read`, newest first. A damaged session is read back from its last sound event.

        Raises `SessionDamaged` if its records cannot be read at all, and so does `find`.
        """

    async def entry(self, session_id: str) -> E | None:
        """The session's entry, which is the caller's to keep."""

    async def entries(self, query: Query) -> list[E]: ...

    async def search(self, text: str, limit: int, tenant: str | None = None) -> list[E]:
        """The sessions that hold every word of `text`, last updated first.

        `wanted_words` and `indexed_words` say what a word is. Any text is valid; one without words
        finds nothing. With `tenant`, only that tenant's sessions are searched. Callers pass it only
        if there is one, so a store that serves no tenants need not take it.
        """

    async def find(self, session_id: str, key: str) -> int | None:
        """The `seq` of the session's event with this key."""

    async def due(self, after: tuple[datetime, str], limit: int) -> list[tuple[datetime, str]]:
        """`(wake_at, id)` of the sessions that this writer should wake, rising from `after`."""

    async def delete(
        self,
        session_id: str,
        at: datetime,
        on_commit: Callable[[list[Event]], None] | None = None,
    ) -> list[Event]:
        """Delete a session and its descendants at one stroke, and purge their content.

        Returns a `session.deleted` event for each, whose `seq` follows that session's last.
        `on_commit` gets them as soon as they are stored: before the purge, which may yet fail,
        and before an id can be made again.
        Raises `SessionNotFound`. An id that is made again starts afresh from `seq` 1.
        """

    async def load_snapshot(self, session_id: str) -> bytes | None:
        """The last snapshot saved, unless it is lost or does not fit the stored events."""

    async def save_snapshot(self, session_id: str, seq: int, snapshot: bytes) -> None:
        """Cache a state as of the acknowledged event `seq`. Does nothing if that is gone."""


async def replay(journal: Journal[Any], session_id: str, after: int = 0) -> AsyncIterator[Event]:
    """A session's events after `seq` `after`, a page in memory at a time."""
    while page := await journal.read(session_id, after=after):
        for event in page:
            yield event
        after += len(page)
        if len(page) > 256:  # a read from memory never suspends
            await asyncio.sleep(0)
