"""Wakes sleeping sessions when the journal says that they have work due.

No timer is held in memory: the journal's index is the schedule, and one task sleeps until its
earliest entry. The first round also finds the work that the last process left unfinished.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from greenroom.bus import GreenroomError, Log, failure_fields

from .journal import AT_ONCE, Journal

log = Log("greenroom.kernel")

_AT_A_TIME = 64
_LONGEST_SLEEP = timedelta(seconds=60)  # the wall clock may jump, and the loop's does not
_RETRY = timedelta(seconds=1)
_FROM_THE_START = (datetime(1, 1, 2, tzinfo=UTC), "")
_TIMERS_ONLY = (AT_ONCE + timedelta(microseconds=1), "")


class Alarm:
    """Calls `wake(session_id)` for each due session, a bounded number at a time."""

    def __init__(
        self,
        journals: Sequence[Journal[Any]],
        wake: Callable[[str], Awaitable[object]],
        clock: Callable[[], datetime],
    ) -> None:
        self._journals = journals
        self._wake = wake
        self._clock = clock
        self._next = AT_ONCE
        self._start = _FROM_THE_START
        self._rescheduled = asyncio.Event()

    def expect(self, due: datetime) -> None:
        """Schedule a round for `due`, when a session that was just passivated has work."""
        if due < self._next:
            self._next = due
            self._rescheduled.set()

    async def run(self) -> None:
        while True:
            self._next = self._clock() + _LONGEST_SLEEP
            start, self._start = self._start, _TIMERS_ONLY
            try:
                for journal in self._journals:
                    await self._wake_due(journal, start)
            except GreenroomError as error:
                log.error("could not wake every due session", **failure_fields(error))
                self._start = start
                self.expect(self._clock() + _RETRY)
            while (seconds := (self._next - self._clock()).total_seconds()) > 0:
                self._rescheduled.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(seconds, _LONGEST_SLEEP.total_seconds())):
                        await self._rescheduled.wait()

    async def _wake_due(self, journal: Journal[Any], after: tuple[datetime, str]) -> None:
        failure = None
        while page := await journal.due(after, _AT_A_TIME):
            now = self._clock()
            due = [session_id for wake_at, session_id in page if wake_at <= now]
            outcomes = await asyncio.gather(*map(self._wake, due), return_exceptions=True)
            failure = next((o for o in outcomes if isinstance(o, GreenroomError)), failure)
            if len(due) < len(page):
                self.expect(page[len(due)][0])
                break
            after = page[-1]
        if failure:
            raise failure
