"""Finds the items in a saved JSON or JSONL file, and knows the line on which each one starts."""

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

Item = tuple[Any, slice]
"""A value, and its place in the text."""


class SavedJson:
    """One item a line, a list of items, or an object that has such a list as its `messages`."""

    def __init__(self, content: str | bytes, name: str) -> None:
        self.name = name
        self.envelope: dict[str, Any] = {}
        """What stands beside `messages`, once `items` has come that far."""
        if not isinstance(content, str):
            content = self._decoded(content)
        self.text = content.replace("\r\n", "\n").replace("\r", "\n").rstrip("\0\x1a")

    def items(self) -> Iterator[Item]:
        wrapped = False
        for count, (value, place) in enumerate(self._values()):
            is_envelope = isinstance(value, dict) and isinstance(value.get("messages"), list)
            if wrapped or (count and (is_envelope or isinstance(value, list))):
                with self.blaming(place.start):
                    raise InvalidArgument("a second conversation starts; give each its own file")
            if is_envelope:
                self.envelope = {key: each for key, each in value.items() if key != "messages"}
                members = self._members(place.start)
                pairs = zip(members, members, strict=True)
                value, place = {key: member for (key, _), member in pairs}["messages"]
            wrapped = isinstance(value, list)
            yield from self._members(place.start) if wrapped else [(value, place)]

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
            return content.decode(encoding)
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
