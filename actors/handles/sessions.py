"""`runtime.sessions`: makes, finds, lists and deletes sessions."""

import base64
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from greenroom.bus import InvalidArgument
from greenroom.bus.tenancy import check_tenant, qualified
from greenroom.kernel import SessionExists, SessionNotFound
from greenroom.kernel.journal import Query

from ..ports.agent import Agent
from ..rules.listing import Listing
from ..transfer import importing
from ..values import checks, ids
from ..values import events as ev
from ..values.overview import SessionProblem, SessionTimer
from ..values.records import Approval, Page, Question, Restoration, State
from . import overview, waiting
from .ports import Ports
from .session import Session

_LONGEST_PAGE = 100_000


class Sessions:
    def __init__(self, ports: Ports) -> None:
        self._ports = ports
        self._store = ports.store
        self._limits = ports.settings.limits

    async def create(
        self,
        id: str | None = None,
        *,
        agent: str | Agent | None = None,
        title: str = "",
        metadata: Mapping[str, Any] | None = None,
        parent: str | None = None,
        incognito: bool = False,
    ) -> Session:
        """Make a session, under a random id unless one is given, or raise `SessionExists`."""
        ports, limits = self._ports, self._limits
        created = ev.SessionCreated(
            ports.agents.default if agent is None else ports.agents.name_of(agent),
            limits.text(title or "", "the title", limits.metadata_bytes),
            limits.metadata(metadata),
            incognito=bool(incognito),
        )
        parent = None if parent is None else (await self._row(parent)).id
        session_id = ports.new_session_id(id, parent)
        await ports.family.create(session_id, created, parent)
        return Session(ports, session_id)

    async def import_file(
        self,
        path: str | os.PathLike[str],
        *,
        id: str | None = None,
        title: str | None = None,
        agent: str | Agent | None = None,
    ) -> Session:
        """Make a session of an export, chat messages, Responses items, or a coding agent's log.

        A refusal names the file and line, and stores nothing. The `left_out` of the session's
        `info()` counts what was not taken.
        """
        content = await importing.read_file(path)
        return await self.import_text(content, name=str(path), id=id, title=title, agent=agent)

    async def import_text(
        self,
        text: str | bytes,
        *,
        name: str = "the import",
        id: str | None = None,
        title: str | None = None,
        agent: str | Agent | None = None,
    ) -> Session:
        """Like `import_file`, for a file's content. `name` stands for the file in a refusal."""
        ports, session_id = self._ports, self._ports.new_session_id(id)
        agent = None if agent is None else ports.agents.name_of(agent)
        created, history = await importing.read_session(ports.agents, text, name, title, agent)
        await ports.family.create(session_id, created, history=history)
        return Session(ports, session_id)

    async def get(self, id: str) -> Session:
        """The session with this id, or `SessionNotFound`. It is not woken."""
        return Session(self._ports, (await self._row(id)).id)

    async def _row(self, id: str) -> Listing:
        """A ledger is not a session to anyone, so that it can be neither changed nor deleted."""
        stored = self._ports.stored_id(id)
        row = await self._store.journal_of(stored).entry(stored)
        if row is None or (row.tenant and stored == ids.ledger_id(row.tenant)):
            raise SessionNotFound.named(id)
        return row

    async def get_or_create(self, id: str, **details: Any) -> Session:
        """`details` are those of `create`, and apply only to a new session."""
        with suppress(SessionNotFound):
            return await self.get(id)
        with suppress(SessionExists):
            return await self.create(id, **details)
        return await self.get(id)

    async def find(self, prefix: str) -> Session:
        """The session with this id, or the only one whose id or hash starts with `prefix`."""
        with suppress(SessionNotFound):
            return await self.get(prefix)
        match await self._starting_with(prefix):
            case [only]:
                return await self.get(only.id)
            case []:
                raise SessionNotFound(f"no session's id or hash starts with {prefix!r}")
            case several:
                hashes = ", ".join(info.hash for info in several)
                raise InvalidArgument(f"{prefix!r} fits several sessions, such as {hashes}")

    async def _starting_with(self, prefix: str) -> Page:
        query = self._ports.query
        page = await self._page(query(prefix=self._ports.stored_id(prefix), limit=4))
        if self._ports.tenant:  # a hash is not stored under the tenant's name
            others = await self._page(query(prefix=prefix, limit=4))
            page += [info for info in others if info.hash.startswith(prefix) and info not in page]
        return page

    async def last(self) -> Session | None:
        """The last updated top-level session that is not archived."""
        page = await self.list(limit=1)
        return Session(self._ports, self._ports.stored_id(page[0].id)) if page else None

    async def search(self, text: str, *, limit: int = 100) -> Page:
        """The sessions whose messages or titles hold every word of `text`."""
        text = self._limits.text(text, "the query")
        rows = await self._store.search(text, _checked_limit(limit), self._ports.tenant)
        return Page(self._ports.shown(row.info()) for row in rows)

    async def approvals(
        self,
        *,
        limit: int = 1000,
        tenant: str | None = None,
        tool: str | None = None,
        before: datetime | None = None,
        session: str | None = None,
    ) -> list[Approval]:
        """The calls that wait for an answer, oldest first. No session is woken.

        Args:
            limit: Only those of this many sessions: the ones that have waited longest.
            tenant: Only this tenant's.
            tool: Only the calls of this tool.
            before: Only those requested before this time.
            session: Only those of this session and its sub-agents.

        Raises:
            InvalidArgument: A filter is not valid.
            SessionNotFound: There is no such `session`.
        """
        limit = _checked_limit(limit)
        return await self._read(await self._approvals(tenant, tool, before, session), limit)

    async def count_approvals(
        self,
        *,
        tenant: str | None = None,
        tool: str | None = None,
        before: datetime | None = None,
        session: str | None = None,
    ) -> int:
        """How many calls `approvals` would give with no limit."""
        return len(await self._approvals(tenant, tool, before, session))

    async def _approvals(
        self, tenant: str | None, tool: str | None, before: datetime | None, session: str | None
    ) -> list[waiting.Request]:
        end = instant(before, "before", datetime.max)
        tool = None if tool is None else checks.name(self._limits, tool, "tool")
        top = None if session is None else await self._row(session)
        if (query := self._query(tenant, root=top.root if top else None)) is None:
            return []
        found = await waiting.find(self._ports, query, "approval", below=top.id if top else None)
        return [each for each in found if each.at < end and tool in (None, each.tool)]

    async def questions(self, *, limit: int = 1000) -> list[Question]:
        """The open questions, oldest first, of the `limit` sessions that have waited longest."""
        limit = _checked_limit(limit)
        return await self._read(
            await waiting.find(self._ports, self._ports.query(), "question"), limit
        )

    async def _read(self, requests: list[waiting.Request], limit: int) -> list[Any]:
        events = await waiting.read(self._ports, requests, limit)
        return [self._ports.shown(event.data) for event in events]

    def _query(self, tenant: str | None, **filters: Any) -> Query | None:
        """None if nothing can match, because this is the view of another tenant."""
        own = self._ports.tenant
        wanted = own if tenant is None else check_tenant(tenant)
        return Query(tenant=wanted, **filters) if own in (None, wanted) else None

    async def problems(self, *, limit: int = 100) -> list[SessionProblem]:
        """The sessions that are quarantined, damaged or held, last updated first."""
        return await overview.problems(self._ports, _checked_limit(limit))

    async def timers(self, *, limit: int = 100) -> list[SessionTimer]:
        """The timers and schedules of all sessions: the soonest first, and the paused ones last."""
        return await overview.timers(self._ports, _checked_limit(limit))

    async def tenants(self) -> list[str]:
        """The names of the tenants, sorted. A tenant's view gives only its own."""
        return await overview.tenants(self._ports)

    async def shared(self, name: str) -> Session:
        """A hidden session whose memory stands for the shared namespace `name`."""
        session_id = qualified(self._ports.tenant, ids.shared_id(name))
        with suppress(SessionExists):
            await self._ports.family.create(session_id, ev.SessionCreated("", hidden=True))
        return Session(self._ports, session_id)

    async def restore(self, id: str | None = None) -> Restoration:
        """Restore a session: the one given, or the one that was closed last."""
        return await (await self.get(await self._closed_last() if id is None else id)).restore()

    async def _closed_last(self) -> str:
        closings: dict[str, datetime] = {}
        async for row in self._store.each_row(self._ports.query(top_level=True, archived=False)):
            # Closing is an update, so none that was last updated earlier was closed later.
            if closings and row.updated_at <= max(closings.values()):
                break
            if event := await self._store.event(row.id, row.closed):
                closings[self._ports.shown(row.id)] = event.at
        if not closings:
            raise SessionNotFound("no session is closed, so there is none to restore")
        return max(closings, key=closings.__getitem__)

    async def delete(self, id: str) -> None:
        """Delete a session and its descendants, and purge their content. Forks stay."""
        await self._ports.mail.delete((await self._row(id)).id)

    async def list(
        self,
        *,
        archived: bool | None = False,
        parent: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        limit: int = 100,
        cursor: str | None = None,
        state: State | Sequence[State] | None = None,
        agent: str | Agent | None = None,
        tenant: str | None = None,
    ) -> Page:
        """The top-level sessions, or the children of `parent`, last updated first.

        Args:
            archived: None lists both kinds.
            metadata: Each of its keys must have an equal value.
            state: One value of `SessionInfo.state`, or several of which any will do.
            agent: Only the sessions that this agent has now.
            tenant: Only this tenant's.

        Raises:
            InvalidArgument: A filter, the limit or the cursor is not valid.
        """
        facets: dict[str, Sequence[str]] = {}
        if states := overview.states(state):
            facets["state"] = states
        if agent is not None:
            name = agent.name if isinstance(agent, Agent) else agent
            facets["agent"] = [checks.name(self._limits, name, "agent")]
        query = self._query(
            tenant,
            facets=facets,
            top_level=parent is None,
            parent=None if parent is None else self._ports.stored_id(parent),
            archived=archived,
            metadata=self._limits.metadata(metadata),
            before=self._place(cursor) if cursor else None,
            limit=_checked_limit(limit) + 1,
        )
        page = Page() if query is None else await self._page(query)
        if len(page) > limit:
            del page[limit:]
            place = msgspec.json.encode((page[-1].updated_at, page[-1].id))
            page.cursor = base64.urlsafe_b64encode(place).decode()
        return page

    async def _page(self, query: Query) -> Page:
        rows = await overview.latest(self._ports, query)
        return Page(self._ports.shown(row.info()) for row in rows)

    def _place(self, cursor: str) -> tuple[datetime, str]:
        at, last = _place(cursor)
        return at, qualified(self._ports.tenant, last)


def instant(given: datetime | None, name: str, default: datetime) -> datetime:
    """The argument `name` in UTC, or `default` if it was left out."""
    if given is None:
        return default.replace(tzinfo=UTC)
    with suppress(OverflowError):
        if isinstance(given, datetime) and given.tzinfo:
            return given.astimezone(UTC)
    raise InvalidArgument(f"{name} must be a datetime with a time zone, not {given!r:.80}")


def _checked_limit(limit: int) -> int:
    if not (isinstance(limit, int) and 1 <= limit <= _LONGEST_PAGE):
        raise InvalidArgument(f"limit must be from 1 to {_LONGEST_PAGE:,}, not {limit}")
    return limit


def _place(cursor: str) -> tuple[datetime, str]:
    try:
        at, last = msgspec.json.decode(base64.urlsafe_b64decode(cursor), type=tuple[datetime, str])
        if at.utcoffset() == timedelta(0):
            return at, last
    except ValueError:
        pass
    raise InvalidArgument(f"{cursor!r:.80} is not a cursor that list() gave")
