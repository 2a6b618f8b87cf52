"""How much memory an event's data holds, and the limits that follow from it."""

import re
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from .errors import LimitExceeded

QUEUE_BYTES = 64 << 20
"""What may wait for one subscriber."""
PUBLISHED_BYTES = 64 << 20
PUBLISHED_VALUES = 500_000

_VALUE_BYTES = 64
_ENVELOPE = 3  # the values of a request beside its data
_JSON_TEXT = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')


def weight(data: Any) -> int:
    """About how many bytes `data` keeps in memory."""
    if isinstance(data, Struct):  # most events are deltas, which hold only text
        size = _VALUE_BYTES
        for field in astuple(data):
            if type(field) is not str:
                break
            size += _VALUE_BYTES + len(field)
        else:
            return size
    text, values = _measure(data)
    return text + values * _VALUE_BYTES


def check_published(data: Any) -> None:
    """Raise `LimitExceeded` if `data` is too large to publish."""
    text, values = _measure(data)
    if text > PUBLISHED_BYTES:
        raise LimitExceeded(f"the event has {text:,} bytes; the limit is {PUBLISHED_BYTES:,}")
    _check_count(values)


def check_published_json(body: bytes) -> None:
    """Refuse JSON with too many values before it is decoded, which would take far more memory."""
    if _count_json(body) > PUBLISHED_VALUES:  # perhaps only within texts
        bare = _JSON_TEXT.sub(b"0", body, PUBLISHED_VALUES + _ENVELOPE)
        _check_count(_count_json(bare) - _ENVELOPE)


def _count_json(text: bytes) -> int:
    """Every value but the outermost follows one of four marks. It gives up past the limit."""
    if (commas := text.count(b",")) > PUBLISHED_VALUES + _ENVELOPE:
        return commas
    return commas + sum(map(text.count, b":[{")) - text.count(b"[]") - text.count(b"{}")


def _check_count(values: int) -> None:
    if values > PUBLISHED_VALUES:
        raise LimitExceeded(
            f"the event has more than the limit of {PUBLISHED_VALUES:,} values; publish it in parts"
        )


def _measure(data: Any) -> tuple[int, int]:
    """The length of all text and bytes, and the number of values. It gives up past the limit."""
    text, values, unread, seen = 0, 1, [data], set[int]()
    while unread:
        value = unread.pop()
        if isinstance(value, (str, bytes, bytearray)):
            text += len(value)
            continue
        if isinstance(value, Struct):
            count = len(value.__struct_fields__)
        elif isinstance(value, (dict, list, tuple, set)):
            count = len(value) * (2 if isinstance(value, dict) else 1)
        else:
            continue
        if id(value) in seen:
            continue
        seen.add(id(value))
        if (values := values + count) > PUBLISHED_VALUES:
            break
        unread += astuple(value) if isinstance(value, Struct) else value
        if isinstance(value, dict):
            unread += value.values()
    return text, values
