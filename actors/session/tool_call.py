"""One tool call, from the loop's request to its one result.

The order is: turn options, hooks, arguments, approval, the earlier calls with its order key, a free
slot, and only then `tool.started`, which is synced before the tool runs. So a call with no stored
`tool.started` never ran, and one that has it but no result may have.
"""

import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import partial, reduce
from operator import and_
from typing import Any

import msgspec
from msgspec.structs import replace

from greenroom.bus import GreenroomError, Log, failure_fields
from greenroom.bus.copying import isolated
from greenroom.kernel import (
    JournalError,
    LimitExceeded,
    SessionDamaged,
    SessionNotFound,
    well_formed,
)

from ..ports.agent import Agent
from ..ports.hooks import Deny
from ..ports.plain import NothingToShow
from ..ports.results import RunOutput, ToolOutput
from ..ports.tools import Context, Tool
from ..rules.calls import (
    CANCELLED,
    NOT_ALLOWED,
    UNKNOWN,
    FinishTool,
    RequestApproval,
    StartTool,
    result_without_a_job,
)
from ..rules.decision import CallResult, Command
from ..rules.state import OpenCall, RunningTurn
from ..tools.agents import AgentTool, HandoffTool
from ..tools.failures import describe, hides_outcome
from ..tools.functions import Raised
from ..tools.methods import Changed, InstanceCall, InstanceTool
from ..tools.runner import Invoke, TimedOut, calling
from ..values import events as ev
from ..values import ids
from ..values.checks import document_bytes
from ..values.errors import ToolError
from ..values.messages import Document, Image, Outcome, ToolCall, ToolResult
from ..values.options import TurnOptions
from ..values.records import TurnResult
from .asking import CallQuestions
from .job import Job
from .order import CallOrder
from .run_log import Offer, StoredLog, parse_again
from .step import budgets_left

log = Log("greenroom.session")

_ABANDONED = "Outcome unknown: the tool had started, could not be stopped, and may still finish."
_WITHHELD = "The tool did run, but its result is withheld"


