"""Lets code on one of a framework's threads take a step, and do that step's work itself."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context, copy_context
from queue import SimpleQueue
from typing import Any, TypeVar

from greenroom.bus import InvalidArgument

T = TypeVar("T")


class WaitingThread:
    """Work stays on the thread that asked for it, which keeps its locals and takes no second."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._work: SimpleQueue[tuple[Callable[[], Any], Context, Future[Any]] | None]
        self._work = SimpleQueue()
        self._gone = False

    def wait(self, step: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """On the thread: run `step` on the event loop, and meanwhile do what it passes to `run`.

        Raises:
            asyncio.CancelledError: The run is suspended or over.
        """
        if asyncio._get_running_loop() is self._loop:
            raise InvalidArgument(
                "a blocking call of a model or a tool in async code would stop every session; "
                "await its async form, or make the function a plain one"
            )

        async def take() -> T:
            try:
                return await step()
            finally:
                self._gone = True

        outcome = asyncio.run_coroutine_threadsafe(take(), self._loop)
        outcome.add_done_callback(lambda _: self._work.put(None))
        while item := self._work.get():
            work, variables, done = item
            if done.set_running_or_notify_cancel():
                try:
                    done.set_result(variables.run(work))
                except BaseException as error:
                    done.set_exception(error)
        if outcome.cancelled():
            raise asyncio.CancelledError("the run is suspended or over")
        return outcome.result()

    def run(self, work: Callable[[], T]) -> Awaitable[T]:
        """On the event loop: have the waiting thread call `work`, in this context's variables."""
        if self._gone:  # the run has been suspended or stopped, and this call goes on without it
            return asyncio.to_thread(work)
        done: Future[T] = Future()
        self._work.put((work, copy_context(), done))
        return asyncio.wrap_future(done)
