"""`HostedTurn`: what an adapter is given, to make a framework's requests and calls durable."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextvars import Context as Variables
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct

from greenroom.actors import Context, ModelRequest, RunLog, RunOutput, Step, TurnFailed, tracing
from greenroom.actors.events import StepError, StepFinished
from greenroom.bus import GreenroomError
from greenroom.bus.copying import isolated

from ..loops import settling
from ..loops.results import unstorable, wait_value
from ..loops.steps import digest
from ..loops.stored_errors import rebuilt, stored
from ..models.attachments import with_text_inlined
from .calls import Call, CallTool, NoResult, Returned
from .replay import LenientReplayer
from .requests import Ask, RequestModel

T = TypeVar("T")

current: ContextVar["HostedTurn | None"] = ContextVar("hosted turn", default=None)
"""Set in the framework's own code. It is None inside a request, a step or a tool."""

_CHECKPOINT = "checkpoint"
_GIVEN_UP = "given up"
_LONGEST_PROMPT = 8000


class Hosting(Struct, frozen=True):
    """The arguments of `hosted` that each turn needs."""

    format: str
    approval: Mapping[str, Any]
    idempotent: Collection[str]
    deps: Callable[[Context[Any]], Any] | None
    input: Callable[[str], Any] | None


class HostedTurn:
    """Use it on the event loop. A thread goes through a `WaitingThread`.

    A request, step or call has an identity that is the same in each replay. Once it has succeeded,
    it gives its stored result. One that has failed can be made again, as a new attempt.
    """

    def __init__(self, step: Step, log: RunLog, hosting: Hosting) -> None:
        self.context = step.context()
        self.deps = hosting.deps(self.context) if hosting.deps else self.context.deps
        self.make_input = hosting.input
        *earlier, self.input = log.messages
        while earlier and self.input.role != "user":  # the turn began with another agent
            self.input = earlier.pop()
        ids, history = [message.id for message in earlier], step.history
        if history and not (history.format == hosting.format and history.through in ids):
            history = None
        self.saved = history.entries if history else ()
        """The `Ending.history` of each earlier turn. Do not change them."""
        self.input = with_text_inlined(self.input)
        unsaved = earlier[ids.index(history.through) + 1 :] if history else earlier
        self.unsaved = [*map(with_text_inlined, unsaved)]
        """The messages between those and `input`: added, imported, or of turns that failed."""
        self.loop = asyncio.get_running_loop()
        self._step, self._log, self._hosting = step, log, hosting
        self._replayer = LenientReplayer(log)
        self._round = self._indexed = 0
        self._counts: Counter[str] = Counter()
        self._succeeded: dict[str, str] = {}
        self._failure: TurnFailed | None = None
        self._main: asyncio.Task[Any] | None = None
        self._requests = 0
        self._began = self.loop.time()

    async def execute(self, run: Callable[["HostedTurn"], Awaitable[T]]) -> T:
        async def main() -> T:
            current.set(self)
            self._main = asyncio.current_task()
            return await run(self)

        try:
            value = await self._replayer.run(main)
        except Exception:
            if not self._failure:
                raise
        if self._failure:
            raise self._failure
        return value

    def fail(self, failure: TurnFailed) -> None:
        """End the turn. It cancels the run, since a framework may catch what is raised in it."""
        self._failure = self._failure or failure
        if self._main:
            self._main.cancel()

    # Checkpoints

    def checkpoints(self) -> list[Any]:
        """What `checkpoint` has stored in this turn, oldest first. Do not change the values."""
        return [each.value for each in self._log.records if each.step.name == _CHECKPOINT]

    async def checkpoint(self, name: str, value: Any) -> None:
        """Store JSON under a name that is new in this turn, and wait until it is synced."""
        key, limits = f"{_CHECKPOINT}:{name}", self._log.limits
        value = limits.json(value, "a checkpoint", limits.context_bytes)
        start = partial(self._log.finish, key, _CHECKPOINT, value)
        await self._replayer.perform(key, _CHECKPOINT, start, lambda record: None)

    def start_round(self, number: int) -> None:
        """Say that the framework starts again from a checkpoint, after `number` pauses."""
        self._round = number
        self._counts.clear()

    # Steps

    async def request(self, model: str, url: str, ask: Ask, scope: str = "") -> Any:
        """Return the stored reply, or ask for it. What `ask` raises is stored and raised too.

        Args:
            model: `provider:model`.
            url: The server's, by which the price is found.
            scope: As in `Call`.
        """
        metered = RequestModel(model, url, ask, ModelRequest("", self._step.messages))

        async def work() -> Any:
            self._requests += 1
            try:
                self._check_steps()
                await self._step.generate(metered, metered.request)
            except TurnFailed as failure:
                self.fail(failure)
                await self.loop.create_future()
            finally:
                self._requests -= 1
            return metered.reply

        return await self._take("model", scope, work, metered)

    async def step(self, name: str, work: Callable[[], Awaitable[Any]], scope: str = "") -> Any:
        """Return the stored JSON result of `work`, or run it. It is for a guardrail, say."""
        return await self._take(f"step {name}", scope, partial(tracing.step, name, work), None)

    def _check_steps(self) -> None:
        if limit := self._step.options.max_steps:
            made = sum(record.step.name == "model" for record in self._log.records)
            if made + self._requests > limit:
                raise TurnFailed(f"the turn reached its step limit of {limit}", "step_limit")

    async def _take(
        self, name: str, scope: str, work: Callable[[], Awaitable[Any]], model: RequestModel | None
    ) -> Any:
        log, variables = self._log, _outside()
        stem = f"{name}:{scope}"
        key = self._attempt(f"{stem}:{self._count(stem)}", "")
        raised: list[Exception] = []

        async def run_and_store() -> None:
            value = error = None
            try:
                value = await work()
            except Exception as failure:
                raised.append(failure)
                error = stored(failure, log.limits)
            try:
                value = log.limits.json(value, f"the result of {name}", log.limits.step_bytes)
            except GreenroomError as failure:
                value, error = None, unstorable(failure)
            log.finish(key, name, value, error, model)

        def start() -> asyncio.Task[None] | None:
            if not log.begin(key):
                return None
            return self.loop.create_task(run_and_store(), context=variables)

        if given_up := self._replayer.record(f"{key}/{_GIVEN_UP}"):
            await asyncio.sleep(2 * given_up.value + 1)  # for the same timeout or race to cancel it
        try:
            record = await self._replayer.perform(key, name, start, _itself)
        except asyncio.CancelledError:
            if not (self._replayer.closed or self._failure):  # the agent's own code gave it up
                if model:
                    model.give_up()
                seconds = self.loop.time() - self._began
                log.finish(f"{key}/{_GIVEN_UP}", _GIVEN_UP, seconds, None, model)
            raise
        if record.error:
            raise raised[0] if raised else self._exception(record.error)
        return isolated(record.value)

    async def call(self, call: Call) -> Returned | NoResult:
        """Have the session run a tool, at most once. What the body raises is stored and raised.

        A `Returned` has the stored value and `failed`, and no text.
        """
        log, name, limits = self._log, call.name, self._log.limits
        arguments = limits.json(call.arguments, f"the arguments of {name!r}", limits.message_bytes)
        # Some providers use the same ids in every reply.
        replies = self._counts[f"model:{call.scope}"]
        which = f"{replies}:{call.id}" if call.id else self._count(f"call:{call.scope}:{name}")
        checksum = digest([arguments])
        key = self._attempt(f"call:{call.scope}:{name}:{which}", checksum)
        approval = call.needs_approval or self._hosting.approval.get(name, False)
        idempotent = name in self._hosting.idempotent
        tool = CallTool(call, _outside(), limits, approval=approval, idempotent=idempotent)

        def dump(output: RunOutput) -> Any:
            value = output.value | {"arguments": checksum}
            return limits.json(value, f"the result of {name!r}", limits.step_bytes)

        start = partial(log.call, key, name, tool, arguments, dump)
        record = await self._replayer.perform(key, name, start, _itself)
        value, error = record.value, record.error
        if value is None and error and error.kind == "raised":
            raise self._exception(error)
        if value is None and error:
            return NoResult(error.kind, error.message)
        if "raised" in value:
            raise tool.raised or rebuilt(StepError("raised", value["raised"], value["details"]))
        return Returned(isolated(value["value"]), "", failed=error is not None)

    def always_asks(self, name: str) -> bool:
        """Whether `approval=` covers every call of this tool, so that one which runs has it."""
        return self._hosting.approval.get(name) is True

    async def ask(
        self, id: str, prompt: str, schema: dict[str, Any] | None = None, role: str = "approve"
    ) -> Any:
        """Ask a person. `id` is the same in each replay. Without `schema`, any JSON will do."""
        key, limits = f"ask:{id}", self._log.limits
        prompt = limits.text(prompt[:_LONGEST_PROMPT], "a question")
        start = partial(self._log.ask, key, "ask", prompt, schema or {}, role, None, None)
        answer = await self._replayer.perform(key, "ask", start, partial(wait_value, "an answer"))
        return isolated(answer)

    # Keys

    def _count(self, stem: str) -> int:
        self._counts[stem] += 1
        return self._counts[stem]

    def _attempt(self, identity: str, checksum: str) -> str:
        """The key of the next attempt, or of an earlier one that succeeded with these arguments."""
        key = f"{identity}/{self._round}.{self._count(f'attempt {identity}')}"
        if self._replayer.knows(key):
            return key
        records = self._replayer.news()
        for record in records[self._indexed :]:
            if not record.error:
                is_call = record.step.key.startswith("call:")
                stem = record.step.key.rpartition("/")[0]
                self._succeeded[stem + record.value["arguments"] if is_call else stem] = (
                    record.step.key
                )
        self._indexed = len(records)
        return self._succeeded.get(identity + checksum, key)

    def _exception(self, error: StepError) -> Exception:
        if error.kind == "raised":
            return rebuilt(error)
        self.fail(failure := TurnFailed(error.message))
        return failure


def _itself(record: StepFinished) -> StepFinished:
    return record


def _outside() -> Variables:
    """The caller's variables, such as its trace, for work that is not itself replayed."""
    variables = copy_context()
    variables.run(current.set, None)
    variables.run(settling.current.set, None)
    return variables
