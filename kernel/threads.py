"""Supervision for `pykka.ThreadingActor`s, whose own mailboxes and refs die with them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pykka
from pykka.messages import ProxyCall, ProxyGetAttr

from . import pykka_bridge as bridge
from .cell import LoopActor
from .errors import ActorFailed


class ThreadHost(LoopActor):
    """Runs a threading actor (the guest) from a cell, and passes it one message at a time.

    A thread cannot be killed. One that is stuck when its incarnation ends is abandoned: it is a
    daemon, it gets no more messages, and its answer is discarded.
    """

    def __init__(self, make: Callable[[], pykka.ThreadingActor]) -> None:
        super().__init__()
        self._guest = make()
        self._guest_ref = self._guest.actor_ref
        self._ended: asyncio.Future[Exception | None] = self.actor_inbox.loop.create_future()
        self._stuck = False

    async def on_start(self) -> None:
        cell, guest = self.actor_inbox, self._guest

        def on_end(error: Exception | None) -> None:
            with suppress(RuntimeError):  # the loop closed before an abandoned thread came back
                cell.loop.call_soon_threadsafe(self._guest_ended, error)

        bridge.bind_ref(self.actor_ref, guest)
        cell.guest_class = type(guest)
        # Answered once the guest's own on_start is over.
        ready = bridge.ask_thread(self._guest_ref, ProxyGetAttr(("actor_urn",)))
        cell.worker_thread = bridge.start_thread(guest, on_end)
        try:
            await ready
        except pykka.ActorDeadError:
            failure = await asyncio.shield(self._ended)
            raise failure or ActorFailed(f"{cell.name!r} stopped as it started") from None
        self._ended.add_done_callback(self._end_with_guest)

    def _guest_ended(self, error: Exception | None) -> None:
        self._ended.set_result(error)

    def _end_with_guest(self, ended: asyncio.Future[Exception | None]) -> None:
        if self.actor_inbox.actor is self:
            self.actor_inbox.end(ended.result())

    async def deliver(self, message: object) -> Any:
        try:
            return await bridge.ask_thread(self._guest_ref, message)
        except asyncio.CancelledError:
            self._stuck = True
            raise

    async def on_stop(self) -> None:
        running = not self._ended.done()
        self._guest_ref.stop(block=False)
        if running and not self._stuck and (failure := await asyncio.shield(self._ended)):
            raise failure  # for the cell to log

    async def on_failure(self, exception_type: Any, exception_value: Any, traceback: Any) -> None:
        if self._guest_ref.is_alive():
            # The guest was asked, so pykka has not told it of the failure.
            details = (exception_type, exception_value, traceback)
            self._guest_ref.tell(ProxyCall(("on_failure",), details, {}))
        await self.on_stop()
