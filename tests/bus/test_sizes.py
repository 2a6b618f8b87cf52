import tracemalloc

import msgspec
import pytest

from greenroom import LimitExceeded, Runtime
from greenroom.bus.sizes import PUBLISHED_VALUES, check_published, check_published_json
from greenroom.client.runtime_calls import Publish
from greenroom.client.wire import read_request

MIB = 1 << 20


async def test_a_live_queue_is_bounded_in_bytes_and_counts_what_it_missed():
    text = "x" * (20 * MIB)
    async with Runtime(":memory:") as runtime, runtime.bus.subscribe("big") as events:
        for _ in range(2):
            for _ in range(9):
                await runtime.bus.publish("big", {"text": text})
            got = [await anext(events) for _ in range(events.lag)]
            assert [event.topic for event in got] == ["big"] * 5 + ["bus.gap"]
            assert got[-1].data.missed == 4


async def test_an_event_past_the_limits_is_refused():
    async with Runtime(":memory:") as runtime:
        for data in (["x" * MIB] * 65, {"rows": [0] * PUBLISHED_VALUES}):
            with pytest.raises(LimitExceeded, match="limit"):
                await runtime.bus.publish("big", data)


@pytest.mark.parametrize("item", [b"{},", b'"",', b"[[[[0]]]],"])
def test_a_request_with_too_many_values_is_refused_before_it_is_decoded(item):
    body = b'{"topic":"big","data":[%b0]}' % (item * (20 * MIB // len(item)))
    with pytest.raises(LimitExceeded, match="500,000 values"):
        read_request(Publish, {}, b"", body)


def test_refusing_takes_little_more_memory_than_the_request():
    body = b'{"topic":"big","data":[%b0]}' % (b"{}," * 7 * MIB)
    tracemalloc.start()
    with pytest.raises(LimitExceeded):
        check_published_json(body)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 * len(body)


@pytest.mark.parametrize("data", ['a,"b":[' * 200_000, [0] * (PUBLISHED_VALUES - 1)], ids=type)
def test_a_request_is_accepted_if_its_data_would_be(data):
    check_published(data)
    body = msgspec.json.encode({"topic": "big", "data": data})
    assert read_request(Publish, {}, b"", body).data == data
