"""What `approvals`, `questions` and `signal` share: listing what waits, and carrying a turn on."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import click

from greenroom import AgentNotFound, Approval, Question, Session, is_child_id

from ..config.settings import Settings
from ..exits import OK, CannotResume, CommandError
from ..hosting import hosts, turn_setup
from ..hosting.follower import Follower
from ..hosting.hosts import Host
from ..ui import display, keyboard, terminal
from ..ui.transcript import Transcript
from .reports import report

R = TypeVar("R", Approval, Question)

Delivery = tuple[str, Callable[[Session], Awaitable[None]]]
"""The id of the session that waits, and the call that gives it what it waits for."""
Find = Callable[[Host], Awaitable[Delivery]]

by = click.option("--by", metavar="NAME", help="Who answered, for the record.")


async def print_all(settings: Settings, host: Host, requests: Sequence[R], if_none: str) -> None:
    if settings.json:
        return terminal.out_json(requests)
    for request in requests:
        info = await (await host.sessions.get(request.session_id)).info()
        place = terminal.one_line(f"session {info.hash} {info.title}", 70)
        terminal.out(f"{display.id_of(request)}  {place}", "bold")
        terminal.out(display.request(request))
    return None if requests else terminal.note(if_none)


def pick(requests: Sequence[R], prefix: str, noun: str, group: str) -> R:
    """The request with this id, or the only one whose id starts with `prefix`."""
    found = [each for each in requests if display.id_of(each) == prefix] or [
        each for each in requests if prefix and display.id_of(each).startswith(prefix)
    ]
    if len(found) != 1:
        how_many = f"several waiting {noun}s start" if found else f"no waiting {noun} starts"
        raise CommandError(f"{how_many} with {prefix!r}; see `greenroom {group} list`")
    return found[0]


async def carry_on(settings: Settings, find: Find) -> int:
    """Deliver something that a turn waits for, and show the rest of the turn as `run` would."""
    hosts.require_store(settings)
    async with hosts.running(settings) as host:
        session_id, deliver = await find(host)
        session = await host.sessions.get(session_id)
        root = await _root_of(host, session)
        try:
            turn, seen = await turn_setup.wake(host, settings, root)
        except (AgentNotFound, CommandError) as error:
            raise CannotResume(terminal.explain(error)) from None
        await deliver(session)
        if turn is None:
            return await _report_stored(settings, root, "No turn is running.")
        transcript = Transcript.for_scripts(settings.json)
        follower = Follower(host, settings, root, transcript, keyboard.at_terminal())
        code = OK
        while turn:  # and then those that were queued behind it
            result = await follower.follow(turn, after=seen)
            code = await report(host, settings, root, turn, result) or code
            turn = await follower.next_turn(wait=False) if result else None
        return code


async def carry_on_or_store(settings: Settings, find: Find) -> int:
    """Like `carry_on`. But if the turn cannot run, and no flag has asked it to, only deliver."""
    try:
        return await carry_on(settings, find)
    except CannotResume as error:
        if names_an_agent(settings):
            raise
        return await store(settings, find, str(error))


def names_an_agent(settings: Settings) -> bool:
    agent_flags = settings.flags.keys() - {"store", "url", "config", "json"}
    return bool(agent_flags or (settings.app and not settings.url))


async def store(settings: Settings, find: Find, why: str = "") -> int:
    """Deliver, and run nothing. `why` is the reason that a server's turn does not go on."""
    async with hosts.amending(settings) as host:
        session_id, deliver = await find(host)
        root = await _root_of(host, session := await host.sessions.get(session_id))
        for each in (root, session):
            await hosts.require_no_waking(host, each)
        await deliver(session)
        if not settings.url:
            again = f"greenroom chat --session {(await root.info()).hash}"
            why = f"The turn goes on under `greenroom serve` or `{again}`, given its --app."
        return await _report_stored(settings, root, why)


async def _report_stored(settings: Settings, session: Session, more: str) -> int:
    if settings.json:
        terminal.out_json({"session_id": session.id, "status": "stored"})
    terminal.note(terminal.one_line(f"Stored. {more}"), "plain")
    return OK


async def _root_of(host: Host, session: Session) -> Session:
    while is_child_id(session.id) and (parent := (await session.info()).parent):
        session = await host.sessions.get(parent)
    return session
