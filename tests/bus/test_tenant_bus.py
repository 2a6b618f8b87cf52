import asyncio

import pytest

from greenroom import Agent, Runtime, blocking
from greenroom.actors.values.showing import shown
from greenroom.bus import Event, utc_now
from greenroom.kernel import Restarted
from tests.bus.tenant_promises import *  # noqa: F403
from tests.plugins.postgres.conftest import server, url  # noqa: F401


@pytest.fixture(params=["folder", pytest.param("postgres", marks=pytest.mark.slow)])
async def runtime(request, tmp_path):
    store = tmp_path / "store" if request.param == "folder" else request.getfixturevalue("url")
    async with Runtime(store, agents=[Agent(model="offline")], workspace=tmp_path) as runtime:
        yield runtime


async def test_a_tenant_has_blocking_calls(runtime):
    def work(acme):
        with acme.bus.subscribe("turn.finished") as events:
            acme.sessions.create("s").send("hello").result()
            return next(events).session_id, acme.bus.named()

    assert await asyncio.to_thread(work, blocking(runtime.tenant("acme"))) == ("s", [])
    acme = await asyncio.to_thread(blocking(runtime).tenant, "acme")
    await asyncio.to_thread(acme.delete)
    assert await runtime.sessions.list() == []


def test_a_restart_names_the_session_by_the_tenants_id():
    data = Restarted("acme$$:s", 1, None)
    assert shown(Event(data.topic, "acme$$:s", None, None, utc_now(), data)).data.name == "s"
