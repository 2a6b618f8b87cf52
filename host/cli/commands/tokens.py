"""`greenroom tokens`: has a server sign a token, or change its key."""

from typing import get_args

import click

import greenroom
from greenroom.client import Client
from greenroom.client.tenant_calls import LONGEST_TOKEN_SECONDS, TOKEN_SECONDS, TokenRole

from ..config import flags
from ..config.settings import Settings
from ..exits import CommandError
from ..ui import terminal

_server = flags.together(flags.url, flags.config, flags.as_json)


@flags.command()
@click.argument("tenant")
@click.option("--role", type=click.Choice(get_args(TokenRole)), required=True)
@click.option("--session", metavar="ID", help="Limit it to the session with exactly this id.")
@click.option("--subject", metavar="NAME", help="Who holds it; stored with approvals and answers.")
@click.option(
    "--seconds",
    metavar="N",
    type=click.IntRange(1, LONGEST_TOKEN_SECONDS),
    default=TOKEN_SECONDS,
    show_default=True,
)
@_server
async def create(
    settings: Settings,
    tenant: str,
    role: TokenRole,
    session: str | None,
    subject: str | None,
    seconds: int,
) -> None:
    """Print a signed token for one tenant."""
    async with _connect(settings) as client:
        account = client.tenant(tenant)
        token = await account.token(role, session=session, subject=subject, seconds=seconds)
    if settings.json:
        terminal.out_json({"token": token})
    else:
        terminal.out(token)


@flags.command()
@click.option("--revoke", is_flag=True, help="Refuse every earlier token from now on.")
@_server
async def rotate(settings: Settings, revoke: bool) -> None:
    """Sign with a new key. The last key's tokens work until they expire."""
    async with _connect(settings) as client:
        await client.rotate_key(revoke=revoke)
    if settings.json:
        terminal.out_json({"revoked": revoke})
    else:
        terminal.out(f"There is a new key{', and earlier tokens are refused' * revoke}.")


def _connect(settings: Settings) -> Client:
    if not settings.url:
        raise CommandError("tokens are signed by `greenroom serve`; give its --url")
    return greenroom.connect(settings.url, token=settings.token)


@click.group(commands=[create, rotate])
@_server
def tokens() -> None:
    """Make tokens that are limited to a tenant, a session and a role."""