class ToolCallJob(Job):
    turn: RunningTurn
    running: Tool | None = None

    offer: Offer | None = None
    """Set by the scheduler, for a call that a run has made."""
    order: CallOrder | None = None
    """Set by the scheduler, for a call that has others beside it in its message."""
    run_log: StoredLog | None = None
    questions: CallQuestions | None = None
    on_running: Callable[[str], object] | None = None
    """Set by a trace. It is told the tool's name just before the tool runs."""
    error_type: str | None = None
    _started = False
    _in_line = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._open = self.turn.calls.get(self.key) or self.turn.run_calls[self.key]
        self.call, self.message_id = self._open.call, self._open.message_id
        self._again = self._open.started
        self._as_found = replace(self._open)  # the state's own copy changes when the tool starts
        self._result: CallResult | None = None

    def result_so_far(self) -> CallResult:
        """The result that this call gets if its turn ends now."""
        if self._result:
            return self._result
        if self.running and self.running.interruptible:
            return self._ended("cancelled", CANCELLED)
        return (
            self._ended("unknown", _ABANDONED)
            if self.running
            else result_without_a_job(self._as_found)
        )

    @property
    def runs_a_tool(self) -> bool:
        """A sub-agent or a durable tool does not count: another job can take it up again."""
        tool = self.running
        return tool is not None and not (tool.durable or isinstance(tool, AgentTool))

    @property
    def is_screened(self) -> bool:
        """Whether its tool has ended, and the `on_result` hooks have the result."""
        return self._result is not None and not self.running

    @property
    def is_behind(self) -> bool:
        """Whether it waits for an earlier call that has its order key."""
        return self._in_line and self.order is not None and self.order.is_behind(self.key)

    def order_keys(self) -> Callable[[OpenCall], Hashable]:
        """A function that gives the order key of any call of this one's message."""
        tools, context = self.services.agents.get(self.state.agent).tools(), self.context()

        def key_of(call: OpenCall) -> Hashable:
            tool = tools.get(call.call.name)
            if tool is None or not tool.is_ordered:
                return None
            try:
                hash(key := tool.order_key(tool.parse(isolated(call.arguments)), context))
            except GreenroomError:  # the call will be refused in the same way
                return None
            except Exception as error:
                log.warning("tool has no order key", tool=tool.name, **failure_fields(error))
                return tool.group  # it is safer to run such calls one at a time
            return key

        return key_of

    def cut_short(self) -> CallResult:
        self._result = self.result_so_far()
        return self._result

    async def run(self) -> Command | None:
        try:
            outcome = await self._attempt()
        finally:
            self.running = None
            if self.run_log:
                self.run_log.closed, self.run_log = True, None
            if self.questions:
                self.questions.close()
        if not isinstance(outcome, CallResult):
            return outcome
        if "on_result" in self.services.hooks.points and (self._started or self._as_found.durable):
            outcome = await self._screened(outcome)
        self._result = outcome
        if self.offer:
            self.offer.before_result()
        return FinishTool(outcome)

    async def _attempt(self) -> CallResult | RequestApproval | None:
        opened, call, hooks = self._open, self._open.call, self.services.hooks
        bound = self.services.agents.get(self.state.agent)
        options = self.turn.options
        tool = self.offer.tool if self.offer else bound.tools_with(options).get(call.name)
        if opened.durable:
            return await self._run_durably(tool, opened.arguments)
        if self._again and not (tool and tool.idempotent):
            return self._ended("unknown", UNKNOWN)
        if tool is None:
            known = ", ".join(bound.tools_with(options)) or "none"
            return self._ended("never_ran", f"It never ran: there is no such tool. Tools: {known}")
        if not (self._again or self.turn.allows(opened)):
            return self._ended("denied", NOT_ALLOWED)
        if call.malformed is not None:
            problem = f"Invalid arguments, which must be one whole JSON object: {call.malformed}"
            return self._ended("error", problem)

        arguments, approved = opened.arguments, opened.approved or self._again
        if "before_tool" in hooks.points and not self._again and (opened.edited or not approved):
            verdict = await hooks.before_tool(self._with(arguments), self._call_context())
            if isinstance(verdict, Deny):
                return self._ended("denied", f"Denied, so the tool did not run: {verdict.reason}")
            arguments = verdict.arguments
        try:
            parsed = tool.parse(isolated(arguments))
        except Exception as error:
            return self._failed(error)
        if not approved:
            # If records of this turn were lost, a run cannot know whether it has made this call.
            unsure = opened.step is not None and self.turn.has_holes
            repeat = not tool.idempotent and (
                unsure or (call.name, arguments) in self.turn.unfinished
            )
            if repeat or (tool.approval and await self._needs_approval(tool, arguments)):
                return RequestApproval(call.id, arguments, repeat, bound.agent.approval_timeout)
        if self.order:
            self._in_line = True
            await self.order.wait(self.key)
        if isinstance(tool, HandoffTool):
            return await self._hand_off(tool, arguments)
        if isinstance(tool, AgentTool):
            return await self._delegate(tool, parsed, arguments, bound.agent)
        if tool.durable:
            started = await self._start(tool, arguments, None)
            return await self._run_durably(tool, arguments) if started else None
        if isinstance(tool, InstanceTool):
            instances = self.services.instances
            async with instances.reserve(tool.actor, self._call_context()):
                parsed = InstanceCall(instances.call, parsed, lambda: self.state.actors)
                return await self._invoke(tool, parsed, arguments)
        return await self._invoke(tool, parsed, arguments)

    def _with(self, arguments: dict[str, Any]) -> ToolCall:
        return replace(self._open.call, arguments=arguments)

    async def _needs_approval(self, tool: Tool, arguments: dict[str, Any]) -> bool:
        if tool.name in self.state.always_allowed:
            return False
        call, ask = self._with(arguments), self.services.hooks.needs_approval
        return not callable(tool.approval) or await ask(tool, call, self._call_context())

    async def _run_durably(self, tool: Tool | None, arguments: dict[str, Any]) -> CallResult:
        self.run_log = run_log = StoredLog(self, self.key, self._progress)
        await run_log.load()
        tool, parsed = await parse_again(tool, replace(self._open, arguments=arguments), run_log)
        self.running, context = tool, self._call_context()
        if self.on_running:
            self.on_running(tool.name)
        token = calling.set(Invoke(tool, parsed, context))
        try:
            return self._returned(await tool.run_durably(parsed, context, run_log))
        except (Exception, SystemExit) as error:
            return self._failed(error)
        finally:
            calling.reset(token)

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
        context = self._call_context()
        if tool.asks:
            self.questions = CallQuestions(self)
            context = self.questions.context(context)
        match await runner.call(Invoke(tool, parsed, context)):
            case Raised(error):
                return self._failed(error)
            case TimedOut(stopped=True):
                return self._ended("cancelled", f"Timed out after {tool.timeout} s. {CANCELLED}")
            case TimedOut():
                return self._ended("unknown", f"Timed out after {tool.timeout} s. {_ABANDONED}")
            case Changed(value, change):
                return replace(self._returned(value), change=change)
            case value:
                return self._returned(value)

    async def _delegate(
        self, tool: AgentTool, task: str, arguments: Any, agent: Agent
    ) -> CallResult | None:
        """A sub-agent takes no slot, or parents could hold them all while their children wait."""
        child = ids.beside(self.session_id, ids.child_id(self.message_id, self.key))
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
            return self._with_value(self._ended("ok", result.text), result)
        revealed = self.services.settings.reveal_errors and result.error
        text = f"The agent's turn was {result.status}: {revealed or result.reason}"
        failure = ev.StepError("error", text, {"reason": result.reason})
        return replace(self._ended("error", text), error=failure)

    async def _hand_off(self, tool: HandoffTool, arguments: Any) -> CallResult | None:
        if (agent := self.state.listing.agent) != self.turn.agent:
            return self._ended("error", f"Not done: the conversation is already with {agent}.")
        if not await self._start(tool, arguments, None):
            return None
        text = f"The conversation is now with {tool.agent}."
        return replace(self._with_value(self._ended("ok", text), text), agent=tool.agent)

    async def _screened(self, ended: CallResult) -> CallResult:
        """What the `on_result` hooks leave of a result. No other copy of its text is kept."""

        def bare(outcome: Outcome, text: str) -> CallResult:
            text = self._ended(outcome, text).text
            return replace(ended, outcome=outcome, text=text, value=None, error=None)

        def withheld(reason: str) -> CallResult:
            outcome = "error" if ended.outcome == "ok" else ended.outcome
            return replace(bare(outcome, f"{_WITHHELD}: {reason}"), attached=())

        self._result = withheld("the turn ended before it was checked")
        result = ToolResult(self.key, self._open.call.name, ended.outcome, ended.text)
        verdict = await self.services.hooks.on_result(result, self._call_context())
        if isinstance(verdict, Deny):
            return withheld(verdict.reason)
        if verdict is result:
            return ended
        rewritten = bare(ended.outcome, verdict.text)
        if self.offer is None or ended.outcome != "ok":
            return rewritten
        if isinstance(self.offer.tool, AgentTool):
            answer = TurnResult("completed", rewritten.text)
            with suppress(msgspec.DecodeError):  # the agent may have an output type
                answer = replace(answer, output=msgspec.json.decode(answer.text))
            return self._with_value(rewritten, answer)
        if self.offer.tool.has_opaque_results:
            return replace(rewritten, error=ev.StepError("rewritten", rewritten.text))
        images = [each for each in ended.attached if isinstance(each, Image)]
        documents = [each for each in ended.attached if isinstance(each, Document)]
        return self._with_value(rewritten, ToolOutput(rewritten.text, images, documents=documents))

    async def _start(self, tool: Tool, arguments: dict[str, Any], child: str | None) -> bool:
        """Store `tool.started`. False if the call was closed, or is left to the next runtime."""
        settings, started = self.services.settings, (self.key, self._open.call.name, arguments)
        after = self.order.follows.get(self.key) if self.order else None
        command = StartTool(ev.ToolStarted(*started, child, tool.durable), self._again, after)
        store = partial(self._store, command)
        if settings.working and await settings.retry_until_stored(store):
            self.running, self._started = tool, True
            if self.on_running:
                self.on_running(tool.name)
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
        return self.context(call_id=self.key, message_id=self.message_id, progress=self._progress)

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
            if not (output.images or output.documents or output.commands or output.files):
                return self._with_value(ended, value) if self.offer else ended
            images = tuple(Image(bytes(i.data), well_formed(i.media_type)) for i in output.images)
            limits = self.services.settings.limits
            size = sum(len(i.data) for i in images)
            limits.check_size(size, "its images", limits.message_bytes)
            size += document_bytes(limits, output.documents)
            limits.check_size(size, "its images and documents", limits.message_bytes)
            attached = (*images, *output.documents)
            commands, files = _texts(output.commands), _texts(output.files)
        except Exception as error:
            if self.offer and isinstance(error, NothingToShow):  # a run wants the value, not a text
                return self._with_value(self._ended("ok", f"<{type(value).__name__}>"), value)
            why = describe(error, self.services.settings.reveal_errors)
            return self._ended("error", f"The tool ran, but its result is unusable: {why}")
        return self._with_value(
            replace(ended, attached=attached, commands=commands, files=files), value
        )

    def _with_value(self, ended: CallResult, value: object) -> CallResult:
        """A run gets the whole value, where a model gets text that may be cut."""
        if self.offer is None or not (ended.outcome == "ok" or isinstance(value, RunOutput)):
            return ended
        try:
            return replace(ended, value=self.offer.dump(value))
        except GreenroomError as error:
            details = {"too_large": isinstance(error, LimitExceeded)}
            return replace(
                ended, error=ev.StepError("unstorable", f"the tool ran, but {error}", details)
            )

    def _failed(self, error: BaseException) -> CallResult:
        self.error_type = type(error).__name__
        outcome: Outcome = "unknown" if hides_outcome(error) else "error"
        if not isinstance(error, GreenroomError):
            where = {"session_id": self.session_id, "turn_id": self.turn.id, "call_id": self.key}
            log.warning("tool failed", tool=self._open.call.name, **where, **failure_fields(error))
        return self._ended(outcome, describe(error, self.services.settings.reveal_errors))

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
