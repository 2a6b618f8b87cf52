"""The handle of a session in another process."""

import inspect
import secrets
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from datetime import datetime, timedelta
from functools import wraps
from typing import Any

from greenroom.actors import Document, Image, SessionCalls, SessionInfo, TurnOptions
from greenroom.actors.values.options import WhenBusy
from greenroom.actors.values.records import ExportFormat
from greenroom.bus import Event
from greenroom.kernel import SessionExists

from . import session_calls as calls
from .caller import Caller
from .calls import Call
from .turn import RemoteTurn, poll, resumed


class RemoteSession(SessionCalls):
    """See `SessionCalls`. The calls that have a `@route` there are added below."""

    def __init__(self, caller: Caller, session_id: str) -> None:
        self.id = session_id
        self._caller = caller
        self._call = caller.call

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteSession) and (self._caller, self.id) == (
            other._caller,
            other.id,
        )

    def __hash__(self) -> int:
        return hash(self.id)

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
    ) -> RemoteTurn:
        due, delay = (None, at.total_seconds()) if isinstance(at, timedelta) else (at, None)
        send = calls.Send(
            self.id, text, key, metadata, when_busy, options, due, delay, images, documents
        )
        return RemoteTurn(self._caller, self.id, (await self._call(send)).turn_id)

    async def turn(self, id: str) -> RemoteTurn:
        await self._call(calls.GetTurn(self.id, id))
        return RemoteTurn(self._caller, self.id, id)

    async def wait_idle(self, timeout: float | None = None) -> None:
        await poll(self._caller, lambda seconds: calls.WaitIdle(self.id, seconds), timeout)

    async def approve(
        self,
        call_id: str,
        by: str | None = None,
        *,
        always: bool = False,
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        await self._call(calls.Resolve(self.id, call_id, True, by, "", always, arguments))

    async def deny(self, call_id: str, reason: str = "", by: str | None = None) -> None:
        await self._call(calls.Resolve(self.id, call_id, False, by, reason))

    def events(self, after: int = 0) -> AsyncGenerator[Event, None]:
        return resumed(self._caller, lambda seq: calls.SessionEvents(self.id, seq), max(after, 0))

    async def export(self, format: ExportFormat = "jsonl") -> AsyncGenerator[str, None]:
        await self.info()  # waits out an outage; text that breaks off cannot be taken up again
        async with aclosing(self._caller.link.stream(calls.Export(self.id, format))) as batches:
            async for batch in batches:
                for text in batch:
                    yield text

    async def fork(
        self, through: str | None = None, *, id: str | None = None, title: str | None = None
    ) -> "RemoteSession":
        return await made(self._caller, id, lambda id: calls.Fork(self.id, through, id, title))


def _forwarded(name: str, request: type[calls.OnSession[Any]]) -> Callable[..., Any]:
    declared = getattr(SessionCalls, name)
    signature = inspect.signature(declared)

    @wraps(declared)
    async def call(self: RemoteSession, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(self, *args, **kwargs)
        given.apply_defaults()
        del given.arguments["self"]
        return await self._call(request(self.id, **given.arguments))

    return call


for _name, _request in calls.DECLARED.items():
    setattr(RemoteSession, _name, _forwarded(_name, _request))


def handle(caller: Caller, session_id: str) -> RemoteSession:
    return RemoteSession(caller, session_id)  # type: ignore[abstract]  # its calls are added above


async def made(
    caller: Caller, wanted: str | None, make: Callable[[str], Call[SessionInfo]]
) -> RemoteSession:
    """Call `make(id)`. A random id is chosen here, so that two attempts make one session."""
    session_id = secrets.token_hex(12) if wanted is None else wanted
    try:
        await caller.call(make(session_id))
    except SessionExists:
        if wanted is not None:
            raise
    return handle(caller, session_id)
