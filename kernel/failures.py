"""The recent failures of supervised actors. They outlast an actor that is stopped or dropped."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from greenroom.bus import failure_fields

_KEPT = 100


class ActorFailure(Struct, frozen=True, kw_only=True):
    """An actor's last failure. It holds no exception text, since that may quote a message."""

    name: str
    kind: str
    error: str
    """The type of what was raised."""
    where: str
    """The files and lines that it passed through, the innermost last."""
    at: datetime
    count: int
    """How often an actor of this name has failed."""
    session_id: str | None = None
    """The session that had called it last."""
    given_up: bool = False
    """Its supervisor has used up its restarts."""


class Failures:
    """Remembers the 100 actors that failed last."""

    def __init__(self, clock: Callable[[], datetime] = partial(datetime.now, UTC)) -> None:
        self._clock = clock
        self._last: dict[tuple[str, str], ActorFailure] = {}  # oldest first

    def add(self, name: str, kind: str, error: BaseException, session_id: str | None) -> None:
        earlier, fields = self._last.pop((name, kind), None), failure_fields(error)
        self._last[name, kind] = ActorFailure(
            name=name,
            kind=kind,
            error=fields["error"],
            where=fields["where"],
            at=self._clock(),
            count=earlier.count + 1 if earlier else 1,
            session_id=session_id,
        )
        if len(self._last) > _KEPT:
            del self._last[next(iter(self._last))]

    def give_up(self, name: str, kind: str) -> None:
        if last := self._last.get((name, kind)):
            self._last[name, kind] = replace(last, given_up=True)

    def latest(self) -> tuple[ActorFailure, ...]:
        return tuple(reversed(self._last.values()))
