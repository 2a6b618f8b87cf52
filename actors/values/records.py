"""Values that a session keeps beside its messages."""

from datetime import datetime
from typing import Any, ClassVar, Literal

from msgspec import Struct

from .messages import NO_USAGE, Usage

State = Literal[
    "idle", "streaming", "tool_exec", "awaiting_approval", "cancelled", "error", "closed"
]
TurnStatus = Literal["completed", "cancelled", "failed"]
ExportFormat = Literal["jsonl", "markdown"]


class TurnResult(Struct, frozen=True, gc=False, omit_defaults=True):
    """How a turn ended: the data of `turn.finished`."""

    topic: ClassVar[str] = "turn.finished"
    status: TurnStatus
    text: str = ""
    usage: Usage = NO_USAGE
    error: str | None = None
    reason: str | None = None
    """A word for programs, such as `step_limit`, `budget`, `loop`, `model_error` or `length`."""
    metadata: dict[str, Any] = {}
    """The input's metadata."""
    output: Any = None
    """The validated answer of an agent that has an `output` type."""


class Approval(Struct, frozen=True):
    """A tool call that waits for a yes or a no: the data of `approval.requested`."""

    topic: ClassVar[str] = "approval.requested"
    call_id: str
    session_id: str
    name: str
    arguments: dict[str, Any]
    repeat: bool = False
    """The same call has already been made in this turn, with an unknown outcome."""
    expires_at: datetime | None = None
    requested_at: datetime | None = None
    """`approvals()` always gives it. In an event of an earlier release, see the event's `at`."""
    tenant: str | None = None


class StepRef(Struct, frozen=True, gc=False, omit_defaults=True):
    """One step of one run."""

    key: str
    name: str = ""
    run: str = ""
    """The call of the durable tool that it belongs to, or "" for the loop's own run."""


class Question(Struct, frozen=True):
    """A question that waits for an answer: the data of `question.asked`."""

    topic: ClassVar[str] = "question.asked"

    id: str
    session_id: str
    prompt: str
    schema: dict[str, Any]
    """The JSON Schema of an answer."""
    role: str = "approve"
    """Who it is for: `chat` for the person in the conversation, `approve` for an operator."""
    expires_at: datetime | None = None
    step: StepRef | None = None


class Wait(Struct, frozen=True, gc=False, omit_defaults=True):
    """Something that a turn is waiting for."""

    kind: Literal["approval", "question", "signal", "sleep", "model", "quota", "reply"]
    name: str = ""
    """The call's id, the question's id, or the name of the signal, the model or the limit."""
    until: datetime | None = None
    since: datetime | None = None
    """Set for a model, a quota or a reply."""
    error: str | None = None
    """The model's last error. A `model` wait without one means that all its slots are in use."""


class Timer(Struct, frozen=True):
    """An input that queues at `at`. With `cron` it is a schedule, which repeats."""

    turn_id: str
    at: datetime
    text: str
    cron: str | None = None
    zone: str | None = None


class Todo(Struct, frozen=True):
    content: str
    status: Literal["pending", "in_progress", "completed", "failed"] = "pending"
    active_form: str = ""
    """What to show while it is in progress, such as "Running the tests"."""
    id: str = ""

    @property
    def incomplete(self) -> bool:
        return self.status != "completed"


class MemoryEntry(Struct, frozen=True):
    topic: ClassVar[str] = "memory.stored"
    namespace: str
    key: str
    value: Any


LEFT_OUT = "greenroom.left_out"
"""The metadata key under which an import counts what it left out."""


class SessionInfo(Struct, frozen=True, kw_only=True):
    """A session's record. `usage` includes that of its descendants."""

    id: str
    hash: str
    """Short and stable, for people to type."""
    title: str
    agent: str
    state: State
    parent: str | None
    forked_from: str | None
    metadata: dict[str, Any]
    models: dict[str, str]
    """The model selected for each role, `large` and `small`, where it is not the agent's."""
    message_count: int
    turn_count: int
    usage: Usage
    summary_message_id: str | None
    todos: tuple[Todo, ...]
    archived: bool
    incognito: bool
    created_at: datetime
    updated_at: datetime
    seq: int
    """Of its last event."""
    waiting_for: tuple[Wait, ...] = ()
    tenant: str | None = None

    @property
    def prompt_tokens(self) -> int:
        return self.usage.prompt_tokens

    @property
    def completion_tokens(self) -> int:
        return self.usage.completion_tokens

    @property
    def cost(self) -> float | None:
        """US dollars, or None if any of it is unknown."""
        return self.usage.cost if self.usage else 0.0

    @property
    def left_out(self) -> dict[str, int]:
        """What the import that made the session left out, by kind."""
        counts = self.metadata.get(LEFT_OUT)
        return counts if isinstance(counts, dict) else {}

    @property
    def has_incomplete_todos(self) -> bool:
        return any(todo.incomplete for todo in self.todos)


class Page(list[SessionInfo]):
    """Some sessions. Pass `cursor` to `list` for the next ones; it is None after the last."""

    cursor: str | None = None


class Status(Struct, frozen=True, kw_only=True):
    """A session at a glance."""

    state: State
    provider: str | None
    model: str | None
    tokens_used: int
    """The size of the context that the model would be sent now."""
    tokens_max: int | None
    percent: float | None
    level: Literal["ok", "warning", "critical"]
    turn_count: int
    queued_inputs: int
    turn_id: str | None
    """The running turn."""
    problem: str | None
    """Why the session cannot run turns: quarantine, damage, a missing agent or changed code."""
    waiting_for: tuple[Wait, ...] = ()
    """What the running turn and its sub-agents are waiting for."""
    queued_turns: tuple[str, ...] = ()
    """The turns that wait behind the running one, in the order in which they will run."""


class Git(Struct, frozen=True):
    branch: str | None
    uncommitted: int
    last_commit: str | None


class Summary(Struct, frozen=True, kw_only=True):
    """What a session has done, counted from its events."""

    tasks_run: int
    tasks_succeeded: int
    tasks_failed: int
    commands_run: int
    files_modified: int
    agents_spawned: int
    duration: float
    """Seconds from its creation until now, or until it was closed."""


class SavedState(Struct, frozen=True, kw_only=True):
    """Where a session stood when it was closed."""

    started_at: datetime
    ended_at: datetime
    working_directory: str
    tasks: tuple[Todo, ...]
    agents: tuple[str, ...]
    """The session ids of its sub-agents."""
    memory: tuple[MemoryEntry, ...]
    git: Git | None
    metrics: dict[str, Any]
    metadata: dict[str, Any]


class Closing(Struct, frozen=True):
    """What `close()` returns: the data of `session.closed`."""

    topic: ClassVar[str] = "session.closed"
    state: SavedState
    summary: Summary


class Restoration(Struct, frozen=True, kw_only=True):
    """What `restore()` returns: the data of `session.restored`."""

    topic: ClassVar[str] = "session.restored"
    session_id: str
    tasks: int
    agents: int
    memory_entries: int
    warnings: tuple[str, ...]
