"""`greenroom approvals`: lists pending tool calls, answers them, and resumes their turns."""

from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any

import click

from greenroom import Session

from ..config import flags
from ..config.settings import Settings
from ..hosting import hosts
from ..ui import answers, terminal
from . import waiting


def _time(_: click.Context, __: click.Parameter, text: str | None) -> datetime | None:
    try:
        return None if text is None else datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise click.BadParameter(f"write a time such as 2030-01-31T09:00, not {text!r}") from None


@flags.command("list")
@click.argument("session", required=False)
@click.option("--tenant", metavar="NAME", help="Only this tenant's.")
@click.option("--tool", metavar="NAME", help="Only the calls of this tool.")
@click.option(
    "--before", metavar="TIME", callback=_time, help="Only those requested before this time."
)
@click.option("--count", is_flag=True, help="Print only how many there are.")
@flags.common
async def list_approvals(
    settings: Settings, session: str | None, count: bool, **filters: Any
) -> None:
    """List the calls that wait, oldest first: all, or those of SESSION and its sub-agents."""
    async with hosts.reading(settings) as host:
        filters["session"] = None if session is None else (await host.sessions.find(session)).id
        total = await host.sessions.count_approvals(**filters)
        if count:
            return (
                terminal.out_json({"count": total}) if settings.json else terminal.out(str(total))
            )
        found = await host.sessions.approvals(**filters)
        await waiting.print_all(settings, host, found, "No call waits for approval.")
    if total > len(found):
        terminal.note(f"These are the oldest {len(found):,} of {total:,}.")
    return None


@flags.command()
@click.argument("call")
@click.option("--always", is_flag=True, help="Its session stops asking about this tool.")
@click.option("--arguments", metavar="JSON", help="Run it with these in place of all its own.")
@flags.together(waiting.by, flags.agent, flags.common)
async def approve(
    settings: Settings, call: str, always: bool, arguments: str | None, by: str | None
) -> int:
    """Let a call run, and carry its turn on."""
    edit = None if arguments is None else answers.arguments(arguments)
    return await _answer(
        settings, call, lambda session, id: session.approve(id, by, always=always, arguments=edit)
    )


@flags.command()
@click.argument("call")
@click.argument("reason", nargs=-1)
@flags.together(waiting.by, flags.agent, flags.common)
async def deny(settings: Settings, call: str, reason: tuple[str, ...], by: str | None) -> int:
    """Refuse a call, and carry its turn on. The model is told REASON."""
    return await _answer(settings, call, lambda session, id: session.deny(id, " ".join(reason), by))


async def _answer(
    settings: Settings, prefix: str, give: Callable[[Session, str], Awaitable[None]]
) -> int:
    async def find(host: hosts.Host) -> waiting.Delivery:
        calls = await host.sessions.approvals(limit=100_000)
        found = waiting.pick(calls, prefix, "call", "approvals")
        return found.session_id, lambda session: give(session, found.call_id)

    return await waiting.carry_on(settings, find)


@click.group(commands=[list_approvals, approve, deny], invoke_without_command=True)
@flags.common
@click.pass_context
def approvals(context: click.Context) -> None:
    """List and answer the tool calls that wait for approval.

    CALL is an id that `list` shows, or any unique prefix of one.
    """
    if context.invoked_subcommand is None:
        context.invoke(list_approvals)
