"""One run of a crash test: the inputs up to a kill, and then again on what was stored."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from greenroom.actors import Session, TurnResult
from greenroom.actors import events as ev
from greenroom.actors.rules.listing import Listing
from greenroom.kernel.journal import Query
from greenroom.runtime import Runtime

from .activity import Activity
from .clock import Clock
from .executions import Executions
from .killing import Disk, KillableRuntime
from .report import Kind
from .responder import Responder

_SESSION = "crash-test"


class Trial:
    """It is killed after `writes` appends, if that is given. See `Disk` for `early`."""

    def __init__(
        self,
        options: Mapping[str, Any],
        inputs: Sequence[str],
        responder: Responder,
        writes: int | None,
        early: bool,
    ) -> None:
        self.executions = Executions()
        self.results: list[TurnResult] = []
        self.obstacle: tuple[Kind, str] | None = None
        """What kept a turn from ending."""
        self.was_cut_short = False
        """Whether it had more to store when it was killed."""
        self.crash = "with no crash"
        self.started_a_tool = False
        """Whether the last append before the kill let a tool start."""
        self._disk = Disk(self.executions, writes, early)
        self._clock = Clock()
        self._options = options
        self._inputs = inputs
        self._responder = responder
        self._writes = writes
        self._early = early

    async def run(self, timeout: float) -> None:
        self.was_cut_short = await self._live(timeout)
        if self._writes is not None and not self.obstacle:
            self._describe_crash()
            self._disk.recover()
            await self._live(timeout)

    @property
    def unknown_calls(self) -> set[str]:
        """The tools of the calls whose outcome the crash hid."""
        stored = (event.data for events in self._disk.writes for event in events)
        return {e.name for e in stored if isinstance(e, ev.ToolFinished) and e.outcome == "unknown"}

    def _describe_crash(self) -> None:
        writes = self._disk.writes
        last = writes[-1][-1]
        name = getattr(getattr(last.data, "step", last.data), "name", "")
        what = f"{last.topic} {name}".strip()
        before = ", before the tool ran" if self._early else ""
        self.crash = f"after event {sum(map(len, writes))} ({what}){before}"
        self.started_a_tool = isinstance(last.data, ev.ToolStarted) and not (
            last.data.child or last.data.durable
        )

    async def _live(self, timeout: float) -> bool:
        """Run one process until its turns end or its disk hangs, and say whether it hung."""
        runtime = KillableRuntime(self._disk, clock=self._clock, **self._options)
        await runtime.start()
        work = asyncio.create_task(self._converse(runtime))
        hung = asyncio.create_task(self._disk.hung.wait())
        tasks: list[asyncio.Task[Any]] = [work, hung]
        try:
            await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if self._disk.hung.is_set():
                return True
            if work.done():
                work.result()
            else:
                self.obstacle = "stuck", f"a turn had not ended after {timeout:g} real seconds"
            return False
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await runtime.kill()

    async def _converse(self, runtime: Runtime) -> None:
        """As a client would: after a crash it repeats its inputs, under the same keys."""
        session, self.results = await runtime.sessions.get_or_create(_SESSION), []
        for number, text in enumerate(self._inputs):
            turn = await session.send(text, key=f"input-{number}")
            if not await self._see_through(runtime, session, turn.id):
                return
            self.results.append(await turn.result())

    async def _see_through(self, runtime: Runtime, session: Session, turn_id: str) -> bool:
        """Answer a turn and pass time for it, and say whether it ended."""
        activity, responded_at = Activity(runtime), None
        while True:
            if responded_at != len(self._disk.writes):
                responded_at = len(self._disk.writes)
                await self._responder.respond(runtime, session.id)
            if not await activity.at_rest() or responded_at != len(self._disk.writes):
                continue
            rows = await self._disk.entries(Query(root=session.id, limit=100_000))
            if not any(row.id == session.id and row.awaits(turn_id) for row in rows):
                return True
            if held := next((row.held for row in rows if row.held), None):
                self.obstacle = "held", held
                return False
            if activity.next_due is None:
                waits = await _describe_waits(session, rows)
                self.obstacle = "stuck", f"a turn never ends: it waits for {waits}"
                return False
            self._clock._now = activity.next_due


async def _describe_waits(session: Session, rows: list[Listing]) -> str:
    waits = [f"an answer to {question.prompt!r}" for question in await session.questions()]
    signals = (wait.name for row in rows for wait in row.waiting_for if wait.kind == "signal")
    return " and ".join([*waits, *(f"the signal {name!r}" for name in signals)]) or "nothing"
