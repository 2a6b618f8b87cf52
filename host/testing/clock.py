"""`Clock`: a time of day that moves only when a test moves it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from greenroom.bus import InvalidArgument, utc_now
from greenroom.runtime import Runtime

from .activity import Activity

_END = datetime.max.replace(tzinfo=UTC)


class Clock:
    """Give it to `Runtime(clock=...)`. Call it for the time, which is `start` or now at first.

    Raises:
        InvalidArgument: `start` has no zone.
    """

    def __init__(self, start: datetime | None = None) -> None:
        if start is not None and not (isinstance(start, datetime) and start.tzinfo):
            raise InvalidArgument(f"a Clock starts at a time with a zone, not {start!r}")
        self._now = start.astimezone(UTC) if start else utc_now()
        self._runtimes: list[Runtime] = []
        self._advancing = asyncio.Lock()

    def __call__(self) -> datetime:
        return self._now

    def __repr__(self) -> str:
        return f"<Clock at {self._now.isoformat()}>"

    async def advance(self, span: timedelta | float, *, timeout: float = 10.0) -> None:
        """Let a span or some seconds pass, and return once all that was due in it has happened.

        The clock stops at each time at which something is due. Before it moves, and at each stop,
        sessions do all that they can. With no runtime running it jumps, as in downtime.

        Raises:
            InvalidArgument: `span` is negative.
            TimeoutError: At one stop, a session was still busy after `timeout` real seconds.
        """
        if isinstance(span, (int, float)) and 0 <= span < timedelta.max.total_seconds():
            span = timedelta(seconds=span)
        if not isinstance(span, timedelta) or not timedelta() <= span < _END - self._now:
            raise InvalidArgument(f"a Clock advances by seconds or a timedelta, not by {span!r}")
        async with self._advancing:
            end = self._now + span
            while True:
                stops = [await self._rest(runtime, timeout) for runtime in [*self._runtimes]]
                if self._now == end:
                    return
                self._now = min([end, *filter(None, stops)])

    async def _rest(self, runtime: Runtime, timeout: float) -> datetime | None:
        activity = Activity(runtime)
        try:
            async with asyncio.timeout(timeout):
                while runtime in self._runtimes and not await activity.at_rest():
                    pass
        except TimeoutError:
            raise TimeoutError(
                f"the clock stands at {self._now.isoformat()}, since the sessions {activity.busy} "
                f"are still busy after {timeout:g} s; it waits for models, tools and steps"
            ) from None
        if runtime._sweeper and runtime in self._runtimes:
            await runtime._sweeper.sweep()
        return activity.next_due

    @contextmanager
    def _drive(self, runtime: Runtime) -> Iterator[None]:
        """A runtime holds this while it runs."""
        self._runtimes.append(runtime)
        try:
            yield
        finally:
            self._runtimes.remove(runtime)
