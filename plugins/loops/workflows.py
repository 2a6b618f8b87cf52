"""`@workflow`: an agent whose turn is the user's own async function."""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, overload

import msgspec

from greenroom.actors import (
    Agent,
    Budget,
    Loop,
    Reply,
    Step,
    Text,
    TurnFailed,
    TurnOptions,
    codec_for,
)
from greenroom.actors.events import InputAccepted
from greenroom.bus import GreenroomError, InvalidArgument, Log, failure_fields
from greenroom.bus.tenancy import qualified
from greenroom.kernel import Limits

from . import steps
from .results import AgentFailed
from .run import Run

log = Log("greenroom.workflows")

Function = Callable[[Run[Any], str], Awaitable[Any]]

_FOR_A_MODEL = ("model", "sampling", "tool_choice", "max_steps")


class WorkflowLoop(Loop):
    """The whole turn is one step, which is a run of the function."""

    has_own_tools = True

    def __init__(self, function: Function) -> None:
        self.function = function

    async def step(self, step: Step) -> Reply:
        run_log, context = await step.log(), step.context()
        text = next((each.text for each in reversed(run_log.messages) if each.role == "user"), "")
        try:
            value = await Run.execute(lambda run: self.function(run, text), context, run_log)
        except TurnFailed:
            raise
        except Exception as error:
            if isinstance(error, AgentFailed) and error.reason == "budget":
                raise TurnFailed(str(error), "budget") from error
            stored_id = qualified(context.tenant, context.session_id)
            ids = {"session_id": stored_id, "turn_id": context.turn_id}
            log.warning("workflow failed", agent=step.agent.name, **ids, **failure_fields(error))
            kind = "" if isinstance(error, GreenroomError) else f"{type(error).__name__}: "
            raise TurnFailed(f"{kind}{error}") from error
        try:
            output = self._output(step.agent, value, run_log.limits)
        except GreenroomError as error:
            raise TurnFailed(
                f"the workflow's result is unusable: {error}", "invalid_output"
            ) from None
        answer = value if isinstance(value, str) else _as_text(output)
        said = run_log.take_text()
        if answer and answer != said:
            run_log.store_text(said)
            step.say(answer)
        return Reply([Text(answer or said)] if answer or said else [], output)

    @staticmethod
    def _output(agent: Agent, value: object, limits: Limits) -> Any:
        if agent.output is None and (value is None or isinstance(value, str)):
            return None
        codec = codec_for(agent.output or Any)
        codec.load(output := limits.json(codec.dump(value), "it", limits.message_bytes))
        return output

    def check(self, agent: Agent, input: InputAccepted, busy: bool) -> None:
        if busy and input.when_busy == "steer":
            raise InvalidArgument(f"workflow {agent.name!r} cannot be steered; use signal()")
        for name in _FOR_A_MODEL:
            if getattr(input.options, name) != getattr(TurnOptions(), name):
                raise InvalidArgument(f"workflow {agent.name!r} asks no model, so takes no {name}")

    def sub_agents(self) -> Iterator[Agent]:
        """Those that the function names, by themselves or in a list or a dict."""
        for value in steps.visible_to(self.function):
            items = value.values() if type(value) is dict else value
            inner = items if type(value) in (dict, list, tuple) else [value]
            yield from (each for each in inner if isinstance(each, Agent))


def _as_text(output: Any) -> str:
    return "" if output is None else msgspec.json.encode(output).decode()


@overload
def workflow(function: Function, /) -> Agent: ...


@overload
def workflow(
    *,
    name: str | None = None,
    description: str | None = None,
    output: Any = None,
    tools: Sequence[Any] = (),
    budget: Budget | None = None,
    approval_timeout: float | None = None,
) -> Callable[[Function], Agent]: ...


def workflow(
    function: Function | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    output: Any = None,
    tools: Sequence[Any] = (),
    budget: Budget | None = None,
    approval_timeout: float | None = None,
) -> Any:
    """Make an `Agent` of `async def function(run: Run, text: str)`.

    What the function returns is the answer: text, or else the turn's `output`.

    Args:
        name: The function's, unless given. So is `description`, from its docstring.
        output: The type of `TurnResult.output`. Unless given, the function's annotated result.
        tools: Those that `run.call` finds by name, and agents that the function does not name.
        budget: A cap on what its sub-agents spend together.
        approval_timeout: Seconds after which a call that nobody has approved is denied.

    Raises:
        InvalidArgument: The function is not async, or does not take a run and a text.
    """

    def make(function: Function) -> Agent:
        own_name = name or steps.name_of(function)
        try:
            _, text = inspect.signature(function).bind("run", "text").arguments
            annotation = inspect.signature(function).parameters[text].annotation
        except (TypeError, ValueError):
            annotation = None
        takes_text = annotation in (str, "str", Any, inspect.Parameter.empty)
        if not (inspect.iscoroutinefunction(function) and takes_text):
            raise InvalidArgument(
                f"workflow {own_name!r} must be: async def f(run: Run, text: str)"
            )
        returns = steps.result_type(function) if output is None else output
        return Agent(
            name=own_name,
            description=description or inspect.getdoc(function) or "",
            output=None if output is None and returns in _TEXT else returns,
            tools=tools,
            budget=budget,
            approval_timeout=approval_timeout,
            loop=WorkflowLoop(function),
        )

    return make(function) if function else make


_TEXT = (str, str | None, type(None), Any)
