"""Timeouts that share one timer, for calls so quick that a timer of their own would slow them."""

import asyncio
from contextvars import Context
from math import inf

_PRECISION = 0.005  # seconds; it bounds how often all the limits are looked through


class TimeLimits:
    """`with limits.of(seconds):` acts as `async with asyncio.timeout(seconds):` does."""

    def __init__(self) -> None:
        self._open: dict[_Limit, None] = {}  # in order, so that they expire in order
        self._timer: asyncio.TimerHandle | None = None

    def of(self, seconds: float | None) -> "_Limit":
        return _Limit(self, inf if seconds is None else seconds)

    def _ring_by(self, due: float) -> None:
        if due < (self._timer.when() if self._timer else inf):
            self._silence()
            self._timer = asyncio.get_running_loop().call_at(due, self._ring, context=Context())

    def _silence(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _ring(self) -> None:
        self._timer, now = None, asyncio.get_running_loop().time()
        for limit in [limit for limit in self._open if limit.due <= now]:
            del self._open[limit]
            limit.task.cancel()
        self._ring_by(max(min((limit.due for limit in self._open), default=inf), now + _PRECISION))


class _Limit:
    __slots__ = ("_cancelling", "_limits", "due", "task")

    def __init__(self, limits: TimeLimits, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        task = asyncio.current_task(loop)
        assert task is not None
        self.task, self.due = task, loop.time() + seconds
        self._limits, self._cancelling = limits, task.cancelling()

    def __enter__(self) -> None:
        self._limits._open[self] = None
        self._limits._ring_by(self.due)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        still_open = self._limits._open
        if self in still_open:
            del still_open[self]
            if not still_open:
                self._limits._silence()
        elif self.task.uncancel() <= self._cancelling and kind is asyncio.CancelledError:
            raise TimeoutError from error
