"""Text that a model writes for an integer."""

import msgspec
import pytest

from greenroom.actors.values.lenient import LenientDecoder


def integer_from(text):
    return LenientDecoder(int).decode(msgspec.json.encode(text))


@pytest.mark.parametrize(
    "text", ["9007199254740993", " 09007199254740993", "9007199254740993.0", "9.007199254740993e15"]
)
def test_no_digit_is_lost(text):
    assert integer_from(text) == 9007199254740993


@pytest.mark.parametrize(
    "text",
    [
        "9007199254740993.5",
        "1.00000000000000001",
        "1e999999999",
        "1e-999999999",
        "inf",
        "nan",
        "sNaN",
        "",
        "five",
        "1,000",
    ],
)
def test_text_that_is_no_integer_is_refused_and_never_rounded(text):
    with pytest.raises(msgspec.ValidationError, match="Expected `int`"):
        integer_from(text)
