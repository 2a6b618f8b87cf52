"""Supervision after Erlang/OTP: one generic actor that runs a `Policy` over its children.

Invariants:

- Children start in order and stop in reverse.
- Under `one_for_all` and `rest_for_one`, a child is restarted only while every child before it is
  running. A failure during a backoff replaces the planned restart of the children it affects.
- Each child has its own `shutdown` time, which no time limit of a supervisor above it shortens.
- A supervisor that runs out of restarts stops its children and fails. Its own supervisor then
  handles that failure.
"""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import takewhile
from operator import is_not
from typing import Any

import pykka
from msgspec import Struct

from greenroom.bus import InvalidArgument

from .cell import DEFAULT_CAPACITY, Cell, LoopActor
from .environment import Restarted
from .errors import ActorFailed
from .failures import ActorFailure
from .policy import Policy, Restart, RestartBudget, check_choice
from .threads import ThreadHost


class Child(Struct, frozen=True):
    """How to start a `LoopActor` or a `pykka.ThreadingActor`, and when to restart it.

    Raises:
        InvalidArgument: `actor_class` is neither, or `restart` is unknown.
    """

    actor_class: type[LoopActor] | type[pykka.ThreadingActor]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}
    name: str = ""
    restart: Restart = "permanent"
    shutdown: float = 5.0
    """Its time limit, in seconds, for each step of stopping. See `Cell.retire`."""
    mailbox: int = DEFAULT_CAPACITY

    def __post_init__(self) -> None:
        check_choice("restart", self.restart, Restart)
        kinds = (LoopActor, pykka.ThreadingActor)
        if not (isinstance(self.actor_class, type) and issubclass(self.actor_class, kinds)):
            raise InvalidArgument(
                f"{self.actor_class!r} is not a subclass of LoopActor or pykka.ThreadingActor"
            )

    @property
    def label(self) -> str:
        return self.name or self.actor_class.__name__

    def hatch(self) -> LoopActor:
        make: Any = partial(self.actor_class, *self.args, **self.kwargs)
        actor: LoopActor = make() if issubclass(self.actor_class, LoopActor) else ThreadHost(make)
        return actor


class Node(Struct, frozen=True):
    """One actor in a snapshot of the supervision tree."""

    name: str
    kind: str
    running: bool
    restarts: int
    mailbox: int
    children: tuple["Node", ...] = ()
    failures: tuple[ActorFailure, ...] = ()
    """On a runtime's node: the actors below it that failed last, latest first. Not sessions."""

    @classmethod
    def of(cls, cell: Cell, kind: str) -> "Node":
        children = cell.actor.nodes() if isinstance(cell.actor, Supervisor) else ()
        return cls(cell.name, kind, cell.actor is not None, cell.restarts, cell.depth, children)


class FindChild(Struct, frozen=True):
    """A request to a supervisor. The answer is the ref of the child with this name, or None."""

    name: str


class _Exited(Struct, frozen=True):
    cell: Cell
    error: BaseException | None


class _PlannedRestart(Struct):
    """Shared by the children that one exit stopped. It is `due` once the backoff is over."""

    error: BaseException | None
    due: bool = False


class _RestartDue(Struct, frozen=True):
    """Tells a supervisor to start whichever of its stopped children may start now."""


