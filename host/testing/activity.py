"""Tells when a runtime is at rest: it has done all that it can until time passes or input comes.

It is at rest when two looks in a row find no session busy and the same rows in the journal. Each
look also wakes the sessions that have work due, since the runtime's own alarm keeps real time.
"""

import asyncio
from datetime import UTC, datetime

from greenroom.actors.rules.listing import Listing
from greenroom.bus.errors import check_loop
from greenroom.runtime import Runtime

_POLL_SECONDS = 0.001
_ITERATIONS = 32  # a run that has just been given a record counts as idle until it acts on it
_FROM_THE_START = (datetime(1, 1, 2, tzinfo=UTC), "")
_PAGE = 64


class Activity:
    def __init__(self, runtime: Runtime) -> None:
        check_loop(runtime.loop)
        self.busy: list[str] = []
        """The sessions that kept it from rest at the last look."""
        self.next_due: datetime | None = None
        """At rest, the next time at which something happens."""
        self._local = runtime._local
        self._settings = runtime._settings
        self._seen: tuple[datetime, dict[str, int]] | None = None

    async def at_rest(self) -> bool:
        """Take one look. Call it until it is True."""
        for _ in range(_ITERATIONS):
            await asyncio.sleep(0)
            if busy := list(self._local.busy()):
                return await self._wait_for(busy)
        now = self._settings.clock()
        rows = await self._rows(now)
        if (seen := (now, {row.id: row.seq for row in rows})) != self._seen:
            self._seen = seen
            self.busy = [row.id for row in rows if row.wake_at and row.wake_at <= now]
            await asyncio.gather(*map(self._local.wake, self.busy))
            return False
        if busy := [row.id for row in rows if await self._is_handing_over(row)]:
            return await self._wait_for(busy)
        times = (due for row in rows if (due := row.next_due()) and due > now)
        self.next_due = min(times, default=None)
        return not any(self._local.busy())

    async def _wait_for(self, busy: list[str]) -> bool:
        self.busy = busy
        await asyncio.sleep(_POLL_SECONDS)
        return False

    async def _rows(self, now: datetime) -> list[Listing]:
        """Of the sessions that are working or due, and of the first that is due later."""
        store, rows = self._local.store, []
        for journal in (store.journal, store.incognito):
            after, found_later = _FROM_THE_START, False
            while not found_later and (page := await journal.due(after, _PAGE)):
                for after in page:
                    may_wake = self._settings.resume or self._local.actors.get(after[1])
                    if may_wake and (row := await journal.entry(after[1])) and not row.damage:
                        rows.append(row)
                        if found_later := after[0] > now:
                            break
        return rows

    async def _is_handing_over(self, row: Listing) -> bool:
        """A parent does not count as busy while it starts a sub-agent or collects its result."""
        cell = self._local.actors.get(row.id)
        if cell is None or cell.resting or row.held:
            return False
        for child_id in row.children.values():
            child = await self._local.store.journal_of(child_id).entry(child_id)
            if not (child and child.running):
                return True
        return False
