"""`greenroom mcp`: the state of the MCP servers, and logging in to those that need it."""

import click

from greenroom import Runtime
from greenroom.plugins.mcp import Mcp

from ..config import flags
from ..config.settings import Settings
from ..exits import FAILED, OK, CommandError
from ..ui import terminal

_options = flags.together(
    flags.setting("--mcp", metavar="FILE", multiple=True, help="An mcp.json."), flags.config
)


@click.group()
@_options
def mcp() -> None:
    """Check MCP servers, and log in to them.

    SERVER is a name in the files of --mcp, or of `mcp` in the settings.
    """


def _plugin(settings: Settings) -> Mcp:
    if not settings.mcp:
        raise CommandError("name the file of the servers with --mcp")
    return Mcp.from_file(*settings.mcp)


@flags.command("list")
@flags.together(_options, flags.workspace, flags.as_json)
async def list_servers(settings: Settings) -> int:
    """Connect to each server, and show its tools and what is amiss."""
    plugin = _plugin(settings)
    async with Runtime(":memory:", plugins=[plugin], workspace=settings.workspace):
        tools = {each.name: [tool.name for tool in each.tools()] for each in plugin.provides()}
        problems, warnings = plugin.problems, plugin.warnings
    if settings.json:
        terminal.out_json({"tools": tools, "problems": problems, "warnings": warnings})
    else:
        rows = [(name, problems.get(name) or ", ".join(tools[name]) or "none") for name in tools]
        terminal.table(rows, ("SERVER", "TOOLS"))
    return FAILED if problems else OK


@flags.command()
@click.argument("server")
@_options
async def login(settings: Settings, server: str) -> None:
    """Log in to a server in a browser, and keep its tokens."""
    await _plugin(settings).login(server)
    terminal.out(terminal.one_line(f"Logged in to {server}."))


@flags.command()
@click.argument("server")
@_options
async def logout(settings: Settings, server: str) -> None:
    """Delete a server's tokens, and revoke them."""
    was_in = await _plugin(settings).logout(server)
    said = f"Logged out of {server}." if was_in else f"There was no login for {server}."
    terminal.out(terminal.one_line(said))


for _command in (list_servers, login, logout):
    mcp.add_command(_command)
