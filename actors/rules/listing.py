"""A session's row in the index: what is known of the session without waking it."""

from collections.abc import Callable
from datetime import datetime
from typing import TypeVar

from greenroom.bus import Event
from greenroom.bus.copying import isolated
from greenroom.kernel.journal import AT_ONCE, Entry, short_hash

from ..values import events as ev
from ..values.messages import INTERIM, NO_USAGE, Message, ToolCall, Usage
from ..values.quotas import Charge
from ..values.records import (
    Approval,
    Closing,
    Question,
    Restoration,
    SessionInfo,
    State,
    Todo,
    TurnResult,
    TurnStatus,
    Wait,
)

V = TypeVar("V")

YES = "yes"
"""The value of a facet that a session either has or lacks."""


class Listing(Entry, kw_only=True, gc=False, omit_defaults=True):
    """A session's row in the index. It holds no message."""

    agent: str = ""
    title: str = ""
    created_at: datetime = AT_ONCE
    forked_from: str | None = None
    incognito: bool = False
    models: dict[str, str] = {}
    todos: tuple[Todo, ...] = ()
    message_count: int = 0
    turn_count: int = 0
    summary_message_id: str | None = None
    usage: Usage = NO_USAGE
    reported: Usage = NO_USAGE
    """The part of `usage` that the parent has counted."""
    closed: int | None = None
    """The `seq` of `session.closed`, while it is closed."""
    quarantined: str | None = None
    running: str | None = None
    last_status: TurnStatus | None = None
    queued: tuple[str, ...] = ()
    timers: dict[str, datetime] = {}
    open_calls: int = 0
    approvals: dict[str, tuple[int, datetime | None]] = {}
    """For each call that waits: the `seq` of the request, and when it expires."""
    orphans: tuple[str, ...] = ()
    """Sub-agents whose call has ended, and that have yet to be stopped."""
    waits: dict[str, Wait] = {}
    """The questions, signals and sleeps that runs wait for, by run and key."""
    suspended: tuple[str, ...] = ()
    run_calls: tuple[str, ...] = ()
    """The open calls that runs have made. `open_calls` counts only those of a message."""
    children: dict[str, str] = {}
    """The session of each running sub-agent, by its call."""
    passing: bool = False
    """A signal is on its way to a sub-agent."""
    held: str | None = None
    """Why the code does not fit one of the turn's runs."""
    admission: Wait | None = None
    """What the turn's next step waits for."""
    asked: dict[str, tuple[datetime, str]] = {}
    """When each open approval or question was asked, and an approval's tool."""

    @property
    def state(self) -> State:
        if self.closed:
            return "closed"
        if self.running:
            busy = self.open_calls or self.run_calls or self.waits
            return "awaiting_approval" if self.flagged else "tool_exec" if busy else "streaming"
        if self.quarantined or self.damage or self.last_status == "failed":
            return "error"
        return "cancelled" if self.last_status == "cancelled" else "idle"

    @property
    def facets(self) -> dict[str, str]:
        if self.hidden:
            return {"ledger": YES} if self.tenant and not self.ancestors else {}
        facets = {"state": self.state, "agent": self.agent}
        if self.damage or self.quarantined or self.held:
            facets["problem"] = YES
        if self.timers:
            facets["timers"] = YES
        return facets

    @property
    def working(self) -> bool:
        """Whether a turn can go on without anyone's answer."""
        if not self.running:
            return bool(self.queued)
        if not (self.approvals or self.suspended):
            return True
        blocked = sum(each not in self.run_calls for each in (*self.approvals, *self.suspended))
        return blocked < (self.open_calls or 1)  # with no open call, there is the loop's step

    @property
    def waiting_for(self) -> tuple[Wait, ...]:
        approvals = (Wait("approval", call, until) for call, (_, until) in self.approvals.items())
        return (*approvals, *self.waits.values(), *filter(None, [self.admission]))

    @property
    def owes_usage(self) -> bool:
        return bool(self.ancestors) and not self.running and self.usage != self.reported

    def awaits(self, turn_id: str) -> bool:
        """Whether this turn has yet to end."""
        return turn_id == self.running or turn_id in self.queued or turn_id in self.timers

    def next_due(self) -> datetime | None:
        """When a timer queues, or an approval or a wait expires."""
        timed = self.timers or self.approvals or self.waits
        if not timed or self.archived or self.closed or self.quarantined:
            return None
        expiries = (wait.until for wait in self.waiting_for if wait.until)
        return min((*self.timers.values(), *expiries), default=None)

    def info(self) -> SessionInfo:
        shared = {
            name: getattr(self, name) for name in SessionInfo.__struct_fields__ if name != "hash"
        }
        shared.update(metadata=isolated(self.metadata), models=dict(self.models))
        return SessionInfo(hash=short_hash(self.id), **shared)


