"""Sessions, subscriptions and front ends that span shards."""

import asyncio
import json
import sys
import threading
from contextlib import aclosing

import pytest

import greenroom as g
from greenroom.shards import ShardUnavailable
from tests.bus.receivers import until_standing
from tests.host.client.cast import text_shown, until, until_shown
from tests.host.server.rig import TOKEN, served
from tests.host.shards.cast import eventually, id_on, lines_of, place_of, said


def call(name, **arguments):
    return f"!{name} {json.dumps(arguments)}"


async def test_a_session_lives_with_its_root_whatever_its_id(front):
    async with front() as first, front() as second:
        roots = [await first.sessions.create(id_on(shard)) for shard in (0, 1)]
        places = [await place_of(root) for root in roots]
        assert places[0] != places[1]
        name = id_on(1, "child")
        for root, place in zip(roots, places, strict=True):
            await first.sessions.create(name, parent=root.id)
            if root is roots[0]:
                child = await second.sessions.get(name)  # its note of the shard will go stale
            assert await place_of(child) == place
            with pytest.raises(g.SessionExists):
                await second.sessions.create(name)
            await first.sessions.delete(name)

        for name in "abcdef":
            racers = [
                host.sessions.create(name, parent=root.id)
                for host, root in zip((first, second), roots, strict=True)
            ]
            outcomes = await asyncio.gather(*racers, return_exceptions=True)
            [winner] = [n for n, each in enumerate(outcomes) if isinstance(each, g.Session)]
            assert isinstance(outcomes[1 - winner], g.SessionExists)
            for host in (first, second):
                assert await place_of(await host.sessions.get(name)) == places[winner]

        for root in roots:
            turn = await root.send(call("helper", task=call("refund", cents=5)))
            async with aclosing(turn.events()) as events:
                approval = (await until(events, "approval.requested"))[-1].data
            await (await second.sessions.get(approval.session_id)).approve(approval.call_id)
            assert "refunded 5" in (await turn.result()).text

        titled = await first.sessions.create(agent="titled")
        async with aclosing(titled.events()) as events:
            await titled.send("parcels")
            while not (await until(events, "session.updated"))[-1].data.title:
                pass
        assert await (await second.sessions.get(f"title-{titled.id}")).messages()


async def test_tools_reach_sessions_and_shared_memory_on_other_shards(front):
    async with front() as host:
        here, there = [await host.sessions.create(id_on(shard)) for shard in (0, 1)]
        for writer, reader in ((here, there), (there, here)):
            entry = {"key": writer.id, "namespace": "team"}
            await said(writer, call("memory", action="set", value="green", **entry))
            assert "green" in await said(reader, call("memory", action="get", **entry))
        pid, _ = await place_of(there)
        answer = await said(here, call("relay", to=there.id, text="!place {}"))
        assert "True" in answer and f"<{pid} " in answer
        await said(here, call("branch", id=id_on(1, "fork")))
        fork = await host.sessions.get(id_on(1, "fork"))
        assert ((await fork.info()).title, (await place_of(fork))[0]) == ("branched", pid)


async def test_incognito_sessions_are_reached_from_any_front_end_and_never_stored(front, url):
    async with front() as first, front() as second:
        root = await first.sessions.create(id_on(0), incognito=True)
        await first.sessions.create(id_on(1, "child"), parent=root.id)
        await said(child := await second.sessions.get(id_on(1, "child")), "secret")
        fork = await child.fork(id=id_on(1, "fork"))
        assert (await fork.messages())[0].text == "secret"
        assert [info.id for info in await second.sessions.list()] == [fork.id, root.id]
        with pytest.raises(g.SessionExists):
            await second.sessions.create(child.id)
        async with g.Runtime(url, read_only=True) as reader:
            assert await reader.journal.feed_after({}, 9) == []
        await second.sessions.delete(root.id)
        assert [info.id for info in await first.sessions.list()] == [fork.id]


