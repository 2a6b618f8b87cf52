"""Under load with a tool that has side effects: no input is lost, and no effect repeats."""

import asyncio
import json
import os
import signal
import sys
from collections import Counter
from contextlib import aclosing, asynccontextmanager, suppress
from itertools import count
from pathlib import Path

import pytest

from greenroom.shards import ShardUnavailable
from tests.host.client.cast import text_shown, until, until_shown
from tests.host.shards.cast import eventually, id_on, lines_of, place_of, said
from tests.host.shards.ray_nodes import add_node
from tests.scripting import waiting

SESSIONS = 16


@asynccontextmanager
async def load(host, folder):
    """Every session takes turns before, during and after the block. Then all is checked."""
    acknowledged, finished, stopping = {}, Counter(), False
    sessions = [await host.sessions.create(id_on(n % 2, f"load{n}-")) for n in range(SESSIONS)]

    async def converse(session):
        for number in count():
            if stopping:
                return
            label = f"{session.id}/{number}"
            turn = await session.send(f"!effect {json.dumps({'label': label})}")
            acknowledged[label] = turn.id
            assert (await turn.result()).status == "completed"
            finished[session.id] += 1

    async def progress():
        before = finished.copy()
        await eventually(lambda: all(finished[s.id] > before[s.id] + 1 for s in sessions))

    async with host.bus.subscribe("turn.finished", name="results") as results:
        async with asyncio.TaskGroup() as group:
            for session in sessions:
                group.create_task(converse(session))
            await progress()
            yield
            await progress()
            stopping = True
        heard = set()
        while not heard >= set(acknowledged.values()):
            heard.add((await anext(results)).turn_id)

    effects = Counter(lines_of(folder / "effects"))
    assert set(effects.values()) == {1}
    for session in sessions:
        messages = await session.messages()
        labels = [
            json.loads(m.text.partition(" ")[2])["label"] for m in messages if m.role == "user"
        ]
        assert labels == [f"{session.id}/{number}" for number in range(finished[session.id])]
        outcomes = [message.result.outcome for message in messages if message.role == "tool"]
        for label, outcome in zip(labels, outcomes, strict=True):
            assert outcome == "unknown" or (outcome, effects[label]) == ("ok", 1)


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.fixture
def doomed(cluster):
    """Finds a node by its id. A new one takes its place after the test, even one that fails."""
    nodes = []

    def find(node_id):
        nodes.append(next(node for node in cluster.worker_nodes if node.node_id == node_id))
        return nodes[-1]

    yield find
    for node in nodes:
        if node in cluster.worker_nodes:
            cluster.remove_node(node, allow_graceful=False)
        add_node(cluster)


async def test_a_shard_is_killed(front, tmp_path):
    async with front() as host:
        probe = await host.sessions.create(id_on(0))
        pid, _ = await place_of(probe)
        cut_off = await probe.send(f"!effect {json.dumps({'label': 'cut', 'gate': '/never'})}")
        halting = await host.sessions.create(id_on(0, "halting"), agent="halting")
        async with (
            host.bus.subscribe("job.*") as live,
            aclosing((await halting.send(str(tmp_path / "go"))).events()) as events,
        ):
            seen = await until_shown(events, "Hello, ")
            async with load(host, tmp_path):
                os.kill(pid, signal.SIGKILL)
            (tmp_path / "go").touch()
            assert text_shown(seen + await until(events, "turn.finished")) == "Hello, world"
            await probe.record("job.done")
            assert [(await anext(live)).topic for _ in range(2)] == ["bus.gap", "job.done"]
        assert "unknown" in (await cut_off.result()).text
        assert (await place_of(probe))[0] != pid


async def test_turns_resume_with_no_call_to_wake_them_and_calls_fail_clearly(front, url, tmp_path):
    async with front(1) as host, front(1, patience=0.3) as hasty:
        session = await host.sessions.create("s")
        pid, _ = await place_of(session)
        await session.send(f"!effect {json.dumps({'label': 'first', 'gate': '/never'})}")
        await session.send(f"!effect {json.dumps({'label': 'queued'})}")
        await eventually(lambda: lines_of(tmp_path / "effects"))
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(ShardUnavailable, match="shard 0"):
            await (await hasty.sessions.get("s")).add_message("user", "meanwhile")
        await eventually(lambda: lines_of(tmp_path / "effects") == ["first", "queued"])


