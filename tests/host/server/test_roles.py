"""Each role's reach. `WALK` must name every route, so a new one fails here until it is placed."""

import json
from contextlib import aclosing, asynccontextmanager

import aiohttp
import pytest
from litestar import get

import greenroom as g
from greenroom import Agent, Usage
from greenroom.actors import ModelReply, Reasoning, Text
from greenroom.client import TABLE
from greenroom.server import app as app_module
from tests.host.client.cast import agents, until, waiting_agents
from tests.host.client.conformance import asking
from tests.host.server.rig import TOKEN, frames, served
from tests.scripting import waiting

ROLES = ("read", "chat", "approve", "admin", "operator")
S, T = "/v1/sessions/{session_id}", "/v1/tenants/{tenant}"
N = "/v1/subscriptions/{name}"

WALK = {
    "read": {
        "GET /v1/sessions": {},
        "GET /v1/search": {"text": "hi"},
        "GET /v1/find": {"prefix": "s"},
        "GET /v1/approvals": {},
        "GET /v1/approvals/count": {},
        "GET /v1/questions": {},
        "GET /v1/timers": {},
        "GET /v1/events": {},
        "GET /v1/agents": {},
        f"GET {S}": {},
        **{f"GET {S}/{each}": {} for each in ("status", "messages", "summary", "memories")},
        **{f"GET {S}/{each}": {} for each in ("timers", "approvals", "questions", "events")},
        **{f"GET {S}/turns/{{turn_id}}{each}": {} for each in ("", "/result", "/events")},
        f"GET {S}/idle": {},
        f"GET {S}/export": {},
    },
    "chat": {
        f"POST {S}/turns": {"text": "hi"},
        f"POST {S}/cancel": {},
        f"POST {S}/turns/{{turn_id}}/cancel": {},
        f"DELETE {S}/timers/{{turn_id}}": {},
        f"POST {S}/questions/{{id}}": {"value": 1},
    },
    "approve": {f"POST {S}/approvals/{{call_id}}": {"approved": True}},
    "admin": {
        "POST /v1/sessions": {"id": "made"},
        "POST /v1/imports": {"text": '[{"role": "user", "content": "hi"}]'},
        "PUT /v1/shared/{name}": {},
        "POST /v1/restore": {},
        "POST /v1/events": {"topic": "a.b"},
        "POST /v1/tokens": {"tenant": "acme", "role": "read", "seconds": 1},
        **{f"GET /v1/{each}": {} for each in ("subscriptions", "problems", "tenants")},
        f"GET {N}/events": {"consumer": "c"},
        f"POST {N}/ack": {"consumer": "c", "handled": 0},
        f"POST {N}/outcomes": {"consumer": "c"},
        f"GET {N}/parked": {},
        f"POST {N}/retry": {},
        f"POST {N}/discard": {},
        f"DELETE {N}": {},
        **{f"GET {T}/{each}": {} for each in ("usage", "usage/models", "usage/days", "quota")},
        f"PATCH {S}": {"title": "t"},
        f"POST {S}/schedules": {"text": "hi", "cron": "0 0 1 1 *"},
        f"POST {S}/signals/{{name}}": {},
        f"POST {S}/messages": {"role": "user", "text": "hi"},
        f"POST {S}/events": {"topic": "a.b"},
        f"PUT {S}/title": {"title": "t"},
        f"PUT {S}/memories/{{namespace}}/{{key}}": {"value": 1},
        f"DELETE {S}/memories/{{namespace}}/{{key}}": {},
        **{f"POST {S}/{each}": {} for each in ("fork", "compact", "archive", "unarchive")},
        **{f"POST {S}/{each}": {} for each in ("unquarantine", "close", "restore")},
        f"DELETE {S}": {},
    },
    "operator": {
        **{f"GET {each}": {} for each in ("/v1/tree", "/v1/awake", "/metrics")},
        f"PUT {T}/quota": {},
        "POST /v1/keys/rotate": {},
        f"DELETE {T}": {},
    },
}
ROUTES = [(role, *route) for role, routes in WALK.items() for route in routes.items()]


