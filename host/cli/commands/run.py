"""`greenroom run`: one turn, for scripts."""

import sys
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import click

from greenroom import GreenroomError, Image, Session, Timer

from ..config import config_file, flags, turn_flags
from ..config.settings import Settings
from ..config.turn_flags import TurnFlags
from ..exits import OK, CommandError
from ..hosting import agents_md, turn_setup
from ..hosting.follower import Follower
from ..ui import display, keyboard, terminal
from ..ui.attachments import Attachments
from ..ui.transcript import Transcript
from .reports import report


@flags.command()
@click.argument("prompt", nargs=-1)
@click.option("--image", "images", metavar="FILE", multiple=True, help="Attach an image.")
@click.option(
    "--file",
    "-f",
    "files",
    metavar="FILE",
    multiple=True,
    help="Attach a text file, a PDF or an image.",
)
@click.option("--key", metavar="KEY", help="Sent twice with one key, a prompt runs once.")
@click.option("--at", metavar="WHEN", type=turn_flags.parse_time, help="Later: 10m, or a time.")
@click.option("--cron", metavar="EXPRESSION", help="Again and again, as in '0 9 * * mon-fri'.")
@click.option("--zone", metavar="ZONE", help="The time zone of --cron.  [default: UTC]")
@click.option(
    "--when-busy",
    type=click.Choice(["queue", "steer", "interrupt", "reject"]),
    default="queue",
    help="If a turn is running.  [default: queue]",
)
@turn_flags.options
async def run(
    settings: Settings,
    prompt: tuple[str, ...],
    images: Sequence[str],
    files: Sequence[str],
    key: str | None,
    at: datetime | timedelta | None,
    cron: str | None,
    zone: str | None,
    when_busy: Any,
    **given: Any,
) -> int:
    """Send one message, and print the answer.

    Standard input takes the place of `-`, or of a missing PROMPT. Only the answer goes to standard
    output. The exit code is 1 if the turn fails or is held, and 3 if it is left waiting.
    """
    choices = TurnFlags(**given)
    if key is not None and not choices.names_a_session:
        raise CommandError(
            "a key counts within one session; name it with --id, --session or --continue"
        )
    if cron is None and zone is not None:
        raise CommandError("--zone needs --cron; a time for --at can have an offset of its own")
    if cron is not None and (at is not None or images or files or when_busy != "queue"):
        raise CommandError("--cron cannot go with --at, --image, --file or --when-busy")
    if (at is not None or cron is not None) and choices.incognito and not settings.url:
        raise CommandError(
            "an incognito session ends with this command, so it cannot wait for --at or --cron"
        )
    if isinstance(at, datetime) and at <= datetime.now(UTC):
        raise CommandError(f"--at {display.when(at)} is in the past")
    opening = turn_setup.open_host(settings, choices)
    attached = Attachments([Image.from_file(path) for path in images])
    for name in files:
        attached.add(Path(name), name)
    text = await _compose(prompt)
    if not (text.strip() or images or files):
        raise CommandError("there is nothing to send; give a PROMPT, or pipe one in")

    async with opening as host:
        found = await turn_setup.existing(host, choices)
        ahead = (await turn_setup.wake(host, settings, found, choices))[0] if found else None
        session = found or await turn_setup.create(host, settings, choices, text)
        options = choices.turn_options()
        transcript = Transcript.for_scripts(settings.json)
        follower = Follower(host, settings, session, transcript, keyboard.at_terminal())
        try:
            if cron is not None:
                zone = "UTC" if zone is None else zone
                made = await session.schedule(text, cron=cron, zone=zone, key=key, options=options)
                return await _report_timer(settings, session, made)
            sending = session.send(
                text,
                key=key,
                at=at,
                images=attached.images,
                documents=attached.documents,
                when_busy=when_busy,
                options=options,
            )
            turn = await follower.sent(sending)
        except GreenroomError:
            if not (found or (await session.info()).turn_count):
                await host.sessions.delete(session.id)
            raise
        for timer in () if at is None else await session.timers():
            if timer.turn_id == turn.id:  # or else it has already started
                return await _report_timer(settings, session, timer)
        if said := agents_md.read(settings)[1]:
            transcript.notice(said)
        if ahead and ahead.id != turn.id and when_busy == "queue":
            transcript.notice("(queued behind a turn that is not yet finished)")
        return await report(host, settings, session, turn, await follower.follow(turn))


async def _compose(words: Sequence[str]) -> str:
    """Build the prompt. Standard input replaces `-`, or a missing prompt."""
    if "-" not in words and (words or sys.stdin.isatty()):
        return " ".join(words)
    data = await keyboard.all_input()
    try:
        piped = config_file.decode(data)
    except UnicodeDecodeError:
        piped = data.decode(errors="replace")
    place = words.index("-") if words else 0
    parts = (" ".join(words[:place]), piped.rstrip("\n"), " ".join(words[place + 1 :]))
    return "\n\n".join(filter(None, parts))


async def _report_timer(settings: Settings, session: Session, timer: Timer) -> int:
    if settings.json:
        names = {"session_id": session.id, "turn_id": timer.turn_id}
        repeats = {"cron": timer.cron, "zone": timer.zone} if timer.cron else {}
        terminal.out_json(names | {"status": "scheduled", "at": timer.at} | repeats)
        return OK
    short = (await session.info()).hash
    due = display.when(timer.at) + f", and repeats at {display.schedule(timer)}" * bool(timer.cron)
    terminal.out(f"Timer {timer.turn_id} of session {short} is due at {due}.")
    if not settings.url:
        again = f"greenroom chat --session {short}{flags.to_repeat(settings)}"
        terminal.note(f"It runs under `greenroom serve`, or `{again}`.")
    return OK
