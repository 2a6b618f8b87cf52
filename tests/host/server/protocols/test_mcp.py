"""The MCP SDK's own client, against a real server."""

import asyncio
import io
import sys
from contextlib import asynccontextmanager, suppress

import pytest

from greenroom import Agent, Quota, Run, Runtime, workflow
from tests.host.server.protocols.peers import PNG_URL, REFUND, connect, first, said, shop, token
from tests.host.server.protocols.shop import KINDS, ShopProcess
from tests.host.server.protocols.stage import PNG, stage
from tests.host.server.rig import TOKEN, served

mcp = pytest.importorskip("mcp")

both_revisions = pytest.mark.parametrize("mode", ["auto", "legacy"])


@pytest.fixture
async def here():
    async with stage() as here:
        yield here


@asynccontextmanager
async def client(url, key=TOKEN, person=None, mode="auto"):
    import httpx2
    from mcp.client.streamable_http import streamable_http_client

    async with httpx2.AsyncClient(headers={"Authorization": f"Bearer {key}"}, timeout=60) as http:
        transport = streamable_http_client(f"{url}/v1/mcp", http_client=http)
        async with mcp.Client(transport, mode=mode, elicitation_callback=person) as client:
            yield client


class Person:
    """Fills in forms with these contents, or takes these actions, in order."""

    def __init__(self, *answers):
        self.forms, self._answers = [], iter(answers)

    async def __call__(self, context, form):
        self.forms.append(form)
        if isinstance(answer := next(self._answers), str):
            return mcp.types.ElicitResult(action=answer)
        return mcp.types.ElicitResult(action="accept", content=answer)


async def call(client, message, tool="echo", **more):
    return await client.call_tool(tool, {"message": message, **more})


def text(result):
    return result.content[0].text


@pytest.mark.slow
@both_revisions
async def test_each_agent_is_a_tool_whose_session_can_go_on(here, mode):
    async with client(here.url, mode=mode) as api:
        tool = (await api.list_tools()).tools[0]
        assert (tool.name, tool.input_schema["required"]) == ("echo", ["message"])
        reply = await call(api, "One.", images=[PNG_URL])
        session = await here.runtime.sessions.get(reply.structured_content["session_id"])
        assert session.id in reply.content[1].text
        assert "Two." in text(await call(api, "Two.", session_id=session.id))
    assert await said(session) == ["One.", "Two."]
    assert (await session.messages())[0].images == [PNG]


@pytest.mark.parametrize(
    "kind", ["chat", "workflow", pytest.param("hosted", marks=pytest.mark.slow)]
)
async def test_an_approval_is_a_form(kind, tmp_path):
    (tmp_path / "go").touch()
    person, progress = Person({"approved": True}), []

    async def note(count, total, message):
        progress.append(message)

    async with shop(kind) as (_, url), client(url, person=person) as api:
        reply = await api.call_tool("shop", {"message": str(tmp_path)}, progress_callback=note)
    assert text(reply).endswith("world")
    assert person.forms[0].message.startswith("Run refund")
    assert progress.count("Calling look_up") == 1
    assert (tmp_path / "refunds").read_text() == "refund\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answer", "status", "outcomes"),
    [
        ({"approved": False, "reason": "Too much."}, "completed", ["denied"]),
        ("decline", "completed", ["denied"]),
        ("cancel", "waiting", []),
        ({"approved": "false"}, "error", []),
    ],
)
async def test_only_a_yes_runs_the_tool(here, answer, status, outcomes):
    async with client(here.url, person=Person(answer)) as api:
        reply = await call(api, REFUND, session_id="s")
    messages = await (await here.runtime.sessions.get("s")).messages()
    assert reply.structured_content["status"] == status
    assert [m.result.outcome for m in messages if m.result] == outcomes


@pytest.mark.slow
@both_revisions
async def test_a_client_without_forms_is_told_what_waits_and_how_to_rejoin(here, mode):
    async with client(here.url, mode=mode, person=Person() if mode == "legacy" else None) as api:
        waiting = await call(api, REFUND)
        assert 'approval of refund {"cents":5}' in text(waiting)
        session = await here.runtime.sessions.get(waiting.structured_content["session_id"])
        await session.approve((await session.approvals())[0].call_id)
        assert "refunded 5" in text(await call(api, REFUND, key=waiting.structured_content["key"]))
    assert await said(session) == [REFUND]


@pytest.mark.slow
async def test_a_question_is_a_form_of_its_type_and_an_odd_name_is_made_plain():
    @workflow(name="a survey")
    async def survey(run: Run, text: str) -> list:
        return [await run.ask("How many?", int), await run.ask("Which?", list[int])]

    person = Person({"value": 2}, {"json": "[3, 4]"})
    async with (
        Runtime(":memory:", agents=[survey, Agent(name="a_survey", model="offline")]) as runtime,
        served(runtime) as url,
        client(url, person=person) as api,
    ):
        odd, plain = [tool.name for tool in (await api.list_tools()).tools]
        assert odd.startswith("a_survey-") and plain == "a_survey"
        assert (await call(api, "Go.", odd)).structured_content["output"] == [2, [3, 4]]
    assert person.forms[0].requested_schema["properties"] == {"value": {"type": "integer"}}


