"""Makes a session of a file: an export, a session's own file, or another program's conversation.

The whole file is read and checked before anything is stored, and then stored as one decision.
Only the record is taken. Inputs, turns, timers and approvals are left behind, so nothing runs.
"""

import asyncio
import os
from collections.abc import Iterator
from datetime import UTC
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from greenroom.bus import Event, InvalidArgument
from greenroom.bus.patterns import check_own_topic
from greenroom.kernel import LimitExceeded, Limits
from greenroom.kernel.journal import AT_ONCE, BadRecord, Codec
from greenroom.kernel.journal.record import NEWEST_VERSION, is_built_in

from ..rules.listing import Listing, fold
from ..rules.record import Record
from ..session.agents import AgentRegistry
from ..values import checks
from ..values import events as ev
from ..values.messages import Message, Reasoning, Text, ToolResult
from ..values.records import LEFT_OUT, MemoryEntry
from .formats import read_entries, read_envelope
from .json_files import SavedJson
from .reading import Entry, Reading
from .rounds import History

_WITH_TEXT = (Text, Reasoning, ToolResult)
_KEPT = (
    *(ev.SessionCreated, ev.SessionUpdated, Message),
    *(ev.ContextCompacted, ev.HistorySaved, MemoryEntry, ev.MemoryRemoved, ev.ActorSaved),
)


async def read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        return await asyncio.to_thread(Path(path).read_bytes)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        raise InvalidArgument(f"cannot read {path!s:.1000}: {why}") from None


async def read_session(
    agents: AgentRegistry, content: str | bytes, name: str, title: str | None, agent: str | None
) -> tuple[ev.SessionCreated, list[object]]:
    """The first event of the session that `content` holds, and the history that follows it."""
    if not isinstance(content, (str, bytes)):
        raise InvalidArgument(f"an import is text or bytes, not {type(content).__name__}")
    reader, limits = _Reader(agents.limits), agents.limits
    limits.check_size(len(str(name)), "the name", limits.metadata_bytes)
    history = await asyncio.to_thread(reader.read, content, name)
    row = reader.row
    if agent is None:  # a runtime that has no agents only keeps the store, and cannot judge
        usable = row.agent and (agents.find(row.agent) or not any(agents))
        agent = row.agent if usable else agents.default
    title = row.title if title is None else limits.text(title, "the title", limits.metadata_bytes)
    return ev.SessionCreated(agent, title, row.metadata), history


