"""From the result of a step or a call to a record, and from a record to a value or an exception.

The first run reads its results back from the record too, so that a replay gets the same.
"""

from typing import Any

import msgspec

from greenroom.actors import (
    CallDenied,
    Document,
    Image,
    OutcomeUnknown,
    RunOutput,
    ToolError,
    ToolOutput,
    codec_for,
)
from greenroom.actors.events import StepError, StepFinished
from greenroom.bus import GreenroomError, InvalidArgument
from greenroom.kernel import LimitExceeded

from .replay import Misfit, Replayer
from .stored_errors import rebuilt

_CALL_ERRORS = {"denied": CallDenied, "unknown": OutcomeUnknown, "cancelled": OutcomeUnknown}


class AgentFailed(ToolError):
    """A sub-agent's turn did not complete."""

    reason: str | None = None


class Unstorable(GreenroomError):
    """The work was done and its result cannot be stored, so it is not tried again."""


class UnusableResult(Unstorable, InvalidArgument):
    pass


class ResultTooLarge(Unstorable, LimitExceeded):
    pass


class Result:
    """The result of `what`, which is annotated as `kind`."""

    cause: BaseException | None = None
    """What the step really raised, if it ran in this process."""

    def __init__(self, replayer: Replayer, kind: Any, what: str) -> None:
        self._replayer = replayer
        self._what = f"the result of {what}"
        self._codec = codec_of(kind, self._what)

    def dump(self, value: object) -> Any:
        """JSON that is sure to load again, and is never cut. Raises a `GreenroomError`."""
        limits, what = self._replayer.log.limits, self._what
        try:
            dumped = self._codec.dump(value)
        except InvalidArgument as error:
            raise InvalidArgument(f"{what} cannot be stored as JSON: {error}") from None
        as_json = limits.json(dumped, what, limits.step_bytes)
        size = self._replayer.stored_bytes + len(msgspec.json.encode(as_json))
        limits.check_size(size, f"{what}, with the run's earlier results,", limits.context_bytes)
        try:
            self._codec.load(as_json)
        except InvalidArgument as error:
            raise InvalidArgument(f"{what} does not fit its annotated type: {error}") from None
        return as_json

    def read(self, record: StepFinished) -> Any:
        if record.error:
            raise _exception(record.error, self.cause)
        self._replayer.stored_bytes += len(msgspec.json.encode(record.value))
        try:
            return self._codec.load(record.value)
        except InvalidArgument as error:
            raise Misfit(error) from None


def codec_of(kind: Any, what: str) -> Any:
    try:
        return codec_for(kind)
    except TypeError as error:
        raise InvalidArgument(f"{what} has a type that cannot be stored: {error}") from None


def unstorable(error: GreenroomError) -> StepError:
    return StepError("unstorable", str(error), {"too_large": isinstance(error, LimitExceeded)})


def wait_value(what: str, record: StepFinished) -> Any:
    if record.error and record.error.kind == "raised":
        raise _exception(record.error, None)
    if record.error:
        raise TimeoutError(f"the wait for {what} has run out")
    return record.value


def tool_value(kind: Any, returned: object) -> Any:
    """A worker process returns a `ToolOutput`, whose text is JSON unless the result was text."""
    if not isinstance(returned, ToolOutput):
        return returned
    if kind is Image and returned.images:
        return returned.images[0]
    if kind is Document and returned.documents:
        return returned.documents[0]
    if kind in (str, Any, ToolOutput):
        return returned.text
    if isinstance(returned, RunOutput):
        return returned.value
    try:
        return msgspec.json.decode(returned.text or "null")
    except msgspec.DecodeError:
        return returned.text


def _exception(error: StepError, cause: BaseException | None) -> Exception:
    if error.kind == "raised":
        raised = rebuilt(error, type(cause))
        raised.__cause__ = cause
        return raised
    if error.kind == "unstorable":
        return (ResultTooLarge if error.details["too_large"] else UnusableResult)(error.message)
    if "reason" in error.details:
        failed = AgentFailed(error.message)
        failed.reason = error.details["reason"]
        return failed
    return _CALL_ERRORS.get(error.kind, ToolError)(error.message)
