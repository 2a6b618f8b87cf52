"""The data of every built-in topic. These structs are the stored format.

To add an event, subclass `Fact` or `Live` and set its `topic`. If a record has a field that format
version 1 must not pass over, give its struct the property `needs_version_2`.
"""

from datetime import datetime
from typing import Any, ClassVar, Literal

from msgspec import Struct

from greenroom.bus import Event
from greenroom.kernel import Restarted
from greenroom.kernel.journal import LOST as LOST
from greenroom.kernel.journal import Deleted as Deleted

from .messages import NO_USAGE, Document, Image, Message, Outcome, ToolCall, Usage
from .options import NO_OPTIONS, TurnOptions, WhenBusy
from .quotas import Charge, Quota
from .records import Approval, Closing, MemoryEntry, Question, Restoration, Todo, TurnResult
from .records import StepRef as StepRef

WaitOutcome = Literal["answered", "expired", "withdrawn"]


class Fact(Struct, frozen=True, gc=False, omit_defaults=True):
    """The data of a stored event."""

    topic: ClassVar[str]


class Live(Fact, frozen=True):
    """The data of an event that is published and never stored."""


class SessionCreated(Fact, frozen=True):
    topic = "session.created"
    agent: str
    title: str = ""
    metadata: dict[str, Any] = {}
    ancestors: tuple[str, ...] = ()
    incognito: bool = False
    hidden: bool = False
    forked_from: str | None = None
    tenant: str | None = None

    @property
    def needs_version_2(self) -> bool:
        return self.tenant is not None


class ChildTotal(Struct, frozen=True, gc=False):
    """A child's usage as of one of its events. A total is safe to report twice."""

    session_id: str
    created_at: datetime
    seq: int
    usage: Usage


class SessionUpdated(Fact, frozen=True):
    """Only what changed. In `models` and `metadata`, a None value removes its key."""

    topic = "session.updated"
    title: str | None = None
    usage: Usage | None = None
    """Added to the session's total."""
    models: dict[str, str | None] | None = None
    metadata: dict[str, Any] | None = None
    todos: tuple[Todo, ...] | None = None
    child: ChildTotal | None = None
    touch: bool = True
    """Whether `updated_at` moves."""
    agent: str | None = None

    @property
    def needs_version_2(self) -> bool:
        return self.agent is not None


class Archived(Fact, frozen=True):
    topic = "session.archived"


class Unarchived(Fact, frozen=True):
    topic = "session.unarchived"


class Quarantined(Fact, frozen=True):
    topic = "session.quarantined"
    reason: str


class Unquarantined(Fact, frozen=True):
    topic = "session.unquarantined"


class InputAccepted(Fact, frozen=True):
    """The event's `turn_id` is a new turn's, or the running turn's if the input steers it."""

    topic = "input.accepted"
    text: str
    key: str | None = None
    metadata: dict[str, Any] = {}
    when_busy: WhenBusy = "queue"
    options: TurnOptions = NO_OPTIONS
    due: datetime | None = None
    images: tuple[Image, ...] = ()
    narrowed: TurnOptions | None = None
    """The running turn's options from here on, if this input steers it and has narrowed them."""
    cron: str | None = None
    """It is a schedule: it never runs itself, and adds an input each time that it is due."""
    zone: str | None = None
    schedule: str | None = None
    """The schedule that added it."""
    rewritten: bool = False
    """A hook changed `text`, so a repeat of its key cannot be compared with it."""
    trace: dict[str, str] | None = None
    """The W3C trace context that its turn's spans are children of."""
    documents: tuple[Document, ...] = ()

    @property
    def needs_version_2(self) -> bool:
        is_new = self.narrowed is not None or self.cron is not None
        return is_new or bool(self.options.client_tools or self.documents)


class InputDue(Fact, frozen=True):
    """A timer has joined the queue."""

    topic = "input.due"


class ScheduleFired(Fact, frozen=True):
    """The event's `turn_id` is the schedule's."""

    topic = "schedule.fired"

    next_at: datetime


class TurnStarted(Fact, frozen=True):
    topic = "turn.started"


class TurnPaused(Fact, frozen=True):
    """The turn waits to be admitted, or else the runtime has stopped in good order."""

    topic = "turn.paused"
    waits_for: Literal["model", "quota"] | None = None
    name: str = ""
    """The model's, or `turns_at_once`."""
    error: str | None = None
    """Why the model is unavailable."""


class TurnResumed(Fact, frozen=True):
    topic = "turn.resumed"
    after_crash: bool
    admitted: bool = False
    """It had waited for a model, or for room in its quota."""


class ToolStarted(Fact, frozen=True):
    """A tool is about to run. This is on disk before it does."""

    topic = "tool.started"
    call_id: str
    name: str
    arguments: dict[str, Any]
    child: str | None = None
    """The session of a sub-agent."""
    durable: bool = False
    """The tool is a run, which is replayed after a crash."""

    @property
    def needs_version_2(self) -> bool:
        return self.durable


