"""Reads a Codex rollout: Responses items, among lines that repeat them or record settings."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from ..values.events import SessionUpdated
from ..values.messages import Message
from .chat_formats import listed, read_messages, read_time
from .json_files import Item, as_object
from .reading import Entry, Reading, compaction
from .responses_items import read_fragment, whole_replies

# Codex writes these to its model in the user's name. The first kind only sets Codex up.
_SETUP = (
    *("<environment_context>", "<user_instructions>", "# AGENTS.md instructions"),
    *("<skill>", "<turn_aborted>", "<recommended_plugins>"),
    "Warning: apply_patch was requested via ",
    "Warning: The maximum number of unified exec processes ",
    "Warning: Your account was flagged for potentially high-risk ",
)
# These are part of the conversation, but a rollback does not count one as a turn.
_NOTICES = (
    *("<user_shell_command>", "<subagent_notification>", "<hook_prompt"),
    *("<codex_internal_context", "<goal_context>"),
)
_REPEATS = (
    *("user_message", "agent_message", "agent_reasoning", "agent_reasoning_raw_content"),
    "item_completed",
)


def is_rollout(line: dict[str, Any]) -> bool:
    match line:
        case {"type": "session_meta" | "response_item" | "event_msg", "payload": dict()}:
            return True
        case {"id": _, "timestamp": _, "instructions": _}:  # the header of an early version
            return "role" not in line
    return False


def read_rollout(items: Iterable[Item], reading: Reading) -> Iterator[Entry]:
    rollout = _Rollout(reading)
    for line, place in items:
        with reading.saved.blaming(place.start):
            rollout.take(as_object(line), place)
    yield from whole_replies(rollout.entries)
    if rollout.title:
        yield rollout.title


class _Rollout:
    def __init__(self, reading: Reading) -> None:
        self.entries: list[Entry] = []
        self.title: Entry | None = None
        self._reading = reading
        self._turns: list[int] = []
        """Where each of the user's turns starts in `entries`."""
        self._provider = "openai"
        self._model: str | None = None

    def take(self, line: dict[str, Any], place: slice) -> None:
        reading, payload = self._reading, line.get("payload")
        match line.get("type"), payload:
            case "response_item", dict():
                self._take_item(reading.checked(payload), place, read_time(line))
            case "inter_agent_communication", dict():
                self._take_agent_message(reading.checked(payload), place, read_time(line))
            case "compacted", dict():
                self._take_compaction(reading.checked(payload), place, read_time(line))
            case "event_msg", {"type": "thread_rolled_back", "num_turns": int(turns)}:
                self._roll_back(turns)
            case "event_msg", {"type": "thread_name_updated", "thread_name": str(title)}:
                self.title = Entry(place, SessionUpdated(title))
            case "event_msg", {"type": kind} if kind in _REPEATS:
                reading.leave_out("duplicate")
            case str(), None:  # early versions wrote items bare
                self._take_item(reading.checked(line), place, None)
            case kind, _:
                self._take_settings(kind, payload)
                reading.leave_out("bookkeeping")

    def _take_settings(self, kind: object, payload: object) -> None:
        text = self._reading.limits.text
        match kind, payload:
            case "session_meta", dict(header):
                self._provider = text(header.get("model_provider") or "openai", "a provider", 1024)
                if header.get("history_base"):
                    self._reading.leave_out("earlier history")
            case "turn_context", {"model": str(model)}:
                self._model = f"{self._provider}:{text(model, 'a model', 1024)}"

    def _take_item(self, item: dict[str, Any], place: slice, at: datetime | None) -> None:
        is_fragment = item.get("type", "message") != "message"
        match item:
            case {"type": "agent_message"}:
                self._take_agent_message(item, place, at)
                return
            case {"output": {"content": content, "success": success}}:
                item = item | {"output": content, "status": "failed" if success is False else None}
        for message in read_fragment(item, self._reading) if is_fragment else self._said(item):
            if message.role == "user" and not message.text.startswith(_NOTICES):
                self._turns.append(len(self.entries))
            model = self._model if message.role == "assistant" else None
            self.entries.append(Entry(place, replace(message, at=at, model=model), is_fragment))

    def _take_agent_message(self, item: dict[str, Any], place: slice, at: datetime | None) -> None:
        """A subagent's task or its answer. Codex counts it as a turn, even if it is encrypted."""
        self._turns.append(len(self.entries))
        if not (blocks := listed(item.get("content"))):
            self._reading.leave_out("agent_message item")
            return
        said = {"role": "user", "content": blocks, "author": item.get("author")}
        for message in read_messages(said, self._reading):
            self.entries.append(Entry(place, replace(message, at=at)))

    def _said(self, item: dict[str, Any]) -> Iterator[Message]:
        role, blocks = item.get("role"), listed(item.get("content"))
        if role in ("developer", "system"):
            kept = []
        else:
            kept = [block for block in blocks if role != "user" or not _is_setup(block)]
        self._reading.leave_out("injected context", len(blocks) - len(kept))
        if kept:
            said = {"role": role, "content": kept, "phase": item.get("phase")}
            yield from read_messages(said, self._reading)

    def _take_compaction(self, payload: dict[str, Any], place: slice, at: datetime | None) -> None:
        replacement = [as_object(item) for item in listed(payload.get("replacement_history"))]
        summary = payload.get("message")
        if replacement and not self.entries:  # a fork's file can open with its parent's summary
            for item in replacement:
                self._take_item(item, place, at)
        elif summary and isinstance(summary, str):
            # Codex keeps the user's recent requests in front of its summary.
            requests = (item for item in replacement if item.get("role") == "user")
            texts = [message.text for item in requests for message in self._said(item)]
            if not (texts and summary in texts[-1]):
                texts.append(summary)
            self.entries.append(Entry(place, compaction("\n\n".join(texts), at)))
        else:
            self._reading.leave_out("encrypted summary")

    def _roll_back(self, turns: int) -> None:
        if turns > 0 and self._turns:
            start = self._turns[-turns:][0]
            self._reading.leave_out("abandoned branch", len(self.entries) - start)
            del self.entries[start:], self._turns[-turns:]


def _is_setup(block: object) -> bool:
    text = block.get("text") if isinstance(block, dict) else block
    return isinstance(text, str) and text.lstrip().startswith(_SETUP)
