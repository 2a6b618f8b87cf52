"""Finds the conversation in a Claude Code transcript, whose lines form a tree.

Each line names its parent, and a rewind starts a new branch. The conversation is the path from the
root to the last message, with what belongs to that path but hangs beside it: the other calls of a
reply, their results, and a summary. Only links and places are held, and no content.
"""

from typing import Any

from msgspec import Struct

from .chat_formats import listed

# These can be written at the end of a turn, as the child of a line from its start.
_WRITTEN_LATE = ("api_error", "stop_hook_summary")


class Line(Struct, eq=False, gc=False):
    place: slice
    uuid: str
    parent: str | None
    previous: str | None
    """The line before it in the file, which stands in for a parent that was never written."""
    is_message: bool
    is_compaction: bool
    """It is a compaction's boundary or its summary."""
    reply: tuple[str, str] | None
    """The same for all the lines of one reply, which has a line for each of its parts."""
    calls: list[str]
    answers: list[str]


class Tree:
    def __init__(self) -> None:
        self.lines: dict[str, Line] = {}
        self._last: str | None = None

    def add(self, item: dict[str, Any], place: slice) -> bool:
        """Add a line, unless it is a copy of an earlier one."""
        uuid = str(item.get("uuid") or place.start)
        if uuid in self.lines:
            return False
        is_boundary = item.get("subtype") == "compact_boundary"
        parent = item.get("parentUuid", self._last)
        if is_boundary:
            parent = str(item.get("logicalParentUuid"))
        if item.get("subtype") in _WRITTEN_LATE or (is_boundary and parent not in self.lines):
            parent = self._last
        message = item["message"] if is_message(item) else {}
        blocks = [block for block in listed(message.get("content")) if isinstance(block, dict)]
        self.lines[uuid] = Line(
            place,
            uuid,
            parent=None if parent is None else str(parent),
            previous=self._last,
            is_message=bool(message),
            is_compaction=is_boundary or bool(item.get("isCompactSummary")),
            reply=(str(message["id"]), str(item.get("requestId"))) if message.get("id") else None,
            calls=[str(each.get("id")) for each in blocks if each.get("type") == "tool_use"],
            answers=[str(each["tool_use_id"]) for each in blocks if "tool_use_id" in each],
        )
        self._last = uuid
        return True

    def conversation(self) -> list[Line]:
        path = self._path()
        replies = {line.reply for line in path if line.reply}
        ranks = {line.uuid: rank for rank, line in enumerate(path)}
        calls = {
            call for line in self.lines.values() if line.reply in replies for call in line.calls
        }
        calls.update(call for line in path for call in line.calls)
        rank, is_past_the_end = -1, False
        for line in self.lines.values():
            follows = line.parent in ranks and (line.is_compaction or is_past_the_end)
            if line.uuid in ranks:
                rank = ranks[line.uuid]
                is_past_the_end |= line is path[-1]
            elif follows or line.reply in replies or not calls.isdisjoint(line.answers):
                ranks[line.uuid] = rank
        kept = (line for line in self.lines.values() if line.uuid in ranks)
        return sorted(kept, key=lambda line: ranks[line.uuid])

    def _path(self) -> list[Line]:
        line = next((each for each in reversed(self.lines.values()) if each.is_message), None)
        climbed: dict[str, Line] = {}
        while line and line.uuid not in climbed:
            climbed[line.uuid] = line
            if line.parent is None:
                break
            line = self.lines.get(line.parent) or self.lines.get(line.previous or "")
        return list(reversed(climbed.values()))


def is_message(item: dict[str, Any]) -> bool:
    return item.get("type") in ("user", "assistant") and isinstance(item.get("message"), dict)
