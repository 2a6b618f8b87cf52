"""The `sessions` commands that only read, and so work while another process writes."""

import sys
from contextlib import aclosing
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, get_args

import click
from msgspec.structs import replace

from greenroom import Approval, Page, Question, Session, Status
from greenroom.actors.values.records import State

from ..config import flags
from ..config.settings import Settings
from ..exits import CommandError
from ..hosting import hosts
from ..hosting.channel import GetLiveWaits
from ..hosting.guest import ask_holder
from ..ui import display, terminal
from ..ui.transcript import Transcript

session_argument = click.argument("prefix", metavar="SESSION")
_limit = click.option(
    "--limit", "-n", metavar="N", type=click.IntRange(1, 100_000), default=50, help="[default: 50]"
)


@flags.command("list")
@click.option("--archived", is_flag=True, help="Only the archived ones.")
@click.option("--all", "both", is_flag=True, help="The archived ones too.")
@click.option("--parent", metavar="SESSION", help="The children of this session.")
@click.option(
    "--state",
    metavar="STATE",
    type=click.Choice(get_args(State)),
    multiple=True,
    callback=lambda _, __, states: states or None,
    help=f"Only those in this state: {', '.join(get_args(State))}. Repeatable.",
)
@click.option("--agent", metavar="NAME", help="Only this agent's.")
@click.option("--tenant", metavar="NAME", help="Only this tenant's.")
@flags.pairs("--metadata", "Only those with this metadata. Repeatable.")
@_limit
@click.option("--cursor", metavar="CURSOR", help="Go on from an earlier page.")
@flags.common
async def list_sessions(
    settings: Settings, archived: bool, both: bool, parent: str | None, **query: Any
) -> None:
    """List sessions, last updated first."""
    async with hosts.reading(settings) as host:
        parent = parent and (await host.sessions.find(parent)).id
        page = await host.sessions.list(archived=None if both else archived, parent=parent, **query)
    _print_page(settings, page)


@flags.command()
@click.argument("words", nargs=-1, required=True)
@_limit
@flags.common
async def search(settings: Settings, words: tuple[str, ...], limit: int) -> None:
    """Find sessions by their text. Their messages or titles hold all the WORDS."""
    async with hosts.reading(settings) as host:
        _print_page(settings, await host.sessions.search(" ".join(words), limit=limit))


def _print_page(settings: Settings, page: Page) -> None:
    if settings.json:
        terminal.out_json({"sessions": list(page), "cursor": page.cursor})
    elif page:
        display.sessions(page)
        if page.cursor:
            terminal.note(f"There are more: add --cursor {page.cursor}")
    elif settings.store_is_missing and not settings.url:
        terminal.note(f"No sessions: there is no store at {settings.store} yet.")
    else:
        terminal.note("No sessions were found.")


@flags.command()
@session_argument
@click.option("--last", metavar="N", type=click.IntRange(min=0), help="Only the last N messages.")
@click.option("--before", metavar="MESSAGE", help="Only the messages before this one.")
@flags.common
async def show(settings: Settings, prefix: str, last: int | None, before: str | None) -> None:
    """Print a session's record, usage, todos and messages."""
    async with hosts.reading(settings) as host:
        session = await host.sessions.find(prefix)
        info, messages = await session.info(), await session.messages(last, before)
        approvals, questions = await session.approvals(), await session.questions()
        now = await _status(settings, session)
    if now.problem:
        terminal.print_error(now.problem)
    if settings.json:
        waits = {"approvals": approvals, "questions": questions, "waiting_for": now.waiting_for}
        return terminal.out_json({"session": info, "messages": messages} | waits)
    display.record(info, now.waiting_for)
    if info.todos:
        terminal.out()
        display.todos(info.todos)
    transcript = Transcript.for_terminal()
    for message in messages:
        if message.role != "tool":
            at = display.when(message.at) if message.at else ""
            transcript.notice(
                f"\n{message.id}  {at}  {terminal.one_line(message.model or '')}".rstrip()
            )
        transcript.message(message)
    requests: list[Approval | Question] = [*approvals, *questions]
    for asked in requests:
        transcript.notice(f"\n{display.id_of(asked)}  {display.request(asked)}", "yellow")
    return transcript.end_line()


@flags.command()
@session_argument
@flags.together(flags.model, flags.common)
async def status(settings: Settings, prefix: str) -> None:
    """Print a session's state, what it waits for, and its model and context size."""
    async with hosts.reading(settings, with_agents=True) as host:
        session = await host.sessions.find(prefix)
        info, now = await session.info(), await _status(settings, session, bool(settings.app))
    if settings.json:
        terminal.out_json(now)
    else:
        display.status(now, info)


async def _status(settings: Settings, session: Session, app_loaded: bool = False) -> Status:
    now = await session.status()
    if now.turn_id and not settings.url:
        live = await ask_holder(settings, GetLiveWaits(session.id))
        now = replace(now, waiting_for=live or now.waiting_for)
    if not (app_loaded or settings.url) and "no agent named" in (now.problem or ""):
        return replace(now, problem=None)  # this command just has not loaded the agent
    return now


@flags.command()
@session_argument
@click.option("--cancel", metavar="TIMER", help="Cancel this timer or schedule first.")
@flags.common
async def timers(settings: Settings, prefix: str, cancel: str | None) -> None:
    """List the messages that wait for their time, and the schedules."""
    async with hosts.editing(settings) if cancel else hosts.reading(settings) as host:
        session = await host.sessions.find(prefix)
        if cancel:
            await session.cancel_timer(cancel)
        waiting = await session.timers()
    if settings.json:
        terminal.out_json(waiting)
    elif waiting:
        display.timers(waiting)
    else:
        terminal.note("No timer is waiting.")


@flags.command()
@session_argument
@click.option(
    "--format",
    type=click.Choice(["jsonl", "markdown"]),
    help="[default: jsonl, or markdown for a .md file]",
)
@click.option("--output", "-o", metavar="FILE", help="Write this file, not standard output.")
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
@flags.common
async def export(
    settings: Settings, prefix: str, format: Any, output: str | None, force: bool
) -> None:
    """Write a session out. JSONL has every event, and Markdown the messages."""
    path = Path(output) if output and output != "-" else None
    format = format or ("markdown" if path and path.suffix in (".md", ".markdown") else "jsonl")
    if path and path.exists() and not (force and path.is_file()):
        raise CommandError(f"{path} exists; --force replaces a plain file")
    async with hosts.reading(settings) as host:
        session = await host.sessions.find(prefix)
        if path:
            try:
                await _export_to(path, session, format)
            except OSError as error:
                raise CommandError(f"cannot write {path}: {error.strerror}") from error
            return
        async with aclosing(session.export(format)) as pieces:
            async for piece in pieces:
                if sys.stdout.isatty():
                    terminal.write(sys.stdout, piece)
                else:
                    sys.stdout.buffer.write(piece.encode())
        sys.stdout.flush()


async def _export_to(path: Path, session: Session, format: Any) -> None:
    """Write the file atomically."""
    with NamedTemporaryFile(dir=path.absolute().parent, prefix=".export-", delete=False) as file:
        try:
            async with aclosing(session.export(format)) as pieces:
                async for piece in pieces:
                    file.write(piece.encode())
            file.close()
            Path(file.name).replace(path)
        finally:
            Path(file.name).unlink(missing_ok=True)


READ_COMMANDS = (list_sessions, search, show, status, timers, export)
