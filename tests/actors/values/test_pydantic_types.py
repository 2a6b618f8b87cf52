"""Pydantic's types are checked by pydantic, read back as they were, and mix with msgspec's."""

import dataclasses
import subprocess
import sys
from datetime import UTC, datetime
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    TypedDict,
    TypeVar,
)

import msgspec
import pydantic
import pytest
from annotated_types import Interval, Le, Timezone
from jsonschema import Draft202012Validator
from msgspec import UNSET, Meta, Struct, UnsetType
from pydantic import AfterValidator, BaseModel, Field, HttpUrl, PositiveInt, RootModel, SecretStr

from greenroom import InvalidArgument, Limits
from greenroom.actors import codec_for

T = TypeVar("T")
NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


class Item(BaseModel):
    count: int = Field(le=30)


class Aliased(BaseModel, extra="forbid", strict=True):
    order_id: int = Field(alias="orderId")
    at: datetime
    pair: tuple[int, str]

    @pydantic.computed_field
    def double(self) -> int:
        return self.order_id * 2


class TwoNames(BaseModel):
    size: int = Field(0, validation_alias="in", serialization_alias="out")


class Careless(BaseModel):
    size: int = None


class Tree(BaseModel):
    children: list["Tree"] = []


class Page(BaseModel, Generic[T]):
    items: list[T]


class Frozen(BaseModel, frozen=True):
    name: str


class Tags(BaseModel):
    tags: set[str] = set()
    owners: frozenset[Frozen] = frozenset()


class Login(BaseModel):
    password: SecretStr


class Team(Tags):
    logins: list[Login]


@pydantic.dataclasses.dataclass
class Point:
    x: int = Field(le=30, alias="X")


class Plain(Struct):
    count: Annotated[int, Meta(le=30)]


class Box(Struct, tag=True, rename="camel", frozen=True):
    the_item: Item
    size: PositiveInt = 1
    data: bytes = b"\xff"
    inner: "Box | None" = None
    spare: Item | UnsetType = UNSET


class Crate(Struct, Generic[T]):
    content: T


class Row(TypedDict):
    item: Item
    plain: NotRequired[Plain]


@dataclasses.dataclass
class Pair:
    item: Item
    plain: Plain | None = None


@dataclasses.dataclass
class Bounded:
    count: int = Field(5, le=30)


ITEM = Item(count=3)


def stored(kind, value):
    return Limits().json(codec_for(kind).dump(value), "it")


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Aliased, Aliased(orderId=1, at=NOON, pair=(1, "a"))),
        (TwoNames, TwoNames(**{"in": 4})),
        (Careless, Careless()),
        (Tree, Tree(children=[Tree(children=[Tree()])])),
        (Page[Item], Page[Item](items=[ITEM])),
        (RootModel[list[int]], RootModel[list[int]]([1])),
        (Tags, Tags(tags={"a", "b"}, owners={Frozen(name=name) for name in "abcdefgh"})),
        (Point, Point(X=1)),
        (HttpUrl, HttpUrl("https://example.com/a")),
        (dict[str, list[Item | None]], {"a": [ITEM, None]}),
        (list[Plain | Item | Tree], [Plain(1), Tree()]),
        (tuple[Plain, Item], (Plain(1), ITEM)),
        (Box, Box(ITEM, 2, inner=Box(ITEM, spare=ITEM))),
        (list[Box | Item], [ITEM, Box(ITEM)]),
        (Crate[Point], Crate(Point(X=1))),
        (Row, {"item": ITEM, "plain": Plain(1)}),
        (Pair, Pair(ITEM, Plain(1))),
    ],
)
def test_a_value_reads_back_as_it_was_whether_or_not_the_writer_knew_its_type(kind, value):
    codec = codec_for(kind)
    assert codec.load(stored(kind, value)) == codec.load(stored(Any, value)) == value
    Draft202012Validator(codec.schema()).validate(stored(kind, value))


@pytest.mark.parametrize(
    ("kind", "value"),
    [(pydantic.conbytes(max_length=2), b"hi"), (pydantic.Json[list[int]], [1])],
)
def test_a_type_with_its_own_encoding_reads_back_even_inside_a_struct(kind, value):
    assert codec_for(kind).load(stored(kind, value)) == value
    assert codec_for(Crate[kind]).load(stored(Crate[kind], Crate(value))) == Crate(value)


@pytest.mark.parametrize(
    ("kind", "value", "place"),
    [
        (Annotated[int, Field(le=30)], 500, ""),
        (Annotated[int, Le(30)], 500, ""),
        (Annotated[int, Interval(le=30)], 500, ""),
        (Annotated[int, Meta(le=30), Field(ge=0)], 500, ""),
        (NewType("Small", pydantic.conint(le=30)), 500, ""),
        (list[Item | None], [{"count": 500}], "$[0].count"),
        (Point, {"X": 500}, "$.X"),
        (Bounded, {"count": 500}, "$.count"),
        (Box, {"type": "Box", "theItem": {"count": 500}}, "$.theItem.count"),
        (Crate[pydantic.conint(le=30)], {"content": 500}, "$.content"),
        (Row, {"item": {"count": 1}, "plain": {"count": 500}}, "$.plain.count"),
        (Pair, {"item": {"count": 1}, "plain": {"count": 500}}, "$.plain.count"),
        (list[Plain | Item], [{"count": 500}], "$[0].count"),
    ],
)
def test_a_constraint_is_enforced_and_is_in_the_schema(kind, value, place):
    with pytest.raises(InvalidArgument, match="30") as refused:
        codec_for(kind).load(value)
    assert str(refused.value).endswith(f"30 - at `{place}`" if place else "30")
    assert not Draft202012Validator(codec_for(kind).schema()).is_valid(value)


