"""The real clients of AG-UI and of the AI SDK, against a real server."""

import base64

import pytest

import greenroom
from tests.host.server.protocols.front_end import ROUTES, clients_folder, front_end
from tests.host.server.protocols.shop import KINDS, ShopProcess
from tests.host.server.protocols.stage import PNG, stage
from tests.host.server.rig import TOKEN

pytestmark = pytest.mark.slow

AG_UI = "@ag-ui/client"
each_library = pytest.mark.parametrize("library", ROUTES)
each_ai_sdk = pytest.mark.parametrize("library", ["ai", "ai6"])


@pytest.fixture
async def server():
    async with stage() as server:
        yield server


@pytest.mark.parametrize(
    ("library", "kind"),
    [*((each, kind) for each in (AG_UI, "ai") for kind in KINDS), ("ai6", "chat")],
)
async def test_a_server_killed_in_mid_answer_loses_and_repeats_nothing(library, kind, tmp_path):
    clients_folder()
    async with (
        ShopProcess(tmp_path / "store", kind) as server,
        front_end(library, server.url, "shop") as page,
    ):
        await page.do("send", str(tmp_path))
        assert page.calls == [("look_up", "found"), ("refund", None)]
        assert not (tmp_path / "refunds").exists()

        page.start("approve", True)
        await page.shows("Hello, ")
        await server.kill()
        await page.settled()
        assert page.error

        (tmp_path / "go").touch()
        await server.start()
        await page.do("recover")
        assert page.calls == [("look_up", "found"), ("refund", "refunded")]
        assert page.text == "Hello, world"
        assert "secret" not in str(page.state)
        assert (tmp_path / "refunds").read_text() == "refund\n"
        async with greenroom.connect(server.url, token=TOKEN) as client:
            messages = await (await client.sessions.get("chat 1")).messages()
        assert [each.text for each in messages if each.role == "user"] == [str(tmp_path)]


@each_library
async def test_approvals_that_wait_together_come_together(library, server):
    async with front_end(library, server.url, "echo") as page:
        await page.do("send", '!refund {"cents": 1}\n!refund {"cents": 2}')
        await page.do("approve", True, False)
        assert page.calls == [("refund", "refunded 1"), ("refund", "denied")]
        assert "refund: refunded 1" in page.text
        assert not page.state.get("ranHere")

        await page.do("send", "Thanks.")
        assert page.text.endswith("You said: Thanks.")
    messages = await (await server.runtime.sessions.get("chat 1")).messages()
    assert [each.role for each in messages].count("user") == 2


@each_library
async def test_a_sub_agents_approval_and_a_tools_question_reach_the_page(library, server):
    async with front_end(library, server.url, "echo") as page:
        await page.do("send", r'!clerk {"task": "!refund {\"cents\": 3}"}')
        assert page.calls == [("clerk", None), ("refund", None)]
        await page.do("approve", True)
        verdict = "Approved. The result goes to the sub-agent."
        assert page.calls == [("clerk", "refund: refunded 3"), ("refund", verdict)]

        await page.do("send", '!ask_user {"question": "Which?"}')
        await page.do("answer", "That.")
        assert page.calls[2:] == [("ask_user", "That.")]
        assert page.text.endswith("ask_user: That.")


@each_library
async def test_what_a_workflow_says_before_a_question_is_shown_once(library, server):
    async with front_end(library, server.url, "greeter") as page:
        await page.do("send", "Hi.")
        assert page.text == "Welcome. "
        await page.do("answer", "Ada")
        assert page.text == "Welcome. Hello, Ada."


@each_library
async def test_text_that_the_model_takes_back_is_taken_back(library, server):
    async with front_end(library, server.url, "fickle") as page:
        page.start("send", "Well?")
        await page.shows("No")
        server.fickle.seen.set()
        await page.settled()
        assert (page.error, page.reasoning, page.text) == (None, "Surely.", "Yes.")
        assert ("Perhaps" in str(page.state)) == (library == "ai6")  # there it is only marked


@each_library
async def test_images_go_both_ways(library, server):
    async with front_end(library, server.url, "echo") as page:
        await page.do("send", "!photograph", base64.b64encode(b"mine").decode())
        assert PNG.base64() in str(page.state)
    first, *_ = await (await server.runtime.sessions.get("chat 1")).messages()
    assert (first.text, first.images[0].data) == ("!photograph", b"mine")


@each_library
async def test_a_failed_turn_is_an_error_and_a_cancelled_one_is_not(library, server, tmp_path):
    async with front_end(library, server.url, "failing", "other") as page:
        assert "out of order" in await page.fails("send", "Hi.")
    async with front_end(library, server.url, "halting") as page:
        page.start("send", str(tmp_path / "never"))
        await page.shows("Hello, ")
        await (await server.runtime.sessions.get("chat 1")).cancel()
        await page.settled()
        assert (page.error, page.text) == (None, "Hello, ")


@each_ai_sdk
async def test_a_reloaded_page_resumes_the_turn_and_can_approve(library, server):
    session = await server.runtime.sessions.create("chat 1", agent="echo")
    async with front_end(library, server.url, "echo") as page:
        await page.do("resume")
        assert page.state["messages"] == []
        await session.send('!refund {"cents": 4}')
        await page.do("resume")
        await page.do("approve", True)
        assert (page.calls, page.text) == ([("refund", "refunded 4")], "refund: refunded 4")

        await page.do("send", "Hi.")
        assert "cannot go back" in await page.fails("regenerate")
    async with front_end(library, server.url, "echo") as page:
        await page.do("send", "Hello.")
        assert "cannot go back" in await page.fails("edit", "Goodbye.")
    assert (await session.info()).turn_count == 3


async def test_a_client_side_tool_is_a_wait_of_the_turn(server):
    offered = {"tools": [{"name": "locate", "description": "Where the user is."}]}
    async with front_end(AG_UI, server.url, "echo") as page:
        await page.do("say", {"role": "user", "content": "!locate"}, offered)
        [call_id] = page.state["last"]["outcome"]["pendingToolCallIds"]
        await page.do("say", {"role": "tool", "toolCallId": call_id, "content": "Oslo"}, offered)
        assert (page.calls, page.text) == ([("locate", "Oslo")], "locate: Oslo")
