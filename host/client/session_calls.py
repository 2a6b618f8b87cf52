"""The requests about one session and its turns.

Most are made from the declarations in `SessionCalls`. Those written out here differ in HTTP from
their Python form: they stream, wait for a bounded time, or give an id in place of a handle.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from datetime import datetime, timedelta
from typing import Annotated, Any, get_type_hints

from msgspec import Meta, Struct, defstruct
from msgspec.structs import replace

from greenroom.actors import (
    Document,
    Image,
    Session,
    SessionInfo,
    TurnOptions,
    TurnResult,
    TurnTimeout,
    codec_for,
)
from greenroom.actors.ports.session import ROUTES, Count
from greenroom.actors.values.options import WhenBusy
from greenroom.actors.values.records import ExportFormat
from greenroom.bus import Event, InvalidArgument
from greenroom.runtime import Runtime

from .calls import Batches, Call, R_co, Stream, route

Wait = Annotated[float, Meta(ge=0, le=300)]

AT = "/v1/sessions/{session_id}"


class TurnId(Struct, frozen=True):
    session_id: str
    turn_id: str


class OnSession(Call[R_co], frozen=True):
    session_id: str

    async def run(self, runtime: Runtime) -> R_co:
        return await self.on(await runtime.sessions.get(self.session_id))

    async def on(self, session: Session) -> R_co:
        raise NotImplementedError


def _request_for(
    call: Callable[..., Any], line: str, status: int, repeatable: bool, keyed: bool
) -> Any:
    """The request whose fields are a declared call's parameters."""
    hints, (method, _, path) = get_type_hints(call, include_extras=True), line.partition(" ")
    _, *parameters = inspect.signature(call).parameters.values()
    fields: list[Any] = [
        (p.name, hints[p.name])
        if p.default is p.empty or f"{{{p.name}}}" in path
        else (p.name, hints[p.name], p.default)
        for p in parameters
    ]

    async def on(self: object, session: Session) -> Any:
        arguments = {p.name: getattr(self, p.name) for p in parameters}
        return await getattr(session, call.__name__)(**arguments)

    name = ("Get" if method == "GET" else "") + call.__name__.title().replace("_", "")
    namespace = {"on": on, "__doc__": (call.__doc__ or "").partition("\n")[0]}
    kind = defstruct(name, fields, bases=(OnSession,), namespace=namespace, kw_only=True)
    enter = route(
        f"{method} {AT}{path}", status, repeatable=repeatable, keyed=keyed, reply=hints["return"]
    )
    return enter(kind)  # type: ignore[type-var]


DECLARED: dict[str, type[OnSession[Any]]] = {
    declared[0].__name__: _request_for(*declared) for declared in ROUTES
}
"""The request for each declared call, by the call's name."""


@route(f"DELETE {AT}")
class Delete(OnSession[None], frozen=True):
    """Delete a session and its descendants."""

    async def run(self, runtime: Runtime) -> None:
        await runtime.sessions.delete(self.session_id)


@route(f"POST {AT}/turns", 202, keyed=True)
class Send(OnSession[TurnId], frozen=True):
    """Store an input, to run now, at the time `at`, or after `delay` seconds."""

    text: str
    key: str | None = None
    metadata: Mapping[str, Any] | None = None
    when_busy: WhenBusy = "queue"
    options: TurnOptions | None = None
    at: Annotated[datetime, Meta(tz=True)] | None = None
    delay: Annotated[float, Meta(ge=-1e12, le=1e12)] | None = None
    images: Sequence[Image] = ()
    documents: Sequence[Document] = ()

    async def on(self, session: Session) -> TurnId:
        if self.at is not None and self.delay is not None:
            raise InvalidArgument("give at or delay, not both")
        turn = await session.send(
            self.text,
            key=self.key,
            metadata=self.metadata,
            when_busy=self.when_busy,
            options=self.options,
            at=self.at if self.delay is None else timedelta(seconds=self.delay),
            images=self.images,
            documents=self.documents,
        )
        return TurnId(session.id, turn.id)


