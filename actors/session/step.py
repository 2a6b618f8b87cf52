"""The session's side of the loop port: runs one step of a turn's loop, and checks what it returns.

Limits, usage and what can be stored are enforced here, so that they hold for every loop.
"""

import inspect
from collections.abc import Sequence
from functools import partial
from math import inf
from typing import Any, Literal

from greenroom.bus import GreenroomError, Log, failure_fields
from greenroom.kernel import well_formed

from ..ports.agent import Agent, Compaction, Reply
from ..ports.fallback import Fallback
from ..ports.hooks import Deny
from ..ports.model import Model, ModelError, ModelReply, ModelRequest, ToolSpec
from ..ports.runs import RunLog
from ..ports.tools import Context
from ..rules import record, turns
from ..rules.decision import Command, Draft
from ..rules.state import RunningTurn, SessionState
from ..values import events as ev
from ..values.errors import TurnFailed
from ..values.history import last_rounds, opening, paired, window
from ..values.messages import (
    NO_USAGE,
    SUMMARY,
    Message,
    Part,
    Reasoning,
    Text,
    ToolCall,
    Usage,
    estimate_tokens,
)
from ..values.options import NO_OPTIONS, Budget
from .job import Job
from .meter import Meter, parts_of, storable
from .requesting import Requester
from .run_log import StoredLog
from .screening import AnswerScreen, text_of

log = Log("greenroom.session")

_STANDING = "These instructions opened the conversation, and still hold:\n\n"
_LONGEST_INSTRUCTIONS = 20_000


def budgets_left(
    agent: Agent, state: SessionState, turn: RunningTurn | None, unstored: Usage = NO_USAGE
) -> list[Budget]:
    budgets = filter(None, (agent.budget, turn.options.budget if turn else None))
    in_turn = turn.usage + unstored if turn else unstored
    return [budget.left(in_turn, state.listing.usage + unstored) for budget in budgets]


