"""Asks whether the loaded code fits unfinished runs. A trial replay runs no step and no tool."""

import asyncio
from contextlib import suppress
from datetime import datetime

from msgspec import Struct

from greenroom import Runtime, SessionDamaged, SessionNotFound
from greenroom.actors.session.requests import FindProblem
from greenroom.client.calls import Call, Route
from greenroom.kernel.journal import Query, short_hash

_AT_ONCE = 16


class Held(Struct, frozen=True, order=True):
    """A turn that the loaded code could not carry on."""

    session_id: str
    hash: str
    agent: str
    problem: str


class GetProblem(Call[str | None], frozen=True):
    """Why a session's turn cannot go on in a runtime.

    A status tells of the code that last ran the turn, and the runtime's code may be another.
    """

    route = Route("GET", "", 200, str | None, repeatable=True)
    session_id: str

    async def run(self, runtime: Runtime) -> str | None:
        store = runtime._ports.store
        top = await store.listing(self.session_id)
        rows = [row for row in (top, *await store.sub_agents(top)) if row.held or row.waits]
        for row in rows:
            if problem := await _replay(runtime, row.id):
                return problem if row is top else f"sub-agent {row.id!r}: {problem}"
        if any(row.held for row in rows):
            return None
        return (await (await runtime.sessions.get(self.session_id)).status()).problem


async def check_all(runtime: Runtime) -> tuple[int, list[Held]]:
    """Replay every unfinished turn. Returns how many there are, and those that would be held."""
    running: dict[str, str] = {}
    newest: datetime | None = None
    for _ in range(2):  # a writer moves a row that it updates to the front, past the first pass
        since = newest
        async for row in runtime._ports.store.each_row(Query()):
            if since and row.updated_at < since:
                break
            newest = newest or row.updated_at
            if row.running:
                running[row.id] = row.agent
    left, held = iter(running.items()), []

    async def work() -> None:
        for id, agent in left:
            with suppress(SessionNotFound):  # the writer has deleted it
                try:
                    problem = await _replay(runtime, id)
                except SessionDamaged as damage:
                    problem = str(damage)
                if problem:
                    held.append(Held(id, short_hash(id), agent, problem))

    for outcome in await asyncio.gather(*(work() for _ in range(_AT_ONCE)), return_exceptions=True):
        if outcome is not None:
            raise outcome
    return len(running), sorted(held)


async def _replay(runtime: Runtime, session_id: str) -> str | None:
    problem: str | None = await runtime._ports.mail.ask(session_id, FindProblem())
    return problem
