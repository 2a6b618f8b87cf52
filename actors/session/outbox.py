"""Holds a session's events and replies until the events before them are synced.

The actor does not wait for the disk. It hands each decision to the outbox and goes on, so one
append and one sync can cover several decisions. The outbox then publishes events and answers asks,
strictly in order, so that nobody outside learns of a state that a power cut could take back. It
outlives the actor's restarts, because appends do.
"""

import asyncio
from collections.abc import Callable

from msgspec import Struct

from greenroom.bus import Event
from greenroom.kernel import JournalError, Reply, answer

from ..rules.listing import Listing
from ..values import events as ev
from ..values import ids
from ..values.messages import Message
from .answers import PartialAnswer
from .publisher import Publisher
from .store import Store

_AT_A_TIME = 2048  # events published in one round of the loop; a fork can have far more
_MOST_SEPARATE_ITEMS = 256  # past it, deltas that wait for a slow disk are joined


class _Commit(Struct):
    incognito: bool
    events: list[Event]
    items: list[Event | PartialAnswer | tuple[Reply, object]]
    """Its events, and among them the live events and answers that must not overtake them."""
    stored: asyncio.Future[None] | None = None


class Batcher:
    """Appends the outboxes' decisions two iterations of the event loop after the first is made.

    By then the jobs that those decisions started have had their first step, and any that were
    quick have added their own.
    """

    def __init__(self) -> None:
        self._waiting: list[Outbox] = []

    def add(self, outbox: "Outbox") -> None:
        if not self._waiting:
            loop = asyncio.get_running_loop()
            loop.call_soon(loop.call_soon, self._collect)
        self._waiting.append(outbox)

    def _collect(self) -> None:
        waiting, self._waiting = self._waiting, []
        for outbox in waiting:
            outbox.append()


class Outbox:
    def __init__(self, store: Store, publisher: Publisher, batcher: Batcher) -> None:
        self._store = store
        self._publisher = publisher
        self._batcher = batcher
        self._ancestors: tuple[str, ...] = ()
        self._commits: list[_Commit] = []
        self.pending = 0
        """How many events are on their way to the disk."""
        self._deltas_lost = False
        self.on_failure: Callable[[], None] | None = None

    def store(self, events: list[Event], row: Listing) -> None:
        commits, self._ancestors = self._commits, row.ancestors
        if commits and (open_commit := commits[-1]).stored is None:
            open_commit.events += events
            open_commit.items += events
        else:
            commits.append(_Commit(row.incognito, [*events], [*events]))
            self._batcher.add(self)
        self.pending += len(events)

    def show(self, event: Event) -> None:
        if not self._commits:
            self._publisher.publish_live(event)
            return
        items = self._commits[-1].items
        if len(items) < _MOST_SEPARATE_ITEMS or type(event.data) is not ev.Delta:
            items.append(event)
        elif isinstance(last := items[-1], PartialAnswer) and last.turn_id == event.turn_id:
            last.add(event)
        else:
            items.append(PartialAnswer(event))

    def reply(self, reply: Reply | None, value: object) -> None:
        """Answer with `value`, a result or a refusal; or with the error of an append before it."""
        if not self._commits:
            _answer(reply, value)
        elif reply is not None:
            self._commits[-1].items.append((reply, value))

    def stored(self) -> asyncio.Future[None]:
        """Resolves when everything handed over so far is on disk."""
        stored = asyncio.get_running_loop().create_future()
        stored.add_done_callback(
            _mark_as_retrieved
        )  # whoever asked may be cancelled before it waits
        self.reply(stored, None)
        return stored

    async def settled(self) -> None:
        """Wait until nothing is pending, however it ends."""
        while self._commits:
            await asyncio.gather(self.stored(), return_exceptions=True)

    def append(self) -> None:
        commit, store = self._commits[-1], self._store
        try:
            stored = (store.incognito if commit.incognito else store.journal).append(commit.events)
        except Exception as error:  # it must not keep the batcher from the other sessions
            stored = asyncio.get_running_loop().create_future()
            stored.set_exception(error)
        commit.stored = stored
        stored.add_done_callback(self._release)

    def _release(self, _: object) -> None:
        commits, publisher = self._commits, self._publisher
        while commits and (stored := commits[0].stored) and stored.done():
            commit = commits[0]
            if error := stored.exception():
                self._fail(commit, error)
            else:
                items, commit.items = commit.items[:_AT_A_TIME], commit.items[_AT_A_TIME:]
                for item in items:
                    if isinstance(item, Event):
                        if item.seq is None:
                            publisher.publish_live(item)
                            continue
                        if self._deltas_lost and isinstance(item.data, Message):
                            self._reset_deltas(item)
                        publisher.publish(item, self._ancestors)
                    elif isinstance(item, tuple):
                        _answer(*item)
                    else:
                        publisher.publish_live(item.as_event())
                if commit.items:
                    stored.get_loop().call_soon(self._release, None)
                    return
            del commits[0]
            self.pending -= len(commit.events)

    def _reset_deltas(self, added: Event) -> None:
        """A failed append dropped its live events, so the deltas shown may not be this message."""
        self._deltas_lost = False
        self._publisher.publish_live(ev.live(added, ev.TurnReset()))

    def _fail(self, commit: _Commit, error: BaseException) -> None:
        self._deltas_lost = True
        if self.on_failure:
            self.on_failure()
        for item in commit.items:
            if isinstance(item, tuple):
                answer(item[0], error=error)
            elif (
                isinstance(item, Event)
                and item.topic == ev.InputAccepted.topic
                and ids.seq_of(item.turn_id) == item.seq
            ):
                gone = JournalError(str(error))
                self._publisher.waiters.settle(str(item.session_id), str(item.turn_id), gone)


def _mark_as_retrieved(future: asyncio.Future[None]) -> None:
    if not future.cancelled():
        future.exception()


def _answer(reply: Reply | None, value: object) -> None:
    answer(reply, value, value if isinstance(value, Exception) else None)