def _without(mapping: dict[str, V], key: str | None) -> dict[str, V]:
    rest = mapping.copy()
    rest.pop(key or "", None)
    return rest


def _all_but(items: tuple[str, ...], item: str) -> tuple[str, ...]:
    return tuple(each for each in items if each != item)


def _merged(mapping: dict[str, V], changes: dict[str, V | None]) -> dict[str, V]:
    kept = {name: value for name, value in mapping.items() if name not in changes}
    return kept | {name: value for name, value in changes.items() if value is not None}


def _created(row: Listing, event: Event) -> None:
    for name in ev.SessionCreated.__struct_fields__:
        setattr(row, name, getattr(event.data, name))
    row.created_at = row.updated_at = event.at


def _updated(row: Listing, event: Event) -> None:
    change: ev.SessionUpdated = event.data
    if change.title is not None:
        row.title = change.title
    if change.agent is not None:
        row.agent = change.agent
    if change.usage:
        row.usage += change.usage
    if change.models:
        row.models = _merged(row.models, change.models)
    if change.metadata:
        row.metadata = _merged(row.metadata, change.metadata)
    if change.todos is not None:
        row.todos = change.todos
    if change.touch:
        row.updated_at = event.at


def _closed(row: Listing, event: Event) -> None:
    row.closed, row.updated_at = event.seq, event.at


def _input_accepted(row: Listing, event: Event) -> None:
    row.updated_at = event.at
    if event.data.due:
        row.timers = {**row.timers, str(event.turn_id): event.data.due}
    elif event.turn_id != row.running:
        row.queued += (str(event.turn_id),)


def _input_due(row: Listing, event: Event) -> None:
    row.timers = _without(row.timers, event.turn_id)
    row.queued += (str(event.turn_id),)


def _stop_waiting(row: Listing, turn_id: str | None) -> None:
    if turn_id in row.queued:
        place = row.queued.index(turn_id)
        row.queued = row.queued[:place] + row.queued[place + 1 :]
    if turn_id in row.timers:
        row.timers = _without(row.timers, turn_id)


def _turn_started(row: Listing, event: Event) -> None:
    _stop_waiting(row, event.turn_id)
    row.running, row.open_calls = event.turn_id, 0
    row.turn_count += 1


def _turn_paused(row: Listing, event: Event) -> None:
    if (paused := event.data).waits_for:
        row.admission = Wait(paused.waits_for, paused.name, since=event.at, error=paused.error)


def _turn_finished(row: Listing, event: Event) -> None:
    if event.turn_id == row.running:
        row.running, row.last_status = None, event.data.status
        row.open_calls, row.approvals, row.asked, row.flagged = 0, {}, {}, False
        row.waits, row.suspended, row.run_calls, row.children = {}, (), (), {}
        row.held = row.admission = None
    else:
        _stop_waiting(row, event.turn_id)


def _message_added(row: Listing, event: Event) -> None:
    message = event.data
    row.message_count += 1
    row.updated_at = event.at
    if message.role == "assistant" and INTERIM not in message.metadata:
        if row.waits:  # the step is over, and its run with it
            row.waits, row.asked, row.flagged = {}, {}, False
        row.open_calls = [*map(type, message.parts)].count(ToolCall) if row.running else 0
    if message.role == "assistant" and message.usage is not None:
        row.usage += message.usage


def _tool_started(row: Listing, event: Event) -> None:
    if event.data.child:
        row.children = {**row.children, event.data.call_id: event.data.child}


def _tool_finished(row: Listing, event: Event) -> None:
    call_id = event.data.call_id
    if call_id in row.run_calls:
        row.run_calls = _all_but(row.run_calls, call_id)
    else:
        row.open_calls = max(0, row.open_calls - 1)
    if row.waits or row.suspended or row.children:
        row.suspended, row.children = (
            _all_but(row.suspended, call_id),
            _without(row.children, call_id),
        )
        row.waits = {key: wait for key, wait in row.waits.items() if key.split(" ")[0] != call_id}
        _flag(row)
    if event.data.orphan:
        row.orphans += (event.data.orphan,)


def _approval_requested(row: Listing, event: Event) -> None:
    row.approvals = {**row.approvals, event.data.call_id: (row.seq, event.data.expires_at)}
    row.asked = {**row.asked, event.data.call_id: (event.at, event.data.name)}
    row.flagged = True


def _approval_resolved(row: Listing, event: Event) -> None:
    row.approvals = _without(row.approvals, event.data.call_id)
    _flag(row)


def _flag(row: Listing) -> None:
    still_open = {*row.approvals, *(w.name for w in row.waits.values() if w.kind == "question")}
    row.asked = {name: each for name, each in row.asked.items() if name in still_open}
    row.flagged = bool(still_open)


