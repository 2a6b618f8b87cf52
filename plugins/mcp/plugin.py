"""The plugin: one toolset and one supervised actor for each server."""

import asyncio
import importlib
import importlib.util
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from greenroom.bus import InvalidArgument, Log
from greenroom.kernel import Plugin, PluginError, Policy

from .config import read_entry, read_file
from .tools import ApprovalRules, ServerTools

if TYPE_CHECKING:
    from .link import Link

log = Log("greenroom.mcp")

_LONGEST_START = 100.0  # a runtime gives a plugin 120 s to start


class Mcp(Plugin):
    """Gives agents the tools of MCP servers, each named `<server>__<tool>`.

    Args:
        servers: By name, each as in `mcp.json`: a `command` with `args`, `env` and `cwd`, or a
            `url` with `headers`.
        approval: Which calls wait for approval: all, none, or with "writes" those of every tool
            that its server does not mark as read-only.
        allow: Tools that need none in any case, by name or by a pattern such as "files__*".
        timeout: Seconds that a call may take.
        start_timeout: Seconds that a server has to connect and list its tools.
        supervision: Each server's restart budget. Unless given, a program may restart five times
            in five minutes, and a URL is tried for as long as the runtime runs.
        name: The plugin's name. Use two plugins to give two agents different servers.
    """

    name = "mcp"

    def __init__(
        self,
        servers: Mapping[str, Mapping[str, Any]],
        *,
        approval: bool | Literal["writes"] = "writes",
        allow: Iterable[str] = (),
        timeout: float = 300.0,
        start_timeout: float = 30.0,
        supervision: Policy | None = None,
        name: str = "mcp",
    ) -> None:
        if importlib.util.find_spec("mcp") is None:
            raise PluginError(
                "MCP servers need the `mcp` package; install greenroom's mcp extra, "
                "or run: pip install 'mcp>=2.4,<3'"
            )
        if not (isinstance(servers, Mapping) and all(isinstance(key, str) for key in servers)):
            raise InvalidArgument("servers is a mapping by name; for a file, use Mcp.from_file")
        if not (isinstance(approval, bool) or approval == "writes"):
            raise InvalidArgument(f"approval is True, False or 'writes', not {approval!r}")
        if not (timeout > 0 and 0 < start_timeout <= _LONGEST_START):
            raise InvalidArgument(
                f"timeouts must be positive, and start_timeout at most {_LONGEST_START:g}"
            )
        rules = ApprovalRules(approval, [allow] if isinstance(allow, str) else [*allow])
        self.name = name
        self._entries = dict(servers)
        self._toolsets = {server: ServerTools(server, rules) for server in servers}
        self._timeouts = (timeout, start_timeout)
        self._supervision = supervision
        self._links: list[Link] = []
        self._refused: dict[str, str] = {}

    @classmethod
    def from_file(
        cls, path: str | os.PathLike[str], *more: str | os.PathLike[str], **options: Any
    ) -> Self:
        """The servers of one or more `mcp.json` files. For one name, the later file wins."""
        entries = {name: entry for file in (path, *more) for name, entry in read_file(file).items()}
        return cls(entries, **options)

    @property
    def problems(self) -> dict[str, str]:
        """Why a server is not connected, by its name."""
        return self._refused | {
            link.server.name: link.problem for link in self._links if link.problem
        }

    def provides(self) -> Iterable[object]:
        return self._toolsets.values()

    async def start(self, runtime: Any) -> None:
        servers, self._refused = [], {}
        for name, entry in self._entries.items():
            try:
                if server := read_entry(name, entry, runtime.workspace):
                    servers.append(server)
            except PluginError as error:
                self._refused[name] = str(error)
                log.warning("MCP server not started", server=name, problem=str(error))
        if not servers:
            return
        await asyncio.to_thread(importlib.import_module, ".link", __package__)
        from .link import Link

        self._links = [Link(each, self._toolsets[each.name], *self._timeouts) for each in servers]
        async with asyncio.TaskGroup() as starting:
            for link in self._links:
                starting.create_task(link.start(runtime, self._supervision))

    async def stop(self) -> None:
        for toolset in self._toolsets.values():
            toolset.clear()
