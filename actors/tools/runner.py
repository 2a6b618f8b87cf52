"""The actor that runs a tool's calls, and supervises its workers.

A call holds a slot from before `tool.started` is stored until its work has really ended. So a
thread that was abandoned still counts against the tool's concurrency, and cannot pile up.
"""

import asyncio
from contextlib import closing
from contextvars import ContextVar
from types import CoroutineType
from typing import Any

from msgspec import Struct

from greenroom.bus.tenancy import qualified
from greenroom.kernel import Cell, Child, Policy, Reply, Supervisor, answer

from ..ports import tracing
from ..ports.tools import Context, Tool
from ..values.errors import ToolError
from .functions import Raised

# A model can make a tool fail at will, and that must not take the tool away from other sessions.
NEVER_GIVE_UP = Policy(max_restarts=None, max_backoff=1.0)
GRACE_SECONDS = 1.0  # for a timed-out call to honour its cancellation


class Invoke(Struct, frozen=True):
    tool: Tool
    arguments: Any
    context: Context[Any]


calling: ContextVar[Invoke | None] = ContextVar("calling", default=None)
"""The call that the running code is part of."""


def calling_session() -> str | None:
    """The stored id of the session whose call the running code is part of."""
    invoke = calling.get()
    return qualified(invoke.context.tenant, invoke.context.session_id) if invoke else None


class TimedOut(Struct, frozen=True):
    stopped: bool
    """Whether the work is known to have ended."""


class Slots:
    def __init__(self, count: int) -> None:
        self._count = count
        self._free = asyncio.Semaphore(count)
        self.abandoned = 0

    async def acquire(self, timeout: float | None) -> None:
        """Wait for a slot. Raises `ToolError` if, after `timeout`, abandoned calls hold all."""
        while self._free.locked():
            try:
                async with asyncio.timeout(timeout):
                    await self._free.acquire()
                    return
            except TimeoutError:
                if self.abandoned >= self._count:
                    raise ToolError("every slot is held by a call that never returned") from None
        await self._free.acquire()

    def release(self) -> None:
        self._free.release()


class ToolActor(Supervisor):
    """Runs each call in a task of its own, so that none waits for another."""

    def __init__(self) -> None:
        super().__init__((), NEVER_GIVE_UP)
        self._idle: list[Cell] = []

    def on_receive(self, message: object) -> Any:
        if isinstance(message, _Call):
            return message.begin(self)
        return super().on_receive(message)

    async def take_worker(self, child: Child) -> Cell:
        caller = calling_session()
        worker = self._idle.pop() if self._idle else await self.adopt(child, caller)
        worker.caller = caller
        return worker

    def return_worker(self, worker: Cell) -> None:
        self._idle.append(worker)


class _Call:
    """One call in a tool actor. Its `outcome` is a result, a `Raised` or a `TimedOut`."""

    def __init__(self, invoke: Invoke, slots: Slots, outcome: Reply) -> None:
        self._invoke = invoke
        self._span = tracing.current.get()
        self._slots = slots
        self._outcome = outcome
        self._task: asyncio.Task[Any] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._worker: Cell | None = None
        self._abandoned = self._timed_out = self._ended = False

    def begin(self, actor: ToolActor) -> None:
        actor.create_task(self._run(actor))

    async def _run(self, actor: ToolActor) -> None:
        value: object = None
        try:
            if not self._abandoned:
                value = await self._work(actor)
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and actor.actor_inbox.actor is not actor:
                raise
            value = Raised(error)
        finally:
            self._end()
        if not self._abandoned:
            answer(self._outcome, value)

    async def _work(self, actor: ToolActor) -> object:
        tool, arguments, context = self._invoke.tool, self._invoke.arguments, self._invoke.context
        calling.set(self._invoke)
        if self._span:
            self._span.enter()  # for the rest of this task
        if tool.timeout:
            seconds = tool.timeout + tool.warmup
            self._timer = actor.actor_inbox.loop.call_later(seconds, self._time_out)
        if tool.worker is None:
            self._task = asyncio.current_task()
            return await tool.run(arguments, context)
        worker = await actor.take_worker(tool.worker)
        try:
            if self._abandoned:
                return None
            self._worker = worker
            value = await worker.ask(tool.request(arguments, context))
        finally:
            actor.return_worker(worker)
        if not isinstance(value, CoroutineType):
            return value
        # An async function behind a plain decorator: its work has yet to begin.
        with closing(value):
            self._worker, self._task = None, asyncio.current_task()
            return None if self._abandoned else await value

    def abandon(self) -> None:
        if self._ended:
            return
        if not self._abandoned:
            self._abandoned = True
            self._slots.abandoned += 1
            if self._task:
                self._task.cancel()
        if self._worker:
            self._invoke.tool.abandon(self._worker, self._timed_out)

    def _time_out(self) -> None:
        self._timed_out = True
        self.abandon()
        grace = GRACE_SECONDS if self._invoke.tool.interruptible else 0
        self._timer = asyncio.get_running_loop().call_later(
            grace, answer, self._outcome, TimedOut(stopped=False)
        )

    def _end(self) -> None:
        self._ended, self._task = True, None
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._slots.abandoned -= self._abandoned
        self._slots.release()
        if self._timed_out:
            answer(self._outcome, TimedOut(stopped=self._invoke.tool.interruptible))


class ToolRunner(Struct, frozen=True):
    """The actor and the slots of one group of tools."""

    cell: Cell
    slots: Slots

    async def call(self, invoke: Invoke) -> object:
        """Run a call whose slot the caller has acquired. The slot is no longer the caller's."""
        outcome = self.cell.loop.create_future()
        call = _Call(invoke, self.slots, outcome)
        self.cell.hand(call, None, urgent=True)  # the slots bound this mailbox
        try:
            return await outcome
        except asyncio.CancelledError:
            call.abandon()
            raise


class ToolRunners:
    """The tool actors of one runtime. Each starts when it is first needed."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._runners: dict[object, ToolRunner] = {}
        self._opening = asyncio.Lock()

    async def get(self, tool: Tool) -> ToolRunner:
        if tool.group not in self._runners:
            async with self._opening:
                if tool.group not in self._runners:
                    name = tool.name if tool.group is tool or not tool.worker else tool.worker.label
                    cell = await self._supervisor.adopt(Child(ToolActor, name=name))
                    self._runners[tool.group] = ToolRunner(cell, Slots(tool.concurrency))
        return self._runners[tool.group]
