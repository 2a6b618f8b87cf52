"""The ASGI app: a route for each call in the table, the console's files, and the operations."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import aclosing, contextmanager
from importlib.resources import files
from typing import Any, cast

import msgspec
from litestar import Litestar, Request, Response, get, route
from litestar.connection import ASGIConnection
from litestar.exceptions import HTTPException
from litestar.handlers import BaseRouteHandler, HTTPRouteHandler
from litestar.response.base import ASGIResponse
from litestar.types import ASGIApp, Method, Receive, Scope, Send
from msgspec.structs import replace

from greenroom.bus import GreenroomError, InvalidArgument, Log, failure_fields
from greenroom.client import TABLE, Call, Link, Remote, Stream, Unreachable, calls, wire
from greenroom.client.runtime_calls import CountAwake, GetMetrics
from greenroom.client.session_calls import DECLARED
from greenroom.kernel import LimitExceeded, Limits, MailboxFull
from greenroom.runtime import Runtime

from . import openapi
from .access import SCOPE_KEY, grant_of
from .bodies import Bodies, check_fields
from .failures import BUG, retry_headers, status_of
from .gate import Authenticate, Gate
from .local import Local
from .redaction import redacted_failure
from .roles import Guarded
from .streaming import write_events, write_text
from .tokens import Tokens

log = Log("greenroom.server")

AnyRequest = Request[Any, Any, Any]

MAX_BODY_BYTES = 64 * 1024 * 1024

_CHECKS = "checks_grants"
_PROTOCOLS = tuple(f"/v1/{each}/" for each in ("ag-ui", "ai-sdk", "chat", "models", "mcp", "a2a"))

_JSON = "application/json"
_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
    "png": "image/png",
}


def create_app(
    runtime: Runtime | Remote,
    *,
    token: str,
    hosts: Collection[str] | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
    max_streams: int = 10_000,
    origins: Collection[str] = (),
    signing_keys: Sequence[str] = (),
    authenticate: Authenticate | None = None,
) -> Gate:
    """An ASGI app, to serve or to mount under a prefix. The caller starts and stops `runtime`.

    Args:
        token: The operator's, which allows everything. Only `/healthz`, `/readyz` and the
            console's files are open to a request with no grant.
        hosts: The names that a request's `Host` may hold. None allows any.
        max_body_bytes: A longer request gets 413.
        max_streams: With this many open, one more gets 429.
        origins: Pages on these, such as `https://app.example.com`, may use the server.
        signing_keys: The first signs tokens, and any verifies. Unless given, a key is made and
            kept with the store.
        authenticate: Gets the headers of a request that has no token of ours, and returns its
            `Grant`, or None to refuse it.
    """
    link = Local(runtime) if isinstance(runtime, Runtime) else runtime.link
    access = (origins, signing_keys, authenticate)
    return app_for(runtime, link, token, hosts, max_body_bytes, max_streams, *access)


def app_for(
    runtime: Runtime | Remote,
    link: Link,
    token: str,
    hosts: Collection[str] | None,
    max_body_bytes: int,
    max_streams: int,
    origins: Collection[str] = (),
    signing_keys: Sequence[str] = (),
    authenticate: Authenticate | None = None,
) -> Gate:
    """Like `create_app`, with the link through which calls reach `runtime`."""
    limits = runtime.limits if isinstance(runtime, Runtime) else Limits()
    tokens = Tokens(signing_keys, getattr(getattr(runtime, "journal", None), "signing_keys", None))
    bodies = Bodies(max_body_bytes)
    api = _Api(link, tokens, limits, bodies, max_streams)
    console = _console_files()
    app = Litestar(
        [
            *(api.handler(kind) for kind in TABLE),
            api.metrics_handler(),
            *(_file_handler(path, *file) for path, file in console.items()),
            _health,
            _readiness_handler(runtime, link),
            _document,
        ],
        guards=[_guard],
        exception_handlers={Exception: _failure, 500: _failure},
        request_max_body_size=max_body_bytes,
        openapi_config=None,
        logging_config=None,
    )
    return Gate(app, token, {"/healthz", "/readyz", *console}, hosts, tokens, origins, authenticate)


async def _guard(connection: ASGIConnection[Any, Any, Any, Any], handler: BaseRouteHandler) -> None:
    """A route is the operator's alone, unless it is known to check its requests' grants."""
    grant = cast(dict[str, Any], connection.scope)[SCOPE_KEY]
    if grant and not (
        _CHECKS in handler.opt or f"{connection.scope['path_template']}/".startswith(_PROTOCOLS)
    ):
        grant.require("operator")


class _Api:
    def __init__(
        self, link: Link, tokens: Tokens, limits: Limits, bodies: Bodies, max_streams: int
    ) -> None:
        self._link = link
        self._tokens = tokens
        self._limits = limits
        self._bodies = bodies
        self._max_streams = max_streams
        self._streams = 0

    def handler(self, kind: type[calls.Request]) -> HTTPRouteHandler:
        async def handle(request: AnyRequest) -> ASGIApp:
            link = Guarded(self._link, grant_of(request.scope), self._tokens)
            segment = request.path_params.get("session_id")
            await link.admit(kind, segment and wire.read_segment(segment))
            if not kind.route.has_body:
                return await answer(link, request, bytearray())
            async with self._bodies.read(request) as body:
                check_fields(kind, body, self._limits)
                return await answer(link, request, body)

        async def answer(link: Link, request: AnyRequest, body: bytearray) -> ASGIApp:
            query = request.scope["query_string"]
            asked = wire.read_request(kind, request.path_params, query, body)
            body.clear()
            if isinstance(asked, Call):
                return await self._reply(link, asked, request)
            assert isinstance(asked, Stream)
            return await self._stream(link, asked, request.headers.get("last-event-id"))

        path, method = kind.route.path.replace("}", ":str}"), kind.route.method
        return route(
            path,
            http_method=cast(Method, method),
            status_code=200,
            name=kind.__name__,
            opt={_CHECKS: True},
        )(handle)

    def metrics_handler(self) -> HTTPRouteHandler:
        @get("/metrics", media_type="text/plain; version=0.0.4")
        async def metrics() -> str:
            return (
                f"{await self._link.call(GetMetrics())}"
                "# HELP greenroom_streams_open Event streams that this server holds.\n"
                "# TYPE greenroom_streams_open gauge\n"
                f"greenroom_streams_open {self._streams}\n"
            )

        return metrics

    async def _reply(self, link: Link, call: Call[Any], request: AnyRequest) -> ASGIApp:
        key, again = request.headers.get(wire.KEY_HEADER), wire.AGAIN_HEADER in request.headers
        reply = await link.call(call, key, again)
        status = call.route.status
        body = b"" if status == 204 else msgspec.json.encode(reply)
        return ASGIResponse(body=body, status_code=status, media_type=_JSON)

    async def _stream(self, link: Link, stream: Stream[Any], last_id: str | None) -> ASGIApp:
        resumed = bool(last_id) and hasattr(stream, "after")
        if last_id and resumed:
            if not (last_id.isascii() and last_id.isdigit() and len(last_id) < 16):
                raise InvalidArgument(f"Last-Event-ID is an event's seq, not {last_id!r:.80}")
            info = await link.call(DECLARED["info"](getattr(stream, "session_id", "")))
            if int(last_id) > info.seq:  # or every stored event up to it would be held back
                raise InvalidArgument(
                    f"Last-Event-ID is {last_id}, but session {info.id!r} ends at {info.seq}; "
                    "it may have been deleted and made again, so read it from the start"
                )
            stream = replace(stream, after=int(last_id))

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            with self.stream_slot():
                async with aclosing(link.stream(stream)) as batches:
                    await anext(batches)  # a refusal is raised here, while it can still be a status
                    if stream.route.reply is str:
                        await write_text(batches, receive, send)
                    else:
                        await write_events(batches, resumed, grant_of(scope), receive, send)

        return respond

    @contextmanager
    def stream_slot(self) -> Iterator[None]:
        if self._streams >= self._max_streams:
            raise MailboxFull(f"{self._streams:,} streams are open; try again later")
        self._streams += 1
        try:
            yield
        finally:
            self._streams -= 1


def _failure(request: AnyRequest, error: Exception) -> Response[wire.Failure]:
    headers = {}
    if isinstance(error, HTTPException) and error.status_code == 413:
        error = LimitExceeded("the request's body is longer than this server takes")
    if isinstance(error, GreenroomError):
        status, headers = status_of(error), retry_headers(error)
        failure = redacted_failure(error, cast(dict[str, Any], request.scope)[SCOPE_KEY])
    elif isinstance(error, HTTPException) and error.status_code < 500:
        status, headers = error.status_code, dict(error.headers or {})
        why = f"{error.detail}: {request.method} {request.scope['path']:.200}; see /openapi.json"
        failure = wire.Failure.of(InvalidArgument(why))
    else:
        where = {"route": request.scope.get("path_template"), **failure_fields(error)}
        log.error("request failed", **request.scope.get("path_params", {}) | where)
        status, failure = 500, BUG
    return Response(failure, status_code=status, headers=headers, media_type=_JSON)


def _console_files(folder: str = "") -> dict[str, tuple[bytes, str]]:
    """The content and media type of each console file, by its URL path."""
    found: dict[str, tuple[bytes, str]] = {}
    for file in (files(__package__) / f"console{folder}").iterdir():
        path = f"{folder}/{file.name}"
        if file.is_dir():
            found |= _console_files(path)
        elif media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]):
            found["/" if path == "/index.html" else path] = (file.read_bytes(), media_type)
    return found


def _file_handler(path: str, content: bytes, media_type: str) -> HTTPRouteHandler:
    async def handle() -> Response[bytes]:
        return Response(content, media_type=media_type)

    return get(path, name=path)(handle)


@route("/healthz", http_method=["GET", "HEAD"])
async def _health() -> dict[str, str]:
    return {"status": "ok"}


def _readiness_handler(runtime: Runtime | Remote, link: Link) -> HTTPRouteHandler:
    @route("/readyz", http_method=["GET", "HEAD"])
    async def readiness() -> dict[str, str]:
        if isinstance(runtime, Runtime) and not runtime.ready:
            raise Unreachable("the runtime is not running")
        await link.call(CountAwake())
        return {"status": "ready"}

    return readiness


@get("/openapi.json", opt={_CHECKS: True})
async def _document() -> dict[str, Any]:
    return openapi.document()
