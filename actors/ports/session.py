"""The calls on a session and on a turn, each declared once.

`Session` implements them. For a call marked with `@route`, the HTTP route, its OpenAPI entry and
the client's method are all made from the signature here. Blocking handles and shards forward any
call without being told of it.
"""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Annotated, Any, Protocol, Self, TypeVar

from msgspec import Meta

from greenroom.bus import Event

from ..values.messages import Document, Image, Message, Speaker, Usage
from ..values.options import TurnOptions, WhenBusy
from ..values.records import (
    Approval,
    Closing,
    ExportFormat,
    MemoryEntry,
    Question,
    Restoration,
    SessionInfo,
    Status,
    Summary,
    Timer,
    Todo,
    TurnResult,
)

F = TypeVar("F", bound=Callable[..., Any])

Count = Annotated[int, Meta(ge=0, le=2**53)]

ROUTES: list[tuple[Callable[..., Any], str, int, bool, bool]] = []
"""Each routed call, with the arguments of its `@route`."""


def route(
    line: str, status: int = 200, *, repeatable: bool = True, keyed: bool = False
) -> Callable[[F], F]:
    """Serve a call at a `line` such as "GET /status", below the session's own path.

    A call is `repeatable` if making it twice has the same effect as making it once. It is
    `keyed` if its `key` is a stored idempotency key, which a client then always gives.
    """

    def declare(call: F) -> F:
        ROUTES.append((call, line, status, repeatable, keyed))
        return call

    return declare


class TurnCalls(Protocol):
    """An accepted input and the work that answers it. Dropping the handle stops nothing."""

    id: str
    session_id: str

    def __repr__(self) -> str:
        return f"<Turn {self.id} of session {self.session_id!r}>"

    async def result(self, timeout: float | None = None) -> TurnResult:
        """Wait for the turn to end. A failed turn is a result, not an exception.

        Raises:
            TurnTimeout: `timeout` seconds have passed. The turn goes on.
            Deadlock: The caller is a tool that this turn is waiting for.
        """

    def events(self) -> AsyncGenerator[Event, None]:
        """Stream the turn's events, from its input to `turn.finished`."""

    async def cancel(self) -> bool:
        """Cancel this turn, be it running, queued or a timer. False if it had already ended."""


