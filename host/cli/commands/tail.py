"""`greenroom tail`: events as they happen."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

import click

from greenroom import Event, Message, Runtime
from greenroom.bus import GAP, Feed, Pattern
from greenroom.kernel.journal import short_hash

from ..config import flags
from ..config.settings import Settings
from ..exits import CommandError
from ..hosting import hosts
from ..hosting.hosts import Host
from ..ui import display, terminal

_POLL_SECONDS = 0.1
_PAGE = 512


@flags.command()
@click.argument("pattern", default="**")
@click.option("--session", "-s", "prefix", metavar="SESSION", help="Only this session's events.")
@click.option("--from-start", is_flag=True, help="Begin with the events that are already stored.")
@click.option("--no-follow", is_flag=True, help="Print the stored events, and end.")
@flags.common
async def tail(
    settings: Settings, pattern: str, prefix: str | None, from_start: bool, no_follow: bool
) -> None:
    """Print events as they happen. It works beside a writer.

    In PATTERN, * matches one segment of a topic and ** the rest, as in 'tool.*'. Live events, such
    as turn.delta, come only through --url.
    """
    wanted, past = Pattern(pattern), from_start or no_follow
    if no_follow:
        hosts.require_store(settings)
    async with hosts.reading(settings) as host:
        if prefix is not None:
            events = _of_session(host, prefix, past, not no_follow)
        elif isinstance(host, Runtime):
            events = _stored(host.journal, past, not no_follow)
        elif past:
            raise CommandError(
                "through --url, past events come a session at a time; give --session"
            )
        else:
            events = _live(host, pattern)
        async with aclosing(events):
            async for event in events:
                if event.topic == GAP or wanted.matches(event.topic):
                    terminal.out_json(event) if settings.json else terminal.out(_line(event))


def _following() -> None:
    terminal.note("Waiting for events; Ctrl-C ends this.")


async def _stored(feed: Feed, past: bool, follow: bool) -> AsyncGenerator[Event, None]:
    cursor = {} if past else dict(await feed.feed_end())
    if follow:
        _following()
    while (page := await feed.feed_after(cursor, _PAGE)) or follow:
        for partition, position, event in page:
            cursor[partition] = position
            yield event
        await asyncio.sleep(0 if page else _POLL_SECONDS)


async def _live(host: Host, pattern: str) -> AsyncGenerator[Event, None]:
    async with host.bus.subscribe(pattern) as events:
        _following()
        async for event in events:
            yield event


async def _of_session(
    host: Host, prefix: str, past: bool, follow: bool
) -> AsyncGenerator[Event, None]:
    session = await host.sessions.find(prefix)
    end = (await session.info()).seq
    after = 0 if past else end
    if follow:
        _following()
    if not isinstance(host, Runtime):
        async with aclosing(session.events(after)) as events:
            async for event in events:
                yield event
                if event.seq == end and not follow:
                    return
        return
    while (page := await host.journal.read(session.id, after=after)) or follow:
        for event in page:
            yield event
        after += len(page)
        if not page:
            await session.info()  # raises once it is deleted
        await asyncio.sleep(0 if page else _POLL_SECONDS)


def _line(event: Event) -> str:
    data = event.data
    if isinstance(data, Message):
        calls = [display.call(call.name, call.arguments) for call in data.tool_calls]
        summary = " ".join([f"{data.role}:", data.text, *calls])
    else:
        summary = terminal.as_json(data).removeprefix("{}")
    session = short_hash(event.session_id) if event.session_id else "-"
    head = f"{event.at.astimezone():%H:%M:%S}  {session}  {terminal.one_line(event.topic):<18}"
    return f"{head}  {terminal.one_line(summary, 200)}".rstrip()
