"""Version and topic together say whose an event is, so a later release can take any name."""

import json

import pytest
from msgspec import Struct

from greenroom import Agent, Event, InvalidArgument, Runtime
from greenroom.actors import SessionView, events
from greenroom.bus import utc_now
from greenroom.bus.event import VERSION_1_TOPICS
from greenroom.client import wire
from greenroom.kernel.journal import Codec, JsonlJournal, check
from tests.postgres_server import MISSING, PostgresServer, programs
from tests.scripting import say

AGENTS = [Agent(model="offline")]
NEWER = sorted({*events.STORED, *events.LIVE, "later.added"} - VERSION_1_TOPICS)


class Added(Struct, frozen=True):
    number: int


class LaterView(SessionView):
    topics = {**SessionView.topics, "later.added": Added}


@pytest.fixture(params=["jsonl", "postgres"])
def journal(request, tmp_path):
    if request.param == "jsonl":
        yield lambda view: JsonlJournal(tmp_path, view)
        assert check(tmp_path, LaterView()).problems == []
        return
    postgres = pytest.importorskip("greenroom.plugins.postgres")
    if not programs():
        pytest.skip(MISSING)
    with PostgresServer() as server:
        yield lambda view: postgres.PostgresJournal(server.url, view)


async def test_an_application_keeps_any_name_that_version_1_left_free(journal):
    async with Runtime(journal(SessionView()), agents=AGENTS) as runtime:
        session = await runtime.sessions.create("s")
        for topic in NEWER:
            assert not (await session.record(topic, {"step": "packing"})).built_in
            await runtime.bus.publish(topic, {"step": "packing"})

    async with Runtime(journal(LaterView()), agents=AGENTS) as runtime:
        session = await runtime.sessions.get("s")
        assert (await say(session)).status == "completed"
        lines = [line async for line in session.export()]
        assert {json.loads(line)["v"] for line in lines} == {1}
        copy = await runtime.sessions.import_text("".join(lines))
        for each in (session, copy):
            stored = await runtime.journal.read(each.id)
            own = [(event.topic, event.data) for event in stored if not event.built_in]
            assert own == [(topic, {"step": "packing"}) for topic in NEWER]
            assert [wire.read_event(wire.write_event(event)) for event in stored] == stored


def test_a_newer_built_in_topic_is_written_as_version_2():
    codec = Codec(LaterView.topics)
    ours = Event("later.added", "s", None, 1, utc_now(), Added(1), built_in=True)
    theirs = Event("later.added", "s", None, 1, utc_now(), {"number": 1})
    assert [json.loads(codec.encode(event))["v"] for event in (ours, theirs)] == [2, 1]
    assert [codec.decode(codec.encode(event)) for event in (ours, theirs)] == [ours, theirs]


def test_an_event_from_a_server_that_knows_no_built_in_field_is_still_typed():
    sent = b'{"topic":"turn.delta","session_id":"s","turn_id":"t","seq":null,'
    event = wire.read_event(sent + b'"at":"2030-01-01T00:00:00Z","data":{"text":"a"}}')
    assert (event.built_in, event.data) == (True, events.Delta("a"))


async def test_the_topics_of_version_1_are_frozen_and_reserved():
    assert len(VERSION_1_TOPICS) == 31
    async with Runtime(":memory:") as runtime:
        session = await runtime.sessions.create()
        for topic in VERSION_1_TOPICS:
            for call in (session.record, runtime.bus.publish):
                with pytest.raises(InvalidArgument, match="built-in topic"):
                    await call(topic)
