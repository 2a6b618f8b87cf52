"""The top of a supervision tree, where escalation ends."""

from typing import Any, Self, TypeVar, cast

import pykka

from greenroom.bus import RuntimeStopped

from .cell import Cell
from .environment import Environment
from .policy import Policy
from .supervisor import Child, Node, Supervisor

S = TypeVar("S", bound=Supervisor)


class _Guardian(Supervisor):
    """Supervises one actor, and stops when that actor is removed."""

    async def dismiss(self, cell: Cell) -> None:
        await super().dismiss(cell)
        if self.actor_inbox.actor is self:
            self.stop()


class Root:
    """The root supervisor. Its branches are temporary, so one that gives up affects no other."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    @classmethod
    async def start(cls, environment: Environment) -> Self:
        cell = Cell("root", Supervisor, lambda cell, error: None, environment)
        started = cell.loop.create_future()
        cell.incarnate(started)
        await started
        return cls(cell)

    async def group(self, name: str, policy: Policy, kind: type[S] = Supervisor) -> S:  # type: ignore[assignment]
        """Start a supervisor with no children yet. Raises `RuntimeStopped` after `stop`."""
        branch = Child(kind, ((), policy), name=name, restart="temporary")
        return cast(S, _supervisor_in(await _supervisor_in(self._cell).adopt(branch)))

    async def spawn(self, child: Child, policy: Policy) -> pykka.ActorRef[Any]:
        """Start an actor under a supervisor of its own, and return its ref.

        Raises:
            RuntimeStopped: The tree has stopped.
            Exception: Whatever the actor's constructor or `on_start` raised.
        """
        guardian = await self.group(child.label, policy, _Guardian)
        return (await guardian.adopt(child)).ref

    def nodes(self) -> tuple[Node, ...]:
        return Node.of(self._cell, "Supervisor").children

    async def stop(self, seconds: float) -> None:
        """Stop the tree. `seconds` limits the root's own steps, and not its children's."""
        await self._cell.retire(seconds)
        self._cell.close(RuntimeStopped("the runtime has stopped"))


def _supervisor_in(cell: Cell) -> Supervisor:
    if not isinstance(cell.actor, Supervisor):
        raise RuntimeStopped("the runtime has stopped")
    return cell.actor
