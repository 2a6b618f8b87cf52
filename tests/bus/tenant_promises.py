"""What a tenant's bus promises on any store. A module that imports these gives `runtime`."""

import asyncio
import inspect

import pytest

from greenroom import InvalidArgument, RuntimeStopped, SubscriptionBusy
from greenroom.bus import Bus
from tests.scripting import say

RUNTIMES_OWN = {"check_own_topic", "emit", "show", "watch", "subscriptions", "stop"}


def calls_of(kind):
    members = inspect.getmembers(kind, inspect.isfunction)
    found = {name: inspect.signature(call).parameters for name, call in members if name[0] != "_"}
    return {name: [(p.name, p.kind, p.default) for p in ps.values()] for name, ps in found.items()}


async def read_through(subscription, topic):
    events = [await anext(subscription)]
    while events[-1].topic != topic:
        events.append(await anext(subscription))
    return events


async def park_one(tenant, name):
    def refuse(event):
        failed.set()
        raise ValueError

    failed = asyncio.Event()
    attachment = await tenant.bus.attach("job.*", refuse, name=name, max_attempts=1)
    await (await tenant.sessions.get_or_create("s")).record("job.done", tenant.name)
    await failed.wait()
    await attachment.close(5)


async def test_no_call_of_the_bus_reaches_another_tenant(runtime):
    acme, globex = runtime.tenant("acme"), runtime.tenant("globex")
    await park_one(acme, "jobs")
    async with runtime.bus.subscribe("**", name="operators"):
        mine, names = globex.bus, ["jobs", "acme$$:jobs", "operators"]
    sessions = [await each.sessions.get_or_create("s") for each in (acme, runtime, globex)]

    async def everyone_records():
        for session, who in zip(sessions, ["acme", None, "globex"], strict=True):
            await session.record("note.made", who)

    async def subscribe():
        async with mine.subscribe("note.*") as live, mine.subscribe("note.*", name="n") as named:
            await everyone_records()
            events = [await anext(live), await anext(named)]
        assert {(e.tenant, e.session_id, e.data) for e in events} == {("globex", "s", "globex")}

    async def attach():
        heard = asyncio.Queue()
        attachment = await mine.attach("note.*", heard.put, name="a", start="beginning")
        assert (await heard.get()).data == "globex"
        await attachment.close()

    async def publish():
        async with (
            mine.subscribe("hello") as own,
            acme.bus.subscribe("hello") as theirs,
            runtime.bus.subscribe("hello") as operators,
        ):
            for number, bus in enumerate([runtime.bus, mine, acme.bus]):
                await bus.publish("hello", number)
            events = [await anext(each) for each in (own, theirs, operators, operators, operators)]
        assert [event.data for event in events] == [1, 2, 0, 1, 2]
        assert [event.tenant for event in events] == ["globex", "acme", None, "globex", "acme"]

    async def named():
        assert [info.name for info in await mine.named()] == ["a", "n"]

    async def knows_none(call):
        for name in names:
            with pytest.raises(InvalidArgument) as refusal:
                await call(name)
            assert str(refusal.value) == f"there is no subscription named {name!r}"

    async def drop():
        for name in names:
            await mine.drop(name)

    checks = {
        "subscribe": subscribe,
        "attach": attach,
        "publish": publish,
        "named": named,
        "parked": lambda: knows_none(mine.parked),
        "retry": lambda: knows_none(mine.retry),
        "discard": lambda: knows_none(mine.discard),
        "drop": drop,
    }
    shared = {name: call for name, call in calls_of(Bus).items() if name not in RUNTIMES_OWN}
    assert calls_of(type(mine)) == shared and checks.keys() == shared.keys()
    for check in checks.values():
        await check()
    listed = {info.name: info.parked for info in await runtime.bus.named()}
    assert (listed["acme$$:jobs"], listed["operators"]) == (1, 0)


async def test_two_tenants_use_one_name_and_each_judges_its_own_parked_events(runtime):
    acme, globex, name = runtime.tenant("acme"), runtime.tenant("globex"), "n" * 256
    await asyncio.gather(park_one(acme, name), park_one(globex, name))
    [parked] = await acme.bus.parked(name, session_id="s")
    assert (parked.tenant, parked.session_id, parked.data) == ("acme", "s", "acme")
    assert (parked.attempts, parked.error) == (1, "ValueError")
    assert await acme.bus.discard(name, session_id="globex$$:s") == 0
    assert await acme.bus.discard(name, session_id="s") == 1
    assert await globex.bus.retry(name, session_id="s") == 1
    async with globex.bus.subscribe("job.*", name=name) as again:
        assert (await anext(again)).data == "globex"
        with pytest.raises(SubscriptionBusy, match=f"subscription '{name}'"):
            await globex.bus.attach("**", print, name=name)
    with pytest.raises(InvalidArgument, match="tenant's subscription"):
        runtime.bus.subscribe("**", name="acme$$:n")


async def test_other_tenants_add_nothing_to_a_lag_or_a_buffer(runtime):
    acme, globex = runtime.tenant("acme"), runtime.tenant("globex")
    async with acme.bus.subscribe("job.* | session.*", name="jobs"):
        pass
    async with acme.bus.subscribe("job.*", buffer=2) as live:
        theirs = await globex.sessions.create("s")
        for _ in range(5):
            await theirs.record("job.done")
        await globex.sessions.delete("s")
        await (await acme.sessions.create("s")).record("job.done", "mine")
        assert ((await anext(live)).data, live.lag) == ("mine", 0)
    assert [info.lag for info in await acme.bus.named()] == [2]


async def test_a_tenant_follows_its_charges_and_is_shown_no_hidden_session(runtime):
    acme, globex = runtime.tenant("acme"), runtime.tenant("globex")
    async with acme.bus.subscribe("**") as live, acme.bus.subscribe("**", name="all") as named:
        await say(await globex.sessions.create("theirs"))
        await (await acme.sessions.shared("team")).remember("key", 1)
        await say(session := await acme.sessions.create("s"))
        for subscription in (live, named):
            events = []
            while not {"usage.charged", "turn.finished"} <= {event.topic for event in events}:
                events.append(await anext(subscription))
            assert {e.session_id for e in events if e.topic.startswith("session.")} == {"s"}
            assert {event.tenant for event in events} == {"acme"} and "$$:" not in repr(events)
            [charge] = [event.data for event in events if event.topic == "usage.charged"]
            assert charge.session == (await session.info()).hash
        await acme.delete()
        await acme.bus.publish("over")
        events = await read_through(live, "over")
    assert {event.session_id for event in events if event.topic == "session.deleted"} <= {"s"}


async def test_deleting_a_tenant_drops_its_subscriptions_even_those_in_use(runtime):
    acme, globex = runtime.tenant("acme"), runtime.tenant("globex")
    await asyncio.gather(park_one(acme, "idle"), park_one(globex, "idle"))
    attachment = await acme.bus.attach("**", lambda event: None, name="attached")
    async with acme.bus.subscribe("job.*", name="read", start="beginning") as reading:
        await anext(reading)
        await acme.delete()
        with pytest.raises(RuntimeStopped):
            await anext(reading)
    await attachment.close()
    assert await acme.bus.named() == [] and len(await globex.bus.parked("idle")) == 1
    for name in ("idle", "attached", "read"):
        assert await runtime.journal.load_cursor(f"acme$$:{name}") is None
