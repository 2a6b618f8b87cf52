"""Checks a graph and its options, and finds its tools."""

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langgraph.channels import DeltaChannel
from langgraph.constants import START
from langgraph.graph import StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from greenroom.bus import InvalidArgument

from ..adapter import Adapter, Ending
from ..turn import HostedTurn
from . import wrapping
from .exchange import Inputs
from .internals import has_middleware
from .running import Graph, GraphTurn

_OWN_SETTINGS = ("thread_id", "checkpoint_id", "checkpoint_ns")


class FrameworkAdapter(Adapter):
    takes_input = True

    def __init__(self, agent: Any, options: Mapping[str, Any]) -> None:
        if isinstance(agent, StateGraph):
            raise InvalidArgument("hosted() takes a compiled graph; pass graph.compile()")
        if not isinstance(agent, Pregel):
            raise InvalidArgument(
                f"hosted() takes a compiled graph or an @entrypoint, not a {type(agent).__name__}"
            )
        self._config = _checked_config(options)
        graphs = list(_with_subgraphs(agent))
        for graph in graphs:
            _check_graph(graph, is_top=graph is agent)
        wrapping.install()
        self.name = None if agent.name == "LangGraph" else agent.name
        self.description = _description(agent)
        self._graph = copy.copy(agent)
        self._graph.channels = {name: _whole(each) for name, each in agent.channels.items()}
        self._inputs = Inputs(agent)
        bound = [node.bound for graph in graphs for node in graph.nodes.values()]
        nodes = [each for each in bound if isinstance(each, ToolNode)]
        tools = [tool for node in nodes for tool in node.tools_by_name.values()]
        self._names = {tool.name for tool in tools}
        self._wrapped = self._names - {tool.name for tool in tools if not _is_wrapped(tool)}
        self._has_no_others = _is_plain_agent(agent) and not any(map(has_middleware, nodes))

    def tool_names(self) -> tuple[Collection[str], bool]:
        return self._names, self._has_no_others

    async def run(self, turn: HostedTurn) -> Ending:
        return await GraphTurn(self._graph, self._config, self._wrapped, turn).run(self._inputs)


def _checked_config(options: Mapping[str, Any]) -> Any:
    for name in options:
        if name != "config":
            hint = "; use deps=" if name == "context" else ""
            raise InvalidArgument(
                f"a hosted graph takes only the option 'config', not {name!r}{hint}"
            )
    config = options.get("config") or {}
    if not (isinstance(config, Mapping) and isinstance(config.get("configurable", {}), Mapping)):
        raise InvalidArgument(f"the option 'config' is a RunnableConfig, not {config!r:.80}")
    known = RunnableConfig.__annotations__
    settings = {name: value for name, value in config.items() if name not in known}
    settings |= config.get("configurable", {})
    for name in (*settings, *config):
        if name in (*_OWN_SETTINGS, "run_id") or name.startswith("__pregel"):
            raise InvalidArgument(f"config of a hosted graph cannot set {name!r}; each turn does")
    return {name: config[name] for name in config if name in known} | {"configurable": settings}


def _with_subgraphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    yield from (each for _, each in graph.get_subgraphs(recurse=True) if isinstance(each, Pregel))


def _check_graph(graph: Graph, is_top: bool) -> None:
    if graph.interrupt_after_nodes:
        raise InvalidArgument(
            "a hosted graph cannot have interrupt_after; use interrupt_before, or call interrupt()"
        )
    if graph.interrupt_before_nodes and not is_top:
        raise InvalidArgument("a hosted subgraph cannot have interrupt_before; call interrupt()")
    for name, channel in graph.channels.items():
        kind = type(channel).__name__
        if kind == "TranscriptChannel" or (isinstance(channel, DeltaChannel) and not is_top):
            where = "graph" if is_top else "subgraph"
            raise InvalidArgument(f"{name!r} of a hosted {where} cannot be a {kind}; use a reducer")


def _whole(channel: Any) -> Any:
    """A `DeltaChannel` must put its whole value in a checkpoint, as older ones are not kept."""
    if isinstance(channel, DeltaChannel):
        channel = channel.copy()
        channel.snapshot_frequency = 1
    return channel


def _description(graph: Graph) -> str:
    described = (graph.config or {}).get("metadata", {}).get("description")
    return str(getattr(graph, "description", None) or described or "")


def _is_wrapped(tool: BaseTool) -> bool:
    """Whether each of its calls is sure to reach the session."""
    usual = (BaseTool, StructuredTool, Tool)
    return all(
        any(getattr(type(tool), method) is getattr(kind, method) for kind in usual)
        for method in ("invoke", "ainvoke", "run", "arun")
    )


def _is_plain_agent(graph: Graph) -> bool:
    """Whether `create_agent` made it, with no node of the user's that might call a tool."""
    maker = (graph.config or {}).get("metadata", {}).get("ls_integration")
    return maker == "langchain_create_agent" and graph.nodes.keys() <= {START, "model", "tools"}
