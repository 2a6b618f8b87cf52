"""Calls a runtime's hooks, in order of priority and with their timeouts."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Literal, TypeVar
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from greenroom.bus import Event, Log, failure_fields
from greenroom.bus.copying import isolated
from greenroom.bus.tenancy import qualified
from greenroom.kernel import Limits, answer, well_formed

from ..ports.hooks import Deny, Hook, Point, Rewrite
from ..ports.model import ModelRequest
from ..ports.tools import Context, Tool
from ..values import events as ev
from ..values.messages import ToolCall, ToolResult
from ..values.records import Closing, Restoration, TurnResult
from .functions import Raised
from .runner import Slots

log = Log("greenroom.hooks")

T = TypeVar("T")

_THREADS = 8

_POINT_OF: dict[str, Point] = {
    ev.SessionCreated.topic: "session_start",
    Closing.topic: "session_end",
    Restoration.topic: "session_restore",
    ev.TurnStarted.topic: "before_turn",
    TurnResult.topic: "after_turn",
    ev.ToolFinished.topic: "after_tool",
}


class _WrongVerdict(TypeError):
    """A hook returned what it may not. Unlike a hook's own error, its text holds no content."""


class _Caller:
    """Calls one hook. A blocking one has threads of its own, so when stuck it starves no other."""

    def __init__(self, hook: Hook) -> None:
        self.hook = hook
        self._slots = Slots(_THREADS)

    async def call(self, subject: object, context: Context[Any]) -> object:
        work = partial(self.hook.function, isolated(subject), context)
        try:
            blocking = not inspect.iscoroutinefunction(self.hook.function)
            if blocking:
                await self._slots.acquire(self.hook.timeout)
            async with asyncio.timeout(self.hook.timeout):
                outcome = await self._on_thread(work) if blocking else work()
                if inspect.isawaitable(outcome):  # in a task, which keeps its context variables
                    outcome = await _in_a_task(outcome)
            if isinstance(outcome, Raised):
                raise outcome.error
            return outcome
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError("the hook awaited something that was cancelled") from error

    async def _on_thread(self, work: Callable[[], object]) -> object:
        """The caller's slot is given back when the thread ends, however late that is."""
        loop, slots = asyncio.get_running_loop(), self._slots
        outcome = loop.create_future()

        def end(value: object) -> None:
            slots.abandoned -= outcome.cancelled()
            slots.release()
            answer(outcome, value)

        def run() -> None:
            try:
                value = work()
            except BaseException as error:
                value = Raised(error)
            with suppress(RuntimeError):  # it outlived the loop
                loop.call_soon_threadsafe(end, value)

        try:
            threading.Thread(target=run, name="hook", daemon=True).start()
        except RuntimeError as error:  # the system has no thread to give
            end(Raised(error))
        try:
            value = await outcome
        finally:
            slots.abandoned += outcome.cancelled()
        if isinstance(value, Raised):
            raise value.error
        return value


async def _in_a_task(work: Awaitable[object]) -> object:
    async def caught() -> object:
        try:
            return await work
        except SystemExit as error:  # leaving a task, it would stop the event loop
            return Raised(error)

    try:
        return await asyncio.create_task(caught())
    finally:
        if inspect.iscoroutine(work) and not work.cr_suspended and not work.cr_running:
            work.close()  # in case it never began


