"""What users do to a runtime, at random. Each call notes what it was told."""

import json
from contextlib import aclosing, contextmanager, suppress
from datetime import timedelta
from itertools import cycle

from greenroom import (
    ActorFailed,
    AgentNotFound,
    ApprovalNotFound,
    Budget,
    Document,
    InputDenied,
    InvalidArgument,
    JournalError,
    KeyConflict,
    MailboxFull,
    MessageNotFound,
    ModelError,
    QuestionNotFound,
    Quota,
    QuotaExceeded,
    RuntimeStopped,
    SessionArchived,
    SessionBusy,
    SessionClosed,
    SessionNotFound,
    SessionQuarantined,
    Todo,
    TurnNotFound,
    TurnOptions,
    Usage,
)
from greenroom.actors import TurnFailed
from greenroom.bus.tenancy import qualified, tenant_of
from greenroom.testing import crash
from tests.simulation.cast import TENANTS, Ledger, is_paired
from tests.simulation.guards import tainted

REFUSALS = (
    *(SessionArchived, SessionBusy, SessionClosed, SessionNotFound, SessionQuarantined),
    *(InputDenied, MailboxFull, QuotaExceeded),
)
OPTIONS = [
    TurnOptions(allowed_tools=("look",)),
    TurnOptions(tool_choice="none"),
    TurnOptions(max_steps=1),
    TurnOptions(budget=Budget(tokens=50)),
]


