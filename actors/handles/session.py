"""The handle of one session. It holds only an id, so it stays valid through sleep and restarts."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from greenroom.bus import Event, InvalidArgument
from greenroom.bus.copying import isolated
from greenroom.bus.patterns import check_own_topic
from greenroom.bus.tenancy import tenant_of
from greenroom.kernel import SessionNotFound, check_choice
from greenroom.kernel.journal import Query, short_hash

from ..ports.agent import Agent
from ..ports.session import SessionCalls
from ..rules import calls, closing, record, runs, turns
from ..rules.state import SessionState
from ..session import backlog
from ..session.mail import Inspect, PendingReplies
from ..session.requests import CheckedAnswer, CheckedEdit, CompactNow
from ..transfer import exporting, forking
from ..values import checks
from ..values import events as ev
from ..values.cron import next_time
from ..values.errors import ApprovalNotFound, QuestionNotFound, TurnNotFound, TurnTimeout
from ..values.messages import Document, Image, Message, Speaker, Text, Usage
from ..values.options import TurnOptions, WhenBusy
from ..values.quotas import Charge
from ..values.records import (
    Approval,
    Closing,
    ExportFormat,
    Git,
    MemoryEntry,
    Question,
    Restoration,
    SessionInfo,
    State,
    Status,
    Summary,
    Timer,
    Todo,
    Wait,
)
from . import inputs, reading, streams, waiting
from .git import inspect_git
from .ports import Ports
from .turn import Turn

T = TypeVar("T")


class Session(SessionCalls):
    """A conversation. Its calls are described in `SessionCalls`."""

    def __init__(self, ports: Ports, session_id: str) -> None:
        self.id = ports.shown(session_id)
        self._id = session_id
        self._ports = ports
        self._store = ports.store
        self._limits = ports.settings.limits

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        """The event loop on which its calls are awaited."""
        return self._ports.settings.loop

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Session) and (self._store, self._id) == (other._store, other._id)

    def __hash__(self) -> int:
        return hash(self._id)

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
    ) -> Turn:
        ports, given = self._ports, (text, key, metadata, when_busy, options, at, images, documents)
        accepted = inputs.accepted(ports.settings, ports.agents, *given)
        if tracer := ports.settings.tracer:
            accepted = replace(accepted, trace=tracer.carrier())
        turn_id, ending = await ports.mail.ask(self._id, turns.Send(accepted))
        return Turn(ports, self._id, turn_id, ending)

    async def turn(self, id: str) -> Turn:
        await self._store.require_turn(self._id, id)
        if not self._ports.settings.resume and (await self._store.listing(self._id)).awaits(id):
            await self._inspect(reading.last_unfinished_turn)  # nothing else would wake it
        return Turn(self._ports, self._id, id)

    async def cancel(self) -> bool:
        return await self._ports.family.cancel(self._id)

    async def wait_idle(self, timeout: float | None = None) -> None:
        try:
            async with asyncio.timeout(timeout):
                while last := await self._inspect(reading.last_unfinished_turn):
                    await Turn(self._ports, self._id, last).result()
        except TimeoutError:
            if await self._inspect(reading.last_unfinished_turn):
                raise TurnTimeout(f"session {self.id!r} is still busy after {timeout} s") from None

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
        settings, limits = self._ports.settings, self._limits
        cron, zone = checks.name(limits, cron, "cron"), checks.name(limits, zone, "zone")
        due = next_time(cron, zone, settings.clock())
        agents = self._ports.agents
        once = inputs.accepted(settings, agents, text, key, metadata, "queue", options, None, ())
        id, _ = await self._ask(turns.Send(replace(once, due=due, cron=cron, zone=zone)))
        stored = await backlog.read(self._store.journal_of(self._id), self._id, id)
        # An `on_input` hook may have rewritten the text.
        return Timer(id, due, stored.text if stored.cron else once.text, cron, zone)

    async def timers(self) -> list[Timer]:
        return await reading.with_texts(self._store, self._id, await self._inspect(reading.timers))

    async def cancel_timer(self, turn_id: str) -> None:
        is_timer = self._id_of(turn_id, "turn") in (await self._store.listing(self._id)).timers
        if not (is_timer and await self._ports.family.cancel(self._id, turn_id)):
            raise TurnNotFound(f"session {self.id!r} has no timer {turn_id!r}")

    # Approvals

    async def approvals(self) -> list[Approval]:
        return [*map(self._ports.shown, await self._requests("approval"))]

    async def approve(
        self,
        call_id: str,
        by: str | None = None,
        *,
        always: bool = False,
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        call_id, by, limits = self._id_of(call_id, "call"), self._short(by, "by"), self._limits
        if not isinstance(always, bool):
            raise InvalidArgument(f"always must be True or False, not {always!r:.80}")
        if not isinstance(arguments, Mapping | None):
            raise InvalidArgument(f"arguments must be a mapping, not {type(arguments).__name__}")
        edit = limits.json(arguments, "the arguments", limits.message_bytes)
        answer = ev.ApprovalResolved(call_id, True, by, None, always, edit)
        message = calls.ResolveApproval(answer) if edit is None else CheckedEdit(answer)
        await self._resolve("approval", call_id, message)

    async def deny(self, call_id: str, reason: str = "", by: str | None = None) -> None:
        by, why = self._short(by, "by"), self._short(reason, "the reason")
        answer = ev.ApprovalResolved(self._id_of(call_id, "call"), False, by, why)
        await self._resolve("approval", answer.call_id, calls.ResolveApproval(answer))

    async def _requests(self, kind: waiting.Kind) -> list[Any]:
        query = Query(root=(await self._store.listing(self._id)).root)
        found = await waiting.find(self._ports, query, kind, below=self._id)
        return [event.data for event in await waiting.read(self._ports, found)]

    async def _resolve(self, kind: waiting.Kind, id: str, message: object) -> None:
        """Send the answer to an approval or a question: here, or else to the session below."""
        try:
            await self._ask(message)
        except (ApprovalNotFound, QuestionNotFound):
            for each in await self._requests(kind):
                if id == (each.id if kind == "question" else each.call_id):
                    await self._ports.mail.ask(each.session_id, message)
                    return
            raise

    # Questions and signals

    async def questions(self) -> list[Question]:
        return [*map(self._ports.shown, await self._requests("question"))]

    async def answer(self, id: str, value: Any, by: str | None = None) -> None:
        id, value = self._id_of(id, "question"), checks.json(self._limits, value, "the answer")
        answer = runs.Answer(id, value, self._short(by, "by"))
        await self._resolve("question", id, CheckedAnswer(answer))

    async def signal(self, name: str, value: Any = None, key: str | None = None) -> None:
        limits = self._limits
        name, value = (
            checks.name(limits, name, "a signal's name"),
            checks.json(limits, value, "its value"),
        )
        key = None if key is None else checks.name(limits, key, "key")
        await self._ask(runs.Signal(ev.SignalReceived(name, value, key)))

    # Reading

    async def info(self) -> SessionInfo:
        return self._ports.shown((await self._store.listing(self._id)).info())

    async def status(self) -> Status:
        status = await self._inspect(partial(reading.status, self._ports.agents))
        if status.turn_id and (replies := await self._pending_replies(self._id)):
            status = replace(status, waiting_for=(*status.waiting_for, *replies))
        if status.state not in ("tool_exec", "awaiting_approval"):
            return status
        below = await self._store.sub_agents(await self._store.listing(self._id))
        waits = (*status.waiting_for, *(wait for row in below for wait in row.waiting_for))
        for row in below:
            if row.state == "streaming" and not row.waiting_for:
                waits += (*await self._pending_replies(row.id),)
        asks = (
            any(wait.kind in ("approval", "question") for wait in waits) or await self.approvals()
        )
        held = (f"sub-agent {self._ports.shown(row.id)!r}: {row.held}" for row in below if row.held)
        state: State = "awaiting_approval" if asks else status.state
        return replace(
            status, state=state, waiting_for=waits, problem=status.problem or next(held, None)
        )

    async def _pending_replies(self, session_id: str) -> list[Wait]:
        with suppress(SessionNotFound):  # it has just been deleted
            waits: list[Wait] = await self._ports.mail.ask(
                session_id, PendingReplies(), urgent=True
            )
            return waits
        return []

    async def messages(self, last: int | None = None, before: str | None = None) -> list[Message]:
        if last is not None and last < 0:
            raise InvalidArgument(f"last cannot be negative: {last}")
        return await self._store.messages(self._id, last, before)

    def events(self, after: int = 0) -> AsyncGenerator[Event, None]:
        return self._ports.shown_events(
            streams.session_events(self._ports, self._id, max(after, 0))
        )

    def export(self, format: ExportFormat = "jsonl") -> AsyncGenerator[str, None]:
        check_choice("format", format, ExportFormat)
        return exporting.chunks(self._store, self._id, format, self._ports.shown)

    async def summary(self) -> Summary:
        return await self._inspect(partial(closing.summary, now=self._ports.settings.clock()))

    async def memories(self) -> list[MemoryEntry]:
        return await self._inspect(closing.memory_entries)

    # Changing the record

    async def add_message(
        self, role: Speaker, text: str, metadata: Mapping[str, Any] | None = None
    ) -> Message:
        check_choice("role", role, Speaker)
        limits = self._limits
        parts = (Text(limits.text(text, "the message")),)
        message = Message(role, parts, metadata=limits.metadata(metadata))
        added: Message = (await self._ask(record.AddMessage(message)))[0].data
        return added

    async def rename(self, title: str) -> None:
        await self._update(replace(checks.update(self._limits, title=title), touch=False))

    async def update(
        self,
        *,
        title: str | None = None,
        usage: Usage | None = None,
        models: Mapping[str, str | None] | None = None,
        metadata: Mapping[str, Any] | None = None,
        todos: Sequence[Todo] | None = None,
        agent: str | Agent | None = None,
    ) -> SessionInfo:
        change = checks.update(
            self._limits, title=title, usage=usage, models=models, metadata=metadata, todos=todos
        )
        for role, model in (change.models or {}).items():
            if role not in ("large", "small"):
                raise InvalidArgument(f"a model's role is 'large' or 'small', not {role!r}")
            if model is not None:
                self._ports.agents.model(model)
        if agent is not None:
            change = replace(change, agent=self._ports.agents.name_of(agent))
        await self._update(change)
        if change.usage and (tenant := tenant_of(self._id)):
            root = short_hash((await self._store.listing(self._id)).root)
            charge = Charge(
                f"u{self._ports.settings.random.getrandbits(96):024x}", "", change.usage, root
            )
            await self._ports.billing.charge(tenant, charge, again=False)
        return await self.info()

    async def remember(self, key: str, value: Any, namespace: str = "default") -> None:
        limits = self._limits
        names = (checks.name(limits, namespace, "namespace"), checks.name(limits, key, "key"))
        await self._update(MemoryEntry(*names, limits.json(value, "the value")))

    async def forget(self, key: str, namespace: str = "default") -> bool:
        text = self._limits.text
        removed = ev.MemoryRemoved(text(namespace, "namespace"), text(key, "key"))
        return bool(await self._update(removed))

    async def record(self, topic: str, data: Any = None) -> Event:
        check_own_topic(topic)
        limits = self._limits
        command = record.Record(topic, limits.json(data, "the data", limits.message_bytes))
        event: Event = (await self._ask(command))[0]
        return self._ports.shown(event)

    async def compact(self) -> Message | None:
        summary: Message | None = await self._ask(CompactNow())
        return summary

    # Lifecycle

    async def archive(self) -> None:
        await self._ask(record.SetArchived(True))

    async def unarchive(self) -> None:
        await self._ask(record.SetArchived(False))

    async def unquarantine(self) -> None:
        await self._ask(turns.Unquarantine())

    async def close(
        self, *, metrics: Mapping[str, Any] | None = None, metadata: Mapping[str, Any] | None = None
    ) -> Closing:
        limits, directory = self._limits, self._workspace()
        git = await self._git(directory)
        command = closing.Close(directory, git, limits.metadata(metrics), limits.metadata(metadata))
        events = await self._ask(command)
        closed: Closing = events[0].data if events else await self._closing()
        return self._ports.shown(closed)

    async def restore(self) -> Restoration:
        saved = (await self._closing()).state
        git = await self._git(saved.working_directory)
        exists = os.path.isdir(saved.working_directory)
        report = closing.restoration(self._id, saved, self._ports.settings.clock(), exists, git)
        await self._ask(closing.Restore(report))
        return self._ports.shown(report)

    async def fork(
        self, through: str | None = None, *, id: str | None = None, title: str | None = None
    ) -> Self:
        row = await self._store.listing(self._id)
        name = row.title if title is None else self._short(title, "the title") or ""
        created = ev.SessionCreated(
            row.agent, name, row.metadata, incognito=row.incognito, forked_from=self._id
        )
        fork = type(self)(self._ports, self._ports.new_session_id(id, self._id))
        history = await forking.history(self._store, self._id, through)
        await self._store.require_same(row)
        await self._ports.family.create(fork._id, created, history=history)
        return fork

    def _workspace(self) -> str:
        return str(self._ports.settings.workspace_of(tenant_of(self._id)))

    async def _git(self, directory: str) -> Git | None:
        if tenant_of(self._id) and not os.path.exists(os.path.join(directory, ".git")):
            return None  # the repository above a tenant's folder is the operator's
        return await asyncio.to_thread(inspect_git, directory)

    async def _closing(self) -> Closing:
        """What was saved at closing. For an open session, what would be saved now."""
        if event := await self._store.event(self._id, (await self._store.listing(self._id)).closed):
            stored: Closing = event.data
            return stored
        now = closing.Close(self._workspace(), None, {}, {})
        return await self._inspect(lambda s: closing.closing(s, s.listing.updated_at, now))

    async def _inspect(self, read: Callable[[SessionState], T]) -> T:
        await asyncio.sleep(0)  # the answer may be instant, and a polling caller must not starve us
        value: T = await self._ports.mail.ask(self._id, Inspect(read), urgent=True)
        return isolated(value)

    async def _ask(self, message: object) -> Any:
        return isolated(await self._ports.mail.ask(self._id, message))

    async def _update(self, change: ev.SessionUpdated | MemoryEntry | ev.MemoryRemoved) -> object:
        return await self._ask(record.Update(change))

    def _id_of(self, value: str, what: str) -> str:
        return self._limits.text(value, f"a {what}'s id")

    def _short(self, text: str | None, what: str) -> str | None:
        limits = self._limits
        return None if text is None else limits.text(text, what, limits.metadata_bytes)