@route(f"GET {AT}/turns/{{turn_id}}")
class GetTurn(OnSession[TurnId], frozen=True):
    """Check that a turn exists."""

    turn_id: str

    async def on(self, session: Session) -> TurnId:
        return TurnId(session.id, (await session.turn(self.turn_id)).id)


@route(f"GET {AT}/turns/{{turn_id}}/result")
class GetResult(OnSession[TurnResult], frozen=True):
    """Wait up to `timeout` seconds for a turn to end."""

    turn_id: str
    timeout: Wait = 60

    async def on(self, session: Session) -> TurnResult:
        result = await (await session.turn(self.turn_id)).result(self.timeout)
        return replace(result, output=codec_for(Any).dump(result.output))


@route(f"GET {AT}/turns/{{turn_id}}/events")
class TurnEvents(Stream[Event], frozen=True):
    """Stream one turn, from its input to `turn.finished`."""

    session_id: str
    turn_id: str
    after: Count = 0

    async def run(self, runtime: Runtime) -> Batches[Event]:
        turn = await (await runtime.sessions.get(self.session_id)).turn(self.turn_id)
        yield []
        seq = 0
        async with aclosing(turn.events()) as events:
            async for event in events:
                seq = event.seq or seq
                if seq > self.after or (seq == self.after and event.seq is None):
                    yield [event]


@route(f"POST {AT}/turns/{{turn_id}}/cancel")
class CancelTurn(OnSession[bool], frozen=True):
    """Cancel one turn, be it running, queued or a timer."""

    turn_id: str

    async def on(self, session: Session) -> bool:
        return await (await session.turn(self.turn_id)).cancel()


@route(f"GET {AT}/idle")
class WaitIdle(OnSession[None], frozen=True):
    """Wait up to `timeout` seconds until no turn is running or queued."""

    timeout: Wait = 60

    async def on(self, session: Session) -> None:
        try:
            await session.wait_idle(self.timeout)
        except TimeoutError:
            raise TurnTimeout(f"session {session.id!r} is still busy") from None


@route(f"GET {AT}/events")
class SessionEvents(Stream[Event], frozen=True):
    """Stream the stored events that follow `after`, then all as they happen, up to `through`."""

    session_id: str
    after: Count = 0
    through: Count | None = None

    async def run(self, runtime: Runtime) -> Batches[Event]:
        session = await runtime.sessions.get(self.session_id)
        yield []
        if self.through is not None and self.through <= self.after:
            return
        async with aclosing(session.events(self.after)) as events:
            async for event in events:
                yield [event]
                if event.seq and event.seq == self.through:
                    return


@route(f"POST {AT}/approvals/{{call_id}}")
class Resolve(OnSession[None], frozen=True):
    """Approve a call, with any edited `arguments`, or deny it with a `reason`."""

    call_id: str
    approved: bool
    by: str | None = None
    reason: str = ""
    always: bool = False
    arguments: Mapping[str, Any] | None = None

    async def on(self, session: Session) -> None:
        if self.approved:
            await session.approve(
                self.call_id, self.by, always=self.always, arguments=self.arguments
            )
        elif self.arguments is not None:
            raise InvalidArgument("a denial takes no arguments")
        else:
            await session.deny(self.call_id, self.reason, self.by)


@route(f"GET {AT}/export")
class Export(Stream[str], frozen=True):
    """Download every event as `jsonl`, or the messages as `markdown`."""

    session_id: str
    format: ExportFormat = "jsonl"

    async def run(self, runtime: Runtime) -> Batches[str]:
        session = await runtime.sessions.get(self.session_id)
        yield []
        async with aclosing(session.export(self.format)) as pieces:
            async for text in pieces:
                yield [text]


@route(f"POST {AT}/fork", 201)
class Fork(OnSession[SessionInfo], frozen=True):
    """Make a session with this history, up to the round of the message `through`."""

    through: str | None = None
    id: str | None = None
    title: str | None = None

    async def on(self, session: Session) -> SessionInfo:
        return await (await session.fork(self.through, id=self.id, title=self.title)).info()
