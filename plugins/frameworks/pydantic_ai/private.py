"""All that we read of Pydantic AI that is not public. A contract test covers each function."""

from typing import Any

from pydantic_ai.agent import WrapperAgent


def is_threaded(tool: Any) -> bool:
    """Whether this `ToolsetTool` is a plain function, which the framework runs on a thread."""
    while source := getattr(tool, "source_tool", None):
        tool = source
    return not getattr(tool, "is_async", True)


def has_output_validators(agent: Any) -> bool:
    while isinstance(agent, WrapperAgent):
        agent = agent.wrapped
    return bool(getattr(agent, "_output_validators", True))
