import asyncio
import stat
import time
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import aiohttp
import jwt
import pytest

import greenroom as g
from greenroom.server import Grant, create_app, gate, tokens
from tests.host.client.cast import agents
from tests.host.server.rig import AUTH, TOKEN, served, serving
from tests.postgres_server import MISSING, PostgresServer, programs

OLD, NEW = "o" * 64, "n" * 64


@pytest.fixture(params=["folder", pytest.param("postgres", marks=pytest.mark.slow)])
def store(request, tmp_path):
    if request.param == "folder":
        yield tmp_path / "store"
    elif not programs():
        pytest.skip(MISSING)
    else:
        with PostgresServer() as server:
            yield server.new_store()


@asynccontextmanager
async def operating(runtime, **options):
    async with served(runtime, **options) as url, g.connect(url, token=TOKEN) as operator:
        yield url, operator


async def status(url, token):
    headers = {"Authorization": f"Bearer {token}"}
    async with aiohttp.request("GET", f"{url}/v1/sessions", headers=headers) as reply:
        return reply.status


def signed(key=NEW, algorithm="HS256", **changes):
    claims = {"aud": "greenroom", "exp": time.time() + 60, "tenant": "acme", "role": "read"}
    return jwt.encode({k: v for k, v in (claims | changes).items() if v}, key, algorithm)


async def test_tokens_outlive_a_restart_and_one_rotation(store):
    async with g.Runtime(store, agents=agents()) as runtime, operating(runtime) as (_, operator):
        first = await asyncio.gather(*(operator.tenant("acme").token("read") for _ in range(3)))
    async with g.Runtime(store, agents=agents()) as runtime, operating(runtime) as (url, operator):
        await operator.rotate_key()
        assert [await status(url, each) for each in first] == [200] * 3
        second = await operator.tenant("acme").token("read")
        await operator.rotate_key()
        third = await operator.tenant("acme").token("read")
        assert [await status(url, each) for each in (first[0], second, third)] == [401, 200, 200]
        await operator.rotate_key(revoke=True)
        assert await status(url, third) == 401


async def test_servers_of_one_store_share_its_keys(store, monkeypatch):
    async with (
        g.Runtime(store, agents=agents()) as writer,
        g.Runtime(store, read_only=True) as reader,
        operating(writer) as (_, operator),
        served(reader) as other,
    ):
        for _ in range(2):
            await operator.rotate_key()
            assert await status(other, token := await operator.tenant("acme").token("read")) == 200
        await operator.rotate_key(revoke=True)
        monkeypatch.setattr(tokens, "_KEPT_SECONDS", 0)
        assert await status(other, token) == 401


async def test_the_key_is_in_a_private_file_and_in_no_event(runtime):
    async with operating(runtime) as (_, operator):
        await operator.tenant("acme").token("read")
    key = runtime.store_path / "state/signing-keys"
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    files = [each for each in runtime.store_path.rglob("*") if each.is_file()]
    assert [each for each in files if key.read_bytes() in each.read_bytes()] == [key]


async def test_a_rotation_whose_reply_was_lost_is_not_repeated(http):
    reply = await http.post("/v1/keys/rotate", headers={"Greenroom-Again": "1"})
    assert (reply.status, (await reply.json())["error"]) == (409, "ReplyLost")


async def test_set_keys_are_rotated_by_the_setting(runtime):
    async with operating(runtime, signing_keys=[OLD]) as (_, operator):
        token = await operator.tenant("acme").token("read")
        with pytest.raises(g.InvalidArgument, match="signing_keys"):
            await operator.rotate_key()
    for keys, expected in (([NEW, OLD], 200), ([NEW], 401), ([], 401)):
        async with served(runtime, signing_keys=keys) as url:
            assert await status(url, token) == expected


async def test_only_a_whole_and_current_token_of_our_key_is_taken(runtime):
    async with served(runtime, signing_keys=[NEW]) as url:
        assert await status(url, signed()) == 200
        for token in (
            *(signed(OLD), signed(None, "none"), signed(algorithm="HS512"), signed()[:-2]),
            *(signed(**{claim: None}) for claim in ("aud", "exp", "tenant", "role")),
            *(signed(aud="other"), signed(role="operator"), signed(tenant="a$$:b")),
            *(signed(exp=time.time() - 1), signed(exp=time.time() + 200_000), signed(exp=1e300)),
            *(signed(session=7), "a.b.c", "e30.e30.", "W10.e30.x"),
        ):
            assert await status(url, token) == 401, token


