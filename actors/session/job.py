"""A job: work that runs beside a session's mail, and reports its result as a command."""

import asyncio
from collections.abc import Callable, Mapping
from datetime import datetime
from types import MappingProxyType
from typing import Any

from msgspec import Struct

from greenroom.bus import Event
from greenroom.bus.copying import isolated
from greenroom.kernel import Cell

from ..ports.session import SessionCalls
from ..ports.tools import Context
from ..rules.decision import Command
from ..rules.state import SessionState
from ..tools.hooks import Hooks
from ..tools.runner import ToolRunners
from ..values import events as ev
from ..values.options import NO_OPTIONS
from .admission import Admission
from .agents import AgentRegistry
from .billing import Billing
from .family import Family
from .instances import Instances
from .outbox import Outbox
from .settings import Settings


class JobServices(Struct, frozen=True):
    """What jobs need of the runtime."""

    settings: Settings
    agents: AgentRegistry
    family: Family
    hooks: Hooks
    tools: ToolRunners
    admission: Admission
    billing: Billing
    open_session: Callable[[str], SessionCalls]
    instances: Instances


class Job:
    """`state` is the actor's own, so it may change at any `await`."""

    task: asyncio.Task[None]
    shown_at: datetime | None = None
    """When it last published a live event."""

    def __init__(
        self,
        services: JobServices,
        cell: Cell,
        outbox: Outbox,
        refresh_jobs: Callable[[], None],
        state: SessionState,
        key: str,
    ) -> None:
        self.services = services
        self.cell = cell
        self.outbox = outbox
        self.refresh_jobs = refresh_jobs
        """Has the scheduler look at the current state again."""
        self.session_id = state.listing.id
        self.state = state
        self.turn = state.turn
        self.key = key

    async def run(self) -> Command | None:
        """Do the work, and return the command that stores its result."""
        raise NotImplementedError

    def show(self, data: ev.Live) -> None:
        """Publish a live event."""
        turn_id, now = self.turn.id if self.turn else None, self.services.settings.clock()
        self.shown_at = now
        self.outbox.show(Event(data.topic, self.session_id, turn_id, None, now, data, True))

    def new_key(self) -> str:
        """The `Context.key` of something that is not done again after a crash."""
        return f"e{self.services.settings.random.getrandbits(96):024x}"

    def context(self, **details: Any) -> Context[Any]:
        row, turn, settings = self.state.listing, self.turn, self.services.settings
        inherited = self.state.inherited
        known: dict[str, Any] = {
            "turn_id": turn and turn.id,
            "turn_metadata": read_only(turn.input.metadata if turn else {}),
            "options": turn.options if turn else NO_OPTIONS,
        }
        return Context(
            deps=settings.deps,
            session=self.services.open_session(row.id),
            session_metadata=read_only(inherited | row.metadata if inherited else row.metadata),
            incognito=row.incognito,
            workspace=settings.workspace_of(row.tenant),
            tenant=row.tenant,
            **known | details,
        )


def read_only(metadata: dict[str, Any]) -> Mapping[str, Any]:
    return MappingProxyType(isolated(metadata) if metadata else {})
