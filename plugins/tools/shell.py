"""The `shell` tool."""

import asyncio
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from greenroom.actors import Context, ToolError, ToolOutput, tool
from greenroom.bus import InvalidArgument
from greenroom.kernel import Plugin

from .command import CommandLimits, CommandResult, run
from .sandbox import HOME, Sandbox
from .settings import OUTPUT, Allow, allowed, check_flags, check_positive, listed
from .workspace import Workspace, as_tool_error, make_for_tenant

_INHERITED = ("PATH", "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "TZ", "USER", "LOGNAME")
_CONCURRENCY = 32
_SETUP_SECONDS = 90.0  # beyond the command's own limit


class Shell(Plugin):
    """Gives `shell`, which runs commands in a bubblewrap sandbox.

    Args:
        allow: True, or a list of names with "shell" in it, to run commands without approval.
        sandbox: False runs them with all the access of the host's user.
        network: Lets sandboxed commands use the host's network.
        readable: More files and folders for them to read, such as a toolchain.
        env: More environment variables. Of the host's, they get only the path and the locale.
        timeout: The most seconds for a command.
        memory: The most bytes for a command, with its children.
        output: The most bytes in a result. The middle of a longer one is cut.
    """

    name = "shell"

    def __init__(
        self,
        *,
        allow: Allow = False,
        sandbox: bool = True,
        network: bool = False,
        readable: Iterable[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
        timeout: float = 300.0,
        memory: int = 4 * 1024**3,
        output: int = OUTPUT,
    ) -> None:
        check_flags(sandbox=sandbox, network=network)
        check_positive(timeout=timeout, memory=memory, output=output)
        paths = [
            Path(os.path.abspath(os.path.expanduser(path))) for path in listed(readable, "readable")
        ]
        for path in paths:
            if not path.exists():
                raise InvalidArgument(f"readable names {path}, which does not exist")
        self._env = dict(env or {})
        if not all(isinstance(word, str) for pair in self._env.items() for word in pair):
            raise InvalidArgument("the names and values of env must be text")
        self._approval = not allowed(allow, self.name, "shell")
        self._limits = CommandLimits(timeout, int(memory), int(output))
        self._sandbox = Sandbox(paths, network, int(memory) // 4) if sandbox else None
        self._network = network
        self._store: Path | None = None

    def provides(self) -> Iterable[object]:
        description = (
            "Run a command in a new shell, in the workspace, with no input. "
            "Whatever it leaves in the background is killed when it ends."
        )
        if self._sandbox:
            description += " It can change only the workspace, and /tmp is emptied each time."
            description += "" if self._network else " It has no network."
        make = tool(
            name="shell",
            description=description,
            approval=self._approval,
            timeout=self._limits.seconds + _SETUP_SECONDS,
            concurrency=_CONCURRENCY,
        )
        return [make(self._shell)]

    async def start(self, runtime: Any) -> None:
        self._store = runtime.store_path

    async def _shell(
        self,
        context: Context[Any],
        command: str,
        timeout: Annotated[float, Meta(gt=0)] | None = None,
    ) -> ToolOutput:
        """Run a command.

        Args:
            timeout: Seconds after which to kill it, if that is sooner than the usual limit.
        """
        if "\0" in command:
            raise ToolError("A command cannot hold a NUL character.")
        if not command.strip():
            raise ToolError("The command is empty.")
        limit = self._limits.seconds
        limits = replace(self._limits, seconds=min(timeout or limit, limit))
        program = [shutil.which("bash", path="/usr/bin:/bin") or "/bin/sh", "-c", "--", command]
        with as_tool_error("run", "the command"), ExitStack() as held:
            prefix: list[str] = []
            descriptors: list[int] = []
            if self._sandbox:
                workspace = await asyncio.to_thread(Workspace, context, self._store)
                await asyncio.to_thread(self._sandbox.check, workspace)
                prefix, descriptors = self._sandbox.prefix(workspace, held)
            elif context.options.allowed_paths is not None:
                raise ToolError("Refused: only a sandbox can keep a command to the allowed paths.")
            else:
                await asyncio.to_thread(make_for_tenant, context)
            environment = self._environment()
            ended = await run(prefix + program, limits, context.workspace, environment, descriptors)
        return _result(command, ended)

    def _environment(self) -> dict[str, str]:
        """It is bubblewrap's own too, since a command can read that in /proc."""
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        home = HOME if self._sandbox else os.path.expanduser("~")
        return {"LANG": "C.UTF-8", "TERM": "dumb", "HOME": home} | inherited | self._env


def _result(command: str, ended: CommandResult) -> ToolOutput:
    text = ended.output and ended.output.removesuffix("\n") + "\n"
    if ended.stopped:
        text += f"[killed: {ended.stopped}; it may have partly taken effect]"
        return ToolOutput(text, commands=[command], unfinished=True)
    if not ended.status:
        return ToolOutput(ended.output or "[no output]", commands=[command])
    status = ended.status if ended.status > 0 else 128 - ended.status
    return ToolOutput(f"{text}[exit status {status}]", commands=[command], error=True)
