"""Every use of pykka's private names, so that an upgrade of pykka has one place to look.

It also avoids three behaviours of pykka that do not suit a host of many actors: its registry is
one global list, awaiting its futures blocks the event loop, and a `BaseException` in one actor
stops all of them.
"""

import asyncio
import threading
import weakref
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import pykka
from msgspec import Struct
from pykka._envelope import Envelope
from pykka.messages import ProxyCall, _ActorStop

from .errors import ActorFailed, Deadlock

__all__ = ["Envelope"]

T = TypeVar("T")

Stop = _ActorStop
"""The message behind `ActorRef.stop`."""

constructing: ContextVar[Any] = ContextVar("constructing", default=None)
"""The cell whose actor is being constructed. It becomes that actor's inbox."""


class AwaitableFuture(pykka.ThreadingFuture[T]):
    """A pykka future that a thread can `get` and a coroutine can await."""

    def __init__(self) -> None:
        super().__init__()
        self._wakers: list[Callable[[], None]] = []
        self.answered_on: int | None = None
        """The thread that will answer, and so must never block on this."""

    def done(self) -> bool:
        return self._result is not None

    def get(self, *, timeout: float | None = None) -> Any:
        blocks = not self.done() and self._get_hook is None
        if (blocks and self.answered_on == threading.get_ident()) or (
            self._get_hook and asyncio._get_running_loop()
        ):
            raise Deadlock("this would block the event loop; pass block=False and await the result")
        return super().get(timeout=timeout)

    def set(self, value: Any = None) -> None:
        super().set(value)
        self._wake()

    def set_exception(self, exc_info: Any = None) -> None:
        """Take pykka's `exc_info`, or an exception as an asyncio future would."""
        if isinstance(exc_info, BaseException):
            exc_info = (type(exc_info), exc_info, exc_info.__traceback__)
        super().set_exception(exc_info)
        self._wake()

    set_result = set

    def _wake(self) -> None:
        for waker in self._wakers:
            with suppress(RuntimeError):  # the waiter's loop has closed
                waker()

    async def _wait(self) -> T:
        if self._get_hook is not None:  # from stop(), map() or join(), whose hooks block
            return await asyncio.to_thread(self.get)  # type: ignore[no-any-return]
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()

        def waker() -> None:
            loop.call_soon_threadsafe(arrived.set)

        self._wakers.append(waker)
        if not self.done():
            await arrived.wait()
        value: T = self.get()
        return value

    def __await__(self) -> Generator[Any, None, T]:
        return self._wait().__await__()


if TYPE_CHECKING:

    class _Actor:
        """`pykka.Actor`, but with hooks that a subclass may make async."""

        actor_urn: str
        actor_ref: pykka.ActorRef[Any]

        def on_start(self) -> Any: ...
        def on_receive(self, message: Any) -> Any: ...
        def on_stop(self) -> Any: ...
        def on_failure(self, exception_type: Any, exception_value: Any, traceback: Any) -> Any: ...
        def stop(self) -> None: ...
        def _handle_receive(self, message: Any) -> Any: ...

else:
    _Actor = pykka.Actor


class Apply(Struct, frozen=True):
    """Makes a loop actor answer with `await function(actor)`, in a task of its own."""

    function: Callable[[Any], Coroutine[Any, Any, object]]


class CellActor(_Actor):
    """Pykka's hooks for a new type of actor, filled in for actors that live in a cell."""

    @staticmethod
    def _create_actor_inbox() -> Any:
        if (cell := constructing.get()) is None:
            raise ActorFailed("a LoopActor needs a supervisor; start it with runtime.spawn()")
        return cell

    @staticmethod
    def _create_future() -> pykka.Future[Any]:
        return AwaitableFuture()

    def _start_actor_loop(self) -> None:
        """Nothing to start: the cell runs the actor whenever it has messages."""

    def deliver(self, message: object) -> Any:
        """Handle one message as pykka would: a proxy call, or else by `on_receive`."""
        if isinstance(message, tuple):
            return self._handle_receive(message)
        return message.function(self) if type(message) is Apply else self.on_receive(message)


def _apply(actor: object, function: Callable[[Any], T]) -> T:
    return copy_context().run(function, actor)


def apply_on_thread(ref: pykka.ActorRef[Any], function: Callable[[Any], object]) -> object:
    """A message that makes a threading actor answer with `function(actor)`.

    The context variables that the function sets are gone by the next message.
    """
    if isinstance(actor := ref._actor_weakref(), pykka.ThreadingActor):
        vars(actor).setdefault("_apply", partial(_apply, actor))  # pykka started it, and not we
    return ProxyCall(("_apply",), (function,), {})


def reuse_ref(ref: pykka.ActorRef[Any], actor: Any) -> None:
    """Give a restarted actor the existing ref, so that senders need no new one."""
    actor.actor_urn, actor.actor_stopped = ref.actor_urn, ref.actor_stopped
    bind_ref(ref, actor)


def bind_ref(ref: pykka.ActorRef[Any], actor: Any) -> None:
    """Set `actor.actor_ref` to `ref`, and make `ref.proxy()` expose this actor's attributes."""
    actor._actor_ref, ref._actor_weakref = ref, weakref.ref(actor)


def ask_thread(ref: pykka.ActorRef[Any], message: object) -> AwaitableFuture[Any]:
    """Ask a threading actor, and return an awaitable future. Raises `ActorFailed` if stopped."""
    if not ref.is_alive():
        raise ActorFailed(f"{ref} has stopped")
    answer: AwaitableFuture[Any] = AwaitableFuture()
    ref.actor_inbox.put(Envelope(message, answer))
    return answer


def start_thread(actor: pykka.ThreadingActor, on_end: Callable[[Exception | None], None]) -> int:
    """Run `actor` on a daemon thread outside pykka's registry, and return the thread's id.

    `on_end` is called on that thread when the actor has ended, with its failure if it had one.
    """
    failures: list[Any] = []

    def contained(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: object) -> Any:
            try:
                return method(*args)
            except Exception:
                raise
            except BaseException as error:
                raise RuntimeError(f"raised {error!r}") from error

        return call

    def note_failure(_type: object, error: object, _traceback: object) -> None:
        failures.append(error)
        actor.actor_stopped.set()

    def run() -> None:
        try:
            actor._actor_loop()
        finally:
            on_end(failures[0] if failures else None)

    vars(actor).update(
        _handle_receive=contained(actor._handle_receive),
        on_start=contained(actor.on_start),
        on_stop=contained(actor.on_stop),
        on_failure=contained(actor.on_failure),
        _handle_failure=note_failure,
        _apply=partial(_apply, actor),
    )
    thread = threading.Thread(target=run, name=type(actor).__name__, daemon=True)
    thread.start()
    return thread.ident or 0
