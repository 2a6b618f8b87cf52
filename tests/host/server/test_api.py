import asyncio
import json
import os
import re
import shutil
from datetime import UTC, datetime, timedelta

import aiohttp
import pytest
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families

import greenroom
from greenroom.actors import events as ev
from greenroom.client import TABLE
from greenroom.server import create_app
from greenroom.server.metrics import Metrics
from greenroom.testing import crash
from tests.host.server.rig import AUTH, ROOT, TOKEN, served, serving


async def outcome(request):
    async with request as response:
        return response.status, (await response.json())["error"]


async def test_a_conversation_needs_only_plain_http(http):
    made = await http.post("/v1/sessions", json={"id": "s"})
    assert (made.status, (await made.json())["state"]) == (201, "idle")
    sent = [
        await http.post(
            "/v1/sessions/s/turns", json={"text": "hi"}, headers={"Idempotency-Key": "k"}
        )
        for _ in range(2)
    ]
    first, second = [await response.json() for response in sent]
    assert ([response.status for response in sent], first) == ([202, 202], second)
    result = await (await http.get(f"/v1/sessions/s/turns/{first['turn_id']}/result")).json()
    assert result["status"] == "completed"
    messages = await (await http.get("/v1/sessions/s/messages?last=1")).json()
    assert messages[0]["parts"] == [{"type": "text", "text": result["text"]}]
    assert (await http.delete("/v1/sessions/s")).status == 204
    assert await (await http.get("/v1/sessions")).json() == {"sessions": [], "cursor": None}


async def test_a_refusal_has_its_status_and_names_its_cause(http, runtime, tmp_path):
    await (await runtime.sessions.create("old")).archive()
    busy = await runtime.sessions.create("busy", agent="halting")
    turn = await busy.send(str(tmp_path / "never"))
    for _ in range(2):
        await busy.send("queued")
    post, get, hi = http.post, http.get, {"text": "hi"}
    assert [
        await outcome(get("/v1/sessions/missing/events")),
        await outcome(get("/v1/nothing")),
        await outcome(http.put("/v1/sessions")),
        await outcome(get(f"/v1/sessions/busy/turns/{turn.id}/result?timeout=0")),
        await outcome(post("/v1/sessions", json={"id": "old"})),
        await outcome(post("/v1/sessions/old/turns", json=hi)),
        await outcome(post("/v1/sessions/busy/turns", json=hi | {"when_busy": "reject"})),
        await outcome(post("/v1/sessions/busy/turns", json=hi)),
    ] == [
        (404, "SessionNotFound"),
        (404, "InvalidArgument"),
        (405, "InvalidArgument"),
        (408, "TurnTimeout"),
        (409, "SessionExists"),
        (409, "SessionArchived"),
        (409, "SessionBusy"),
        (429, "MailboxFull"),
    ]
    await runtime.stop()
    refused = await post("/v1/sessions", json={})
    assert (refused.status, refused.headers["Retry-After"]) == (503, "1")


async def test_a_bad_request_is_refused_and_changes_nothing(http, runtime):
    bodies = [b"{", b"[]", b"\xff", b'{"titel": "x"}', b'{"id": 5}', b'{"metadata":' + b"[" * 99999]
    for body in bodies:
        assert await outcome(http.post("/v1/sessions", data=body)) == (400, "InvalidArgument")
    for rest in ("?limit=many", "?limit=0", "?colour=red", "?metadata=5", "/%ff"):
        assert await outcome(http.get(f"/v1/sessions{rest}")) == (400, "InvalidArgument")
    assert await runtime.sessions.list() == []


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"prompt": "hi"}, "no field 'prompt'; it takes text, key"),
        ({"options": {"allowed_tool": []}}, "`options` takes model, tool_choice, allowed_tools"),
        ({"options": {"budget": {"dollars": 1}}}, "no field 'dollars'; `budget` takes tokens"),
        ({"images": [{"data": "", "media_type": "image/png", "url": "x"}]}, "no field 'url'"),
        ({"at": "2030-01-01T00:00:00"}, "with a timezone"),
    ],
)
async def test_a_misspelt_field_is_refused_at_any_depth(http, runtime, fields, said):
    session = await runtime.sessions.create("s")
    refused = await http.post("/v1/sessions/s/turns", json={"text": "hi"} | fields)
    assert refused.status == 400 and said in (await refused.json())["message"]
    assert (await session.info()).seq == 1


async def test_a_monitor_may_check_health_with_head(http):
    assert (await http.head("/healthz")).status == 200


async def test_half_a_surrogate_pair_from_javascript_is_mended(http):
    made = await http.post("/v1/sessions", data=rb'{"title": "a\ud83d"}')
    assert (await made.json())["title"] == "a\ufffd"


