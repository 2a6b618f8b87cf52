"""The stated limits, and the checks that keep what cannot be stored from reaching the journal."""

from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import msgspec
from msgspec import Struct

from greenroom.bus import InvalidArgument

from .errors import LimitExceeded

MIB = 1024 * 1024

_SCALARS = frozenset({int, float, bool, type(None)})


class Limits(Struct, frozen=True, kw_only=True):
    """Bounds that real use stays under. Passing one raises `LimitExceeded`, unless noted."""

    message_bytes: int = 32 * MIB
    """One message, with its images, or one call's arguments."""
    message_images: int = 10_000
    """Images in one message."""
    metadata_bytes: int = MIB
    """A session's or a message's metadata, a title, a todo list, or one memory entry."""
    nesting: int = 100
    """Levels of lists and objects in metadata and arguments."""
    tool_output_bytes: int = 8 * MIB
    """A longer result is cut, and says so."""
    mailbox: int = 10_000
    """Calls waiting for one session."""
    queued_inputs: int = 1_000
    """Inputs and timers waiting in one session, and likewise signals."""
    memory_entries: int = 10_000
    """In one session or shared namespace."""
    context_bytes: int = 64 * MIB
    """The history that an awake session holds. Older rounds stay in the journal only."""
    session_depth: int = 8
    """Generations of children below a root session."""
    incognito_bytes: int = 256 * MIB
    """All incognito sessions together."""
    run_steps: int = 10_000
    """Steps, calls and waits in one run of a workflow or a durable tool."""
    step_bytes: int = 8 * MIB
    """The stored result of one step. A run's results together are bounded by `context_bytes`."""

    def text(self, value: object, what: str, limit: int | None = None) -> str:
        """`value` as text that can be stored."""
        if not isinstance(value, str):
            raise InvalidArgument(f"{what} must be text, not {type(value).__name__}")
        limit = limit or self.message_bytes
        self.check_size(len(value), what, limit)
        if value.isascii():
            return value
        try:
            size = len(value.encode())
        except UnicodeEncodeError:
            value = well_formed(value)
            size = len(value.encode())
        self.check_size(size, what, limit)
        return value

    def json(self, value: object, what: str, limit: int | None = None) -> Any:
        """A copy of `value` as it will read back from the journal."""
        limit = limit or self.metadata_bytes
        self.check_extent(value, what, limit)
        try:
            try:
                encoded = msgspec.json.encode(value)
            except (UnicodeError, TypeError, RecursionError):
                encoded = msgspec.json.encode(self._walk(value, what, self.nesting))
            self.check_size(len(encoded), what, limit)
            copy = msgspec.json.decode(encoded)
            if encoded.count(b"[") + encoded.count(b"{") > self.nesting:
                self.check_extent(copy, what, limit)  # an enum or an attrs class hides its depth
            return copy
        except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise InvalidArgument(f"{what} cannot be stored as JSON: {error}") from None

    def metadata(self, value: object) -> dict[str, Any]:
        if value is None:
            return {}
        if not isinstance(value, Mapping):
            raise InvalidArgument(f"metadata must be a mapping, not {type(value).__name__}")
        return dict(self.json(value, "metadata"))

    def check_extent(self, value: object, what: str, limit: int) -> None:
        """Refuse a value that is too deep or surely too long, before anything is made of it.

        It counts no more bytes than JSON needs, and stops at `limit`. So it is quick even for a
        small value that holds one list many times over, and whose JSON would fill the memory.
        """
        level, size, depth = [value], 0, 0
        while level:
            below: list[object] = []
            for item in level:
                if type(item) in _SCALARS:
                    continue
                if isinstance(item, (str, bytes, bytearray)):
                    size += len(item)
                    if size > limit:
                        break
                elif (members := _members(item)) is not None:
                    if depth >= self.nesting:
                        raise self._too_deep(what)
                    size += 2 * len(members)
                    if size > limit:
                        break
                    below += members
                    if members and isinstance(item, (dict, Mapping)):
                        below += item.values()
            self.check_size(size, what, limit)
            level, depth = below, depth + 1

    def _too_deep(self, what: str) -> LimitExceeded:
        return LimitExceeded(f"{what} is nested more than {self.nesting} levels deep")

    @staticmethod
    def check_size(size: int, what: str, limit: int) -> None:
        if size > limit:
            raise LimitExceeded(f"{what} has {size:,} bytes or more; the limit is {limit:,}")

    def _walk(self, value: object, what: str, levels: int) -> object:
        if isinstance(value, str):
            return well_formed(value)
        if isinstance(value, Struct):
            value = msgspec.structs.asdict(value)
        if isinstance(value, (int, float)) or not isinstance(value, (list, tuple, Mapping)):
            return value
        if not levels:
            raise self._too_deep(what)
        if isinstance(value, Mapping):
            return {
                self._walk(key, what, levels - 1): self._walk(item, what, levels - 1)
                for key, item in value.items()
            }
        return [self._walk(item, what, levels - 1) for item in value]


def _members(value: Any) -> Collection[object] | None:
    """A collection's items, a mapping's keys, or the fields of a record."""
    if isinstance(value, (dict, list, tuple, set, frozenset, Mapping)):
        return value
    if isinstance(value, Struct):
        return [field for field in msgspec.structs.astuple(value) if field is not None]
    if is_dataclass(value):
        return [getattr(value, field.name, None) for field in fields(value)]
    return None


def well_formed(text: str) -> str:
    """Put U+FFFD in the place of each half of a surrogate pair, which UTF-8 cannot hold."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
