"""Keeps the content of large waiting inputs in the journal only, until it is needed.

An input that is *unloaded* stays in `state.waiting` with its due time and nothing else of size.
Its turn's id holds the `seq` at which to read it again. The input that runs next stays loaded, so
a turn starts in the decision that ends the one before it. Schedules and steering inputs always
stay loaded; `rules/turns.py` bounds their bytes.
"""

from collections.abc import Iterable

from greenroom.bus import Event
from greenroom.kernel.journal import Journal

from ..rules.listing import Listing
from ..rules.state import SessionState
from ..rules.turns import CancelTurn, Send, input_size
from ..values import events as ev
from ..values import ids

_SMALL_BYTES = 16 * 1024


def unload(state: SessionState, events: Iterable[Event]) -> None:
    """Drop the content of the large inputs among `events` that have to wait."""
    for event in events:
        accepted, turn_id = event.data, str(event.turn_id)
        if type(accepted) is not ev.InputAccepted or turn_id not in state.waiting:
            continue
        is_next = state.listing.queued[:1] == (turn_id,)
        if not (is_next or accepted.cron) and input_size(accepted) > _SMALL_BYTES:
            state.waiting[turn_id] = ev.InputAccepted(
                "", due=accepted.due, schedule=accepted.schedule
            )
            state.unloaded.add(turn_id)


def needed(state: SessionState, message: object = None) -> set[str]:
    """The unloaded inputs that a rule may use when it decides on `message`."""
    cancelled = message.turn_id if type(message) is CancelTurn else None
    return state.unloaded & {*state.listing.queued[:1], cancelled}


async def load(journal: Journal[Listing], state: SessionState, turn_ids: Iterable[str]) -> None:
    for turn_id in turn_ids:
        state.waiting[turn_id] = await read(journal, state.listing.id, turn_id)
        state.unloaded.remove(turn_id)


async def read(journal: Journal[Listing], session_id: str, turn_id: str) -> ev.InputAccepted:
    """A turn's input. It is blank if the session has been deleted meanwhile."""
    match await journal.read(session_id, after=(ids.seq_of(turn_id) or 1) - 1, limit=1):
        case [Event(data=ev.InputAccepted() as accepted) as event] if event.turn_id == turn_id:
            return accepted
    return ev.InputAccepted("")


def is_large(message: object) -> bool:
    """Whether it should wait for the disk, so that one append does not hold many such inputs."""
    return type(message) is Send and input_size(message.input) > 16 * _SMALL_BYTES
