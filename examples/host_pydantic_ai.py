"""Host a Pydantic AI agent as it is. Its tool waits for an approval that comes after a restart."""

import asyncio
import tempfile

import pydantic_ai
from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

from greenroom import Runtime, hosted

pydantic_ai.BANNER_ENABLED = False  # and with it the check for a new version


def model(messages, info):
    """Stands in for a real model, such as "openai:gpt-6.1-sol"."""
    last = messages[-1].parts[-1]
    if isinstance(last, ToolReturnPart):
        return ModelResponse([TextPart(f"Done: {last.content}")])
    print("the model asks for a refund")
    return ModelResponse([ToolCallPart("refund", {"order": "A-17", "cents": 450})])


support = Agent(FunctionModel(model), instructions="Help with orders.")


@support.tool_plain
def refund(order: str, cents: int) -> str:
    """Refund part of an order."""
    return f"refunded {cents} cents of {order}"


agents = [hosted(support, approval=["refund"])]


async def main(store: str) -> None:
    async with Runtime(store, agents=agents) as runtime:
        session = await runtime.sessions.create("ticket-42")
        turn = await session.send("Order A-17 came broken.")
        async for event in turn.events():
            if event.topic == "approval.requested":
                print("waiting for approval:", event.data.name, event.data.arguments)
                break

    print("restarted")
    async with Runtime(store, agents=agents) as runtime:
        for approval in await runtime.sessions.approvals():
            session = await runtime.sessions.get(approval.session_id)
            await session.approve(approval.call_id, by="support desk")
        print((await (await session.turn(turn.id)).result()).text)


with tempfile.TemporaryDirectory() as folder:
    asyncio.run(main(folder))
