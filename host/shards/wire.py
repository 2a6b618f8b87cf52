"""What crosses between processes. Each item is pickled alone, so that a bad one spoils no other."""

import io
import pickle
from contextvars import ContextVar
from typing import Any, Literal

from greenroom.actors import Tool
from greenroom.actors.session.agents import AgentRegistry
from greenroom.actors.tools import process_pickling
from greenroom.bus import InvalidArgument
from greenroom.kernel import JournalError

Request = tuple[int, str, bytes]
"""A number, the name of a method, and its arguments."""
Answer = tuple[int, Literal["value", "error", "event", "gap"], bytes]
"""The number of the request that it answers, or of the tap that it comes from."""

HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 10.0
"""A shard or a caller that is not heard for so long is taken to be gone."""
BATCH_BYTES = 8 << 20

receiver: ContextVar[AgentRegistry] = ContextVar("receiver")


class ShardUnavailable(JournalError):
    """A session's shard is away. The message says whether the call may have taken effect."""


class ShardLost(ShardUnavailable):
    """Contact broke after the call was sent."""


class Detached(Exception):
    """The shard does not know this caller, or is stopping."""


class _Pickler(process_pickling._Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Tool):  # a shard needs the whole tool, and not just its function
            return NotImplemented
        if isinstance(value, AgentRegistry):
            return _receivers_agents, ()
        if isinstance(value, BaseException):  # its __init__ may want more than its args
            return _error, (type(value), value.args), vars(value)
        return super().reducer_override(value)


def _receivers_agents() -> AgentRegistry:
    return receiver.get()


def _error(kind: type[BaseException], args: tuple[object, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


def pack(value: object, *, plain: bool = False) -> bytes:
    """`plain` is faster, for values that are made of greenroom's own types and JSON's."""
    try:
        if plain:
            return pickle.dumps(value)
        _Pickler(file := io.BytesIO()).dump(value)
    except Exception as error:
        raise InvalidArgument(f"this cannot be sent to another process: {error}") from None
    return file.getvalue()


def take_batch(items: list[Any]) -> list[Any]:
    """Remove and return the first requests or answers, as many as suit one call of Ray's."""
    size = count = 0
    while count < len(items) and size < BATCH_BYTES:
        size += len(items[count][2])
        count += 1
    batch, items[:count] = items[:count], []
    return batch
