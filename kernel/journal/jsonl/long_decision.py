"""Encodes a long decision, such as a fork or a huge message, while other commits go on.

Each line holds its position in the log, and other sessions take positions meanwhile. So encoding
starts some way ahead of them, and leaves a gap, as a failed commit does. If they overtake it, it
is done again from further ahead.
"""

import asyncio
from collections.abc import Sequence
from copy import copy
from typing import Generic

from msgspec import Struct

from greenroom.bus import Event

from ...errors import JournalError
from ..port import DELETED, E, View
from ..record import Codec

MOST_EVENTS = 2048
LONGEST_LINE = 8 << 20
"""A decision within these two is encoded at once, on the event loop."""

_FIRST_LEAD = 4 << 20


class Encoded(Struct, Generic[E]):
    events: Sequence[Event]
    head: E | None
    """The session's entry before `events`."""
    entry: E
    lead: int
    lines: list[bytes] = []
    positions: list[int] = []
    keys: dict[str, int] = {}
    texts: list[str] = []


async def encode_ahead(
    view: View[E], events: Sequence[Event], head: E | None, highest: int, last: Encoded[E] | None
) -> Encoded[E]:
    """Fold and encode `events` on a thread, at positions well above `highest`."""
    lead = 4 * last.lead if last and last.events is events else _FIRST_LEAD
    entry = copy(head) if head else view.entry_type(id=str(events[0].session_id))
    made = Encoded(events, head, entry, lead)
    await asyncio.to_thread(_encode, view, made, highest + lead)
    return made


def _encode(view: View[E], made: Encoded[E], position: int) -> None:
    entry, last = made.entry, made.entry.seq + len(made.events)
    for seq, event in enumerate(made.events, entry.seq + 1):
        if event.seq != seq or event.session_id != entry.id or event.topic == DELETED:
            raise JournalError(f"{event.topic!r} does not continue session {entry.id!r}")
        made.lines.append(line := Codec.encode(event, position, last - seq))
        made.positions.append(position)
        position += len(line)
        view.fold(entry, event)
        if (key := view.key(event)) is not None:
            made.keys[key] = seq
        if text := view.text(event):
            made.texts.append(text)
