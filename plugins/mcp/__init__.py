"""Tools, resources and prompts from MCP servers. It needs the `mcp` extra."""

from .plugin import Mcp
from .prompts import Prompt, PromptArgument

__all__ = ["Mcp", "Prompt", "PromptArgument"]
