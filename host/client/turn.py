"""The handle of a turn in another process, and the waits and streams that a session shares."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

from greenroom.actors import TurnResult, TurnTimeout
from greenroom.actors.ports.session import TurnCalls
from greenroom.actors.values.resuming import StreamPosition
from greenroom.bus import Event

from .caller import Caller
from .calls import Call, R, Stream
from .session_calls import CancelTurn, GetResult, TurnEvents

_POLL_SECONDS = 25.0  # proxies give up on a silent request after 30 or 60
_LATE_SECONDS = 2.0


class RemoteTurn(TurnCalls):
    """See `TurnCalls`. A result's `output` is plain JSON: its type lives in the other process."""

    def __init__(self, caller: Caller, session_id: str, turn_id: str) -> None:
        self.id = turn_id
        self.session_id = session_id
        self._caller = caller

    async def result(self, timeout: float | None = None) -> TurnResult:
        try:
            return await poll(
                self._caller, lambda s: GetResult(self.session_id, self.id, s), timeout
            )
        except TimeoutError:
            raise TurnTimeout(f"turn {self.id} is still running after {timeout} s") from None

    def events(self) -> AsyncGenerator[Event, None]:
        return resumed(self._caller, lambda seq: TurnEvents(self.session_id, self.id, seq), 0)

    async def cancel(self) -> bool:
        return await self._caller.call(CancelTurn(self.session_id, self.id))


async def poll(caller: Caller, wait: Callable[[float], Call[R]], timeout: float | None) -> R:
    """Repeat the call `wait(seconds)` until it answers, or `timeout` raises `TimeoutError`."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    async with asyncio.timeout(None if timeout is None else max(timeout, 0) + _LATE_SECONDS):
        while (left := deadline - time.monotonic()) > _POLL_SECONDS:
            with suppress(TurnTimeout):
                return await caller.call(wait(_POLL_SECONDS))
        return await caller.call(wait(max(left, 0.0)))


async def resumed(
    caller: Caller, stream: Callable[[int], Stream[Event]], after: int
) -> AsyncGenerator[Event, None]:
    """The events of `stream(after)`, taken up again after each break with no gap or repeat."""
    position = StreamPosition(after)
    async with aclosing(caller.follow(lambda: stream(position.after))) as batches:
        async for batch in batches:
            for event in batch or position.restart():
                position.advance(event)
                yield event
