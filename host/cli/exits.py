"""Exit codes, and the signals and races that end a wait."""

import asyncio
import signal
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from greenroom import GreenroomError

T = TypeVar("T")

OK, FAILED, MISUSED, AWAITING_APPROVAL = 0, 1, 2, 3
INTERRUPTED, BROKEN_PIPE = 128 + signal.SIGINT, 128 + signal.SIGPIPE


class Mistake(GreenroomError):
    """The command cannot work as it was given. The text says what to change."""


class Interrupted(Exception):
    """Ctrl-C at a prompt. `KeyboardInterrupt` itself would tear down the event loop."""


class Terminated(Exception):
    """A signal ended the command, in good order."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


@contextmanager
def catching(number: int, callback: Callable[[], object]) -> Iterator[None]:
    """Call back on the loop at the first such signal. A second one has its usual effect."""
    loop = asyncio.get_running_loop()

    def handle(*_: object) -> None:
        signal.signal(number, previous)
        loop.call_soon_threadsafe(callback)

    previous = signal.getsignal(number)
    if previous is not signal.SIG_IGN:  # as under nohup
        signal.signal(number, handle)
    try:
        yield
    finally:
        signal.signal(number, previous)


async def until_terminated(work: Coroutine[Any, Any, T]) -> T:
    """Cancel `work` on SIGTERM or SIGHUP, so that its runtime stops with its turns resumable."""
    signals: asyncio.Queue[int] = asyncio.Queue()

    async def terminated() -> T:
        raise Terminated(await signals.get())

    with (
        catching(signal.SIGTERM, lambda: signals.put_nowait(signal.SIGTERM)),
        catching(signal.SIGHUP, lambda: signals.put_nowait(signal.SIGHUP)),
    ):
        return await first(work, terminated())


async def first(*rivals: Coroutine[Any, Any, T]) -> T:
    """The outcome of the first to end. The others are cancelled, and have ended on return."""
    tasks = [asyncio.create_task(rival) for rival in rivals]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()
