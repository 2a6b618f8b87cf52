"""The protocols that front ends and other agents speak.

Each translates one shared path, and keeps no state: `Gateway.open` gives a `Conversation`, which
takes the new input once and follows the turn as `updates`.
"""

from collections.abc import Callable

from litestar.handlers import HTTPRouteHandler

from . import a2a, ag_ui, ai_sdk, mcp, openai
from .gateway import Gateway as Gateway

PROTOCOLS: list[Callable[[Gateway], list[HTTPRouteHandler]]] = [
    ag_ui.routes,
    ai_sdk.routes,
    openai.routes,
    mcp.routes,
    a2a.routes,
]
"""To add a protocol, add the function that returns its routes."""


def routes(gateway: Gateway) -> list[HTTPRouteHandler]:
    return [route for protocol in PROTOCOLS for route in protocol(gateway)]
