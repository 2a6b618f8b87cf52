"""Which shard each session lives on, and calls to that shard.

A session lives with the partition of its root. Its id does not tell that, so the store is asked
once, and the shards too if it may be incognito.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from greenroom.actors.rules.listing import Listing
from greenroom.kernel import SessionNotFound
from greenroom.kernel.journal import Journal, partition_of

from .link import Link, persist
from .wire import ShardUnavailable

T = TypeVar("T")

_HOMES_REMEMBERED = 200_000


class Directory:
    journals: tuple[Journal[Listing], ...]
    """Where this process can look a session up: its incognito ones, and the whole store."""
    handlers: object
    """Answers the calls for this shard's own sessions."""

    def __init__(self, number: int | None, shards: int) -> None:
        self.number = number
        """Of the shard that this is, or None in a front end."""
        self.links: dict[int, Link] = {}
        self._shards = shards
        self._homes: OrderedDict[str, int] = OrderedDict()
        self._searches: dict[str, asyncio.Task[Listing | None]] = {}

    def shard_of(self, root: str) -> int:
        return partition_of(root) % self._shards

    def is_known_here(self, session_id: str) -> bool:
        return self._homes.get(session_id, -1) == self.number

    def remember(self, session_id: str, home: int) -> None:
        self._homes[session_id] = home
        if len(self._homes) > _HOMES_REMEMBERED:
            self._homes.popitem(last=False)

    def forget(self, session_id: str) -> None:
        self._homes.pop(session_id, None)

    async def home_of(self, session_id: str) -> int:
        if (home := self._homes.get(session_id)) is not None:
            self._homes.move_to_end(session_id)
            return home
        if (search := self._searches.get(session_id)) is None:  # shared, so that calls keep order
            search = self._searches[session_id] = asyncio.create_task(self.locate(session_id))
            search.add_done_callback(partial(self._end_search, session_id))
        if (row := await asyncio.shield(search)) is None:
            raise SessionNotFound.named(session_id)
        return self.shard_of(row.root)

    def _end_search(self, session_id: str, search: asyncio.Task[Any]) -> None:
        del self._searches[session_id]
        if not search.cancelled():
            search.exception()  # its callers may all have been cancelled

    async def locate(self, session_id: str) -> Listing | None:
        incognito, stored = self.journals
        row = await incognito.entry(session_id) or await stored.entry(session_id)
        if row is None:
            row = next(filter(None, await self.ask_others("incognito_entry", session_id)), None)
        if row is None:
            self.forget(session_id)
        else:
            self.remember(session_id, self.shard_of(row.root))
        return row

    async def ask_others(self, method: str, argument: object) -> list[Any]:
        """Ask the other shards about incognito sessions, of which one that is away has none."""

        async def answer_of(link: Link) -> Any:
            with suppress(ShardUnavailable):
                return await link.call(method, argument)

        present = [link for link in self.links.values() if link.up.is_set()]
        return await asyncio.gather(*map(answer_of, present))

    async def at_home(self, session_id: str, attempt: Callable[[int], Awaitable[T]]) -> T:
        """Await `attempt(shard)`, and again if the id has been reused on another shard."""
        home = await self.home_of(session_id)
        while True:
            try:
                return await attempt(home)
            except SessionNotFound:
                row = await self.locate(session_id)
                if row is None or home == (home := self.shard_of(row.root)):
                    raise

    async def call(
        self, session_id: str, method: str, *arguments: object, again: bool, plain: bool = True
    ) -> Any:
        """Call a handler on the session's shard. With `again`, repeat it if the shard is lost."""

        def attempt(home: int) -> Awaitable[Any]:
            once = partial(self.call_shard, home, method, session_id, *arguments, plain=plain)
            return persist(once) if again else once()

        return await self.at_home(session_id, attempt)

    async def call_shard(self, home: int, method: str, *args: object, plain: bool = True) -> Any:
        if home == self.number:
            return await getattr(self.handlers, method)(*args)
        return await self.links[home].call(method, *args, plain=plain)
