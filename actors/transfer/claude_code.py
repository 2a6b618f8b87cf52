"""Reads a Claude Code transcript: Anthropic's messages, among lines of bookkeeping."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from ..values.events import SessionUpdated
from ..values.messages import PDF
from .chat_formats import listed, read_messages, read_time
from .claude_code_tree import Line, Tree, is_message
from .json_files import Item, as_object
from .reading import LATEST, Entry, Reading, compaction

_LOCAL_COMMAND = ("<command-name>", "<local-command-")


def is_transcript(line: dict[str, Any]) -> bool:
    return "role" not in line and ("parentUuid" in line or is_message(line))


def read_transcript(items: Iterable[Item], reading: Reading) -> Iterator[Entry]:
    main, sidechains = Tree(), Tree()
    titles: dict[str, Entry] = {}
    for value, place in items:
        with reading.saved.blaming(place.start):
            item = as_object(value)
        match item:
            case {"customTitle": str(title)} | {"aiTitle": str(title)} if "parentUuid" not in item:
                titles[str(item.get("type"))] = Entry(place, SessionUpdated(title))
            case {"type": "summary", "summary": str(title), "leafUuid": str(leaf)}:
                titles[leaf] = Entry(place, SessionUpdated(title))
                reading.leave_out("bookkeeping")
            case _ if is_transcript(item):
                is_aside = item.get("isSidechain") or item.get("parent_tool_use_id")
                if not (sidechains if is_aside else main).add(item, place):
                    reading.leave_out("duplicate")
            case _:
                reading.leave_out("bookkeeping")
    if any(line.is_message for line in main.lines.values()):
        reading.leave_out("sidechain", len(sidechains.lines))
    else:  # a subagent's own file
        reading.leave_out("bookkeeping", len(main.lines))
        main = sidechains
    lines = main.conversation()
    messages = sum(line.is_message for line in main.lines.values())
    abandoned = messages - sum(line.is_message for line in lines)
    reading.leave_out("abandoned branch", abandoned)
    reading.leave_out("bookkeeping", len(main.lines) - len(lines) - abandoned)

    conversation = _Conversation(reading)
    for group in _grouped(lines):
        with reading.saved.blaming(group[0].place.start):
            yield from conversation.read(group)
    # A `summary` line may be about another session, so it counts only if its leaf is here.
    keys = ["custom-title", "ai-title", *(line.uuid for line in reversed(lines))]
    yield from [titles[key] for key in keys if key in titles][:1]


def _grouped(lines: list[Line]) -> list[list[Line]]:
    """Each reply's lines together, ahead of whatever was written between them, and others alone."""
    groups: list[list[Line]] = []
    reply: list[Line] = []
    for line in lines:
        if reply and line.reply == reply[0].reply:
            reply.append(line)
            continue
        groups.append(group := [line])
        if line.is_message and not line.answers:
            reply = group if line.reply else []
    return groups


class _Conversation:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._last = ""
        """The id of the last message that is not a result."""
        self._before: dict[str, str] = {}
        """For each line, what `_last` was when it was read."""
        self._through: str | None = LATEST
        """What the next summary stands for. With None, it is an ordinary message."""

    def read(self, group: list[Line]) -> Iterator[Entry]:
        reading, first = self._reading, group[0]
        item = reading.saved.value_at(first.place)
        self._before.update((line.uuid, self._last) for line in group)
        if item.get("subtype") == "compact_boundary":
            self._through = self._summarised(item)
            return
        if not (blocks := self._content(item, group)):
            return
        role, model, at = "user", None, read_time(item)
        if item.get("type") == "assistant" and first.is_message:
            role, named = "assistant", item["message"].get("model")
            model = f"anthropic:{reading.limits.text(named, 'a model', 1024)}" if named else None
        for message in read_messages({"role": role, "content": reading.checked(blocks)}, reading):
            if first.is_compaction and self._through is not None:
                yield Entry(first.place, compaction(message.text, at, self._through))
                self._through = LATEST
            elif message.role == "tool":
                yield Entry(first.place, replace(message, at=at))
            else:
                self._last = first.uuid
                yield Entry(first.place, replace(message, id=first.uuid, at=at, model=model))

    def _summarised(self, boundary: dict[str, Any]) -> str | None:
        """A compaction may keep some messages, either after its summary or before it."""
        match boundary.get("compactMetadata"):
            case {"preservedSegment": {"anchorUuid": anchor}} if anchor == boundary.get("uuid"):
                return None
            case {"preservedSegment": {"headUuid": str(head)}}:
                return self._before.get(head, LATEST)
        return LATEST

    def _content(self, item: dict[str, Any], group: list[Line]) -> list[Any]:
        leave_out = self._reading.leave_out
        match item:
            case {"type": "attachment", "attachment": dict(attachment)}:
                if blocks := _attached(attachment):
                    return blocks
                leave_out("injected context")
            case _ if not group[0].is_message:
                leave_out(f"{item.get('type')} item" if "message" in item else "bookkeeping")
            case {"isApiErrorMessage": True} | {"message": {"model": "<synthetic>"}}:
                leave_out("error notice")
            case {"isMeta": True} if not group[0].is_compaction:
                # A PDF that a tool has read comes in such a line.
                blocks = listed(item["message"].get("content"))
                files = [each for each in blocks if isinstance(each, dict) and "text" not in each]
                leave_out("injected context", len(files) < len(blocks))
                return files
            case {"type": "user", "message": {"content": str(text)}} if text.startswith(
                _LOCAL_COMMAND
            ):
                leave_out("local command")
            case _:
                rest = (self._reading.saved.value_at(line.place) for line in group[1:])
                contents = (listed(each["message"].get("content")) for each in (item, *rest))
                return [block for content in contents for block in content]
        return []


def _attached(attachment: dict[str, Any]) -> list[Any]:
    """What the user typed while a turn ran, or a file that they named with `@`."""
    match attachment:
        case {"type": "queued_command", "prompt": prompt}:
            return listed(prompt)
        case {"type": "file", "content": {"type": "text", "file": {"content": str(text)}}}:
            source = {"type": "text", "data": text}
        case {"type": "file", "content": {"type": "pdf", "file": {"base64": str(data)}}}:
            source = {"media_type": PDF, "data": data}
        case _:
            return []
    return [{"type": "document", "source": source, "title": attachment.get("filename")}]
