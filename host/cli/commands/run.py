"""`greenroom run`: one turn, for scripts."""

import sys
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import click
import msgspec

from greenroom import GreenroomError, Image, Session, Turn, TurnResult

from ..config import config_file, flags, turn_flags
from ..config.settings import Settings
from ..config.turn_flags import TurnFlags
from ..exits import AWAITING_APPROVAL, FAILED, INTERRUPTED, OK, CommandError
from ..hosting import turn_setup
from ..hosting.follower import Follower
from ..ui import display, keyboard, terminal
from ..ui.transcript import Transcript

_EXIT_CODES = {"completed": OK, "failed": FAILED, "cancelled": INTERRUPTED}


@flags.command()
@click.argument("prompt", nargs=-1)
@click.option("--image", "images", metavar="FILE", multiple=True, help="Attach an image.")
@click.option("--key", metavar="KEY", help="Sent twice with one key, a prompt runs once.")
@click.option("--at", metavar="WHEN", type=turn_flags.parse_time, help="Later: 10m, or a time.")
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
    key: str | None,
    at: datetime | timedelta | None,
    when_busy: Any,
    **given: Any,
) -> int:
    """Send one message, and print the answer.

    Standard input takes the place of `-`, or of a missing PROMPT. Only the answer goes to standard
    output. The exit code is 1 if the turn fails, and 3 if it is left waiting for approval.
    """
    choices = TurnFlags(**given)
    if key is not None and not choices.names_a_session:
        raise CommandError(
            "a key counts within one session; name it with --id, --session or --continue"
        )
    if at is not None and choices.incognito and not settings.url:
        raise CommandError(
            "an incognito session ends with this command, so it cannot wait for --at"
        )
    if isinstance(at, datetime) and at <= datetime.now(UTC):
        raise CommandError(f"--at {display.when(at)} is in the past")
    opening = turn_setup.open_host(settings, choices)
    attached = [Image.from_file(path) for path in images]
    text = await _compose(prompt)
    if not (text.strip() or attached):
        raise CommandError("there is nothing to send; give a PROMPT, or pipe one in")

    async with opening as host:
        found = await turn_setup.existing(host, choices)
        ahead = (await turn_setup.wake(host, settings, found, choices))[0] if found else None
        session = found or await turn_setup.create(host, settings, choices, text)
        try:
            turn = await session.send(
                text,
                key=key,
                at=at,
                images=attached,
                when_busy=when_busy,
                options=choices.turn_options(),
            )
        except GreenroomError:
            if not (found or (await session.info()).turn_count):
                await host.sessions.delete(session.id)
            raise
        if at is not None and await _report_timer(settings, session, turn):
            return OK
        transcript = Transcript.for_scripts(settings.json)
        if ahead and ahead.id != turn.id and when_busy == "queue":
            transcript.notice("(queued behind a turn that is not yet finished)")
        follower = Follower(host, session, transcript, keyboard.at_terminal())
        return await report(settings, session, turn, await follower.follow(turn))


async def report(
    settings: Settings, session: Session, turn: Turn, result: TurnResult | None
) -> int:
    """Print a turn's JSON result or its pending approvals, and return the exit code."""
    names = {"session_id": session.id, "turn_id": turn.id}
    if result:
        if settings.json:
            terminal.out_json(names | msgspec.structs.asdict(result))
        return _EXIT_CODES[result.status]
    if settings.json:
        waiting = await session.approvals()
        terminal.out_json(names | {"status": "awaiting_approval", "approvals": waiting})
    await print_approval_help(settings, session)
    return AWAITING_APPROVAL


async def print_approval_help(settings: Settings, session: Session) -> None:
    gone = (await session.info()).incognito and not settings.url
    for approval in await session.approvals():
        terminal.note(display.request(approval), "yellow")
        for verb in () if gone else ("approve", "deny"):
            command = f"greenroom approvals {verb} {approval.call_id}{flags.to_repeat(settings)}"
            terminal.note(f"To {verb} it: {command}", "plain")
    if gone:
        terminal.note("An incognito session cannot wait for an answer; use a terminal, or --allow.")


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


async def _report_timer(settings: Settings, session: Session, turn: Turn) -> bool:
    """Print when a scheduled turn is due. Returns False if it has already started."""
    timer = next((each for each in await session.timers() if each.turn_id == turn.id), None)
    if timer and settings.json:
        terminal.out_json(
            {"session_id": session.id, "turn_id": turn.id, "status": "scheduled", "at": timer.at}
        )
    elif timer:
        short = (await session.info()).hash
        terminal.out(f"Timer {turn.id} of session {short} is due at {display.when(timer.at)}.")
        if not settings.url:
            terminal.note(
                f"It runs under `greenroom serve`, or `greenroom chat --session {short}`."
            )
    return timer is not None
