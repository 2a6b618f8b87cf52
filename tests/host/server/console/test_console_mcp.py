"""The questions of an MCP server, which are asked while its tool runs."""

import json
from contextlib import asynccontextmanager

import pytest

from greenroom import Agent
from tests.host.server.console.locators import button, expect, press

types = pytest.importorskip("mcp.types")
pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]

BIG = 2**53 + 1


def titled(**titles):
    return [{"const": value, "title": title} for value, title in titles.items()]


TICKET = {
    "cabin": {"type": "string", "title": "Class", "oneOf": titled(y="Economy", j="Business")},
    "card": {"type": "integer", "title": "Card number"},
    "meal": {"type": "string", "enum": ["v", "m"], "enumNames": ["Vegan", "Meat"]},
    "seats": {"type": "array", "items": {"anyOf": titled(w="Window", a="Aisle", e="Exit")}},
    "extras": {"type": "array", "items": {"type": "string", "enum": ["bag", "wifi"]}},
}


@asynccontextmanager
async def asking(rig, properties, required=()):
    """Session `a` calls a tool that asks for a form, and returns what became of it."""
    from mcp.server.mcpserver import Context, MCPServer

    from greenroom.plugins.mcp import Mcp
    from tests.plugins.mcp.hosting import served

    server = MCPServer("agency", log_level="CRITICAL")
    schema = {"type": "object", "properties": properties, "required": [*required]}

    @server.tool()
    async def book(context: Context) -> str:
        if replies := context.input_responses:
            return json.dumps([replies["form"].action, replies["form"].content])
        form = types.ElicitRequestFormParams(message="Book it?", requested_schema=schema)
        return types.InputRequiredResult(input_requests={"form": types.ElicitRequest(params=form)})

    async def outcome():
        await session.wait_idle()
        return json.loads((await session.messages())[2].text)

    async with served(server) as entry:
        rig.plugins = [Mcp({"agency": entry}, approval=False)]
        await rig.deploy(Agent(name="booker", model="offline", tools=["mcp"]))
        session = await rig.sessions.create("a", agent="booker")
        await session.send("!agency__book {}")
        yield outcome
        rig.plugins = []
        await rig.deploy()  # so that the client leaves before its server does


async def test_a_form_shows_its_titles_and_choices_and_sends_their_values(page, rig, visit):
    async with asking(rig, TICKET, ["cabin", "card"]) as outcome:
        await visit("a")
        await expect(page.locator(".question")).to_be_visible()
        await page.keyboard.press("a")
        await expect(page.get_by_label("Class")).to_be_focused()
        await page.get_by_label("Class").select_option(label="Business")
        await page.get_by_label("meal").select_option(label="Vegan")
        await page.get_by_label("Window").check()
        await page.get_by_label("Exit").check()
        await page.get_by_label("Card number").press("Enter")
        await expect(page.locator(".question .problem")).to_have_text(
            "Card number: this is required"
        )
        await page.get_by_label("Card number").fill(str(BIG))
        await page.get_by_label("Card number").press("Enter")
        filled = {"cabin": "j", "card": BIG, "meal": "v", "seats": ["w", "e"]}
        assert await outcome() == ["accept", filled]


@pytest.mark.parametrize(
    ("fields", "label", "expected"),
    [(["card"], "Decline", ["decline", None]), ([], "Answer", ["accept", {}])],
)
async def test_a_form_is_declined_or_confirmed_by_a_button(
    page, rig, visit, fields, label, expected
):
    async with asking(rig, {name: TICKET[name] for name in fields}, fields) as outcome:
        await visit("a")
        await press(button(page, label))
        assert await outcome() == expected
