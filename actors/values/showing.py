"""Values as a tenant sees them: with the ids that it knows its sessions by."""

from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from greenroom.bus import Event
from greenroom.bus.tenancy import split
from greenroom.kernel import Restarted

from . import events as ev
from . import records

T = TypeVar("T")

_ID_FIELDS: dict[type, tuple[str, ...]] = {
    Restarted: ("name",),
    records.SessionInfo: ("id", "parent", "forked_from"),
    records.Approval: ("session_id",),
    records.Question: ("session_id",),
    records.Restoration: ("session_id",),
    records.Closing: ("state",),
    records.SavedState: ("agents",),
    ev.SessionCreated: ("ancestors", "forked_from"),
    ev.SessionUpdated: ("child",),
    ev.ChildTotal: ("session_id",),
    ev.ToolStarted: ("child",),
    ev.ToolFinished: ("orphan",),
    ev.ChildStopped: ("session_id",),
    ev.SignalPassed: ("session_id",),
}
"""The fields that hold ids of sessions, or structs that do."""


def shown(value: T) -> T:
    """`value` is an event, one of our structs or an id, or a tuple of them."""
    return _shown(value)  # type: ignore[no-any-return]


def _shown(value: Any) -> Any:
    if isinstance(value, str):
        return split(value)[1]
    if isinstance(value, tuple):
        return tuple(map(_shown, value))
    if isinstance(value, Event):
        data = _shown(value.data) if isinstance(value.data, Struct) else value.data
        return value.as_seen_by_tenant(data)
    if fields := _ID_FIELDS.get(type(value)):
        return replace(value, **{name: _shown(getattr(value, name)) for name in fields})
    return value
