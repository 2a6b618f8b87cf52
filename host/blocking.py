"""The calls of a runtime or a client for threaded code: each runs on the event loop, and waits."""

import asyncio
import concurrent.futures
import inspect
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import cache, partial, wraps
from typing import Any, Protocol, Self, overload

from greenroom.actors import Session, SessionCalls
from greenroom.bus import Event, InvalidArgument, RuntimeStopped
from greenroom.bus.attachment import check_delivery
from greenroom.kernel import Deadlock

from .tenant import Tenant

_CHECK_SECONDS = 0.5
_END = object()


class Startable(Protocol):
    """A `Runtime`, or what `connect` returns."""

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None: ...

    async def start(self) -> None: ...

    async def stop(self) -> None: ...


class _Portal:
    """Runs calls on an event loop for other threads."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self.loop = loop
        self.pid = os.getpid()

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function` on the loop, and await its result there if that is awaitable."""

        async def run() -> Any:
            result = function(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        loop = self._usable_loop()
        work = run()
        try:
            future = asyncio.run_coroutine_threadsafe(work, loop)
        except RuntimeError:  # it has closed
            work.close()
            raise RuntimeStopped("the runtime has stopped") from None
        try:
            # A loop that closes just now would never answer.
            while concurrent.futures.wait([future], _CHECK_SECONDS).not_done:
                if loop.is_closed():
                    raise RuntimeStopped("the runtime has stopped")
        except BaseException:
            with suppress(RuntimeError):
                future.cancel()
            raise
        if future.cancelled():
            raise RuntimeStopped("the runtime has stopped")
        return self.blocking_form(future.result())

    def blocking_form(self, value: Any) -> Any:
        if inspect.isasyncgen(value):
            return self.iterate(value)
        return Blocking(value, self) if _is_handle(value.__class__) else value

    def iterate(self, items: AsyncIterator[Any]) -> Iterator[Any]:
        """Once this is closed or dropped, the loop closes an async generator by itself."""
        while (item := self.call(anext, items, _END)) is not _END:
            yield item

    def _usable_loop(self) -> asyncio.AbstractEventLoop:
        if self.loop is None:
            raise RuntimeStopped("the runtime is not running; use `with`, or call start()")
        if os.getpid() != self.pid:
            raise RuntimeStopped("its thread did not survive a fork; start it in this process")
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is self.loop:
                raise Deadlock(
                    "a blocking call on the runtime's own event loop would wait for itself; "
                    "await the runtime's call instead"
                )
        return self.loop


@cache
def _is_handle(kind: type) -> bool:
    """Whether it is one of greenroom's classes that have calls to await."""
    ours = kind.__module__.startswith("greenroom.")
    return ours and bool(inspect.getmembers(kind, inspect.iscoroutinefunction))


class Blocking:
    """A handle whose calls block: use `with` and `for` where you would use their async forms."""

    def __init__(self, target: Any, portal: _Portal) -> None:
        self._target = target
        self._portal = portal

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = getattr(self._target, name)
        if not inspect.ismethod(member):
            return self._portal.blocking_form(member)

        @wraps(member)
        def call(*args: Any, **kwargs: Any) -> Any:
            if name == "attach":
                return self._portal.call(partial(_attach, member), *args, **kwargs)
            return self._portal.call(member, *args, **kwargs)

        return call

    def __dir__(self) -> list[str]:
        return [name for name in dir(self._target) if not name.startswith("_")]

    def __repr__(self) -> str:
        return f"<blocking {self._target!r}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blocking) and self._target == other._target

    def __hash__(self) -> int:
        return hash(self._target)

    def __enter__(self) -> Self:
        self._portal.call(self._target.__aenter__)
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(RuntimeStopped):  # stopping has already released everything
            self._portal.call(self._target.__aexit__, *error)

    def __iter__(self) -> Iterator[Any]:
        return self._portal.iterate(self._target)

    def __next__(self) -> Any:
        return next(iter(self))


def _attach(attach: Callable[..., Any], pattern: str, target: Any, **options: Any) -> Any:
    """A plain callback gets a thread of its own, where it may block and make blocking calls."""
    if not callable(target) or inspect.iscoroutinefunction(target):
        return attach(pattern, target, **options)
    check_delivery(None, threads := options.get("concurrency", 1), None)
    thread = concurrent.futures.ThreadPoolExecutor(threads, "greenroom-subscriber")

    async def deliver(event: Event) -> None:
        outcome = await asyncio.get_running_loop().run_in_executor(thread, target, event)
        if inspect.isawaitable(outcome):
            await outcome

    return attach(pattern, deliver, **options)


class BlockingRuntime(Blocking):
    """See `blocking`."""

    def __init__(self, target: Startable) -> None:
        super().__init__(target, _Portal(target.loop))
        self._borrowed = target.loop is not None
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        return self if self._borrowed else self.start()

    def __exit__(self, *_: object) -> None:
        if not self._borrowed:
            self.stop()

    def start(self) -> Self:
        """Start the runtime on a background thread."""
        if self._target.loop is not None:
            raise InvalidArgument("it has been started already")
        ready: concurrent.futures.Future[asyncio.AbstractEventLoop] = concurrent.futures.Future()
        self._finished = asyncio.Event()

        async def stay() -> None:
            ready.set_result(asyncio.get_running_loop())
            await self._finished.wait()

        # A daemon, since a process may end at any moment and lose nothing.
        self._thread = threading.Thread(
            target=asyncio.run, args=[stay()], name="greenroom", daemon=True
        )
        self._thread.start()
        self._portal.loop, self._portal.pid = ready.result(), os.getpid()
        try:
            self._portal.call(self._target.start)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self) -> None:
        """Stop the runtime, and the thread that `start` made."""
        with suppress(RuntimeStopped):
            try:
                self._portal.call(self._target.stop)
            finally:
                if self._thread:
                    self._portal.call(asyncio.get_running_loop).call_soon_threadsafe(
                        self._finished.set
                    )
                    self._thread.join()


@overload
def blocking(runtime: Startable) -> BlockingRuntime: ...


@overload
def blocking(runtime: SessionCalls | Tenant) -> Blocking: ...


def blocking(runtime: Any) -> Blocking:
    """The calls of a `Runtime`, a client, a `Tenant` or a `Session`, for any other thread.

    One that is running is used as it is. Otherwise `with`, or `start()` and `stop()`, run it on
    a background thread.
    """
    if isinstance(runtime, (Session, Tenant)):
        return Blocking(runtime, _Portal(runtime.loop))
    if not hasattr(runtime, "sessions"):
        raise InvalidArgument(
            "blocking() takes a Runtime, a client, a Tenant or a Session; for a URL, use connect()"
        )
    return BlockingRuntime(runtime)
