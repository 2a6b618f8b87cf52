"""The A2A SDK's own client, against a real server."""

import json
import secrets
from contextlib import aclosing, asynccontextmanager

import pytest

from greenroom import Quota, Run, Runtime, workflow
from greenroom.server import create_app
from tests.host.server.protocols.peers import REFUND, connect, first, said, shop, token
from tests.host.server.protocols.shop import KINDS, ShopProcess
from tests.host.server.protocols.stage import PNG, stage
from tests.host.server.rig import TOKEN, served, serving

pytest.importorskip("a2a")

import httpx
from a2a import types
from a2a.client import A2AClientError, ClientConfig, create_client
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict, ParseDict

both_ways = pytest.mark.parametrize("streaming", [False, True])


@pytest.fixture
async def here():
    async with stage() as here:
        yield here


@asynccontextmanager
async def client(url, agent="echo", key=TOKEN, **config):
    headers = {"Authorization": f"Bearer {key}"}
    async with httpx.AsyncClient(headers=headers) as http:
        yield await create_client(
            f"{url}/v1/a2a/{agent}", ClientConfig(httpx_client=http, **config)
        )


def message(*parts, **fields):
    parts = [{"text": each} if isinstance(each, str) else each for each in parts]
    return {"messageId": secrets.token_hex(8), "role": "ROLE_USER", "parts": parts, **fields}


def sending(api, *parts, **fields):
    return api.send_message(
        ParseDict({"message": message(*parts, **fields)}, types.SendMessageRequest())
    )


async def send(api, *parts, **fields):
    return await gathered(sending(api, *parts, **fields))


async def gathered(events):
    """The task, as a client builds it from a stream."""
    task = (await anext(events)).task
    async for event in events:
        if event.HasField("status_update"):
            task.status.CopyFrom(event.status_update.status)
        elif event.artifact_update.append:
            task.artifacts[0].parts.extend(event.artifact_update.artifact.parts)
        else:
            del task.artifacts[:]
            task.artifacts.append(event.artifact_update.artifact)
    return task


async def until_shown(events, text):
    """Reads a stream up to this piece of the answer, and gives its task."""
    task = (await anext(events)).task
    while text not in "".join(p.text for p in (await anext(events)).artifact_update.artifact.parts):
        pass
    return task


def state(task):
    return types.TaskState.Name(task.status.state).removeprefix("TASK_STATE_")


def answer(task):
    return "".join(part.text for part in task.artifacts[0].parts)


def requests(task):
    return [MessageToDict(part.data) for part in task.status.message.parts[1:]]


def verdicts(task, approved=True):
    return [{"data": {"approval": r["approval"], "approved": approved}} for r in requests(task)]


def get(api, task):
    return api.get_task(types.GetTaskRequest(id=task.id))


@both_ways
@pytest.mark.parametrize(
    "kind", ["chat", "workflow", pytest.param("hosted", marks=pytest.mark.slow)]
)
async def test_an_approval_needs_a_data_part_and_runs_once(kind, streaming, tmp_path):
    (tmp_path / "go").touch()
    async with shop(kind) as (_, url), client(url, "shop", streaming=streaming) as api:
        task = await send(api, str(tmp_path))
        assert (state(task), requests(task)[0]["name"]) == ("INPUT_REQUIRED", "refund")
        assert requests(await get(api, task)) == requests(task)
        with pytest.raises(errors.InvalidParamsError, match="data part"):
            await send(api, "Yes, I approve.", taskId=task.id)
        for _ in range(2):
            done = await send(api, *verdicts(task), taskId=task.id, messageId="yes")
            assert state(done) == "COMPLETED" and answer(done).endswith("world")
        assert answer(await get(api, task)) == answer(done)
        with pytest.raises(errors.UnsupportedOperationError, match="has ended"):
            await send(api, *verdicts(task, False), taskId=task.id)
    assert (tmp_path / "refunds").read_text() == "refund\n"