class Hooks:
    """A runtime's hooks, in order."""

    def __init__(self, hooks: Iterable[Hook], limits: Limits) -> None:
        self._limits = limits
        self._at: dict[Point, list[_Caller]] = {}
        for hook in sorted(hooks, key=lambda hook: -hook.priority):
            self._at.setdefault(hook.point, []).append(_Caller(hook))
        self.topics = {topic for topic, point in _POINT_OF.items() if point in self._at}
        """The topics that some hook follows."""
        self._approvers: WeakKeyDictionary[Tool, _Caller] = WeakKeyDictionary()
        self.points = frozenset(self._at)

    async def notify(self, event: Event, context: Context[Any]) -> None:
        for caller in self._at[_POINT_OF[event.topic]]:
            try:
                if isinstance(verdict := await caller.call(event, context), (Deny, Rewrite)):
                    log.error(
                        "hook cannot act at this point, so its verdict has no effect",
                        hook=caller.hook.name,
                        point=caller.hook.point,
                        verdict=type(verdict).__name__,
                        session_id=qualified(context.tenant, context.session_id),
                    )
            except (Exception, SystemExit) as error:
                _log_failure(caller.hook, context, error)

    # Each of these returns the subject to go on with, which is the same object if it is unchanged.

    async def on_text(
        self, point: Literal["on_input", "on_output"], text: str, context: Context[Any]
    ) -> str | Deny:
        def rewritten(old: str, new: object) -> str:
            return self._limits.text(new, "the rewritten text")

        return await self._judge(point, text, context, rewritten)

    async def before_model(
        self, request: ModelRequest, context: Context[Any]
    ) -> ModelRequest | Deny:
        def rewritten(old: ModelRequest, new: object) -> ModelRequest:
            if not isinstance(new, ModelRequest):
                raise _WrongVerdict("a request is rewritten as a ModelRequest")
            return new

        return await self._judge("before_model", request, context, rewritten)

    async def before_tool(self, call: ToolCall, context: Context[Any]) -> ToolCall | Deny:
        def rewritten(old: ToolCall, new: Any) -> ToolCall:
            limits, arguments = self._limits, _only_change(old, new, "arguments")
            return replace(
                old, arguments=limits.json(dict(arguments), "arguments", limits.message_bytes)
            )

        return await self._judge("before_tool", call, context, rewritten)

    async def on_result(self, result: ToolResult, context: Context[Any]) -> ToolResult | Deny:
        def rewritten(old: ToolResult, new: object) -> ToolResult:
            limits, text = self._limits, _only_change(old, new, "text")
            return replace(old, text=limits.text(text, "the rewritten result"))

        return await self._judge("on_result", result, context, rewritten)

    async def _judge(
        self, point: Point, subject: T, context: Context[Any], rewritten: Callable[[T, Any], T]
    ) -> T | Deny:
        """Each hook sees what the one before it left. One that fails denies."""
        for caller in self._at[point]:
            try:
                verdict = await caller.call(subject, context)
                if isinstance(verdict, Deny):
                    return Deny(well_formed(str(verdict.reason)))
                if isinstance(verdict, Rewrite):
                    changed = rewritten(subject, verdict.subject)
                    subject = subject if changed == subject else changed
                elif verdict is not None:
                    raise _WrongVerdict(
                        f"it returned {type(verdict).__name__}, not None, Deny(...) or Rewrite(...)"
                    )
            except _WrongVerdict as error:
                _log_failure(caller.hook, context, error, problem=str(error))
                return Deny(f"the hook {caller.hook.name} failed: {error}")
            except (Exception, SystemExit) as error:
                _log_failure(caller.hook, context, error)
                return Deny(f"the hook {caller.hook.name} failed with {type(error).__name__}")
        return subject

    async def needs_approval(self, tool: Tool, call: ToolCall, context: Context[Any]) -> bool:
        """Ask a tool's `approval` function, as a hook is asked. If it fails, a person decides."""
        assert callable(tool.approval)
        caller = self._approvers.setdefault(tool, _Caller(Hook("before_tool", tool.approval)))
        try:
            return bool(await caller.call(call, context))
        except (Exception, SystemExit) as error:
            _log_failure(caller.hook, context, error)
            return True


def _only_change(old: ToolCall | ToolResult, new: Any, field: str) -> Any:
    """The new value of `field`, from a rewrite that is that value or a changed copy of `old`."""
    if not isinstance(new, type(old)):
        return new
    if replace(new, **{field: getattr(old, field)}) != old:
        raise _WrongVerdict(f"a hook can change only the {field} of a {type(old).__name__}")
    return getattr(new, field)


def _log_failure(hook: Hook, context: Context[Any], error: BaseException, **fields: str) -> None:
    log.error(
        "hook failed",
        hook=hook.name,
        point=hook.point,
        session_id=qualified(context.tenant, context.session_id),
        turn_id=context.turn_id,
        **failure_fields(error),
        **fields,
    )
