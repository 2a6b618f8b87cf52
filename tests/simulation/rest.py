"""Once faults stop, all work must end by itself, and the runtime's answers must fit the events."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from greenroom import ApprovalNotFound, JournalError, ToolCall, TurnNotFound
from greenroom.actors.values.messages import EDITED
from tests.simulation.cast import Ledger
from tests.simulation.clients import Client

PATIENCE = 20
"""Seconds with nothing stored. It is less than the minute after which the alarm looks anyway."""


def where(task):
    """The chain of awaits at which a task stands."""
    names, waiting = [], task.get_coro()
    while frame := getattr(waiting, "cr_frame", None):
        names.append(f"{frame.f_code.co_qualname}:{frame.f_lineno}")
        waiting = waiting.cr_await
    return " > ".join(names)


def stands(story, on, off):
    topics = [event.topic for event in story.events if event.topic in (on, off)]
    return topics[-1:] == [on]


def is_held(story):
    return (
        stands(story, "session.archived", "session.unarchived")
        or stands(story, "session.closed", "session.restored")
        or stands(story, "session.quarantined", "session.unquarantined")
    )


def open_turns(story):
    accepted = {event.turn_id for event in story.of("input.accepted")}
    return sorted(accepted - {event.turn_id for event in story.of("turn.finished")})


def open_approvals(story):
    resolved = {event.data.call_id for event in story.of("approval.resolved")}
    return [e.data for e in story.of("approval.requested") if e.data.call_id not in resolved]


def open_waits(story):
    """The questions and signals that the running turn waits for, with no limit."""
    waits = {}
    for event in story.events:
        if event.topic in ("question.asked", "step.waiting") and not event.data.expires_at:
            waits[event.data.step.run, event.data.step.key] = event
        elif event.topic == "step.finished":
            waits.pop((event.data.step.run, event.data.step.key), None)
        elif event.topic == "tool.finished":
            waits = {key: wait for key, wait in waits.items() if key[0] != event.data.call_id}
        elif event.topic == "turn.finished":
            waits = {key: wait for key, wait in waits.items() if wait.turn_id != event.turn_id}
    return list(waits.values())


def kept_signals(story):
    """How many signals a session has been given, and has given to no wait and no sub-agent."""
    taken = [e for e in story.of("step.finished") if e.data.step.name == "wait for go"]
    passed = [e for e in story.of("signal.delivered") if e.data.arrived]
    return len(story.of("signal.received")) - sum(not e.data.error for e in taken) - len(passed)


def _callers(record, story):
    """A session, and those above it that are waiting for it as their sub-agent."""
    yield story
    if story.created.ancestors and (parent := record.current.get(story.created.ancestors[-1])):
        calls = {e.data.call_id for e in parent.of("tool.started") if e.data.child == story.id}
        if calls - {e.data.call_id for e in parent.of("tool.finished")}:
            yield from _callers(record, parent)


def _needs_a_person(record, story):
    has_signal = any(map(kept_signals, _callers(record, story)))
    return any(wait.topic == "question.asked" or not has_signal for wait in open_waits(story))


def schedules(story):
    made = {event.turn_id for event in story.of("input.accepted") if event.data.cron}
    return [turn for turn in open_turns(story) if turn in made]


def _stalled(record):
    """The sessions that have work left, and no person to wait for."""
    stories = record.current.values()
    excused = set()
    for story in stories:
        asks = any(not each.expires_at for each in open_approvals(story))
        if is_held(story) or asks or schedules(story) or _needs_a_person(record, story):
            excused |= story.lineage
    # A turn keeps its room while its sub-agent waits for a person.
    full = {
        story.created.tenant for story in stories if story.id in excused and story.created.ancestors
    }
    for story in stories:
        last = [e.data for e in story.events if e.topic in ("turn.paused", "turn.resumed")][-1:]
        if story.created.tenant in full and last and getattr(last[0], "waits_for", "") == "quota":
            excused.add(story.id)
    return [story.id for story in stories if open_turns(story) and story.id not in excused]


async def _while_busy(record, is_busy):
    """Wait without touching any session, since a touch would hide a wake-up that was lost."""
    quiet = 0
    while is_busy() and quiet < PATIENCE:
        published = len(record.of("published"))
        await asyncio.sleep(1)
        quiet = quiet + 1 if published == len(record.of("published")) else 0


async def _drain_subscriptions(bus):
    for _ in range(100):
        with suppress(JournalError):
            if not (behind := [each for each in await bus.named() if each.lag or each.parked]):
                return
            for each in behind:
                await bus.retry(each.name)
        await asyncio.sleep(1)


async def come_to_rest(life):
    record, runtime = life.record, life.runtime
    for _ in range(200):
        await asyncio.sleep(0.5)
        await _while_busy(record, lambda: _stalled(record))
        record.require(not _stalled(record), "unfinished turns go on", *_stalled(record))
        held = [
            s
            for s in record.current.values()
            if is_held(s) or open_approvals(s) or open_waits(s) or schedules(s)
        ]
        if record.broken or not held:
            break
        for story in held:
            client = Client(life)
            with client.expecting():
                session = await runtime.sessions.get(story.id)
                await client.release(session)
                for approval in open_approvals(story):
                    with suppress(ApprovalNotFound):
                        await session.approve(approval.call_id)
                for turn in schedules(story):
                    with suppress(TurnNotFound):
                        await session.cancel_timer(turn)
                await client.reply(session)
                if any(wait.topic == "step.waiting" for wait in open_waits(story)):
                    await client.signal(session)
    await _while_busy(record, lambda: runtime.awake)
    await asyncio.sleep(1.5)
    await _drain_subscriptions(runtime.bus)
    tasks = [where(task) for task in life.loop.unfinished()] if runtime.awake else []
    record.require(not runtime.awake, "an idle session costs no memory", *tasks)
    waiting = [where(task) for task in life.waits if not task.done()]
    record.require(not waiting, "no wait is forgotten", *waiting)
    record.require(not life.provider.claims(), "no slot or room leaks")
    await compare_answers(life)


async def compare_answers(life):
    """Whatever the index, snapshots and actors say must follow from the events alone."""
    record, sessions = life.record, life.runtime.sessions
    for key in "xy" if "actors" in life.features else ():
        with Client(life).expecting():
            record.note(
                "entered", key=key, word=None, words=await life.runtime.actor(Ledger, key).read()
            )
    for ledger in [story for story in record.current.values() if story.is_ledger]:
        with Client(life).expecting():
            told = await life.runtime.tenant(ledger.created.tenant).usage()
            charged = sum(event.data.usage.total_tokens for event in ledger.of("usage.charged"))
            record.require(told.total_tokens == charged, "answers fit events", ledger.id, told)
    with Client(life).expecting():
        everything = await sessions.list(archived=None)
        for state in sorted({info.state for info in everything}):
            found = [info.id for info in await sessions.list(archived=None, state=state)]
            wanted = [info.id for info in everything if info.state == state]
            record.require(found == wanted, "answers fit events", state, found, wanted)
    for story in record.sessions():
        with Client(life).expecting():
            session = await sessions.get(story.id)
            info, status = await session.info(), await session.status()
            told = {
                "messages": await session.messages(),
                "memory": {entry.key: entry.value for entry in await session.memories()},
                "commands": (await session.summary()).commands_run,
                "title": info.title,
                "todos": info.todos,
                "tokens": info.usage.total_tokens,
                "turns": (info.turn_count, status.turn_count),
                "work": (status.turn_id, status.queued_inputs, await session.timers()),
            }
            for name, value in _answers(story).items():
                record.require(
                    told[name] == value, "answers fit events", story.id, told[name], value
                )


def spent(events):
    return sum(e.data.usage.total_tokens for e in events if _spends(e))


def _spends(event):
    topics = ("message.added", "session.updated", "context.compacted")
    return event.topic in topics and event.data.usage


def _as_they_ran(story):
    edits = {m.call_id: m.metadata[EDITED] for m in story.messages if EDITED in m.metadata}

    def edited(part):
        is_edited = isinstance(part, ToolCall) and part.id in edits
        return replace(part, arguments=edits[part.id]) if is_edited else part

    return [replace(m, parts=tuple(map(edited, m.parts))) for m in story.messages]


def _answers(story):
    memory = {}
    for event in story.events:
        if event.topic == "memory.stored":
            memory[event.data.key] = event.data.value
        elif event.topic == "memory.removed":
            del memory[event.data.key]
    changes = [event.data for event in story.of("session.updated")]
    return {
        "messages": _as_they_ran(story),
        "memory": memory,
        "commands": sum(len(event.data.commands) for event in story.of("tool.finished")),
        "title": [story.created.title, *(c.title for c in changes if c.title)][-1],
        "todos": [(), *(c.todos for c in changes if c.todos)][-1],
        "tokens": spent(story.events),
        "turns": (len(story.of("turn.started")),) * 2,
        "work": (None, 0, []),
    }