def _step_waiting(row: Listing, event: Event) -> None:
    data = event.data
    if isinstance(data, Question):
        wait = Wait("question", data.id, data.expires_at)
        row.asked = {**row.asked, data.id: (event.at, "")}
    else:
        wait = Wait("signal" if data.signal else "sleep", data.signal or "", data.expires_at)
    row.waits = {**row.waits, f"{data.step.run} {data.step.key}": wait}
    row.flagged |= wait.kind == "question"


def _step_finished(row: Listing, event: Event) -> None:
    if row.waits and (key := f"{event.data.step.run} {event.data.step.key}") in row.waits:
        row.waits = _without(row.waits, key)
        _flag(row)


def _step_called(row: Listing, event: Event) -> None:
    row.run_calls += (event.data.call.id,)


def _run_changed(row: Listing, event: Event) -> None:
    row.suspended = _all_but(row.suspended, event.data.run)
    if isinstance(event.data, ev.RunSuspended):
        row.suspended += (event.data.run,)
    row.held = event.data.problem if isinstance(event.data, ev.RunHeld) else None


def _schedule_fired(row: Listing, event: Event) -> None:
    row.timers = {**row.timers, str(event.turn_id): event.data.next_at}


def _compacted(row: Listing, event: Event) -> None:
    row.summary_message_id = event.data.summary.id
    row.usage += event.data.usage


def _child_stopped(row: Listing, event: Event) -> None:
    row.orphans = _all_but(row.orphans, event.data.session_id)


def _sets(name: str, value: Callable[[Event], object]) -> Callable[[Listing, Event], None]:
    return lambda row, event: setattr(row, name, value(event))


_FOLDS: dict[str, Callable[[Listing, Event], None]] = {
    ev.SessionCreated.topic: _created,
    ev.SessionUpdated.topic: _updated,
    ev.Archived.topic: _sets("archived", lambda _: True),
    ev.Unarchived.topic: _sets("archived", lambda _: False),
    Closing.topic: _closed,
    Restoration.topic: _sets("closed", lambda _: None),
    ev.Quarantined.topic: _sets("quarantined", lambda event: event.data.reason),
    ev.Unquarantined.topic: _sets("quarantined", lambda _: None),
    ev.InputAccepted.topic: _input_accepted,
    ev.InputDue.topic: _input_due,
    ev.TurnStarted.topic: _turn_started,
    ev.TurnPaused.topic: _turn_paused,
    ev.TurnResumed.topic: _sets("admission", lambda _: None),
    TurnResult.topic: _turn_finished,
    Message.topic: _message_added,
    ev.ToolFinished.topic: _tool_finished,
    Approval.topic: _approval_requested,
    ev.ApprovalResolved.topic: _approval_resolved,
    ev.ContextCompacted.topic: _compacted,
    ev.UsageReported.topic: _sets("reported", lambda event: event.data.total),
    ev.ChildStopped.topic: _child_stopped,
    ev.ToolStarted.topic: _tool_started,
    ev.ScheduleFired.topic: _schedule_fired,
    ev.StepWaiting.topic: _step_waiting,
    Question.topic: _step_waiting,
    ev.StepFinished.topic: _step_finished,
    ev.StepCalled.topic: _step_called,
    ev.RunSuspended.topic: _run_changed,
    ev.RunHeld.topic: _run_changed,
    ev.RunResumed.topic: _run_changed,
    ev.SignalPassed.topic: _sets("passing", lambda _: True),
    ev.SignalDelivered.topic: _sets("passing", lambda _: False),
}


def fold(row: Listing, event: Event) -> None:
    row.seq = event.seq or 0
    if event.built_in and (change := _FOLDS.get(event.topic)):
        change(row, event)
        if row.quarantined:
            row.wake_at = None
        elif row.working or row.orphans or row.passing or row.owes_usage:
            row.wake_at = AT_ONCE
        else:
            row.wake_at = row.next_due()


class SessionView:
    """The `View` that a journal needs in order to store sessions."""

    entry_type = Listing
    topics = ev.STORED
    fold = staticmethod(fold)

    @staticmethod
    def key(event: Event) -> str | None:
        data, kind = event.data, type(event.data)
        if kind is ev.InputAccepted:
            return data.key  # type: ignore[no-any-return]
        if kind is Charge:
            return data.key  # type: ignore[no-any-return]
        return data.index_key if kind is ev.SignalReceived else None

    @staticmethod
    def text(event: Event) -> str | None:
        text: str | None = None
        if event.topic == Message.topic:
            text = event.data.text
        elif event.topic in (ev.SessionCreated.topic, ev.SessionUpdated.topic):
            text = event.data.title
        return text or None
