"""Who may come in. It stands before the router, so a new route is closed unless it is listed."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import msgspec

from greenroom.bus import GreenroomError, InvalidArgument, Log, failure_fields
from greenroom.bus.tenancy import check_tenant
from greenroom.client import AccessDenied, Forbidden, TokenExpired
from greenroom.client.wire import TENANT_HEADER, Failure, check_token

from .access import OPERATOR, SCOPE_KEY, Grant
from .cors import Cors, Headers
from .failures import BUG, retry_headers, status_of
from .tokens import Tokens

log = Log("greenroom.server")

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "font-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]
_LAST_FRAME_SECONDS = 2.0

Authenticate = Callable[[Mapping[str, str]], Awaitable[Grant | None]]
"""An application's own check. It gets a request's headers, by their names in lower case."""


class Gate:
    """An ASGI app that checks the host, the origin and the token, and then calls `app`."""

    def __init__(
        self,
        app: Any,
        token: str,
        open_paths: Collection[str],
        hosts: Collection[str] | None,
        tokens: Tokens,
        origins: Collection[str],
        authenticate: Authenticate | None,
    ) -> None:
        if not (authenticate is None or callable(authenticate)):
            raise InvalidArgument(f"authenticate is an async function, not {authenticate!r:.80}")
        self._app = app
        self._token = check_token(token).encode()
        self._open_paths = open_paths
        self._hosts = None if hosts is None else {host.lower().strip("[]") for host in hosts}
        self._tokens = tokens
        self._cors = Cors(origins)
        self._authenticate = authenticate

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "http":
            await self._admit(scope, receive, send)
        elif scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        else:
            await send({"type": "websocket.close"})

    async def _admit(self, scope: Any, receive: Any, send: Any) -> None:
        path, headers = _path_as_sent(scope), dict(scope["headers"])
        cors = self._cors.headers(headers)

        async def send_with_headers(message: Any) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *_HEADERS, *cors]}
            await send(message)

        try:
            self._check_source(path, headers, is_listed=bool(cors))
            if cors and scope["method"] == "OPTIONS":
                return await _reply(send_with_headers, 204, self._cors.preflight(headers), b"")
            grant = None if path in self._open_paths else await self._grant(headers)
        except Exception as error:
            return await _refuse(send_with_headers, error)
        inner = {**scope, "path": path, "root_path": "", SCOPE_KEY: grant}
        return await self._until_expiry(grant, inner, receive, send_with_headers)

    def _check_source(self, path: str, headers: dict[bytes, bytes], is_listed: bool) -> None:
        host = headers.get(b"host", b"").decode("latin-1").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if self._hosts is not None and name not in self._hosts:
            raise Forbidden(
                f"this server does not answer to {name!r:.80}; add it to its allowed hosts"
            )
        if not (is_listed or path in self._open_paths) and _from_another_origin(headers, host):
            raise Forbidden("a page on another origin may use this server only if it is listed")

    async def _grant(self, headers: dict[bytes, bytes]) -> Grant:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        grant, token = None, token.strip()
        if scheme.lower() == b"bearer":
            is_own = hmac.compare_digest(token, self._token)
            grant = OPERATOR if is_own else await self._tokens.grant(token)
        if grant is None and self._authenticate:
            texts = {k.decode("latin-1"): v.decode("latin-1") for k, v in headers.items()}
            if not isinstance(grant := await self._authenticate(texts), Grant | None):
                raise TypeError("authenticate must return a Grant or None")
        if grant is None:
            raise AccessDenied(
                "the token is missing or wrong; send it as `Authorization: Bearer TOKEN`"
            )
        if (left := grant.seconds_left()) is not None and left <= 0:
            raise TokenExpired
        tenant = headers.get(TENANT_HEADER.lower().encode())
        return grant if tenant is None else grant.within(check_tenant(tenant.decode("latin-1")))

    async def _until_expiry(self, grant: Grant | None, scope: Any, receive: Any, send: Any) -> None:
        """Cut off a reply that outlasts its grant. A route has a moment to end it first."""

        async def send_with_limit(message: Any) -> None:
            if message["type"] == "http.response.start" and grant and grant.expires_at:
                left = max(grant.seconds_left() or 0, 0) + _LAST_FRAME_SECONDS
                limit.reschedule(asyncio.get_running_loop().time() + left)
            await send(message)

        with suppress(TimeoutError):
            async with asyncio.timeout(None) as limit:
                await self._app(scope, receive, send_with_limit)


async def _refuse(send: Any, error: Exception) -> None:
    headers = {"Content-Type": "application/json", "WWW-Authenticate": "Bearer"}
    if isinstance(error, GreenroomError):
        status, failure = status_of(error), Failure.of(error)
        headers |= retry_headers(error)
    else:
        log.error("authentication failed", **failure_fields(error))
        status, failure = 500, BUG
    pairs = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    await _reply(send, status, pairs, msgspec.json.encode(failure))


async def _reply(send: Any, status: int, headers: Headers, body: bytes) -> None:
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def _from_another_origin(headers: dict[bytes, bytes], host: str) -> bool:
    if site := headers.get(b"sec-fetch-site"):  # right even behind a proxy that rewrites Host
        return site not in (b"same-origin", b"none")
    origin = headers.get(b"origin")
    return origin is not None and origin.decode("latin-1").lower().partition("://")[2] != host


def _path_as_sent(scope: Any) -> str:
    """Below the mount point, and still percent-encoded: a `%2F` in an id separates nothing."""
    raw = scope.get("raw_path")
    path = quote(raw.partition(b"?")[0], safe="/%") if raw else quote(scope["path"])
    root = scope.get("root_path", "").rstrip("/")
    depth = root.count("/") if f"{scope['path']}/".startswith(f"{root}/") else 0
    return "/" + "/".join(path.split("/")[depth + 1 :])
