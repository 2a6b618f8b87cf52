"""A subscription that is read on behalf of a callback."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from .errors import GreenroomError, RuntimeStopped, check_loop
from .event import Event
from .log import Log, failure_fields
from .retry import backoff
from .subscriptions import NamedSubscription, Subscription

log = Log("greenroom.bus")

_FIRST_RETRY, _LONGEST_RETRY = 0.05, 30.0


class Attachment:
    """Hands each event of an entered subscription to a callback, one at a time, until closed.

    A failing callback is logged. A live subscription then moves on, while a named one offers
    the same event again with backoff, since it promises every event.
    """

    def __init__(self, subscription: Subscription, callback: Callable[[Event], object]) -> None:
        self._subscription = subscription
        self._callback = callback
        self._closing = asyncio.Event()
        self._closed_by_callback = False
        self._task = asyncio.create_task(self._pump())

    @property
    def closed(self) -> bool:
        return self._task.done()

    async def close(self, grace: float = 0) -> None:
        """Stop delivering, after up to `grace` seconds for the events already waiting.

        Called by the callback, it takes effect when the callback returns.
        """
        check_loop(self._task.get_loop())
        if asyncio.current_task() is self._task:
            self._closed_by_callback = True
            return
        self._closing.set()
        if grace:
            self._subscription.stop()
            await asyncio.wait([self._task], timeout=grace)
        self._task.cancel()
        await asyncio.wait([self._task])
        await self._leave(asyncio.CancelledError)

    async def _leave(self, error_type: type[BaseException] | None) -> None:
        subscription = self._subscription
        with suppress(GreenroomError):  # an unsaved cursor only means that events come again
            try:
                if isinstance(subscription, NamedSubscription):  # a stopped one leaves that to us
                    await subscription.save()
            finally:
                await subscription.__aexit__(error_type)

    async def _pump(self) -> None:
        while True:
            try:
                async for event in self._subscription:
                    await self._deliver(event)
                    if self._closed_by_callback:
                        await self._leave(None)
                        return
            except RuntimeStopped:
                return
            except GreenroomError as error:
                log.error("subscription stalled", name=self._subscription.name, error=str(error))
                await asyncio.sleep(1)

    async def _deliver(self, event: Event) -> None:
        name = self._subscription.name
        for failures in count(1):
            try:
                if inspect.isawaitable(outcome := self._callback(event)):
                    await outcome
                return
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if self._task.cancelling():
                    raise
                log.error(
                    "subscriber failed",
                    name=name,
                    topic=event.topic,
                    session_id=event.session_id,
                    **failure_fields(error),
                )
            if name is None:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(backoff(failures, _FIRST_RETRY, _LONGEST_RETRY)):
                    await self._closing.wait()
                raise RuntimeStopped("the event is left for the next consumer")
