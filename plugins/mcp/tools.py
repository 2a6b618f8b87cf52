"""A server's tools as the model sees them: their names, and which of them need approval."""

import hashlib
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

from greenroom.actors import (
    AskingContext,
    Context,
    Message,
    Tool,
    ToolError,
    ToolOutput,
    Toolset,
    ToolSpec,
)

from .config import Server
from .prompts import Prompt

Call = Callable[[dict[str, Any], AskingContext[Any]], Awaitable[ToolOutput]]

RESOURCE_TOOLS = ("list_resources", "read_resource")

_LONGEST_NAME = 64
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")


class ListedTool(Struct, frozen=True):
    """A tool as its server describes it."""

    name: str
    description: str
    parameters: dict[str, Any]
    read_only: bool


class Offering(Struct, frozen=True):
    """What a server offers at present."""

    tools: list[ListedTool]
    instructions: str
    has_resources: bool
    left_out: dict[str, str]
    """Why each bad tool is not among `tools`, by its name."""
    untyped: list[str]
    """The tools that have a schema with no `type`."""


class Peer(Protocol):
    """A server, across its restarts."""

    server: Server

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: AskingContext[Any]
    ) -> ToolOutput: ...

    async def list_resources(self, cursor: str | None, context: AskingContext[Any]) -> str: ...

    async def read_resource(self, uri: str, context: AskingContext[Any]) -> ToolOutput: ...

    async def prompts(self) -> list[Prompt]: ...

    async def get_prompt(self, name: str, arguments: Mapping[str, str]) -> list[Message]: ...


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
    asks = True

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
        assert isinstance(context, AskingContext)
        return await self._call(arguments, context)


def _resource_tools(peer: Peer) -> list[tuple[ListedTool, Call]]:
    async def list_them(arguments: dict[str, Any], context: AskingContext[Any]) -> ToolOutput:
        cursor = None if arguments.get("cursor") is None else _text(arguments, "cursor")
        return ToolOutput(await peer.list_resources(cursor, context))

    async def read_one(arguments: dict[str, Any], context: AskingContext[Any]) -> ToolOutput:
        return await peer.read_resource(_text(arguments, "uri"), context)

    where = f"the MCP server {peer.server.name}"
    cursor = {"type": "string", "description": "The next_cursor of the last page, if any."}
    listing = ListedTool(
        "list_resources",
        f"List the resources of {where}, and the templates for the URIs of further ones.",
        {"properties": {"cursor": cursor}},
        read_only=True,
    )
    reading = ListedTool(
        "read_resource",
        f"Read a resource of {where}: a listed one, one that a result links to, or a template "
        "with its {variables} filled in.",
        {"properties": {"uri": {"type": "string"}}, "required": ["uri"]},
        read_only=True,
    )
    return [(listing, list_them), (reading, read_one)]


def _text(arguments: dict[str, Any], name: str) -> str:
    if not isinstance(value := arguments.get(name), str):
        raise ToolError(f"Invalid arguments: {name} must be a string.")
    return value


class ServerTools(Toolset):
    """The tools that a server last offered. They stay while it restarts."""

    def __init__(self, name: str, rules: ApprovalRules, plugin: object) -> None:
        self.name = name
        self.plugin = plugin
        self.peer: Peer | None = None
        """Set while the runtime runs, unless the server is turned off or its entry is wrong."""
        self._rules = rules
        self._tools: list[McpTool] = []
        self._instructions = ""

    def __repr__(self) -> str:
        return f"<toolset {self.name}>"

    def update(self, peer: Peer, offering: Offering) -> None:
        offers = peer.server.filter.offers
        found: dict[str, tuple[ListedTool, Call]] = {
            listed.name: (listed, partial(peer.call_tool, listed.name))
            for listed in offering.tools
            if offers(*self.names_of(listed.name))
        }
        taken = {listed.name for listed in offering.tools}
        for listed, call in _resource_tools(peer) if offering.has_resources else ():
            if offers(*self.names_of(listed.name)):
                name = f"mcp_{listed.name}" if listed.name in taken else listed.name
                found.setdefault(name, (replace(listed, name=name), call))
        old = {tool.listed.name: tool for tool in self._tools}
        self._tools = [
            old[name]
            if name in old and old[name].listed == listed
            else McpTool(self.name, listed, self._rules, call)
            for name, (listed, call) in found.items()
        ]
        said = offering.instructions
        self._instructions = said and f"From the MCP server {self.name}:\n{said}"

    def names_of(self, tool: str) -> tuple[str, ...]:
        """The names by which an entry may mean a tool."""
        return tool, f"{self.name}__{tool}", safe_name(self.name, tool)

    def clear(self) -> None:
        self.peer, self._tools, self._instructions = None, [], ""

    def tools(self) -> Sequence[Tool]:
        return self._tools

    def instructions(self) -> str:
        return self._instructions