class Leaky(g.Model):
    name = "test:leaky"

    async def generate(self, request, stream):
        if request.messages[-1].text == "fail":
            raise g.ModelError("PRIVATE provider words")
        stream.usage(Usage(1, 1))
        return ModelReply([Reasoning("hm", {"signature": "PRIVATE"}), Text("Hello")])


@pytest.fixture
async def runtime():
    cast = [*agents(), *waiting_agents(), Agent(name="leaky", model=Leaky())]
    async with g.Runtime(":memory:", agents=cast, drain_seconds=0) as runtime:
        yield runtime


@pytest.fixture
async def url(runtime):
    async with served(runtime) as url:
        yield url


@pytest.fixture
async def token(url):
    async with g.connect(url, token=TOKEN) as operator:
        yield lambda role, tenant="acme", **more: operator.tenant(tenant).token(role, **more)


@pytest.fixture
def client(url, token):
    @asynccontextmanager
    async def client(role, **more):
        async with g.connect(url, token=await token(role, **more)) as client:
            yield client

    return client


@pytest.fixture
async def walk(runtime, url):
    """Calls every route on acme's session `s`. Gives each one's role, line, status and text."""
    turn = await (await runtime.tenant("acme").sessions.create("s", title="PRIVATE")).send("hi")
    await turn.result()
    names = dict.fromkeys(("name", "id", "call_id", "namespace", "key"), "x")
    names |= {"session_id": "s", "tenant": "acme", "turn_id": turn.id}

    async def walk(token, **headers):
        async with aiohttp.ClientSession(
            url, headers={"Authorization": f"Bearer {token}"} | headers
        ) as http:
            for role, line, arguments in ROUTES:
                method, path = line.format_map(names).split()
                given = {"params" if method in ("GET", "DELETE") else "json": arguments}
                async with http.request(method, path, **given) as reply:
                    text = "" if reply.content_type == "text/event-stream" else await reply.text()
                yield role, line, reply.status, text

    return walk


def test_the_walk_covers_every_route():
    table = {f"{kind.route.method} {kind.route.path}" for kind in TABLE}
    assert {line for _, line, _ in ROUTES} == table | {"GET /metrics"}


@pytest.mark.parametrize("role", ROLES)
async def test_a_role_gets_403_on_just_the_routes_of_stronger_ones(walk, token, role):
    replies = walk(
        TOKEN if role == "operator" else await token(role), **{"Greenroom-Tenant": "acme"}
    )
    async for needed, line, status, text in replies:
        assert (status == 403) == (ROLES.index(role) < ROLES.index(needed)), (line, text)
        assert status not in (401, 500), (line, text)
        assert status == 200 or needed != "read" or line.endswith("idle"), (line, text)


@pytest.mark.parametrize("scope", [{"tenant": "globex"}, {"session": "other"}])
async def test_an_outsider_finds_nothing_and_changes_nothing(runtime, walk, token, scope):
    acme = runtime.tenant("acme")
    before = await acme.sessions.list()
    async for needed, line, status, text in walk(await token("admin", **scope)):
        assert "PRIVATE" not in text and "$$:" not in text, line
        if needed == "operator":
            assert status == 403, line
        elif S in line or T in line:
            assert status == 404, line
    assert await acme.sessions.list() == before


async def test_naming_another_tenant_reaches_nothing(walk, token):
    replies = walk(await token("admin", "globex"), **{"Greenroom-Tenant": "acme"})
    assert {status async for _, _, status, _ in replies} == {404}


