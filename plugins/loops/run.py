"""`Run`: what a workflow or a durable tool can do."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from itertools import count
from random import Random
from typing import Any, Literal, ParamSpec, Self, TypeVar, overload

from msgspec.structs import asdict

from greenroom.actors import (
    Agent,
    Context,
    DurableContext,
    Message,
    RunLog,
    Tool,
    ToolOutput,
    TurnResult,
    codec_for,
    tool,
    tracing,
)
from greenroom.actors.events import StepFinished
from greenroom.bus import GreenroomError, InvalidArgument
from greenroom.bus.copying import isolated
from greenroom.bus.retry import backoff
from greenroom.kernel import check_choice

from . import steps
from .replay import Replayer
from .results import Result, Unstorable, codec_of, tool_value, unstorable, wait_value
from .stored_errors import stored

T = TypeVar("T")
P = ParamSpec("P")
Deps = TypeVar("Deps")

Later = Coroutine[Any, Any, T]
Seconds = float | timedelta
Role = Literal["chat", "approve"]

_LONGEST_WAIT = timedelta(days=100 * 365)


class Run(DurableContext[Deps], frozen=True, kw_only=True):
    """A `Context` whose calls are stored, so that its code can be run again from the start.

    Between its calls the code must do the same each time: all other input, and every effect,
    belongs in a step or a tool call. Each call that is awaited may raise `LimitExceeded`, past
    `Limits.run_steps`, and raises `CancelledError` once the run is suspended or over.
    """

    random: Random
    """Gives the same numbers in each replay. They are not secret."""
    _replayer: Replayer

    @classmethod
    async def execute(
        cls, function: Callable[[Self], Awaitable[T]], context: Context[Any], log: RunLog
    ) -> T:
        run = cls(**asdict(context), random=Random(log.id), _replayer=Replayer(log))
        return await run._replayer.run(partial(function, run))

    @overload
    def step(
        self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Later[T]: ...

    @overload
    def step(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Later[T]: ...

    def step(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Later[Any]:
        """Call a plain or async function, and store its result or its exception.

        The result comes back as the function's annotated type. The function runs again only if a
        crash or a stop hid its result. `@step` gives it retries and a timeout.

        Raises:
            InvalidArgument: The result cannot be stored, or does not fit its type.
            LimitExceeded: The result is over `Limits.step_bytes`.
        """
        if isinstance(function, Tool) or not callable(function):
            raise InvalidArgument(f"run.step takes a function, not {function!r}; try run.call")
        name, options = steps.name_of(function), steps.options_of(function)
        result = Result(self._replayer, steps.result_type(function), f"step {name!r}")
        key = self._replayer.key(name, steps.digest_of_call(function, args, kwargs, self.deps))
        work = partial(steps.call, function, args, kwargs, options.timeout)
        attempt = partial(self._attempt, name, result, work)
        return self._retry(key, attempt, options) if options.retries else attempt(key)

    def _attempt(
        self, name: str, result: Result, work: Callable[[], Awaitable[Any]], key: str
    ) -> Later[Any]:
        replayer, log = self._replayer, self._replayer.log

        async def run_and_store() -> None:
            try:
                value = await tracing.step(name, work)
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                result.cause = error
                log.finish(key, name, None, stored(error, log.limits))
                return
            try:
                log.finish(key, name, result.dump(value))
            except GreenroomError as error:
                log.finish(key, name, None, unstorable(error))

        def start() -> asyncio.Task[None] | None:
            return replayer.spawn(run_and_store) if log.begin(key) else None

        return replayer.perform(key, name, start, result.read)

    async def _retry(
        self, key: str, attempt: Callable[[str], Later[T]], options: steps.StepOptions
    ) -> T:
        """Each attempt is a record and each pause a sleep, so a crash restarts neither."""
        jitter = Random(self._replayer.log.id + key)
        for failures in range(1, options.retries + 1):
            try:
                return await attempt(key if failures == 1 else f"{key}/{failures}")
            except Unstorable:
                raise
            except options.retry_on:
                pause = backoff(failures, options.backoff, options.max_backoff, jitter)
            await self._sleep(f"{key}/{failures}/pause", timedelta(seconds=pause))
        return await attempt(f"{key}/{options.retries + 1}")

    def call(self, tool: Tool | Callable[..., Any] | str, /, **arguments: Any) -> Later[Any]:
        """Call a tool, with its hooks and approval, at most once. Returns what the tool returned.

        Args:
            tool: A tool, a function, or the name of one of the agent's tools.

        Raises:
            CallDenied: It was denied, and did not run.
            OutcomeUnknown: It started and did not finish, so it may have taken effect.
            ToolError: It failed.
        """
        given = tool if isinstance(tool, (Tool, str)) else _as_tool(tool)
        name = given if isinstance(given, str) else given.name
        kind = Any if isinstance(given, str) else given.returns
        limits, what = self._replayer.log.limits, f"the call of {name!r}"
        result = Result(self._replayer, str if kind is ToolOutput else kind, what)
        dumped = {key: codec_for(Any).dump(value) for key, value in arguments.items()}
        as_json = limits.json(dumped, f"the arguments of {what}", limits.message_bytes)
        return self._call(name, given, as_json, result, partial(tool_value, kind))

    def delegate(self, agent: Agent, task: str) -> Later[Any]:
        """Run a turn of `agent` in a child session. Returns its `output`, or else its text.

        Raises:
            ToolError: Its turn failed or was cancelled.
            AgentNotFound: The runtime does not have this agent.
        """
        if not isinstance(agent, Agent):
            raise InvalidArgument(f"run.delegate takes an Agent, not {agent!r:.80}")

        def answer_of(turn: TurnResult) -> Any:
            return turn.text if agent.output is None else turn.output

        arguments = {"task": self._replayer.log.limits.text(task, "the task")}
        result = Result(self._replayer, agent.output or str, f"agent {agent.name!r}")
        return self._call(agent.name, agent, arguments, result, answer_of)

    def _call(
        self, name: str, tool: Any, arguments: Any, result: Result, value_of: Callable[[Any], Any]
    ) -> Later[Any]:
        replayer = self._replayer
        key = replayer.key(name, steps.digest(["call", arguments]))
        start = partial(
            replayer.log.call, key, name, tool, arguments, lambda it: result.dump(value_of(it))
        )
        return replayer.perform(key, name, start, result.read)

    @overload
    def ask(
        self, prompt: str, *, timeout: Seconds | None = None, role: Role = "approve"
    ) -> Later[str]: ...

    @overload
    def ask(
        self, prompt: str, type: type[T], timeout: Seconds | None = None, role: Role = "approve"
    ) -> Later[T]: ...

    @overload
    def ask(
        self, prompt: str, type: Any, timeout: Seconds | None = None, role: Role = "approve"
    ) -> Later[Any]: ...

    def ask(
        self, prompt: str, type: Any = str, timeout: Seconds | None = None, role: Role = "approve"
    ) -> Later[Any]:
        """Ask a person, and wait for `session.answer` to give a value of this type.

        Args:
            role: Who it is for: `chat` is the person in the conversation, `approve` an operator.

        Raises:
            TimeoutError: `timeout` has passed with no answer.
        """
        check_choice("role", role, Role)
        replayer, codec, until = self._replayer, codec_of(type, "an answer"), _span(timeout)
        prompt = replayer.log.limits.text(prompt, "a question", replayer.log.limits.metadata_bytes)
        try:
            asked = (prompt, codec.schema(), role, until, codec.load)
        except TypeError as error:
            raise InvalidArgument(f"an answer cannot have this type: {error}") from None
        first = replayer.key("ask", steps.digest([prompt]))

        async def until_it_fits() -> Any:
            """A runtime that lacks this code can check an answer only against the schema."""
            key, attempts = first, count(2)
            while True:
                start = partial(replayer.log.ask, key, "ask", *asked)
                value = await replayer.perform(key, "ask", start, partial(wait_value, "an answer"))
                try:
                    return codec.load(value)
                except InvalidArgument:
                    key = f"{first}/{next(attempts)}"

        return until_it_fits()

    @overload
    def wait(self, name: str, type: type[T], timeout: Seconds | None = None) -> Later[T]: ...

    @overload
    def wait(self, name: str, type: Any = Any, timeout: Seconds | None = None) -> Later[Any]: ...

    def wait(self, name: str, type: Any = Any, timeout: Seconds | None = None) -> Later[Any]:
        """Wait for `session.signal(name, value)`, and return its value. One that came early counts.

        Raises:
            TimeoutError: `timeout` has passed with no signal.
            InvalidArgument: The signal's value does not fit `type`. That signal is used up.
        """
        replayer, what = self._replayer, f"the signal {name!r}"
        if not replayer.log.limits.text(name, "a signal's name", 1024):
            raise InvalidArgument("a signal's name cannot be empty")
        codec, until = codec_of(type, what), _span(timeout)
        key = replayer.key("wait", steps.digest([name]))

        def read(record: StepFinished) -> Any:
            value = wait_value(what, record)
            try:
                return codec.load(value)
            except InvalidArgument as error:
                raise InvalidArgument(f"{what} does not fit its type: {error}") from None

        start = partial(replayer.log.wait, key, f"wait for {name}", name, until)
        return replayer.perform(key, f"wait for {name}", start, read)

    def sleep(self, until: Seconds | datetime) -> Later[None]:
        """Wait for a span, or until a time with a zone. A restart does not begin it again."""
        if isinstance(until, datetime) and until.tzinfo is None:
            raise InvalidArgument(f"run.sleep needs a time with a zone, not {until!r}")
        end = until.astimezone(UTC) if isinstance(until, datetime) else _span(until)
        if end is None:
            raise InvalidArgument("run.sleep needs seconds, a timedelta or a datetime, not None")
        return self._sleep(self._replayer.key("sleep"), end)

    def _sleep(self, key: str, until: timedelta | datetime) -> Later[None]:
        start = partial(self._replayer.log.wait, key, "sleep", None, until)
        return self._replayer.perform(key, "sleep", start, partial(wait_value, "the sleep"))

    def say(self, text: str) -> None:
        """Stream text to those who follow the turn. A step may call it too, from any thread."""
        replayer = self._replayer
        text = replayer.log.limits.text(text, "what a run says")

        def say_if_new() -> None:
            if not (replayer.closed or replayer.replaying):
                replayer.log.say(text)

        if asyncio._get_running_loop() is replayer.loop:
            say_if_new()
        elif not replayer.closed:
            replayer.loop.call_soon_threadsafe(say_if_new)

    def messages(self) -> list[Message]:
        """The session's context as it was when the run started, oldest first."""
        return isolated([*self._replayer.log.messages])

    def now(self) -> datetime:
        """When the last step finished, or the run started. It is the same in each replay."""
        return self._replayer.now

    def changed(self, marker: str) -> bool:
        """False in a run that passed this place before the call was added to the code."""
        return self._replayer.changed(self._replayer.log.limits.text(marker, "a marker", 1024))


def _span(given: Seconds | None) -> timedelta | None:
    if isinstance(given, (int, float)) and abs(given) < _LONGEST_WAIT.total_seconds():
        return timedelta(seconds=given)
    if given is None or (isinstance(given, timedelta) and abs(given) < _LONGEST_WAIT):
        return given
    raise InvalidArgument(f"a wait is seconds or a timedelta, under 100 years; not {given!r:.80}")


@lru_cache(256)
def _as_tool(function: Callable[..., Any]) -> Tool:
    made = tool(function)
    made.group = getattr(function, "__code__", made)  # a replay makes a closure anew
    return made
