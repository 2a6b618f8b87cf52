"""Against the `mcp` package's own server, on loopback, in old and new versions of the protocol."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from mcp.server.mcpserver import Context, MCPServer
from starlette.responses import Response

from tests.plugins.mcp.hosting import hosting, serving, until

TOKEN = "Bearer made-up-token"


class Site:
    """A server behind a gate that checks a token, and can answer calls with a `status`."""

    def __init__(self, kind):
        self.kind = kind
        self.port = 0
        self.status = None
        self.sums = 0

    @property
    def entry(self):
        path = "sse" if self.kind == "sse" else "mcp"
        url = f"http://127.0.0.1:{self.port}/{path}"
        return {"type": self.kind, "url": url, "headers": {"Authorization": TOKEN}}

    def app(self):
        server = MCPServer("site", log_level="CRITICAL")

        @server.tool()
        async def add(a: int, b: int) -> int:
            self.sums += 1
            return a + b

        @server.tool()
        async def wait(context: Context) -> None:
            await context.report_progress(1)
            await asyncio.Event().wait()

        @server.tool()
        async def grow(context: Context) -> None:
            server.add_tool(lambda: "grown", name="grown")
            await context.notify_tools_changed()

        inner = server.sse_app() if self.kind == "sse" else server.streamable_http_app()

        async def gate(scope, receive, send):
            headers = dict(scope.get("headers", ()))
            if scope["type"] == "lifespan":
                app = inner
            elif headers.get(b"authorization") != TOKEN.encode():
                app = Response(status_code=401)
            elif self.kind == "old" and headers.get(b"mcp-method") == b"server/discover":
                app = Response(status_code=400)
            else:
                app = Response(status_code=self.status) if self.status else inner
            await app(scope, receive, send)

        return gate

    @asynccontextmanager
    async def up(self):
        async with serving(lambda _: self.app(), self.port) as self.port:
            yield


@pytest.mark.parametrize("kind", ["http", pytest.param("old", marks=pytest.mark.slow), "sse"])
async def test_a_call_that_a_crash_cuts_off_is_unknown_and_the_server_is_found_again(kind):
    site = Site(kind)
    first_life = site.up()
    await first_life.__aenter__()
    async with hosting({"web": site.entry}) as host:
        assert await host.value("web__add", a=1, b=2) == 3
        pending = await host.under_way("web__wait")

        await first_life.__aexit__(None, None, None)

        assert (await host.answer(*pending)).result.outcome == "unknown"
        async with site.up():
            assert await host.value("web__add", a=2, b=2) == 4


async def test_a_call_in_a_session_that_the_server_has_forgotten_runs_once_in_a_new_one():
    site = Site("old")
    first_life = site.up()
    await first_life.__aenter__()
    async with hosting({"web": site.entry}) as host:
        await first_life.__aexit__(None, None, None)
        async with site.up():
            assert await host.value("web__add", a=1, b=2) == 3
    assert site.sums == 1


@pytest.mark.parametrize("status", [504, 202, 200])
async def test_a_gateways_empty_reply_leaves_the_outcome_unknown(status):
    site = Site("http")
    async with site.up(), hosting({"web": site.entry}) as host:
        site.status = status
        assert (await host.call("web__add", a=1, b=2)).result.outcome == "unknown"


async def test_a_tool_that_a_new_server_adds_appears():
    site = Site("http")
    async with site.up(), hosting({"web": site.entry}) as host:
        await host.call("web__grow")
        await until(lambda: "web__grown" in host.tools)


async def test_a_server_that_comes_up_late_gets_its_tools():
    site = Site("http")
    async with site.up():
        pass
    async with hosting({"web": site.entry}, supervision=None) as host:
        assert "ConnectError" in host.plugin.problems["web"]
        async with site.up():
            await until(lambda: host.tools)
            assert await host.value("web__add", a=1, b=2) == 3


async def test_a_wrong_token_is_reported_by_status_and_never_logged(caplog):
    site = Site("http")
    async with site.up():
        entry = site.entry | {"headers": {"Authorization": "Bearer wrong-token"}}
        async with hosting({"web": entry}) as host:
            assert host.plugin.problems == {"web": "it answered with HTTP status 401"}
    assert "wrong-token" not in caplog.text


async def test_a_url_with_no_type_may_be_sse():
    site = Site("sse")
    async with site.up():
        entry = site.entry
        servers = {"any": entry | {"type": None}, "typed": entry | {"type": "http"}}
        servers["astray"] = entry | {"type": None, "url": f"{entry['url']}/nothing"}
        async with hosting(servers) as host:
            assert await host.value("any__add", a=1, b=2) == 3
            assert host.plugin.problems == {
                "typed": "it answered with HTTP status 405",
                "astray": "it answered with HTTP status 404",
            }


async def test_only_a_server_that_is_not_on_loopback_is_reached_through_the_proxy(monkeypatch):
    hosts = set()

    async def proxy(scope, receive, send):
        if scope["type"] == "http":
            hosts.add(dict(scope["headers"])[b"host"])
            await Response(status_code=502)(scope, receive, send)

    http, sse = Site("http"), Site("sse")
    async with http.up(), sse.up(), serving(lambda _: proxy) as port:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{port}")
        far = {"url": "http://far.invalid/mcp"}
        async with hosting({"http": http.entry, "sse": sse.entry, "far": far}) as host:
            assert host.plugin.problems == {"far": "it answered with HTTP status 502"}
    assert hosts == {b"far.invalid"}
