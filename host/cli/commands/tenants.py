"""`greenroom tenants`: a tenant's usage and quota, and deleting it."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import click
from msgspec.structs import asdict, replace

from greenroom import Quota, Usage

from ..config import flags
from ..config.settings import Settings
from ..exits import FAILED, OK, CommandError
from ..hosting import hosts
from ..ui import display, keyboard, terminal

_tenant = click.argument("tenant")
_COUNT = click.IntRange(min=0)


def _instant(text: str) -> datetime:
    """Billing periods are in UTC, so a time with no zone is too."""
    try:
        at = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a time like 2030-01-31 or 2030-01-31T09:00") from None
    return at if at.tzinfo else at.replace(tzinfo=UTC)


@flags.command()
@click.argument("names", metavar="TENANT...", nargs=-1, required=True)
@click.option("--since", metavar="TIME", type=_instant, help="UTC, unless it has a zone.")
@click.option("--until", metavar="TIME", type=_instant, help="The first moment to leave out.")
@flags.common
async def usage(
    settings: Settings, names: Sequence[str], since: datetime | None, until: datetime | None
) -> None:
    """Print what tenants were charged, for each model and in all."""
    hosts.require_store(settings)
    async with hosts.reading(settings) as host:
        spent = {name: await host.tenant(name).usage_by_model(since, until) for name in names}
    rows = []
    for name, models in spent.items():
        total = sum(models.values(), Usage())
        if settings.json:
            terminal.out_json({"tenant": name, "usage": total, "models": models})
        for model, each in (*sorted(models.items()), ("(total)", total)):
            tokens = (f"{each.prompt_tokens:,}", f"{each.completion_tokens:,}")
            rows.append((name, model or "(added)", *tokens, display.cost(each)))
    if not settings.json:
        terminal.table(rows, ("TENANT", "MODEL", "TOKENS IN", "TOKENS OUT", "COST"))


@flags.command()
@click.option("--turns-at-once", metavar="N", type=_COUNT, help="Further turns wait.")
@click.option("--turns-per-minute", metavar="N", type=_COUNT, help="Further inputs are refused.")
@click.option("--tokens", metavar="N", type=_COUNT, help="In each period.")
@click.option("--cost", metavar="USD", type=float, help="In each period.")
@click.option("--per", type=click.Choice(["day", "month", "ever"]), help="[default: month]")
@click.option("--clear", is_flag=True, help="Lift every limit that is not given here.")
@flags.together(_tenant, flags.common)
async def quota(settings: Settings, tenant: str, clear: bool, **limits: Any) -> None:
    """Print a tenant's quota, after changing any limits that are given."""
    given = {name: value for name, value in limits.items() if value is not None}
    fresh = Quota(**given)  # a mistake then creates no store
    changes = clear or bool(given)
    async with hosts.editing(settings, create=True) if changes else hosts.reading(settings) as host:
        account = host.tenant(tenant)
        now = fresh if clear else replace(await account.quota(), **given)
        if changes:
            await account.set_quota(now)
    if settings.json:
        terminal.out_json(asdict(now))
    else:
        terminal.table(
            (name.replace("_", " "), "no limit" if value is None else value)
            for name, value in asdict(now).items()
        )


@flags.command()
@click.option("--yes", "-y", is_flag=True, help="Do not ask. It is needed without a terminal.")
@flags.together(_tenant, flags.workspace, flags.common)
async def delete(settings: Settings, tenant: str, yes: bool) -> int:
    """Erase a tenant's sessions, workspace, subscriptions, quota and ledger for good."""
    if settings.url and "workspace" in settings.flags:
        raise CommandError("--workspace is for the server to set; it cannot go with --url")
    async with hosts.editing(settings) as host:
        account = host.tenant(tenant)
        if not yes:
            if not (keys := keyboard.at_terminal()):
                raise CommandError(f"this erases all of {tenant!r}, its ledger too; add --yes")
            if not await keyboard.confirm(keys, f"Erase all of {tenant}, its ledger too?"):
                terminal.note("Nothing was deleted.")
                return FAILED
        existed = bool(await account.sessions.tenants())
        await account.delete()  # even so: a delete that was cut off may have left its folder
    if settings.json:
        terminal.out_json({"deleted": tenant if existed else None})
    else:
        terminal.out(
            f"Deleted the tenant {tenant}." if existed else f"There is no tenant {tenant}."
        )
    return OK


@click.group(commands=[usage, quota, delete])
@flags.common
def tenants() -> None:
    """Read a tenant's usage, set its quota, or delete it."""
