"""What the readers of all formats share: the file, the limits, and a count of what is left out."""

from collections import Counter
from datetime import datetime
from typing import Any, NamedTuple

from greenroom.kernel import Limits, well_formed

from ..values.events import ContextCompacted, SessionUpdated
from ..values.messages import SUMMARY, Message, Text
from .json_files import SavedJson

LATEST = "the latest message"
"""As a summary's `through`: it stands for all that came before it."""

_MOST_KINDS = 50


class Entry(NamedTuple):
    """Something that a reader found, with the place that a refusal should name."""

    place: slice
    data: Message | ContextCompacted | SessionUpdated | dict[str, Any]
    """A dict is one of greenroom's own records."""
    is_fragment: bool = False
    """It is a Responses item that has no role, and so may be only a part of a message."""


class Reading:
    def __init__(self, saved: SavedJson, limits: Limits) -> None:
        self.saved = saved
        self.limits = limits
        self.left_out: Counter[str] = Counter()

    @property
    def is_transcript(self) -> bool:
        """Whether a program wrote the file as it ran. What is unknown in it is then left out."""
        return self.saved.is_log

    @property
    def longest_item(self) -> int:
        """Escapes make JSON up to six times as long as the text in it."""
        return 6 * (self.limits.message_bytes + self.limits.metadata_bytes)

    def checked(self, value: object, what: str = "the message") -> Any:
        """`value` as it can be stored."""
        return self.limits.json(value, what, self.longest_item)

    def leave_out(self, kind: str, count: int = 1) -> None:
        """`kind` may quote the file, so the kinds are bounded in length and number."""
        kind = well_formed(kind[:60])
        if kind not in self.left_out and len(self.left_out) >= _MOST_KINDS:
            kind = "other"
        if count:
            self.left_out[kind] += count


def compaction(text: str, at: datetime | None, through: str = LATEST) -> ContextCompacted:
    summary = Message("user", (Text(text),), at=at, metadata={SUMMARY: True})
    return ContextCompacted(summary, through)
