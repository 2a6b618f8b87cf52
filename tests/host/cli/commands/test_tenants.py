import asyncio
import json

import pytest

from greenroom import Agent, Runtime, Usage
from greenroom.testing import FunctionModel
from tests.host.cli.test_processes import serve


@pytest.fixture
def spent():
    async def spend():
        agent = Agent(model=FunctionModel(lambda _: "Hi.", usage=Usage(1200, 30, 0.25)))
        async with Runtime(".greenroom", agents=[agent]) as runtime:
            for name in ("acme", "globex"):
                await (await (await runtime.tenant(name).sessions.create()).send("hi")).result()

    asyncio.run(spend())


def owners(cli):
    return [
        each["tenant"] for each in json.loads(cli("sessions", "list", "--json").out)["sessions"]
    ]


def test_usage_is_shown_by_tenant_period_and_model(cli, refused, spent):
    _, model, total = cli("tenants", "usage", "acme", "--since", "2020-01-01").out.splitlines()
    assert model.split()[2:] == total.split()[2:] == ["1,200", "30", "$0.2500"]
    lines = cli("tenants", "usage", "acme", "globex", "--until", "2020-01-01", "--json").out
    assert [json.loads(each)["models"] for each in lines.splitlines()] == [{}, {}]
    assert "2030-01-31" in refused("tenants", "usage", "acme", "--since", "May", code=2)
    assert "no store" in refused("tenants", "usage", "acme", "--store", "misspelt")


def test_a_quota_keeps_the_limits_that_are_not_named(cli, refused):
    def limits(*arguments):
        shown = json.loads(cli("tenants", "quota", "acme", "--json", *arguments).out)
        return {name: value for name, value in shown.items() if value and name != "per"}

    limits("--cost", "5")
    assert limits("--tokens", "9") == limits() == {"cost": 5, "tokens": 9}
    assert "cost" in refused("tenants", "quota", "acme", "--cost", "nan")
    assert limits("--clear", "--tokens", "7") == {"tokens": 7}


def test_a_tenant_is_deleted_only_on_a_clear_yes(cli, refused, spent):
    assert "--yes" in refused("tenants", "delete", "acme")
    assert "Deleted" in cli("tenants", "delete", "acme", "--yes").out
    assert owners(cli) == ["globex"]


def test_a_mistyped_tenant_is_not_said_to_be_deleted(cli, spent):
    assert cli("tenants", "delete", "acmee", "--yes").out == "There is no tenant acmee.\n"
    assert json.loads(cli("tenants", "delete", "acmee", "--yes", "--json").out) == {"deleted": None}
    assert sorted(owners(cli)) == ["acme", "globex"]


@pytest.mark.slow
def test_a_token_from_the_command_works_in_other_commands(
    cli, refused, start, monkeypatch, offline, spent
):
    assert "--url" in refused("tokens", "create", "acme", "--role", "read")
    monkeypatch.setenv("GREENROOM_SIGNING_KEYS", f"{'a' * 32},{'b' * 32}")
    serve(start, monkeypatch, "--allow-origin", "https://app.test")
    assert "signing_keys" in refused("tokens", "rotate")
    token = cli("tokens", "create", "acme", "--role", "admin").out.strip()
    monkeypatch.setenv("GREENROOM_TOKEN", token)
    assert owners(cli) == ["acme"]
    assert "hello" in cli("run", "hello").out
    assert "$0.2500" in cli("tenants", "usage", "acme").out
    assert "operator" in refused("tenants", "quota", "acme", "--clear")
