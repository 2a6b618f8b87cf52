"""The one shape of everything that is stored or published."""

from datetime import UTC, datetime
from functools import partial
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import force_setattr

from .tenancy import split, tenant_of

GAP = "bus.gap"
DELETED = "session.deleted"

VERSION_1_TOPICS = frozenset(
    """
    actor.restarted approval.requested approval.resolved bus.gap child.stopped context.compacted
    input.accepted input.due journal.lost memory.removed memory.stored message.added
    session.archived session.closed session.created session.deleted session.quarantined
    session.restored session.unarchived session.unquarantined session.updated tool.finished
    tool.progress tool.started turn.delta turn.finished turn.paused turn.reset turn.resumed
    turn.started usage.reported
    """.split()  # noqa: SIM905
)
"""The only topics that an application cannot use. Never add to it: any other name may be in use."""


class Event(Struct, frozen=True, gc=False):
    """A fact. A stored event has a `seq`, from 1 and without gaps; a live event has none."""

    topic: str
    session_id: str | None
    turn_id: str | None
    seq: int | None
    at: datetime
    data: Any
    built_in: bool = False
    """Whether it is the runtime's. An application may use the name of a newer built-in topic."""

    def __post_init__(self) -> None:
        if not self.built_in and self.topic in VERSION_1_TOPICS:
            force_setattr(self, "built_in", True)

    @property
    def tenant(self) -> str | None:
        return tenant_of(self.session_id)

    def as_seen_by_tenant(self, data: Any) -> "Event":
        """With `data`, and the id by which its tenant knows the session."""
        tenant, name = split(self.session_id) if self.session_id else (None, None)
        fields = (self.topic, name, self.turn_id, self.seq, self.at, data, self.built_in)
        return TenantEvent(*fields, tenant or self.tenant)


class TenantEvent(Event, frozen=True, gc=False):
    """An event whose `session_id` does not say whose it is."""

    owner: str | None = None

    @property
    def tenant(self) -> str | None:
        return self.owner


class Gap(Struct, frozen=True, gc=False):
    """Data of `bus.gap`: a live subscriber fell behind and lost `missed` events at this point."""

    missed: int


class Deleted(Struct, frozen=True):
    """Data of `session.deleted`, the tombstone. It holds no content."""

    topic: ClassVar[str] = DELETED


utc_now = partial(datetime.now, UTC)
"""The real clock."""
