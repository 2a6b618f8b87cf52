import asyncio
import socket
import tracemalloc
from contextlib import aclosing

import aiohttp

from greenroom.bus.sse import EventParser
from greenroom.client import wire
from tests.host.client.conformance import halted
from tests.host.server.rig import AUTH, frames, served


async def through(stream, topic):
    seen = [await anext(stream)]
    while seen[-1]["event"] != topic:
        seen.append(await anext(stream))
    return seen


def ids(seen):
    return [int(frame["id"]) for frame in seen if "id" in frame]


async def test_last_event_id_resumes_with_no_gap_or_repeat(http, runtime, tmp_path):
    session, turn = await halted(runtime, tmp_path / "go")
    for path in ("events", f"turns/{turn.id}/events"):
        url = f"/v1/sessions/{session.id}/{path}"
        async with http.get(url) as response:
            first = await through(frames(response), "turn.delta")
        assert first[-1]["data"]["data"] == {"text": "Hello, "} and "id" not in first[-1]
        async with http.get(url, headers={"Last-Event-ID": "3"}) as response:
            again = await through(frames(response), "turn.delta")
        assert ids(again) == [seq for seq in ids(first) if seq > 3]
        async with http.get(url, headers={"Last-Event-ID": str(ids(first)[-1])}) as response:
            again = await through(frames(response), "turn.delta")
        assert [frame["event"] for frame in again] == ["turn.reset", "turn.delta"]
        assert (await http.get(url, headers={"Last-Event-ID": "x"})).status == 400


async def test_a_range_of_events_ends_by_itself(http, runtime):
    await (await (await runtime.sessions.create("s")).send("hi")).result()
    for query, expected in (("after=1&through=3", [2, 3]), ("after=3&through=3", [])):
        async with http.get(f"/v1/sessions/s/events?{query}") as response:
            assert ids([frame async for frame in frames(response)]) == expected


async def test_the_bus_is_streamed_by_several_patterns_whatever_was_published(http, runtime):
    async with http.get("/v1/events?topic=a.*&topic=b") as response:
        for topic, data in (("c", 1), ("a.x", {"lock": asyncio.Lock()}), ("b", "\ud83d")):
            await runtime.bus.publish(topic, data)
        seen = await through(frames(response), "b")
    assert [frame["data"]["data"] for frame in seen] == [{"lock": "<Lock>"}, "<str>"]


async def test_a_client_that_leaves_stops_no_turn_and_frees_its_place(runtime, tmp_path):
    session, turn = await halted(runtime, tmp_path / "go")
    path = f"/v1/sessions/{session.id}/events"
    async with (
        served(runtime, max_streams=1) as url,
        aiohttp.ClientSession(url, headers=AUTH) as http,
    ):
        async with http.get(path) as first:
            assert (first.status, (await http.get(path)).status) == (200, 429)
        while "streams_open 0" not in await (await http.get("/metrics")).text():
            await asyncio.sleep(0.01)
        (tmp_path / "go").touch()
        assert (await turn.result()).text == "Hello, world"
        async with http.get(path) as later:
            assert later.status == 200


async def test_a_client_that_does_not_read_slows_no_other_and_is_told_what_it_missed(http, runtime):
    count = 150
    async with (
        http.get("/v1/events?topic=load&buffer=5", read_bufsize=2**19) as slow,
        http.get("/v1/events?topic=load", read_bufsize=2**19) as quick,
        aclosing(frames(quick)) as stream,
    ):
        for number in range(count):
            await runtime.bus.publish("load", [number, "x" * 200_000])
            assert (await anext(stream))["data"]["data"][0] == number
        got = missed = 0
        async with aclosing(frames(slow)) as late:
            while got + missed < count:  # the socket's buffer can grow, which makes a second gap
                event = (await anext(late))["data"]
                if event["topic"] == "bus.gap":
                    missed += event["data"]["missed"]
                else:
                    assert event["data"][0] == got + missed
                    got += 1
    assert missed and got + missed == count


async def test_a_quiet_stream_has_a_heartbeat_and_says_why_it_ends(http, runtime, monkeypatch):
    monkeypatch.setattr(wire, "HEARTBEAT_SECONDS", 0.01)
    async with http.get("/v1/events") as response:
        await response.content.readuntil(b"\n:\n")
        await runtime.stop()
        [last] = [frame async for frame in frames(response)]
    assert (last["event"], last["data"]["error"]) == ("stream error", "RuntimeStopped")


async def test_what_is_not_acknowledged_comes_again(http, runtime):
    session = await runtime.sessions.create()
    for number in range(3):
        await session.record("job", number)
    path = "/v1/subscriptions/n/events?topic=job&start=beginning&consumer="

    def ack(handled):
        return http.post("/v1/subscriptions/n/ack", json={"consumer": "a", "handled": handled})

    async with http.get(path + "a") as response, aclosing(frames(response)) as stream:
        assert [(await anext(stream))["data"]["data"] for _ in range(3)] == [0, 1, 2]
        assert [(await ack(count)).status for count in (4, 1, 1, 0)] == [400, 204, 204, 204]
    while (response := await http.get(path + "b")).status == 409:
        await asyncio.sleep(0.01)
    async with response:
        assert (await anext(frames(response)))["data"]["data"] == 1


async def test_a_client_that_leaves_in_a_flood_puts_nothing_in_the_log(http, runtime, caplog):
    response = await http.get("/v1/events?topic=load")
    await response.content.readuntil(b"\n\n")
    for number in range(5000):
        await runtime.bus.publish("load", number)
    response.connection.transport.get_extra_info("socket").shutdown(socket.SHUT_RDWR)
    response.close()
    while "streams_open 0" not in await (await http.get("/metrics")).text():
        await asyncio.sleep(0.01)
    assert caplog.messages == []


async def test_an_id_from_an_earlier_session_of_that_name_is_refused(http, runtime):
    await runtime.sessions.create("s")
    async with http.get("/v1/sessions/s/events", headers={"Last-Event-ID": "1"}) as current:
        assert current.status == 200
    stale = await http.get("/v1/sessions/s/events", headers={"Last-Event-ID": "2"})
    assert stale.status == 400 and "ends at 1" in (await stale.json())["message"]


async def test_a_stalled_client_holds_few_copies_of_a_large_event_and_gets_it_whole(
    http, runtime, monkeypatch
):
    monkeypatch.setattr(wire, "HEARTBEAT_SECONDS", 0.001)  # none may land inside an event
    text = "x" * 6_000_000
    async with http.get("/v1/events?topic=load") as stalled:
        tracemalloc.start()
        try:
            for _ in range(4):
                await runtime.bus.publish("load", text)
                await (await http.get("/healthz")).read()
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        parser, events = EventParser(), []
        while len(events) < 4:
            events += parser.feed_data(await stalled.content.readany())
    assert held < 3 * len(text)
    assert all(wire.read_event(data).data == text for data in events)
