"""Who may come in. It stands before the router, so a new route is closed unless it is listed."""

import hmac
from collections.abc import Collection
from typing import Any
from urllib.parse import quote

import msgspec

from greenroom.client import AccessDenied
from greenroom.client.wire import Failure, check_token

from .access import OPERATOR, SCOPE_KEY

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


class Gate:
    """An ASGI app that checks the host, the origin and the token, and then calls `app`."""

    def __init__(
        self, app: Any, token: str, open_paths: Collection[str], hosts: Collection[str] | None
    ) -> None:
        self._app = app
        self._token = check_token(token).encode()
        self._open_paths = open_paths
        self._hosts = None if hosts is None else {host.lower().strip("[]") for host in hosts}

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "http":
            await self._admit(scope, receive, send)
        elif scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        else:
            await send({"type": "websocket.close"})

    async def _admit(self, scope: Any, receive: Any, send: Any) -> None:
        async def send_with_headers(message: Any) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], *_HEADERS]}
            await send(message)

        path = _path_as_sent(scope)
        if refusal := self._refusal(path, dict(scope["headers"])):
            status, why = refusal
            headers = [(b"content-type", b"application/json"), (b"www-authenticate", b"Bearer")]
            body = msgspec.json.encode(Failure.of(AccessDenied(why)))
            await send_with_headers(
                {"type": "http.response.start", "status": status, "headers": headers}
            )
            await send({"type": "http.response.body", "body": body})
        else:
            grant = None if path in self._open_paths else OPERATOR
            inner = {**scope, "path": path, "root_path": "", SCOPE_KEY: grant}
            await self._app(inner, receive, send_with_headers)

    def _refusal(self, path: str, headers: dict[bytes, bytes]) -> tuple[int, str] | None:
        host = headers.get(b"host", b"").decode("latin-1").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if self._hosts is not None and name not in self._hosts:
            return 403, f"this server does not answer to {name!r:.80}; add it to its allowed hosts"
        if path in self._open_paths:
            return None
        if _from_another_origin(headers, host):
            return 403, "a page on another origin may not use this server"
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._token):
            return 401, "the token is missing or wrong; send it as `Authorization: Bearer TOKEN`"
        return None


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
