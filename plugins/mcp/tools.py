"""A server's tools as the model sees them: their names, and which of them need approval."""

import hashlib
import re
from collections.abc import Awaitable, Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal

from msgspec import Struct

from greenroom.actors import Context, Tool, ToolOutput, Toolset, ToolSpec

Call = Callable[[str, dict[str, Any], Callable[[str], None]], Awaitable[ToolOutput]]

_LONGEST_NAME = 64
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")


class ListedTool(Struct, frozen=True):
    """A tool as its server describes it."""

    name: str
    description: str
    parameters: dict[str, Any]
    read_only: bool


class ApprovalRules(Struct, frozen=True):
    """See `approval` and `allow` of `Mcp`."""

    approval: bool | Literal["writes"]
    allow: Sequence[str]

    def is_read_only(self, listed: ListedTool) -> bool:
        return listed.read_only and self.approval is not True

    def needs_approval(self, listed: ListedTool, *names: str) -> bool:
        allowed = any(fnmatchcase(name, pattern) for name in names for pattern in self.allow)
        return bool(self.approval) and not (allowed or self.is_read_only(listed))


def safe_name(server: str, tool: str) -> str:
    """`server__tool`, with a hash where that would be unsafe, too long or ambiguous.

    It depends on no other tool, so a stored call or approval means the same one after a restart.
    """
    name = f"{server}__{tool}"
    if len(name) <= _LONGEST_NAME and not _UNSAFE.search(name) and name.index("__") == len(server):
        return name
    digest = hashlib.sha256(ascii((server, tool)).encode()).hexdigest()[:8]
    readable = _UNSAFE.sub("_", f"{server[:24]}__{tool}")
    return f"{readable[: _LONGEST_NAME - len(digest) - 1]}_{digest}"


class McpTool(Tool):
    interruptible = False  # a server is told of a cancellation, and is free to ignore it

    def __init__(self, server: str, listed: ListedTool, rules: ApprovalRules, call: Call) -> None:
        name = safe_name(server, listed.name)
        parameters = {"type": "object", "properties": {}, **listed.parameters}
        super().__init__(
            ToolSpec(name, listed.description, parameters),
            approval=rules.needs_approval(listed, name, f"{server}__{listed.name}"),
            idempotent=rules.is_read_only(listed),
            timeout=None,  # the connection applies the timeout, so that it notices a hang
        )
        self.listed = listed
        self._call = call

    async def run(self, arguments: Any, context: Context[Any]) -> ToolOutput:
        return await self._call(self.listed.name, arguments, context.progress)


class ServerTools(Toolset):
    """The tools that a server last offered. They stay while it restarts."""

    def __init__(self, name: str, rules: ApprovalRules) -> None:
        self.name = name
        self._rules = rules
        self._tools: list[McpTool] = []
        self._instructions = ""

    def __repr__(self) -> str:
        return f"<toolset {self.name}>"

    def update(self, call: Call, listing: list[ListedTool], instructions: str) -> None:
        known = {tool.listed.name: tool for tool in self._tools if tool.listed in listing}
        self._tools = [
            known.get(name) or McpTool(self.name, listed, self._rules, call)
            for name, listed in {listed.name: listed for listed in listing}.items()
        ]
        self._instructions = instructions and f"From the MCP server {self.name}:\n{instructions}"

    def clear(self) -> None:
        self._tools, self._instructions = [], ""

    def tools(self) -> Sequence[Tool]:
        return self._tools

    def instructions(self) -> str:
        return self._instructions
