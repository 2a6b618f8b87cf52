"""The named subscriptions of a store: lists them, and deals with their parked events."""

import asyncio
from collections.abc import Callable
from typing import Literal

from msgspec.structs import astuple

from .backlog import Backlog, Parked, SubscriptionInfo
from .errors import GreenroomError, InvalidArgument, RuntimeStopped
from .feed import Cursor, Feed
from .named import NamedSubscription
from .sizes import QUEUE_BYTES, weight
from .state import Span, SubscriptionState, SubscriptionStore, read_span
from .tenancy import split, tenant_of


def check_name(name: str) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= 256 and name.isprintable()):
        raise InvalidArgument("a subscription's name is 1 to 256 printable characters")


class Registry:
    """`consumer` gives a name's open subscription, if it is in this process."""

    def __init__(self, feed: Feed, consumer: Callable[[str], NamedSubscription | None]) -> None:
        self.store: SubscriptionStore | None = getattr(feed, "subscriptions", None)
        self._feed = feed
        self._consumer = consumer
        self._backlogs: dict[str, Backlog] = {}
        self._judging = asyncio.Lock()

    async def describe(self, tenant: str | None) -> list[SubscriptionInfo]:
        """The subscriptions of one tenant, or with None all of them."""
        store, found = self._require_store(), []
        stored = {state.name: state for state in await store.states()}
        self._backlogs = {name: self._backlogs.get(name) or Backlog(self._feed) for name in stored}
        for name, backlog in sorted(self._backlogs.items()):
            if tenant not in (None, tenant_of(name)):
                continue
            consumer = self._consumer(name)
            if progress := consumer and consumer.progress():
                cursor, state = progress
            elif (saved := await self._feed.load_cursor(name)) is not None:
                cursor, state = saved, stored[name]
            else:
                continue
            verdicts = await store.load_verdicts(name) if state.parked else {}
            found.append(await backlog.describe(cursor, state, verdicts))
        return found

    async def parked(self, name: str, session_id: str | None, limit: int) -> list[Parked]:
        if type(limit) is not int or limit < 1:
            raise InvalidArgument(f"limit must be at least 1, not {limit!r}")
        _, state = await self._stored(name)
        verdicts = await self._require_store().load_verdicts(name)
        found, size = list[Parked](), 0
        for span in sorted(state.parked, key=lambda span: (span.at, span.seq)):
            if len(found) >= limit or size >= QUEUE_BYTES:
                break
            wanted = session_id in (None, span.session_id) and span.ticket not in verdicts
            if wanted and (event := await self._read(span)):
                found.append(event)
                size += weight(event.data)
        return found

    async def _read(self, span: Span) -> Parked | None:
        fields = (span.topic, span.session_id, None, span.seq, span.at, None, False)
        try:
            if not (events := await read_span(getattr(self._feed, "read"), span, 1)):  # noqa: B009
                return None
        except RuntimeStopped:
            raise
        except GreenroomError:  # a damaged session must not hide the rest, so it has no data
            return Parked(*fields, span.attempts, span.error)
        return Parked(*astuple(events[0]), attempts=span.attempts, error=span.error)  # type: ignore[misc]

    async def judge(
        self, name: str, session_id: str | None, verdict: Literal["retry", "discard"]
    ) -> int:
        store = self._require_store()
        async with self._judging:
            cursor, state = await self._stored(name)
            backlog = self._backlogs.setdefault(name, Backlog(self._feed))
            earlier, parked = await store.load_verdicts(name), await backlog.parked(cursor, state)
            pending = {s.ticket: earlier[s.ticket] for s in parked if s.ticket in earlier}
            chosen = {s.ticket for s in parked if session_id in (None, s.session_id)}
            if new := dict.fromkeys(chosen - pending.keys(), verdict):
                await store.save_verdicts(name, pending | new)
        if consumer := self._consumer(name):
            consumer.look_for_verdicts()
        return len(new)

    async def drop(self, name: str) -> None:
        await self._feed.drop_cursor(name)
        if self.store:
            await self.store.drop(name)

    async def _stored(self, name: str) -> tuple[Cursor, SubscriptionState]:
        """Callers hear only of parked events that a crash would keep."""
        check_name(split(name)[1] if isinstance(name, str) else name)
        if consumer := self._consumer(name):
            await consumer.save()
        if (cursor := await self._feed.load_cursor(name)) is None:
            raise InvalidArgument(f"there is no subscription named {split(name)[1]!r}")
        return cursor, await self._require_store().load(name) or SubscriptionState(name, "**")

    def _require_store(self) -> SubscriptionStore:
        if self.store is None:
            raise InvalidArgument("this journal cannot store parked events")
        return self.store
