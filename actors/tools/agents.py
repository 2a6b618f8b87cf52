"""Agents as other agents' tools: sub-agents and handoffs."""

import re
from collections.abc import Hashable
from typing import Any

from ..ports.agent import Agent
from ..ports.model import ToolSpec
from ..ports.tools import Context, Tool
from ..values.errors import ToolError

_TASK_SCHEMA = {
    "type": "object",
    "properties": {
        "task": {"type": "string", "description": "All that the agent needs: it sees nothing else."}
    },
    "required": ["task"],
}


class AgentTool(Tool):
    """An agent as another's tool. The session runs its calls itself, each in a child session."""

    def __init__(self, agent: Agent) -> None:
        description = agent.description or f"Give a task to the agent {agent.name}."
        super().__init__(ToolSpec(agent.name, description, _TASK_SCHEMA), idempotent=True)

    def parse(self, arguments: dict[str, Any]) -> str:
        if not isinstance(task := arguments.get("task"), str) or not task.strip():
            raise ToolError("Invalid arguments: `task` must be some text")
        return task


class HandoffTool(Tool):
    """Hands the session to another agent. The call's result and the change are one commit."""

    def __init__(self, agent: Agent) -> None:
        name = re.sub(r"[^A-Za-z0-9_-]", "_", f"transfer_to_{agent.name}")[:64]
        purpose = f"Hand the conversation to the agent {agent.name}, who answers from then on."
        schema = {"type": "object", "properties": {}}
        spec = ToolSpec(name, f"{purpose} {agent.description}".strip(), schema)
        super().__init__(spec, idempotent=True)
        self.agent = agent.name

    def order_key(self, arguments: Any, context: Context[Any]) -> Hashable:
        return HandoffTool  # so that of several in one reply, the first wins
