"""Tenants through front ends, with the ledger and the sessions on different shards."""

import asyncio
from functools import partial
from itertools import count

import pytest

from greenroom import Agent, Plugin, Quota, QuotaExceeded, RuntimeStopped, Usage, tool
from greenroom.actors.values.ids import ledger_id
from greenroom.kernel.journal import partition_of
from greenroom.plugins.tools import Memory
from greenroom.testing import FunctionModel
from tests.bus.tenant_promises import *  # noqa: F403
from tests.host.shards.cast import said
from tests.scripting import until, waiting

EACH = Usage(100, 10, 0.5)


class Office(Plugin):
    name = "office"

    def provides(self):
        @tool
        async def erase(tenant: str) -> None:
            """Delete a tenant from inside a shard."""
            await self._runtime.tenant(tenant).delete()

        @tool
        async def stay() -> None:
            """Never return."""
            await asyncio.Event().wait()

        return [erase, stay]

    async def start(self, runtime):
        self._runtime = runtime


def setup(folder):
    paid = Agent(model=FunctionModel(lambda messages: "done", usage=EACH))
    keeper = Agent(name="keeper", model="offline", tools=["*"])
    plugins = [Memory(shared=["team"]), Office()]
    return {"agents": [paid, keeper], "plugins": plugins, "workspace": folder}


@pytest.fixture
def paid_front(front, tmp_path):
    return partial(front, setup=partial(setup, tmp_path), drain_seconds=0.5)


@pytest.fixture
async def runtime(paid_front):
    async with paid_front() as runtime:
        yield runtime


def away_from_ledger(tenant, stem="s"):
    home = partition_of(ledger_id(tenant)) % 2
    return next(f"{stem}{n}" for n in count() if partition_of(f"{tenant}$$:{stem}{n}") % 2 != home)


async def test_a_quota_usage_and_a_delete_hold_for_every_front_end(runtime, paid_front):
    async with paid_front() as other:
        acme, same, globex = runtime.tenant("acme"), other.tenant("acme"), other.tenant("globex")
        await acme.set_quota(Quota(cost=1.0, turns_at_once=1))
        session = await same.sessions.create(away_from_ledger("acme"))
        for each in (session, session, await globex.sessions.create(session.id)):
            await said(each, "go")
        with pytest.raises(QuotaExceeded) as refusal:
            await session.send("more")
        assert refusal.value.retry_after > 0
        assert await acme.usage() == await same.usage() == EACH + EACH

        await acme.sessions.create(incognito=True)
        async with same.bus.subscribe("job.*", name="jobs") as elsewhere:
            await acme.delete()
            with pytest.raises(RuntimeStopped):
                await anext(elsewhere)
        assert (await same.quota(), await same.usage()) == (Quota(), Usage())
        assert await same.sessions.list() == [] == await other.bus.named()
        assert await other.journal.load_cursor("acme$$:jobs") is None

        await said(await same.sessions.create(session.id), "again")
        assert await acme.usage() == await globex.usage() == EACH


async def test_shared_memory_stays_within_a_tenant(runtime):
    acme, globex = runtime.tenant("acme"), runtime.tenant("globex")
    session = await acme.sessions.create(away_from_ledger("acme"), agent="keeper")
    await said(session, '!memory {"action": "set", "namespace": "team", "key": "k", "value": "v"}')
    spaces = [await each.sessions.shared("team") for each in (acme, globex, runtime)]
    assert [len(await space.memories()) for space in spaces] == [1, 0, 0]


async def test_a_raised_quota_starts_turns_that_wait_on_another_shard(runtime):
    acme = runtime.tenant("acme")
    await acme.set_quota(Quota(turns_at_once=1))
    first, second = [
        await acme.sessions.create(away_from_ledger("acme", stem), agent="keeper") for stem in "ab"
    ]
    await until(await first.send("!stay {}"), "tool.started")
    turn = await second.send("hello")
    await waiting(second, "quota")
    await acme.set_quota(Quota(turns_at_once=2))
    assert (await turn.result(20)).status == "completed"


async def test_a_delete_from_inside_a_shard_drops_subscriptions_on_all(runtime):
    async with runtime.tenant("acme").bus.subscribe("job.*", name="jobs") as jobs:
        await said(await runtime.sessions.create(agent="keeper"), '!erase {"tenant": "acme"}')
        with pytest.raises(RuntimeStopped):
            await anext(jobs)
    assert await runtime.journal.load_cursor("acme$$:jobs") is None