class ToolFinished(Fact, frozen=True):
    """A call is over, whether or not it ran. Its whole result is the next message."""

    topic = "tool.finished"
    call_id: str
    name: str
    outcome: Outcome
    preview: str = ""
    commands: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    orphan: str | None = None
    """A sub-agent's session that may still be running, and is to be stopped."""


class ApprovalResolved(Fact, frozen=True):
    topic = "approval.resolved"
    call_id: str
    approved: bool
    by: str | None = None
    reason: str | None = None
    always: bool = False
    arguments: dict[str, Any] | None = None
    """What to run the call with, in place of the arguments that were shown."""

    @property
    def needs_version_2(self) -> bool:
        return self.arguments is not None


class ContextCompacted(Fact, frozen=True):
    """`summary` stands in the model's context for the messages up to and including `through`."""

    topic = "context.compacted"
    summary: Message
    through: str
    usage: Usage = NO_USAGE


class HistorySaved(Fact, frozen=True):
    """An entry of the history that a loop keeps in a format of its own, beside the messages."""

    topic = "history.saved"
    format: str
    number: int
    """How many entries come before it. With 0, it replaces them all."""
    data: Any


class ActorSaved(Fact, frozen=True):
    """The whole state of a durable actor, after a call that changed it."""

    topic = "actor.saved"
    name: str
    state: Any


class MemoryRemoved(Fact, frozen=True):
    topic = "memory.removed"
    namespace: str
    key: str


class UsageReported(Fact, frozen=True):
    """The parent has counted this session's usage up to `total`."""

    topic = "usage.reported"
    total: Usage


class ChildStopped(Fact, frozen=True):
    topic = "child.stopped"
    session_id: str


class StepError(Struct, frozen=True, gc=False, omit_defaults=True):
    kind: str
    """`raised`, `unstorable`, a call's outcome, or a wait's: `expired` or `withdrawn`."""
    message: str = ""
    details: dict[str, Any] = {}


class StepFinished(Fact, frozen=True):
    """A record: the result of a run's step, call or wait."""

    topic = "step.finished"

    step: StepRef
    at: datetime
    value: Any = None
    error: StepError | None = None
    started_at: datetime | None = None
    """When a step's function began. Calls and waits have events for their starts."""


class StepWaiting(Fact, frozen=True):
    """A run waits for a signal, or without one sleeps."""

    topic = "step.waiting"

    step: StepRef
    signal: str | None = None
    expires_at: datetime | None = None


class StepCalled(Fact, frozen=True):
    """A run has made a tool call."""

    topic = "step.called"

    step: StepRef
    call: ToolCall


class QuestionResolved(Fact, frozen=True):
    """Any answer is the value of the `step.finished` that follows."""

    topic = "question.resolved"

    id: str
    outcome: WaitOutcome
    by: str | None = None


class RunSuspended(Fact, frozen=True):
    topic = "run.suspended"

    run: str = ""


class RunHeld(Fact, frozen=True):
    """The code does not fit the run's records."""

    topic = "run.held"

    run: str
    problem: str


class RunResumed(Fact, frozen=True):
    topic = "run.resumed"

    run: str = ""


class SignalReceived(Fact, frozen=True):
    topic = "signal.received"

    name: str
    value: Any = None
    key: str | None = None
    returned: StepRef | None = None
    """It is not new: this wait had been given it, and was withdrawn before it read it."""

    @property
    def index_key(self) -> str | None:
        """What the journal finds it by. It shares an index with the keys of inputs."""
        return self.key and f"\x1fsignal\x1f{self.name}\x1f{self.key}"


class SignalPassed(Fact, frozen=True):
    """The oldest kept signal of this name is on its way to a sub-agent."""

    topic = "signal.passed"

    name: str
    session_id: str
    key: str


class SignalDelivered(Fact, frozen=True):
    """The passed signal has arrived, or else is kept here again."""

    topic = "signal.delivered"

    arrived: bool


class Delta(Live, frozen=True):
    """The next piece of the answer, or of the model's reasoning."""

    topic = "turn.delta"
    text: str = ""
    reasoning: str = ""


class TurnReset(Live, frozen=True):
    """Discard the deltas since the last message: they will not become one."""

    topic = "turn.reset"


class ToolProgress(Live, frozen=True):
    topic = "tool.progress"
    call_id: str
    name: str
    text: str


def live(beside: Event, data: Live) -> Event:
    """A live event of the same session, turn and time as another."""
    return Event(data.topic, beside.session_id, beside.turn_id, None, beside.at, data, True)


def _topics(*bases: type) -> dict[str, type]:
    kinds: list[Any] = [kind for base in bases for kind in (base, *base.__subclasses__())]
    return {kind.topic: kind for kind in kinds if hasattr(kind, "topic")}


LIVE = _topics(Live, Restarted)
STORED = _topics(
    *(Fact, Message, Approval, Question, Closing, MemoryEntry, Restoration, TurnResult, Deleted),
    *(Quota, Charge),
)
TOPIC_OF = {kind: topic for topic, kind in (STORED | LIVE).items()}
