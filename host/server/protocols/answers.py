"""For protocols in which a request is one message, and its reply is one answer."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, suppress
from urllib.parse import quote

import msgspec
from litestar.types import ASGIApp, Receive, Scope, Send

from greenroom.actors import Image, TurnResult
from greenroom.bus import Event, GreenroomError

from ..access import grant_of
from .conversation import Conversation
from .gateway import Gateway
from .updates import Broken, Ending, Finished, MessageEnded, Paused, Update

_SHOWN_ARGUMENTS = 4000


class Answer:
    """Gathers what the last message of a turn holds beside its text."""

    def __init__(self) -> None:
        self.images: tuple[Image, ...] = ()

    def add(self, update: Update) -> None:
        if isinstance(update, MessageEnded):
            self.images = update.images

    async def read(self, updates: AsyncGenerator[Update, None]) -> Ending:
        """Add every update, and return the last."""
        async with aclosing(updates):
            async for update in updates:
                if isinstance(update, Paused | Finished | Broken):
                    return update
                self.add(update)
        raise AssertionError("a stream of updates has an ending")


def digest(*values: object) -> str:
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()[:32]


def session_for_key(scope: Scope, agent: str, key: str) -> str:
    """The session of a request that names none. A repeat of `key` leads to the same one."""
    grant = grant_of(scope)
    return grant.session or digest(agent, grant.subject, key)


@asynccontextmanager
async def removed_if_unused(
    gateway: Gateway, conversation: Conversation, unnamed: bool = True
) -> AsyncIterator[None]:
    """If its first input is refused, delete an `unnamed` session: no client knows its id."""
    try:
        yield
    except GreenroomError:
        grant = conversation.grant
        if unnamed and grant.session is None and grant.has("admin"):
            with suppress(GreenroomError):
                info = await conversation.session.info()
                if info.state == "idle" and not info.turn_count:
                    await grant.view(gateway.runtime).sessions.delete(conversation.id)
        raise


async def stored_events(conversation: Conversation, after: int) -> AsyncGenerator[Event, None]:
    """The events that the session has by now, after the `seq` `after`."""
    last = (await conversation.session.info()).seq
    if last > after:
        async with aclosing(conversation.session.events(after)) as events:
            async for event in events:
                yield event
                if (event.seq or 0) >= last:
                    return


def when_ready(reply: Callable[[], Awaitable[ASGIApp]]) -> ASGIApp:
    """A reply that may take as long as a turn. If the client hangs up, only the wait ends."""

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        async def departure() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        waiting, leaving = asyncio.ensure_future(reply()), asyncio.ensure_future(departure())
        try:
            await asyncio.wait([waiting, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            waiting.cancel()
            leaving.cancel()
            await asyncio.wait([waiting, leaving])
        if not waiting.cancelled():
            await waiting.result()(scope, receive, send)

    return respond


def why_it_ended(result: TurnResult) -> str:
    """For a turn that did not complete."""
    if result.status == "cancelled":
        return "the turn was cancelled"
    return f"the turn failed: {result.error or result.reason}"


def shown_call(name: str, arguments: object) -> str:
    text = msgspec.json.encode(arguments).decode()
    cut = len(text) - _SHOWN_ARGUMENTS
    more = f" ... and {cut:,} more characters" if cut > 0 else ""
    return f"{name} {text[:_SHOWN_ARGUMENTS]}{more}"


def what_waits(session_id: str, paused: Paused) -> str:
    """Text for a client that cannot answer: what waits, and the route that answers it."""

    def lines() -> Iterator[str]:
        path = f"POST /v1/sessions/{quote(session_id, safe='')}"
        yield f"Session {session_id} is waiting for:"
        for call in paused.approvals:
            shown = shown_call(call.name, call.arguments)
            yield f"- approval of {shown} ({path}/approvals/{quote(call.call_id, safe='')})"
        for question in paused.questions:
            route = f"{path}/questions/{quote(question.id, safe='')}"
            yield f"- an answer to: {question.prompt} ({route})"

    return "\n".join(lines())
