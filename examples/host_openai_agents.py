"""Host agents of the OpenAI Agents SDK: a handoff, then an approval that comes after a restart.

It needs the extra `openai-agents`. The models are scripted, so it needs no key.
"""

import asyncio
import tempfile

from agents import Agent, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call

from greenroom import Runtime, hosted

set_tracing_disabled(True)


@function_tool(needs_approval=True)
def refund(order: str, cents: int) -> str:
    """Refund part of an order."""
    print(f"refunding {cents} cents of {order}")
    return "done"


billing = Agent(
    name="Billing",
    tools=[refund],
    model=ScriptedModel(
        [
            [function_call("refund", {"order": "A-17", "cents": 450}, call_id="call_2")],
            [assistant_message("Billing here: your refund is on its way.")],
            [assistant_message("Billing again: it takes three days.")],
        ]
    ),
)
triage = Agent(
    name="Front desk",
    handoffs=[billing],
    model=ScriptedModel([[function_call("transfer_to_billing", {}, call_id="call_1")]]),
)


async def main(store: str) -> None:
    async with Runtime(store, agents=[hosted(triage)]) as runtime:
        session = await runtime.sessions.create("ticket-42")
        turn = await session.send("Order A-17 arrived broken.")
        async for event in turn.events():
            if event.topic == "approval.requested":
                print("waiting for approval:", event.data.name, event.data.arguments)
                break

    async with Runtime(store, agents=[hosted(triage)]) as runtime:
        session = await runtime.sessions.get("ticket-42")
        for approval in await runtime.sessions.approvals():
            await session.approve(approval.call_id, by="support desk")
        print((await (await session.turn(turn.id)).result()).text)
        print((await (await session.send("How long will it take?")).result()).text)


with tempfile.TemporaryDirectory() as folder:
    asyncio.run(main(folder))
