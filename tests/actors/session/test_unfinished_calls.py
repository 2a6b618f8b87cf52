"""A call that started and did not finish may have taken effect, so a repeat needs approval."""

import asyncio
import time

import pytest

from greenroom import ActorFailed, OutcomeUnknown, ToolCall, tool
from tests.scripting import outcomes, say, until


async def slow() -> None:
    await asyncio.sleep(30)


def stuck() -> None:
    time.sleep(1)


async def unsure() -> None:
    raise OutcomeUnknown("no reply")


async def orphaned() -> None:
    raise ActorFailed("the actor ended before it answered")


@pytest.mark.parametrize(
    ("function", "isolation", "outcome"),
    [
        (slow, None, "cancelled"),
        (slow, "process", "cancelled"),
        (stuck, None, "unknown"),
        (unsure, None, "unknown"),
        (orphaned, None, "unknown"),
    ],
)
async def test_its_repeat_waits_for_approval(host, function, isolation, outcome):
    charge = tool(name="charge", timeout=0.05, isolation=isolation)(function)
    session = await host.session(ToolCall("charge"), ToolCall("charge"), tools=[charge])
    approval = (await until(await session.send("pay"), "approval.requested")).data
    assert (await outcomes(session), approval.repeat) == ([outcome], True)


async def test_an_idempotent_one_is_repeated_freely(host):
    look = tool(timeout=0.01, idempotent=True)(slow)
    session = await host.session(ToolCall("slow"), ToolCall("slow"), tools=[look])
    await say(session)
    assert await outcomes(session) == ["cancelled", "cancelled"]
