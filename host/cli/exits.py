"""Exit codes, the exceptions that end a command, and signal handling."""

import asyncio
import signal
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from greenroom import GreenroomError

T = TypeVar("T")

OK, FAILED, USAGE_ERROR, WAITING = 0, 1, 2, 3
INTERRUPTED, BROKEN_PIPE = 128 + signal.SIGINT, 128 + signal.SIGPIPE


class CommandError(GreenroomError):
    """The command's arguments or settings are wrong. The message says what to change."""


class CannotResume(CommandError):
    """A session's turn cannot go on with this command's agents and settings."""


class Interrupted(Exception):
    """Ctrl-C at a prompt. `KeyboardInterrupt` itself would tear down the event loop."""


class Terminated(Exception):
    """SIGTERM or SIGHUP ended the command, after a clean shutdown."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


@contextmanager
def on_signal(number: int, callback: Callable[[], object]) -> Iterator[None]:
    """Run `callback` on the loop at the first signal. A second gets the previous handler."""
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
        on_signal(signal.SIGTERM, lambda: signals.put_nowait(signal.SIGTERM)),
        on_signal(signal.SIGHUP, lambda: signals.put_nowait(signal.SIGHUP)),
    ):
        return await race(work, terminated())


async def race(*coroutines: Coroutine[Any, Any, T]) -> T:
    """Return or raise as the first to finish does, after cancelling and awaiting the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()
