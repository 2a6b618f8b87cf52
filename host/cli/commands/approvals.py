"""`greenroom approvals`: lists pending tool calls, answers them, and resumes their turns."""

from collections.abc import Awaitable, Callable

import click

from greenroom import Session, is_child_id

from ..config import flags
from ..config.settings import Settings
from ..exits import CommandError
from ..hosting import hosts, turn_setup
from ..hosting.follower import Follower
from ..ui import display, keyboard, terminal
from ..ui.transcript import Transcript
from .run import report

_by = click.option("--by", metavar="NAME", help="Who answered, for the record.")


@flags.command("list")
@click.argument("session", required=False)
@flags.common
async def list_approvals(settings: Settings, session: str | None) -> None:
    """List the calls that wait, oldest first: all, or those of SESSION and its sub-agents."""
    async with hosts.reading(settings) as host:
        owner = host.sessions if session is None else await host.sessions.find(session)
        waiting = await owner.approvals()
        if settings.json:
            return terminal.out_json(waiting)
        for approval in waiting:
            info = await (await host.sessions.get(approval.session_id)).info()
            place = terminal.one_line(f"session {info.hash} {info.title}", 70)
            terminal.out(f"{approval.call_id}  {place}", "bold")
            terminal.out(display.request(approval))
    return None if waiting else terminal.note("No call waits for approval.")


@flags.command()
@click.argument("call")
@click.option("--always", is_flag=True, help="Its session stops asking about this tool.")
@flags.together(_by, flags.agent, flags.common)
async def approve(settings: Settings, call: str, always: bool, by: str | None) -> int:
    """Let a call run, and carry its turn on."""
    return await _answer(settings, call, lambda root, id: root.approve(id, by, always=always))


@flags.command()
@click.argument("call")
@click.argument("reason", nargs=-1)
@flags.together(_by, flags.agent, flags.common)
async def deny(settings: Settings, call: str, reason: tuple[str, ...], by: str | None) -> int:
    """Refuse a call, and carry its turn on. The model is told REASON."""
    return await _answer(settings, call, lambda root, id: root.deny(id, " ".join(reason), by))


async def _answer(
    settings: Settings, prefix: str, give: Callable[[Session, str], Awaitable[None]]
) -> int:
    hosts.require_store(settings)
    async with hosts.running(settings) as host:
        waiting = await host.sessions.approvals(limit=100_000)
        found = [each for each in waiting if each.call_id == prefix] or [
            each for each in waiting if prefix and each.call_id.startswith(prefix)
        ]
        if len(found) != 1:
            how_many = "several waiting calls start" if found else "no waiting call starts"
            raise CommandError(f"{how_many} with {prefix!r}; see `greenroom approvals list`")
        root = await host.sessions.get(found[0].session_id)
        while is_child_id(root.id) and (parent := (await root.info()).parent):
            root = await host.sessions.get(parent)
        turn, seen = await turn_setup.wake(host, settings, root)
        await give(root, found[0].call_id)
        transcript = Transcript.for_scripts(settings.json)
        follower = Follower(host, root, transcript, keyboard.at_terminal())
        code = 0
        while turn:  # and then those that were queued behind it
            result = await follower.follow(turn, after=seen)
            code = await report(settings, root, turn, result) or code
            turn = await follower.next_turn(wait=False) if result else None
        return code


@click.group(commands=[list_approvals, approve, deny], invoke_without_command=True)
@flags.common
@click.pass_context
def approvals(context: click.Context) -> None:
    """List and answer the tool calls that wait for approval.

    CALL is an id that `list` shows, or any unique prefix of one.
    """
    if context.invoked_subcommand is None:
        context.invoke(list_approvals)
