"""The port for code that is replayed: a loop's step, or a durable tool.

Such code is a *run*. It stores the result of each thing that it does as a record, under a key of
its own choosing. After a crash or a long wait it starts again and reads those records back. The
session keeps the records, resolves the waits, runs the calls, and cancels a run that it suspends.
"""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Protocol

from greenroom.kernel import Limits

from ..values.events import StepError, StepFinished
from ..values.messages import Message
from .model import Model

Deadline = datetime | timedelta | None


class RunLog(Protocol):
    """One run's records. No method waits: each result arrives in `records` once it is synced.

    Each method takes effect once for a key, so a replay may repeat it. `name` is for people.
    """

    id: str
    """Unique to the run, and the same in each replay."""
    started_at: datetime
    limits: Limits
    on_record: Callable[[], None]
    """Set it to be told when `records` has grown."""

    @property
    def messages(self) -> Sequence[Message]:
        """The context as it was when the run started."""

    @property
    def records(self) -> Sequence[StepFinished]:
        """In the order in which they finished."""

    @property
    def open(self) -> Mapping[str, str]:
        """The name of each wait and call that had no record when this replay began, by key."""

    def begin(self, key: str) -> bool:
        """Ask to start work that `finish` or `withdraw` will end. If False, leave it undone."""

    def finish(
        self,
        key: str,
        name: str,
        value: Any,
        error: StepError | None = None,
        model: Model | None = None,
    ) -> None:
        """Store a JSON value or an error, with what `Step.generate` has had from `model`."""

    def wait(self, key: str, name: str, signal: str | None, until: Deadline) -> None:
        """Wait for a signal, whose value is the record's; or with None, sleep."""

    def ask(
        self,
        key: str,
        name: str,
        prompt: str,
        schema: dict[str, Any],
        role: str,
        until: Deadline,
        check: Callable[[Any], object] | None,
    ) -> None:
        """Ask a person. `check` raises `InvalidArgument` for an answer that does not fit.

        Without it, an answer is checked against the schema.
        """

    def call(
        self, key: str, name: str, tool: Any, arguments: dict[str, Any], dump: Callable[[Any], Any]
    ) -> None:
        """Call a `Tool`, an `Agent` or the agent's tool of this name. `dump` makes the value."""

    def withdraw(self, key: str) -> None:
        """Give up a step, wait or call. A signal that it had been given is kept for another."""

    def say(self, text: str, /) -> None:
        """Stream text. It becomes a message with the next record, or in a tool is its progress."""

    def take_text(self) -> str:
        """The text said since the last message, which is then the caller's to store."""

    def store_text(self, text: str) -> None:
        """Store text that has been said as a message."""

    def suspend(self, seen: int) -> None:
        """Say that the run has acted on `seen` records, and can do nothing until there are more."""

    def hold(self, problem: str) -> None:
        """Say that the code does not fit the records."""

    def caught_up(self) -> None:
        """Say that the replay has accounted for every record, wait and call."""
