"""A store that a release wrote opens, whole, in every later one."""

import json
import shutil
import subprocess
from datetime import datetime
from pathlib import Path

import msgspec
import pytest

from greenroom import Document, Quota, Runtime, SessionNotFound, Usage
from greenroom.actors import SessionView, events
from greenroom.bus.event import VERSION_1_TOPICS
from greenroom.kernel.journal import check, replay
from tests.formats import runs
from tests.formats.make_store import FAR_OFF, IMAGE, ODD_ID, agents
from tests.postgres_server import MISSING, PostgresServer, programs
from tests.scripting import Gate, outcomes, say, texts

HERE = Path(__file__).parent


def records(version):
    for folder in ("sessions", "log"):
        for path in (HERE / version / folder).rglob("*.jsonl"):
            lines = path.read_bytes().rstrip(b"\0").split(b"\n")[:-1]
            yield from (record for record in map(json.loads, lines) if "topic" in record)


def holds(value, stored):
    """A later version may add fields, but loses and changes none."""
    if isinstance(stored, dict):
        return all(key in value and holds(value[key], item) for key, item in stored.items())
    if isinstance(stored, list):
        return len(value) == len(stored) and all(map(holds, value, stored))
    return value == stored


@pytest.fixture(params=["v1", "v2"])
def version(request):
    return request.param


@pytest.fixture(params=["jsonl", "postgres"])
def store(request, version, tmp_path):
    if request.param == "jsonl":
        yield shutil.copytree(HERE / version, tmp_path / "store")
        return
    pytest.importorskip("asyncpg")
    if not programs():
        pytest.skip(MISSING)
    with PostgresServer() as server:
        url = server.url
        psql = [
            programs() / "psql",
            "--quiet",
            "--set=ON_ERROR_STOP=1",
            "--file",
            HERE / f"{version}.sql",
            url,
        ]
        subprocess.run(psql, check=True, stdout=subprocess.DEVNULL)
        yield url


def test_the_fixture_holds_every_stored_topic():
    assert {record["topic"] for record in records("v2")} | {"session.deleted"} >= {*events.STORED}
    topics = {record["topic"] for record in records("v1")} | {"session.deleted"}
    assert topics >= {*VERSION_1_TOPICS.intersection(events.STORED), events.LOST, "billing.charged"}
    assert b"session.deleted" in b"".join(p.read_bytes() for p in HERE.glob("v1/state/*/*.jsonl"))


async def test_every_record_reads_back_as_it_was_written(store, version):
    async with Runtime(store, resume=False) as runtime:
        stored = {(record["session_id"], record["seq"]): record for record in records(version)}
        for session_id in {session_id for session_id, _ in stored}:
            async for event in replay(runtime.journal, session_id):
                record = stored.pop((session_id, event.seq))
                read = json.loads(msgspec.json.encode(event))
                assert holds(read, {key: record[key] for key in read if key in record})
    assert stored == {}


async def test_a_stored_approval_has_the_time_of_its_event(store, version):
    asked = [each for each in records(version) if each["topic"] == "approval.requested"]
    [record] = {each["at"]: each for each in asked if each["session_id"] == "waiting"}.values()
    async with Runtime(store, resume=False) as runtime:
        filters = {"session": "waiting", "tool": record["data"]["name"]}
        [approval] = await runtime.sessions.approvals(**filters)
        assert approval.requested_at == datetime.fromisoformat(record["at"])
        assert await runtime.sessions.count_approvals(**filters, before=approval.requested_at) == 0
        assert runtime.awake == 0


@pytest.mark.parametrize("read_only", [True, False])
async def test_filters_agree_with_the_whole_list(store, version, read_only):
    async with Runtime(store, resume=False, read_only=read_only) as runtime:
        everything = await runtime.sessions.list(archived=None)
        assert len({info.state for info in everything}) > 2
        for name in ("state", "agent", "tenant"):
            for value in {getattr(info, name) for info in everything} - {None}:
                found = await runtime.sessions.list(archived=None, **{name: value})
                assert found == [info for info in everything if getattr(info, name) == value]
        assert await runtime.sessions.tenants() == (["acme", "globex"] if version == "v2" else [])
        assert FAR_OFF in [each.timer.at for each in await runtime.sessions.timers()]


