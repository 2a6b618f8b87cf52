import msgspec

import greenroom
from greenroom import Runtime, SessionNotFound
from greenroom.client import wire
from greenroom.client.http import _EventReader
from tests.bus.sse_streams import chunkings


async def test_events_and_errors_are_read_however_a_proxy_rewrites_the_stream():
    async with Runtime(":memory:", agents=[greenroom.Agent(model="offline")]) as runtime:
        [event] = await runtime.journal.read((await runtime.sessions.create("a")).id)
    failure = wire.Failure.of(SessionNotFound("gone"))
    on_two_lines = wire.write_event(event).decode().replace("{", "{\ndata: ", 1)
    stream = (
        f"\ufeffdata:{on_two_lines}\n\n: ping\n\ndata\n\n"
        f"data: {msgspec.json.encode(failure).decode()}\nevent:{wire.STREAM_ERROR.decode()}\n\n"
    )
    for chunks in chunkings(stream):
        reader = _EventReader()
        assert [found for chunk in chunks for found in reader.feed(chunk)] == [event, failure]
