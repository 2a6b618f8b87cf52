"""The names of an agent's tools, as far as they can be known before it runs."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from pydantic_ai import Agent, toolsets
from pydantic_ai.capabilities import AbstractCapability, Hooks

_KEEP_NAMES = (toolsets.ApprovalRequiredToolset, toolsets.FilteredToolset)
_CAN_ADD_TOOLS = ("get_toolset", "get_wrapper_toolset", "for_run")


def tool_names(sets: Iterable[Any], capabilities: Iterable[Any]) -> tuple[set[str], bool]:
    """The names, and whether there can be no others."""
    names, complete = _of_all(sets)
    return names, complete and not any(map(_may_add_tools, _leaves(capabilities)))


def _of_all(sets: Iterable[Any]) -> tuple[set[str], bool]:
    found = [_of(each) for each in sets]
    return {name for names, _ in found for name in names}, all(whole for _, whole in found)


def _of(toolset: Any) -> tuple[set[str], bool]:
    if isinstance(toolset, toolsets.FunctionToolset):
        tools = toolset.tools  # `prepare` can rename a tool, and a deferred one adds a search tool
        return set(tools), not any(tool.prepare or tool.defer_loading for tool in tools.values())
    if isinstance(toolset, toolsets.ExternalToolset):
        return {each.name for each in toolset.tool_defs}, True
    if isinstance(toolset, toolsets.CombinedToolset):
        return _of_all(toolset.toolsets)
    if not isinstance(toolset, toolsets.WrapperToolset):
        return set(), False
    names, complete = _of(toolset.wrapped)
    if isinstance(toolset, toolsets.PrefixedToolset):
        return {f"{toolset.prefix}_{name}" for name in names}, complete
    if isinstance(toolset, toolsets.RenamedToolset):
        renamed = {old: new for new, old in toolset.name_map.items()}
        return {renamed.get(name, name) for name in names}, complete
    return names, complete and type(toolset) in _KEEP_NAMES


def _leaves(capabilities: Iterable[Any]) -> list[Any]:
    leaves: list[Any] = []
    for each in capabilities:
        if isinstance(each, AbstractCapability):
            each.apply(leaves.append)
        else:
            leaves.append(each)
    return leaves


def _may_add_tools(capability: Any) -> bool:
    kind = type(capability)
    if kind is Hooks or kind in _of_every_agent():
        return False
    return any(
        getattr(kind, name, None) is not getattr(AbstractCapability, name)
        for name in _CAN_ADD_TOOLS
    )


@cache
def _of_every_agent() -> set[type]:
    return set(map(type, _leaves([Agent().root_capability])))
