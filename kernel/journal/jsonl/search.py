"""Full-text search: over the index, and over the backlog that the next checkpoint adds to it."""

from collections.abc import Mapping
from itertools import islice
from typing import Generic

from msgspec import Struct

from ..port import E, Query
from ..terms import indexed_words
from .backlog import Backlog
from .files import Stored
from .index import Index


class Recent(Struct, Generic[E]):
    """A session whose words are not all in the index. `entry` is None if it cannot match."""

    entry: E | None
    stored: Stored[E]
    texts: list[str]


def recent_sessions(backlog: Backlog[E], query: Query) -> dict[str, Recent[E]]:
    """A copy of what a search needs of the backlog, for a thread to read."""
    return {
        session_id: Recent(entry, tail.stored, tail.texts.copy())
        if (entry := tail.visible) and query.matches(entry)
        else Recent(None, tail.stored, [])
        for session_id, tail in backlog.tails.items()
    }


def search(
    recent: Mapping[str, Recent[E]], wanted: set[bytes], query: Query, index: Index[E]
) -> list[E]:
    """The latest matches of the index and the latest among `recent`, in no order. It blocks."""

    def holds_all(entry: E) -> bool:
        session = recent[entry.id]
        missing = wanted - indexed_words(" ".join(session.texts))
        if session.stored.keys is not None:  # its file was verified, and the index is out of date
            return missing <= session.stored.words
        return not missing or missing <= index.words(entry.id)

    entries = [each.entry for each in recent.values() if each.entry]
    entries.sort(key=lambda entry: (entry.updated_at, entry.id), reverse=True)
    latest = islice(filter(holds_all, entries), max(query.limit, 0))
    return [*latest, *index.entries(query, recent, wanted)]
