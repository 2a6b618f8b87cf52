"""`greenroom signal`: wakes a run that waits for something from outside."""

import click

from ..config import flags
from ..config.settings import Settings
from ..hosting import hosts
from ..ui import answers
from . import waiting
from .sessions_read import session_argument


@flags.command()
@session_argument
@click.argument("name")
@click.argument("value", required=False)
@click.option("--key", metavar="KEY", help="Sent twice with one key, a signal counts once.")
@flags.together(flags.agent, flags.common)
async def signal(
    settings: Settings, prefix: str, name: str, value: str | None, key: str | None
) -> int:
    """Send a signal to a session, and carry its turn on.

    VALUE is JSON, or else plain text. A signal is kept until a run waits for it. Without the
    session's --app, it is only stored.
    """
    parsed = answers.signal_value(value)

    async def find(host: hosts.Host) -> waiting.Delivery:
        found = await host.sessions.find(prefix)
        return found.id, lambda session: session.signal(name, parsed, key)

    if not (settings.url or waiting.names_an_agent(settings)):  # ours waits for no signal
        return await waiting.store(settings, find)
    return await waiting.carry_on_or_store(settings, find)
