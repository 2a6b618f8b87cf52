"""Pydantic's types as the parameters of tools, and as an agent's output."""

import subprocess
import sys
import threading
from typing import Annotated, Generic, TypeVar

import pydantic
import pytest
from msgspec import Meta, Struct
from pydantic import BaseModel, Field

from greenroom import Context, ToolCall, ToolError, tool
from tests.scripting import say

T = TypeVar("T")


class Address(BaseModel):
    city: str = Field(min_length=2)


class Size(Struct, frozen=True):
    kilos: Annotated[int, Meta(le=20)]


@tool
async def ship(
    context: Context,
    to: Address,
    size: Size = Size(1),
    days: int = Field(5, le=30, description="How long it may take."),
    notes: list[str] = Field(default_factory=list),
    json: Annotated[int, Field(gt=0)] = 1,
    copies: int = 1,
) -> str:
    """Ship a parcel.

    Args:
        to: Where it goes.
    """
    return f"{to.city} {size.kilos} {days} {notes} {json} {copies}"


async def results(host, given, *calls):
    session = await host.session(*(ToolCall(given.name, each) for each in calls), tools=[given])
    await say(session)
    return [message.text for message in await session.messages() if message.result]


def test_the_schema_has_descriptions_defaults_and_constraints():
    schema = ship.spec.parameters
    assert schema["properties"] == {
        "to": {"$ref": "#/$defs/Address", "description": "Where it goes."},
        "size": {"$ref": "#/$defs/Size", "default": {"kilos": 1}},
        "days": {
            "type": "integer",
            "default": 5,
            "maximum": 30,
            "description": "How long it may take.",
        },
        "notes": {"type": "array", "items": {"type": "string"}},
        "json": {"type": "integer", "exclusiveMinimum": 0, "default": 1},
        "copies": {"type": "integer", "default": 1},
    }
    assert (schema["required"], schema["additionalProperties"]) == (["to"], False)
    assert schema["$defs"].keys() == {"Address", "Size"}


async def test_a_model_is_told_every_mistake_and_then_the_call_runs(host):
    wrong = {"to": {"city": "G"}, "size": {"kilos": 21}, "days": 500, "copies": "two", "other": 1}
    refusal, result = await results(host, ship, wrong, {"to": {"city": "Ghent"}})
    for place in ("to.city", "size.kilos", "days", "copies", "other"):
        assert f"at `$.{place}`" in refusal
    assert "http" not in refusal and result == "Ghent 1 5 [] 1 1"


def test_a_field_with_no_default_is_required_and_a_default_is_not_shared():
    @tool
    async def note(text: str = Field(max_length=3), seen: list[int] = Field([1])): ...

    assert note.spec.parameters["required"] == ["text"]
    with pytest.raises(ToolError, match=r"Field required - at `\$.text`"):
        note.parse({})
    note.parse({"text": "a"})["seen"].append(2)
    assert note.parse({"text": "a"}) == {"text": "a", "seen": [1]}


def test_a_parameter_with_an_alias_keeps_its_description():
    @tool
    async def mail(sender: str = Field(alias="from")):
        """Send mail.

        Args:
            sender: Who wrote it.
        """

    assert mail.spec.parameters["properties"]["from"]["description"] == "Who wrote it."
    assert mail.parse({"from": "Ann"}) == {"sender": "Ann"}


async def test_an_output_that_does_not_fit_is_corrected(host):
    session = await host.session('{"city": "G"}', '{"city": "Ghent"}', output=Address)
    assert (await say(session)).output == Address(city="Ghent")
    assert "at least 2 characters - at `$.city`" in host.model.seen[-1][-1].text


async def test_a_process_takes_models_that_were_defined_in_a_function(host):
    lock = threading.Lock()  # it cannot be pickled, and pydantic notes the local variables

    class Line(BaseModel):
        count: int
        parts: list["Line"] = []

        @pydantic.field_validator("count")
        @classmethod
        def positive(cls, count):
            return abs(count)

        @pydantic.computed_field
        def double(self) -> int:
            return self.count * 2

    class Page(BaseModel, Generic[T]):
        items: list[T]

    @pydantic.dataclasses.dataclass
    class Point:
        x: int = Field(le=30)

    @tool(isolation="process")
    def total(page: Page[Line], at: Point, more: int = Field(1, le=30)) -> Line:
        assert isinstance(page.items[0], Line)
        return Line(count=-page.items[0].count - Point(at.x).x - more)

    with lock:
        texts = await results(host, total, {"page": {"items": [{"count": -2}]}, "at": {"x": 4}})
    assert texts == ['{"count":7,"parts":[],"double":14}']


def test_a_process_takes_models_that_were_defined_in_the_main_script():
    program = """
import asyncio, greenroom, pydantic

class Order(pydantic.BaseModel):
    cents: pydantic.PositiveInt = pydantic.Field(alias="Cents")
    link: pydantic.HttpUrl

@greenroom.tool(isolation="process")
def double(order: Order) -> Order:
    return Order(Cents=order.cents * 2, link=order.link)

@greenroom.workflow
async def flow(run, text):
    return repr(await run.call(double, order=Order(Cents=2, link="https://example.com")))

async def main():
    async with greenroom.Runtime(":memory:", agents=[flow]) as runtime:
        session = await runtime.sessions.create()
        print((await (await session.send("go")).result(60)).text)

asyncio.run(main())
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.stdout == "Order(cents=4, link=HttpUrl('https://example.com/'))\n", ended.stderr