def test_what_would_be_ignored_is_refused_by_name():
    class Wrong(BaseModel):
        count: Annotated[int, Meta(le=30)]

    class Mixed(NamedTuple):
        item: Item
        plain: Plain

    class Unfinished(BaseModel):
        other: "Missing"  # noqa: F821

    for kind, name in [
        (list[Wrong], r"Meta\(le=30\) in Wrong"),
        (Mixed, "Mixed"),
        (Unfinished, "Missing"),
        (BaseModel, "BaseModel"),
        (Annotated[datetime, Timezone(None)], "Timezone"),
    ]:
        with pytest.raises(TypeError, match=name) as refused:
            codec_for(kind)
        assert "http" not in str(refused.value)


def test_a_schema_has_the_types_own_definition_at_the_top():
    assert codec_for(Item).schema() == {
        "type": "object",
        "properties": {"count": {"type": "integer", "maximum": 30}},
        "required": ["count"],
    }
    tree = codec_for(Tree).schema()
    assert tree["properties"] == tree["$defs"]["Tree"]["properties"]


@pytest.mark.parametrize(
    "kind", [Annotated[list[Plain], Field(max_length=1)], Annotated[list[Item], Meta(max_length=1)]]
)
def test_one_librarys_constraint_applies_to_a_list_of_the_others_class(kind):
    assert codec_for(kind).schema()["maxItems"] == 1
    with pytest.raises(InvalidArgument, match="at most 1 item"):
        codec_for(kind).load([{"count": 1}] * 2)


def test_a_struct_in_an_untyped_field_of_a_model_is_stored():
    assert stored(Any, Page(items=[Plain(1)])) == {"items": [{"count": 1}]}


def test_a_struct_and_a_model_of_one_name_keep_their_own_schemas():
    namesake = msgspec.defstruct("Item", [("name", str)])
    validator = Draft202012Validator(codec_for(tuple[Item, namesake]).schema())
    assert validator.is_valid([{"count": 1}, {"name": "a"}])
    assert not validator.is_valid([{"name": "a"}, {"name": "a"}])


def test_a_validator_that_raises_anything_is_a_refusal():
    with pytest.raises(InvalidArgument, match="a validator raised KeyError: 'b'"):
        codec_for(Annotated[str, AfterValidator(lambda key: {"a": 1}[key])]).load("b")


def test_errors_are_listed_up_to_ten():
    with pytest.raises(InvalidArgument, match=r"required - at `\$\[9\].count`; and 90 more$"):
        codec_for(list[Item]).load([{}] * 100)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Login, Login(password="hunter2")),
        (Login, {"password": "**********"}),  # as a worker process reports it
        (Any, {"a": [Login(password="hunter2")]}),
        (Any, SecretStr("hunter2")),
        (Crate[Login], Crate(Login(password="hunter2"))),
        (Team, Team(owners={Frozen(name="a")}, logins=[Login(password="hunter2")])),
    ],
)
def test_a_secret_is_never_stored_as_asterisks(kind, value):
    with pytest.raises(InvalidArgument, match="holds a SecretStr"):
        codec_for(kind).dump(value)


def test_a_secret_with_a_serializer_is_stored():
    class Revealed(Login):
        @pydantic.field_serializer("password", when_used="json")
        def reveal(self, password):
            return password.get_secret_value()

    assert stored(Revealed, Revealed(password="hunter2")) == {"password": "hunter2"}


def test_a_model_that_would_read_back_changed_is_refused():
    class Doubled(BaseModel):
        count: Annotated[int, AfterValidator(lambda count: count * 2)]

    with pytest.raises(InvalidArgument, match="would not read back"):
        codec_for(Doubled).dump(Doubled(count=1))


def test_a_set_is_stored_in_one_order():
    assert stored(Any, Tags(tags=set("hgfedcba")))["tags"] == list("abcdefgh")


def test_a_value_with_nothing_of_pydantics_is_dumped_as_itself():
    cycle = []
    cycle.append(cycle)
    for value in ({"a": [Plain(1), (NOON,)]}, object(), Item, cycle, Field(), [], Bounded(1)):
        assert codec_for(Any).dump(value) is value


def test_dumping_leaves_the_value_alone():
    value = [Box(ITEM), Pair(ITEM)]
    codec_for(Any).dump(value)
    assert value[0].the_item is value[1].item is ITEM


def test_types_that_compare_equal_keep_their_own_codecs():
    assert codec_for(int | str).schema() != codec_for(str | int).schema()
    assert codec_for(Annotated[Literal[1], Field()]).load(1) is not True
    assert codec_for(Annotated[Literal[True], Field()]).load(True) is True


def test_greenroom_does_not_import_pydantic_and_refuses_what_only_pydantic_enforces():
    program = """
import asyncio, sys, typing, annotated_types, greenroom

@greenroom.tool
async def add(a: int) -> int:
    return a + 1

@greenroom.workflow
async def flow(run, text):
    return [await run.call(add, a=1), await run.step(dict, a=2)]

async def main():
    async with greenroom.Runtime(":memory:", agents=[flow]) as runtime:
        session = await runtime.sessions.create()
        print((await (await session.send("go")).result(20)).text)

async def small(a: typing.Annotated[int, annotated_types.Le(30)]): ...

asyncio.run(main())
try:
    greenroom.tool(small)
except greenroom.InvalidArgument as error:
    print(error)
print("pydantic" in sys.modules)
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    result, refusal, imported = ended.stdout.splitlines()
    assert (result, imported) == ('[2,{"a":2}]', "False") and "Le(le=30)" in refusal
