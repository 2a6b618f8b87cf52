import pytest

from greenroom.bus.sse import EventParser
from tests.bus.sse_streams import STREAMS, chunkings


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_gives_the_same_events_with_any_line_ends_and_chunks(name):
    stream, expected = STREAMS[name]
    for chunks in chunkings(stream):
        parser = EventParser()
        events = [event for chunk in chunks for event in parser.feed(chunk)]
        found = [(e.type.decode(), e.data.decode(), e.id.decode()) for e in events]
        assert found == expected, chunks


@pytest.mark.parametrize("name", STREAMS)
def test_the_fast_path_for_data_agrees_with_the_parser(name):
    plain = "data: 1\n\ndata: data: 2\n\n"
    stream = STREAMS[name][0]
    for chunks in [*chunkings(stream), *chunkings(plain + stream + plain)]:
        slow, fast = EventParser(), EventParser()
        for chunk in chunks:
            assert fast.feed_data(chunk) == [event.data for event in slow.feed(chunk)], chunks


def test_an_event_that_ends_in_cr_does_not_wait_for_the_next_byte():
    assert [event.data for event in EventParser().feed(b"data: a\r\r")] == [b"a"]
