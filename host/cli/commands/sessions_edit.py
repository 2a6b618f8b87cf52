"""The `sessions` commands that change a session. None of them lets a turn run."""

import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import click

from greenroom import Session, SessionNotFound

from ..config import flags
from ..config.settings import Settings
from ..exits import FAILED, OK, CommandError
from ..hosting import hosts, loading, turn_setup
from ..ui import display, keyboard, terminal
from .sessions_read import session_argument

_several = click.argument("prefixes", metavar="SESSION...", nargs=-1, required=True)
_new_id = click.option("--id", metavar="ID", help="The new session's id.  [default: a random one]")
_new_title = click.option("--title", metavar="TEXT", help="The new session's title.")


async def _report(settings: Settings, done: str, session: Session) -> None:
    info = await session.info()
    if settings.json:
        terminal.out_json(info)
    else:
        terminal.out(terminal.one_line(f"{done} {info.hash} ({info.id}) {info.title}"))


def _simple(name: str, done: str, help: str) -> click.Command:
    """A command that calls the session's method of the same name."""

    async def body(settings: Settings, prefixes: Sequence[str]) -> None:
        async with hosts.amending(settings) as host:
            for session in [await host.sessions.find(prefix) for prefix in prefixes]:
                await hosts.require_no_waking(host, session)
                change: Callable[[], Awaitable[None]] = getattr(session, name)
                await change()
                await _report(settings, done, session)

    body.__doc__ = help
    return flags.command(name)(_several(flags.common(body)))


@flags.command()
@session_argument
@click.argument("title", nargs=-1, required=True)
@flags.common
async def rename(settings: Settings, prefix: str, title: Sequence[str]) -> None:
    """Set a session's title."""
    async with hosts.amending(settings) as host:
        session = await host.sessions.find(prefix)
        await hosts.require_no_waking(host, session)
        await session.rename(" ".join(title))
        await _report(settings, "Renamed", session)


@flags.command()
@_several
@click.option("--yes", "-y", is_flag=True, help="Do not ask, even at a terminal.")
@flags.common
async def delete(settings: Settings, prefixes: Sequence[str], yes: bool) -> int:
    """Delete sessions and their children for good. Forks stay."""
    async with hosts.amending(settings) as host:
        found = [await (await host.sessions.find(prefix)).info() for prefix in prefixes]
        infos = list({info.id: info for info in found}.values())
        if not yes and (keys := keyboard.at_terminal()):
            display.sessions(infos)
            if not await keyboard.confirm(keys, f"Delete {display.count(len(infos), 'session')}?"):
                terminal.note("Nothing was deleted.")
                return FAILED
        for info in infos:
            with suppress(SessionNotFound):  # already deleted with its parent
                await host.sessions.delete(info.id)
            if settings.json:
                terminal.out_json({"deleted": info.id})
            else:
                terminal.out(terminal.one_line(f"Deleted {info.hash} ({info.id}) {info.title}"))
    return OK


@flags.command()
@session_argument
@click.option("--through", metavar="MESSAGE", help="End with this message's round; see `show`.")
@flags.together(_new_id, _new_title, flags.common)
async def fork(
    settings: Settings, prefix: str, through: str | None, id: str | None, title: str | None
) -> None:
    """Make a new session with this one's history."""
    async with hosts.editing(settings, plugins=loading.providers(settings)) as host:
        copy = await turn_setup.fork(await host.sessions.find(prefix), through, id, title)
        await _report(settings, "Forked as", copy)