class _Reader:
    def __init__(self, limits: Limits) -> None:
        self.row = Listing(id="")
        """The record of the session that was saved."""
        self._limits = limits
        self._history = History()
        self._memory: dict[tuple[str, str], MemoryEntry] = {}
        self._has_holes = False

    def read(self, content: str | bytes, name: str) -> list[object]:
        saved = SavedJson(content, name)
        reading = Reading(saved, self._limits)
        for entry in read_entries(reading):
            with saved.blaming(entry.place.start):
                self._take_entry(entry, reading)
        with saved.blaming(0):
            history = [*self._preface(reading), *self._history, *self._memory.values()]
            if not (history or self.row.id):
                raise InvalidArgument("the file holds no messages")
            reading.leave_out("torn line", saved.torn_lines)
            reading.leave_out("missing result", 0 if self.row.id else self._history.unanswered)
            if counts := dict(reading.left_out.most_common()):
                self._update(ev.SessionUpdated(metadata={LEFT_OUT: counts}))
            return [*history, *self._totals()]

    def _take_entry(self, entry: Entry, reading: Reading) -> None:
        match entry.data:
            case dict(record):
                self._take_record(record, reading.saved.text[entry.place], reading.longest_item)
            case Message() as message if reading.is_transcript or entry.is_fragment:
                # Such logs have results as they finished, and may begin after a result's call.
                self._history.sorts_results = True
                if not self._place(message):
                    reading.leave_out("result without a call")
            case data:
                self._take(data)

    def _preface(self, reading: Reading) -> Iterator[Message]:
        for data in read_envelope(reading):
            if isinstance(data, Message):
                yield self._checked(data)
            else:
                self._update(data)

    def _totals(self) -> Iterator[ev.SessionUpdated]:
        row = self.row
        if row.usage or row.todos or row.models:
            change = checks.update(self._limits, usage=row.usage or None, todos=row.todos)
            # This runtime may lack a provider that the one which will run the session has.
            yield replace(change, models=self._limits.metadata(row.models))

    def _take_record(self, item: dict[str, Any], line: str, longest: int) -> None:
        topic, session_id = item["topic"], str(item.get("session_id"))
        if (version := item.get("v", 1)) not in range(1, NEWEST_VERSION + 1):
            raise InvalidArgument(
                f"it is in format {version!r:.20}, and this greenroom reads up to format "
                f"{NEWEST_VERSION}; upgrade greenroom"
            )
        if "crc" in item:
            try:
                Codec.parse(line.encode(errors="replace"))
            except BadRecord as error:
                raise InvalidArgument(f'{error}; if it was edited, remove its "crc"') from None
        if self.row.id not in ("", session_id):
            raise InvalidArgument("a second session starts; give each its own file")
        self.row.id = session_id
        self._has_holes |= topic == ev.LOST
        if not isinstance(topic, str):
            raise InvalidArgument("its topic is not text")
        if is_built_in(version, topic) and ev.STORED.get(topic) in _KEPT:
            # The record's own lists and objects do not count towards the nesting of its values.
            loose = replace(self._limits, nesting=self._limits.nesting + 4)
            data = loose.json(item["data"], "the record", longest)
            self._take(msgspec.convert(data, ev.STORED[topic]))
        elif topic in ev.LIVE or not is_built_in(version, topic):
            check_own_topic(topic)
            data = self._limits.json(item["data"], "the data", self._limits.message_bytes)
            self._history.note(Record(topic=topic, data=data))

    def _take(self, data: object) -> None:
        limits = self._limits
        match data:
            case ev.SessionCreated(agent, title, metadata):
                self.row.agent = limits.text(agent, "the agent", limits.metadata_bytes)
                self._update(ev.SessionUpdated(title))
                self.row.metadata = limits.metadata(metadata)
            case ev.SessionUpdated():
                self._update(data)
            case Message():
                self._take_message(data)
            case ev.ContextCompacted(summary):
                if summary.role == "tool" or summary.tool_calls:
                    raise InvalidArgument("a summary cannot call a tool or be its result")
                self._history.note(replace(data, summary=self._checked(summary)))
                self.row.usage += data.usage
            case ev.HistorySaved():
                self._history.note(data)
            case ev.ActorSaved(name, state):
                name, state = checks.name(limits, name, "actor"), limits.json(state, "the state")
                self._history.note(ev.ActorSaved(name, state))
            case MemoryEntry(namespace, key, value):
                names = checks.name(limits, namespace, "namespace"), checks.name(limits, key, "key")
                self._memory[names] = MemoryEntry(*names, limits.json(value, "the value"))
                if len(self._memory) > limits.memory_entries:
                    raise LimitExceeded(f"memory holds at most {limits.memory_entries:,} entries")
            case ev.MemoryRemoved(namespace, key):
                self._memory.pop((namespace, key), None)

    def _update(self, change: ev.SessionUpdated) -> None:
        row, limits = self.row, self._limits
        fold(row, Event(change.topic, None, None, None, AT_ONCE, change))
        if change.title:
            row.title = limits.text(row.title, "the title", limits.metadata_bytes)
        if change.metadata:
            row.metadata = limits.metadata(row.metadata)

    def _take_message(self, message: Message) -> None:
        # A repair may have lost the call. The session itself then passes over the result too.
        if not (self._place(message) or self._has_holes):
            which = f" {message.call_id!r:.60}" if message.call_id else ""
            raise InvalidArgument(f"it is a tool's result, but no call{which} before it lacks one")

    def _place(self, message: Message) -> bool:
        """Add a message, unless it is a result for which no call waits."""
        message = self._checked(message)
        if message.usage:
            self.row.usage += message.usage
        if result := message.result:
            return self._history.answer(message, result)
        self._history.add(message)
        return True

    def _checked(self, message: Message) -> Message:
        limits = self._limits
        results = sum(isinstance(part, ToolResult) for part in message.parts)
        if results != (message.role == "tool") or (results and not message.result):
            raise InvalidArgument("a tool message, and no other, opens with one result")
        if message.tool_calls and message.role != "assistant":
            raise InvalidArgument(f"a {message.role} message cannot call a tool")
        texts = [part.text for part in message.parts if isinstance(part, _WITH_TEXT)]
        size = len("".join(texts).encode()) + checks.image_bytes(limits, message.images)
        size += checks.document_bytes(limits, message.documents)
        limits.check_size(size, "the message", limits.message_bytes)
        for call in message.tool_calls:
            limits.json(call.arguments, "a call", limits.message_bytes)
        try:
            at = message.at.astimezone(UTC) if message.at and message.at.tzinfo else None
        except OverflowError:
            raise InvalidArgument("its time is out of range") from None
        return replace(message, at=at, metadata=limits.metadata(message.metadata))
