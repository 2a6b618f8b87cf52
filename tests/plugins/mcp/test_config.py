import json
import pickle
import sys
from pathlib import Path

import pytest

from greenroom import InvalidArgument, PluginError
from greenroom.plugins.mcp import Mcp
from greenroom.plugins.mcp.config import OAuth, Program, Remote, read_entry, read_file
from tests.plugins.mcp.hosting import hosting, scripted

SERVERS = {"files": {"command": "serve", "args": ["a//b", "/* é */", ",]"]}}
WORKSPACE = Path("/project")
URL = "http://127.0.0.1:1/mcp"


def place(**entry):
    return read_entry("s", entry, WORKSPACE).place


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "document",
    [
        {"mcpServers": SERVERS, "theme": {"dark": True}},
        {"inputs": [], "servers": SERVERS},
        {"mcp": {"servers": SERVERS}},
        {"$schema": "schema.json", **SERVERS},
    ],
)
def test_every_layout_and_encoding_reads_the_same(tmp_path, document, encoding):
    text = json.dumps(document, indent=2, ensure_ascii=False)
    text = '// "Ours\n' + text.removesuffix("}") + ", /* the\nend */ }"
    (tmp_path / "mcp.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_file(tmp_path / "mcp.json") == SERVERS


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b'/* one\ntwo */ {\n"a" 1}', "mcp.json, line 3: it is not JSON"),
        (b"[]", "mcp.json lists no MCP servers"),
        (b'{"mcpservers": {"a": {"command": "a"}}}', "mcp.json lists no MCP servers"),
        (b'{"\xe9": 1}', "mcp.json is not UTF-8"),
        (None, "mcp.json: No such file"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, content, reason):
    if content:
        (tmp_path / "mcp.json").write_bytes(content)
    with pytest.raises(PluginError, match=reason):
        Mcp.from_file(tmp_path / "mcp.json")


def test_variables_are_filled_in_once(monkeypatch):
    monkeypatch.setenv("SET", "${EMPTY}")
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.delenv("UNSET", raising=False)
    given = "${SET} ${env:SET} ${SET:-x} ${UNSET:-x} ${EMPTY:-x} <${EMPTY}${UNSET:-}> $SET"
    filled = "${EMPTY} ${EMPTY} ${EMPTY} x x <> $SET"

    assert place(
        command="${workspaceFolder}/run", args=[given, 8], env={"A": given, "B": True}, cwd="sub"
    ) == Program(["/project/run", filled, "8"], {"A": filled, "B": "true"}, WORKSPACE / "sub")
    assert place(serverUrl="http://127.0.0.1:${UNSET:-1}", headers={"A": given}) == Remote(
        "http://127.0.0.1:1", {"A": filled}, sse=None, oauth=OAuth()
    )


def test_a_command_may_be_a_line_a_list_or_a_path_with_spaces(tmp_path):
    (spaced := tmp_path / "my server").touch()
    assert place(command="npx -y 'a b'").command == ["npx", "-y", "a b"]
    assert place(command=["npx", "-y"], env=None).command == ["npx", "-y"]
    assert place(command=spaced).command == [str(spaced)]


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({"command": "a", "args": ["${NOT_SET_ANYWHERE}"]}, "NOT_SET_ANYWHERE is not set"),
        ({"command": "a", "env": {"A": "${input:key}"}}, "nobody can be asked"),
        ({"command": "a", "args": "-y"}, "args"),
        ({"command": "a", "envFile": ".env"}, "envFile"),
        ({"command": "a 'b"}, "cannot be split"),
        ({"url": "ws://127.0.0.1"}, "http://"),
        ("npx", "not an object"),
        ({"command": "a", "disabledTools": "erase"}, '"disabledTools" is not a list'),
        ({"url": URL, "oauth": {"clientId": "a", "clientSecret": "b"}}, "issuer"),
        ({"url": URL, "oauth": {"grantType": "client_credentials"}}, "clientSecret"),
        ({"url": URL, "oauth": {"grantType": "password"}}, "grantType"),
        ({"url": URL, "oauth": {"callbackPort": 70000}}, "callbackPort"),
    ],
)
def test_a_bad_entry_says_what_is_wrong(entry, reason):
    with pytest.raises(PluginError, match=reason):
        read_entry("s", entry, WORKSPACE)