async def test_the_sessions_carry_on(store):
    hang = Gate("hang")
    async with Runtime(store, agents=agents(hang)) as runtime:
        sessions = runtime.sessions
        rich, killed, waiting = [await sessions.get(name) for name in ("rich", "killed", "waiting")]
        info = await rich.info()
        assert (info.title, info.todos[0].active_form, info.turn_count) == (
            "Everything",
            "Shipping",
            5,
        )
        assert [(each.key, each.value) for each in await rich.memories()] == [("kept", {"a": [1]})]
        assert (await say(rich, "!draw missing", key="k1", images=[IMAGE])).metadata == {"n": 1}
        assert (await say(rich, "!pay")).usage == Usage(20, 10, 0.5, 8, 4)

        await killed.wait_idle()
        assert (await outcomes(killed), hang.runs) == (["unknown"], 0)
        assert (await texts(killed))[-2:] == ["queued", "ok"]
        assert [timer.at for timer in await waiting.timers()] == [FAR_OFF]
        await waiting.approve((await sessions.approvals())[0].call_id)
        await waiting.wait_idle()
        assert await outcomes(waiting) == ["ok"]

        for name in ("long", "mended", ODD_ID):
            assert (await say(await sessions.get(name))).text == "ok"
        assert (await texts(await sessions.get(ODD_ID)))[0] == "a\u2028b\0c\r\n"
        assert (await (await sessions.shared("team")).memories())[0].value == "onward"
        assert [info.id for info in await sessions.list(archived=True)] == ["fork"]
        assert {info.id for info in await sessions.search("drawn")} == {"rich", "fork"}
        with pytest.raises(SessionNotFound):
            await sessions.get("gone")
        async with runtime.bus.subscribe("session.deleted", name="audit") as unread:
            assert (await anext(unread)).session_id == "gone"
        assert [(each.name, each.lag) for each in await runtime.bus.named()] == [("audit", 0)]
    if isinstance(store, Path):
        assert check(store, SessionView()).ok


@pytest.mark.parametrize("version", ["v2"])
async def test_a_suspended_workflow_replays_and_a_saved_history_carries_on(store):
    async with Runtime(store, agents=agents(Gate("hang"))) as runtime:
        claim, counting = [await runtime.sessions.get(name) for name in ("claim", "counting")]
        await runs.answer(claim, "thanks")
        await claim.wait_idle()
        assert (await texts(claim))[-1] == "A-17 7 200 True thanks"
        assert (await say(counting)).text == "[0, 1]"


@pytest.mark.parametrize("version", ["v2"])
async def test_ledgers_a_handoff_and_a_held_turn_carry_on(store):
    async with Runtime(store, agents=agents(Gate("hang"))) as runtime:
        acme, held = runtime.tenant("acme"), await runtime.sessions.get("outage")
        assert await acme.quota() == Quota(turns_at_once=2, cost=50.0, tokens=10**6, per="ever")
        ticket = await acme.sessions.get("ticket")
        assert ((await ticket.info()).agent, (await say(ticket)).text) == ("helper", "ok")
        assert await acme.usage() == Usage(30, 15, 0.75, 12, 6)
        assert (await runtime.tenant("globex").usage()).cost == 0.25
        await held.wait_idle()
        assert await texts(held) == ["go", "ok"]


@pytest.mark.parametrize("version", ["v2"])
async def test_a_document_is_still_with_its_message(store):
    async with Runtime(store, agents=agents(Gate("hang"))) as runtime:
        attached = await runtime.sessions.get("attached")
        assert (await say(attached)).text == "ok"
        [document] = (await attached.messages())[0].documents
        assert document == Document(b"a,b", "text/csv", "a.csv")
