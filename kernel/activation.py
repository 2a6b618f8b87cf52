"""Virtual actors, as in Orleans: activated by their first message, and passivated when idle.

Passivation is one synchronous step, taken only when the actor has no messages and no tasks. So no
message is lost: it reaches either the old cell or a new one. It also means that `max_active` bounds
the idle actors only. A busy actor is never passivated, and never delays another's activation.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from greenroom.bus import RuntimeStopped

from .cell import Cell, LoopActor
from .environment import Environment, Restarted
from .errors import ActorFailed
from .policy import Policy, RestartBudget

_SWEEP_SECONDS_PER_ACTOR = 2e-5  # keeps sweeping to a few percent of the loop
_PASSIVATED = ActorFailed("the actor was put away")


class VirtualActor(LoopActor):
    """An actor that can be rebuilt from what it has stored."""

    def can_sleep(self) -> bool:
        """Whether it may be passivated. Asked only when it has no messages and no tasks."""
        return True

    def on_sleep(self) -> None:
        """Called in place of `on_stop` when it is passivated."""


class Activations:
    """The active actors of one kind, by key. Each has a restart budget of its own.

    `make(key)` gives the constructor for one activation's incarnations. When the budget is
    spent, the next incarnation's first message is `give_up(error)`.
    """

    def __init__(
        self,
        make: Callable[[str], Callable[[], VirtualActor]],
        give_up: Callable[[BaseException], object],
        environment: Environment,
        policy: Policy,
        *,
        max_active: int,
        idle_seconds: float,
        mailbox: int,
    ) -> None:
        self._make = make
        self._give_up = give_up
        self._environment = environment
        self._policy = policy
        self._max_active = max_active
        self._idle_seconds = idle_seconds
        self._mailbox = mailbox
        self._cells: OrderedDict[str, Cell] = OrderedDict()  # least recently used first
        self._used: set[str] = set()  # since the last idle sweep
        self._budgets: dict[str, RestartBudget] = {}
        self._idle_timer: asyncio.TimerHandle | None = None
        self._trim_timer: asyncio.TimerHandle | None = None
        self._stopped = False
        self.restarts = 0

    def __len__(self) -> int:
        return len(self._cells)

    def __iter__(self) -> Iterator[Cell]:
        return iter(self._cells.values())

    def get(self, key: str) -> Cell | None:
        return self._cells.get(key)

    def ask(self, key: str, message: object, *, urgent: bool = False) -> asyncio.Future[Any]:
        """Send `message` to an actor, activating it if need be. Returns a future of its answer.

        Raises:
            MailboxFull: Its mailbox is full, and the message is not `urgent`.
            RuntimeStopped: `stop` has been called.
        """
        if self._stopped:
            raise RuntimeStopped("the runtime has stopped")
        cell = self._cells.get(key)
        if cell is None:
            cell = self._wake(key)
        else:
            self._cells.move_to_end(key)
        self._used.add(key)
        reply = cell.loop.create_future()
        cell.hand(message, reply, urgent=urgent)
        return reply

    def _wake(self, key: str) -> Cell:
        if len(self._cells) >= self._max_active:
            self._trim(self._max_active - 1, look_at=8)
        cell = Cell(key, self._make(key), self._exited, self._environment, self._mailbox)
        self._cells[key] = cell
        cell.incarnate()
        if self._idle_timer is None:
            self._idle_timer = cell.loop.call_later(self._idle_seconds, self._sweep_idle)
        if self._trim_timer is None and len(self._cells) > self._max_active:
            self._trim_later()
        return cell

    def put_away(self, key: str) -> bool:
        """Passivate an actor if it is idle. Returns whether it is now inactive."""
        if (cell := self._cells.get(key)) is None:
            return True
        actor = cell.actor
        if not (cell.resting and isinstance(actor, VirtualActor) and actor.can_sleep()):
            return False
        del self._cells[key]
        self._used.discard(key)
        self._budgets.pop(key, None)
        cell.close(_PASSIVATED)
        actor.on_sleep()
        return True

    def _trim(self, keep: int, look_at: int | None = None) -> None:
        for key in list(islice(self._cells, look_at)):
            if len(self._cells) <= keep:
                return
            if not self.put_away(key):
                self._cells.move_to_end(key)

    def _trim_later(self) -> None:
        def trim() -> None:
            self._trim_timer = None
            self._trim(self._max_active)
            if len(self._cells) > self._max_active:
                self._trim_later()

        delay = 0.02 + len(self._cells) * _SWEEP_SECONDS_PER_ACTOR
        self._trim_timer = asyncio.get_running_loop().call_later(delay, trim)

    def _sweep_idle(self) -> None:
        for key in [key for key in self._cells if key not in self._used]:
            self.put_away(key)
        self._used = set()
        self._idle_timer = None
        if self._cells:
            loop = asyncio.get_running_loop()
            self._idle_timer = loop.call_later(self._idle_seconds, self._sweep_idle)

    def _exited(self, cell: Cell, error: BaseException | None) -> None:
        error = error or ActorFailed("the actor was stopped")
        budget = self._budgets.setdefault(
            cell.name, RestartBudget(self._policy, self._environment.random)
        )
        delay = budget.spend(cell.loop.time())
        if delay is None:
            del self._budgets[cell.name]
            cell.post(self._give_up(error), urgent=True, first=True)
            delay = self._policy.backoff
        cell.loop.call_later(delay, self._restart, cell, error)

    def _restart(self, cell: Cell, error: BaseException) -> None:
        if not self._stopped:
            cell.restarts += 1
            self.restarts += 1
            cell.incarnate()
            restarted = Restarted(cell.name, cell.restarts, type(error).__name__)
            self._environment.on_restart(restarted, cell.name)

    async def stop(self, seconds: float) -> None:
        """Refuse new messages, then stop every actor, giving each `seconds` to do so."""

        async def stop_one(cell: Cell) -> None:
            await cell.retire(seconds, drain=True)
            cell.close(RuntimeStopped("the runtime has stopped"))

        self._stopped = True
        for timer in filter(None, (self._idle_timer, self._trim_timer)):
            timer.cancel()
        busy = [cell for cell in list(self) if not self.put_away(cell.name)]
        await asyncio.gather(*map(stop_one, busy))
        self._cells.clear()