async def test_a_long_body_gets_413_whether_or_not_it_says_its_length(runtime):
    async def pieces():
        for _ in range(100):
            yield b" " * 100

    async with (
        served(runtime, max_body_bytes=1000) as url,
        aiohttp.ClientSession(url, headers=AUTH) as http,
    ):
        for body in (b" " * 1001, pieces()):
            assert await outcome(http.post("/v1/sessions", data=body)) == (413, "LimitExceeded")
        async with greenroom.connect(url, token=TOKEN) as client:
            with pytest.raises(greenroom.LimitExceeded):
                await client.sessions.create(title="x" * 2**23)


async def test_an_idempotency_key_makes_any_change_act_once(http, runtime):
    session = await runtime.sessions.create("s")

    def note(text):
        body, headers = {"role": "user", "text": text}, {"Idempotency-Key": "k"}
        return http.post("/v1/sessions/s/messages", json=body, headers=headers)

    replies = await asyncio.gather(note("a"), note("a"))
    assert [reply.status for reply in replies] == [201, 201]
    assert await outcome(note("b")) == (409, "KeyConflict")
    assert [message.text for message in await session.messages()] == ["a"]


async def test_a_bug_is_logged_and_tells_the_caller_nothing(http, runtime, monkeypatch, caplog):
    monkeypatch.setattr(runtime, "tree", lambda _: {}["a secret"])
    response = await http.get("/v1/tree")
    assert response.status == 500
    assert "KeyError" in caplog.text and "secret" not in caplog.text + await response.text()


async def test_the_app_works_under_a_prefix_in_fastapi(runtime):
    outer = FastAPI()
    outer.mount("/v1/agents here", create_app(runtime, token=TOKEN))
    async with (
        serving(outer) as url,
        greenroom.connect(f"{url}/v1/agents here/", token=TOKEN) as client,
    ):
        session = await client.sessions.create("v1/agents here")
        turn = await session.send("hi")
        assert [event async for event in turn.events()][-1].data.status == "completed"
        assert [agent.name for agent in await client.agents()] == ["default", "halting"]
        assert (await client.tree()).children[0].children[0].name == session.id


async def test_metrics_count_turns_tokens_syncs_restarts_and_lag(http, runtime, tmp_path):
    await http.post("/v1/sessions", json={"id": "s", "agent": "halting"})
    session = await runtime.sessions.get("s")
    async with runtime.bus.subscribe("turn.finished", name="slow"):
        await (await session.send(str(tmp_path))).result()
        async with runtime.bus.subscribe("actor.restarted") as restarts:
            await crash(session)
            await anext(restarts)
        await session.fork()
        text = await (await http.get("/metrics")).text()
    got = {
        (sample.name.removeprefix("greenroom_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert got["sessions_awake",] == runtime.awake
    assert got["turns_total", "completed"] == got["turn_seconds_count",] == 1
    assert got["tokens_total", "prompt", "test:halting"] == 10
    assert got["cost_dollars_total", "test:halting"] == 0.5
    assert got["restarts_total",] == got["subscriber_lag", "slow"] == 1
    assert got["sync_seconds_count",] >= 3
    later = await (await http.get("/metrics")).text()  # with no consumer
    assert 'lag{name="slow"} 1.0' in later and 'parked{name="slow"} 0.0' in later


def test_a_turns_time_includes_its_wait_for_a_model(runtime):
    metrics, start = Metrics(runtime), datetime.now(UTC)
    course = [ev.TurnStarted(), ev.TurnResumed(False, True), greenroom.TurnResult("completed")]
    for seconds, data in enumerate(course):
        at = start + timedelta(seconds=seconds)
        metrics._count(greenroom.Event(data.topic, "a", "t", seconds + 1, at, data))
    assert metrics._registry.get_sample_value("greenroom_turn_seconds_sum") == 2


async def test_the_openapi_document_and_the_manual_list_every_route(http):
    routes = {(kind.route.method, kind.route.path) for kind in TABLE}
    text = await (await http.get("/openapi.json")).text()
    document = json.loads(text)
    paths = document["paths"]
    assert {(method.upper(), path) for path in paths for method in paths[path]} == routes
    assert set(re.findall(r'schemas/(\w+)"', text)) <= set(document["components"]["schemas"])
    manual = (ROOT / "docs/http.md").read_text("utf-8").replace("…", "/v1/sessions/{session_id}")
    assert set(re.findall(r"^\| `([A-Z]+) (/v1\S+)`", manual, re.MULTILINE)) == routes


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
async def test_the_manuals_curl_session_runs(runtime):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/http.md").read_text("utf-8"), re.DOTALL)
    script = "".join(blocks[1:])  # the first starts a server
    async with served(runtime) as url:
        shell = await asyncio.create_subprocess_exec(
            *("bash", "-ec", script),
            env={**os.environ, "URL": url, "GREENROOM_TOKEN": TOKEN, "no_proxy": "*"},
            stdout=asyncio.subprocess.PIPE,
        )
        output = (await shell.communicate())[0].decode()
    assert shell.returncode == 0
    assert "event: turn.finished" in output and '{"status":"completed"' in output
    assert (await (await runtime.tenant("acme").sessions.get("ticket-7")).info()).turn_count == 1
