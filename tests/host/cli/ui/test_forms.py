from dataclasses import dataclass
from enum import Enum

import msgspec
import pytest

from greenroom import InvalidArgument
from greenroom.cli.ui import answers
from greenroom.cli.ui.forms import Form, has_fields

SEATS = [{"const": "w", "title": "Window"}, {"const": "a", "title": "Aisle"}]


class Person:
    """Types its lines, and then ends the input."""

    def __init__(self, *lines):
        self.lines, self.asked, self.drafts, self.told = [*lines], [], [], []

    async def answer(self, question, draft=""):
        self.asked.append(question)
        self.drafts.append(draft)
        return self.lines.pop(0) if self.lines else None

    def form(self, schema):
        return Form(schema, self, lambda text, style: self.told.append(text.strip()))


def of(field, required=True):
    return {"type": "object", "properties": {"x": field}, "required": ["x"] * required}


@pytest.mark.parametrize(
    ("field", "hint", "wrong", "right", "value"),
    [
        ({"type": "string"}, "text", "", "null", "null"),
        ({"type": "string", "minLength": 3}, "text", "ab", "007", "007"),
        ({"type": "string", "format": "date"}, "a date", "1/2/30", "2030-02-01", "2030-02-01"),
        ({"type": "integer"}, "a whole number", "1.5", "9007199254740993", 9007199254740993),
        ({"type": "number", "maximum": 2}, "a number; at most 2", "2.5", " 1.5 ", 1.5),
        ({"type": "number"}, "a number", "1,500", "-3", -3),
        ({"type": "boolean"}, "yes or no", "0", "N", False),
        ({"enum": ["a", "A", "b"]}, "one of: a, A, b", "c", "A", "A"),
        ({"enum": [1, 2]}, "one of: 1, 2", "3", "2", 2),
        ({"enum": ["s", "l"], "enumNames": ["Low", "High"]}, "one of: Low, High", "x", "low", "s"),
        ({"type": "string", "oneOf": SEATS}, "one of: Window, Aisle", "Roof", "Aisle", "a"),
        ({"type": "array", "items": {"anyOf": SEATS}}, "any of", "w, x", "aisle, w", ["a", "w"]),
        ({"type": "array", "items": {"type": "integer"}}, "JSON", '["1"]', "[1]", [1]),
        ({"enum": ["s"], "enumNames": None}, "one of: s", "x", "s", "s"),
        ({"type": ["integer", "null"], "default": 5}, "a whole number", "x", "null", None),
        (True, "JSON", "{", "{}", {}),
    ],
)
async def test_a_field_is_asked_again_until_it_fits(field, hint, wrong, right, value):
    person = Person(wrong, right)
    assert await person.form(of(field)).fill() == {"x": value}
    assert person.asked[0].startswith(f"x ({hint}") and len(person.told) == 1


class Size(Enum):
    small = "small"


@dataclass
class Address:
    street: str


@dataclass
class Parcel:
    to: Address
    size: Size
    note: str | None
    sender: Address | None = None
    count: int = 1


async def test_a_nested_type_is_asked_by_its_leaves_and_a_blank_keeps_the_default():
    person = Person("Elm 1", "small", "", "n", "")
    filled = await person.form(msgspec.json.schema(Parcel)).fill()
    assert filled == {"to": {"street": "Elm 1"}, "size": "small", "note": None}
    assert person.asked == [
        "to.street (text): ",
        "size (one of: small): ",
        "note (text; optional): ",
        "Fill in sender? [y]es, [n]o: ",
        "count (a whole number; Enter for 1): ",
    ]
    assert person.told == []


async def test_a_form_that_takes_null_is_accepted_or_declined_first():
    schema = {"type": ["object", "null"], "properties": {}}
    assert has_fields(schema) and not has_fields(schema | {"type": "object"})
    assert await Person("", "no").form(schema).fill() is None
    assert await Person("y").form(schema).fill() == {}


async def test_a_second_filling_starts_from_the_first_and_no_input_is_no_answer():
    person = Person("one")
    form = person.form(of({"type": "string", "title": "Name", "description": "In\nfull."}))
    await form.fill()
    with pytest.raises(EOFError):
        await form.fill()
    assert person.drafts == ["", "one"] and person.told[0] == "Name: In full."


def test_one_line_answers_a_question_that_takes_null():
    schema = msgspec.json.schema(str | None)
    assert answers.hint(schema) == "text, or null for no answer"
    assert [answers.answer(schema, typed) for typed in ("null", '"null"', "a")] == [
        None,
        "null",
        "a",
    ]
    with pytest.raises(InvalidArgument, match="one of Ab, aB"):
        answers.answer({"enum": ["Ab", "aB"]}, "ab")
