"""Finds the agents that handoffs reach, and copies them for a turn with our hooks in place."""

from contextlib import AsyncExitStack
from copy import copy
from typing import Any

from agents import Agent, Handoff, Model, RunConfig, RunContextWrapper, Tool
from agents.sandbox import SandboxAgent

from greenroom.bus import InvalidArgument

from ..turn import HostedTurn
from .guardrails import stored_guardrails
from .internals import WatchedServer, handoff_target
from .models import HostedModel
from .servers import connected
from .tools import hosted_tool


def reachable(first: Any) -> dict[str, Agent[Any]]:
    """By name. Agents that share one are numbered in the order in which they are found."""
    found: dict[str, Agent[Any]] = {}
    queue, seen = [first], {id(first)}
    for agent in queue:
        _check_agent(agent)
        key, number = agent.name, 1
        while key in found:
            key = f"{agent.name}#{(number := number + 1)}"
        found[key] = agent
        for item in agent.handoffs:
            target = handoff_target(item) if isinstance(item, Handoff) else item
            if target is not None and id(target) not in seen:
                seen.add(id(target))
                queue.append(target)
    return found


def _check_agent(agent: Any) -> None:
    if not isinstance(agent, Agent):
        kind = f"{type(agent).__module__}.{type(agent).__qualname__}"
        raise InvalidArgument(f"of the OpenAI Agents SDK, hosted() takes an Agent, not {kind}")
    if isinstance(agent, SandboxAgent):
        raise InvalidArgument(
            f"agent {agent.name!r} is a SandboxAgent, which cannot be hosted: "
            "its commands would run again in each replay"
        )


class Copies:
    """One turn's copies. Each agent is copied once, since handoffs can form cycles."""

    def __init__(self, turn: HostedTurn, config: RunConfig, connections: AsyncExitStack) -> None:
        self._turn, self._config, self._connections = turn, config, connections
        self._copies: dict[int, Agent[Any]] = {}
        self._originals: dict[int, Agent[Any]] = {}

    @staticmethod
    def has_unknown_target(agent: Agent[Any]) -> bool:
        """Whether it has a `Handoff` built by hand, which names its agent only when it is taken."""
        return any(
            isinstance(each, Handoff) and not handoff_target(each) for each in agent.handoffs
        )

    def original(self, agent: Agent[Any]) -> Agent[Any]:
        return self._originals.get(id(agent), agent)

    def of(self, agent: Agent[Any]) -> Agent[Any]:
        agent = self.original(agent)
        if known := self._copies.get(id(agent)):
            return known
        _check_agent(agent)
        # Agent.clone() validates every field again, and resets the settings of a changed model.
        twin, turn = copy(agent), self._turn
        self._copies[id(agent)], self._originals[id(twin)] = twin, agent
        if isinstance(agent.model, Model):
            twin.model = HostedModel(agent.model, turn)
        twin.input_guardrails = stored_guardrails(agent.input_guardrails, turn, "input")
        twin.output_guardrails = stored_guardrails(agent.output_guardrails, turn, "output")
        servers: list[Any] = [WatchedServer(server) for server in agent.mcp_servers]
        twin.mcp_servers = servers
        twin.handoffs = [
            self._handoff(each) if isinstance(each, Handoff) else self.of(each)
            for each in agent.handoffs
        ]

        async def get_all_tools(run_context: RunContextWrapper[Any]) -> list[Tool]:
            for server in agent.mcp_servers:
                await self._connections.enter_async_context(connected(server))
            tools = await type(twin).get_all_tools(twin, run_context)
            return [hosted_tool(tool, twin, turn, self._config) for tool in tools]

        vars(twin)["get_all_tools"] = get_all_tools
        return twin

    def _handoff(self, handoff: Handoff[Any, Any]) -> Handoff[Any, Any]:
        async def take(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            if (target := handoff_target(handoff)) is None:  # no record could give it back
                return self.of(await handoff.on_invoke_handoff(context, arguments))

            async def on_handoff() -> None:
                await handoff.on_invoke_handoff(context, arguments)

            await self._turn.step("handoff", on_handoff, handoff.tool_name)
            return self.of(target)

        twin = copy(handoff)
        twin.on_invoke_handoff = take
        return twin
