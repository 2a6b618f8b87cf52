"""The calls that belong to no one session: the catalogue's, the bus's and the runtime's own."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, cast

from msgspec import Meta, Struct

from greenroom.actors import Approval, Model, Question, Restoration, SessionInfo, Tool
from greenroom.actors.ports.session import Count
from greenroom.actors.values.overview import SessionProblem, SessionTimer
from greenroom.actors.values.records import State
from greenroom.bus import GAP, Event, InvalidArgument, Parked, Pattern, Start, SubscriptionInfo
from greenroom.bus.sizes import check_published_json
from greenroom.kernel import Node
from greenroom.runtime import Runtime

from .calls import Batches, Call, R_co, Route, Stream, route
from .tenant_calls import Instant


class SessionPage(Struct, frozen=True):
    sessions: list[SessionInfo]
    cursor: str | None = None


class Total(Struct, frozen=True):
    count: int


class AgentInfo(Struct, frozen=True, omit_defaults=True):
    name: str
    model: str
    description: str
    durable_tools: tuple[str, ...] = ()


@route("POST /v1/sessions", 201)
class Create(Call[SessionInfo], frozen=True):
    """Make a session, under a random id unless one is given."""

    id: str | None = None
    agent: str | None = None
    title: str = ""
    metadata: Mapping[str, Any] | None = None
    parent: str | None = None
    incognito: bool = False

    async def run(self, runtime: Runtime) -> SessionInfo:
        session = await runtime.sessions.create(
            self.id,
            agent=self.agent,
            title=self.title,
            metadata=self.metadata,
            parent=self.parent,
            incognito=self.incognito,
        )
        return await session.info()


@route("POST /v1/imports", 201)
class Import(Call[SessionInfo], frozen=True):
    """Make a session of an export or of chat messages, given as `text` or as base64 `data`."""

    text: str = ""
    data: bytes = b""
    name: str = "the import"
    id: str | None = None
    title: str | None = None
    agent: str | None = None

    async def run(self, runtime: Runtime) -> SessionInfo:
        if self.text and self.data:
            raise InvalidArgument("give text or data, not both")
        session = await runtime.sessions.import_text(
            self.text or self.data, name=self.name, id=self.id, title=self.title, agent=self.agent
        )
        return await session.info()


@route("GET /v1/sessions")
class ListSessions(Call[SessionPage], frozen=True):
    """List the top-level sessions, or the children of `parent`, last updated first."""

    archived: bool | None = False
    parent: str | None = None
    metadata: Mapping[str, Any] | None = None
    limit: int = 100
    cursor: str | None = None
    state: tuple[str, ...] = ()
    agent: str | None = None
    tenant: str | None = None

    async def run(self, runtime: Runtime) -> SessionPage:
        page = await runtime.sessions.list(
            archived=self.archived,
            parent=self.parent,
            metadata=self.metadata,
            limit=self.limit,
            cursor=self.cursor,
            state=cast(tuple[State, ...], self.state) or None,  # `list` names the valid ones
            agent=self.agent,
            tenant=self.tenant,
        )
        return SessionPage(list(page), page.cursor)


@route("GET /v1/search")
class Search(Call[SessionPage], frozen=True):
    """List the sessions whose messages or titles hold every word of `text`."""

    text: str
    limit: int = 100

    async def run(self, runtime: Runtime) -> SessionPage:
        return SessionPage(list(await runtime.sessions.search(self.text, limit=self.limit)))


@route("GET /v1/find")
class Find(Call[SessionInfo], frozen=True):
    """Find the one session whose id or hash starts with `prefix`."""

    prefix: str

    async def run(self, runtime: Runtime) -> SessionInfo:
        return await (await runtime.sessions.find(self.prefix)).info()


class OnApprovals(Call[R_co], frozen=True, kw_only=True):
    tenant: str | None = None
    tool: str | None = None
    before: Instant | None = None
    session: str | None = None

    def filters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OnApprovals.__struct_fields__}


@route("GET /v1/approvals")
class AllApprovals(OnApprovals[list[Approval]], frozen=True):
    """List the calls that wait for an answer, oldest first, in up to `limit` sessions."""

    limit: int = 1000

    async def run(self, runtime: Runtime) -> list[Approval]:
        return await runtime.sessions.approvals(limit=self.limit, **self.filters())


@route("GET /v1/approvals/count")
class CountApprovals(OnApprovals[Total], frozen=True):
    """Count all the calls that wait for an answer."""

    async def run(self, runtime: Runtime) -> Total:
        return Total(await runtime.sessions.count_approvals(**self.filters()))


@route("GET /v1/questions")
class AllQuestions(Call[list[Question]], frozen=True):
    """List the open questions, oldest first, in up to `limit` sessions."""

    limit: int = 1000

    async def run(self, runtime: Runtime) -> list[Question]:
        return await runtime.sessions.questions(limit=self.limit)


@route("GET /v1/problems")
class AllProblems(Call[list[SessionProblem]], frozen=True):
    """List the sessions that are quarantined, damaged or held, each with the reason."""

    limit: int = 100

    async def run(self, runtime: Runtime) -> list[SessionProblem]:
        return await runtime.sessions.problems(limit=self.limit)


@route("GET /v1/timers")
class AllTimers(Call[list[SessionTimer]], frozen=True):
    """List the timers and schedules of all sessions, soonest first."""

    limit: int = 100

    async def run(self, runtime: Runtime) -> list[SessionTimer]:
        return await runtime.sessions.timers(limit=self.limit)


@route("PUT /v1/shared/{name}")
class Share(Call[SessionInfo], frozen=True):
    """Get or make the hidden session that holds a shared memory namespace."""

    name: str

    async def run(self, runtime: Runtime) -> SessionInfo:
        return await (await runtime.sessions.shared(self.name)).info()


@route("POST /v1/restore", repeatable=False)
class RestoreLast(Call[Restoration], frozen=True):
    """Open the session that was closed last."""

    async def run(self, runtime: Runtime) -> Restoration:
        return await runtime.sessions.restore()


@route("GET /v1/events")
class Subscribe(Stream[Event], frozen=True):
    """Stream the bus's events that match a pattern in `topic`, from now on."""

    topic: Annotated[tuple[str, ...], Meta(min_length=1, max_length=64)] = ("**",)
    buffer: Annotated[int, Meta(ge=1, le=1_000_000)] = 10_000

    async def run(self, runtime: Runtime) -> Batches[Event]:
        wanted = [Pattern(topic) for topic in self.topic]
        widest = self.topic[0] if len(wanted) == 1 else "**"  # one subscription keeps the order
        async with runtime.bus.subscribe(widest, buffer=self.buffer) as events:
            yield []
            async for event in events:
                if event.topic == GAP or any(each.matches(event.topic) for each in wanted):
                    yield [event]


