"""`hosted`: an `Agent` whose turn is a run of another framework's agent."""

from collections.abc import Callable, Collection, Mapping, Sequence
from difflib import get_close_matches
from importlib import import_module
from typing import Any

import msgspec

from greenroom.actors import (
    Agent,
    Budget,
    Context,
    Loop,
    Reply,
    Step,
    Text,
    Tool,
    ToolSpec,
    TurnFailed,
    TurnOptions,
    codec_for,
)
from greenroom.actors.events import HistorySaved, InputAccepted
from greenroom.bus import GreenroomError, InvalidArgument, Log, failure_fields
from greenroom.bus.tenancy import qualified

from .adapter import Adapter
from .turn import HostedTurn, Hosting

log = Log("greenroom.hosted")

_EXTRAS = {"pydantic_ai": "pydantic-ai", "agents": "openai-agents", "langgraph": "langgraph"}
"""By the framework's package. An adapter's folder is named as its extra is."""


class HostedLoop(Loop):
    """The whole turn is one step, which is a run of the framework's agent."""

    has_own_tools = True

    def __init__(
        self, adapter: Adapter, hosting: Hosting, output: Callable[[Any], Any] | None
    ) -> None:
        self._adapter = adapter
        self._hosting = hosting
        self._output = output

    async def step(self, step: Step) -> Reply:
        run_log = await step.log()
        try:
            turn = HostedTurn(step, run_log, self._hosting)
            ending = await turn.execute(self._adapter.run)
            value = self._output(ending.result) if self._output else ending.output
        except GreenroomError:
            raise
        except Exception as error:
            context = step.context()
            stored_id = qualified(context.tenant, context.session_id)
            ids = {"session_id": stored_id, "turn_id": context.turn_id}
            log.warning("agent failed", agent=step.agent.name, **ids, **failure_fields(error))
            raise TurnFailed(f"{type(error).__name__}: {error}") from error
        answer, output, limits = value or "", None, run_log.limits
        if not (value is None or isinstance(value, str)):
            try:
                dumped = codec_for(step.agent.output or Any).dump(value)
                output = limits.json(dumped, "it", limits.message_bytes)
            except GreenroomError as error:
                raise TurnFailed(f"the output is unusable: {error}", "invalid_output") from None
            answer = "" if step.last_text() else msgspec.json.encode(output).decode()
        if answer == step.last_text():
            answer = ""
        step.say(answer)
        number = 0 if ending.replaces else len(turn.saved)
        history = HistorySaved(self._hosting.format, number, ending.history)
        return Reply([Text(answer)] if answer else [], output, history=history)

    def check(self, agent: Agent, input: InputAccepted, busy: bool) -> None:
        if busy and input.when_busy == "steer":
            raise InvalidArgument(f"hosted agent {agent.name!r} cannot be steered")
        for name in ("model", "sampling", "tool_choice", "allowed_paths"):
            if getattr(input.options, name) != getattr(TurnOptions(), name):
                raise InvalidArgument(
                    f"hosted agent {agent.name!r} takes no {name}; set it in its own framework"
                )
        if (input.images or input.documents) and self._hosting.input:
            raise InvalidArgument(
                f"hosted agent {agent.name!r} has input=, so takes no images or documents"
            )
        known, complete = self._adapter.tool_names()
        for name in input.options.allowed_tools or ():
            if complete and name not in known:
                raise InvalidArgument(f"agent {agent.name!r} has no tool named {name!r}")


def framework_of(agent: object) -> str | None:
    """The extra for the framework that `agent` belongs to, if there is one."""
    packages = (kind.__module__.partition(".")[0] for kind in type(agent).__mro__)
    return next(filter(None, map(_EXTRAS.get, packages)), None)


def hosted(
    agent: object,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    approval: Sequence[str] | Mapping[str, Any] = (),
    idempotent: Sequence[str] = (),
    budget: Budget | None = None,
    approval_timeout: float | None = None,
    deps: Callable[[Context[Any]], Any] | None = None,
    input: Callable[[str], Any] | None = None,
    output: Callable[[Any], Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Agent:
    """Make an `Agent` of an agent of Pydantic AI or the OpenAI Agents SDK, or a LangGraph graph.

    Args:
        name: The agent's own unless given, or else "default".
        approval: The tools whose calls wait for approval; or for each, a function that decides.
        idempotent: The tools whose calls are made again if a crash hides their outcome.
        deps: Makes the framework's `deps` or `context` for a turn. Without it, the runtime's.
        input: For a graph: makes its input from the text that was sent.
        output: Makes the turn's answer, or its `output`, from the framework's result.
        options: Other arguments of the framework's run function, such as `max_turns`.

    Raises:
        InvalidArgument: It is no such agent, its extra is missing, or it lacks a named tool.
    """
    if (extra := framework_of(agent)) is None:
        raise InvalidArgument(
            "hosted() takes an agent of Pydantic AI or the OpenAI Agents SDK, or a compiled "
            f"LangGraph graph, not {type(agent).__module__}.{type(agent).__qualname__}"
        )
    try:
        module = import_module(f"{__package__}.{extra.replace('-', '_')}")
    except ImportError as error:
        raise InvalidArgument(
            f"hosting this agent needs the extra {extra!r}, with the versions that it names: "
            f"in greenroom's folder, run pip install '.[{extra}]' ({error})"
        ) from error
    for argument, function in {"deps": deps, "input": input, "output": output}.items():
        if not (function is None or callable(function)):
            raise InvalidArgument(f"{argument} of hosted() is a function, not {function!r:.80}")
    adapter: Adapter = module.FrameworkAdapter(agent, options or {})
    if input and not adapter.takes_input:
        raise InvalidArgument("input of hosted() is for a graph; this agent takes the text itself")
    _check_names("approval", approval, adapter)
    _check_names("idempotent", idempotent, adapter)
    rules = dict(approval) if isinstance(approval, Mapping) else dict.fromkeys(approval, True)
    for rule in rules.values():
        Tool(ToolSpec("hosted", "", {}), approval=rule)  # refuses a function of the wrong shape
    return Agent(
        name=name or adapter.name or "default",
        description=adapter.description if description is None else description,
        output=None if output else _with_schema(adapter.output),
        budget=budget,
        approval_timeout=approval_timeout,
        loop=HostedLoop(adapter, Hosting(extra, rules, frozenset(idempotent), deps, input), output),
    )


def _check_names(argument: str, names: Collection[str], adapter: Adapter) -> None:
    if not isinstance(names, Collection) or isinstance(names, str):
        raise InvalidArgument(f"{argument} of hosted() is a list of tool names, not {names!r:.80}")
    known, complete = adapter.tool_names()
    for name in names:
        if not isinstance(name, str):
            raise InvalidArgument(f"{argument} of hosted() takes tools' names, not {name!r:.80}")
        if name in known:
            continue
        if complete:
            listed = ", ".join(sorted(known)) or "none"
            raise InvalidArgument(f"{argument} names {name!r}, but the agent's tools are: {listed}")
        similar = get_close_matches(name, known, 1)
        log.warning("tool not found before the run", tool=name, named_in=argument, similar=similar)


def _with_schema(kind: Any) -> Any:
    """An output of any other type is given as plain JSON."""
    try:
        return kind if kind not in (None, str) and codec_for(kind).schema() else None
    except TypeError:
        return None