class Supervisor(LoopActor):
    """Starts `children` and keeps them running. A child may be a supervisor itself."""

    def __init__(self, children: Sequence[Child] = (), policy: Policy = Policy()) -> None:
        super().__init__()
        self._initial = children
        self._policy = policy
        self._budget = RestartBudget(policy, self.actor_inbox.environment.random)
        self._children: dict[Cell, Child] = {}
        self._planned: dict[Cell, _PlannedRestart] = {}
        self._dismissals: set[asyncio.Task[None]] = set()

    async def on_start(self) -> None:
        for child in self._initial:
            await self.adopt(child)

    async def adopt(self, child: Child, caller: str | None = None) -> Cell:
        """Start one more child. If it cannot start, its error is raised here and it is dropped."""
        own = self.actor_inbox
        exited = partial(self._exited, child)
        cell = Cell(
            child.label, child.hatch, exited, own.environment, child.mailbox, child.shutdown
        )
        self._children[cell], cell.caller = child, caller
        started = own.loop.create_future()
        cell.incarnate(started)
        try:
            await started
        except BaseException:
            await self.dismiss(cell)
            raise
        return cell

    async def dismiss(self, cell: Cell) -> None:
        """Stop a child and remove it, after it has handled its queued messages."""
        if (child := self._children.pop(cell, None)) is None:
            return
        self._planned.pop(cell, None)
        if self._planned:  # they may have been waiting for this child
            self._tell_self(_RestartDue())
        # In a task, so that the child keeps its time if the caller is cancelled.
        dismissal = cell.loop.create_task(_stop_and_close(cell, child.shutdown))
        self._dismissals.add(dismissal)
        dismissal.add_done_callback(self._dismissals.discard)
        await asyncio.shield(dismissal)

    def cells(self) -> list[Cell]:
        return list(self._children)

    def nodes(self) -> tuple[Node, ...]:
        return tuple(Node.of(c, spec.actor_class.__name__) for c, spec in self._children.items())

    def _exited(self, child: Child, cell: Cell, error: BaseException | None) -> None:
        is_branch = child.restart == "temporary" and issubclass(child.actor_class, Supervisor)
        if error is not None and not is_branch:  # which fails only because its child has
            cell.environment.failures.add(cell.name, child.actor_class.__name__, error, cell.caller)
        self._tell_self(_Exited(cell, error))

    def _tell_self(self, message: object) -> None:
        if self.actor_inbox.actor is self:
            self.actor_inbox.post(message, urgent=True)

    async def on_receive(self, message: object) -> Any:
        match message:
            case _Exited(cell, error) if cell in self._children and cell.actor is None:
                await self._handle_exit(cell, error)
            case _RestartDue():
                await self._restart_due()
            case FindChild(name):
                return next((cell.ref for cell in self._children if cell.name == name), None)
        return None

    async def _handle_exit(self, cell: Cell, error: BaseException | None) -> None:
        restart = self._children[cell].restart
        if restart == "temporary" or (restart == "transient" and error is None):
            await self.dismiss(cell)
            return
        if cell in self._planned:  # it exited while its group was being stopped
            return
        delay = self._budget.spend(cell.loop.time())
        if delay is None:
            cell.environment.failures.give_up(cell.name, self._children[cell].actor_class.__name__)
            raise RuntimeError(f"child {cell.name!r} has used up its restarts") from error
        cells = self.cells()
        group = {
            "one_for_one": [cell],
            "one_for_all": cells,
            "rest_for_one": cells[cells.index(cell) :],
        }[self._policy.strategy]
        plan = _PlannedRestart(error)
        for member in reversed(group):
            if (child := self._children.get(member)) and child.restart != "temporary":
                self._planned[member] = plan
                await member.retire(child.shutdown)
            else:
                await self.dismiss(member)
        self.create_task(self._back_off(delay, plan))

    async def _back_off(self, delay: float, plan: _PlannedRestart) -> None:
        await asyncio.sleep(delay)
        plan.due = True
        self._tell_self(_RestartDue())

    async def _restart_due(self) -> None:
        for cell in self.cells():
            if (plan := self._planned.get(cell)) is None or not plan.due:
                continue
            if self._policy.strategy != "one_for_one":
                earlier = takewhile(partial(is_not, cell), self._children)
                if any(each.actor is None for each in earlier):
                    return  # that child's restart or dismissal brings us back here
            del self._planned[cell]
            cell.restarts += 1
            started = cell.loop.create_future()
            cell.incarnate(started)
            try:
                await started
            except Exception:
                continue  # the cell reports this as another exit
            cause = type(plan.error).__name__ if plan.error else None
            cell.environment.on_restart(Restarted(cell.name, cell.restarts, cause), None)

    async def on_stop(self) -> None:
        """Stop the children in reverse order, each within its own `shutdown` time."""
        own = self.actor_inbox
        own.stopping_children = own.loop.create_task(self._stop_children())
        await own.stopping_children

    async def on_failure(self, exception_type: Any, exception_value: Any, traceback: Any) -> None:
        await self.on_stop()

    async def _stop_children(self) -> None:
        try:
            if self._dismissals:
                await asyncio.wait(self._dismissals)
            for cell in reversed(self.cells()):
                await self.dismiss(cell)
        finally:  # cancelled: end the rest without waiting
            for cell in self._children:
                cell.end(None)
                cell.close(ActorFailed(f"actor {cell.name!r} has stopped"))


async def _stop_and_close(cell: Cell, seconds: float) -> None:
    try:
        await cell.retire(seconds, drain=True)
    finally:
        cell.close(ActorFailed(f"actor {cell.name!r} has stopped"))
