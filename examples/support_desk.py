"""A support back end for two customers. Isolation, roles, quotas and billing are the server's."""

import asyncio
import secrets
import socket

import uvicorn

import greenroom
from greenroom import Agent, Context, Quota, QuotaExceeded, Runtime, ToolCall, Usage, tool
from greenroom.client import Client
from greenroom.server import create_app
from greenroom.testing import FunctionModel

OPERATOR = secrets.token_urlsafe()


@tool(approval=True)
async def refund(context: Context, order: str) -> str:
    """Refund an order."""
    return f"{context.tenant} has refunded {order}"


def answer(messages: list[greenroom.Message]) -> str | ToolCall:
    """Stands in for a real model."""
    last = messages[-1]
    return last.text if last.result else ToolCall("refund", {"order": last.text.split()[-1]})


model = FunctionModel(answer, usage=Usage(900, 100, cost=0.5))


async def demonstrate(url: str, back_end: Client) -> None:
    # The back end holds the operator's token. It signs its users in, and gives each a weaker one.
    acme, globex = back_end.tenant("acme"), back_end.tenant("globex")
    await acme.set_quota(Quota(cost=1.0, per="ever"))
    await acme.sessions.create("ticket-42")
    for_customer = await acme.token("chat", session="ticket-42")
    for_staff = await acme.token("approve", subject="sam")
    for_rival = await globex.token("admin")

    # These three would be browsers.
    async with (
        greenroom.connect(url, token=for_customer) as customer,
        greenroom.connect(url, token=for_staff) as staff,
        greenroom.connect(url, token=for_rival) as rival,
    ):
        ticket = await customer.sessions.get("ticket-42")
        turn = await ticket.send("Please refund A-17")
        async for event in turn.events():
            if event.topic == "approval.requested":
                print("globex sees:", await rival.sessions.approvals())
                try:
                    await ticket.approve(event.data.call_id)
                except greenroom.Forbidden as refusal:
                    print("the customer cannot approve:", refusal)
                await (await staff.sessions.get("ticket-42")).approve(event.data.call_id)
            elif event.topic == "approval.resolved":
                print("approved by", event.data.by)
        print((await turn.result()).text)
        try:
            await ticket.send("And A-18")
        except QuotaExceeded as refusal:
            print(refusal)

    for tenant in (acme, globex):
        print(f"{tenant.name} owes ${(await tenant.usage()).cost or 0:.2f}")


async def main() -> None:
    async with Runtime(":memory:", agents=[Agent(model=model, tools=[refund])]) as runtime:
        app = create_app(runtime, token=OPERATOR, origins=["https://help.example.com"])
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="error"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            serving = asyncio.create_task(server.serve([listener]))
            try:
                async with greenroom.connect(url, token=OPERATOR) as back_end:
                    await demonstrate(url, back_end)
            finally:
                server.should_exit = True
                await serving


asyncio.run(main())