async def test_subscriptions_and_deltas_cross_shards_and_front_ends(front, tmp_path):
    async with front() as first, front() as second:
        sessions = [await first.sessions.create(id_on(n), agent="halting") for n in (0, 1)]
        async with (
            second.bus.subscribe("job.*") as live,
            second.bus.subscribe("job.*", name="mail") as named,
        ):
            with pytest.raises(g.SubscriptionBusy):
                await first.bus.attach("**", print, name="mail")
            with pytest.raises(g.InvalidArgument):
                await first.bus.publish("job.odd", threading.Lock())
            for session in sessions:
                await session.record("job.done", session.id)
            await first.bus.publish("job.live", "published")
            names = {session.id for session in sessions}
            assert {(await anext(live)).data for _ in range(3)} == {*names, "published"}
            assert {(await anext(named)).data for _ in range(2)} == names
        for data in ("one", "two"):  # each consumer goes on where the last left off
            await sessions[0].record("note.made", data)
            notes = []
            attachment = await first.bus.attach("note.*", notes.append, name="mail")
            await eventually(notes.copy)
            await attachment.close(grace=1)
            assert [event.data for event in notes] == [data]
        await eventually(lambda: len(lines_of(tmp_path / "audit")) == 2)

        await sessions[1].send(str(tmp_path / "go"))
        async with (
            served(second) as address,
            g.connect(address, token=TOKEN) as client,
            aclosing((await client.sessions.get(sessions[1].id)).events()) as events,
        ):
            seen = await until_shown(events, "Hello, ")
            (tmp_path / "go").touch()
            assert text_shown(seen + await until(events, "turn.finished")) == "Hello, world"
        await eventually(lambda: first.awake == 2)
        assert [node.running for node in first.tree().children[:2]] == [True, True]
    assert sorted(lines_of(tmp_path / "audit")) == sorted(names)


async def test_the_count_of_shards_changes_across_a_restart(front, url, tmp_path):
    async with front(2) as host:
        async with front(2):
            pass
        for refused in (front(3), g.Runtime(url)):
            with pytest.raises(g.StoreLocked):
                await refused.start()
        await (await host.bus.attach("job.*", print, name="mail")).close()
        turns = {}
        for name in "abcdefgh":
            session = await host.sessions.create(name, agent="halting")
            await session.record("job.done", name)
            turns[name] = (await session.send(str(tmp_path / "go"))).id
        await eventually(lambda: len(lines_of(tmp_path / "audit")) == len(turns))
    (tmp_path / "go").touch()
    async with front(3) as host, host.bus.subscribe("job.*", name="mail") as mail:
        for name, turn_id in turns.items():
            turn = await (await host.sessions.get(name)).turn(turn_id)
            assert (await turn.result()).text == "Hello, world"
        assert [(await anext(mail)).data for _ in turns] == list(turns)
    assert sorted(lines_of(tmp_path / "audit")) == list(turns)
    async with g.Runtime(url):
        with pytest.raises(g.StoreLocked, match="shard"):
            await front().start()


async def test_shards_that_cannot_be_placed_say_so(front):
    with pytest.raises(ShardUnavailable, match="free CPU"):
        await front(1, patience=2, actor_options={"num_cpus": 99}).start()
    async with front(1) as host:
        assert await said(await host.sessions.create(), "hi")


async def test_the_command_line_serves_shards(cluster, url, monkeypatch):
    monkeypatch.setenv("GREENROOM_TOKEN", TOKEN)
    command = f"serve --store {url} --ray {cluster.address} --shards 2 --model offline --port 0"
    serving = await asyncio.create_subprocess_exec(
        sys.executable,
        *("-c", "from greenroom.cli import main; main()", *command.split()),
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        address = (await serving.stdout.readline()).split()[-1].decode()
        async with g.connect(address) as client:
            for shard in (0, 1):
                assert "hello" in await said(await client.sessions.create(id_on(shard)), "hello")
    finally:
        serving.terminate()
        await serving.communicate()
    async with g.Runtime(url) as runtime:
        assert len(await runtime.sessions.list()) == 2


async def test_a_plugin_s_parked_events_outlast_a_new_count_of_shards(front, tmp_path):
    names = [id_on(0), id_on(1)]
    async with front(2) as host:
        for name in names:
            await (await host.sessions.create(name)).record("parcel.sent", name)
        await until_standing(host, (0, 0, 2), "picky")
    (tmp_path / "address").touch()
    async with front(3) as host:
        assert [event.data for event in await host.bus.parked("picky")] == names
        assert await host.bus.retry("picky") == 2
        await until_standing(host, (0, 0, 0), "picky")
    assert sorted(lines_of(tmp_path / "delivered")) == sorted(names)
