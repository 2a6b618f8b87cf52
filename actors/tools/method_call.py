"""One call of a method inside its actor, and what happens when its caller gives up.

A call that has not begun never does. An async method is cancelled. A thread cannot be, so it has
the rest of its time. The caller waits for that, and so holds its slot until the work has ended.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import pykka
from msgspec import Struct

from greenroom.bus import GreenroomError
from greenroom.kernel import ActorFailed, Cell, answer, ask
from greenroom.kernel.pykka_bridge import Apply, apply_on_thread

from ..ports import tracing
from ..values.events import ActorSaved
from .functions import Raised
from .lazy import awaited, drained
from .runner import GRACE_SECONDS, calling

Around = Callable[[Any, Callable[[Any], Awaitable[Any]]], Awaitable[Any]]
"""Runs in a loop actor, in place of the method. It is given the actor, and a way to call that."""

Caller = tuple[str, str, int]
"""The name and key of a durable actor, and the number of one of its calls."""

callers: ContextVar[tuple[Caller, ...]] = ContextVar("callers", default=())
"""The calls that are waiting for the running code."""


class Request(Struct, frozen=True):
    """A call for the instance that has this key, wherever that lives."""

    key: str
    method: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    timeout: float | None
    callers: tuple[Caller, ...] = ()
    incognito: bool = False
    """It is an incognito session's tool call, so it may store nothing outside that session."""
    before: ActorSaved | None = None
    """For a session's durable actor: the state to begin with."""


class MethodCall:
    """With `contained`, an exception goes to the caller alone, and does not fail the actor."""

    def __init__(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], *, contained: bool
    ) -> None:
        self._name, self._args, self._kwargs = name, args, kwargs
        self._contained = contained
        self._invoke = calling.get()
        self._span = tracing.current.get()
        self._began = self._answered = False
        self._task: asyncio.Task[Any] | None = None
        self._outcome: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._ended: asyncio.Future[None] | None = None

    async def make(
        self,
        ref: pykka.ActorRef[Any],
        timeout: float | None,
        *,
        has_thread: bool,
        owned: bool,
        around: Around | None = None,
    ) -> Any:
        """Give the method's result, or raise its error. An `owned` actor that hangs is replaced."""
        loop, inbox, self._around = asyncio.get_running_loop(), ref.actor_inbox, around
        message = apply_on_thread(ref, self._on_thread) if has_thread else Apply(self._on_loop)
        relay, sent_at = None, loop.time()
        if cell := inbox if isinstance(inbox, Cell) and inbox.loop is loop else None:
            cell.begin(message, self)
        else:
            relay = loop.create_task(self._relay(ref, message))
        try:
            value = await self._outcome
        except asyncio.CancelledError:
            if self._began and not self._answered:
                self._ended = loop.create_future()
                if task := self._task:
                    task.get_loop().call_soon_threadsafe(self._cancel_method)
                left = timeout and max(sent_at + timeout - loop.time(), 0)
                await asyncio.wait([self._ended], timeout=left if has_thread else GRACE_SECONDS)
                if owned and cell and not self._answered and (has_thread or self._task):
                    cell.end(TimeoutError())
            raise
        finally:
            if relay:
                relay.cancel()
        if isinstance(value, Raised):
            raise value.error
        return value

    async def _relay(self, ref: pykka.ActorRef[Any], message: object) -> None:
        try:
            self.set_result(await ask(ref, message))
        except pykka.ActorDeadError:
            self.set_exception(ActorFailed(f"{ref} stopped before it answered"))
        except Exception as error:
            self.set_exception(error)

    # It is its own `Reply`, so that it hears the answer even after its caller has given up

    def done(self) -> bool:
        return self._answered or (self._outcome.cancelled() and not self._began)

    def set_result(self, value: object) -> None:
        self._answered = True
        answer(self._outcome, value)
        if self._ended:
            answer(self._ended)

    def set_exception(self, error: BaseException) -> None:
        self.set_result(Raised(error))

    # In the actor

    def _cancel_method(self) -> None:
        if self._task:
            self._task.cancel()

    def _call(self, actor: Any) -> Any:
        self._began = True  # first, since the caller may give up on another thread
        self._require_wanted()
        if self._invoke:
            calling.set(self._invoke)
        if self._span:
            self._span.enter()  # the call has context variables of its own
        return getattr(actor, self._name)(*self._args, **self._kwargs)

    def _is_tool(self) -> bool:
        """Whether the result is for a model, so that what is lazy in it must be read now."""
        return (
            self._invoke is not None and getattr(self._invoke.tool, "attribute", None) == self._name
        )

    def _require_wanted(self) -> None:
        if self._outcome.cancelled():
            raise GreenroomError("the caller has given up")  # a refusal, so the actor lives

    def _on_thread(self, actor: Any) -> Any:
        try:
            value = self._call(actor)
            return drained(value) if self._is_tool() else value
        except BaseException as error:
            return self._contain(error)

    async def _on_loop(self, actor: Any) -> Any:
        try:
            if self._around:
                return await self._around(actor, self._method)
            return await self._method(actor)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return self._contain(error)

    async def _method(self, actor: Any) -> Any:
        self._task = asyncio.current_task(actor.actor_inbox.loop)
        try:
            value = self._call(actor)
            if self._is_tool():
                value = await awaited(partial(_settled, value))
            else:
                value = await _settled(value)
        except asyncio.CancelledError:
            if not self._outcome.cancelled():
                raise
        finally:
            self._task = None
        # The method may have caught its cancellation, and returned as if it had finished.
        self._require_wanted()
        if actor.actor_inbox.actor is not actor:
            raise asyncio.CancelledError
        return value

    def _contain(self, error: BaseException) -> Raised:
        if not self._contained:
            raise error
        if not isinstance(error, Exception) or isinstance(error, StopIteration):
            cause, error = error, RuntimeError(f"{self._name} raised {error!r}")
            error.__cause__ = cause
        return Raised(error)


async def _settled(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
