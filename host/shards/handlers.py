"""What a shard does for callers, on the sessions that are its own. Nothing here is forwarded."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from greenroom.actors import TurnResult
from greenroom.actors.rules.listing import Listing
from greenroom.actors.rules.record import Create
from greenroom.actors.session.local import LocalSessions
from greenroom.actors.session.mail import Reload
from greenroom.bus import Event, GreenroomError
from greenroom.kernel import Node, SessionExists, SessionNotFound
from greenroom.kernel.journal import Query

from .bus import ShardBus
from .directory import Directory


class Handlers:
    report: Callable[[], Any]
    """Gives what a front end shows of this shard: its awake count, tree and commit times."""
    call_actor: Callable[..., Awaitable[bytes]]
    """Calls a user's actor that lives here."""

    def __init__(self, directory: Directory, local: LocalSessions, bus: ShardBus) -> None:
        self._directory = directory
        self.local = local
        self.bus = bus

    async def require(self, session_id: str) -> None:
        """A caller's note of where a session lives is out of date if its id was used again."""
        if await self._directory.home_of(session_id) != self._directory.number:
            raise SessionNotFound.named(session_id)

    async def ask(self, session_id: str, message: object, urgent: bool) -> Any:
        await self.require(session_id)
        return await self.local.ask(session_id, message, urgent=urgent)

    async def create(self, session_id: str, command: Create) -> None:
        local = self.local
        try:
            await local.ask(session_id, command)
        except SessionExists:
            if not await local.store.journal_of(session_id).entry(session_id):
                with suppress(GreenroomError):  # another shard was first
                    await local.ask(session_id, Reload(), urgent=True)
                local.actors.put_away(session_id)
            raise

    async def wait(self, session_id: str, turn_id: str) -> TurnResult:
        await self.require(session_id)
        return await self.local.wait(session_id, turn_id)

    async def read(self, session_id: str, method: str, options: dict[str, Any]) -> Any:
        await self.require(session_id)
        read = getattr(self.local.store.journal_of(session_id), method)
        found = await read(session_id, **options)
        await asyncio.sleep(0)  # whatever it saw has now been published, and so is sent first
        return found

    async def delete(self, session_id: str) -> None:
        await self.require(session_id)
        await self.local.delete(session_id)

    async def incognito_entry(self, session_id: str) -> Listing | None:
        return await self.local.store.incognito.entry(session_id)

    async def incognito_entries(self, query: Query) -> list[Listing]:
        return await self.local.store.incognito.entries(query)

    async def emit(self, event: Event) -> None:
        self.bus.emit(event)

    async def drop(self, name: str) -> None:
        await self.bus.drop(name)

    async def revoke_named(self, tenant: str) -> None:
        await self.bus._revoke_named(tenant)

    async def drop_named(self, tenant: str) -> None:
        await self.bus._drop_named(tenant)

    async def set_room(self, room: tuple[str, int | None]) -> None:
        self.local.admission.set_room(*room)

    async def status(self) -> tuple[int, Node, list[float]]:
        return self.report()  # type: ignore[no-any-return]

    async def nothing(self) -> None:
        """Its answer shows that the requests before it have arrived."""