@pytest.mark.slow
async def test_closing_the_request_cancels_the_turn(here, tmp_path):
    session = await here.runtime.sessions.create("s", agent="halting")
    async with client(here.url) as api:
        calling = asyncio.create_task(call(api, str(tmp_path / "never"), "halting", session_id="s"))
        await first(session, "turn.delta")
        calling.cancel()
        assert (await first(session, "turn.finished")).status == "cancelled"


@pytest.mark.slow
@both_revisions
async def test_a_failed_turn_and_bad_arguments_are_errors(here, mode):
    async with client(here.url, mode=mode) as api:
        for arguments, why in [
            ({}, "`message`"),
            ({"message": ""}, "empty"),
            ({"message": "Hi.", "sesion_id": "s"}, "sesion_id"),
            ({"message": "Hi.", "images": ["file:cat.png"]}, "fetches no files"),
        ]:
            reply = await api.call_tool("echo", arguments)
            assert reply.is_error and why in text(reply)
        with pytest.raises(mcp.MCPError, match="there are: echo"):
            await call(api, "Hi.", "nobody")
        assert await here.runtime.sessions.list() == []
        failed = await call(api, "Hi.", "failing", session_id="s")
        assert failed.is_error and "out of order" in text(failed)
        assert "belongs to the agent" in text(await call(api, "Hi.", session_id="s"))


@pytest.mark.slow
async def test_a_malformed_request_gets_a_json_rpc_error(here):
    headers = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
    for body, status, code in [(b"{", 400, -32700), (b" " * 2**20 * 5, 413, -32600)]:
        reply = await here.http.post("/v1/mcp", data=io.BytesIO(body), headers=headers)
        assert (reply.status, (await reply.json())["error"]["code"]) == (status, code)
    assert (await here.http.get("/v1/mcp")).status == 405


async def test_without_the_extra_the_route_says_which_to_install(here, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    monkeypatch.delitem(sys.modules, "greenroom.server.protocols.mcp_server", raising=False)
    reply = await here.http.post("/v1/mcp", json={})
    assert reply.status == 501
    assert "mcp extra" in (await reply.json())["error"]["message"]


async def test_a_token_keeps_to_its_tenant_its_session_and_its_role(here):
    yes = mcp.types.ElicitResult(action="accept", content={"approved": True})
    arguments = {"message": REFUND, "session_id": "s"}
    async with client(here.url, await token(here.url, "admin"), Person()) as api:
        asked = await api.session.call_tool("echo", arguments, allow_input_required=True)
    responses = dict.fromkeys(asked.input_requests, yes)

    async def approve_as(role, **scope):
        async with client(here.url, await token(here.url, role, **scope), Person()) as api:
            state = asked.request_state
            return text(
                await api.call_tool(
                    "echo", arguments, input_responses=responses, request_state=state
                )
            )

    assert "does not exist" in await approve_as("admin", tenant="globex")
    assert "does not exist" in await approve_as("approve", session="other")
    assert "needs the role 'approve'" in await approve_as("chat", session="s")
    assert "refunded 5" in await approve_as("approve", session="s", subject="ann")
    session = await here.runtime.tenant("acme").sessions.get("s")
    assert (await first(session, "approval.resolved")).by == "ann"


@pytest.mark.slow
async def test_a_chat_token_answers_questions_within_its_quota_and_is_offered_no_approval(here):
    await here.runtime.tenant("acme").set_quota(Quota(turns_per_minute=2))
    key, person = await token(here.url, "chat", session="s"), Person({"value": "red"})
    async with client(here.url, key, person) as api:
        asks = '!ask_user {"question": "Colour?", "choices": ["red", "blue"]}'
        assert "red" in text(await call(api, asks))
        assert (await call(api, REFUND)).structured_content["status"] == "waiting"
        await (await here.runtime.tenant("acme").sessions.get("s")).cancel()
        assert "quota" in text(await call(api, "Hi."))
        assert "does not exist" in text(await call(api, "Hi.", session_id="other"))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "stop"), [*((k, "kill") for k in KINDS), ("chat", "terminate")])
async def test_the_same_key_gets_the_answer_from_a_server_that_was_stopped(kind, stop, tmp_path):
    arguments = {"message": str(tmp_path), "key": "k"}
    async with ShopProcess(tmp_path / "store", kind) as server:

        async def stop_in_mid_answer(count, total, message):
            if message == "Writing":
                getattr(server.process, stop)()

        async with client(server.url, person=Person({"approved": True})) as api:
            with suppress(mcp.MCPError):
                reply = await api.call_tool("shop", arguments, progress_callback=stop_in_mid_answer)
                assert stop == "terminate" and reply.is_error
        await server.process.wait()
        (tmp_path / "go").touch()
        await server.start()
        async with client(server.url) as api, connect(server.url) as remote:
            assert text(await api.call_tool("shop", arguments)).endswith("world")
            assert await said(await remote.sessions.last()) == [str(tmp_path)]
    assert (tmp_path / "refunds").read_text() == "refund\n"
