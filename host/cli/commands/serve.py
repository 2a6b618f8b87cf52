"""`greenroom serve`: the HTTP API and the console."""

import os
import resource
from contextlib import nullcontext, suppress
from functools import partial

import click
from msgspec.structs import replace

from greenroom import Runtime
from greenroom.bus import Log

from ..config import flags
from ..config.settings import Settings
from ..exits import CommandError
from ..hosting import agents_md, hosts, serving, turn_setup
from ..hosting.holder import Holder
from ..ui import terminal


@flags.command()
@flags.setting("--host", metavar="ADDRESS", help="Where to listen.  [default: 127.0.0.1]")
@flags.setting(
    "--port",
    metavar="N",
    type=click.IntRange(0, 65535),
    help="0 takes a free one.  [default: 8321]",
)
@flags.setting(
    "--allow-host", "allow_hosts", metavar="NAME", multiple=True, help="Answer to this name too."
)
@flags.setting(
    "--allow-origin", "allow_origins", metavar="ORIGIN", multiple=True, help="Let its pages call."
)
@flags.setting("--webhook", metavar="URL", help="Post finished turns and requests to this URL.")
@flags.setting(
    "--webhook-topic",
    "webhook_topics",
    metavar="PATTERN",
    multiple=True,
    help="Post these instead.",
)
@flags.setting("--trace/--no-trace", help="Export spans by OTLP, as the OTEL_* variables say.")
@flags.setting("--trace-content/--no-trace-content", help="With messages, arguments and results.")
@flags.setting("--archive-after", metavar="AGE", help="Archive sessions idle for this long: 30d.")
@flags.setting("--delete-after", metavar="AGE", help="Delete sessions idle for this long: 90d.")
@click.option("--ray", metavar="ADDRESS", help="Host the sessions on this Ray cluster.")
@click.option("--shards", metavar="N", type=click.IntRange(min=1), help="With --ray.  [default: 2]")
@click.option("--standby", is_flag=True, help="Wait for the store, and take over from its server.")
@flags.together(flags.agent, flags.store, flags.config)
async def serve(settings: Settings, ray: str | None, shards: int | None, standby: bool) -> None:
    """Serve the sessions over HTTP, with a console. Every unfinished turn and timer resumes.

    The token is GREENROOM_TOKEN, or else one is made and printed in the console's link.
    A webhook is signed with GREENROOM_WEBHOOK_SECRET.
    """
    settings = replace(settings, url=None)  # it tells the other commands where this server is
    turn_setup.require_model(settings)
    if ray is None and shards is not None:
        raise CommandError("--shards needs --ray ADDRESS")
    if ray is not None and standby:
        raise CommandError("--standby cannot go with --ray, whose front ends serve side by side")
    _raise_file_limit()
    if ray is None:
        parts = serving.assemble(settings)
        if settings.store != ":memory:":
            parts["plugins"].insert(0, Holder(settings))
        runtime = Runtime(settings.store, **parts)
    else:
        runtime = _sharded(settings, ray, shards or 2)

    from greenroom import server
    from greenroom.server.logs import configure_logging

    terminal.remove_log_handler()
    configure_logging()  # before the start, which may have warnings
    if said := agents_md.read(settings)[1]:
        Log("greenroom.cli").info(said)
    async with nullcontext() if standby else hosts.ignored_by_git(runtime):
        await server.serve(
            runtime,
            host=settings.host,
            port=settings.port,
            token=settings.token,
            hosts=settings.allow_hosts,
            standby=standby,
            origins=settings.allow_origins,
            signing_keys=settings.signing_keys,
        )


def _sharded(settings: Settings, address: str, count: int) -> Runtime:
    from greenroom.shards import Shards

    absolute = replace(  # a shard has a current folder of its own
        settings,
        workspace=str(settings.working_folder),
        app_folder=os.path.abspath(settings.app_folder),
        mcp=tuple(map(os.path.abspath, settings.mcp)),
        skills=tuple(map(os.path.abspath, settings.skills)),
    )
    os.chdir(os.sep)  # Ray puts its caller's folder on the import path of every worker
    setup = partial(serving.assemble, absolute)
    return Shards(settings.store, ray=address, shards=count, setup=setup)


def _raise_file_limit() -> None:
    """Call it before the first model is made: providers size their pools by this limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 10_240):  # macOS reports no hard limit, and yet has one
        with suppress(ValueError, OSError):
            return resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return None
