"""`check`, `repair` and `migrate`: the commands that work on a store as a whole."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from greenroom.actors import SessionView
from greenroom.kernel import journal

from ..config import flags
from ..config.settings import Settings
from ..exits import FAILED, OK, CommandError
from ..hosting import hosts
from ..ui import display, terminal

if TYPE_CHECKING:
    from greenroom.migrate import Progress


@flags.command()
@flags.local
def check(settings: Settings) -> int:
    """Read every record of a store, and report damage. It works beside a writer."""
    report = _examine(settings, "check", journal.check)
    if not report.ok:
        terminal.print_error(
            f"the store is damaged; run `greenroom repair{flags.to_repeat(settings)}`"
        )
    return OK if report.ok else FAILED


@flags.command()
@flags.local
def repair(settings: Settings) -> int:
    """Repair a damaged store.

    Damaged files are rewritten from their valid records, and the originals are kept.
    """
    return OK if _examine(settings, "repair", journal.repair).ok else FAILED


def _examine(
    settings: Settings, name: str, examine: Callable[[str, SessionView], journal.Report]
) -> journal.Report:
    hosts.require_local(settings, name)
    if not settings.in_folder:
        raise CommandError(f"`{name}` is for a store in a folder; PostgreSQL checks its own pages")
    report = examine(settings.store, SessionView())
    if settings.json:
        terminal.out_json(report)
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
