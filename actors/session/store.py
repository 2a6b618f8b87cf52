"""The port for reading sessions, be they stored or incognito. It wakes none of them."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

from msgspec.structs import replace

from greenroom.bus import Event
from greenroom.bus.errors import check_loop
from greenroom.kernel import SessionNotFound
from greenroom.kernel.journal import Journal, MemoryJournal, Query

from ..rules.listing import Listing
from ..values import ids
from ..values.errors import MessageNotFound, TurnNotFound
from ..values.history import apply_edit
from ..values.messages import Message
from .settings import Settings

_PAGE = 1000


class Store:
    def __init__(
        self, journal: Journal[Listing], incognito: MemoryJournal[Listing], settings: Settings
    ) -> None:
        self.journal = journal
        self.incognito = incognito
        self._settings = settings

    def journal_of(self, session_id: str) -> Journal[Listing]:
        check_loop(self._settings.loop)
        return self.incognito if session_id in self.incognito else self.journal

    async def rows(self, query: Query) -> list[Listing]:
        """Up to `query.limit` rows of each journal, in no order."""
        check_loop(self._settings.loop)
        return await self.journal.entries(query) + await self.incognito.entries(query)

    async def latest(self, query: Query) -> list[Listing]:
        """Up to `query.limit` rows, last updated first."""
        rows = await self.rows(query)
        rows.sort(key=lambda row: (row.updated_at, row.id), reverse=True)
        return rows[: query.limit]

    async def each_row(self, query: Query) -> AsyncIterator[Listing]:
        """All the rows that match, last updated first, whatever `query.limit` is."""
        query = replace(query, limit=_PAGE)
        while True:
            for row in (rows := await self.latest(query)):
                yield row
            if len(rows) < _PAGE:
                return
            query = replace(query, before=(rows[-1].updated_at, rows[-1].id))

    async def search(self, text: str, limit: int, tenant: str | None) -> list[Listing]:
        check_loop(self._settings.loop)
        if tenant:
            return await self.journal.search(text, limit, tenant=tenant)
        return await self.journal.search(text, limit)

    async def listing(self, session_id: str) -> Listing:
        if (row := await self.journal_of(session_id).entry(session_id)) is None:
            raise SessionNotFound.named(session_id)
        return row

    async def inherited_metadata(self, session_id: str, ancestors: Sequence[str]) -> dict[str, Any]:
        """The metadata of the sessions that a sub-agent works for. Others inherit none."""
        inherited: dict[str, Any] = {}
        for above in reversed(ancestors):
            if not ids.is_child_id(session_id):
                break
            if row := await self.journal_of(above).entry(above):
                inherited = row.metadata | inherited
            session_id = above
        return inherited

    async def require_same(self, row: Listing) -> None:
        """Call it after reading many pages: a delete cuts them short, and raises nothing."""
        if (await self.listing(row.id)).created_at != row.created_at:
            raise SessionNotFound(f"session {row.id!r} was deleted")

    async def event(self, session_id: str, seq: int | None) -> Event | None:
        if not seq:
            return None
        page = await self.journal_of(session_id).read(session_id, after=seq - 1, limit=1)
        return page[0] if page else None

    async def event_with_key(self, session_id: str, key: str) -> Event | None:
        return await self.event(session_id, await self.journal_of(session_id).find(session_id, key))

    async def require_turn(self, session_id: str, turn_id: str) -> None:
        first = await self.event(session_id, ids.seq_of(turn_id))
        if first is None or first.turn_id != turn_id:
            await self.listing(session_id)
            raise TurnNotFound(f"session {session_id!r} has no turn {turn_id!r:.80}")

    async def message_seq(self, session_id: str, message_id: str) -> int:
        event = await self.event(session_id, ids.seq_of(message_id))
        if event and event.seq and isinstance(event.data, Message) and event.data.id == message_id:
            return event.seq
        raise MessageNotFound(f"session {session_id!r} has no message {message_id!r:.80}")

    async def messages(
        self, session_id: str, last: int | None, before: str | None
    ) -> list[Message]:
        row = await self.listing(session_id)
        journal = self.journal_of(session_id)
        end = None if before is None else await self.message_seq(session_id, before)
        found: list[Message] = []
        while last is None or len(found) < last:
            limit = 512 if last is None else min(512, 4 * (last - len(found)) + 8)
            if not (page := await journal.read_back(session_id, before=end, limit=limit)):
                break
            found += [event.data for event in page if isinstance(event.data, Message)]
            end = page[-1].seq
            if len(page) > 256:  # a read from memory never suspends
                await asyncio.sleep(0)
        await self.require_same(row)
        found = found[:last][::-1]
        for place, message in enumerate(found):
            if message.metadata:
                apply_edit(found, place)
        return found

    async def sub_agents(self, row: Listing) -> list[Listing]:
        """The sessions of the sub-agents that are running for a session, at any depth."""
        found = [row]
        for each in found:
            rows = [await self.journal_of(id).entry(id) for id in each.children.values()]
            found += filter(None, rows)
        return found[1:]
