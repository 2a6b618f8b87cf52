"""MCP over streamable HTTP, at one route. `mcp_server` does the work, and needs the `mcp` extra."""

import asyncio
from importlib import import_module
from typing import Any

from litestar.handlers import HTTPRouteHandler
from litestar.types import ASGIApp

from greenroom.client import wire
from greenroom.kernel import LimitExceeded

from .gateway import AnyRequest, Gateway, json_reply

MAX_BODY_BYTES = 4 * 1024 * 1024
"""The SDK's own default. It decodes a whole body at once, on the event loop."""

_MISSING = "MCP needs the `mcp` package; install greenroom's mcp extra: pip install '.[mcp]'"


def routes(gateway: Gateway) -> list[HTTPRouteHandler]:
    server: Any = None

    async def handle(request: AnyRequest) -> ASGIApp:
        nonlocal server
        if server is None:
            try:  # the import takes a second, for which every session would stand still
                server = await asyncio.to_thread(import_module, f"{__package__}.mcp_server")
            except ImportError:
                return json_reply(_error_body(wire.Failure("PluginError", _MISSING), 501), 501)
        async with gateway.bodies.read(request) as body:
            if len(body) > MAX_BODY_BYTES:
                raise LimitExceeded(f"an MCP request has at most {MAX_BODY_BYTES:,} bytes")
            exchange: ASGIApp = server.Exchange(
                gateway, request, bytes(body), await gateway.agents()
            )
        return exchange

    return [gateway.route("POST /v1/mcp", handle, _error_body)]


def _error_body(failure: wire.Failure, status: int) -> dict[str, Any]:
    error = {"code": -32603 if status >= 500 else -32600, "message": failure.message}
    return {"jsonrpc": "2.0", "id": None, "error": error}
