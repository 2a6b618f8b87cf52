"""Runs a turn as one `Runner.run` on copies of the user's agents."""

from collections.abc import Collection, Mapping
from contextlib import AsyncExitStack
from copy import copy
from typing import Any

from agents import (
    Agent,
    AgentOutputSchemaBase,
    FunctionTool,
    InputGuardrailTripwireTriggered,
    Model,
    OutputGuardrailTripwireTriggered,
    RunConfig,
    Runner,
)
from agents.lifecycle import RunHooksBase

from greenroom.actors import TurnFailed
from greenroom.bus import InvalidArgument, Log

from ..adapter import Adapter, Ending
from ..turn import HostedTurn
from .copies import Copies, reachable
from .guardrails import Tripped, record_trip, stored_guardrails
from .history import History
from .models import HostedModel, HostedProvider
from .tools import check_tool

log = Log("greenroom.hosted")

_TRIPWIRES = (InputGuardrailTripwireTriggered, OutputGuardrailTripwireTriggered, Tripped)
_OPTIONS = ("error_handlers", "hooks", "max_turns", "run_config")
_OWNED = {
    "context": "give it as deps=",
    "input": "it is the text that is sent to the session",
    "starting_agent": "it is the agent that is hosted",
} | dict.fromkeys(
    ("session", "conversation_id", "previous_response_id", "auto_previous_response_id"),
    "the session keeps the history",
)


class FrameworkAdapter(Adapter):
    def __init__(self, agent: Any, options: Mapping[str, Any]) -> None:
        self._agent = agent
        self._options = dict(options)
        self._config = _run_config(self._options.pop("run_config", None))
        _check_options(options)
        agents = reachable(agent).values()
        for each in agents:
            for tool in each.tools:
                check_tool(tool, each)
        self.name, self.description = agent.name, agent.handoff_description or ""
        kind = agent.output_type
        if all(each.output_type == kind for each in agents) and not self._has_unknown_targets():
            is_schema = isinstance(kind, AgentOutputSchemaBase)
            self.output = getattr(kind, "output_type", None) if is_schema else kind

    def tool_names(self) -> tuple[Collection[str], bool]:
        agents = reachable(self._agent).values()
        names = {t.name for each in agents for t in each.tools if isinstance(t, FunctionTool)}
        more = any(
            each.mcp_servers
            or type(each).get_all_tools is not Agent.get_all_tools
            or type(each).get_mcp_tools is not Agent.get_mcp_tools
            for each in agents
        )
        return names, not (more or self._has_unknown_targets())

    def _has_unknown_targets(self) -> bool:
        return any(Copies.has_unknown_target(each) for each in reachable(self._agent).values())

    async def run(self, turn: HostedTurn) -> Ending:
        history, agents = History(turn), reachable(self._agent)
        if history.agent is not None and history.agent not in agents:
            log.warning("last agent not found", agent=history.agent, starting_at=self.name)
        async with AsyncExitStack() as connections:
            copies = Copies(turn, self._config, connections)
            first = copies.of(agents.get(history.agent or "", self._agent))
            config, given = self._hosted_config(turn), history.input()
            try:
                result = await Runner.run(
                    first, given, context=turn.deps, run_config=config, **self._options
                )
            except _TRIPWIRES as error:
                tripped = _tripped(error)
                await record_trip(tripped, turn)
                raise TurnFailed(str(tripped), "guardrail") from error
        if result.interruptions:
            names = ", ".join(str(item.name) for item in result.interruptions)
            raise TurnFailed(f"the run stopped for an approval that hosting cannot ask: {names}")
        last = copies.original(result.last_agent)
        key = next((key for key, each in agents.items() if each is last), last.name)
        entry, replaces = history.entry(key, result.to_input_list(mode="normalized"))
        return Ending(result.final_output, result, entry, replaces)

    def _hosted_config(self, turn: HostedTurn) -> RunConfig:
        """A model's name is left as a name, since the SDK chooses default settings by it."""
        config = copy(self._config)
        config.model_provider = HostedProvider(config.model_provider, turn)
        if isinstance(config.model, Model):
            config.model = HostedModel(config.model, turn)
        config.input_guardrails = stored_guardrails(config.input_guardrails, turn, "run input")
        config.output_guardrails = stored_guardrails(config.output_guardrails, turn, "run output")
        return config


def _tripped(error: Any) -> Tripped:
    if isinstance(error, Tripped):
        return error
    side = "input" if isinstance(error, InputGuardrailTripwireTriggered) else "output"
    return Tripped(side, error.guardrail_result.guardrail.get_name())


def _check_options(options: Mapping[str, Any]) -> None:
    for name in options:
        if name in _OWNED:
            raise InvalidArgument(f"options of hosted() cannot have {name!r}: {_OWNED[name]}")
        if name not in _OPTIONS:
            raise InvalidArgument(
                f"options of hosted() has {name!r}, but this agent takes: {', '.join(_OPTIONS)}"
            )
    kinds: dict[str, Any] = {"max_turns": int, "hooks": RunHooksBase, "error_handlers": Mapping}
    for name, kind in kinds.items():
        if not isinstance(value := options.get(name), kind | None):
            raise InvalidArgument(f"{name} in options of hosted() cannot be {value!r:.80}")


def _run_config(given: Any) -> RunConfig:
    try:
        config = given if isinstance(given, RunConfig) else RunConfig(**(given or {}))
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"run_config in options of hosted() is unusable: {error}") from None
    for name in ("sandbox", "session_input_callback", "session_settings"):
        if getattr(config, name) is not None:
            raise InvalidArgument(f"the run_config of a hosted agent cannot have {name!r}")
    return config
