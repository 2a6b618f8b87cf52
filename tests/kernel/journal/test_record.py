import json
from datetime import UTC

import pytest
from hypothesis import given
from hypothesis import strategies as st

from greenroom.bus import Event
from greenroom.kernel.errors import JournalError
from greenroom.kernel.journal import BadRecord, Codec, NewerFormat
from greenroom.kernel.journal.record import seal
from tests.kernel.journal.notes import VIEW, Noted, at, noted

codec = Codec(VIEW.topics)

scalars = st.none() | st.booleans() | st.integers() | st.text()
values = st.recursive(
    scalars | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


def events_of(topic, data):
    times = st.datetimes(timezones=st.just(UTC))
    turns = st.none() | st.text()
    return st.builds(Event, st.just(topic), st.text(), turns, st.integers(1, 2**40), times, data)


events = events_of("noted", st.builds(Noted)) | events_of("plugin.thing", values)


@given(events, st.integers(0, 2**62), st.integers(0, 999))
def test_any_event_is_one_line_of_json_that_decodes_to_itself(event, position, more):
    line = codec.encode(event, position, more)
    assert line.splitlines(keepends=True) == [line]
    assert json.loads(line)["session_id"] == event.session_id
    record = codec.parse(line)
    assert (codec.event(record), record.position, record.more) == (event, position, more)


@given(events, st.data())
def test_any_changed_byte_is_caught(event, data):
    line = bytearray(codec.encode(event)[:-1])
    line[data.draw(st.integers(0, len(line) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises((BadRecord, NewerFormat)):
        codec.decode(bytes(line))


@given(events, st.data())
def test_any_torn_line_is_caught(event, data):
    line = codec.encode(event)
    with pytest.raises(BadRecord):
        codec.decode(line[: data.draw(st.integers(0, len(line) - 2))])


@given(st.binary())
def test_arbitrary_bytes_are_no_record_even_with_a_right_checksum(junk):
    for line in (junk, seal(b'{"v":1,' + junk + b"}")):
        with pytest.raises(BadRecord):
            codec.decode(line)


def test_the_format_is_fixed():
    line = (
        b'{"v":1,"session_id":"a","seq":2,"at":"2030-01-01T00:00:00Z","topic":"noted","pos":7,'
        b'"data":{"text":"hi","key":null},"turn_id":"turn-2","more":1,"crc":"a05150e8"}\n'
    )
    assert codec.encode(noted("a", 2, "hi"), 7, 1) == line


def test_unknown_fields_are_tolerated():
    fields = json.loads(codec.encode(noted("a", 2)))
    del fields["crc"]
    fields["colour"] = fields["data"]["colour"] = "red"
    assert codec.decode(seal(json.dumps(fields).encode())) == noted("a", 2)


def test_a_newer_format_is_refused_by_name():
    with pytest.raises(NewerFormat, match="format 3 is newer than format 2"):
        codec.decode(b'{"v":3,"laid out":"differently"}')


def test_data_of_the_wrong_shape_is_refused_without_being_quoted():
    line = codec.encode(Event("noted", "a", None, 2, at(0), {"text": ["secret"]}))
    with pytest.raises(BadRecord, match=r"^its data does not fit the topic 'noted'$"):
        codec.decode(line)


def test_half_a_surrogate_pair_is_refused_by_name():
    with pytest.raises(JournalError, match="surrogate"):
        codec.encode(noted("a", 2, "\ud83d"))


def test_data_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(JournalError, match="cannot be stored"):
        codec.encode(Event("plugin.thing", "a", None, 2, at(0), loop))