class Client:
    def __init__(self, life):
        self.life = life
        self.random = life.random
        self.record = life.record
        self.sessions = life.runtime.sessions
        self.on = life.features.__contains__
        self._if_deleted = (SessionNotFound, TurnNotFound) if self.on("deletes") else ()
        self._acts = [self.send] * 6 + [self.read]
        for feature, acts in {
            "cancels": [self.cancel] * 2,
            "crashes": [self.crash, self.crash, self.release],
            "deletes": [self.delete],
            "approvals": [self.answer] * 3,
            "workflows": [self.reply, self.signal] * 2,
            "durable tools": [self.reply, self.signal],
            "schedules": [self.schedule],
            "actors": [self.enter] * 2,
            "quotas": [self.limit],
            "handoffs": [self.hand_over],
            "records": [self.change] * 2,
            "archive": [self.archive, self.release],
            "closing": [self.close, self.release],
            "forks": [self.fork],
            "imports": [self.import_chat],
            "compaction": [self.compact],
            "streams": [self.watch, self.wait_idle],
        }.items():
            self._acts += acts * self.on(feature)

    async def act(self, times):
        for _ in range(times):
            await self.life.pause()
            with self.expecting(*REFUSALS):
                if self.life.unanswered and self.random.random() < 0.5:
                    await self._deliver(*self.life.unanswered.pop(0))
                else:
                    await self.random.choice(self._acts)(await self._session())

    @contextmanager
    def expecting(self, *errors):
        """Any other error needs a cause."""
        try:
            yield
        except errors:
            pass
        except Exception as error:
            life = self.life
            excused = {
                JournalError: life.disk_has_failed,
                RuntimeStopped: life.stopping,
                AgentNotFound: life.rolled_back,
                ActorFailed: self.on("crashes") or life.stopping,
            }
            self.record.require(excused.get(type(error)), "an error has a cause", repr(error))

    async def _session(self):
        if (stories := self.record.sessions()) and self.random.random() < 0.2:
            return await self.sessions.get(self.random.choice(stories).id)
        name = self.random.choice(["a", "a", "b", *["ghost"] * self.on("incognito")])
        agent = "flow" if self.on("workflows") and self.random.random() < 0.6 else None
        agent = "guest" if self.on("hosting") and self.random.random() < 0.4 else agent
        settings = {"agent": agent, "incognito": name == "ghost"}
        if not (self.on("tenants") or self.on("quotas")) or self.random.random() < 0.1:
            return await self.sessions.get_or_create(name, **settings)
        tenant = self.life.runtime.tenant(self.random.choice([*TENANTS, *TENANTS[:1] * 4]))
        if (most := self.life.world.turns_at_once) and not (await tenant.quota()).turns_at_once:
            await tenant.set_quota(Quota(turns_at_once=most))
        await tenant.sessions.get_or_create(name, **settings)
        return await self.sessions.get(qualified(tenant.name, name))

    def _word(self, session):
        story = self.record.current.get(session.id)
        secret = story.created.incognito if story else "ghost" in session.id
        return self.life.word(secret, tenant_of(session.id))

    def _events(self, session, topic):
        story = self.record.current.get(session.id)
        return story.of(topic) if story else []

    # Turns

    async def send(self, session):
        random, text, details = self.random, self._word(session), {}
        if random.random() < 0.7:
            details["key"] = text
        if self.on("timers") and random.random() < 0.3:
            details["at"] = timedelta(seconds=random.choice([0.01, 0.3, 3]))
        elif self.on("when_busy"):
            details["when_busy"] = random.choice(["queue", "steer", "interrupt", "reject"])
        if (
            self.on("options")
            and random.random() < 0.4
            and "title-" not in (await session.info()).agent
        ):
            details["options"] = random.choice(OPTIONS)
        if self.on("documents"):
            details["documents"] = [Document(text.encode(), "text/plain", "note.txt")]
        await self._deliver(session.id, text, details)

    async def _deliver(self, name, text, details):
        """A keyed send is repeated until it is answered, even across lives; and at times after."""
        request, unanswered = (name, text, details), self.life.unanswered
        if "key" in details:
            unanswered.append(request)
        self.record.note("sending", session=name, text=text)
        try:
            session = await self.sessions.get(name)
            turn = await session.send(tainted(self.life, text, len(text) % 2), **details)
        except (*REFUSALS, InvalidArgument) as refusal:
            is_expected = "workflow" in str(refusal) or "hosted agent" in str(refusal)
            if isinstance(refusal, InvalidArgument) and not is_expected:
                raise
            self.record.note("refused", session=name, text=text, why=type(refusal).__name__)
        else:
            self.record.note("sent", session=name, text=text, turn=turn.id)
            self.life.wait_for(self._result(turn))
            if self.on("streams") and self.random.random() < 0.3:
                self.life.wait_for(self._follow(turn))
            if "key" in details and self.random.random() < 0.05:
                with suppress(KeyConflict):
                    await session.send(f"{text} again", key=text)
        if request in unanswered and self.random.random() < 0.8:
            unanswered.remove(request)

    async def _result(self, turn):
        with self.expecting(SessionQuarantined, *self._if_deleted):
            result = await turn.result()
            self.record.note("result", session=turn.session_id, turn=turn.id, result=result)

    async def _follow(self, turn):
        with self.expecting(SessionQuarantined, *self._if_deleted):
            shown = ""
            async for event in turn.events():
                if event.topic == "turn.delta":
                    shown += event.data.text
                elif event.topic == "turn.reset":
                    shown = ""
                elif event.topic == "message.added" and event.data.role == "assistant":
                    self.record.require(shown == event.data.text, "deltas add up", shown, event)
                    shown = ""
            self.record.note("result", session=turn.session_id, turn=turn.id, result=event.data)

    async def wait_idle(self, session):
        async def wait():
            with self.expecting(SessionQuarantined, *self._if_deleted):
                await session.wait_idle()

        self.life.wait_for(wait())

    async def cancel(self, session):
        if self.random.random() < 0.6:
            await session.cancel()
        elif inputs := self._events(session, "input.accepted")[-3:]:
            with suppress(TurnNotFound):
                turn = await session.turn(self.random.choice(inputs).turn_id)
                if await turn.cancel():
                    self.record.note("cancelled", session=session.id, turn=turn.id)

    async def answer(self, session):
        for approval in await session.approvals():
            approved, call = self.random.random() < 0.7, approval.call_id
            with suppress(ApprovalNotFound):
                if approved:
                    edits = self.on("edits") and self.random.random() < 0.5
                    edit = {"what": approval.arguments["what"] + "+"} if edits else None
                    await session.approve(call, always=self.random.random() < 0.1, arguments=edit)
                else:
                    await session.deny(call, "no")
                self.record.note("answered", call=call, approved=approved)

    async def reply(self, session):
        for question in await session.questions():
            word = self._word(session)
            value = word if question.schema["type"] == "string" else [word]
            with suppress(QuestionNotFound):
                await session.answer(question.id, value)
                self.record.note("replied", session=question.session_id, id=question.id, word=word)

    async def signal(self, session):
        """It is sent again, whether or not it was acknowledged."""
        word = f"signal-{self._word(session)}"
        for _ in range(self.random.choice([1, 3])):
            with self.expecting(*REFUSALS):
                await session.signal("go", word, key=word)
                self.record.note("signalled", session=session.id, word=word)
            await self.life.pause()

    async def schedule(self, session):
        self.record.note("sending", session=session.id, text=(word := self._word(session)))
        await session.schedule(word, cron="*/2 * * * * *")

    async def limit(self, session):
        if tenant := tenant_of(session.id):
            tokens, most = self.random.choice([None, 1, 300, 2000]), self.life.world.turns_at_once
            quota = Quota(turns_at_once=most, tokens=tokens, per="ever")
            await self.life.runtime.tenant(tenant).set_quota(quota)

    async def hand_over(self, session):
        if (await session.info()).agent in (agents := ["default", "second"]):
            await session.update(agent=self.random.choice(agents))

    async def crash(self, session):
        for _ in range(self.random.choice([1, 1, 4])):
            self.record.note("crashing", session=session.id)
            await crash(session)

    async def enter(self, _):
        life, key = self.life, self.random.choice("xxy")
        ledger = life.runtime.actor(Ledger, key, timeout=self.random.choice([0.02, None, None]))
        for _ in range(self.random.randint(1, 4)):
            self.record.note("entering", key=key, word=(word := life.word()))
            try:
                self.record.note(
                    "entered", key=key, word=word, words=await ledger.enter(life, word)
                )
            except ValueError:
                self.record.note("undone", word=word)
            except TimeoutError:  # it may have been cut off, or be on its way to the disk
                pass

    # The record

    async def change(self, session):
        word = self._word(session)
        change = self.random.choice(
            [
                lambda: session.update(title=word, usage=Usage(1000), metadata={"word": word}),
                lambda: session.update(todos=[Todo(word, "completed")]),
                lambda: session.rename(word),
                lambda: session.remember(self.random.choice("xy"), word),
                lambda: session.add_message("user", word),
                lambda: session.record("sim.noted", word),
            ]
        )
        await change()
        self.record.note("changed", session=session.id, word=word)
        if self.random.random() < 0.2:
            await session.remember("x", word)
            await session.forget("x")

    async def archive(self, session):
        await session.archive()
        self.record.note("marked", session=session.id, topic="session.archived")

    async def close(self, session):
        await session.close()
        self.record.note("marked", session=session.id, topic="session.closed")

    async def release(self, session):
        await session.unquarantine()
        await session.unarchive()
        if self._events(session, "session.closed"):
            await session.restore()

    async def compact(self, session):
        with suppress(
            ModelError,
            TurnFailed,
            *[InvalidArgument] * (self.on("workflows") or self.on("hosting")),
        ):
            await session.compact()

    async def fork(self, session):
        if not (story := self.record.current.get(session.id)):
            return
        name = f"{'ghost' if story.created.incognito else 'fork'}-{self.life.word()}"
        ends = [m for m in story.messages if m.role != "tool" and not m.tool_calls]
        through = self.random.choice(ends) if ends else None
        copied = story.messages[: story.messages.index(through) + 1] if through else []
        texts = [message.text for message in copied]
        stored = qualified(story.created.tenant, name)
        self.record.note("copying", session=stored, sources=sorted(story.lineage), texts=texts)
        with suppress(MessageNotFound):
            await session.fork(through and through.id, id=name)
            self.record.note("marked", session=stored, topic="session.created")

    async def import_chat(self, _):
        name, *texts = (self.life.word() for _ in range(6))
        roles = cycle(["user", "assistant"])
        lines = [json.dumps({"role": next(roles), "content": text}) for text in texts]
        self.record.note("copying", session=name, sources=[], texts=texts)
        await self.sessions.import_text("\n".join(lines), id=name)
        self.record.note("marked", session=name, topic="session.created")

    async def delete(self, session):
        record = self.record
        story = record.current.get(session.id)
        record.note("deleting", session=session.id)
        await self.sessions.delete(session.id)
        record.note("deleted", session=session.id, created=story and story.events[0])
        if story and not any(session.id in fact.sources for fact in record.of("copying")):
            words = [event.data.text.encode() for event in story.of("input.accepted")]
            retried = {f.text.encode() for f in record.of("sending") if self._is_retry(f)}
            disk = b"" if story.created.ancestors else self.life.disk.everything()
            left = [word for word in words if word in disk and word not in retried]
            record.require(not left, "a deleted session's content is purged", *left)

    def _is_retry(self, sending):
        """A retry may have put the same text in the next session of that id."""
        return any(f.text == sending.text for f in self.record.of("sending") if f is not sending)

    # Reading

    async def read(self, session):
        await session.status()
        messages = await session.messages()
        while messages and (messages[-1].role == "tool" or messages[-1].tool_calls):
            messages.pop()  # this round may be open
        self.record.require(is_paired(messages), "history is valid", session.id)
        if messages:
            self.record.note("read", session=session.id, message=messages[-1])
            await self.sessions.search(messages[-1].text)

    async def watch(self, session):
        async def watch():
            seq = 0
            with self.expecting(SessionNotFound):
                async with aclosing(session.events()) as events:
                    async for event in events:
                        if (
                            event.seq and event.topic != "session.deleted"
                        ):  # it may be all that is left
                            seq += 1
                            self.record.require(event.seq == seq, "a stream has no gap", seq, event)

        self.life.wait_for(watch(), endless=True)
