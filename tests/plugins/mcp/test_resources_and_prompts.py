import pytest
from mcp import types
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.prompts.base import AssistantMessage, UserMessage

from greenroom import Document, InvalidArgument, PluginError
from greenroom.plugins.mcp import Mcp, Prompt, PromptArgument
from tests.plugins.mcp.hosting import hosting, replying, scripted, served, until

PDF = b"%PDF-1.7 \xff"


def library():
    server = MCPServer("library", log_level="CRITICAL")
    server.resource("notes://today", name="today", description="To do.")(lambda: "Buy milk.")

    @server.resource("reports://{year}/report.pdf", mime_type="application/pdf")
    def report(year: str) -> bytes:
        return PDF + year.encode()

    @server.prompt()
    def review(code: str, tone: str = "kind"):
        """Review some code."""
        said = [UserMessage(f"Be {tone}."), AssistantMessage("I will.")]
        return [*said, UserMessage("Review:"), UserMessage(code)]

    return server


@pytest.mark.parametrize("kind", ["http", pytest.param("old", marks=pytest.mark.slow)])
async def test_a_model_lists_and_reads_resources_and_templates_without_approval(kind):
    async with served(library(), kind) as entry, hosting({"s": entry}, approval="writes") as host:
        listed = await host.value("s__list_resources")
        report = await host.call("s__read_resource", uri="reports://2026/report.pdf")
        missing = await host.call("s__read_resource", uri="notes://never")

        assert [(each["uri"], each["description"]) for each in listed["resources"]] == [
            ("notes://today", "To do.")
        ]
        assert listed["templates"][0]["uri_template"] == "reports://{year}/report.pdf"
        assert (await host.call("s__read_resource", uri="notes://today")).text == "Buy milk."
        assert report.documents == [Document(PDF + b"2026", "application/pdf", "report.pdf")]
        assert missing.result.outcome == "error" and "notes://never" in missing.text
        assert "uri must be" in (await host.call("s__read_resource")).text


@pytest.mark.parametrize("cause", ["link", "add"])
async def test_a_server_has_no_resource_tools_until_it_has_or_links_to_a_resource(cause):
    server = MCPServer("empty", log_level="CRITICAL")

    def add_resource():
        server.resource("notes://a", name="a")(lambda: "Here.")

    @server.tool()
    def link():
        add_resource()
        return types.ResourceLink(name="a", uri="notes://a")

    @server.tool()
    async def add(context: Context) -> None:
        add_resource()
        await context.notify_resources_changed()

    async with served(server) as entry, hosting({"s": entry}) as host:
        assert [*host.tools] == ["s__link", "s__add"]
        await host.call(f"s__{cause}")
        await until(lambda: "s__read_resource" in host.tools)
        assert (await host.call("s__read_resource", uri="notes://a")).text == "Here."


async def test_resources_come_in_pages_and_a_bad_one_hides_no_other():
    replies = {
        "resources/list": {
            "resources": [{"name": "bad"}, {"name": "a", "uri": "x://a"}],
            "nextCursor": "2",
        },
        "resources/list 2": {"resources": [{"name": "b", "uri": "x://b"}]},
    }
    async with hosting({"s": replying(replies)}) as host:
        first = await host.value("s__list_resources")
        second = await host.value("s__list_resources", cursor=first.pop("next_cursor"))
    assert [first, second] == [{"resources": [{"name": n, "uri": f"x://{n}"}]} for n in "ab"]


async def test_resource_tools_obey_the_lists_and_give_way_to_the_servers_own():
    own = {"name": "list_resources", "description": "Pods.", "inputSchema": {"type": "object"}}
    replies = {"tools/list": {"tools": [own]}, "resources/list": -32603}
    servers = {"a": replying(replies), "b": replying(replies, disabledTools=["read_resource"])}
    async with hosting(servers) as host:
        assert host.tools["a__list_resources"].spec.description == "Pods."
        assert [*host.tools] == [
            *("a__list_resources", "a__mcp_list_resources", "a__read_resource"),
            *("b__list_resources", "b__mcp_list_resources"),
        ]


async def test_prompts_are_listed_and_filled_in():
    async with served(library()) as entry:
        servers = {"s": entry, "plain": scripted(), "bad": replying({"prompts/list": -32603})}
        async with hosting(servers) as host:
            [plugin] = Mcp.of(host.runtime)
            arguments = (PromptArgument("code", required=True), PromptArgument("tone"))
            assert await plugin.prompts() == [Prompt("s", "review", "Review some code.", arguments)]

            messages = await plugin.get_prompt("s", "review", {"code": "x = 1"})

            assert [(each.role, each.text) for each in messages] == [
                ("user", "Be kind."),
                ("assistant", "I will."),
                ("user", "Review:\nx = 1"),
            ]
            for wrong, reason in [
                (("t", "review"), "there are: s, plain, bad"),
                (("s", "revue"), "it has review"),
                (("s", "review"), "needs code"),
                (("s", "review", {"code": "x", "ton": "y"}), "it takes code, tone"),
                (("s", "review", {"code": 1}), "must be text"),
            ]:
                with pytest.raises(InvalidArgument, match=reason):
                    await plugin.get_prompt(*wrong)
            with pytest.raises(PluginError, match="'bad' failed"):
                await plugin.get_prompt("bad", "any")
    with pytest.raises(PluginError, match="not running"):
        await plugin.get_prompt("s", "review")