async def test_a_route_that_asks_no_grant_is_the_operators(runtime, monkeypatch):
    @get("/v1/forgotten")
    async def forgotten() -> str:
        return "everything"

    monkeypatch.setattr(app_module, "_document", forgotten)
    async with served(runtime) as url, g.connect(url, token=TOKEN) as operator:
        for token, status in ((TOKEN, 200), (await operator.tenant("a").token("admin"), 403)):
            headers = {"Authorization": f"Bearer {token}"}
            async with aiohttp.request("GET", f"{url}/v1/forgotten", headers=headers) as reply:
                assert reply.status == status


async def test_chat_makes_only_its_own_empty_session_and_sends_only_plain_input(client):
    async with client("chat", session="mine") as chat:
        for details in ({"metadata": {"admin": True}}, {"incognito": True}):
            with pytest.raises(g.Forbidden):
                await chat.sessions.create("mine", **details)
        for id, parent in (("other", None), ("mine", "other")):
            with pytest.raises(g.SessionNotFound):
                await chat.sessions.create(id, parent=parent)
        session = await chat.sessions.create("mine")
        for more in ({"metadata": {"a": 1}}, {"options": g.TurnOptions(model="offline")}):
            with pytest.raises(g.Forbidden):
                await session.send("hi", **more)
        assert (await (await session.send("hi")).result()).status == "completed"
        assert (await session.info()).turn_count == 1
        assert await chat.sessions.find("mine") == session


async def test_chat_answers_only_the_questions_that_are_for_it(runtime, client):
    sessions = runtime.tenant("acme").sessions
    await (await sessions.create("a", agent="asker")).send('!ask_user {"question": "Which?"}')
    await (await sessions.create("b", agent="claim")).send("5")
    async with client("chat") as chat:
        mine, staffs = await chat.sessions.get("a"), await chat.sessions.get("b")
        for each in (mine, staffs):
            await waiting(each, "question")
        await mine.answer((await mine.questions())[0].id, "That one")
        with pytest.raises(g.Forbidden):
            await staffs.answer((await staffs.questions())[0].id, True)
        assert [each.session_id for each in await chat.sessions.questions()] == ["b"]


async def test_a_token_for_one_session_answers_its_sub_agents_under_its_own_name(runtime, client):
    sessions = runtime.tenant("acme").sessions
    for id in ("other", "s"):
        await (await sessions.create(id, agent="manager")).send("5")
        await waiting(await sessions.get(id), "question")
    [foreign] = await (await sessions.get("other")).questions()
    async with client("approve", session="s", subject="sam") as staff:
        session = await staff.sessions.get("s")
        [question] = await staff.sessions.questions()
        with pytest.raises(g.Forbidden, match="sam"):
            await session.answer(question.id, True, by="the boss")
        with pytest.raises(g.SessionNotFound):
            await g.client.session.handle(staff._caller, foreign.session_id).questions()
        await session.answer(question.id, True)
        await waiting(session, "approval")
        [approval] = await staff.sessions.approvals()
        child = g.client.session.handle(staff._caller, approval.session_id)
        with pytest.raises(g.SessionNotFound):
            await child.messages()
        await child.approve(approval.call_id)
    async with aclosing((await sessions.get(child.id)).events()) as events:
        seen = await until(events, "approval.resolved")
    assert [each.data.by for each in seen if each.topic.endswith(".resolved")] == ["sam", "sam"]


async def test_a_token_lists_and_counts_only_the_approvals_within_its_reach(runtime, client):
    for tenant, id in (("acme", "s"), ("acme", "other"), ("globex", "s")):
        await asking(await runtime.tenant(tenant).sessions.create(id))
    async with client("read") as reader:
        assert [each.session_id for each in await reader.sessions.approvals()] == ["s", "other"]
        assert await reader.sessions.count_approvals(tenant="acme") == 2
        assert await reader.sessions.count_approvals(tenant="globex") == 0
        assert await reader.sessions.approvals(tenant="globex") == []
    async with client("read", session="s") as reader:
        assert await reader.sessions.count_approvals(tool="refund") == 1
        assert await reader.sessions.approvals(tool="pay") == []
        with pytest.raises(g.SessionNotFound):
            await reader.sessions.count_approvals(session="other")