@pytest.mark.slow
async def test_several_approvals_come_together_and_may_be_answered_apart(here):
    async with client(here.url) as api:
        task = await send(api, f'{REFUND}\n!refund {{"cents": 6}}')
        left = await send(api, verdicts(task)[0], taskId=task.id)
        assert requests(left) == requests(task)[1:]
        assert state(await send(api, *verdicts(left, False), taskId=task.id)) == "COMPLETED"
    messages = await (await here.runtime.sessions.get(task.context_id)).messages()
    assert [m.result.outcome for m in messages if m.result] == ["ok", "denied"]


@pytest.mark.slow
async def test_a_context_is_a_session_and_a_resent_message_runs_once(here):
    picture = {"raw": PNG.base64(), "mediaType": "image/png"}
    async with client(here.url) as api:
        one, again = [await send(api, "One.", picture, messageId="1") for _ in range(2)]
        assert (one.id, answer(one)) == (again.id, answer(again))
        await send(api, {"data": {"a": "b"}}, contextId=one.context_id, referenceTaskIds=[one.id])
    session = await here.runtime.sessions.get(one.context_id)
    text, data = await said(session)
    assert (text, json.loads(data)) == ("One.", {"a": "b"})
    assert (await session.messages())[0].images == [PNG]


@pytest.mark.slow
async def test_text_answers_a_question_and_a_repeat_of_it_does_not_answer_the_next():
    @workflow
    async def survey(run: Run, text: str) -> str:
        return await run.ask("A?") + await run.ask("B?")

    async with (
        Runtime(":memory:", agents=[survey]) as runtime,
        served(runtime) as url,
        client(url, "survey") as api,
    ):
        task = await send(api, "Go.")
        for _ in range(2):
            assert (
                requests(await send(api, "a", taskId=task.id, messageId="m"))[0]["prompt"] == "B?"
            )
        with pytest.raises(errors.InvalidParamsError, match="another reply"):
            await send(api, "b", taskId=task.id, messageId="m")
        assert answer(await send(api, "b", taskId=task.id)) == "ab"


@pytest.mark.slow
async def test_a_typed_answer_is_checked_and_a_typed_output_is_a_data_part(here):
    async with client(here.url, "claim") as api:
        task = await send(api, "5", contextId="s")
        with pytest.raises(errors.InvalidParamsError, match="bool"):
            await send(api, "no", taskId=task.id)
        await (await here.runtime.sessions.get("s")).signal("paid", {"number": 7})
        no = {"data": {"question": requests(task)[0]["question"], "value": False}}
        done = await send(api, no, taskId=task.id)
    assert MessageToDict(done.artifacts[0].parts[-1].data) == {"number": 7}


async def test_the_sdk_can_send_a_whole_number_though_it_writes_each_as_a_float():
    @workflow
    async def order(run: Run, text: str) -> str:
        return f"{text} {await run.ask('How many?', int)} {await run.ask('How heavy?', float)}"

    def reply(task, value):
        data = {"question": requests(task)[0]["question"], "value": value}
        return send(api, {"data": data}, taskId=task.id)

    async with (
        Runtime(":memory:", agents=[order]) as runtime,
        served(runtime) as url,
        client(url, "order") as api,
    ):
        task = await send(api, {"data": {"items": [4182, -1, 2.5]}})
        for inexact in (2.5, 2**53 + 1):
            with pytest.raises(errors.InvalidParamsError, match="Expected `int`"):
                await reply(task, inexact)
        assert answer(await reply(await reply(task, 3), 2)) == '{"items":[4182,-1,2.5]} 3 2.0'


async def test_a_resent_data_part_runs_once_whatever_the_order_of_its_keys(here):
    async def post(data, **fields):
        call = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage"}
        call["params"] = {"message": message({"data": "?"}, **fields)}
        body = json.dumps(call).replace('"?"', data)
        async with here.http.post("/v1/a2a/greeter", data=body) as response:
            return (await response.json())["result"]["task"]

    pairs = ['"a":9007199254740993', '"b":0.10000000000000000001']
    task, again = [
        await post("{" + ",".join(each) + "}", messageId="1") for each in (pairs[::-1], pairs)
    ]
    assert task["id"] == again["id"]
    session = await here.runtime.sessions.get(task["contextId"])
    assert await said(session) == ["{" + ",".join(pairs) + "}"]
    [question] = await session.questions()
    pairs = [f'"question":"{question.id}"', '"value":"Ada"']
    for each in (pairs, pairs[::-1]):
        done = await post("{" + ",".join(each) + "}", messageId="2", taskId=task["id"])
        assert done["artifacts"][0]["parts"] == [{"text": "Hello, Ada."}]


