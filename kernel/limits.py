"""The stated limits, and the checks that keep what cannot be stored from reaching the journal."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from greenroom.bus import InvalidArgument

from .errors import LimitExceeded

MIB = 1024 * 1024


class Limits(Struct, frozen=True, kw_only=True):
    """Bounds that real use stays under. Passing one raises `LimitExceeded`, unless noted."""

    message_bytes: int = 32 * MIB
    """One message, with its images, or one call's arguments."""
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
        if not value.isascii():
            value = well_formed(value)
            self.check_size(len(value.encode()), what, limit)
        return value

    def json(self, value: object, what: str, limit: int | None = None) -> Any:
        """A copy of `value` as it will read back from the journal."""
        try:
            try:
                encoded = msgspec.json.encode(value)
            except (UnicodeError, TypeError, RecursionError):
                encoded = msgspec.json.encode(self._walk(value, what, self.nesting))
            self.check_size(len(encoded), what, limit or self.metadata_bytes)
            copy = msgspec.json.decode(encoded)
            if encoded.count(b"[") + encoded.count(b"{") > self.nesting:
                self._walk(copy, what, self.nesting)
            return copy
        except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise InvalidArgument(f"{what} cannot be stored as JSON: {error}") from None

    def metadata(self, value: object) -> dict[str, Any]:
        if value is None:
            return {}
        if not isinstance(value, Mapping):
            raise InvalidArgument(f"metadata must be a mapping, not {type(value).__name__}")
        return dict(self.json(value, "metadata"))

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
            raise LimitExceeded(f"{what} is nested more than {self.nesting} levels deep")
        if isinstance(value, Mapping):
            return {
                self._walk(key, what, levels - 1): self._walk(item, what, levels - 1)
                for key, item in value.items()
            }
        return [self._walk(item, what, levels - 1) for item in value]


def well_formed(text: str) -> str:
    """Put U+FFFD in the place of each half of a surrogate pair, which UTF-8 cannot hold."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
