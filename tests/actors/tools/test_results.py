"""What a tool returns, or raises, reaches the model as something that it can read."""

import asyncio
import dataclasses
import itertools
import logging
import sqlite3
import threading
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import pytest

from greenroom import Image, OutcomeUnknown, Run, ToolError, ToolOutput, tool, workflow
from greenroom.actors.tools.failures import Crash, describe
from tests.plugins.tools.calling import calling
from tests.scripting import say

PAGE = Image(b"\x89PNG", "image/png")
JOIN = "select 'kettle' as item, 1 as id, 2 as id"
ROWS = '[{"item":"kettle","id":1,"id_2":2}]'


class Point(NamedTuple):
    x: int
    y: int


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("_hidden", "size", "unset")

    def __init__(self):
        self.size = self._hidden = 3


class Money:
    def __str__(self):
        return "3 EUR"


@dataclasses.dataclass
class Report:
    at: Point
    page: Image


class Tagged(msgspec.Struct, tag=True, rename="camel"):
    top_left: Point


def cursor():
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    return database.execute(JOIN)


def family():
    parent = Plain(name="a")
    parent.children = [Plain(parent=parent)]
    return parent


@pytest.mark.parametrize(
    ("value", "text", "images"),
    [
        ([PAGE, PAGE], "", 2),
        (["Page one", PAGE], '["Page one","[image 1]"]', 1),
        (Report(Point(1, 2), PAGE), '{"at":{"x":1,"y":2},"page":"[image 1]"}', 1),
        (Tagged(Point(1, 2)), '{"type":"Tagged","topLeft":{"x":1,"y":2}}', 0),
        (Plain(a=Money(), _secret=1, lock=threading.Lock()), '{"a":"3 EUR","lock":"<lock>"}', 0),
        ([Slotted()], '[{"size":3}]', 0),
        (family(), '{"name":"a","children":[{"parent":"<the enclosing Plain>"}]}', 0),
        ({Plain(a=1): 2}, """{"{'a': 1}":2}""", 0),
        (["<b at 0x10>"], '["<b at 0x10>"]', 0),
    ],
)
def test_a_value_is_shown_by_what_is_in_it(value, text, images):
    output = ToolOutput.of(value)
    assert (output.text, list(output.images)) == (text, [PAGE] * images)


@pytest.mark.parametrize("value", [object(), [Plain()], lambda: 1, Plain().__init__, iter([])])
def test_an_address_is_never_a_result(value):
    with pytest.raises(ToolError, match=r"has no text|has not been run"):
        ToolOutput.of(value)


@pytest.mark.slow
def test_objects_that_all_refer_to_each_other_are_refused():
    crowd = [Plain() for _ in range(20)]
    for each in crowd:
        each.friends = crowd[:]
    with pytest.raises(ToolError, match="refer to each other"):
        ToolOutput.of(crowd[0])


@pytest.mark.slow
def test_sqlalchemy_rows_and_entities_are_shown_by_their_columns():
    sql, orm = pytest.importorskip("sqlalchemy"), pytest.importorskip("sqlalchemy.orm")

    class Item(orm.declarative_base()):
        __tablename__ = "items"
        id = sql.Column(sql.Integer, primary_key=True)

    with sql.create_engine("sqlite://").connect() as database:
        assert ToolOutput.of(database.execute(sql.text(JOIN)).all()).text == ROWS
        mappings = database.execute(sql.text("select 1 as id")).mappings().all()
    assert ToolOutput.of(mappings).text == ToolOutput.of([Item(id=1)]).text == '[{"id":1}]'


LAZY = {
    "cursor": (cursor, ROWS),
    "nested": (
        lambda: {"a": map(str, [1]), "b": [{"k": 1}.keys(), (range(n) for n in (1, 2))]},
        '{"a":["1"],"b":[["k"],[[0],[0,1]]]}',
    ),
    "endless": (itertools.count, '9999,"[cut after 10,000 items]"]'),
    "opaque": (object, "unusable: its object has no text and no public attributes"),
    "fails": (lambda: (1 / n for n in (1, 0)), "ZeroDivisionError: division by zero"),
}


