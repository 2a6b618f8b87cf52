"""Archives and deletes top-level sessions by age, each together with its descendants.

Nothing is stored for this: the index by `updated_at` is the schedule, so a crash loses nothing.
That time is only a first filter, since some events do not move it. A tree's age is that of its
newest event.

Most sweeps read only the rows that have passed the age since the last one. A full sweep reads the
older ones too, which waited or had a later event. It comes at the start and then once a day, or
once in each age if that is shorter. So none is missed: a tree that has an event after one full
sweep is not due before the next.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from greenroom.bus import Log, failure_fields
from greenroom.kernel import SessionDamaged, SessionNotFound
from greenroom.kernel.journal import Query

from ..rules.listing import Listing
from ..rules.record import SetArchived
from ..values import events as ev
from ..values.retention import Retention
from .local import LocalSessions
from .mail_hold import MailHolds

log = Log("greenroom.retention")

_FIRST_PAGE, _LARGEST_PAGE = 8, 256
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 60.0
_FULL_SWEEP_EVERY = timedelta(days=1)
_MICROSECOND = timedelta(microseconds=1)
_EVER = datetime.min.replace(tzinfo=UTC)


class _Rule(Struct):
    """One of the two ages, and how far it has been applied."""

    age: timedelta
    query: Query
    """The sessions that it applies to."""
    act: Callable[[str], Awaitable[None]]
    swept_through: datetime = _EVER
    next_full_sweep: datetime = _EVER
    revisit: dict[str, datetime] = {}
    """The sessions that were passed over and are due before the next full sweep, and when."""


class Sweeper:
    def __init__(
        self, retention: Retention, local: LocalSessions, clock: Callable[[], datetime]
    ) -> None:
        self._local = local
        self._store = local.store
        self._clock = clock
        local.holds = self._holds = MailHolds(local.actors)
        self._rules: list[_Rule] = []
        if age := retention.delete_after:
            self._rules.append(_Rule(age, Query(top_level=True), local.delete))
        if age := retention.archive_after:
            self._rules.append(_Rule(age, Query(top_level=True, archived=False), self._archive))
        self._sweeping = asyncio.Lock()
        self._stopping = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = asyncio.create_task(self._run())

    async def stop(self) -> None:
        """The page in hand is finished, since a cancel would release mail before its delete."""
        self._stopping.set()
        if self._task:
            await self._task

    async def _run(self) -> None:
        tenth = min(rule.age for rule in self._rules).total_seconds() / 10
        pause = min(max(tenth, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        while not self._stopping.is_set():
            try:
                await self.sweep()
            except Exception as error:
                log.error("a retention sweep failed, and will be repeated", **failure_fields(error))
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._stopping.wait()

    async def sweep(self) -> None:
        """Do all that is due."""
        async with self._sweeping:
            for rule in self._rules:
                await self._apply(rule, self._clock())

    async def _apply(self, rule: _Rule, now: datetime) -> None:
        cutoff, next_full_sweep = now - rule.age, rule.next_full_sweep
        if now >= next_full_sweep or cutoff < rule.swept_through:  # or the clock has gone back
            next_full_sweep = now + min(rule.age, _FULL_SWEEP_EVERY)
            pages = self._pages(rule.query, _EVER, cutoff)
        else:
            # With a filter, the store would read on past the window in search of a full page.
            pages = self._pages(Query(), rule.swept_through, cutoff)
        visit = partial(self._visit, rule, now, next_full_sweep)
        again = [session_id for session_id, due in rule.revisit.items() if due <= now]
        for start in range(0, len(again), _LARGEST_PAGE):
            await visit(again[start : start + _LARGEST_PAGE])
        async for page in pages:
            await visit([row.id for row in page if rule.query.matches(row) and _is_idle(row)])
        rule.swept_through, rule.next_full_sweep = cutoff, next_full_sweep

    async def _pages(
        self, query: Query, after: datetime, through: datetime
    ) -> AsyncIterator[list[Listing]]:
        query = replace(query, before=(through + _MICROSECOND, ""), limit=_FIRST_PAGE)
        while not self._stopping.is_set():
            rows = [row for row in await self._store.latest(query) if row.updated_at > after]
            yield rows
            if len(rows) < query.limit:
                return
            place, limit = (rows[-1].updated_at, rows[-1].id), min(4 * query.limit, _LARGEST_PAGE)
            query = replace(query, before=place, limit=limit)

    async def _visit(
        self, rule: _Rule, now: datetime, horizon: datetime, roots: Sequence[str]
    ) -> None:
        """They go side by side, so that they share syncs, and a folder's purge."""

        async def visit(root: str) -> None:
            try:
                due = await self._retire(rule, root, now)
            except (SessionNotFound, SessionDamaged):
                due = None
            except Exception as error:  # raising would cancel the others between hold and delete
                log.error("a session was not retired", session_id=root, **failure_fields(error))
                due = now
            if due and due < horizon:
                rule.revisit[root] = due
            else:
                rule.revisit.pop(root, None)

        if not self._stopping.is_set():
            async with asyncio.TaskGroup() as visits:
                for root in roots:
                    visits.create_task(visit(root))

    async def _retire(self, rule: _Rule, root: str, now: datetime) -> datetime | None:
        """Act on a tree if it is due. Returns when to look at it again, if that is known."""
        row = await self._store.journal_of(root).entry(root)  # a shard finds only its own
        if row is None or not rule.query.matches(row):
            return None
        tree = await self._tree(root)
        if not (tree and all(map(_is_idle, tree))):
            return None
        if (due := max([await self._last_active(each) for each in tree]) + rule.age) > now:
            return due
        with self._holds.hold(root, [each.id for each in tree]) as hold:
            if hold.is_quiet and await self._tree(root) == tree and hold.is_quiet:
                await rule.act(root)
                return None
        return now

    async def _tree(self, root: str) -> list[Listing]:
        return [row async for row in self._store.each_row(Query(root=root))]

    async def _last_active(self, row: Listing) -> datetime:
        """Being archived is no activity, or it would put off the delete."""
        last = await self._store.journal_of(row.id).read_back(row.id, limit=1)
        if last and type(last[0].data) is ev.Archived:
            last = await self._store.journal_of(row.id).read_back(row.id, before=row.seq, limit=1)
        return last[0].at if last else row.updated_at

    async def _archive(self, root: str) -> None:
        await self._local.actors.ask(root, SetArchived(True))  # past the hold
        self._local.actors.put_away(root)


def _is_idle(row: Listing) -> bool:
    """Every wait belongs to a running turn. A damaged session may have lost the record of one."""
    return not (row.running or row.queued or row.timers or row.wake_at or row.damage)