@pytest.mark.slow
async def test_text_that_is_taken_back_is_replaced(here):
    async with client(here.url, "fickle") as api:
        events = sending(api, "Hi.")
        await until_shown(events, "No")
        here.fickle.seen.set()
        pieces = [e.artifact_update async for e in events if e.HasField("artifact_update")]
    shown = [(each.artifact.parts[0].text, each.append, each.last_chunk) for each in pieces]
    assert shown == [("", False, False), ("Yes.", False, False), ("", True, True)]


@pytest.mark.slow
async def test_a_task_outlives_a_hang_up_and_can_be_polled_rejoined_and_cancelled(here, tmp_path):
    go = tmp_path / "go"
    async with (
        client(here.url, "halting") as api,
        client(here.url, "halting", streaming=False, polling=True) as poller,
    ):
        async with aclosing(sending(api, str(go))) as events:
            task = await until_shown(events, "lo, ")
        queued = await send(poller, "Next.", contextId=task.context_id)
        assert (state(await get(api, task)), state(queued)) == ("WORKING", "SUBMITTED")
        assert state(await api.cancel_task(types.CancelTaskRequest(id=queued.id))) == "CANCELED"
        events = api.subscribe(types.SubscribeToTaskRequest(id=task.id))
        await until_shown(events, "Hello, ")
        go.touch()
        assert state([e async for e in events][-1].status_update) == "COMPLETED"
        with pytest.raises(errors.TaskNotCancelableError):
            await api.cancel_task(types.CancelTaskRequest(id=task.id))


@pytest.mark.slow
@both_ways
async def test_a_failed_turn_is_a_failed_task_and_only_the_operator_reads_why(here, streaming):
    for key, why in [(TOKEN, "out of order"), (await token(here.url, "admin"), "withheld")]:
        async with client(here.url, "failing", key, streaming=streaming) as api:
            task = await send(api, "Hi.")
        assert state(task) == "FAILED" and why in task.status.message.parts[0].text


@pytest.mark.slow
async def test_every_reply_fits_the_protocols_schema_with_no_unknown_field(here):
    card = await here.http.get("/v1/a2a/echo/.well-known/agent-card.json")
    assert ParseDict(await card.json(), types.AgentCard()).capabilities.streaming
    for text in (REFUND, "Hi."):
        call = {"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage"}
        reply = await here.http.post(
            "/v1/a2a/echo", json=call | {"params": {"message": message(text)}}
        )
        frames = [json.loads(line[5:]) async for line in reply.content if line.startswith(b"data:")]
        events = [ParseDict(each["result"], types.StreamResponse()) for each in frames]
        assert events[0].HasField("task") and events[-1].HasField("status_update")


async def test_a_malformed_request_gets_its_code_and_stores_nothing(here):
    def call(method="SendMessage", **params):
        return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})

    hi = message("Hi.")
    for body, code in [
        ("{", -32700),
        ("[]", -32600),
        (call("message/send"), -32601),
        (call(), -32602),
        (call(message=message()), -32602),
        (call(message=message("")), -32602),
        (call(message=message({})), -32602),
        (call(message=message({"data": "?"})).encode().replace(b"?", b"\xff"), -32602),
        (call(message=message("Hi.", role="ROLE_AGENT")), -32602),
        (call(message=message("Hi.", referenceTaskIds=["t2-a:other"])), -32602),
        (call(message=hi, tenant="acme"), -32602),
        (call(message=message("Hi.", taskId="t2-a:s")), -32001),
        (call("GetTask", id="nonsense"), -32001),
        (call(message=hi, configuration={"taskPushNotificationConfig": {}}), -32003),
        (call("ListTasks"), -32004),
        (call(message=message({"url": "file:cat.png"})), -32005),
        (call(message=message({"raw": "AA==", "mediaType": "audio/wav"})), -32005),
        (call(message=hi, configuration={"acceptedOutputModes": ["audio/wav"]}), -32005),
    ]:
        reply = await here.http.post("/v1/a2a/echo", data=body)
        assert (reply.status, (await reply.json())["error"]["code"]) == (200, code), body
    old = await here.http.post(
        "/v1/a2a/echo", data=call(message=hi), headers={"A2A-Version": "0.3"}
    )
    assert (await old.json())["error"]["code"] == -32009
    assert (await here.http.post("/v1/a2a/nobody", data=call(message=hi))).status == 404
    assert await here.runtime.sessions.list() == []