def make(name: str):
    return LAZY[name][0]()


async def make_later(name: str):
    return make(name)


@pytest.mark.parametrize(
    "given", [tool(make), tool(make_later), tool(isolation="process")(make)], ids=repr
)
async def test_a_lazy_result_is_read_within_bounds(tmp_path, given):
    async with calling(tmp_path, tools=[given], store=":memory:") as call:
        for name, (_, ending) in LAZY.items():
            [message] = await call.results(await call.send((given.name, {"name": name})))
            assert message.text.endswith(ending)
            assert message.result.outcome == ("error" if name in ("opaque", "fails") else "ok")


async def test_an_endless_async_iterator_is_cut_and_closed(tmp_path):
    closed = []

    async def chunks():
        try:
            while True:
                yield "a" * 4_000_000
        finally:
            closed.append(True)

    async def download():
        return chunks()

    async with calling(tmp_path, tools=[download], store=":memory:") as call:
        assert (await call.ok("download")).startswith('["aaa')
    assert closed


async def test_an_iterator_that_blocks_stalls_nothing_and_times_out(tmp_path):
    release = threading.Event()

    @tool(timeout=0.05)
    async def tail():
        return iter(lambda: release.wait(20), None)

    try:
        async with calling(tmp_path, tools=[tail], store=":memory:") as call:
            assert (await call("tail")).text.startswith("Timed out")
    finally:
        release.set()


@pytest.mark.parametrize("isolation", [None, "process"])
async def test_a_workflow_gets_the_values_and_not_the_models_text(host, isolation):
    @tool(isolation=isolation)
    def marks() -> Iterator[tuple[Point, Image]]:
        yield Point(1, 2), PAGE

    @workflow
    async def flow(run, text):
        return str(await run.call(marks) == [(Point(1, 2), PAGE)])

    runtime = await host.start(flow)
    assert (await say(await runtime.sessions.create())).text == "True"


async def test_a_durable_tool_may_return_a_lazy_result(tmp_path):
    async def count(run: Run):
        return iter([1, 2])

    async with calling(tmp_path, tools=[count], store=":memory:") as call:
        assert await call.ok("count") == "[1,2]"


def library(depth):
    return eval("(lambda: " * depth + "1 / 0" + ")()" * depth)


async def fail(how: str):
    async def fetch():
        raise OutcomeUnknown("perhaps") if how == "doubt" else ValueError("no order A-17")

    if how == "deep":
        library(8)
    async with asyncio.TaskGroup() as group:
        group.create_task(fetch())


@pytest.mark.parametrize("isolation", [None, "process"])
async def test_the_model_gets_the_cause_and_the_log_the_tools_line(tmp_path, caplog, isolation):
    caplog.set_level(logging.WARNING)
    async with calling(tmp_path, tools=[tool(isolation=isolation)(fail)], store=":memory:") as call:
        assert await call.error("fail", how="deep") == "ZeroDivisionError: division by zero"
        assert await call.error("fail", how="group") == "ValueError: no order A-17"
        assert await call.unknown("fail", how="doubt") == "perhaps"
    for offset in (2, 5):
        assert f"{__file__}:{fail.__code__.co_firstlineno + offset}" in caplog.text
    assert "ZeroDivisionError" in caplog.text and "A-17" not in caplog.text


@pytest.mark.parametrize("travel", [lambda error: error, lambda e: Crash.of(e).exception()])
def test_only_the_type_of_an_unexpected_exception_is_told_unless_it_is_revealed(travel):
    secret = ConnectionError("hunter2")
    group = ExceptionGroup("hunter2", [ExceptionGroup("", [secret]), ToolError("Try later.")])
    assert type(travel(secret)).__name__ == describe(travel(secret), False) == "ConnectionError"
    assert describe(travel(group), False) == "ConnectionError; Try later."
    assert describe(travel(group), True) == "ConnectionError: hunter2; Try later."
