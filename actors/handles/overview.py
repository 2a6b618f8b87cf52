"""Lists across all sessions. They come from the index, and wake no session."""

import heapq
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from datetime import datetime

from greenroom.bus import InvalidArgument
from greenroom.kernel import SessionDamaged, check_choice
from greenroom.kernel.journal import Query

from ..rules.listing import YES, Listing
from ..values import events as ev
from ..values import ids
from ..values.overview import SessionProblem, SessionTimer
from ..values.records import State, Timer
from .ports import Ports

_MAX_STATES = 100


def states(given: State | Sequence[State] | None) -> tuple[State, ...]:
    """The `state` argument of a list as a tuple, which is empty if there is none."""
    if given is None:
        return ()
    several = given if isinstance(given, (list, tuple, set, frozenset)) else (given,)
    if not several:
        raise InvalidArgument("state cannot be empty; leave it out to list every state")
    if len(several) > _MAX_STATES:
        raise InvalidArgument(f"state has {len(several)} values; the limit is {_MAX_STATES}")
    for each in several:
        check_choice("state", each, State)
    return tuple(dict.fromkeys(several))


async def latest(ports: Ports, query: Query) -> list[Listing]:
    """Like `Store.latest`, also on a store of the application's that passes over facets."""
    rows = await ports.store.latest(query)
    if not query.facets or all(map(query.matches, rows)):
        return rows
    rows = []
    async for row in _each(ports, query):
        rows.append(row)
        if len(rows) == query.limit:
            break
    return rows


def _each(ports: Ports, query: Query) -> AsyncIterator[Listing]:
    return (row async for row in ports.store.each_row(query) if query.matches(row))


async def problems(ports: Ports, limit: int) -> list[SessionProblem]:
    return [
        SessionProblem(
            session_id=ports.shown(row.id),
            title=row.title,
            kind="damaged" if row.damage else "quarantined" if row.quarantined else "held",
            reason=row.damage or row.quarantined or row.held or "",
            updated_at=row.updated_at,
        )
        for row in await latest(ports, ports.query(facets={"problem": [YES]}, limit=limit))
    ]


async def timers(ports: Ports, limit: int) -> list[SessionTimer]:
    places: list[tuple[bool, datetime, str, str, str]] = []
    async for row in _each(ports, ports.query(facets={"timers": [YES]})):
        paused = bool(row.archived or row.closed or row.quarantined)
        places += [(paused, at, row.id, turn, row.title) for turn, at in row.timers.items()]
        if len(places) > 2 * limit:
            places = heapq.nsmallest(limit, places)
    found = []
    for paused, at, session_id, turn_id, title in heapq.nsmallest(limit, places):
        with suppress(SessionDamaged):  # `problems` has that one
            event = await ports.store.event(session_id, ids.seq_of(turn_id))
            if event and isinstance(given := event.data, ev.InputAccepted):
                timer = Timer(turn_id, at, given.text, given.cron, given.zone)
                shown_id = ports.shown(session_id)
                found.append(
                    SessionTimer(session_id=shown_id, title=title, timer=timer, paused=paused)
                )
    return found


async def tenants(ports: Ports) -> list[str]:
    ledgers = ports.query(hidden=True, facets={"ledger": [YES]})
    return sorted([row.tenant async for row in _each(ports, ledgers) if row.tenant])
