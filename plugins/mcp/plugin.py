"""The plugin: one toolset and one supervised actor for each server."""

import asyncio
import importlib
import importlib.util
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from greenroom.actors import Message
from greenroom.bus import InvalidArgument, Log
from greenroom.kernel import Plugin, PluginError, Policy

from .config import Server, read_entry, read_file
from .prompts import Prompt
from .tools import ApprovalRules, ServerTools

if TYPE_CHECKING:
    from .link import Link

log = Log("greenroom.mcp")

_LONGEST_START = 100.0  # a runtime gives a plugin 120 s to start
_LONGEST_QUESTION = 365 * 86400.0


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
        elicitation: Whether servers may ask a person for input, as questions of the session.
        question_timeout: Seconds for which such a question stays open.
        token_folder: Where logins are kept. Unless given, `greenroom/mcp` in `$XDG_STATE_HOME`
            or in `~/.local/state`.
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
        elicitation: bool = True,
        question_timeout: float = 600.0,
        token_folder: str | os.PathLike[str] | None = None,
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
        if not isinstance(elicitation, bool):
            raise InvalidArgument(f"elicitation is True or False, not {elicitation!r}")
        if not 0 < question_timeout <= _LONGEST_QUESTION:
            raise InvalidArgument("question_timeout must be positive, and at most a year")
        state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        folder = os.path.expanduser(token_folder or os.path.join(state, "greenroom", "mcp"))
        rules = ApprovalRules(approval, [allow] if isinstance(allow, str) else [*allow])
        self.name = name
        self._entries = dict(servers)
        self._toolsets = {server: ServerTools(server, rules, self) for server in servers}
        self._timeouts = (timeout, start_timeout, question_timeout if elicitation else None)
        self._token_folder = Path(folder).absolute()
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

    @classmethod
    def of(cls, runtime: Any) -> list[Self]:
        """The plugins of this class that a runtime has, if they have any server."""
        provided = (thing for things in runtime.plugins.values() for thing in things)
        owners = (thing.plugin for thing in provided if isinstance(thing, ServerTools))
        return [*dict.fromkeys(owner for owner in owners if isinstance(owner, cls))]

    @property
    def problems(self) -> dict[str, str]:
        """Why a server is not connected, by its name; or a tool left out, by `server__tool`."""
        found = dict(self._refused)
        for link in self._links:
            name = link.server.name
            found |= {name: link.problem} if link.problem else {}
            found |= {f"{name}__{tool}": why for tool, why in link.offering.left_out.items()}
        return found

    @property
    def warnings(self) -> dict[str, list[str]]:
        """What is amiss with a server that is used all the same, such as a key with no effect."""
        return {link.server.name: [*link.warnings] for link in self._links if link.warnings}

    def provides(self) -> Iterable[ServerTools]:
        return self._toolsets.values()

    async def start(self, runtime: Any) -> None:
        servers, self._refused, self._links = [], {}, []
        for name, entry in self._entries.items():
            with self._refusing(name):
                if server := read_entry(name, entry, runtime.workspace):
                    servers.append(server)
        if not servers:
            return
        await _import_the_sdk()
        from .connection import Timeouts
        from .link import Link

        timeouts = Timeouts(*self._timeouts)
        for server in servers:
            with self._refusing(server.name):
                toolset = self._toolsets[server.name]
                self._links.append(Link(server, toolset, timeouts, self._token_folder))
        async with asyncio.TaskGroup() as starting:
            for link in self._links:
                starting.create_task(link.start(runtime, self._supervision))

    @contextmanager
    def _refusing(self, name: str) -> Iterator[None]:
        try:
            yield
        except PluginError as error:
            self._refused[name] = str(error)
            log.warning("MCP server not started", server=name, problem=str(error))

    async def stop(self) -> None:
        for toolset in self._toolsets.values():
            toolset.clear()

    # Prompts

    async def prompts(self) -> list[Prompt]:
        """The prompts of the servers that are connected. One that fails is logged, and left out."""
        found = await asyncio.gather(*map(_prompts_of, self._toolsets.values()))
        return [prompt for prompts in found for prompt in prompts]

    async def get_prompt(
        self, server: str, name: str, arguments: Mapping[str, str] | None = None
    ) -> list[Message]:
        """A prompt's messages, with its arguments filled in by the server.

        Raises:
            InvalidArgument: There is no such server or prompt, or the arguments do not fit.
            PluginError: The server is not running, or failed.
        """
        self._require(server)
        if (peer := self._toolsets[server].peer) is None:
            why = self._refused.get(server, "it is turned off, or its runtime is not running")
            raise PluginError(f"the MCP server {server!r} is not started: {why}")
        return await peer.get_prompt(name, arguments or {})

    # Logins

    async def login(
        self,
        server: str,
        *,
        open_url: Callable[[str], Awaitable[object]] | None = None,
        timeout: float = 300.0,
    ) -> None:
        """Have a person log in to a server in a browser, and keep the tokens. It needs no runtime.

        Args:
            open_url: Gets the URL to visit, which is on loopback. Unless given, the system's
                browser is opened, and the address of the login page is printed to stderr.
            timeout: Seconds that the person has.

        Raises:
            InvalidArgument: There is no such server.
            PluginError: It has no login, or the login was refused or not finished in time.
        """
        await _import_the_sdk()
        from . import oauth

        with self._naming(server, "log in to") as found:
            await oauth.login(found, self._token_folder, open_url, timeout)

    async def logout(self, server: str) -> bool:
        """Delete a server's tokens, and revoke them if it can be done. False if there were none."""
        await _import_the_sdk()
        from . import oauth

        with self._naming(server, "log out of") as found:
            return await oauth.logout(found, self._token_folder)

    @contextmanager
    def _naming(self, name: str, doing: str) -> Iterator[Server]:
        self._require(name)
        try:
            if (server := read_entry(name, self._entries[name], Path.cwd())) is None:
                raise PluginError("it is turned off")
            yield server
        except PluginError as error:
            raise PluginError(f"cannot {doing} the MCP server {name!r}: {error}") from None

    def _require(self, server: str) -> None:
        if server not in self._entries:
            known = ", ".join(self._entries) or "none"
            raise InvalidArgument(f"there is no MCP server {server!r}; there are: {known}")


async def _prompts_of(toolset: ServerTools) -> list[Prompt]:
    try:
        return await toolset.peer.prompts() if toolset.peer else []
    except PluginError as error:
        log.warning("MCP prompts not listed", server=toolset.name, problem=str(error))
        return []


async def _import_the_sdk() -> None:
    """It takes a second, so it is done only when needed, and off the event loop."""
    await asyncio.to_thread(importlib.import_module, ".link", __package__)
