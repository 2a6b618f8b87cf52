"""Finds open approvals and questions in the index, without waking their sessions."""

from collections.abc import Collection
from datetime import datetime
from typing import Literal, NamedTuple

from msgspec.structs import replace

from greenroom.bus import Event
from greenroom.bus.tenancy import tenant_of
from greenroom.kernel.journal import Query

from ..rules.listing import Listing
from ..values import ids
from ..values.records import Approval, Question
from .ports import Ports

Kind = Literal["approval", "question"]

_NEWEST = 500


class Request(NamedTuple):
    """Where an approval or a question is stored. These sort oldest first."""

    at: datetime
    session_id: str
    seq: int
    tool: str


async def find(ports: Ports, query: Query, *kinds: Kind, below: str | None = None) -> list[Request]:
    """The open requests of the sessions that match, oldest first.

    Args:
        below: Only those of this session and its descendants.
    """
    query, now = replace(query, flagged=True, limit=_NEWEST), ports.settings.clock()
    found: dict[str, list[Request]] = {}

    async def note(row: Listing) -> None:
        is_wanted = below in (None, row.id, *row.ancestors)
        found[row.id] = await _open_in(ports, row, kinds, now) if is_wanted else []

    async for row in ports.store.each_row(query):
        await note(row)
    if len(found) > _NEWEST:  # one that was updated between two pages has moved to the first
        for row in await ports.store.latest(query):
            await note(row)
    return sorted(request for some in found.values() for request in some)


async def _open_in(
    ports: Ports, row: Listing, kinds: Collection[Kind], now: datetime
) -> list[Request]:
    found = []
    for wait in row.waiting_for:
        if wait.kind not in kinds or (wait.until and wait.until <= now):
            continue
        seq = row.approvals[wait.name][0] if wait.kind == "approval" else ids.seq_of(wait.name) or 0
        if wait.name in row.asked:
            at, tool = row.asked[wait.name]
            found.append(Request(at, row.id, seq, tool))
        elif event := await ports.store.event(row.id, seq):  # an earlier release wrote the row
            found.append(Request(event.at, row.id, seq, getattr(event.data, "name", "")))
    return found


async def read(ports: Ports, requests: list[Request], sessions: int | None = None) -> list[Event]:
    """The event of each request that is in one of the first `sessions`."""
    wanted = set([*dict.fromkeys(each.session_id for each in requests)][:sessions])
    found = []
    for at, session_id, seq, _ in requests:
        event = await ports.store.event(session_id, seq) if session_id in wanted else None
        if event and isinstance(event.data, Approval):  # an earlier release stored neither field
            approval = replace(event.data, requested_at=at, tenant=tenant_of(session_id))
            found.append(replace(event, data=approval))
        elif event and isinstance(event.data, Question):
            found.append(event)
    return found
