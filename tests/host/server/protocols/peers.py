"""What the tests of OpenAI's protocol, MCP and A2A share."""

from contextlib import aclosing, asynccontextmanager

import aiohttp

import greenroom
from tests.host.client.cast import until
from tests.host.server.protocols.shop import KINDS
from tests.host.server.rig import AUTH, TOKEN, served

REFUND = '!refund {"cents": 5}'
PNG_URL = "data:image/png;base64,iVBORw=="


@asynccontextmanager
async def shop(kind):
    """Gives a runtime with the agent `shop` of this kind, and its server's URL."""
    runtime = greenroom.Runtime(":memory:", agents=[KINDS[kind]()], drain_seconds=0)
    async with runtime, served(runtime) as url:
        yield runtime, url


async def token(url, role, tenant="acme", seconds=60, **more):
    wanted = {"tenant": tenant, "role": role, "seconds": seconds, **more}
    async with aiohttp.request("POST", f"{url}/v1/tokens", json=wanted, headers=AUTH) as reply:
        return (await reply.json())["token"]


async def said(session, *roles):
    return [m.text for m in await session.messages() if m.role in (roles or ["user"])]


async def first(session, topic):
    """Waits for the session's first event with this topic, and gives its data."""
    async with aclosing(session.events()) as events:
        return (await until(events, topic))[-1].data


def connect(url):
    return greenroom.connect(url, token=TOKEN)
