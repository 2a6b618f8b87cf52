"""Lets calls through to a runtime only while this server is the one that serves it."""

import asyncio
from contextlib import suppress

from greenroom.bus import RuntimeStopped
from greenroom.client import Batches, Call, Link, Stream, Unreachable
from greenroom.client.calls import R
from greenroom.kernel import StoreLocked

STANDING_BY = "this server is standing by for the store"
STOPPING = "this server is stopping"


class Admission:
    """A `Link` that can be closed.

    It refuses with `Unreachable`, which tells a client that the call did not run. So even a call
    that must not run twice can be made again, on the server that takes over.
    """

    def __init__(self, link: Link, refusal: str | None) -> None:
        self.refusal = refusal
        """Why it is closed, or None while it is open."""
        self._link = link
        self._changes = 0
        self._settled = asyncio.Event()

    async def call(
        self, call: Call[R], key: str | None = None, again: bool = False, tenant: str | None = None
    ) -> R:
        self.check()
        changes = call.route.method != "GET"
        self._changes += changes
        try:
            return await self._link.call(call, key, again, tenant)
        except StoreLocked as error:  # a client tries again, and reaches the new writer
            raise RuntimeStopped(str(error)) from None
        finally:
            self._changes -= changes
            if self.refusal and not self._changes:
                self._settled.set()

    def stream(self, stream: Stream[R], tenant: str | None = None) -> Batches[R]:
        self.check()
        return self._link.stream(stream, tenant)

    def check(self) -> None:
        if self.refusal:
            raise Unreachable(self.refusal)

    async def settle(self, seconds: float) -> None:
        """Once closed, wait so long for the admitted calls that change something."""
        if self._changes:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._settled.wait(), seconds)
