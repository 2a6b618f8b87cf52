"""A program that was written against a release keeps working."""

from pathlib import Path

import pytest

from tests.formats.public_names import public_names


def test_every_released_name_is_where_it_was_and_has_its_parameters():
    pytest.importorskip("asyncpg")
    now = public_names()
    for line in Path(__file__).with_name("released_names.txt").read_text().splitlines():
        name, *released = line.split()
        assert name in now
        assert [each for each in now[name] if each in released] == released, name
