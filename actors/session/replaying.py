"""A trial replay: runs a turn's code over its stored records, and lets it do nothing new.

It shows whether the code still fits, and it finds what only the code knows: the type of an open
question, and the tool of an open call.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from msgspec import Struct

from greenroom.bus import GreenroomError

from ..ports.runs import RunLog
from ..ports.tools import Tool
from ..rules.state import OpenCall, RunState
from .job import Job
from .run_log import BaseLog, open_steps, parse_again
from .step import StepJob

_SECONDS = 30.0


class Findings(Struct):
    problem: str | None = None
    checks: dict[str, Callable[[Any], object] | None] = {}
    """For each open question that the code has reached, by id."""
    tools: dict[str, Tool] = {}
    """For each open call whose tool is known, by id."""


async def replay(job: Job) -> Findings:
    """Replay the runs of the job's turn, the outermost first."""
    found, turn = Findings(), job.turn
    if turn is None:
        return found
    try:
        bound = job.services.agents.get(job.state.agent)
    except GreenroomError as error:
        return Findings(str(error))
    tools = bound.tools_with(turn.options)
    found.tools = {id: tools[c.call.name] for id, c in turn.calls.items() if c.call.name in tools}
    if "" in turn.runs and not turn.calls:
        step = _TrialStep(job.services, job.cell, job.outbox, job.refresh_jobs, job.state, "")
        step.trial = log = _TrialLog(job, "", found)
        step.prepare(turn)
        await job.outbox.stored()  # as in a live run, the code sees only records that are synced
        await log.follow(bound.loop.step(step))
    for call in turn.open_calls():  # a run's calls come after its own
        call_id = call.call.id
        if call.durable and job.state.open_call(call_id) and not found.problem:
            log = _TrialLog(job, call_id, found)
            await job.outbox.stored()
            await log.follow(_run_tool(job, found.tools.get(call_id), call, log))
    return found


async def _run_tool(job: Job, tool: Tool | None, call: OpenCall, log: RunLog) -> None:
    tool, parsed = await parse_again(tool, call, log)
    context = job.context(call_id=call.call.id, message_id=call.message_id)
    await tool.run_durably(parsed, context, log)


def _nothing(*_: object) -> None:
    pass


class _TrialLog(BaseLog):
    """Implements `RunLog`, and stores nothing."""

    finish = wait = withdraw = say = store_text = suspend = _nothing

    def __init__(self, job: Job, name: str, found: Findings) -> None:
        super().__init__(job, name)
        assert job.turn is not None
        self._run = run = job.turn.runs.get(name) or RunState()
        self.records, self.open = [*run.records.values()], open_steps(job.turn, run)
        self._found = found
        self._over = asyncio.Event()

    async def follow(self, run: Awaitable[object]) -> None:
        task = asyncio.ensure_future(run)
        task.add_done_callback(lambda _: self._over.set())
        try:
            async with asyncio.timeout(_SECONDS):
                await self._over.wait()
        except TimeoutError:
            self.hold(f"the replay did not end within {_SECONDS:g} s")
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def begin(self, key: str) -> bool:
        return False

    def take_text(self) -> str:
        return ""

    def ask(self, key: str, *details: Any, **named: Any) -> None:
        if (wait := self._run.waits.get(key)) and wait.question:
            self._found.checks[wait.question.id] = named.get("check") or details[-1]

    def call(
        self, key: str, name: str, tool: Any, arguments: dict[str, Any], dump: Callable[[Any], Any]
    ) -> None:
        if call_id := self._run.calls.get(key):
            self._found.tools[call_id] = self._offer(key, tool, dump)

    def hold(self, problem: str) -> None:
        self._found.problem = problem
        self._over.set()

    def caught_up(self) -> None:
        self._over.set()


class _TrialStep(StepJob):
    trial: _TrialLog

    def show(self, data: object) -> None:
        pass

    async def log(self) -> RunLog:
        return self.trial

    async def generate(self, *_: Any, **__: Any) -> NoReturn:
        raise asyncio.CancelledError
