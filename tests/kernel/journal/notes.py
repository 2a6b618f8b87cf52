"""A small view for testing stores, and builders of its events."""

from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec import Struct

from greenroom.bus import Event
from greenroom.kernel.journal import Entry, replay

START = datetime(2030, 1, 1, tzinfo=UTC)


class Opened(Struct, frozen=True):
    ancestors: tuple[str, ...] = ()
    tenant: str | None = None


class Noted(Struct, frozen=True):
    text: str
    key: str | None = None


class Marked(Struct, frozen=True):
    archived: bool = False
    hidden: bool = False
    flagged: bool = False
    metadata: dict[str, Any] = {}
    wake_at: datetime | None = None


class NotesEntry(Entry, kw_only=True):
    notes: int = 0

    @property
    def facets(self):
        return {"notes": str(self.notes), "flagged": str(self.flagged)}


class NotesView:
    entry_type = NotesEntry
    topics = {"opened": Opened, "noted": Noted, "marked": Marked}

    def fold(self, entry, event):
        entry.seq, entry.updated_at = event.seq, event.at
        if event.topic == "opened":
            entry.ancestors, entry.tenant = event.data.ancestors, event.data.tenant
        elif event.topic == "noted":
            entry.notes += 1
        elif event.topic == "marked":
            for field in Marked.__struct_fields__:
                setattr(entry, field, getattr(event.data, field))

    def key(self, event):
        return event.data.key if event.topic == "noted" else None

    def text(self, event):
        return event.data.text if event.topic == "noted" else None


VIEW = NotesView()


def at(seconds):
    return START + timedelta(seconds=seconds)


def opened(session_id, *ancestors, time=0, tenant=None):
    return Event("opened", session_id, None, 1, at(time), Opened(ancestors, tenant))


def noted(session_id, seq, text="note", *, key=None, time=0):
    return Event("noted", session_id, f"turn-{seq}", seq, at(time), Noted(text, key))


def marked(session_id, seq, *, time=0, **fields):
    return Event("marked", session_id, None, seq, at(time), Marked(**fields))


async def write(journal, session_id, *texts, ancestors=(), time=0, tenant=None):
    """Store a new session with a note for each text, one decision each. Returns its events."""
    events = [opened(session_id, *ancestors, time=time, tenant=tenant)]
    events += [noted(session_id, seq, text, time=time) for seq, text in enumerate(texts, 2)]
    for stored in [journal.append([event]) for event in events]:
        await stored
    return events


async def history(journal, session_id):
    return [event async for event in replay(journal, session_id)]


async def drain(journal, cursor=(), limit=7):
    """Everything in the feed beyond `cursor`, read as a subscription reads it."""
    cursor, found = dict(cursor), []
    while page := await journal.feed_after(cursor, limit):
        assert len(page) <= limit
        for placed in page:
            assert placed.position > cursor.get(placed.partition, 0)
            cursor[placed.partition] = placed.position
        found += page
    return found