async def test_weak_roles_get_the_conversation_and_not_its_workings(runtime, url, token):
    session = await runtime.tenant("acme").sessions.create("s", agent="guest")
    await (await session.send("hi")).result()
    await session.update(agent="leaky")
    await session.add_message("system", "PRIVATE instructions")
    await session.signal("paid", "PRIVATE")
    options = g.TurnOptions(sampling=g.Sampling(extra={"user": "PRIVATE"}))
    await (await session.send("hi", options=options)).result()
    await (failed := await session.send("fail")).result()
    paths = [
        *("messages", "export", "export?format=markdown", f"turns/{failed.id}/result"),
        *(f"events?through={(await session.info()).seq}", f"turns/{failed.id}/events"),
    ]

    async def read(token):
        async with aiohttp.ClientSession(url, headers={"Authorization": f"Bearer {token}"}) as http:
            return [await (await http.get(f"/v1/sessions/s/{path}")).text() for path in paths]

    weak, admins = await read(await token("approve")), await read(await token("admin"))
    assert all("Hello" in text for text in weak[:3]) and "model_error" in weak[3]
    assert not any("PRIVATE" in text or "history.saved" in text for text in weak)
    assert "PRIVATE instructions" in admins[0] and "history.saved" in admins[1]
    assert not any("provider words" in text for text in admins)
    assert "provider words" in (await failed.result()).error


async def test_the_bus_shows_a_reader_only_its_tenants_conversation(runtime, url, token):
    headers = {"Authorization": f"Bearer {await token('read')}"}
    async with aiohttp.request("GET", f"{url}/v1/events", headers=headers) as reply:
        await runtime.tenant("globex").sessions.create("theirs")
        await runtime.sessions.create("the operator's")
        session = await runtime.tenant("acme").sessions.create("s")
        await session.add_message("system", "PRIVATE")
        await session.archive()
        events = frames(reply)
        seen = [(await anext(events))["data"] for _ in range(2)]
    assert [(each["session_id"], each["seq"]) for each in seen] == [("s", 1), ("s", 3)]


async def test_a_kept_reply_is_never_given_to_another_tenant(url, token):
    made = []
    for tenant in ("acme", "globex", "acme"):
        headers = {
            "Authorization": f"Bearer {await token('admin', tenant)}",
            "Idempotency-Key": "k",
        }
        async with aiohttp.request("POST", f"{url}/v1/sessions", headers=headers) as reply:
            made.append(await reply.json())
    assert made[0] == made[2] and made[1]["tenant"] == "globex"


async def test_a_stores_failure_tells_a_tenant_no_details(runtime, client, monkeypatch):
    async def fail(*_):
        raise g.JournalError("cannot read /srv/PRIVATE")

    async with client("admin") as admin:
        assert {agent.model for agent in await admin.agents()} == {""}
        monkeypatch.setattr(runtime.journal, "entries", fail)
        with pytest.raises(g.JournalError, match="withheld"):
            await admin.sessions.list()


@pytest.mark.parametrize(
    ("quota", "seconds"), [(g.Quota(turns_per_minute=0), 60), (g.Quota(tokens=0, per="ever"), None)]
)
async def test_a_spent_quota_is_429_with_retry_after(runtime, url, token, quota, seconds):
    await runtime.tenant("acme").sessions.create("s")
    await runtime.tenant("acme").set_quota(quota)
    request = {"headers": {"Authorization": f"Bearer {await token('chat')}"}, "json": {"text": "a"}}
    async with aiohttp.request("POST", f"{url}/v1/sessions/s/turns", **request) as reply:
        assert (reply.status, reply.headers["Retry-After"]) == (429, str(seconds or 3600))
        assert json.loads(await reply.text()).get("retry_after") == seconds
