"""What a fork takes from a session: whole rounds and summaries, and nothing that is live."""

from contextlib import suppress

from greenroom.kernel import SessionDamaged
from greenroom.kernel.journal import replay

from ..session.store import Store
from ..values import events as ev
from ..values.history import paired
from ..values.messages import Message


async def history(store: Store, session_id: str, through: str | None) -> list[object]:
    """Event data up to the end of the round that holds the message `through`.

    A round whose calls are still open is left out.
    """
    row = await store.listing(session_id)
    last = row.seq if through is None else await store.message_seq(session_id, through)
    kept: list[object] = [ev.SessionUpdated(models={**row.models})] if row.models else []
    current: list[Message] = []
    held: list[object] = []  # summaries that were stored in the middle of a round
    saved: list[ev.ActorSaved] = []  # by the round's calls; it is in any fork that has the round

    def is_open() -> bool:
        return bool(current) and len(current) <= len(current[0].tool_calls)

    def close_round() -> None:
        kept.extend([*saved, *paired(current), *held])
        saved.clear()
        current.clear()
        held.clear()

    with suppress(SessionDamaged):  # what is readable can be forked
        async for event in replay(store.journal_of(session_id), session_id):
            data = event.data
            if isinstance(data, Message) and data.role == "tool":
                current.append(data)
            elif isinstance(data, ev.ActorSaved) and is_open():
                saved.append(data)
            elif (event.seq or 0) > last:
                if isinstance(data, Message):
                    close_round()
                    break
                if isinstance(data, ev.HistorySaved):  # of the turn that the round has ended
                    held.append(data)
            elif isinstance(data, Message):
                close_round()
                current.append(data)
            elif isinstance(data, (ev.ContextCompacted, ev.HistorySaved, ev.ActorSaved)):
                held.append(data)
    if is_open():
        current.clear()
        saved.clear()
    close_round()
    return kept