@pytest.mark.slow
async def test_the_card_leads_back_through_a_mount_or_a_proxy(here):
    from starlette.applications import Starlette
    from starlette.routing import Mount

    app = Starlette(routes=[Mount("/agents", create_app(here.runtime, token=TOKEN))])
    async with serving(app) as url, client(f"{url}/agents") as api:
        assert state(await send(api, "Hi.")) == "COMPLETED"
    proxy = {"Proto": "https", "Host": "example.com", "Prefix": "/ai/"}
    headers = {f"X-Forwarded-{name}": value for name, value in proxy.items()}
    card = await here.http.get("/v1/a2a/echo/.well-known/agent-card.json", headers=headers)
    [interface] = (await card.json())["supportedInterfaces"]
    assert interface["url"] == "https://example.com/ai/v1/a2a/echo"


async def test_a_token_keeps_to_its_tenant_its_session_its_role_and_its_quota(here):
    async def holding(role, agent="echo", **scope):
        return client(here.url, agent, await token(here.url, role, **scope))

    acme = here.runtime.tenant("acme")
    await acme.set_quota(Quota(turns_per_minute=1))
    async with await holding("chat", session="s") as api:
        task = await send(api, REFUND)
        with pytest.raises(errors.InternalError, match="needs the role 'approve'"):
            await send(api, *verdicts(task), taskId=task.id)
        with pytest.raises(errors.InvalidParamsError, match="does not exist"):
            await send(api, "Hi.", contextId="other")
    for scope in ({"tenant": "globex"}, {"session": "other"}, {"agent": "halting"}):
        async with await holding("admin", **scope) as api:
            with pytest.raises(errors.TaskNotFoundError):
                await get(api, task)
            with pytest.raises(errors.TaskNotFoundError):
                await send(api, *verdicts(task), taskId=task.id)
    async with await holding("read") as api:
        assert state(await get(api, task)) == "INPUT_REQUIRED"
        with pytest.raises(errors.InternalError, match="needs the role 'chat'"):
            await api.cancel_task(types.CancelTaskRequest(id=task.id))
    async with await holding("admin", subject="ann") as api:
        assert state(await send(api, *verdicts(task), taskId=task.id)) == "COMPLETED"
        with pytest.raises(errors.InternalError, match="quota"):
            await send(api, "Hi.")
    assert [info.id for info in await acme.sessions.list()] == ["s"]
    assert (await first(await acme.sessions.get("s"), "approval.resolved")).by == "ann"


@pytest.mark.slow
async def test_a_silent_stream_outlasts_the_clients_timeout_but_not_its_token(here, tmp_path):
    async with client(here.url, "halting", await token(here.url, "admin", seconds=6)) as api:
        with pytest.raises(errors.InternalError, match="expired"):
            await send(api, str(tmp_path / "never"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
async def test_a_task_is_finished_by_a_server_that_was_killed(kind, tmp_path):
    async with (
        ShopProcess(tmp_path / "store", kind) as server,
        client(server.url, "shop") as api,
    ):
        task = await send(api, str(tmp_path))
        events = sending(api, *verdicts(task), taskId=task.id)
        await until_shown(events, "Hello, ")
        await server.kill()
        with pytest.raises(A2AClientError):
            await gathered(events)
        await server.start()
        events = api.subscribe(types.SubscribeToTaskRequest(id=task.id))
        await until_shown(events, "Hello, ")
        (tmp_path / "go").touch()
        assert state([e async for e in events][-1].status_update) == "COMPLETED"
        assert answer(await get(api, task)).endswith("world")
        async with connect(server.url) as remote:
            assert await said(await remote.sessions.get(task.context_id)) == [str(tmp_path)]
    assert (tmp_path / "refunds").read_text() == "refund\n"
