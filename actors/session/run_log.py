"""The session's side of the run port: turns a run's requests into commands, and feeds it records.

A run sees a record only once it is synced, so it never acts on one that a failed append takes back.
Its commands are sent again, in order, until they are stored.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from greenroom.bus import GreenroomError
from greenroom.bus.copying import isolated
from greenroom.kernel import JournalError, LimitExceeded

from ..ports.model import Model
from ..ports.runs import Deadline, RunLog
from ..ports.tools import Tool
from ..rules import runs
from ..rules.decision import Draft
from ..rules.state import OpenCall, RunningTurn, RunState
from ..rules.turns import FailStep
from ..values import events as ev
from ..values.errors import ToolError, TurnFailed
from ..values.records import Question
from .job import Job


class Offer(Struct, frozen=True):
    """What a run's call needs and the journal cannot hold, so each replay gives it again."""

    tool: Tool
    dump: Callable[[Any], Any]
    before_result: Callable[[], None]


class BaseLog:
    """What a live run and a trial replay have in common."""

    def __init__(self, job: Job, name: str) -> None:
        turn = job.turn
        assert turn is not None
        context, call = job.state.context, job.state.open_call(name)
        self.id = f"{turn.id} {name or turn.after}"
        self.started_at = call.started_at if call else turn.after_at
        last = (call.message_id if call else turn.after) or None
        end = next((n for n in range(len(context), 0, -1) if context[n - 1].id == last), 0)
        self.messages = context[: end - 1 if end and context[end - 1].tool_calls else end]
        self.limits = job.services.settings.limits
        self.records: list[ev.StepFinished] = []
        self.on_record: Callable[[], None] = lambda: None
        self.open: dict[str, str] = {}
        self.offers: dict[str, Offer] = {}
        self._job = job
        self._name = name
        self._turn_id = turn.id

    def _offer(self, key: str, tool: Any, dump: Callable[[Any], Any]) -> Tool:
        found = self._job.services.agents.tool_for(self._job.state.agent, tool)
        self.offers[key] = Offer(found, dump, self._store_said)
        return found

    def _store_said(self) -> None:
        pass


def open_steps(turn: RunningTurn, run: RunState) -> dict[str, str]:
    calls = (turn.run_calls[call_id].step for call_id in run.calls.values())
    steps = [*(wait.step for wait in run.waits.values()), *filter(None, calls)]
    return {step.key: step.name for step in steps}


async def parse_again(tool: Tool | None, call: OpenCall, log: RunLog) -> tuple[Tool, Any]:
    """The arguments of a durable call that has started. If its tool has changed, hold the run."""
    try:
        if not (tool and tool.durable):
            raise ToolError("there is no such tool that takes a Run")
        return tool, tool.parse(isolated(call.arguments))
    except Exception as error:
        log.hold(f"the call of {call.call.name!r} cannot go on: {error}")
    return await asyncio.Future()  # until it is cancelled


