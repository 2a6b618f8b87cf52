"""What a model is told about an exception that a tool did not mean to raise."""

from collections.abc import Iterator

from msgspec import Struct

from greenroom.bus import GreenroomError, failure_fields
from greenroom.kernel import ActorFailed, well_formed

from ..values.errors import OutcomeUnknown, ValidatorRaised

_CAUSES_SHOWN = 10


def describe(error: BaseException, reveal: bool) -> str:
    """The exception's type and, with `reveal`, its text. A group is told by the causes in it.

    The text of a `GreenroomError`, such as a `ToolError` in a group, is meant for the model, and
    is always given.
    """
    if isinstance(error, RaisedInWorker):
        return error.crash.revealed if reveal else error.crash.concealed
    if isinstance(error, BaseExceptionGroup):
        causes = list(dict.fromkeys(describe(cause, reveal) for cause in _causes(error)))
        more = len(causes) - _CAUSES_SHOWN
        return "; ".join(causes[:_CAUSES_SHOWN]) + (f"; and {more} more" if more > 0 else "")
    if isinstance(error, GreenroomError):
        if not reveal and isinstance(inner := error.__context__, ValidatorRaised):
            return f"Invalid arguments: a validator raised {type(inner.__cause__).__name__}"
        return str(error)
    try:
        return f"{type(error).__name__}: {error}" if reveal else type(error).__name__
    except Exception:  # its `__str__` is broken
        return type(error).__name__


def hides_outcome(error: BaseException) -> bool:
    """Whether the exception, or a cause in it, says that the call may have taken effect."""
    if isinstance(error, RaisedInWorker):
        return error.crash.unknown
    return any(isinstance(cause, (OutcomeUnknown, ActorFailed)) for cause in _causes(error))


def _causes(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _causes(inner)
    else:
        yield error


class Crash(Struct, tag=True):
    """An exception in a worker process, as data: the host does not unpickle what a worker says."""

    kind: str
    where: str
    revealed: str
    concealed: str
    unknown: bool

    @classmethod
    def of(cls, error: BaseException, lead_in: str = "") -> "Crash":
        fields = failure_fields(error)
        texts = [lead_in + describe(error, reveal) for reveal in (True, False)]
        kind, where, revealed, concealed = map(well_formed, [*fields.values(), *texts])
        return cls(kind, where, revealed, concealed, hides_outcome(error))

    def exception(self) -> "RaisedInWorker":
        """Its class has the name of the original's."""
        named: type[RaisedInWorker] = type(self.kind, (RaisedInWorker,), {})
        return named(self)


class RaisedInWorker(Exception):
    """Stands in the host for an unexpected exception in a worker process."""

    def __init__(self, crash: Crash) -> None:
        super().__init__(crash.revealed.removeprefix(f"{crash.kind}: "))
        self.crash = crash
        self.remote_frames = crash.where  # for `failure_fields`
