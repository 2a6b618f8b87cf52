"""Puts a server's elicitation, as a question, to the session whose call caused it.

From protocol 2026-07-28 a server asks in the reply to a call, and on streamable HTTP it may ask on
the call's own stream. In both cases the SDK runs our callback in the caller's context, which says
whose call it is. Over stdio or SSE an older server's request names no call. It is then put to a
session only once no other session has a call that it may belong to.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from mcp import types
from pydantic import ValidationError

from greenroom.actors import AskingContext
from greenroom.bus import GreenroomError

Reply = types.ElicitResult | types.ErrorData

_ABANDONED_SECONDS = 60.0  # for which a call that was given up may still be the one that asks

_current: ContextVar["Call | None"] = ContextVar("mcp_call", default=None)


class Call:
    """A request in flight. Its time runs only while no person is being asked."""

    def __init__(self, context: AskingContext[Any] | None, limit: asyncio.Timeout) -> None:
        self.context = context
        self.session = (context.tenant, context.session_id) if context else None
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.abandoned = False
        """It ended without the server's reply, so the server may still be working on it."""
        self._limit = limit
        self._pauses = 0
        self._seconds_left = 0.0

    @contextmanager
    def paused(self) -> Iterator[None]:
        clock = asyncio.get_running_loop().time
        if not self._pauses and self._is_running():
            self._seconds_left = (self._limit.when() or 0.0) - clock()
            self._limit.reschedule(None)
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses and self._is_running():
                self._limit.reschedule(clock() + self._seconds_left)

    def _is_running(self) -> bool:
        return not (self.ended.done() or self._limit.expired())


class Elicitations:
    """The calls in flight on one connection, and the SDK's `elicitation_callback` for them."""

    def __init__(self, server: str, timeout: float) -> None:
        self._server = server
        self._timeout = timeout
        self._calls: dict[Call, None] = {}
        self._is_waiting = False

    @asynccontextmanager
    async def call(self, context: AskingContext[Any] | None, seconds: float) -> AsyncIterator[None]:
        """Make a request inside this. It raises `TimeoutError` after `seconds` of the server's."""
        async with asyncio.timeout(seconds) as limit:
            self._calls[call := Call(context, limit)] = None
            token = _current.set(call)
            try:
                yield
            except asyncio.CancelledError:
                call.abandoned = True
                raise
            finally:
                _current.reset(token)
                call.ended.set_result(None)
                if call.abandoned:
                    asyncio.get_running_loop().call_later(_ABANDONED_SECONDS, self._calls.pop, call)
                else:
                    del self._calls[call]

    async def __call__(self, context: object, params: types.ElicitRequestParams) -> Reply:
        suspects = [known] if (known := _current.get()) else [*self._calls]
        while running := [call for call in suspects if not call.ended.done()]:
            abandoned = {call.session for call in suspects if call.abandoned}
            if len(abandoned | {call.session for call in running}) == 1:
                if reply := await self._ask_during(running, params):
                    return reply
            elif abandoned or self._is_waiting:  # two that waited would each wait for the other
                return _refusal("several conversations are using this server; try again later")
            else:
                await self._wait_for_one(running)
        return types.ElicitResult(action="cancel")

    async def _wait_for_one(self, calls: list[Call]) -> None:
        self._is_waiting = True
        try:
            await asyncio.wait([call.ended for call in calls], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._is_waiting = False

    async def _ask_during(
        self, calls: list[Call], params: types.ElicitRequestParams
    ) -> Reply | None:
        """Ask in the first call's name. None if that call ends first."""
        if (context := calls[0].context) is None:
            return _refusal("this request was not made in a conversation")
        asking = asyncio.create_task(self.ask(context, params))
        with ExitStack() as pauses:
            for call in calls:
                pauses.enter_context(call.paused())
            try:
                either: list[asyncio.Future[Any]] = [asking, calls[0].ended]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            finally:
                if asking.cancel():
                    await asyncio.wait([asking])
        return None if asking.cancelled() else asking.result()

    async def ask(self, context: AskingContext[Any], params: types.ElicitRequestParams) -> Reply:
        opening = f"The MCP server {self._server!r} asks: {params.message}"
        try:
            if isinstance(params, types.ElicitRequestURLParams):
                if not params.url.lower().startswith(("https://", "http://")):
                    return _refusal("its URL is not that of a web page")
                prompt = (
                    f"{opening}\nOpen {params.url}\nAnswer yes when you are done, or no to decline."
                )
                done = await context.ask(prompt, {"type": "boolean"}, self._timeout)
                return types.ElicitResult(action="accept" if done else "decline")
            answer = await context.ask(opening, _form(params.requested_schema), self._timeout)
            return types.ElicitResult(
                action="decline" if answer is None else "accept", content=answer
            )
        except TimeoutError:
            return types.ElicitResult(action="cancel")
        except SchemaError:
            return _refusal("its form is not a JSON Schema")
        except ValidationError:
            return _refusal("its form asks for values that MCP cannot carry")
        except GreenroomError as error:
            return _refusal(str(error))


def _form(requested: dict[str, Any]) -> dict[str, Any]:
    """The schema of an answer: the form's fields and no others, or null."""
    schema = {key: value for key, value in requested.items() if key != "$schema"}
    schema |= {"type": ["object", "null"], "additionalProperties": False}
    Draft202012Validator.check_schema(schema)
    return schema


def _refusal(why: str) -> types.ErrorData:
    return types.ErrorData(code=types.INVALID_REQUEST, message=f"The user was not asked: {why}.")