class StoredLog(BaseLog):
    """Implements `RunLog`."""

    def __init__(
        self,
        job: Job,
        name: str,
        say: Callable[[str], None],
        take_text: Callable[[], str] = str,
        take_draft: Callable[[Model], Draft] = lambda model: Draft(),
    ) -> None:
        super().__init__(job, name)
        self.say = say
        self.take_text = take_text
        self._take_draft = take_draft
        self.running: dict[str, datetime] = {}
        """By key: since when each step's function has been running."""
        self.closed = False
        self.screen: Callable[[str], Awaitable[str]] | None = None
        """If set, text is stored as this leaves it, and later commands wait their turn."""
        self._unscreened: list[runs.RunCommand] = []
        self._screening: asyncio.Task[None] | None = None
        self._denial: TurnFailed | None = None
        self._loaded = asyncio.Event()
        self._expected = -1  # how many records there will be once the pending appends are synced
        self._idle_at: int | None = None
        self._held = False
        self._failed: list[runs.RunCommand] = []
        self._failures = 0

    @property
    def is_idle(self) -> bool:
        unsent = self._failed or self._unscreened
        return not unsent and (self._held or self._idle_at == self._expected)

    # From the session

    async def load(self) -> None:
        self._job.refresh_jobs()
        await self._loaded.wait()

    def refresh(self) -> None:
        """Called with the state after each decision."""
        turn = self._job.turn
        assert turn is not None
        run = turn.runs.get(self._name) or runs.NO_RUN
        if (count := len(run.records)) > self._expected:
            if self._expected < 0:
                self.open = open_steps(turn, run)
            known, self._expected = max(self._expected, 0), count
            news = [*islice(reversed(run.records.values()), count - known)][::-1]
            self._job.outbox.reply(_Callback(self._synced, self._not_synced, news), None)
        settings = self._job.services.settings  # while stopping, a step may have been left undone
        is_idle = self._idle_at == count and settings.working and self.is_idle
        if is_idle and runs.can_suspend(turn, run, settings.clock()):
            self._idle_at = None
            suspend = runs.Suspend(self._turn_id, self._step(""), count)
            self._job.cell.post(suspend, urgent=True)

    def _synced(self, news: list[ev.StepFinished]) -> None:
        self.records += news
        self._failures = 0
        self._loaded.set()
        self.on_record()

    def _not_synced(self, *_: object) -> None:
        self._expected = len(self.records) if self._loaded.is_set() else -1

    # From the run

    def begin(self, key: str) -> bool:
        self._idle_at = None
        if (settings := self._job.services.settings).working:
            self.running[key] = settings.clock()
        return settings.working

    def finish(
        self,
        key: str,
        name: str,
        value: Any,
        error: ev.StepError | None = None,
        model: Model | None = None,
    ) -> None:
        step, started_at = self._step(key, name), self.running.pop(key, None)
        draft = self._take_draft(model) if model else None
        self._send(runs.StoreRecord(self._turn_id, step, value, error, draft, started_at))

    def wait(self, key: str, name: str, signal: str | None, until: Deadline) -> None:
        self._send(runs.StartWait(self._turn_id, self._step(key, name), until, signal))

    def ask(
        self,
        key: str,
        name: str,
        prompt: str,
        schema: dict[str, Any],
        role: str,
        until: Deadline,
        check: Callable[[Any], object] | None,
    ) -> None:
        question = Question("", self._job.session_id, prompt, schema, role)
        self._send(runs.StartWait(self._turn_id, self._step(key, name), until, None, question))

    def call(
        self, key: str, name: str, tool: Any, arguments: dict[str, Any], dump: Callable[[Any], Any]
    ) -> None:
        called = self._offer(key, tool, dump).name
        self._send(runs.OpenCall(self._turn_id, self._step(key, name), called, arguments))

    def withdraw(self, key: str) -> None:
        self.running.pop(key, None)
        self._send(runs.Withdraw(self._turn_id, self._step(key)))

    def store_text(self, text: str) -> None:
        if text:
            self._submit(runs.StoreText(self._turn_id, self._step(""), text))

    def suspend(self, seen: int) -> None:
        self._store_said()
        self._idle_at = seen
        self._job.refresh_jobs()

    def hold(self, problem: str) -> None:
        self._held = True
        self._submit(runs.Hold(self._turn_id, self._step(""), problem))

    def caught_up(self) -> None:
        if self._held or (self._job.turn and self._job.turn.problem):
            self._held = False
            self._submit(runs.Hold(self._turn_id, self._step(""), None))

    # Sending

    def _step(self, key: str, name: str = "") -> ev.StepRef:
        return ev.StepRef(key, name, self._name)

    def _store_said(self) -> None:
        self.store_text(self.take_text())

    def _send(self, command: runs.RunCommand) -> None:
        self._idle_at = None
        self._store_said()
        self._submit(command)

    def _submit(self, command: runs.RunCommand) -> None:
        if self._unscreened or (self.screen and type(command) is runs.StoreText):
            self._unscreened.append(command)
            if len(self._unscreened) == 1:
                self._screening = self._job.cell.own(self._screen_texts())
        else:
            self._hand(command)

    async def _screen_texts(self) -> None:
        assert self.screen is not None
        while self._unscreened and not self.closed:
            if isinstance(command := self._unscreened[0], runs.StoreText):
                try:
                    command = replace(command, text=await self.screen(command.text))
                except TurnFailed as denial:
                    self._denial, self.closed = denial, True
                    self._job.cell.own(self._fail(denial))
                    return
            if getattr(command, "text", True):
                self._hand(command)
            del self._unscreened[0]
        self._job.refresh_jobs()

    async def _fail(self, denial: TurnFailed) -> None:
        job, failure = self._job, FailStep(self._job.key, denial.reason, str(denial))
        with suppress(GreenroomError):
            await job.services.settings.retry_until_stored(
                lambda: job.cell.ask(failure, urgent=True)
            )

    async def screened(self) -> None:
        """Wait until all that the run has said is handed to the session, or raise its denial."""
        if self._screening:
            await asyncio.wait([self._screening])
        if self._denial:
            raise self._denial

    def _hand(self, command: runs.RunCommand) -> None:
        if self._failed:
            self._failed.append(command)
        elif not self.closed:
            self._job.cell.hand(command, _Callback(None, self._not_stored, command), urgent=True)

    def _not_stored(self, command: runs.RunCommand, error: BaseException) -> None:
        if isinstance(error, (JournalError, LimitExceeded)):  # the latter: incognito's full disk
            if not self._failed:
                self._failures += 1
                delay = self._job.services.settings.retry_delay(self._failures)
                self._job.cell.loop.call_later(delay, self._send_again)
            self._failed.append(command)

    def _send_again(self) -> None:
        failed, self._failed = self._failed, []
        for command in failed:
            self._hand(command)


class _Callback(Struct):
    """A `Reply` that calls a function with `subject`. It is cheaper than a future."""

    on_success: Callable[[Any], object] | None
    on_error: Callable[[Any, BaseException], object] | None
    subject: Any = None

    def done(self) -> bool:
        return False

    def set_result(self, value: object) -> None:
        if self.on_success:
            self.on_success(self.subject)

    def set_exception(self, error: BaseException) -> None:
        if self.on_error:
            self.on_error(self.subject, error)
