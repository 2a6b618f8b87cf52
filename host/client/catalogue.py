"""`client.sessions`: the catalogue of a runtime in another process."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from greenroom.actors import Agent, Approval, Page, Question, Restoration
from greenroom.actors.handles.overview import states
from greenroom.actors.transfer.importing import read_file
from greenroom.actors.values.overview import SessionProblem, SessionTimer
from greenroom.actors.values.records import State
from greenroom.kernel import SessionExists, SessionNotFound, well_formed

from . import runtime_calls as calls
from .caller import Caller
from .session import RemoteSession, handle, made
from .session_calls import Delete
from .tenant_calls import ListTenants


class RemoteSessions:
    """Each call does what that of `Sessions` does."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._call = caller.call

    async def create(
        self,
        id: str | None = None,
        *,
        agent: str | Agent | None = None,
        title: str = "",
        metadata: Mapping[str, Any] | None = None,
        parent: str | None = None,
        incognito: bool = False,
    ) -> RemoteSession:
        details = (_name(agent), title or "", metadata, parent, bool(incognito))
        return await made(self._caller, id, lambda id: calls.Create(id, *details))

    async def import_file(
        self,
        path: str | os.PathLike[str],
        *,
        id: str | None = None,
        title: str | None = None,
        agent: str | Agent | None = None,
    ) -> RemoteSession:
        """The file is read in this process."""
        content = await read_file(path)
        return await self.import_text(content, name=str(path), id=id, title=title, agent=agent)

    async def import_text(
        self,
        text: str | bytes,
        *,
        name: str = "the import",
        id: str | None = None,
        title: str | None = None,
        agent: str | Agent | None = None,
    ) -> RemoteSession:
        content = ("", text) if isinstance(text, bytes) else (text, b"")
        return await made(
            self._caller, id, lambda id: calls.Import(*content, name, id, title, _name(agent))
        )

    async def get(self, id: str) -> RemoteSession:
        session = handle(self._caller, id)
        await session.info()
        return session

    async def get_or_create(self, id: str, **details: Any) -> RemoteSession:
        with suppress(SessionNotFound):
            return await self.get(id)
        with suppress(SessionExists):
            return await self.create(id, **details)
        return await self.get(id)

    async def find(self, prefix: str) -> RemoteSession:
        return handle(self._caller, (await self._call(calls.Find(prefix))).id)

    async def last(self) -> RemoteSession | None:
        page = await self.list(limit=1)
        return handle(self._caller, page[0].id) if page else None

    async def search(self, text: str, *, limit: int = 100) -> Page:
        return Page((await self._call(calls.Search(well_formed(text), limit))).sessions)

    async def approvals(
        self,
        *,
        limit: int = 1000,
        tenant: str | None = None,
        tool: str | None = None,
        before: datetime | None = None,
        session: str | None = None,
    ) -> list[Approval]:
        return await self._call(
            calls.AllApprovals(limit, tenant=tenant, tool=tool, before=before, session=session)
        )

    async def count_approvals(
        self,
        *,
        tenant: str | None = None,
        tool: str | None = None,
        before: datetime | None = None,
        session: str | None = None,
    ) -> int:
        call = calls.CountApprovals(tenant=tenant, tool=tool, before=before, session=session)
        return (await self._call(call)).count

    async def questions(self, *, limit: int = 1000) -> list[Question]:
        return await self._call(calls.AllQuestions(limit))

    async def problems(self, *, limit: int = 100) -> list[SessionProblem]:
        return await self._call(calls.AllProblems(limit))

    async def timers(self, *, limit: int = 100) -> list[SessionTimer]:
        return await self._call(calls.AllTimers(limit))

    async def tenants(self) -> list[str]:
        return await self._call(ListTenants())

    async def shared(self, name: str) -> RemoteSession:
        return handle(self._caller, (await self._call(calls.Share(name))).id)

    async def restore(self, id: str | None = None) -> Restoration:
        if id is None:
            return await self._call(calls.RestoreLast())
        return await handle(self._caller, id).restore()

    async def delete(self, id: str) -> None:
        await self._call(Delete(id))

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
        filters = (states(state), _name(agent), tenant)
        found = await self._call(
            calls.ListSessions(archived, parent, metadata, limit, cursor, *filters)
        )
        page = Page(found.sessions)
        page.cursor = found.cursor
        return page


def _name(agent: str | Agent | None) -> str | None:
    return agent.name if isinstance(agent, Agent) else agent
