"""Subscribers for tests to wait on."""

import asyncio


class Receiver:
    """Fails for the events whose data or session is in `bad`, and keeps the rest."""

    def __init__(self, *bad):
        self.bad, self.got, self.failed = set(bad), [], []
        self._changed = asyncio.Event()

    async def __call__(self, event):
        self._changed.set()
        if {event.session_id, str(event.data)} & self.bad:
            self.failed.append((event.session_id, event.data))
            raise KeyError(f"no address for {event.data}")
        self.got.append((event.session_id, event.data))

    def of(self, session_id):
        return [data for owner, data in self.got if owner == session_id]

    async def until(self, *, got=0, failed=0):
        async with asyncio.timeout(30):
            while len(self.got) < got or len(self.failed) < failed:
                self._changed.clear()
                await self._changed.wait()


async def record(host, session_id, *values):
    session = await host.sessions.get_or_create(session_id)
    for value in values:
        await session.record("job.done", value)


async def standing(host, name="n"):
    [found] = [each for each in await host.bus.named() if each.name == name]
    return found.lag, found.held, found.parked


async def until_standing(host, wanted, name="n"):
    """A consumer in another process saves its place a moment after its callback returns."""
    async with asyncio.timeout(30):
        while await standing(host, name) != wanted:
            await asyncio.sleep(0.005)
