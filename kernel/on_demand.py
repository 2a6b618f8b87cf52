"""A supervisor whose children start when they are first wanted, and stop when they are idle.

Unlike `Activations`, it takes any actor, and runs its `on_start` and `on_stop`.

Invariants:

- A key has at most one child. The next starts only once the last has stopped.
- A child that is borrowed is never put to sleep, so `max_active` bounds the idle ones only.
"""

import asyncio
import heapq
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextvars import Context, ContextVar

from msgspec import Struct

from greenroom.bus import RuntimeStopped

from .cell import Cell
from .errors import Deadlock
from .supervisor import Child, Node, Supervisor

_SHOWN = 50
_STOPPED_AT_ONCE = 1000

_starting: ContextVar[asyncio.Future[None] | None] = ContextVar("starting", default=None)


class Loan(Struct, eq=False):
    """A child, and how many are using it."""

    key: Hashable
    cell: Cell
    sleeps: bool
    borrowers: int = 0


class OnDemand(Supervisor):
    max_active: int
    idle_seconds: float

    async def on_start(self) -> None:
        self._awake: dict[Hashable, Loan] = {}
        self._idle_since: OrderedDict[Hashable, float] = OrderedDict()  # oldest first
        self._changing: dict[Hashable, asyncio.Future[None]] = {}  # starting or stopping
        self._timer: asyncio.TimerHandle | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._awake or key in self._changing

    def borrowers(self, key: Hashable) -> int:
        loan = self._awake.get(key)
        return loan.borrowers if loan else int(key in self._changing)

    async def borrow(
        self, key: Hashable, make: Callable[[], Child], *, sleeps: bool, caller: str | None = None
    ) -> Loan:
        """The child of this key, started as `make()` says if need be. Call `give_back` after.

        Raises:
            RuntimeStopped: This supervisor has stopped.
            Deadlock: The caller is that child's `on_start`.
            Exception: Whatever the child's constructor or `on_start` raised.
        """
        self._require_running()
        while change := self._changing.get(key):
            if change is _starting.get():
                raise Deadlock(f"actor {make().label!r} called itself while it was starting")
            await asyncio.wait([change])
            self._require_running()
        if (loan := self._awake.get(key)) is None:
            loan = self._awake[key] = Loan(key, await self._wake(key, make(), caller), sleeps)
        self._idle_since.pop(key, None)
        loan.borrowers += 1
        loan.cell.caller = caller
        return loan

    def give_back(self, loan: Loan) -> None:
        loan.borrowers -= 1
        if loan.borrowers or not loan.sleeps or self._awake.get(loan.key) is not loan:
            return
        self._idle_since[loan.key] = loan.cell.loop.time()
        while self._idle_since and len(self._awake) > self.max_active:
            self._put_to_sleep(next(iter(self._idle_since)))
        if self._timer is None:
            self._sweep()

    async def remove(self, key: Hashable) -> None:
        """Stop the child of this key, if there is one, once it has handled its messages."""
        while (change := self._changing.get(key)) and not change.done():
            await asyncio.wait([change])
        if key in self._awake:
            await asyncio.wait([self._put_to_sleep(key)])

    def nodes(self) -> tuple[Node, ...]:
        """The 50 children that have the most restarts and mail."""
        cells = heapq.nlargest(_SHOWN, self._children, key=lambda c: (c.restarts, c.depth))
        return tuple(Node.of(cell, self._children[cell].actor_class.__name__) for cell in cells)

    def _require_running(self) -> None:
        if self.actor_inbox.actor is not self:
            raise RuntimeStopped("the runtime has stopped")

    async def _wake(self, key: Hashable, child: Child, caller: str | None) -> Cell:
        async def start() -> Cell:
            self._require_running()
            _starting.set(change)
            return await self.adopt(child, caller)

        loop = self.actor_inbox.loop
        change = self._changing[key] = loop.create_future()
        starting = loop.create_task(start(), context=Context())  # none of the caller's variables
        try:
            return await starting
        except asyncio.CancelledError:
            if starting.done() and not (starting.cancelled() or starting.exception()):
                await self.dismiss(starting.result())
            raise
        finally:
            del self._changing[key]
            change.set_result(None)

    def _put_to_sleep(self, key: Hashable) -> asyncio.Future[None]:
        async def stop(cell: Cell) -> None:
            try:
                await self.dismiss(cell)
            finally:
                del self._changing[key]

        self._idle_since.pop(key, None)
        self._changing[key] = stopping = self.create_task(stop(self._awake.pop(key).cell))
        return stopping

    def _sweep(self) -> None:
        loop, self._timer = self.actor_inbox.loop, None
        while self._idle_since and self._timer is None:
            key, since = next(iter(self._idle_since.items()))
            if (due := since + self.idle_seconds) <= loop.time():
                self._put_to_sleep(key)
            else:
                self._timer = loop.call_at(due, self._sweep, context=Context())

    def on_cut_off(self) -> None:
        self._awake.clear()
        self._idle_since.clear()
        if self._timer:
            self._timer.cancel()

    async def _stop_children(self) -> None:
        """Side by side, since none depends on another."""
        try:
            while cells := self.cells()[:_STOPPED_AT_ONCE]:
                await asyncio.gather(*map(self.dismiss, cells))
        finally:
            await super()._stop_children()
