"""The checks of an input that a rule cannot make: of its key, its agent and the queues."""

from msgspec.structs import replace

from greenroom.bus import Event

from ..rules.ledger import AddCharge
from ..rules.runs import Signal
from ..rules.state import SessionState
from ..rules.turns import Send
from ..values import events as ev
from ..values.errors import KeyConflict
from .job import JobServices
from .store import Store


def checked(services: JobServices, state: SessionState, send: Send) -> Send:
    """Refuse the input, or return it with the options that it leaves the turn which it steers."""
    given, row, turn = send.input, state.listing, state.turn
    bound = services.agents.get(row.agent)
    bound.check(given.options)
    bound.loop.check(bound.agent, given, turn is not None)
    if turn and given.when_busy == "steer":
        workspace = services.settings.workspace_of(row.tenant)
        left = turn.options.narrowed(given.options, workspace, bound.agent.max_steps)
        return send if left == turn.options else replace(send, input=replace(given, narrowed=left))
    if len(services.admission) and not (given.due or row.ancestors):
        services.admission.require_room(state, given.options)
    return send


def key_of(message: object) -> str | None:
    if type(message) is Send:
        return message.input.key
    if type(message) is AddCharge:
        return message.charge.key if message.again else None
    return message.signal.index_key if type(message) is Signal else None


async def earlier(store: Store, state: SessionState, message: object) -> Event | None:
    """The event of an earlier input, signal or charge that had this message's key."""
    if (key := key_of(message)) is None or not state.has_keys:
        return None
    first = await store.event_with_key(session_id := state.listing.id, key)
    if first and isinstance(message, Send) and not _is_repeat(message.input, first.data):
        what = "other text, files or times"
        raise KeyConflict(f"session {session_id!r} has had the key {key!r} with {what}")
    return first


def _is_repeat(new: ev.InputAccepted, old: object) -> bool:
    return (
        type(old) is ev.InputAccepted
        and (old.rewritten or old.text == new.text)
        and (old.images, old.documents) == (new.images, new.documents)
        and (old.cron, old.zone) == (new.cron, new.zone)
    )
