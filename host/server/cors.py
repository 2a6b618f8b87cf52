"""Lets pages on the listed origins use the server. They send a token, and never cookies."""

import re
from collections.abc import Collection, Mapping

from greenroom.bus import InvalidArgument

Headers = list[tuple[bytes, bytes]]

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]+)?")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


class Cors:
    def __init__(self, origins: Collection[str]) -> None:
        if isinstance(origins, str):
            raise InvalidArgument(f"origins is a list, such as [{origins!r:.80}]")
        self._origins = {_as_browsers_send(origin) for origin in origins}

    def headers(self, request: Mapping[bytes, bytes]) -> Headers:
        """What every reply to a listed origin carries, a refusal too. For any other, nothing."""
        if (origin := request.get(b"origin")) not in self._origins:
            return []
        return [
            (b"access-control-allow-origin", origin or b""),
            (b"access-control-expose-headers", b"Retry-After, *"),
            (b"vary", b"Origin"),
        ]

    def preflight(self, request: Mapping[bytes, bytes]) -> Headers:
        """Any header is allowed, since each protocol's clients send their own."""
        return [
            (b"access-control-allow-methods", b"GET, POST, PUT, PATCH, DELETE"),
            (b"access-control-allow-headers", request.get(b"access-control-request-headers", b"")),
            (b"access-control-max-age", b"600"),
        ]


def _as_browsers_send(origin: str) -> bytes:
    if not (isinstance(origin, str) and _ORIGIN.fullmatch(plain := origin.lower().rstrip("/"))):
        raise InvalidArgument(
            "an origin is a scheme and an exact host, with any port, such as "
            f"'https://app.example.com'; got {origin!r:.80}"
        )
    return _DEFAULT_PORT.sub(r"\1\2", plain).encode()
