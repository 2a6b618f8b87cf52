"""Each kind of tool is run by the session, run by the provider, or refused."""

from typing import Any

from agents import (
    Agent,
    CodeInterpreterTool,
    FileSearchTool,
    FunctionTool,
    HostedMCPTool,
    ImageGenerationTool,
    ProgrammaticToolCallingTool,
    RunConfig,
    ShellTool,
    Tool,
    ToolSearchTool,
    WebSearchTool,
)

from greenroom.bus import InvalidArgument

from ..turn import HostedTurn
from .approvals import hosted_mcp_tool
from .functions import hosted_function_tool

_REMOTE = (
    CodeInterpreterTool,
    FileSearchTool,
    HostedMCPTool,
    ImageGenerationTool,
    ProgrammaticToolCallingTool,
    ToolSearchTool,
    WebSearchTool,
)


def check_tool(tool: object, agent: Agent[Any]) -> None:
    is_remote = isinstance(tool, _REMOTE) or (isinstance(tool, ShellTool) and not tool.executor)
    if is_remote or isinstance(tool, FunctionTool):
        return
    name = getattr(tool, "name", None) or getattr(tool, "__name__", "")
    raise InvalidArgument(
        f"agent {agent.name!r} has the {type(tool).__name__} {name!r}, which cannot be hosted, "
        "since a replay would run it again; make it a @function_tool"
    )


def hosted_tool(tool: Tool, agent: Agent[Any], turn: HostedTurn, config: RunConfig) -> Tool:
    if isinstance(tool, FunctionTool):
        return hosted_function_tool(tool, agent, turn, config)
    if isinstance(tool, HostedMCPTool):
        return hosted_mcp_tool(tool, turn)
    check_tool(tool, agent)
    return tool
