"""A subscription that is read on behalf of a callback."""

import asyncio
import heapq
import inspect
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from .errors import GreenroomError, InvalidArgument, RuntimeStopped, check_loop
from .event import Event
from .log import Log, failure_fields
from .sizes import QUEUE_BYTES, weight
from .subscriptions import Delivery, Subscription

log = Log("greenroom.bus")

MOST_CONCURRENCY = 256
_MOST_WAITING = 512


def check_delivery(name: str | None, concurrency: int, max_attempts: int | None) -> None:
    """Raise `InvalidArgument` unless these options of `Bus.attach` can be honoured."""
    if type(concurrency) is not int or not 1 <= concurrency <= MOST_CONCURRENCY:
        raise InvalidArgument(f"concurrency is from 1 to {MOST_CONCURRENCY}, not {concurrency!r}")
    if max_attempts is None:
        return
    if type(max_attempts) is not int or max_attempts < 1:
        raise InvalidArgument(f"max_attempts is None or at least 1, not {max_attempts!r}")
    if name is None:
        raise InvalidArgument("only a named subscription retries, so max_attempts needs a name")


class Attachment:
    """Hands the events of an entered subscription to a callback, until closed.

    Up to `concurrency` calls run at once, oldest event first, and never two for one session. A
    failing callback is logged, and the subscription decides whether the event comes again.
    """

    def __init__(
        self, subscription: Subscription, callback: Callable[[Event], object], concurrency: int = 1
    ) -> None:
        self._subscription = subscription
        self._callback = callback
        self._ready: list[Delivery] = []
        self._behind: dict[str | None, deque[tuple[int, Event, int]]] = {}
        """For each session with an event ready or running, the later ones and their weights."""
        self._void_below: dict[str | None, int] = {}
        """After a failure, the session's deliveries that were under way. They will come again."""
        self._waiting = self._waiting_bytes = 0
        self._has_room = asyncio.Event()
        self._taking = asyncio.Lock()
        self._finishing = self._closed_by_callback = False
        work = self._pump if subscription.name is None and concurrency == 1 else self._work
        self._workers = [asyncio.create_task(work()) for _ in range(concurrency)]
        self._task = asyncio.create_task(self._supervise())

    @property
    def closed(self) -> bool:
        return self._task.done()

    async def close(self, grace: float = 0) -> None:
        """Stop delivering, after up to `grace` seconds for the calls that are running.

        A live subscription also delivers what is waiting in that time. Called by the callback,
        it takes effect when the callback returns.
        """
        check_loop(self._task.get_loop())
        if asyncio.current_task() in self._workers:
            self._finishing = self._closed_by_callback = True
            return
        self._finishing |= self._subscription.name is not None
        if grace:
            self._subscription.stop()
            await asyncio.wait([self._task], timeout=grace)
        self._finishing = True
        for worker in self._workers:
            worker.cancel()
        await asyncio.wait([self._task])
        await self._leave()

    async def _supervise(self) -> None:
        try:
            await asyncio.wait(self._workers)
        finally:
            for worker in self._workers:
                worker.cancel()
        if self._closed_by_callback:
            await self._leave()

    async def _leave(self) -> None:
        with suppress(GreenroomError):  # an unsaved cursor only means that events come again
            try:
                await self._subscription.save()  # a stopped one leaves that to us
            finally:
                await self._subscription.__aexit__(asyncio.CancelledError)

    async def _pump(self) -> None:
        """With no retries and no order to keep, every delta is spared the bookkeeping."""
        while not self._finishing:
            try:
                await self._call(await anext(self._subscription))
            except RuntimeStopped:
                return
            except GreenroomError as error:
                await self._stall(error)

    async def _work(self) -> None:
        """A worker readies at most one event before it takes one, so none needs to wake another."""
        with suppress(RuntimeStopped):
            while not self._finishing:
                if not self._ready:
                    async with self._taking:
                        while not (self._ready or self._finishing):
                            await self._take()
                if not self._finishing:
                    await self._deliver(*heapq.heappop(self._ready))
        if self._finishing:
            self._subscription.stop()
            self._has_room.set()

    async def _take(self) -> None:
        if self._waiting >= _MOST_WAITING or self._waiting_bytes >= QUEUE_BYTES:
            self._has_room.clear()
            await self._has_room.wait()
            return
        try:
            deliveries = await self._subscription.take()
        except RuntimeStopped:
            raise
        except GreenroomError as error:
            await self._stall(error)
            return
        for number, event in deliveries:
            if number < self._void_below.get(event.session_id, 0):
                continue
            if (behind := self._behind.get(event.session_id)) is None:
                self._behind[event.session_id] = deque()
                heapq.heappush(self._ready, (number, event))
            else:
                size = weight(event.data) if len(self._workers) > 1 else 0  # or it is one page
                behind.append((number, event, size))
                self._waiting += 1
                self._waiting_bytes += size
        if self._void_below:
            self._void_below = {s: n for s, n in self._void_below.items() if n > deliveries[-1][0]}

    async def _stall(self, error: GreenroomError) -> None:
        log.error("subscription stalled", name=self._subscription.name, error=str(error))
        await asyncio.sleep(1)

    async def _call(self, event: Event) -> str | None:
        """Returns the type of the exception, if the callback raises one."""
        try:
            if inspect.isawaitable(outcome := self._callback(event)):
                await outcome
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            log.error(
                "subscriber failed",
                name=self._subscription.name,
                topic=event.topic,
                session_id=event.session_id,
                **failure_fields(error),
            )
            return type(error).__name__
        return None

    async def _deliver(self, number: int, event: Event) -> None:
        valid_from = 0
        if (error := await self._call(event)) is None:
            self._subscription.done(number)
        else:
            valid_from = await self._subscription.fail(number, error)
            self._void_below[event.session_id] = valid_from
        behind = self._behind[event.session_id]
        while behind:
            number, later, size = behind.popleft()
            self._waiting -= 1
            self._waiting_bytes -= size
            self._has_room.set()
            if number >= valid_from:
                heapq.heappush(self._ready, (number, later))
                return
        del self._behind[event.session_id]
