"""`greenroom subscriptions`: lists named subscriptions, and deals with their parked events."""

import click

from ..config import flags
from ..config.settings import Settings
from ..hosting import hosts
from ..ui import terminal

_name = click.argument("name")
_session = click.option("--session", metavar="SESSION", help="Only this session's.")


@flags.command("list")
@flags.common
async def list_subscriptions(settings: Settings) -> None:
    """List each subscription's lag, held sessions and parked events."""
    async with hosts.reading(settings) as host:
        found = await host.bus.named()
    if settings.json:
        for each in found:
            terminal.out_json(each)
    elif found:
        rows = ((each.name, each.pattern, each.lag, each.held, each.parked) for each in found)
        terminal.table(rows, ("NAME", "PATTERN", "LAG", "HELD", "PARKED"))
    else:
        terminal.note("There is no named subscription.")


@flags.command()
@click.option("--limit", metavar="N", type=click.IntRange(min=1), default=1000, show_default=True)
@flags.together(_name, _session, flags.common)
async def parked(settings: Settings, name: str, session: str | None, limit: int) -> None:
    """List the parked events, oldest first."""
    async with hosts.reading(settings) as host:
        found = await host.bus.parked(name, session_id=await _id(host, session), limit=limit)
    if settings.json:
        for each in found:
            terminal.out_json(each)
    elif found:
        rows = (
            (each.session_id, each.seq, each.topic, each.attempts, each.error) for each in found
        )
        terminal.table(rows, ("SESSION", "SEQ", "TOPIC", "ATTEMPTS", "ERROR"))
    else:
        terminal.note("No event is parked.")


@flags.command()
@flags.together(_name, _session, flags.common)
async def retry(settings: Settings, name: str, session: str | None) -> None:
    """Offer the parked events again, now or to the next consumer."""
    async with hosts.editing(settings) as host:
        count = await host.bus.retry(name, session_id=await _id(host, session))
    _print_count(settings, "retried", count)


@flags.command()
@flags.together(_name, _session, flags.common)
async def discard(settings: Settings, name: str, session: str | None) -> None:
    """Give up on the parked events. They stay in their sessions."""
    async with hosts.editing(settings) as host:
        count = await host.bus.discard(name, session_id=await _id(host, session))
    _print_count(settings, "discarded", count)


@flags.command()
@flags.together(_name, flags.common)
async def drop(settings: Settings, name: str) -> None:
    """Forget a subscription, with its place and its parked events."""
    async with hosts.editing(settings) as host:
        await host.bus.drop(name)


async def _id(host: hosts.Host, prefix: str | None) -> str | None:
    return None if prefix is None else (await host.sessions.find(prefix)).id


def _print_count(settings: Settings, verb: str, count: int) -> None:
    if settings.json:
        terminal.out_json({verb: count})
    else:
        terminal.out(f"{verb.capitalize()} {count:,} parked event{'' if count == 1 else 's'}.")


@click.group(
    commands=[list_subscriptions, parked, retry, discard, drop], invoke_without_command=True
)
@flags.common
@click.pass_context
def subscriptions(context: click.Context) -> None:
    """List named subscriptions, and retry their parked events."""
    if context.invoked_subcommand is None:
        context.invoke(list_subscriptions)
