"""A session's events as one stream: first from the journal, then live, with no gap or repeat."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from math import inf

from msgspec.structs import replace

from greenroom.bus import GAP, Event
from greenroom.bus.subscriptions import LiveSubscription
from greenroom.kernel import SessionNotFound
from greenroom.kernel.journal import DELETED, Query

from ..rules.listing import Listing
from ..session.store import Store
from ..session.waiters import POLL_SECONDS, is_under_way
from ..values import events as ev
from ..values import ids
from ..values.errors import SessionQuarantined
from ..values.messages import Message, Reasoning
from ..values.records import TurnResult
from ..values.resuming import StreamPosition
from . import waiting
from .ports import Ports


async def session_events(ports: Ports, session_id: str, after: int) -> AsyncGenerator[Event, None]:
    """Ends after `session.deleted`. A reader that falls behind catches up from the journal.

    One that joins in mid-answer gets the text so far as a single delta. The approvals and
    questions of descendants come as live events, under their own `session_id`.
    """
    store, position = ports.store, StreamPosition(after)
    row = await store.listing(session_id)
    while True:
        async with ports.mail.watch(session_id) as (live, text_so_far):
            async with aclosing(_stored_events(store, row, position.after, live)) as stored:
                async for event in stored:
                    position.advance(event)
                    yield event
            if live.first_seq is None:
                await store.require_same(row)
            if ports.settings.read_only:
                await asyncio.sleep(POLL_SECONDS)
                continue
            for event in await _requests_below(ports, session_id) + text_so_far:
                position.advance(event)
                yield event
            del text_so_far  # a stream can stay open for days
            async for event in live:
                skips = (event.seq or 0) > position.after + 1  # a delete has cut the reading short
                if event.topic == GAP or (skips and event.topic != DELETED):
                    break
                if event.seq is None or event.seq > position.after:
                    position.advance(event)
                    yield event
                if event.topic == DELETED:
                    return
        await store.require_same(row)
        for event in position.restart():
            yield event


async def turn_events(ports: Ports, session_id: str, turn_id: str) -> AsyncGenerator[Event, None]:
    """Ends after `turn.finished`. An answer that was finished earlier still comes as a delta."""
    store, streamed, running = ports.store, False, False
    row = await store.listing(session_id)
    if not is_under_way(row, turn_id, ports.agents, ports.settings.read_only):
        await store.require_turn(session_id, turn_id)
    first = ids.seq_of(turn_id) or 1
    async with aclosing(session_events(ports, session_id, first - 1)) as events:
        async for event in events:
            kind = type(event.data)
            if kind is ev.Deleted:
                raise SessionNotFound(f"session {session_id!r} was deleted")
            if kind is ev.Quarantined and (await store.listing(session_id)).quarantined:
                raise SessionQuarantined.named(session_id, event.data.reason)
            if event.turn_id != turn_id and not (running and event.session_id != session_id):
                continue
            running |= kind is ev.TurnStarted
            if kind is Message and event.data.role == "assistant":
                if not streamed and (whole := _as_delta(event)):
                    yield whole
                streamed = False
            elif kind in (ev.Delta, ev.TurnReset):
                streamed = kind is ev.Delta
            yield event
            if kind is TurnResult:
                return


async def _stored_events(
    store: Store, row: Listing, after: int, live: LiveSubscription
) -> AsyncGenerator[Event, None]:
    """The events from the journal, up to the first that `live` has."""
    while page := await store.journal_of(row.id).read(row.id, after=after):
        await asyncio.sleep(0)  # whatever the read saw has now been published
        await store.require_same(row)
        earlier = [event for event in page if (event.seq or 0) < (live.first_seq or inf)]
        for event in earlier:
            yield event
        if len(earlier) < len(page):
            return
        after = page[-1].seq or after


async def _requests_below(ports: Ports, session_id: str) -> list[Event]:
    row = await ports.store.journal_of(session_id).entry(session_id)
    if row is None or row.open_calls + len(row.run_calls) <= len(row.approvals):
        return []
    found = await waiting.find(
        ports, Query(root=row.root), "approval", "question", below=session_id
    )
    requests = await waiting.read(ports, found)
    return [replace(event, seq=None) for event in requests if event.session_id != session_id]


def _as_delta(added: Event) -> Event | None:
    reasoning = "".join(part.text for part in added.data.parts if isinstance(part, Reasoning))
    if not (added.data.text or reasoning):
        return None
    return ev.live(added, ev.Delta(added.data.text, reasoning))