async def test_only_named_files_are_read_and_the_later_one_wins(tmp_path):
    files = {
        "first.json": {"a": scripted("first"), "off": scripted(disabled=True)},
        "second.json": {"a": scripted("second")},
        "mcp.json": {"unnamed": scripted()},
    }
    for name, servers in files.items():
        (tmp_path / name).write_text(json.dumps({"mcpServers": servers}))

    plugin = Mcp.from_file(tmp_path / "first.json", tmp_path / "second.json")
    async with hosting(plugin, tmp_path) as host:
        assert {name.partition("__")[0] for name in host.tools} == {"a"}
        assert (await host.value("a__about"))["args"] == ["second"]
        assert plugin.problems == {}


def test_without_the_mcp_package_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(PluginError, match="mcp extra"):
        Mcp({})


@pytest.mark.parametrize(
    "options",
    [{"servers": "mcp.json"}, {"approval": "never"}, {"timeout": 0}, {"question_timeout": 0}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(InvalidArgument):
        Mcp(**{"servers": {}, **options})


@pytest.mark.parametrize(
    ("lists", "offered"),
    [
        ({"disabledTools": ["erase"]}, "read write"),
        ({"excludeTools": ["erase"], "disabled_tools": ["w*"]}, "read"),
        ({"includeTools": ["read", "erase"], "excludeTools": ["erase"]}, "read"),
        ({"allowedTools": ["read", "write"], "enabled_tools": ["write", "erase"]}, "write"),
        ({"includeTools": []}, ""),
        ({"tools": ["*"], "disabledTools": []}, "read write erase"),
    ],
)
def test_a_tool_must_pass_every_list_of_its_entry(lists, offered):
    server = read_entry("s", {"command": "a", **lists}, WORKSPACE)
    assert [*filter(server.filter.offers, ["read", "write", "erase"])] == offered.split()
    assert server.ignored == []
    assert bool([*server.filter.misses(["read", "write", "erase"])]) == (not offered)


@pytest.mark.parametrize(
    ("entry", "ignored"),
    [
        ({"command": "a", "description": "b", "autoApprove": [], "type": "stdio"}, []),
        ({"command": "a", "sandboxEnabled": True, "trust": False}, ["sandboxEnabled", "trust"]),
        ({"command": "a", "headers": {"A": "b"}, "tools": {"a": {}}}, ["headers", "tools"]),
        ({"url": URL, "timeout": 5, "env": {"A": "b"}}, ["timeout", "env"]),
        ({"url": URL, "oauth": {"scope": "a b", "tokenUrl": URL}}, ["oauth.tokenUrl"]),
        ({"url": URL, "oauth": {"scopes": ["a"]}, "headers": {"authorization": "b"}}, ["oauth"]),
        ({"url": URL, "oauth": False}, []),
    ],
)
def test_every_key_that_has_no_effect_is_named(entry, ignored):
    assert read_entry("s", entry, WORKSPACE).ignored == ignored


@pytest.mark.parametrize(
    "beside",
    [{"mcp": {"excluded": ["b"]}}, {"mcp": {"allowed": ["a"]}}, {"disabledMcpServers": ["b"]}],
)
def test_a_list_beside_the_servers_turns_one_off(tmp_path, beside):
    servers = {"a": {"command": "a"}, "b": {"command": "b"}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers, **beside}))
    entries = read_file(tmp_path / "mcp.json")
    assert [name for name in entries if read_entry(name, entries[name], WORKSPACE)] == ["a"]


def test_a_plugin_can_be_sent_to_a_shard():
    plugin = pickle.loads(pickle.dumps(Mcp({"a": scripted()})))
    assert [toolset.plugin for toolset in plugin.provides()] == [plugin]
