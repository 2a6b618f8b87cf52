"""The rules for all that a session stores outside its turns."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from greenroom.kernel import LimitExceeded, SessionExists

from ..values import events as ev
from ..values.messages import NO_USAGE, Message, ToolCall, ToolResult, Usage
from ..values.records import MemoryEntry
from .decision import Command, Decision
from .transcript import with_call_ids


class Create(Command, frozen=True):
    created: ev.SessionCreated
    history: Sequence[object] = ()
    """Event data for a fork or an import to begin with. Its messages get new ids."""

    creates = True

    def decide(self, d: Decision) -> None:
        for _ in self.steps(d):
            pass

    def steps(self, d: Decision) -> Iterator[None]:
        """`decide`, with a pause after each item of the history, which can be very long."""
        if d.state.listing.seq:
            raise SessionExists.named(d.state.listing.id)
        d.emit(self.created)
        new_ids: dict[str, str] = {}
        for data in self.history:
            if isinstance(data, Record):
                d.emit(data.data, None, data.topic)
            elif isinstance(data, Message):
                d.emit(_copied(d, data, new_ids))
            elif isinstance(data, ev.ContextCompacted):
                through = new_ids.get(data.through, "")
                d.emit(ev.ContextCompacted(_copied(d, data.summary, new_ids), through))
            else:
                d.emit(data)
            yield


def _copied(d: Decision, message: Message, new_ids: dict[str, str]) -> Message:
    """A message under new ids, and without the usage that belongs to the original."""
    new_ids[message.id] = message_id = d.new_id("m")
    parts = list(with_call_ids(message.parts, message_id))
    for place, (old, new) in enumerate(zip(message.parts, parts, strict=True)):
        if isinstance(old, ToolResult):
            parts[place] = replace(old, call_id=new_ids[old.call_id])
        elif isinstance(old, ToolCall) and isinstance(new, ToolCall):
            new_ids[old.id] = new.id
    return replace(message, id=message_id, parts=tuple(parts), at=message.at or d.now, usage=None)


class AddMessage(Command, frozen=True):
    message: Message

    def decide(self, d: Decision) -> None:
        d.require_open("add a message")
        d.require_idle("add a message")
        d.emit(replace(self.message, id=d.new_id("m"), at=d.now))


class Update(Command, frozen=True):
    change: ev.SessionUpdated | MemoryEntry | ev.MemoryRemoved

    def decide(self, d: Decision) -> None:
        d.require_writable("change it")
        change, state, limits = self.change, d.state, d.limits
        if isinstance(change, MemoryEntry):
            is_new = change.key not in state.memory.get(change.namespace, ())
            if is_new and sum(map(len, state.memory.values())) >= limits.memory_entries:
                raise LimitExceeded(f"memory holds {limits.memory_entries:,} entries; remove some")
        elif isinstance(change, ev.MemoryRemoved):
            if change.key not in state.memory.get(change.namespace, ()):
                return
        elif change.metadata:
            limits.metadata(state.listing.metadata | change.metadata)
        d.emit(change)


class Record(Command, frozen=True):
    """Store an event under an application's own topic."""

    topic: str
    data: Any

    def decide(self, d: Decision) -> None:
        d.require_writable("change it")
        d.emit(self.data, d.state.listing.running, self.topic)


class SetArchived(Command, frozen=True):
    archived: bool

    def decide(self, d: Decision) -> None:
        if self.archived != d.state.listing.archived:
            if self.archived:
                d.require_idle("archive it")
            d.emit(ev.Archived() if self.archived else ev.Unarchived())


class Compact(Command, frozen=True):
    summary: Message
    through: str
    usage: Usage
    turn_id: str | None

    def decide(self, d: Decision) -> None:
        if any(message.id == self.through for message in d.state.context):
            message = replace(self.summary, id=d.new_id("m"), at=d.now)
            d.emit(ev.ContextCompacted(message, self.through, self.usage), self.turn_id)
        elif self.usage:  # another compaction came first, but this one was still paid for
            d.emit(ev.SessionUpdated(usage=self.usage, touch=False), self.turn_id)


class CountChild(Command, frozen=True):
    total: ev.ChildTotal

    def decide(self, d: Decision) -> None:
        total, turn, counted = self.total, d.state.turn, NO_USAGE
        if earlier := d.state.children.get(total.session_id):
            if (total.created_at, total.seq) <= (earlier.created_at, earlier.seq):
                return
            if total.created_at == earlier.created_at:  # or else the id was deleted and made again
                counted = earlier.usage
        if total.usage != counted:
            called = total.session_id in d.state.listing.children.values()
            change = ev.SessionUpdated(usage=total.usage.since(counted), child=total, touch=False)
            d.emit(change, turn.id if turn and called else None)


class SuggestTitle(Command, frozen=True):
    title: str

    def decide(self, d: Decision) -> None:
        if not (d.state.listing.title or d.state.listing.archived):
            d.emit(ev.SessionUpdated(title=self.title, touch=False))


class Bookkeeping(Command, frozen=True):
    """An event that is stored whatever state the session is in."""

    fact: ev.UsageReported | ev.ChildStopped | ev.SessionUpdated

    def decide(self, d: Decision) -> None:
        d.emit(self.fact)