class StepJob(Job):
    """Implements `Step`. Its key is the id of the last message that the step sees."""

    requester: Requester
    """Set by whoever starts the step."""
    run_log: StoredLog | None = None
    _meters: tuple[Meter, ...] = ()
    _screen: AnswerScreen | None = None
    """Set if there are `on_output` hooks. No text is shown or kept until they pass it."""

    async def run(self) -> Command:
        assert self.turn is not None
        try:
            self.prepare(self.turn)
            if "" not in self.turn.runs:  # or else this step began earlier, and is being replayed
                self._check_limits(self.turn)
            result = await self._bound.loop.step(self)
            if isinstance(result, Reply):
                if self._screen:
                    result = await self._release(self._screen, result)
                return self._replied(result)
            self.show(ev.TurnReset())
            return self._compacted(result, self.turn.id)
        except (Exception, SystemExit) as error:
            if paused := self.requester.hold_for(error):
                self.show(ev.TurnReset())
                draft = self.draft(())
                cost = Draft(other_usage=draft.usage + draft.other_usage)
                return turns.AwaitAdmission(self.key, paused, cost)
            if isinstance(error, GreenroomError):
                text = str(error)
            else:
                text = f"{type(error).__name__}: {error}"
                ids = {"session_id": self.session_id, "turn_id": self.turn.id}
                log.error("step failed", **ids, **failure_fields(error))
            reason = error.reason if isinstance(error, TurnFailed) else "model_error"
            return turns.FailStep(self.key, str(reason), well_formed(text), self.draft())
        finally:
            self.requester.close()
            if self.run_log:
                self.run_log.closed, self.run_log = True, None
            for meter in self._meters:
                meter.close()

    def prepare_to_compact(self) -> None:
        """Take an idle session's whole context, or a busy one's up to its last round."""
        self.prepare(None)
        self.requester = Requester(self, None)
        context = self.state.context
        end = last_rounds(context, 0, inf, estimate_tokens) if self.turn else len(context)
        self.messages = context[:end]

    async def compact(self) -> Command | None:
        result = await self._bound.loop.compact(self)
        return self._compacted(result, None) if result else None

    def prepare(self, turn: RunningTurn | None) -> None:
        state = self.state
        self._bound = bound = self.services.agents.get(state.agent)
        self.agent = agent = bound.agent
        self.history = state.history
        if turn and "on_output" in self.services.hooks.points:
            self._screen = AnswerScreen(self.services.hooks, self.context(), agent)
        self.output_schema = bound.output_schema
        self.options, self.number = (turn.options, turn.steps) if turn else (NO_OPTIONS, 0)
        self.messages = window(state.context, agent.context_messages, agent.context_tokens)
        if state.has_holes:
            self.messages = list(paired(self.messages))

    def _check_limits(self, turn: RunningTurn) -> None:
        agent = self.agent
        if turn.steps >= (limit := turn.options.max_steps or agent.max_steps):
            raise TurnFailed(f"the turn reached its step limit of {limit}", "step_limit")
        repeats = turn.rounds.count(turn.rounds[-1]) if turn.rounds else 0
        if repeats > 1 and repeats >= (agent.max_repeats or inf):
            raise TurnFailed(f"the same tool calls gave the same results {repeats} times", "loop")
        self._check_budgets()

    def _check_budgets(self) -> None:
        if not (self.agent.budget or self.options.budget):
            return
        draft = self.draft(())  # of this step's earlier requests, which are not yet stored
        unstored = draft.usage + draft.other_usage
        for left in budgets_left(self.agent, self.state, self.turn, unstored):
            if left.tokens == 0:
                raise TurnFailed("the token budget is spent", "budget")
            if left.cost == 0:
                unpriced = (self.state.listing.usage + unstored).cost is None
                why = ", or cannot be kept because a price is unknown" if unpriced else ""
                raise TurnFailed(f"the cost budget is spent{why}", "budget")

    # What the loop calls

    def context(self, **details: Any) -> Context[Any]:
        if self.turn and self.turn.steps and "call_id" not in details:
            details.setdefault("_key", f"{self.turn.id}-{self.turn.steps}")
        return super().context(**details)

    async def instructions(self) -> str:
        text = self.agent.instructions
        if not isinstance(text, str):
            made = text(self.context())
            text = await made if inspect.isawaitable(made) else made
        if toolsets := self._bound.toolsets:
            return "\n\n".join(filter(None, (text, *(each.instructions() for each in toolsets))))
        return text

    def tools(self) -> list[ToolSpec]:
        allowed, tools = self.options.allowed_tools, self._bound.tools_with(self.options).values()
        return [tool.spec for tool in tools if allowed is None or tool.name in allowed]

    def model(self, role: Literal["small"] | None = None) -> Model:
        selected = self.state.listing.models
        return self.services.agents.model_for(self.agent, selected, role or self.options.model)

    async def generate(
        self, model: Model, request: ModelRequest, *, stream: bool = True
    ) -> ModelReply:
        self._check_budgets()
        if "before_model" in self.services.hooks.points:
            context = self.context(_key=self.new_key())
            verdict = await self.services.hooks.before_model(request, context)
            if isinstance(verdict, Deny):
                raise TurnFailed(f"the request was denied: {verdict.reason}", "denied")
            request = verdict
        if isinstance(model, Fallback):
            last_round = last_rounds(request.messages, 0, inf, estimate_tokens)
            can_shrink = self.agent.auto_compact and last_round > opening(request.messages)
            ask = partial(self._ask_one_choice, request, stream)
            return await self.requester.fall_back(model, ask, can_shrink)
        return await self._ask(model, request, self._new_meter(model, request, stream))

    def _new_meter(self, model: Model, request: ModelRequest, stream: bool) -> Meter:
        show = self._show if stream else None
        meter = Meter(self.services.agents, model, request.messages, show, self._check_budgets)
        self._meters += (meter,)
        return meter

    async def _ask(
        self, model: Model, request: ModelRequest, meter: Meter, has_next: bool | None = None
    ) -> ModelReply:
        reply = await self.requester.generate(model, request, meter, has_next)
        if self._screen and meter.show:
            return await self._screen.model_reply(reply, meter.shown().text)
        return reply

    async def _ask_one_choice(
        self, request: ModelRequest, stream: bool, model: Model, has_next: bool
    ) -> ModelReply:
        """Each model of a fallback has its own meter, and so its own name and price."""
        self._check_budgets()
        meter = self._new_meter(model, request, stream)
        try:
            return await self._ask(model, request, meter, has_next)
        except ModelError:
            if has_next and meter.has_text:
                meter.reset()
            raise

    def last_text(self) -> str:
        return self.turn.text if self.turn else ""

    def say(self, text: str) -> None:
        if not self._meters or self._meters[-1].model:
            self._meters += (Meter(self.services.agents, None, (), self._show),)
        self._meters[-1].text(text)

    async def log(self) -> RunLog:
        if self.run_log is None:
            self.run_log = StoredLog(self, "", self.say, self._take_text, self._take_draft)
            if self._screen:
                self.run_log.screen = self._screen.text
            await self.run_log.load()
        return self.run_log

    def _take_text(self) -> str:
        if not self._meters:
            return ""
        said = [meter for meter in self._meters if meter.model is None]
        self._meters = tuple(meter for meter in self._meters if meter.model)
        return "".join(meter.shown().text for meter in said)

    def _take_draft(self, model: Model) -> Draft:
        models = model.models if isinstance(model, Fallback) else [model]
        taken = [meter for meter in self._meters if any(meter.model is it for it in models)]
        self._meters = tuple(meter for meter in self._meters if meter not in taken)
        for meter in taken:
            meter.close()
        return _draft_of(taken, None)

    async def _release(self, screen: AnswerScreen, reply: Reply) -> Reply:
        if self.run_log:
            await self.run_log.screened()
        reply = await screen.reply(reply)
        reasoning = "".join(part.text for part in reply.parts if isinstance(part, Reasoning))
        if (text := text_of(reply.parts)) or reasoning:
            self.show(ev.Delta(well_formed(text), well_formed(reasoning)))
        return reply

    def _show(self, data: ev.Live) -> None:
        if self._screen:
            return
        self.show(data)
        if type(data) is ev.TurnReset:  # it is one request's, but clears the others' text too
            for delta in map(Meter.shown, self._meters):
                if delta.text or delta.reasoning:
                    self.show(delta)

    # What is stored

    def draft(self, parts: tuple[Part, ...] | None = None) -> Draft:
        """The step's usage with `parts`, or else with the text that it has streamed so far."""
        return _draft_of(self._meters, () if parts is None and self._screen else parts)

    def _replied(self, reply: Reply) -> turns.FinishStep:
        limits = self.services.settings.limits
        parts = tuple(storable(reply.parts, limits))
        if ToolCall in map(type, parts):
            return turns.FinishStep(self.key, self.draft(parts))
        if self.options.choice_at(self.number) not in ("auto", "none"):
            raise TurnFailed("the turn required a tool call, and none was made", "tool_choice")
        output, correction = reply.output, reply.correction
        if output is not None:
            output = limits.json(output, "the output", limits.message_bytes)
        if correction is not None:
            correction = limits.text(correction, "the correction")
        if history := reply.history:
            data = limits.json(history.data, "the turn's history", limits.context_bytes)
            history = ev.HistorySaved(str(history.format), int(history.number), data)
        draft = self.draft(parts)
        return turns.FinishStep(self.key, draft, reply.truncated, output, correction, history)

    def _compacted(self, result: Compaction, turn_id: str | None) -> record.Compact:
        if not isinstance(result, Compaction):
            raise TypeError(f"a loop returns a Reply or a Compaction, not {type(result).__name__}")
        # Any other cut would separate a call from its result, or repeat this step for ever.
        ids = [message.id for message in self.messages]
        end = ids.index(result.through) + 1 if result.through in ids else 0
        if not end or (end < len(ids) and self.messages[end].role == "tool"):
            raise ValueError("a compaction must end with the last message of a round")
        text, draft = self.services.settings.limits.text(result.summary, "a summary"), self.draft()
        parts = (*_standing_instructions(self.messages[:end]), Text(text))
        summary = Message("user", parts, model=draft.model, metadata={SUMMARY: True})
        return record.Compact(summary, result.through, draft.usage + draft.other_usage, turn_id)


def _standing_instructions(messages: Sequence[Message]) -> Sequence[Part]:
    """The opening system messages, which each summary carries word for word as its first part."""
    texts = []
    for message in messages[: opening(messages)]:
        first = message.parts[0] if message.parts else None
        if not message.is_summary:
            texts.append(message.text)
        elif isinstance(first, Text) and first.text.startswith(_STANDING):
            texts.append(first.text.removeprefix(_STANDING).rstrip("\n"))
    text = "\n\n".join(texts)
    return [Text(f"{_STANDING}{text}\n\n")] if 0 < len(text) <= _LONGEST_INSTRUCTIONS else []


def _draft_of(meters: Sequence[Meter], parts: tuple[Part, ...] | None) -> Draft:
    if parts is None:
        parts = parts_of([meter.shown() for meter in meters])
    model, usage, other = None, NO_USAGE, NO_USAGE
    for meter in meters:
        if meter.model:  # a message has the usage of the last request, which sizes the context
            other = other + usage + meter.retried if model else meter.retried
            model, usage = meter.model.name, meter.spent()
    return Draft(model, parts, usage, other)
