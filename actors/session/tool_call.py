"""One tool call, from the loop's request to its one result.

The order is: turn options, hooks, arguments, approval, a free slot, and only then `tool.started`,
which is synced before the tool runs. So a call with no stored `tool.started` never ran, and one
that has it but no result may have.
"""

import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import partial, reduce
from operator import and_
from typing import Any

from msgspec.structs import replace

from greenroom.bus import GreenroomError, Log, failure_fields
from greenroom.bus.copying import isolated
from greenroom.kernel import (
    ActorFailed,
    JournalError,
    LimitExceeded,
    SessionDamaged,
    SessionNotFound,
    well_formed,
)

from ..ports.agent import Agent
from ..ports.hooks import Deny
from ..ports.tools import Context, Tool, ToolOutput
from ..rules.calls import NEVER_RAN, NOT_ALLOWED, UNKNOWN, FinishTool, RequestApproval, StartTool
from ..rules.decision import CallResult, Command
from ..rules.state import RunningTurn
from ..tools.functions import Raised
from ..tools.runner import Invoke, TimedOut
from ..values import events as ev
from ..values import ids
from ..values.errors import OutcomeUnknown, ToolError
from ..values.messages import Image, Outcome
from ..values.options import TurnOptions
from .agents import AgentTool
from .job import Job
from .step import budgets_left

log = Log("greenroom.session")

_CANCELLED = "Cancelled while running: the tool had started, and may have partly taken effect."
_ABANDONED = "Outcome unknown: the tool had started, could not be stopped, and may still finish."


