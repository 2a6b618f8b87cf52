"""Users' actors have one instance for each key, whichever shard or front end calls them."""

import asyncio
import os
import signal
from contextlib import aclosing, suppress
from itertools import count

import pykka
import pytest
from msgspec import Struct

import greenroom as g
from greenroom.actors.values.ids import actor_id
from greenroom.kernel.journal import partition_of
from greenroom.shards import ShardUnavailable
from tests.actors.handles.test_overview import Flaky
from tests.actors.tools.shopping import Cart, Shelf, call
from tests.host.client.cast import until
from tests.host.shards.cast import eventually, id_on


@g.tool_actor(scope="runtime")
class Turnstile(pykka.ThreadingActor):
    def __init__(self, first):
        super().__init__()
        self.numbers = count(first)

    @g.tool
    def admit(self) -> int:
        return next(self.numbers)


def setup():
    stock = g.Agent(name="stock", model="offline", tools=[Shelf, g.actor_tools(Turnstile, 10)])
    return {"agents": [g.Agent(model="offline", tools=[Cart]), stock], "drain_seconds": 0.5}


def key_on(shard):
    keys = map(str, count())
    return next(key for key in keys if partition_of(actor_id("Shelf", key)) % 2 == shard)


async def test_a_front_end_is_told_which_actors_have_failed_on_its_shards(front):
    def failures():
        return [(f.name, f.error) for node in shards.tree().children for f in node.failures]

    async with front(setup=None, agents=[g.Agent(model="offline", tools=[Flaky])]) as shards:
        await call(await shards.sessions.create("s"), "look")
        await eventually(failures)
        assert failures() == [("Flaky", "ConnectionError")]


async def test_a_key_has_one_instance_among_all_shards_and_front_ends(front):
    async with front(setup=setup) as first, front(setup=setup) as second:
        keys = [key_on(0), key_on(1)]
        for key in keys:
            shelves = [host.actor(Shelf, key) for host in (first, second)]
            await asyncio.gather(*(shelves[n % 2].add(str(n)) for n in range(10)))
            assert sorted(await shelves[0].show()) == list("0123456789")
            with pytest.raises(ValueError, match="no bombs"):
                await shelves[1].add("bomb")
        processes = {await first.actor(Shelf, key).process() for key in keys}
        assert len(processes - {os.getpid()}) == 2
        with pytest.raises(g.Deadlock):
            await first.actor(Shelf, keys[0]).relay(keys[1], keys[0])
        await eventually(lambda: all(f"Shelf/{key}" in repr(first.tree()) for key in keys))
        assert await second.delete_actor(Shelf, keys[1])
        assert await first.actor(Shelf, keys[1]).show() == []

        answers = []
        for shard in (0, 1):
            name = id_on(shard, "stock")
            session = await first.sessions.create(name, agent="stock", metadata={"n": shard})
            answers += [await call(session, "add", item=name), await call(session, "admit")]
            async with aclosing(session.events()) as events:
                await until(events, "turn.finished")
                who, _, process = (await call(session, "whoami")).rpartition(" ")
                assert (await until(events, "tool.progress"))[-1].data.text == "looking"
            assert (who, int(process)) == (
                f"{name} {{'n': {shard}}}",
                await first.actor(Shelf).process(),
            )
        assert answers[1:] == ["10", f"{id_on(0, 'stock')} {id_on(1, 'stock')}", "11"]

        for shard in (0, 1):
            session = await first.sessions.create(id_on(shard))
            await call(session, "add", item="tea")
            assert await second.actor(Cart, session.id).add("jam") == "tea jam"


async def test_a_class_that_only_the_front_end_has_is_sent_to_its_shard(front):
    class Count(Struct):
        calls: int = 0

    class Counter(g.DurableActor):
        state: Count

        def bump(self):
            self.state.calls += 1
            return self.state

    async with front(setup=setup) as shards:
        assert [(await shards.actor(Counter).bump()).calls for _ in range(2)] == [1, 2]


async def test_a_killed_shard_loses_no_acknowledged_change_and_repeats_none(front):
    async def keep_adding():
        for number in map(str, count()):
            with suppress(ShardUnavailable):
                await shelf.add(number)
                acknowledged.append(number)

    async with front(setup=setup) as shards:
        shelf, acknowledged = shards.actor(Shelf, "k"), []
        process, adding = await shelf.process(), asyncio.create_task(keep_adding())
        await eventually(lambda: len(acknowledged) > 10)
        os.kill(process, signal.SIGKILL)
        before = len(acknowledged)
        await eventually(lambda: len(acknowledged) > before + 10)
        adding.cancel()
        items = await shelf.show()
        assert await shelf.process() != process
        assert set(items) >= set(acknowledged) and len(items) == len(set(items))


async def test_a_tenants_actors_are_its_own_and_are_deleted_with_it(front):
    async with front(setup=setup) as first, front(setup=setup) as second:
        for name in ("acme", "globex"):
            for key in map(str, range(4)):
                await first.tenant(name).actor(Shelf, key).add(name)
                assert await second.tenant(name).actor(Shelf, key).show() == [name]
            session = await first.tenant(name).sessions.create("same", agent="stock")
            assert (await call(session, "whoami")).startswith("same ")
        await second.tenant("acme").delete()
        for key in map(str, range(4)):
            assert await first.tenant("acme").actor(Shelf, key).show() == []
            assert await first.tenant("globex").actor(Shelf, key).show() == ["globex"]
