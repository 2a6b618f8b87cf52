"""Holds back the mail of a session and its descendants, so that they can be judged and retired.

A check followed by a delete would lose an input that was acknowledged between the two. While a tree
is held, its actors are asleep and nothing reaches them, so its rows in the journal cannot change.
"""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from greenroom.kernel import Activations

from ..rules.record import Create


class Hold:
    def __init__(self) -> None:
        self.released = asyncio.Event()
        self.is_quiet = True
        """No actor of the tree had anything to do when it was taken, and no mail has come since."""


class MailHolds:
    """Stands before the actors of a runtime that has a `Retention`."""

    def __init__(self, actors: Activations) -> None:
        self._actors = actors
        self._holds: dict[str, Hold] = {}
        self._creating: Counter[str] = Counter()
        """By root, the new descendants that the journal may not show yet."""

    def ask(self, session_id: str, message: object, urgent: bool) -> asyncio.Future[Any]:
        ancestors = message.created.ancestors if type(message) is Create else ()
        if hold := self._holds.get(ancestors[0] if ancestors else session_id):
            hold.is_quiet = False
            return asyncio.ensure_future(self._ask_after(hold, session_id, message, urgent))
        reply = self._actors.ask(session_id, message, urgent=urgent)
        if ancestors:
            self._creating[ancestors[0]] += 1
            reply.add_done_callback(partial(self._created, ancestors[0]))
        return reply

    async def _ask_after(self, hold: Hold, session_id: str, message: object, urgent: bool) -> Any:
        await hold.released.wait()
        return await self.ask(session_id, message, urgent)

    def _created(self, root: str, _: object) -> None:
        self._creating[root] -= 1
        if not self._creating[root]:
            del self._creating[root]

    @contextmanager
    def hold(self, root: str, members: Collection[str]) -> Iterator[Hold]:
        """Put a tree's actors to sleep, and keep its mail waiting until the block ends."""
        hold = Hold()
        hold.is_quiet = root not in self._creating and all(map(self._actors.put_away, members))
        self._holds.update(dict.fromkeys(members, hold))
        try:
            yield hold
        finally:
            for member in members:
                self._holds.pop(member, None)
            hold.released.set()
