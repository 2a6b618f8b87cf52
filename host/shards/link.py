"""The calling end of the connection to one shard, whichever process that shard is now.

One Ray call at a time carries all the waiting requests, and another fetches all the waiting
answers and events. So each direction keeps its order, and batches grow with the load.
"""

import asyncio
import pickle
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar

from msgspec import Struct

from greenroom.bus import (
    GAP,
    Event,
    Gap,
    GreenroomError,
    Log,
    RuntimeStopped,
    Subscription,
    utc_now,
)
from greenroom.kernel import MailboxFull, StoreLocked

from .wire import SILENCE_SECONDS, Answer, Request, ShardLost, ShardUnavailable, pack, take_batch

T = TypeVar("T")

_log = Log("greenroom.shards")

_RETRY_SECONDS = 0.1
_MOST_UNSENT = 200_000


class _Waiter(Struct):
    future: asyncio.Future[Any]
    since: float
    sent: bool = False
    promised: bool = False


class _Tap(Struct):
    subscription: Subscription
    again: bytes | None
    """The arguments that make it again after a break, unless its reader does so."""


class Link:
    """`find` gives the shard's Ray actor. A front end's link keeps the shard from stopping."""

    def __init__(
        self, number: int, find: Callable[[], Awaitable[Any]], patience: float, *, front: bool
    ) -> None:
        self.number = number
        self.id = uuid.uuid4().hex
        self.front = front
        self.actor: Any = None
        self.up = asyncio.Event()
        self.was_up = False
        self.failure: Exception | None = None
        """Why the last attempt to reach the shard failed."""
        self._find = find
        self._patience = patience
        self._loop = asyncio.get_running_loop()
        self._numbers = count(1)
        self._unsent: list[Request] = []
        self._wakeup = asyncio.Event()
        self._waiters: dict[int, _Waiter] = {}
        self._taps: dict[int, _Tap] = {}
        self._closed = False
        self._tasks = [asyncio.create_task(self._run()), asyncio.create_task(self._expire())]

    async def call(self, method: str, *arguments: object, plain: bool = True) -> Any:
        """Waits for a shard that is away. Raises `ShardLost` if it goes after the call is sent."""
        if len(self._unsent) >= _MOST_UNSENT:
            raise MailboxFull(f"too many calls wait for shard {self.number}; try again later")
        packed = pack(arguments, plain=plain)
        number, waiter = self._expect()
        self._post(number, method, packed)
        try:
            return await waiter.future
        finally:
            if self._waiters.pop(number, None) and waiter.sent:
                self._post(number, "cancel", b"")

    def promise(self) -> tuple[int, asyncio.Future[Any]]:
        """A number under which the shard may answer later. An error comes as the result."""
        number, waiter = self._expect()
        waiter.sent = waiter.promised = True
        return number, waiter.future

    def forget(self, promise: int) -> None:
        self._waiters.pop(promise, None)

    async def tap(
        self, subscription: Subscription, method: str, *arguments: object
    ) -> tuple[int, Any]:
        """Have events offered to `subscription` until `untap`. Returns a number, and the answer."""
        number = next(self._numbers)
        tap = self._taps[number] = _Tap(subscription, None)
        try:
            answer = await self.call(method, number, *arguments)
        except BaseException:
            self.untap(number)
            raise
        if method == "tap":
            tap.again = pack((number, *arguments))
        return number, answer

    def untap(self, number: int) -> None:
        if self._taps.pop(number, None) and self.up.is_set():
            self._post(number, "cancel", b"")

    async def close(self) -> None:
        self._closed = True
        self._fail(lambda _: True, RuntimeStopped("the runtime has stopped"))
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    def _expect(self) -> tuple[int, _Waiter]:
        if self._closed:
            raise RuntimeStopped("the runtime has stopped")
        number = next(self._numbers)
        self._waiters[number] = waiter = _Waiter(self._loop.create_future(), self._loop.time())
        return number, waiter

    def _post(self, number: int, method: str, arguments: bytes) -> None:
        self._unsent.append((number, method, arguments))
        self._wakeup.set()

    async def _run(self) -> None:
        while True:
            try:
                self.actor = await self._find()
                await self._exchange(
                    await _within_timeout(self.actor.attach.remote(self.id, self.front))
                )
            except Exception as error:
                self.failure = getattr(error, "cause", None) or error
            if self.up.is_set():
                self._break()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _exchange(self, token: str) -> None:
        lasting = {number: tap.again for number, tap in self._taps.items() if tap.again}
        self._unsent[:0] = [(number, "tap", again) for number, again in lasting.items()]
        self.up.set()
        self.was_up, self.failure = True, None
        both = [asyncio.create_task(way(token)) for way in (self._send, self._receive)]
        try:
            done, _ = await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in both:
                task.cancel()
            await asyncio.gather(*both, return_exceptions=True)

    async def _send(self, token: str) -> None:
        while True:
            self._wakeup.clear()
            while self._unsent:
                await asyncio.sleep(0)  # callers that were woken together share a batch
                if batch := [each for each in take_batch(self._unsent) if self._mark_sent(each)]:
                    await _within_timeout(self.actor.deliver.remote(token, batch))
            await self._wakeup.wait()

    def _mark_sent(self, request: Request) -> bool:
        """Say if the request is still wanted."""
        if waiter := self._waiters.get(request[0]):
            waiter.sent = True
        return bool(waiter) or request[1] == "cancel" or request[0] in self._taps

    async def _receive(self, token: str) -> None:
        while True:
            for answer in await _within_timeout(self.actor.collect.remote(token)):
                self._take(answer)

    def _take(self, answer: Answer) -> None:
        number, kind, packed = answer
        try:
            value = pickle.loads(packed)
        except Exception as error:
            unreadable = ShardUnavailable(f"shard {self.number} sent what cannot be read: {error}")
            kind, value = ("gap", 1) if kind == "event" else ("error", unreadable)
        if tap := self._taps.get(number):
            if kind == "error":  # its tenant was deleted, or another took its name during a break
                tap.subscription.revoke()
            else:  # a value says that the tap has been made again
                tap.subscription.offer(value if kind == "event" else _gap(value or 0))
        elif (waiter := self._waiters.pop(number, None)) and not waiter.future.done():
            if kind == "error" and not waiter.promised:
                waiter.future.set_exception(value)
            else:
                waiter.future.set_result(value)

    def _break(self) -> None:
        self.up.clear()
        if self.front:  # to another shard, an orderly stop looks the same
            _log.warning("shard.lost", shard=self.number, error=type(self.failure).__name__)
        lost = ShardLost(
            f"shard {self.number} was lost during the call, which may or may not have taken effect"
        )
        self._fail(lambda waiter: waiter.sent, lost)
        self._unsent = [request for request in self._unsent if request[0] in self._waiters]
        for tap in self._taps.values():
            if tap.again is None:
                tap.subscription.offer(_gap(0))

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(min(self._patience, 1) / 4)
            if self._unsent and not self.up.is_set():
                why = f": {self.failure}" if isinstance(self.failure, GreenroomError) else ""
                away = ShardUnavailable(
                    f"shard {self.number} has been away for {self._patience:g} s{why}"
                )
                oldest = self._loop.time() - self._patience
                self._fail(lambda waiter: waiter.since < oldest, away)  # noqa: B023
                self._unsent = [each for each in self._unsent if each[0] in self._waiters]

    def _fail(self, concerned: Callable[[_Waiter], bool], error: GreenroomError) -> None:
        for number in [number for number, waiter in self._waiters.items() if concerned(waiter)]:
            waiter = self._waiters.pop(number)
            with suppress(asyncio.InvalidStateError):  # its caller was cancelled
                (waiter.future.set_result if waiter.promised else waiter.future.set_exception)(
                    error
                )


async def persist(attempt: Callable[[], Awaitable[T]]) -> T:
    """Try again when the shard is lost or displaced. Its link bounds the wait for the next."""
    while True:
        try:
            return await attempt()
        except (ShardLost, StoreLocked):
            await asyncio.sleep(_RETRY_SECONDS)


async def _within_timeout(call: Awaitable[Any]) -> Any:
    async with asyncio.timeout(SILENCE_SECONDS):
        return await call


def _gap(missed: int) -> Event:
    """0 stands for a number that is not known."""
    return Event(GAP, None, None, None, utc_now(), Gap(missed))
