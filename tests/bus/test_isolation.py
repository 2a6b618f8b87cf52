"""What one reader of an event changes reaches no session, and no other reader."""

import asyncio
from contextlib import aclosing

import pytest
from msgspec import Struct

from greenroom import Agent, Context, Hook, Runtime, tool
from tests.scripting import until


def mask(value):
    """Overwrite all that can be changed in place."""
    if isinstance(value, Struct):
        value = [getattr(value, name) for name in value.__struct_fields__]
    for each in value.values() if hasattr(value, "values") else value if _is_list(value) else ():
        mask(each)
    if isinstance(value, dict):
        value.update(dict.fromkeys([*value, "masked"], "***"))


def _is_list(value):
    return isinstance(value, (list, tuple))


@pytest.mark.parametrize("store", [":memory:", "folder"])
async def test_readers_that_mask_everything_change_nothing_for_anyone(tmp_path, store):
    received, seen = [], []

    @tool(approval=True)
    async def pay(card: dict, context: Context) -> str:
        received.append((card["number"], context.turn_metadata["customer"]["name"]))
        mask([card, context.turn_metadata, context.session_metadata])
        return "paid"

    async def follow(session):
        async with aclosing(session.events()) as events:
            async for event in events:
                mask(event)

    hooks = [
        Hook(point, lambda subject, context: mask([subject, context.turn_metadata]))
        for point in ("session_start", "before_turn", "before_tool", "after_turn")
    ]
    store = store if store == ":memory:" else tmp_path
    async with Runtime(store, agents=[Agent(model="offline", tools=[pay])], hooks=hooks) as runtime:
        await runtime.bus.attach("**", mask)
        await runtime.bus.attach("**", mask, name="masker")
        await runtime.bus.attach("**", seen.append)
        session = await runtime.sessions.create("s", metadata={"plan": {"name": "gold"}})
        following = asyncio.create_task(follow(session))
        text, customer = '!pay {"card": {"number": "4242"}}', {"customer": {"name": "ada"}}
        turn = await session.send(text, metadata=customer)
        call_id = (await until(turn, "approval.requested")).data.call_id
        mask([await session.approvals(), await session.messages(), await session.info()])
        await session.approve(call_id)
        mask(await turn.result())
        assert (await (await session.turn(turn.id)).result()).metadata == customer
        assert "***" not in "".join([line async for line in session.export()])
        assert "***" not in str(await session.close())
        following.cancel()
    assert received == [("4242", "ada")]
    assert len(seen) > 10 and "***" not in str(seen)


async def test_published_data_is_copied_for_each_subscriber_but_a_handle_in_it_is_shared():
    replies, circular = asyncio.Queue(), []
    circular.append(circular)
    async with (
        Runtime(":memory:") as runtime,
        runtime.bus.subscribe("app.*") as first,
        runtime.bus.subscribe("app.*") as second,
    ):
        await runtime.bus.publish("app.asked", {"items": [1], "reply_to": replies})
        await runtime.bus.publish("app.odd", circular)
        (await anext(first)).data["items"].clear()
        assert (await anext(second)).data == {"items": [1], "reply_to": replies}
        assert (await anext(second)).topic == "app.odd"
