"""The port for reading sessions, be they stored or incognito. It wakes none of them."""

from msgspec.structs import replace

from greenroom.bus import Event
from greenroom.bus.errors import check_loop
from greenroom.kernel import SessionNotFound
from greenroom.kernel.journal import Journal, MemoryJournal, Query

from ..rules.listing import Listing
from ..values import ids
from ..values.errors import MessageNotFound, TurnNotFound
from ..values.messages import Message
from ..values.records import Approval
from .settings import Settings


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

    async def search(self, text: str, limit: int) -> list[Listing]:
        check_loop(self._settings.loop)
        return await self.journal.search(text, limit)

    async def listing(self, session_id: str) -> Listing:
        if (row := await self.journal_of(session_id).entry(session_id)) is None:
            raise SessionNotFound.named(session_id)
        return row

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
            raise TurnNotFound(f"session {session_id!r} has no turn {turn_id!r}")

    async def message_seq(self, session_id: str, message_id: str) -> int:
        event = await self.event(session_id, ids.seq_of(message_id))
        if event and event.seq and isinstance(event.data, Message) and event.data.id == message_id:
            return event.seq
        raise MessageNotFound(f"session {session_id!r} has no message {message_id!r}")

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
        await self.require_same(row)
        return found[:last][::-1]

    async def approval_requests(self, query: Query, below: str | None = None) -> list[Event]:
        """The pending `approval.requested` events of the matching sessions, oldest first."""
        requests = []
        for row in await self.rows(replace(query, flagged=True)):
            if below is None or below == row.id or below in row.ancestors:
                for seq, expiry in row.approvals.values():
                    if expiry is None or expiry > self._settings.clock():
                        requests.append(await self.event(row.id, seq))
        found = [event for event in requests if event and isinstance(event.data, Approval)]
        return sorted(found, key=lambda event: event.at)
