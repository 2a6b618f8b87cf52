"""HTTP clients that choose a proxy as the rest of greenroom does."""

from typing import Any

import httpx2

from ..proxies import proxy_for


class _Routes(httpx2.AsyncBaseTransport):
    """Chooses for each request, since a login goes to hosts that only the server names."""

    def __init__(self) -> None:
        self._transports: dict[str | None, httpx2.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if (proxy := proxy_for(str(request.url))) not in self._transports:
            # A call whose question is open holds its connection, and must not hold up the answer.
            limits = httpx2.Limits(max_connections=None, max_keepalive_connections=20)
            self._transports[proxy] = httpx2.AsyncHTTPTransport(proxy=proxy, limits=limits)
        return await self._transports[proxy].handle_async_request(request)

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()


def http_client(**options: Any) -> httpx2.AsyncClient:
    """It has no timeout: its user sets one for the whole of what it does."""
    return httpx2.AsyncClient(transport=_Routes(), timeout=None, **options)