async def test_a_call_whose_reply_dies_with_its_shard_acts_once(front, tmp_path):
    async def dying_at(topic, call):
        (order := tmp_path / f"die at {topic}").touch()
        try:
            return await call
        finally:
            assert not order.exists()

    async with front(1) as host:
        session = await dying_at("session.created", host.sessions.create("s"))
        turn = await dying_at("input.accepted", session.send("once"))
        await turn.result()
        with pytest.raises(ShardUnavailable, match="may or may not"):
            await dying_at("message.added", session.add_message("user", "not repeated"))
        said_by_user = [m.text for m in await session.messages() if m.role == "user"]
        assert said_by_user == ["once", "not repeated"]


async def test_an_idempotent_tool_that_dies_with_its_shard_runs_on_the_next(front, tmp_path):
    async with front(1) as host:
        session = await host.sessions.create()
        pid, _ = await place_of(session)
        (tmp_path / "die at place").touch()
        assert (await place_of(session))[0] != pid


async def test_a_shard_is_killed_while_workflows_wait(front, tmp_path):
    async with front(1) as host:
        pid, _ = await place_of(await host.sessions.create())
        managed = await host.sessions.create(agent="manager")
        collecting = await host.sessions.create(agent="collector")
        claim, collection = await managed.send("450"), await collecting.send("paid")
        await collecting.signal("paid", 1)
        question = await waiting(managed, "question")
        os.kill(pid, signal.SIGKILL)
        assert await waiting(managed, "question") == question
        await managed.answer(question.name, True)
        await managed.approve((await waiting(managed, "approval")).name)
        await waiting(managed, "signal")
        (order := tmp_path / "die at signal.received").touch()
        await collecting.signal("paid", 2)  # stored, and its reply dies with the shard
        assert not order.exists()
        await collecting.signal("paid", 0)
        await managed.signal("paid", {"number": 7})
        assert (await collection.result()).output == [1, 2]
        assert (await claim.result()).output == 7


async def test_a_node_is_removed(front, cluster, doomed, tmp_path):
    async with front() as host:
        probe = await host.sessions.create(id_on(0))
        _, node = await place_of(probe)
        async with load(host, tmp_path):
            await asyncio.to_thread(cluster.remove_node, doomed(node), False)
            while (await place_of(probe))[1] == node:
                pass


async def test_a_frozen_shard_thaws_after_its_replacement_has_started(front, doomed, tmp_path):
    async with front() as host:
        probe = await host.sessions.create(id_on(0))
        pid, node_id = await place_of(probe)
        node = doomed(node_id)
        raylet = node.all_processes["raylet"][0].process.pid
        async with load(host, tmp_path):
            for each in (pid, raylet):
                os.kill(each, signal.SIGSTOP)
            assert (await place_of(probe))[1] != node_id
            assert is_running(pid)
            os.kill(pid, signal.SIGCONT)  # its node stays frozen, and so cannot end it
            await eventually(lambda: not is_running(pid))
    [log] = Path(node.get_logs_dir_path()).glob(f"worker-*-{pid}.err")
    assert "journal.displaced" in log.read_text()


async def test_shards_outlive_a_killed_front_end_and_the_next_one_joins_them(
    front, cluster, url, tmp_path
):
    script = Path(__file__).with_name("application.py")
    killed = await asyncio.create_subprocess_exec(
        sys.executable, script, url, cluster.address, stdout=asyncio.subprocess.PIPE
    )
    try:
        pid = int(await killed.stdout.readline())
    finally:
        killed.kill()
        await killed.wait()
    async with front(1) as host:
        session = await host.sessions.get("s")
        assert str(pid) in await said(session, "!process {}")
        os.kill(pid, signal.SIGKILL)
        assert str(pid) not in await said(session, "!process {}")
        await said(session, '!count {"order": {"items": ["a", "b", "c"]}}')
        assert (await session.messages(2))[0].text == "3"


async def test_postgresql_is_restarted(front, server, tmp_path):
    async with front() as host:
        probe = await host.sessions.create(id_on(0))
        place = await place_of(probe)
        async with load(host, tmp_path):
            await asyncio.to_thread(server.restart, crash=True)
        assert await place_of(probe) == place
