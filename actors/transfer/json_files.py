"""Finds the items in a saved JSON or JSONL file, and knows the line on which each one starts."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from greenroom.bus import GreenroomError, InvalidArgument
from greenroom.kernel import LimitExceeded

# Unlike msgspec, the standard decoder takes half a surrogate pair, and says where a value ends.
# A hook in Python lets the event loop have the GIL while a thread decodes one long list.
_decode = json.JSONDecoder(object_hook=lambda value: value).raw_decode
_GAP = re.compile(r"[\s,\ufeff]*")
_PUNCTUATION = re.compile(r"[\s,:]*")
_ONE_LINE_OBJECT = re.compile(r"\{.*[^\[\s]\s*(\n\{|\Z)")
_TORN_LINE = re.compile(r"\0+|\{.*")
_MOST_TORN_LINES = 100

Item = tuple[Any, slice]
"""A value, and its place in the text."""


class SavedJson:
    """One item a line, a list of items, or an object that holds such lists."""

    def __init__(self, content: str | bytes, name: str) -> None:
        self.name = name
        self.envelope: dict[str, Any] = {}
        """The object, with None for its lists, once `items` has come that far."""
        self.is_log = False
        """A program appends its lines, and may have been cut off in one, which is then skipped."""
        self.torn_lines = 0
        if not isinstance(content, str):
            content = self._decoded(content)
        self.text = content.replace("\r\n", "\n").replace("\r", "\n").rstrip("\0\x1a")

    def items(self) -> Iterator[Item]:
        wrapped = False
        for count, (value, place) in enumerate(self._values()):
            lists = [] if self.is_log else _lists_in(value)
            if wrapped or (count and (lists or isinstance(value, list))):
                with self.blaming(place.start):
                    raise InvalidArgument("a second conversation starts; give each its own file")
            wrapped = bool(lists) or isinstance(value, list)
            if lists:
                self.envelope = value | dict.fromkeys(lists)
                members = self._members(place.start)
                pairs = zip(members, members, strict=True)
                value = {key: inner.start for (key, _), (_, inner) in pairs}
                for key in lists:
                    yield from self._members(value[key])
            else:
                yield from self._members(place.start) if wrapped else [(value, place)]

    def value_at(self, place: slice) -> Any:
        """An item again, so that a reader need not hold them all."""
        return _decode(self.text, place.start)[0]

    @contextmanager
    def blaming(self, offset: int) -> Iterator[None]:
        """Put the file, and the line of `offset`, in front of any refusal."""
        try:
            yield
        except (GreenroomError, msgspec.ValidationError) as error:
            kind = LimitExceeded if isinstance(error, LimitExceeded) else InvalidArgument
            line = self.text.count("\n", 0, offset) + 1
            raise kind(f"{self.name}, line {line}: {error}") from None

    def _decoded(self, content: bytes) -> str:
        encoding = json.detect_encoding(content)
        try:
            # A file that is being written may end within a character.
            return codecs.getincrementaldecoder(encoding)().decode(content)
        except UnicodeDecodeError as error:
            line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
            raise InvalidArgument(
                f"{self.name}, line {line}: it is not {error.encoding.upper()} text; "
                "save the file as UTF-8"
            ) from None

    def _values(self) -> Iterator[Item]:
        end = 0
        while (start := self._after(_GAP, end)) < len(self.text):
            try:
                value, end = _decode(self.text, start)
            except json.JSONDecodeError as error:
                torn = self.is_log and _TORN_LINE.match(self.text, start)
                if torn and self.torn_lines < _MOST_TORN_LINES:
                    end, self.torn_lines = torn.end(), self.torn_lines + 1
                    continue
                # The decoder notices a cut-off line of JSONL only on a later one.
                with self.blaming(start if _ONE_LINE_OBJECT.match(self.text, start) else error.pos):
                    raise InvalidArgument(
                        f"it is not JSON: {error.msg.removesuffix(' at')}"
                    ) from None
            except (RecursionError, ValueError):
                with self.blaming(start):
                    raise LimitExceeded("it is nested too deep, or a number is too long") from None
            yield value, slice(start, end)

    def _members(self, opening: int) -> Iterator[Item]:
        """The values of the sound list at `opening`, or the keys and values of the object."""
        end = opening + 1
        while self.text[start := self._after(_PUNCTUATION, end)] not in "]}":
            value, end = _decode(self.text, start)
            yield value, slice(start, end)

    def _after(self, skipped: re.Pattern[str], offset: int) -> int:
        found = skipped.match(self.text, offset)
        return found.end() if found else offset


def _lists_in(value: object) -> list[str]:
    """The keys under which an object holds a conversation, in order."""
    if not isinstance(value, dict):
        return []
    if isinstance(value.get("messages"), list):
        return ["messages"]
    if "role" in value or "type" in value or "topic" in value:
        return []
    return [key for key in ("items", "input", "output") if isinstance(value.get(key), list)]


def as_object(item: object) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise InvalidArgument('it is not an object with a "role" and a "content"')
    return item