class ToolCallJob(Job):
    turn: RunningTurn
    running: Tool | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._open = self.turn.calls[self.key]
        self._again = self._open.started
        self._result: CallResult | None = None

    def result_so_far(self) -> CallResult:
        """The result that this call gets if its turn ends now."""
        if self._result:
            return self._result
        if self.running and self.running.interruptible:
            return self._ended("cancelled", _CANCELLED)
        if self.running:
            return self._ended("unknown", _ABANDONED)
        return (
            self._ended("unknown", UNKNOWN) if self._again else self._ended("never_ran", NEVER_RAN)
        )

    @property
    def runs_a_tool(self) -> bool:
        """A sub-agent does not count: it goes on without this job, and can be joined again."""
        return self.running is not None and not isinstance(self.running, AgentTool)

    def cut_short(self) -> CallResult:
        self._result = self.result_so_far()
        return self._result

    async def run(self) -> Command | None:
        try:
            outcome = await self._attempt()
        finally:
            self.running = None
        if not isinstance(outcome, CallResult):
            return outcome
        self._result = outcome
        return FinishTool(outcome)

    async def _attempt(self) -> CallResult | RequestApproval | None:
        opened, call, hooks = self._open, self._open.call, self.services.hooks
        bound = self.services.agents.get(self.state.listing.agent)
        tool = bound.tools().get(call.name)
        if self._again and not (tool and tool.idempotent):
            return self._ended("unknown", UNKNOWN)
        if tool is None:
            known = ", ".join(bound.tools()) or "none"
            return self._ended("never_ran", f"It never ran: there is no such tool. Tools: {known}")
        if not (self._again or self.turn.allows(call.name)):
            return self._ended("denied", NOT_ALLOWED)
        if call.malformed is not None:
            problem = f"Invalid arguments, which must be one whole JSON object: {call.malformed}"
            return self._ended("error", problem)

        arguments, checked = opened.arguments, opened.approved or self._again
        if hooks.checks_calls and not checked:
            verdict = await hooks.before_tool(call, self._call_context())
            if isinstance(verdict, Deny):
                return self._ended("denied", f"Denied, so the tool did not run: {verdict.reason}")
            arguments = verdict
        try:
            parsed = tool.parse(isolated(arguments))
        except Exception as error:
            return self._failed(error)
        repeat = not tool.idempotent and (call.name, arguments) in self.turn.unfinished
        needs_approval = tool.approval and call.name not in self.state.always_allowed
        if (repeat or needs_approval) and not checked:
            return RequestApproval(call.id, arguments, repeat, bound.agent.approval_timeout)
        if isinstance(tool, AgentTool):
            return await self._delegate(tool, parsed, arguments, bound.agent)
        return await self._invoke(tool, parsed, arguments)

    async def _invoke(self, tool: Tool, parsed: Any, arguments: Any) -> CallResult | None:
        runner = await self.services.tools.get(tool)
        try:
            await runner.slots.acquire(tool.timeout)
        except ToolError as stuck:
            return self._ended("unknown" if self._again else "never_ran", f"Not run: {stuck}.")
        try:
            if not await self._start(tool, arguments, None):
                return None
        finally:
            if not self.running:
                runner.slots.release()
        match await runner.call(Invoke(tool, parsed, self._call_context())):
            case Raised(error):
                return self._failed(error)
            case TimedOut(stopped=True):
                return self._ended("cancelled", f"Timed out after {tool.timeout} s. {_CANCELLED}")
            case TimedOut():
                return self._ended("unknown", f"Timed out after {tool.timeout} s. {_ABANDONED}")
            case value:
                return self._returned(value)

    async def _delegate(
        self, tool: AgentTool, task: str, arguments: Any, agent: Agent
    ) -> CallResult | None:
        """A sub-agent takes no slot, or parents could hold them all while their children wait."""
        child = ids.child_id(self._open.message_id, self.key)
        budgets = budgets_left(agent, self.state, self.turn)
        if not await self._start(tool, arguments, child):
            return None
        budget = reduce(and_, budgets) if budgets else None
        options = TurnOptions(allowed_paths=self.turn.options.allowed_paths, budget=budget)
        try:
            family = self.services.family
            result = await family.run_task(self.session_id, child, tool.name, task, options)
        except GreenroomError as error:
            return self._failed(error)
        if result.status == "completed":
            return self._returned(result.text)
        why = result.error or result.reason
        return self._ended("error", f"The agent's turn was {result.status}: {why}")

    async def _start(self, tool: Tool, arguments: dict[str, Any], child: str | None) -> bool:
        """Store `tool.started`. False if the call was closed, or is left to the next runtime."""
        settings, started = self.services.settings, (self.key, self._open.call.name, arguments)
        store = partial(self._store, StartTool(ev.ToolStarted(*started, child), self._again))
        if settings.working and await settings.retry_until_stored(store):
            self.running = tool
        return self.running is not None

    async def _store(self, command: StartTool) -> bool:
        stored = self.cell.loop.create_future()
        self.cell.hand(command, stored, urgent=True)
        try:
            return bool((events := await stored) and events[0].data is command.started)
        except (SessionNotFound, SessionDamaged):
            return False
        except LimitExceeded as full:  # the incognito journal's kind of full disk
            raise JournalError(str(full)) from None

    def _call_context(self) -> Context[Any]:
        message_id = self._open.message_id
        return self.context(call_id=self.key, message_id=message_id, progress=self._progress)

    def _progress(self, text: str) -> None:
        def show_if_running() -> None:
            if self.running:
                self.show(ev.ToolProgress(self.key, self.running.name, well_formed(str(text))))

        if threading.get_ident() == self.cell.thread:
            show_if_running()
        else:
            with suppress(RuntimeError):  # an abandoned thread outlived the loop
                self.cell.loop.call_soon_threadsafe(show_if_running)

    def _returned(self, value: object) -> CallResult:
        try:
            output = ToolOutput.of(value)
            outcome: Outcome = "error" if output.error else "ok"
            ended = self._ended("unknown" if output.unfinished else outcome, output.text)
            if not (output.images or output.commands or output.files):
                return ended
            images = tuple(Image(bytes(i.data), well_formed(i.media_type)) for i in output.images)
            limits = self.services.settings.limits
            limits.check_size(sum(len(i.data) for i in images), "its images", limits.message_bytes)
            commands, files = _texts(output.commands), _texts(output.files)
        except Exception as error:
            return self._ended("error", f"The tool ran, but its result is unusable: {error}")
        return replace(ended, images=images, commands=commands, files=files)

    def _failed(self, error: BaseException) -> CallResult:
        if isinstance(error, GreenroomError):
            unfinished = isinstance(error, (OutcomeUnknown, ActorFailed))
            return self._ended("unknown" if unfinished else "error", str(error))
        where = {
            "session_id": self.session_id,
            "turn_id": self.turn.id,
            "call_id": self._open.call.id,
        }
        log.warning("tool failed", tool=self._open.call.name, **where, **failure_fields(error))
        return self._ended("error", f"{type(error).__name__}: {error}")

    def _ended(self, outcome: Outcome, text: str) -> CallResult:
        most = self.services.settings.limits.tool_output_bytes
        text = well_formed(text[: most + 1])
        if len(text) * 4 > most and len(encoded := text.encode()) > most:
            text = encoded[:most].decode(errors="ignore") + f"\n[output cut at {most:,} bytes]"
        return CallResult(self._open.call.id, outcome, text)


def _texts(items: Iterable[object]) -> tuple[str, ...]:
    if isinstance(items, str):
        items = [items]
    return tuple([well_formed(str(item)) for item in items])