@route("POST /v1/events", repeatable=False)
class Publish(Call[None], frozen=True):
    """Publish a live event under a topic of your own."""

    topic: str
    data: Any = None

    check_body = staticmethod(check_published_json)

    async def run(self, runtime: Runtime) -> None:
        await runtime.bus.publish(self.topic, self.data)


@route("GET /v1/subscriptions/{name}/events")
class Consume(Stream[Event], frozen=True):
    """Stream a named subscription. `consumer` is any text that is new for each connection."""

    name: str
    consumer: str
    topic: str = "**"
    start: Start = "now"
    max_attempts: Annotated[int, Meta(ge=1)] | None = None


@route("POST /v1/subscriptions/{name}/ack")
class Acknowledge(Call[None], frozen=True):
    """Say how many of a connection's events are `handled`, and whether to `leave`."""

    name: str
    consumer: str
    handled: Count
    leave: bool = False


@route("POST /v1/subscriptions/{name}/outcomes")
class Report(Call[int | None], frozen=True):
    """Say which events of a connection are `done` or have `failed`, and ask for `more`."""

    name: str
    consumer: str
    done: Annotated[tuple[Count, ...], Meta(max_length=1024)] = ()
    failed: Count | None = None
    error: Annotated[str, Meta(max_length=200)] = ""
    more: bool = False


@route("GET /v1/subscriptions")
class ListSubscriptions(Call[list[SubscriptionInfo]], frozen=True):
    """List the named subscriptions, with their lag."""

    async def run(self, runtime: Runtime) -> list[SubscriptionInfo]:
        return await runtime.bus.named()


@route("GET /v1/subscriptions/{name}/parked")
class ListParked(Call[list[Parked]], frozen=True):
    """List a subscription's parked events, oldest first."""

    name: str
    session_id: str | None = None
    limit: int = 1000

    async def run(self, runtime: Runtime) -> list[Parked]:
        return await runtime.bus.parked(self.name, session_id=self.session_id, limit=self.limit)


@route("POST /v1/subscriptions/{name}/retry")
class Retry(Call[int], frozen=True):
    """Offer parked events again, and count them."""

    name: str
    session_id: str | None = None

    async def run(self, runtime: Runtime) -> int:
        return await runtime.bus.retry(self.name, session_id=self.session_id)


@route("POST /v1/subscriptions/{name}/discard", repeatable=False)
class Discard(Call[int], frozen=True):
    """Give up on parked events, and count them."""

    name: str
    session_id: str | None = None

    async def run(self, runtime: Runtime) -> int:
        return await runtime.bus.discard(self.name, session_id=self.session_id)


@route("DELETE /v1/subscriptions/{name}")
class Drop(Call[None], frozen=True):
    """Forget a named subscription and its cursor."""

    name: str

    async def run(self, runtime: Runtime) -> None:
        await runtime.bus.drop(self.name)


def _name_of(model: str | Model | Sequence[str | Model]) -> str:
    """Of a fallback, the first model's."""
    if isinstance(model, Model):
        return model.name
    return model if isinstance(model, str) else _name_of(model[0])


@route("GET /v1/agents")
class GetAgents(Call[list[AgentInfo]], frozen=True):
    """List the agents, the default first."""

    whole_runtime = True

    async def run(self, runtime: Runtime) -> list[AgentInfo]:
        return [
            AgentInfo(
                a.name,
                _name_of(a.model),
                a.description,
                tuple(each.name for each in a.tools if isinstance(each, Tool) and each.durable),
            )
            for a in runtime.agents
        ]


@route("GET /v1/tree")
class GetTree(Call[Node], frozen=True):
    """Read the supervision tree, with those `sessions` that have the most restarts and mail."""

    whole_runtime = True
    sessions: Count = 50

    async def run(self, runtime: Runtime) -> Node:
        return runtime.tree(self.sessions)


@route("GET /v1/awake")
class CountAwake(Call[int], frozen=True):
    """Count the sessions in memory."""

    whole_runtime = True

    async def run(self, runtime: Runtime) -> int:
        return runtime.awake


class GetMetrics(Call[str], frozen=True):
    """Read the runtime's metrics in Prometheus's text format. It is served at `/metrics`."""

    route = Route("GET", "/metrics", 200, str, repeatable=True)
