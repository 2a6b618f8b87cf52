"""Runs a function over a `RunLog`, so that each time it takes the course that it took before.

- A step's key is its name, a digest of its arguments, and its count among equal steps.
- Records are given out one at a time, in the order in which they were stored, and each only when
  the code has settled. The first run gets them in the same way as a replay.
- Nothing new starts until every stored step is claimed. So changed code cannot repeat a call under
  another key: it stalls or ends with a step unclaimed, and the run is held.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from typing import Any, TypeVar

from greenroom.actors import RunLog
from greenroom.actors.events import StepFinished
from greenroom.bus import InvalidArgument
from greenroom.kernel import LimitExceeded

from . import settling
from .stored_errors import stored

T = TypeVar("T")

Start = Callable[[], asyncio.Task[None] | None]
"""Begins a step that has no record. If it returns a task, that runs the step's function."""

_IDLE_SECONDS = 0.1  # before a run asks to be suspended, so that a quick answer costs no replay
_STALL_SECONDS = 0.2
_FOREIGN_STALL_SECONDS = 5.0  # the code is waiting for something that is not a step
_MARKER = "changed:"


class Misfit(Exception):
    """A record's value does not fit the type that the code now gives it."""


class Replayer:
    def __init__(self, log: RunLog) -> None:
        self.log = log
        self.now = log.started_at
        """The time of the last record that the code was given."""
        self.loop = asyncio.get_running_loop()
        self.closed = False
        self.stored_bytes = 0
        records = [record for record in log.records if not record.step.key.startswith(_MARKER)]
        self._finished = {record.step.key for record in log.records}
        self._unclaimed = {record.step.key: record.step.name for record in records} | {**log.open}
        self._undelivered = len(records)
        self._next = 0
        self._live = self._will_advance = False
        self._counts: dict[str, int] = {}
        self._steps = 0
        self._markers: dict[str, bool] = {}
        self._waiting: dict[str, tuple[asyncio.Future[Any], Callable[[StepFinished], Any]]] = {}
        self._deferred: dict[str, tuple[str, Start]] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._outside = copy_context()

    @property
    def replaying(self) -> bool:
        """Whether the code is still behind the point that it had reached before."""
        return bool(self._undelivered or self._unclaimed)

    async def run(self, function: Callable[[], Awaitable[T]]) -> T:
        """Return or raise what `function` does. While the run is held, it does neither."""

        async def main() -> tuple[Any, BaseException | None]:
            settling.current.set(self)
            try:
                return await function(), None
            except (Exception, SystemExit) as error:
                return None, error

        task = asyncio.create_task(main())
        self.log.on_record = self._go_on
        self._go_on()
        try:
            await asyncio.wait([task])
            cancelled = (None, RuntimeError("the run was cancelled by its own code"))
            value, error = cancelled if task.cancelled() else task.result()
            if self._unclaimed:
                self._hold(f"it raised {type(error).__name__}" if error else "it returned")
                await self.loop.create_future()
        finally:
            await self._close(task)
        if error:
            raise error
        return value  # type: ignore[return-value]

    async def _close(self, main: asyncio.Task[Any]) -> None:
        """Close first and cancel second, so that no `finally` block of the run stores anything."""
        self.closed = True
        self.log.on_record = _nothing
        if self._timer:
            self._timer.cancel()
        for future, _ in self._waiting.values():
            future.cancel()
        if tasks := [task for task in (main, *self._tasks.values()) if task.cancel()]:
            await asyncio.wait(tasks)

    # What `Run` calls

    def key(self, name: str, digest: str = "") -> str:
        """The key of the next step with this name and these arguments."""
        if self.closed:
            raise asyncio.CancelledError("the run is suspended or over")
        if settling.current.get() is not self:
            raise InvalidArgument(
                f"{name!r} was called from inside a step, or from outside its run; only a "
                "workflow's own code can take steps"
            )
        stem = f"{name}:{digest}"
        self._counts[stem] = count = self._counts.get(stem, 0) + 1
        return f"{stem}:{count}"

    async def perform(
        self, key: str, name: str, start: Start, read: Callable[[StepFinished], T]
    ) -> T:
        """Get a step's record, starting the step if it has none, and return `read(record)`."""
        if self.closed:
            raise asyncio.CancelledError("the run is suspended or over")
        is_new = self._unclaimed.pop(key, None) is None
        self._steps += 1
        if is_new and self._steps > (most := self.log.limits.run_steps):
            await asyncio.sleep(0)  # code that catches this and loops must not hold the event loop
            raise LimitExceeded(
                f"step {name!r} would pass the limit of {most:,} steps in one run; "
                "go on in a new turn, or raise Limits.run_steps"
            )
        future: asyncio.Future[T] = self.loop.create_future()
        self._waiting[key] = (future, read)
        if key not in self._finished:
            self._start(key, name, start)
        self._go_on()
        try:
            return await future
        except asyncio.CancelledError:
            if not self.closed:
                self._withdraw(key, name)
            raise

    def spawn(self, work: Callable[[], Any]) -> asyncio.Task[None]:
        """Run a step's function in a task that does not count as the run's own code."""
        return self.loop.create_task(work(), context=self._outside.copy())

    def changed(self, marker: str) -> bool:
        if (key := _MARKER + marker) not in self._markers:
            self.key("changed")
            is_new = key not in self._finished and not self.replaying
            self._markers[key] = is_new or key in self._finished
            if is_new:
                self.log.finish(key, marker, None)
        return self._markers[key]

    # Driving

    def _start(self, key: str, name: str, start: Start) -> None:
        if not self._live:
            self._deferred[key] = (name, start)
            return
        try:
            if task := self._outside.run(start):
                self._tasks[key] = task
        except Exception as error:  # stored, since the code may catch it and go on
            self.log.finish(key, name, None, stored(error, self.log.limits))

    def _withdraw(self, key: str, name: str) -> None:
        self._waiting.pop(key, None)
        self._deferred.pop(key, None)
        if task := self._tasks.pop(key, None):
            task.cancel()
        self._start(key, name, lambda: self.log.withdraw(key))
        self._go_on()

    def _go_on(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if not self._will_advance:
            self._will_advance = True
            settling.when_settled(self, self._advance)

    def _advance(self) -> None:
        """The code has settled: give it the next record, or else let it start what is new."""
        self._will_advance = False
        if self.closed or self._deliver_next():
            return
        if self._unclaimed:
            seconds = _STALL_SECONDS if self._waiting else _FOREIGN_STALL_SECONDS
            self._timer = self.loop.call_later(seconds, self._hold)
            return
        if not self._live:
            self._live = True
            self.log.caught_up()
            while self._deferred:
                key = next(iter(self._deferred))
                self._start(key, *self._deferred.pop(key))
        if self._waiting and not (self._tasks or self._timer or self._will_advance):
            self._timer = self.loop.call_later(_IDLE_SECONDS, self._suspend_once_settled)

    def _deliver_next(self) -> bool:
        """Whether the code was given a record, or was held for one."""
        records = self.log.records
        while self._next < len(records):
            record = records[self._next]
            if (key := record.step.key) in self._unclaimed:
                return False
            future, read = self._waiting.get(key, (None, None))
            is_wanted = future is not None and not future.done()
            if future and read and is_wanted:
                try:
                    future.set_result(read(record))
                except Misfit as misfit:
                    self._unclaimed = {key: record.step.name, **self._unclaimed}
                    self._hold(f"its stored result does not fit: {misfit}")
                    return True
                except Exception as error:
                    future.set_exception(error)
                self.now = record.at
            self._next += 1
            if self._undelivered and not key.startswith(_MARKER):
                self._undelivered -= 1
            self._waiting.pop(key, None)
            self._tasks.pop(key, None)
            if is_wanted:
                self._go_on()
                return True
        return False

    def _suspend_once_settled(self) -> None:
        timer = self._timer

        def suspend() -> None:
            if self._timer is timer and not self.closed:
                self.log.suspend(self._next)

        settling.when_settled(self, suspend)

    def _hold(self, instead: str | None = None) -> None:
        if self._timer:
            self._timer.cancel()
        name = next(iter(self._unclaimed.values()))
        new = [new for key, (new, _) in self._deferred.items() if key not in self.log.open]
        if instead is None and name in new:
            instead = "it takes that step with other arguments"
        elif instead is None:
            instead = f"it takes the step {new[0]!r}" if new else "it waits for something else"
        self.log.hold(
            f"the code does not fit this run at the stored step {name!r}: {instead}. Put the old "
            "code back, or branch with run.changed(). If the code is unchanged, the usual cause is "
            "a clock, a random number or other input that is read outside a step"
        )


def _nothing() -> None:
    pass
