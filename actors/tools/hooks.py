"""Calls a runtime's hooks, in order of priority and with their timeouts."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from greenroom.bus import Event, Log, failure_fields
from greenroom.bus.copying import isolated
from greenroom.kernel import Limits, answer

from ..ports.hooks import Deny, Hook, Point, Rewrite
from ..ports.tools import Context, Tool
from ..values import events as ev
from ..values.messages import ToolCall
from ..values.records import Closing, Restoration, TurnResult
from .functions import Raised
from .runner import Slots

log = Log("greenroom.hooks")

_THREADS = 8

_POINT_OF: dict[str, Point] = {
    ev.SessionCreated.topic: "session_start",
    Closing.topic: "session_end",
    Restoration.topic: "session_restore",
    ev.TurnStarted.topic: "before_turn",
    TurnResult.topic: "after_turn",
    ev.ToolFinished.topic: "after_tool",
}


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
                return await outcome if inspect.isawaitable(outcome) else outcome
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
        self.checks_calls = "before_tool" in self._at

    async def notify(self, event: Event, context: Context[Any]) -> None:
        for caller in self._at[_POINT_OF[event.topic]]:
            try:
                await caller.call(event, context)
            except (Exception, SystemExit) as error:
                _log_failure(caller.hook, context, error)

    async def before_tool(self, call: ToolCall, context: Context[Any]) -> dict[str, Any] | Deny:
        """The arguments to run a call with, or a denial. A hook that fails denies."""
        limits = self._limits
        for caller in self._at["before_tool"]:
            try:
                verdict = await caller.call(call, context)
                if isinstance(verdict, Deny):
                    return verdict
                if isinstance(verdict, Rewrite):
                    changed = limits.json(
                        dict(verdict.arguments), "arguments", limits.message_bytes
                    )
                    call = replace(call, arguments=changed)
                elif verdict is not None:
                    raise TypeError("a before-tool hook returns None, Deny or Rewrite")
            except (Exception, SystemExit) as error:
                _log_failure(caller.hook, context, error)
                return Deny(f"the hook {caller.hook.name} failed with {type(error).__name__}")
        return call.arguments

    async def needs_approval(self, tool: Tool, call: ToolCall, context: Context[Any]) -> bool:
        """Ask a tool's `approval` function, as a hook is asked. If it fails, a person decides."""
        assert callable(tool.approval)
        caller = self._approvers.setdefault(tool, _Caller(Hook("before_tool", tool.approval)))
        try:
            return bool(await caller.call(call, context))
        except (Exception, SystemExit) as error:
            _log_failure(caller.hook, context, error)
            return True


def _log_failure(hook: Hook, context: Context[Any], error: BaseException) -> None:
    log.error(
        "hook failed",
        hook=hook.name,
        point=hook.point,
        session_id=context.session_id,
        turn_id=context.turn_id,
        **failure_fields(error),
    )
