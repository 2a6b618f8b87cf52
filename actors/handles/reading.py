"""Answers that are read from a session's state."""

from msgspec.structs import replace

from greenroom.bus import GreenroomError

from ..rules.state import SessionState
from ..session import backlog
from ..session.agents import AgentRegistry
from ..session.store import Store
from ..values.history import tokens_used, window
from ..values.records import Status, Timer

_WARNING, _CRITICAL = 70, 90  # percent, so that they suit a window of any size


def status(agents: AgentRegistry, state: SessionState) -> Status:
    row, messages, model = state.listing, state.context, None
    problem = row.damage or (row.quarantined and f"quarantined: {row.quarantined}")
    problem = problem or (state.turn.problem if state.turn else None)
    try:
        agent = agents.get(state.agent).agent
        messages = window(messages, agent.context_messages, agent.context_tokens)
        wanted = state.turn.options.model if state.turn else None
        if agent.model or wanted or row.models:
            model = agents.model_for(agent, row.models, wanted)
    except GreenroomError as error:
        problem = problem or str(error)
    used, most = tokens_used(messages), model.context_window if model else None
    percent = 100 * used / most if most else 0
    name = model.name if model else next((m.model for m in reversed(messages) if m.model), None)
    provider, _, short_name = (name or "").partition(":")
    waits = row.waiting_for
    if row.admission and row.admission.kind == "model" and model and model.capacity:
        waits = (
            replace(row.admission, error=model.capacity.problem or row.admission.error),
        )  # the latest
    return Status(
        state=row.state,
        provider=provider or None,
        model=short_name or name,
        tokens_used=used,
        tokens_max=most,
        percent=round(percent, 1) if most else None,
        level="critical" if percent >= _CRITICAL else "warning" if percent >= _WARNING else "ok",
        turn_count=row.turn_count,
        queued_inputs=len(row.queued) + (len(state.turn.steering) if state.turn else 0),
        turn_id=row.running,
        problem=problem,
        waiting_for=waits,
        queued_turns=row.queued,
    )


def last_unfinished_turn(state: SessionState) -> str | None:
    return state.listing.queued[-1] if state.listing.queued else state.listing.running


def timers(state: SessionState) -> list[Timer]:
    due = sorted(state.listing.timers.items(), key=lambda timer: timer[1])
    inputs = [(id, at, state.waiting[id]) for id, at in due]
    return [Timer(id, at, each.text, each.cron, each.zone) for id, at, each in inputs]


async def with_texts(store: Store, session_id: str, timers: list[Timer]) -> list[Timer]:
    """`timers`, with the text of those that are too large for the session to hold."""
    journal = store.journal_of(session_id)
    for place, timer in enumerate(timers):
        if not timer.text:
            accepted = await backlog.read(journal, session_id, timer.turn_id)
            timers[place] = replace(timer, text=accepted.text)
    return timers