class SessionCalls(Protocol):
    """A conversation. Whatever one of its calls has returned is on disk.

    Any call may raise `SessionNotFound`, `JournalError` or `RuntimeStopped`. One that changes the
    session may also raise `SessionArchived`, `SessionDamaged`, `InvalidArgument` or
    `LimitExceeded`, and then stores nothing.
    """

    id: str

    def __repr__(self) -> str:
        return f"<Session {self.id!r}>"

    # Turns

    async def send(
        self,
        text: str,
        *,
        key: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        when_busy: WhenBusy = "queue",
        options: TurnOptions | None = None,
        at: datetime | timedelta | None = None,
        images: Sequence[Image] = (),
        documents: Sequence[Document] = (),
    ) -> TurnCalls:
        """Store an input, and return its turn.

        Args:
            key: An idempotency key. A repeat of it returns the first turn.
            when_busy: If a turn is running: `queue` behind it, `steer` it at its next step,
                `interrupt` it, or `reject` the input.
            at: When to queue the input: a time with a zone, or a delay.

        Raises:
            KeyConflict: `key` was used with other text or files.
            SessionBusy: A turn is running, and `when_busy` is `reject`.
            SessionClosed, SessionQuarantined, AgentNotFound: The session cannot run a turn.
        """

    async def turn(self, id: str) -> TurnCalls:
        """Get the handle of an earlier `send`, or raise `TurnNotFound`."""

    @route("POST /cancel", repeatable=False)
    async def cancel(self) -> bool:
        """Cancel the running turn and its sub-agents; False if there is none. Queued input runs."""

    async def wait_idle(self, timeout: float | None = None) -> None:
        """Wait until no turn is running or queued, or raise `TurnTimeout`. Timers do not count."""

    @route("POST /schedules", 201, keyed=True)
    async def schedule(
        self,
        text: str,
        *,
        cron: str,
        zone: str = "UTC",
        key: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        options: TurnOptions | None = None,
    ) -> Timer:
        """Send `text` at each time of a cron expression, until the timer is cancelled.

        Raises:
            InvalidArgument: `cron` or `zone` is not valid.
            KeyConflict: `key` was used with other text or times.
        """

    @route("GET /timers")
    async def timers(self) -> list[Timer]:
        """List the inputs that are not yet due, and the schedules."""

    @route("DELETE /timers/{turn_id}")
    async def cancel_timer(self, turn_id: str) -> None:
        """Cancel a timer or a schedule, or raise `TurnNotFound`."""

    # Approvals

    @route("GET /approvals")
    async def approvals(self) -> list[Approval]:
        """List the calls that wait for approval, here and in the sessions below, oldest first."""

    async def approve(
        self,
        call_id: str,
        by: str | None = None,
        *,
        always: bool = False,
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        """Let a call run, once, with any edited `arguments` in place of all its own.

        With `always`, its session stops asking about that tool.

        Raises:
            InvalidArgument: `arguments` do not fit the tool. The approval stays open.
            ApprovalNotFound: The call is not waiting for approval.
        """

    async def deny(self, call_id: str, reason: str = "", by: str | None = None) -> None:
        """Refuse a call and tell the model the reason, or raise `ApprovalNotFound`."""

    # Questions and signals

    @route("GET /questions")
    async def questions(self) -> list[Question]:
        """List the open questions, here and in the sessions below, oldest first."""

    @route("POST /questions/{id}")
    async def answer(self, id: str, value: Any, by: str | None = None) -> None:
        """Answer a question, once.

        Raises:
            InvalidArgument: `value` does not fit the question, which stays open.
            QuestionNotFound: The question is not open.
        """

    @route("POST /signals/{name}", keyed=True)
    async def signal(self, name: str, value: Any = None, key: str | None = None) -> None:
        """Wake a run that waits for `name`, here or in a sub-agent, or keep it until one does.

        A repeat of `key` under the same name counts once.

        Raises:
            MailboxFull: Too many signals are being kept.
        """

    # Reading

    @route("GET ")
    async def info(self) -> SessionInfo:
        """Read the session's record, without waking it."""

    @route("GET /status")
    async def status(self) -> Status:
        """Read the state, the model and how full its context is."""

    @route("GET /messages")
    async def messages(self, last: Count | None = None, before: str | None = None) -> list[Message]:
        """List the messages, oldest first: all, or the `last` so many `before` a message's id.

        Raises:
            MessageNotFound: No message has the id `before`.
        """

    def events(self, after: int = 0) -> AsyncGenerator[Event, None]:
        """Stream the stored events after `seq` `after`, and then all events as they happen."""

    def export(self, format: ExportFormat = "jsonl") -> AsyncGenerator[str, None]:
        """Stream the session as text: every event as `jsonl`, or its messages as `markdown`."""

    @route("GET /summary")
    async def summary(self) -> Summary:
        """Count what the session has done."""

    @route("GET /memories")
    async def memories(self) -> list[MemoryEntry]:
        """List the entries of the session's memory."""

    # Changing the record

    @route("POST /messages", 201, repeatable=False)
    async def add_message(
        self, role: Speaker, text: str, metadata: Mapping[str, Any] | None = None
    ) -> Message:
        """Add to the history without running a turn, or raise `SessionBusy`."""

    @route("PUT /title")
    async def rename(self, title: str) -> None:
        """Set the title, and leave `updated_at` alone."""

    @route("PATCH ", repeatable=False)
    async def update(
        self,
        *,
        title: str | None = None,
        usage: Usage | None = None,
        models: Mapping[str, str | None] | None = None,
        metadata: Mapping[str, Any] | None = None,
        todos: Sequence[Todo] | None = None,
        agent: str | None = None,
    ) -> SessionInfo:
        """Change the title, usage, models, metadata, todos and agent atomically.

        `usage` is added. `models` and `metadata` are merged, and a None value removes its key.
        `todos` replaces the list. `agent` is a name, and answers from the next step on.
        """

    @route("PUT /memories/{namespace}/{key}")
    async def remember(self, key: str, value: Any, namespace: str = "default") -> None:
        """Store a JSON value in the session's memory."""

    @route("DELETE /memories/{namespace}/{key}")
    async def forget(self, key: str, namespace: str = "default") -> bool:
        """Remove a memory entry, and say whether there was one."""

    @route("POST /events", 201, repeatable=False)
    async def record(self, topic: str, data: Any = None) -> Event:
        """Store and publish an event under a topic of your own, such as `billing.charged`."""

    @route("POST /compact")
    async def compact(self) -> Message | None:
        """Replace the context with a summary. None if there is nothing new to summarise.

        Raises:
            ModelError: The model could not write one.
        """

    # Lifecycle

    @route("POST /archive")
    async def archive(self) -> None:
        """Make the session read-only and hold its timers, or raise `SessionBusy`."""

    @route("POST /unarchive")
    async def unarchive(self) -> None:
        """Let an archived session change again."""

    @route("POST /unquarantine")
    async def unquarantine(self) -> None:
        """Let a quarantined session take input again."""

    @route("POST /close")
    async def close(
        self, *, metrics: Mapping[str, Any] | None = None, metadata: Mapping[str, Any] | None = None
    ) -> Closing:
        """Store where the session stands and refuse input until `restore`. It must be idle."""

    @route("POST /restore")
    async def restore(self) -> Restoration:
        """Open a closed session, and report what came back and what has changed meanwhile."""

    async def fork(
        self, through: str | None = None, *, id: str | None = None, title: str | None = None
    ) -> Self:
        """Make a session with this history, up to the end of the round of the message `through`.

        Raises:
            MessageNotFound: No message has the id `through`.
            SessionExists: `id` is taken.
        """