@flags.command("import")
@click.argument("file")
@click.option("--agent", metavar="NAME", help="Its agent, among --app's.")
@flags.together(_new_id, _new_title, flags.app, flags.common)
async def import_session(settings: Settings, file: str, **details: str | None) -> None:
    """Make a session of a file.

    FILE is an export, role/content messages, OpenAI Responses items, or a Claude Code or Codex
    transcript; `-` is standard input.
    """
    content = await keyboard.all_input() if file == "-" else None
    if content is None:
        os.stat(file)  # before a store is made for it
    named = details["agent"] is not None
    async with hosts.running(settings) if named else hosts.editing(settings, create=True) as host:
        if content is None:
            session = await host.sessions.import_file(file, **details)
        else:
            session = await host.sessions.import_text(content, name="standard input", **details)
        await _report(settings, "Imported as", session)
        if not settings.json and (left_out := (await session.info()).left_out):
            kinds = ", ".join(f"{kind} ({count})" for kind, count in left_out.items())
            terminal.note(terminal.one_line(f"Left out: {kinds}"))


@flags.command()
@session_argument
@flags.together(flags.model, flags.small_model, flags.common)
async def compact(settings: Settings, prefix: str) -> None:
    """Have the model summarise a session's context. The whole history stays in the store."""
    hosts.require_store(settings)
    async with hosts.running(settings, turns=False) as host:
        session = await host.sessions.find(prefix)
        info = await session.info()
        if not settings.url and info.state in turn_setup.UNFINISHED:
            raise CommandError(
                f"session {info.hash} has an unfinished turn; go on with `greenroom chat --session "
                f"{info.hash}`, or end it with `greenroom sessions cancel {info.hash}`"
            )
        await hosts.require_no_waking(host, session)
        await turn_setup.wake(host, settings, session)
        summary = await session.compact()
    if settings.json:
        terminal.out_json({"summary": summary})
    elif summary:
        terminal.out(summary.text)
    else:
        terminal.note("There is nothing new to summarise.")


@flags.command()
@session_argument
@flags.common
async def cancel(settings: Settings, prefix: str) -> None:
    """Cancel a session's unfinished turn, and its sub-agents."""
    async with hosts.amending(settings) as host:
        session = await host.sessions.find(prefix)
        await hosts.require_no_waking(host, session, cancelling=True)
        cancelled = await session.cancel()
    if settings.json:
        terminal.out_json({"cancelled": cancelled})
    else:
        terminal.out("The turn is cancelled." if cancelled else "No turn was running.")


@flags.command()
@session_argument
@flags.pairs("--metric", "Save a metric with its state, as in score:=0.9. Repeatable.")
@flags.pairs("--metadata", "Save metadata with its state. Repeatable.")
@flags.together(flags.workspace, flags.common)
async def close(
    settings: Settings, prefix: str, metric: dict[str, object], metadata: dict[str, object]
) -> None:
    """End a session, save its state and print its summary."""
    async with hosts.editing(settings, plugins=loading.enabled(settings)) as host:
        session = await host.sessions.find(prefix)
        closing = await session.close(metrics=metric, metadata=metadata)
        if settings.json:
            return terminal.out_json(closing)
        await _report(settings, "Closed", session)
    return display.summary(closing.summary)


@flags.command()
@click.argument("prefix", metavar="[SESSION]", required=False)
@flags.common
async def restore(settings: Settings, prefix: str | None) -> None:
    """Open a closed session again. Without SESSION, the last one."""
    async with hosts.editing(settings, plugins=loading.enabled(settings)) as host:
        back = await host.sessions.restore(prefix and (await host.sessions.find(prefix)).id)
        if settings.json:
            return terminal.out_json(back)
        await _report(settings, "Restored", await host.sessions.get(back.session_id))
    counts = (("tasks", back.tasks), ("agents", back.agents), ("memories", back.memory_entries))
    terminal.table(counts)
    for warning in back.warnings:
        terminal.note(f"warning: {terminal.one_line(warning)}", "yellow")
    return None


EDIT_COMMANDS = (
    rename,
    _simple("archive", "Archived", "Make sessions read-only, and leave them out of lists."),
    _simple("unarchive", "Unarchived", "Bring archived sessions back."),
    _simple("unquarantine", "Released", "Let quarantined sessions take input again."),
    delete,
    fork,
    import_session,
    compact,
    cancel,
    close,
    restore,
)
