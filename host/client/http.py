"""Sends a client's calls to a server over HTTP, and reads its streams."""

import codecs
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, cast
from weakref import WeakSet

import aiohttp
import msgspec
from yarl import URL

from greenroom.bus import Event, GreenroomError, InvalidArgument, RuntimeStopped
from greenroom.bus.sse import EventParser

from . import wire
from .calls import Batches, Call, R, Request, Stream
from .errors import AccessDenied, TokenExpired, Unreachable
from .runtime_calls import GetAgents

_CONNECT_SECONDS = 10
_REPLY = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=600)
_EVENTS = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=3 * wire.HEARTBEAT_SECONDS)


class HttpLink:
    def __init__(self, url: str, token: str) -> None:
        self._url = _checked(url)
        self._token = wire.check_token(token)
        self._http: aiohttp.ClientSession | None = None
        self._responses: WeakSet[aiohttp.ClientResponse] = WeakSet()

    def open(self) -> None:
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # or open streams would hold up every call
            headers={"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"},
        )

    async def close(self) -> None:
        http, self._http = self._http, None
        for response in list(self._responses):
            response.close()  # closing the session alone would leave its reader waiting
        if http:
            await http.close()

    async def check(self) -> None:
        """Make one call, so that a wrong address or token raises at once."""
        try:
            await self.call(GetAgents())
        except InvalidArgument:  # greenroom answered, and knows no such route
            raise InvalidArgument(
                f"there is no API under {self._url}; give the console's address, without /v1"
            ) from None

    async def call(
        self, call: Call[R], key: str | None = None, again: bool = False, tenant: str | None = None
    ) -> R:
        headers = {wire.KEY_HEADER: key} if key else {}
        if again:
            headers[wire.AGAIN_HEADER] = "1"
        async with self._send(call, tenant, headers, _REPLY) as response:
            body = await response.read()
            if call.route.reply is Event:
                return cast(R, wire.read_event(body))
            return cast(R, msgspec.json.decode(body or b"null", type=call.route.reply))

    async def stream(self, stream: Stream[R], tenant: str | None = None) -> Batches[R]:
        of_events = stream.route.reply is Event
        read: Any = _EventReader().feed if of_events else _TextReader().feed
        async with self._send(stream, tenant, {}, _EVENTS if of_events else _REPLY) as response:
            yield []
            async for chunk in response.content.iter_any():
                batch = read(chunk)
                failure = batch.pop() if batch and isinstance(batch[-1], wire.Failure) else None
                if batch:
                    yield batch
                if failure:
                    raise failure.exception()

    @asynccontextmanager
    async def _send(
        self,
        request: Request,
        tenant: str | None,
        headers: dict[str, str],
        timeout: aiohttp.ClientTimeout,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if self._http is None:
            raise Unreachable("the client is not open; use it with `async with` or `with`")
        if tenant is not None:
            headers[wire.TENANT_HEADER] = tenant
        path, body = wire.write_request(request)
        try:
            async with self._http.request(
                request.route.method,
                URL(self._url + path, encoded=True),
                data=body and io.BytesIO(body),  # aiohttp writes a file in pieces
                headers=headers,
                timeout=timeout,
                allow_redirects=False,
            ) as response:
                self._responses.add(response)
                if response.status != request.route.status:
                    raise self._refusal(response.status, await response.read())
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Unreachable(f"cannot reach greenroom at {self._url}: {error}") from None
        except aiohttp.ClientError as error:
            why = type(error).__name__  # its text can quote the request, token and all
            raise RuntimeStopped(f"the connection to {self._url} was lost: {why}") from None
        except msgspec.DecodeError as error:
            raise GreenroomError(
                f"{self._url} does not answer as greenroom does: {error}"
            ) from None

    def _refusal(self, status: int, body: bytes) -> GreenroomError:
        if status == 401 and TokenExpired.__name__.encode() in body:
            return TokenExpired()
        if status == 401:  # the server's message is about the header, which this client writes
            return AccessDenied(
                f"{self._url} refuses this token; use the link that it printed, "
                "or the GREENROOM_TOKEN that it was started with"
            )
        try:
            return msgspec.json.decode(body, type=wire.Failure).exception()
        except msgspec.DecodeError:
            kind = RuntimeStopped if status in (502, 503, 504) else GreenroomError
            return kind(f"{self._url} answered with status {status}, and not as greenroom does")


def _checked(url: str) -> str:
    with suppress(ValueError):
        parsed = URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and not (parsed.user or parsed.query):
            return str(parsed).rstrip("/")
    raise InvalidArgument(f"{url!r:.80} is not an address such as 'http://127.0.0.1:8321'")


class _TextReader:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")()

    def feed(self, chunk: bytes) -> list[str]:
        return [text] if (text := self._decoder.decode(chunk)) else []


class _EventReader:
    """Decodes each server-sent event as an `Event`, or as the error that ends the stream."""

    def __init__(self) -> None:
        self._parser = EventParser()

    def feed(self, chunk: bytes) -> list[Event | wire.Failure]:
        return [
            msgspec.json.decode(event.data, type=wire.Failure)
            if event.type == wire.STREAM_ERROR
            else wire.read_event(event.data)
            for event in self._parser.feed(chunk)
            if event.data
        ]
