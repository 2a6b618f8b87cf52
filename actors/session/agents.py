"""The port for finding agents, models and tools by name. A wrong name is refused at the start."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import inf
from typing import Any, cast

import pykka
from msgspec import Struct
from msgspec.structs import replace

from greenroom.bus import InvalidArgument, Log, failure_fields
from greenroom.kernel import LimitExceeded, Limits, PluginError, Registry

from ..ports.agent import Agent, Loop, Models
from ..ports.fallback import Fallback
from ..ports.model import Model, Provider
from ..ports.tools import Tool, Toolset
from ..tools.agents import AgentTool, HandoffTool
from ..tools.decorator import tool
from ..tools.methods import MethodTool, actor_tools
from ..values import ids
from ..values.errors import AgentNotFound
from ..values.messages import Price, Usage
from ..values.options import ClientTool, TurnOptions
from ..values.types import codec_for

log = Log("greenroom.session")

_MODELS_REMEMBERED = 1024
_MOST_CLIENT_TOOLS = 128


class BoundAgent(Struct, frozen=True):
    """An agent with its names resolved."""

    agent: Agent
    loop: Loop
    fixed_tools: dict[str, Tool]
    toolsets: list[Toolset]
    output_schema: dict[str, Any] | None

    def tools(self) -> dict[str, Tool]:
        if not self.toolsets:
            return self.fixed_tools
        found = {each.name: each for toolset in self.toolsets for each in toolset.tools()}
        return found | self.fixed_tools

    def tools_with(self, options: TurnOptions) -> dict[str, Tool]:
        """The tools of a turn. A client's tool never takes the place of the agent's."""
        if not (options.client_tools and self.loop.takes_client_tools):
            return self.tools()
        theirs = {each.name: self.loop.client_tool(each) for each in options.client_tools}
        return theirs | self.tools()

    def check(self, options: TurnOptions) -> None:
        """Refuse options that name a tool which the turn would not have, or add one wrongly."""
        if options.client_tools:
            self._check_client_tools(options.client_tools)
        choice, allowed = options.tool_choice, options.allowed_tools
        if (allowed is None and choice in ("auto", "none")) or self.loop.has_own_tools:
            return
        tools = self.tools_with(options)
        for name in allowed or ():
            if name not in tools:
                raise InvalidArgument(f"agent {self.agent.name!r} has no tool named {name!r}")
        offered = tools if allowed is None else allowed
        if choice not in ("auto", "none", *offered) and not (choice == "required" and offered):
            raise InvalidArgument(f"tool_choice {choice!r} needs a tool that this turn lacks")

    def _check_client_tools(self, given: Sequence[ClientTool]) -> None:
        if not self.loop.takes_client_tools:
            raise InvalidArgument(f"agent {self.agent.name!r} takes no tools from a client")
        if len(given) > _MOST_CLIENT_TOOLS:
            raise LimitExceeded(f"a client may add {_MOST_CLIENT_TOOLS} tools, not {len(given):,}")
        taken = {*self.tools()}
        for each in given:
            if self.loop.client_tool(each).name in taken:
                raise InvalidArgument(
                    f"a client cannot add the tool {each.name!r}: the name is taken"
                )
            taken.add(each.name)


class AgentRegistry:
    def __init__(
        self,
        agents: Iterable[Agent],
        registry: Registry,
        prices: Mapping[str, Price],
        limits: Limits,
        default_loop: Loop,
    ) -> None:
        if isinstance(agents, Agent):
            raise InvalidArgument("agents must be a list, even of one agent")
        for name, price in prices.items():
            if not isinstance(price, Price):
                raise InvalidArgument(f"the price of {name!r} must be a Price, not {price!r}")
        self.limits = limits
        self._default_loop = default_loop
        self._registry = registry
        self._prices = prices
        self._providers = self._by_name(Provider)
        self._plugin_tools = self._by_name(Tool)
        self._models: dict[str, Model] = {}
        self._given_models: dict[str, Model] = {}
        self._fallbacks: dict[tuple[int, ...], Model] = {}
        self._actors: dict[object, list[Tool]] = {}
        self._agents: dict[str, Agent] = {}
        for agent in agents:
            self._add(agent)
        self.default = next(iter(self._agents), "default")
        for agent in [agent for agent in self._agents.values() if agent.auto_title]:
            titler = (agent.loop or default_loop).title_agent(agent)
            self._add(replace(titler, name=ids.title_agent(agent.name)))
        self._bound = {name: self._prepare(agent) for name, agent in self._agents.items()}

    def __iter__(self) -> Iterator[BoundAgent]:
        return iter(self._bound.values())

    def find(self, name: str) -> BoundAgent | None:
        return self._bound.get(name or self.default)

    def get(self, name: str) -> BoundAgent:
        if (bound := self.find(name)) is None:
            known = ", ".join(self._bound) or "none"
            raise AgentNotFound(f"the runtime has no agent named {name!r:.80}; it has: {known}")
        return bound

    def name_of(self, agent: str | Agent) -> str:
        """A session stores only this, so an `Agent` must be the one that the name will find."""
        if not isinstance(agent, (str, Agent)):
            raise InvalidArgument(f"an agent is an Agent or its name, not {agent!r:.80}")
        known = self.get(agent.name if isinstance(agent, Agent) else agent).agent
        if isinstance(agent, Agent) and agent is not known:
            raise AgentNotFound(
                f"the runtime's agent {known.name!r} is another one; "
                "give this one a name of its own, and list it in Runtime(agents=...)"
            )
        return known.name

    def tool_for(self, caller: str, given: Tool | Agent | str) -> Tool:
        """The tool for a call that a run of the agent `caller` makes."""
        if isinstance(given, Agent):
            self.name_of(given)
            return AgentTool(given)
        found = self.get(caller).tools().get(given) if isinstance(given, str) else given
        if found is None:
            raise InvalidArgument(f"agent {caller!r} has no tool named {given!r}")
        if isinstance(found, MethodTool) and found.worker is None:
            raise InvalidArgument(
                f"{found!r} is a method; list its class in tools, and call its name"
            )
        return found

    def model(self, name: Models) -> Model:
        if not isinstance(name, str):
            return self._fallback(name) if isinstance(name, (list, tuple)) else cast(Model, name)
        if (model := self._given_models.get(name) or self._models.get(name)) is None:
            prefix, _, rest = name.partition(":")
            if prefix not in self._providers:
                raise InvalidArgument(
                    f"unknown model {name!r:.80}; write provider:model, "
                    f"with one of these providers: {', '.join(self._providers)}"
                )
            if len(self._models) >= _MODELS_REMEMBERED:
                self._models.clear()
            model = self._models[name] = self._providers[prefix].make(rest)
        return model

    def _fallback(self, names: Sequence[str | Model]) -> Model:
        """Agents with the same list share what it has learnt of its models."""
        models = [self.model(name) for name in names]
        if (key := tuple(map(id, models))) not in self._fallbacks:
            self._fallbacks[key] = Fallback(models) if models[1:] else models[0]
        return self._fallbacks[key]

    def model_for(self, agent: Agent, selected: Mapping[str, str], wanted: str | None) -> Model:
        """The turn's choice wins over the session's, and that over the agent's."""
        large = selected.get("large") or agent.model
        if wanted == "small":
            return self.model(selected.get("small") or agent.small_model or large)
        return self.model(large if wanted in (None, "large") else wanted or large)

    def priced(self, model: Model, usage: Usage) -> Usage:
        """The application's own price wins over the provider's. A failure leaves it unknown."""
        if not (usage.prompt_tokens or usage):
            return usage
        if price := self._prices.get(model.name):
            return replace(usage, cost=price.of(usage))
        try:
            if usage.cost is None and (cost := model.price(usage)) is not None:
                if not 0 <= float(cost) < inf:
                    raise ValueError("a price is a finite number, and not negative")
                return replace(usage, cost=float(cost))
        except Exception as error:
            log.error("model has no price", model=model.name, **failure_fields(error))
        return usage

    async def has_price(self, model: Model) -> bool | None:
        return model.name in self._prices or await model.has_price()

    def _by_name(self, kind: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for plugin, thing in self._registry.each(kind):
            if found.setdefault(thing.name, thing) is not thing:
                raise PluginError(
                    f"plugin {plugin!r} provides a second {kind.__name__} named {thing.name!r}"
                )
        return found

    def _add(self, agent: Agent) -> None:
        if not isinstance(agent, Agent):
            raise InvalidArgument(f"{agent!r} is not an Agent")
        if self._agents.get(agent.name) is agent:
            return
        if agent.name in self._agents:
            raise InvalidArgument(f"two agents are named {agent.name!r}; give each its own name")
        self._agents[agent.name] = agent
        for given in filter(None, (agent.model, agent.small_model)):
            for model in given if isinstance(given, (list, tuple)) else [given]:
                made = self.model(model)
                self._given_models[model if isinstance(model, str) else made.name] = made
        for helper in (
            *agent.tools,
            *agent.handoffs,
            *(agent.loop.sub_agents() if agent.loop else ()),
        ):
            if isinstance(helper, Agent):
                self._add(helper)

    def _prepare(self, agent: Agent) -> BoundAgent:
        tools: dict[str, Tool] = {}
        toolsets: list[Toolset] = []
        handoffs = [self._handoff(each, agent) for each in agent.handoffs]
        for found in self._resolve([agent.tools, handoffs], agent):
            if isinstance(found, Toolset):
                toolsets += [] if found in toolsets else [found]
            elif tools.setdefault(found.name, found) is not found:
                raise InvalidArgument(f"agent {agent.name!r} has two tools named {found.name!r}")
        try:
            schema = None if agent.output is None else codec_for(agent.output).schema()
        except TypeError as error:
            raise InvalidArgument(f"the output of agent {agent.name!r}: {error}") from error
        return BoundAgent(agent, agent.loop or self._default_loop, tools, toolsets, schema)

    def _handoff(self, given: object, agent: Agent) -> HandoffTool:
        other = self._agents.get(given) if isinstance(given, str) else given
        if not isinstance(other, Agent) or other is agent:
            raise InvalidArgument(
                f"agent {agent.name!r} cannot hand off to {given!r:.80}, which is not "
                "another agent of the runtime"
            )
        return HandoffTool(other)

    def _resolve(self, given: object, agent: Agent) -> Iterator[Tool | Toolset]:
        match given:
            case MethodTool(worker=None):
                raise InvalidArgument(f"{given!r} is a method; give the agent its actor class")
            case Tool() | Toolset():
                yield given
            case Agent():
                yield AgentTool(given)
            case str():
                yield from self._resolve(self._named(given, agent), agent)
            case Sequence():
                for each in given:
                    yield from self._resolve(each, agent)
            case type() if issubclass(given, pykka.Actor):
                yield from self._actors.setdefault(given, actor_tools(given))
            case pykka.ActorRef():
                yield from self._actors.setdefault(given, actor_tools(given))
            case _ if callable(given):
                yield tool(given)
            case _:
                raise InvalidArgument(f"agent {agent.name!r} cannot use {given!r} as a tool")

    def _named(self, name: str, agent: Agent) -> object:
        provided = self._registry.provided
        if name in self._plugin_tools:
            return self._plugin_tools[name]
        if name == "*" or name in provided:
            things = (
                each for plugin in provided if name in ("*", plugin) for each in provided[plugin]
            )
            return [each for each in things if isinstance(each, (Tool, Toolset))]
        if name in self._agents:
            return self._agents[name]
        raise InvalidArgument(
            f"agent {agent.name!r} asks for {name!r}, but no plugin, tool or agent has that name"
        )
