"""`check`, `repair` and `migrate`: the commands that work on a store as a whole."""

import asyncio
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click
import msgspec

from greenroom import Runtime
from greenroom.actors import SessionView
from greenroom.kernel import journal

from ..config import flags
from ..config.settings import Settings
from ..exits import FAILED, OK, CommandError, until_terminated
from ..hosting import hosts, loading, replaying
from ..ui import display, terminal

if TYPE_CHECKING:
    from greenroom.migrate import Progress


@flags.command()
@flags.together(flags.app, flags.workspace, flags.tools, flags.local)
def check(settings: Settings) -> int:
    """Read every record of a store, and report damage. It works beside a writer.

    With --app, also replay the unfinished turns against that code, and list those that it would
    hold. No step or tool runs, and nothing is written.
    """
    hosts.require_local(settings, "check")
    if not settings.app and (given := settings.flags.keys() & {"workspace", "mcp", "skills"}):
        raise CommandError(f"--{min(given)} is for the replay, which needs --app")
    found: dict[str, Any] = {"ok": True}
    if settings.in_folder or not settings.app:
        found = msgspec.to_builtins(_examine(settings, "check", journal.check), enc_hook=str)
    if not found["ok"]:
        terminal.print_error(f"the store is damaged; run `greenroom repair{_where(settings)}`")
    if settings.app:
        replayed, held = asyncio.run(until_terminated(_replay(settings)))
        found |= {"ok": found["ok"] and not held, "replayed": replayed, "held": held}
    if settings.json:
        terminal.out_json(found)
    return OK if found["ok"] else FAILED


def _where(settings: Settings) -> str:
    given = {name: value for name, value in settings.flags.items() if name in ("store", "config")}
    return flags.to_repeat(msgspec.structs.replace(settings, flags=given))


async def _replay(settings: Settings) -> tuple[int, list[replaying.Held]]:
    async with Runtime(settings.store, read_only=True, **loading.assemble(settings)) as runtime:
        replayed, held = await replaying.check_all(runtime)
    if not settings.json:
        for each in held:
            line = f"session {each.hash} ({each.session_id}) of {each.agent}: {each.problem}"
            terminal.out(terminal.one_line(line), "red")
        turns = display.count(replayed, "unfinished turn")
        terminal.out(f"{turns}: {len(held) or 'none'} would be held")
    return replayed, held


@flags.command()
@flags.local
def repair(settings: Settings) -> int:
    """Repair a damaged store.

    Damaged files are rewritten from their valid records, and the originals are kept.
    """
    hosts.require_local(settings, "repair")
    report = _examine(settings, "repair", journal.repair)
    if settings.json:
        terminal.out_json(report)
    return OK if report.ok else FAILED


def _examine(
    settings: Settings, name: str, examine: Callable[[str, SessionView], journal.Report]
) -> journal.Report:
    if not settings.in_folder:
        raise CommandError(f"`{name}` is for a store in a folder; PostgreSQL checks its own pages")
    report = examine(settings.store, SessionView())
    if settings.json:
        return report
    for problem in report.problems:
        terminal.out(terminal.one_line(str(problem)), "red" if problem.damage else "dim")
    for done in report.repaired:
        original = f"; the original is {done.original}" if done.original else ""
        terminal.out(f"Repaired {done.file}: {done.kept:,} kept, {done.lost:,} lost{original}")
    totals = (
        f"{display.count(report.sessions, 'session')}, {display.count(report.records, 'record')}"
    )
    verdict = "repaired" if report.repaired else "no damage" if report.ok else "damaged"
    terminal.out(f"{totals}: {verdict}")
    return report


@flags.command()
@click.argument("stores", metavar="[SOURCE] TARGET", nargs=-1, required=True)
@flags.local
async def migrate(settings: Settings, stores: tuple[str, ...]) -> None:
    """Copy a store to or from PostgreSQL, and verify the copy.

    One is a folder, and the other a postgresql:// URL. SOURCE is --store unless it is given.
    """
    from greenroom.migrate import migrate

    if len(stores) > 2:
        raise CommandError("migrate takes a SOURCE and a TARGET, and no more")
    source, target = (settings.store, *stores)[-2:]
    shown: tuple[str, int] | None = None

    def show(progress: "Progress") -> None:
        nonlocal shown
        step = 1 if sys.stderr.isatty() else 10
        percent = 100 * progress.done // max(progress.total, 1) // step * step
        if shown != (shown := (progress.step, percent)):
            terminal.progress(f"{progress.step}: {percent}% of {progress.total:,} events")

    try:
        done = await migrate(source, target, progress=show)
    finally:
        terminal.progress("")
    if settings.json:
        terminal.out_json(done)
    else:
        sessions, events = (
            display.count(done.sessions, "session"),
            display.count(done.events, "event"),
        )
        terminal.out(f"Copied and verified {sessions} with {events}.")
