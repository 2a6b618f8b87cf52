"""What the world outside the runtime has witnessed. No crash takes any of it back.

It holds facts (a call returned, a tool ran) and stories. A story is the events of one session
from its creation to its deletion, as a subscriber saw them or as a restart found them.
"""

from collections import defaultdict
from datetime import UTC, datetime
from types import SimpleNamespace

from greenroom.actors.values.ids import ledger_id
from greenroom.kernel.journal import Query, replay
from tests.simulation.cast import TENANTS
from tests.simulation.guards import MARK

EPOCH = datetime(2030, 1, 1, tzinfo=UTC)


def is_keyed_state(session_id):
    """Such a session is hidden and has no story. Its actor's answers are checked instead."""
    return session_id.startswith("actor")


class Story:
    def __init__(self, created):
        self.id = created.session_id
        self.created = created.data
        self.events = [created]
        self.gone = False
        self.is_ledger = bool(self.created.tenant and self.created.hidden)

    def of(self, topic):
        return [event for event in self.events if event.topic == topic]

    @property
    def messages(self):
        return [event.data for event in self.of("message.added")]

    @property
    def lineage(self):
        return {self.id, *self.created.ancestors}


class Record:
    def __init__(self):
        self.refused = set()
        self.facts = []
        self.stories = []
        self.current = {}
        self.broken = []
        self.life = None
        """The process that is running. What a dead one still does is not witnessed."""
        self._by_kind = defaultdict(list)
        self._counted_at = 0

    def note(self, kind, **details):
        if life := self.life:
            place = {"index": len(self.facts), "life": life.number, "time": life.loop.time()}
            self.facts.append(fact := SimpleNamespace(kind=kind, **place, **details))
            self._by_kind[kind].append(fact)
            life.something_happened()

    def of(self, kind):
        return self._by_kind[kind]

    def require(self, kept, promise, *evidence):
        if not kept and self.life:
            self.broken.append(f"{promise}: {', '.join(map(str, evidence))}")
            self.life.die()

    def sessions(self):
        return [story for story in self.current.values() if not story.is_ledger]

    def published(self, event):
        if self.life and "guardrails" in self.life.features:
            self.require(MARK not in repr(event.data), "what a hook removes is gone", event)
        if event.topic == "actor.restarted":
            self.note("restarted", session=event.session_id)
            self.require(event.data.error == "_Bug", "no actor fails by itself", event)
        if event.seq is None or not self.life or is_keyed_state(event.session_id):
            return
        self.note("published", event=event)
        story = self.current.get(event.session_id)
        known = len(story.events) if story else 0
        self.require(event.seq == known + 1, "events are published once and in order", known, event)
        if event.seq == 1:
            self._begin(event)
        elif story and event.topic == "session.deleted":
            self._end(story)
        elif story:
            story.events.append(event)

    async def recount(self, journal):
        """Compare a store that has just been opened with all that was witnessed before."""
        stored = {}
        ledgers = [await journal.entry(ledger_id(tenant)) for tenant in TENANTS]
        for row in filter(None, [*ledgers, *await journal.entries(Query(limit=1000))]):
            self.require(not row.damage, "a crash never calls for repair", row.damage)
            stored[row.id] = [event async for event in replay(journal, row.id)]
            self.require(row.seq == len(stored[row.id]), "the index fits the events", row)
        if not self.life:
            return
        deletes = {f.session for f in self.of("deleting") if f.index >= self._counted_at}
        self._counted_at = len(self.facts)
        for story in list(self.current.values()):
            events = stored.get(story.id, [])
            if events[:1] != story.events[:1] and (
                story.created.incognito or story.lineage & deletes
            ):
                self._end(story)
            else:
                lost = [event for event in story.events if [event] != events[event.seq - 1 :][:1]]
                self.require(not lost, "what was published survives", *lost[:1])
        for name, events in stored.items():
            if name not in self.current:
                back = any(story.events[0] == events[0] for story in self.stories)
                self.require(not back, "a deleted session stays deleted", name)
                self._begin(events[0])
            story = self.current[name]
            self.require(story.lineage <= stored.keys(), "a tree is deleted whole", name)
            for event in events[len(story.events) :]:
                self.note("found", event=event)
                story.events.append(event)

    def _begin(self, created):
        self.stories.append(story := Story(created))
        self.current[story.id] = story

    def _end(self, story):
        story.gone = True
        del self.current[story.id]

    def trace(self):
        for fact in self.facts:
            _, _, _, _, *details = vars(fact).items()
            shown = " ".join(f"{name}={_brief(value)}" for name, value in details)
            yield f"{fact.life} {fact.time:10.5f} {fact.kind} {shown}"


def _brief(value):
    if hasattr(value, "seq") and hasattr(value, "topic"):
        return f"{value.session_id}#{value.seq} {value.topic} {value.turn_id} {value.data}"
    return repr(value)
