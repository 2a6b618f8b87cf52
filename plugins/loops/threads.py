"""The threads on which plain steps run.

They are not an executor's, for two reasons. A step that never returns must not keep the process
from exiting, so they are daemons. And an executor's two futures cost more than storing the step.
"""

import asyncio
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

from greenroom.kernel import answer

_MOST_THREADS = 64


class _Pool:
    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]]] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._unfinished = 0

    def submit(self, work: Callable[[], Any], outcome: asyncio.Future[Any]) -> None:
        with self._lock:
            if self._threads <= self._unfinished and self._threads < _MOST_THREADS:
                threading.Thread(target=self._serve, name="greenroom-step", daemon=True).start()
                self._threads += 1
            self._unfinished += 1
        self._queue.put((work, outcome))

    def _serve(self) -> None:
        while True:
            self._run(*self._queue.get())

    def _run(self, work: Callable[[], Any], outcome: asyncio.Future[Any]) -> None:
        try:
            result = (None if outcome.cancelled() else work(), None)
        except BaseException as error:
            result = (None, error)  # type: ignore[assignment]
        with self._lock:
            self._unfinished -= 1
        with suppress(RuntimeError):  # it has outlived the loop
            outcome.get_loop().call_soon_threadsafe(answer, outcome, result)


@cache
def _pool(pid: int) -> _Pool:
    """By process, since a fork takes no threads along."""
    return _Pool()


async def on_thread(work: Callable[[], Any]) -> Any:
    """Return or raise what `work()` does. A cancel abandons it, and cannot stop it."""
    outcome = asyncio.get_running_loop().create_future()
    _pool(os.getpid()).submit(work, outcome)
    value, error = await outcome
    if error:
        raise error
    return value
