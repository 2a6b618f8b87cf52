"""A runtime that can be killed inside this process.

From the kill on, appends are neither stored nor answered, and no job or step starts. To the code
under test that is a disk that hangs just before the process dies. Only when the sessions' actors
are gone do the appends fail, so nothing can react to that.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from greenroom.actors import SessionView
from greenroom.actors.rules.listing import Listing
from greenroom.actors.session.outbox import Batcher, Outbox
from greenroom.bus import Cursor, Event
from greenroom.bus.state import MemorySubscriptions, SubscriptionState
from greenroom.kernel import JournalError
from greenroom.kernel.journal import MemoryJournal
from greenroom.runtime import Runtime

from .executions import Executions, WatchedRunners

_FINISH_SECONDS = 1.0


class _Subscriptions(MemorySubscriptions):
    def __init__(self, hung: asyncio.Event) -> None:
        super().__init__()
        self._hung = hung

    async def save(self, state: SubscriptionState) -> None:
        if not self._hung.is_set():
            await super().save(state)


class Disk(MemoryJournal[Listing]):
    """Hangs after `writes` appends: at the next, or if `early` before it acknowledges the last."""

    def __init__(self, executions: Executions, writes: int | None, early: bool) -> None:
        super().__init__(SessionView())
        self.executions = executions
        self.writes: list[Sequence[Event]] = []
        self.hung = asyncio.Event()
        self.subscriptions = _Subscriptions(self.hung)
        self.on_hang: Callable[[], None] = lambda: None
        self._most = writes
        self._early = early
        self._unanswered: list[asyncio.Future[None]] | None = []

    def append(self, events: Sequence[Event]) -> asyncio.Future[None]:
        if len(self.writes) != self._most:
            if (stored := super().append(events)).exception():
                return stored
            self.writes.append(events)
            self.executions.stored(events)
            if not (self._early and len(self.writes) == self._most):
                return stored
        self.hung.set()
        self.on_hang()
        stored = asyncio.get_running_loop().create_future()
        if self._unanswered is None:
            stored.set_exception(JournalError("the process was killed"))
        else:
            self._unanswered.append(stored)
        return stored

    async def save_cursor(self, name: str, cursor: Cursor) -> None:
        if not self.hung.is_set():
            await super().save_cursor(name, cursor)

    def fail(self) -> None:
        """Store nothing more, and end the appends that hang."""
        unanswered, self._unanswered, self._most = self._unanswered, None, len(self.writes)
        self.hung.set()
        for stored in unanswered or ():
            stored.set_exception(JournalError("the process was killed"))

    def recover(self) -> None:
        self._most, self._unanswered = None, []
        self.hung.clear()


class _Unbatched(Batcher):
    """One append for each decision, so that a kill can fall between any two."""

    def add(self, outbox: Outbox) -> None:
        outbox.append()


class KillableRuntime(Runtime):
    def __init__(self, disk: Disk, **options: Any) -> None:
        class Runners(WatchedRunners):
            executions = disk.executions

        super().__init__(disk, drain_seconds=0, **options)
        self._disk, self._runners_type = disk, Runners
        self._local._batcher = _Unbatched()
        disk.on_hang = self._start_nothing

    def _start_nothing(self) -> None:
        self._settings.working = False

    async def kill(self) -> None:
        self._start_nothing()
        # A thread cannot be killed, and must not have its effect in the middle of the next run.
        with suppress(TimeoutError):
            async with asyncio.timeout(_FINISH_SECONDS):
                while self._disk.hung.is_set() and self._disk.executions.running:
                    await asyncio.sleep(0.001)
        await self._local.actors.stop(0)
        self._disk.fail()
        await self.stop()
