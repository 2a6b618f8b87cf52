"""Tells when a run's tasks have all done what they can, and wait for something.

A replay takes the same course as the first run only if the code has reacted fully to one record
before it gets the next. asyncio has no public way to ask that, so this module alone reads two
private names: the loop's queue of ready callbacks, and the context of each. On a loop that lacks
them, such as uvloop, it waits a fixed number of iterations instead.
"""

import asyncio
from collections.abc import Callable
from contextvars import Context, ContextVar
from weakref import WeakValueDictionary

current: ContextVar[object] = ContextVar("current run", default=None)
"""The run whose own code is running. Its tasks and their callbacks inherit it."""

_MOST_ITERATIONS = 200  # for code that never settles, as in `while ...: await asyncio.sleep(0)`
_BLIND_ITERATIONS = 24


class _Batch(dict[object, tuple[Callable[[], None], int]]):
    """For each run: its callback, and how many iterations it has waited."""


_batches: WeakValueDictionary[int, _Batch] = WeakValueDictionary()
"""By the id of the loop, whose queue alone holds the batch."""


def when_settled(run: object, callback: Callable[[], None], waited: int = 0) -> None:
    """Call `callback` once nothing of `run` is ready to run. A later request replaces it."""
    loop = asyncio.get_running_loop()
    if (batch := _batches.get(id(loop))) is None:
        batch = _batches[id(loop)] = _Batch()
        loop.call_soon(_look, loop, batch, context=Context())
    batch[run] = (callback, waited)


def _look(loop: asyncio.AbstractEventLoop, batch: _Batch) -> None:
    """One look at the queue serves every run, so the cost does not grow with their square."""
    del _batches[id(loop)]
    ready = getattr(loop, "_ready", None)
    busy = batch if ready is None else {handle._context.get(current) for handle in tuple(ready)}
    most = _BLIND_ITERATIONS if ready is None else _MOST_ITERATIONS
    for run, (callback, waited) in batch.items():
        if run in busy and waited < most:
            when_settled(run, callback, waited + 1)
            continue
        try:
            callback()
        except Exception as error:  # it must not keep the other runs waiting
            loop.call_exception_handler({"message": "a run failed to go on", "exception": error})
