import logging
import socket

import pytest

from greenroom import InvalidArgument, PluginError
from greenroom.plugins.mcp import Mcp
from tests.plugins.mcp.authorizing import SECRET, authority, browser
from tests.plugins.mcp.hosting import hosting, scripted, until


@pytest.mark.slow
async def test_a_server_says_that_it_needs_a_login_and_works_once_it_has_one(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.INFO, "mcp.server")
    tokens = tmp_path / "state/greenroom/mcp"
    async with authority() as site:
        servers = {"safe": site.entry, "other": scripted()}
        async with hosting(servers, store=tmp_path / "store") as host:
            needed = "it needs a login (HTTP status 401); run `greenroom mcp login safe`"
            assert host.plugin.problems == {"safe": needed}
            assert await host.value("other__a_b") == "a_b"
            assert not tokens.exists()

            await Mcp(servers).login("safe", open_url=browser)

            await until(lambda: "safe__who" in host.tools)
            assert (await host.call("safe__who")).text in site.clients
            site.access.clear()  # it has expired, and is refreshed
            assert (await host.call("safe__who")).result.outcome == "ok"
            assert (await host.call("safe__blurt")).text == "bad token ***"

            assert await host.plugin.logout("safe")
            assert not (site.refresh or await host.plugin.logout("safe"))
            for _ in range(2):
                refused = await host.call("safe__who")
                assert refused.result.outcome == "error" and "mcp login safe" in refused.text
                await until(lambda: host.plugin.problems)

    assert [each.stat().st_mode & 0o777 for each in (tokens, *tokens.iterdir())] == [0o700, 0o600]
    stored = b"".join(each.read_bytes() for each in tmp_path.glob("store/**/*") if each.is_file())
    assert len(site.issued) == 4 and b"bad token ***" in stored
    assert not [each for each in site.issued if each in caplog.text or each.encode() in stored]


@pytest.mark.slow
async def test_a_server_on_sse_has_a_login_too():
    async with authority(sse=True) as site:
        servers = {"safe": {"url": f"{site.issuer}/sse"}}
        await Mcp(servers).login("safe", open_url=browser)
        async with hosting(servers) as host:
            assert (await host.call("safe__who")).text in site.clients


@pytest.mark.slow
@pytest.mark.parametrize("secret", [None, SECRET])
async def test_a_client_that_is_registered_beforehand_logs_in_and_refreshes(secret):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    async with authority(registers=False) as site:
        with pytest.raises(PluginError, match="Register one there"):
            await Mcp({"safe": site.entry}).login("safe", open_url=browser)
        site.register("ours", f"http://localhost:{port}/callback", secret)
        oauth = {"clientId": "ours", "callbackPort": port}
        oauth |= {"clientSecret": secret, "issuer": site.issuer} if secret else {}
        servers = {"safe": site.entry | {"oauth": oauth}}

        await Mcp(servers).login("safe", open_url=browser)

        site.access.clear()
        async with hosting(servers) as host:
            assert (await host.call("safe__who")).text == "ours"


async def test_client_credentials_need_no_person_and_no_file(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ROBOT_SECRET", SECRET)
    async with authority() as site:
        site.register("robot", site.issuer, SECRET)
        oauth = {"grantType": "client_credentials", "issuer": site.issuer, "clientId": "robot"}
        servers = {
            name: site.entry | {"oauth": oauth | {"clientSecret": secret, "scopes": ["read"]}}
            for name, secret in [("good", "${ROBOT_SECRET}"), ("bad", "wrong-secret")]
        }
        async with hosting(servers) as host:
            site.access.clear()
            assert (await host.call("good__who")).text == "robot"
            assert "invalid_client" in host.plugin.problems["bad"]
    assert "wrong-secret" not in caplog.text and not (tmp_path / "state").exists()


@pytest.mark.slow
async def test_a_login_that_fails_says_why():
    async def nobody(url):
        pass

    async with authority() as site:
        keyed = site.entry | {"headers": {"Authorization": "Bearer a"}}
        plugin = Mcp({"safe": site.entry, "local": scripted(), "keyed": keyed})
        site.agrees = False
        with pytest.raises(PluginError, match=r"cannot log in to .* 'safe'.*access_denied"):
            await plugin.login("safe", open_url=browser)
        with pytest.raises(PluginError, match="Timed out"):
            await plugin.login("safe", open_url=nobody, timeout=0.01)
        for name in ("local", "keyed"):
            with pytest.raises(PluginError, match='only a server with a "url"'):
                await plugin.login(name)
        with pytest.raises(InvalidArgument, match="there are: safe, local, keyed"):
            await plugin.login("save")


@pytest.mark.slow
async def test_a_login_with_too_few_scopes_names_those_that_are_needed():
    async with authority() as site:
        servers = {"safe": site.entry | {"oauth": {"scopes": ["peek"]}}}
        await Mcp(servers).login("safe", open_url=browser)
        async with hosting(servers) as host:
            assert host.plugin.problems["safe"].startswith("it needs the scopes 'read'")


async def test_a_token_file_that_cannot_be_read_is_named(tmp_path):
    (file := tmp_path / "oauth.sqlite3").write_text("Not a database. " * 100)
    async with authority() as site, hosting({"safe": site.entry}, token_folder=tmp_path) as host:
        assert str(file) in host.plugin.problems["safe"]
