"""Makes a session of a file: an export, a session's own file, or plain chat messages.

The whole file is read and checked before anything is stored, and then stored as one decision.
Only the record is taken. Inputs, turns, timers and approvals are left behind, so nothing runs.
"""

import asyncio
import os
from collections.abc import Iterator
from datetime import UTC
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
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
from ..values.history import paired
from ..values.messages import Message, Reasoning, Text, ToolCall, ToolResult
from ..values.records import MemoryEntry
from .chat_formats import read_messages
from .json_files import SavedJson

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


class _Round(Struct):
    """A message and its results, with the other events that came before the next message."""

    messages: list[Message] = []
    others: list[ev.ContextCompacted | ev.HistorySaved | ev.ActorSaved | Record] = []
    saved: list[ev.ActorSaved] = []
    """By its calls. They go before it, so that any fork that has the round has them."""


class _History:
    """Puts each result behind its call, whatever ids the two have."""

    def __init__(self) -> None:
        self._rounds = [_Round()]
        self._open: list[tuple[str, ToolCall, _Round]] = []
        """Unanswered calls, each with the id that it came with. The last that fits is answered."""
        self._numbers = count()

    def add(self, message: Message) -> None:
        parts, calls = list(message.parts), []
        self._rounds.append(current := _Round())
        for place, part in enumerate(parts):
            if isinstance(part, ToolCall):
                parts[place] = call = replace(part, id=f"call {next(self._numbers)}")
                calls.append((part.id, call, current))
        current.messages.append(replace(message, parts=tuple(parts)))
        self._open += reversed(calls)

    def answer(self, message: Message, result: ToolResult) -> bool:
        """Add a result, and say whether a call was waiting for it."""
        for place in reversed(range(len(self._open))):
            given_id, call, its_round = self._open[place]
            by_name = result.name in ("", call.name) and its_round is self._rounds[-1]
            if given_id == result.call_id if given_id and result.call_id else by_name:
                del self._open[place]
                result = replace(result, call_id=call.id, name=call.name)
                its_round.messages.append(replace(message, parts=(result, *message.parts[1:])))
                return True
        return False

    def note(self, other: ev.ContextCompacted | ev.HistorySaved | ev.ActorSaved | Record) -> None:
        last = self._rounds[-1]
        if isinstance(other, ev.ActorSaved) and self._open and self._open[-1][2] is last:
            last.saved.append(other)
        else:
            last.others.append(other)

    def __iter__(self) -> Iterator[object]:
        """Event data, in which a summary always stands for whole rounds."""
        round_ends: dict[str, str] = {}
        for number, each in enumerate(self._rounds):
            # The messages of a round share one id, which then names the last of them.
            round_id = f"round {number}"
            round_ends.update((message.id, round_id) for message in each.messages)
            yield from each.saved
            yield from (replace(message, id=round_id) for message in paired(each.messages))
            for other in each.others:
                if isinstance(other, ev.ContextCompacted):
                    through = round_ends.get(other.through, "")
                    round_ends[other.summary.id] = own_id = f"summary {next(self._numbers)}"
                    other = ev.ContextCompacted(replace(other.summary, id=own_id), through)
                yield other


class _Reader:
    def __init__(self, limits: Limits) -> None:
        self.row = Listing(id="")
        """The record of the session that was saved."""
        self._limits = limits
        self._history = _History()
        self._memory: dict[tuple[str, str], MemoryEntry] = {}
        self._has_holes = False

    def read(self, content: str | bytes, name: str) -> list[object]:
        saved = SavedJson(content, name)
        for item, place in saved.items():
            with saved.blaming(place.start):
                if not isinstance(item, dict):
                    raise InvalidArgument('it is not an object with a "role" and a "content"')
                if "topic" in item and "data" in item and "role" not in item:
                    self._take_record(item, saved.text[place])
                else:
                    checked = self._limits.json(item, "the message", self._longest_item)
                    for message in read_messages(checked, self._limits):
                        self._take_message(message)
        with saved.blaming(0):
            history = [*self._preface(saved.envelope), *self._history, *self._memory.values()]
            if not (history or self.row.id):
                raise InvalidArgument("the file holds no messages")
            return [*history, *self._totals()]

    @property
    def _longest_item(self) -> int:
        """Escapes make JSON up to six times as long as the text in it."""
        return 6 * (self._limits.message_bytes + self._limits.metadata_bytes)

    def _preface(self, envelope: dict[str, Any]) -> Iterator[Message]:
        """Take what stands beside `messages`."""
        if isinstance(title := envelope.get("title"), str):
            self._update(ev.SessionUpdated(title))
        if isinstance(metadata := envelope.get("metadata"), dict):
            self._update(ev.SessionUpdated(metadata=metadata))
        if system := envelope.get("system"):
            item = {"role": "system", "content": system}
            checked = self._limits.json(item, "the system prompt", self._longest_item)
            for message in read_messages(checked, self._limits):
                if message.role != "system":
                    raise InvalidArgument("the system prompt holds a tool's result")
                yield self._checked(message)

    def _totals(self) -> Iterator[ev.SessionUpdated]:
        row = self.row
        if row.usage or row.todos or row.models:
            change = checks.update(self._limits, usage=row.usage or None, todos=row.todos)
            # This runtime may lack a provider that the one which will run the session has.
            yield replace(change, models=self._limits.metadata(row.models))

    def _take_record(self, item: dict[str, Any], line: str) -> None:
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
            data = loose.json(item["data"], "the record", self._longest_item)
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
        message = self._checked(message)
        if message.usage:
            self.row.usage += message.usage
        if (result := message.result) is None:
            self._history.add(message)
        # A repair may have lost the call. The session itself then passes over the result too.
        elif not (self._history.answer(message, result) or self._has_holes):
            which = f" {result.call_id!r:.60}" if result.call_id else ""
            raise InvalidArgument(f"it is a tool's result, but no call{which} before it lacks one")

    def _checked(self, message: Message) -> Message:
        limits = self._limits
        results = sum(isinstance(part, ToolResult) for part in message.parts)
        if results != (message.role == "tool") or (results and not message.result):
            raise InvalidArgument("a tool message, and no other, opens with one result")
        if message.tool_calls and message.role != "assistant":
            raise InvalidArgument(f"a {message.role} message cannot call a tool")
        texts = [part.text for part in message.parts if isinstance(part, _WITH_TEXT)]
        size = len("".join(texts).encode()) + checks.image_bytes(limits, message.images)
        limits.check_size(size, "the message", limits.message_bytes)
        for call in message.tool_calls:
            limits.json(call.arguments, "a call", limits.message_bytes)
        try:
            at = message.at.astimezone(UTC) if message.at and message.at.tzinfo else None
        except OverflowError:
            raise InvalidArgument("its time is out of range") from None
        return replace(message, at=at, metadata=limits.metadata(message.metadata))