async def test_no_token_makes_a_stronger_one(runtime):
    async with operating(runtime) as (url, operator):
        admin = await operator.tenant("acme").token("admin", session="s", subject="sam", seconds=60)
        async with g.connect(url, token=admin) as client:
            for tenant, wanted, error in (
                ("globex", {}, g.TenantNotFound),
                ("acme", {"session": "other"}, g.SessionNotFound),
                ("acme", {"subject": "the boss"}, g.Forbidden),
                ("acme", {"seconds": 120}, g.Forbidden),
                ("acme", {"role": "operator"}, g.InvalidArgument),
                ("acme", {"seconds": 0}, g.InvalidArgument),
            ):
                with pytest.raises(error):
                    await client.tenant(tenant).token(**{"role": "read", "seconds": 5} | wanted)
            made = await client.tenant("acme").token("read", seconds=5)
    claims = jwt.decode(made, options={"verify_signature": False})
    assert (claims["session"], claims["sub"]) == ("s", "sam")


@pytest.mark.slow
async def test_a_stream_and_a_wait_end_when_their_token_expires_and_the_turn_goes_on(
    runtime, tmp_path
):
    session = await runtime.tenant("acme").sessions.create("s", agent="halting")
    turn = await session.send(str(tmp_path / "go"))

    async def read(events):
        return [event async for event in events]

    async with (
        served(runtime, signing_keys=[NEW]) as url,
        g.connect(url, token=signed(exp=int(time.time()) + 2)) as client,
    ):
        remote = await (await client.sessions.get("s")).turn(turn.id)
        waits = (read(remote.events()), remote.result())
        ends = await asyncio.gather(*waits, return_exceptions=True)
        assert [type(each) for each in ends] == [g.TokenExpired] * 2
        with pytest.raises(g.TokenExpired):
            await client.agents()
    (tmp_path / "go").touch()
    assert (await turn.result()).status == "completed"


async def test_a_route_that_ignores_expiry_is_cut_off(monkeypatch):
    async def endless(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await asyncio.Future()

    async def briefly(headers):
        return Grant("read", "acme", expires_at=datetime.now(UTC) + timedelta(seconds=0.2))

    monkeypatch.setattr(gate, "_LAST_FRAME_SECONDS", 0)
    app = gate.Gate(endless, TOKEN, (), None, tokens.Tokens((), None), (), briefly)
    async with serving(app) as url, aiohttp.request("GET", url) as reply:
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()


async def test_an_application_can_check_requests_itself(runtime):
    async def authenticate(headers):
        users = {"Bearer ana": Grant("chat", "acme", "ana"), "Bearer odd": True}
        if headers["authorization"] == "Bearer bug":
            raise KeyError("PRIVATE")
        return users.get(headers["authorization"])

    async with served(runtime, authenticate=authenticate) as url:
        async with g.connect(url, token="ana") as ana:
            await ana.sessions.create("ana")
        found = [await status(url, each) for each in ("eve", "bug", "odd", TOKEN)]
    assert found == [401, 500, 500, 200]
    assert [info.id for info in await runtime.tenant("acme").sessions.list()] == ["ana"]


async def test_another_issuers_token_goes_to_the_application_without_a_reading(
    runtime, monkeypatch
):
    async def authenticate(headers):
        return Grant("read", "acme")

    monkeypatch.setattr(runtime.journal.signing_keys, "read", None)
    async with served(runtime, authenticate=authenticate) as url:
        assert await status(url, jwt.encode({}, OLD, headers={"kid": "theirs"})) == 200


async def test_a_listed_origin_may_call_and_can_read_refusals(runtime):
    page = {"Origin": "https://app.test", "Sec-Fetch-Site": "cross-site"}
    wanted = "authorization,x-stainless-os,mcp-protocol-version"
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": wanted}
    async with (
        served(runtime, origins=["https://App.test:443/"]) as url,
        aiohttp.ClientSession(url) as http,
    ):
        replies = [
            await http.options("/v1/chat/completions", headers=page | asking),
            await http.get("/v1/sessions", headers=page),
            await http.get("/v1/sessions", headers=page | AUTH),
        ]
        other = await http.get("/v1/agents", headers=AUTH | {"Origin": "https://app.test.other"})
    assert [each.status for each in (*replies, other)] == [204, 401, 200, 403]
    assert replies[0].headers["Access-Control-Allow-Headers"] == wanted
    for each in replies:
        assert each.headers["Access-Control-Allow-Origin"] == "https://app.test"
        assert "Access-Control-Allow-Credentials" not in each.headers
    assert "Access-Control-Allow-Origin" not in other.headers


@pytest.mark.parametrize(
    "options",
    [
        *({"origins": [each]} for each in ("*", "null", "app.test", "https://app.test/page")),
        *({"signing_keys": each} for each in (["short"], NEW, [b"k" * 32])),
        {"origins": "https://app.test"},
        {"authenticate": "yes"},
    ],
)
def test_a_bad_setting_is_refused(options):
    with pytest.raises(g.InvalidArgument):
        create_app(g.Runtime(":memory:"), token=TOKEN, **options)
