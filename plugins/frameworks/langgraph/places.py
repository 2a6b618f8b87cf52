"""Names the place in a graph from which a request or a call is made, alike in every replay.

Task ids differ from one replay to the next. A task's step and path do not, but say nothing of the
graphs around it, so each subgraph and each thread of a `batch` is noted as it is entered.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from contextvars import ContextVar
from hashlib import blake2b
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config
from msgspec import Struct, field

from ..turn import HostedTurn
from .codec import Codec


class Round(Struct):
    """One invocation of the top graph: from the turn's start or a pause, to the next."""

    turn: HostedTurn
    codec: Codec
    listed_tools: Collection[str]
    guarded: dict[str, Any]
    """The decisions that are allowed on each call that must be approved. See `approvals`."""
    entered: Counter[str] = field(default_factory=Counter)
    _calls: dict[object, asyncio.Event] = {}

    @asynccontextmanager
    async def calling(self, identity: object) -> AsyncIterator[None]:
        """When one tool of a `ToolNode` raises or pauses, the others go on with no owner.

        A retry of the node waits here for such a call, and so finds its result.
        """
        while earlier := self._calls.get(identity):
            await earlier.wait()
        self._calls[identity] = asyncio.Event()
        try:
            yield
        finally:
            self._calls.pop(identity).set()

    async def calls_finished(self) -> None:
        while self._calls:
            await next(iter(self._calls.values())).wait()


class Place(Struct, frozen=True):
    round: Round
    graph: str = ""
    """Names this invocation of a subgraph."""
    task: str = ""
    thread: str = ""
    """Names a thread that `task` has started."""

    def scope(self) -> str:
        task = self._task()
        return self.thread if task == self.task else task

    def in_subgraph(self) -> "Place":
        return Place(self.round, self._next("graph"))

    def in_thread(self) -> "Place":
        return Place(self.round, self.graph, self._task(), self._next("thread"))

    def _task(self) -> str:
        metadata = (var_child_runnable_config.get() or {}).get("metadata", {})
        return _short(self.graph, metadata.get("langgraph_step"), metadata.get("langgraph_path"))

    def _next(self, kind: str) -> str:
        stem = f"{self.scope()} {kind}"
        self.round.entered[stem] += 1
        return _short(stem, self.round.entered[stem])


here: ContextVar[Place] = ContextVar("place in a hosted graph")


def _short(*parts: object) -> str:
    return blake2b(repr(parts).encode(), digest_size=8).hexdigest()
