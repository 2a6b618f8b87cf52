"""Functions as people write them are tools."""

import dataclasses
import functools
import importlib
import pickle
import subprocess
import sys
from datetime import datetime
from typing import Annotated, NewType

import pytest
from jsonschema import Draft202012Validator
from pydantic import PositiveInt

from greenroom import Context, InvalidArgument, ToolError, tool
from greenroom.shards.wire import pack
from tests.actors.tools import definitions
from tests.actors.tools.definitions import CALLS
from tests.plugins.tools.calling import calling


def properties(function):
    return tool(function).spec.parameters["properties"]


@pytest.mark.parametrize(
    "place", ["here", "shard", pytest.param("process", marks=pytest.mark.slow)]
)
async def test_each_definition_is_called_as_its_author_meant(tmp_path, place):
    isolation = "process" if place == "process" else None
    tools = [tool(name=name, isolation=isolation)(each[0]) for name, each in CALLS.items()]
    if place == "shard":
        tools = pickle.loads(pack(tools))
    for each in tools:
        each.group = tools[0]  # one worker process
        Draft202012Validator.check_schema(each.spec.parameters)
    async with calling(tmp_path, tools=tools, store=":memory:") as call:
        for _ in range(2):  # the first call leaves nothing behind for the second
            got = {name: (await call(name, **each[1])).text for name, each in CALLS.items()}
            assert got == {name: each[2] for name, each in CALLS.items()}


def test_a_tool_with_local_types_can_be_sent_to_a_shard():
    @dataclasses.dataclass
    class Order:
        count: PositiveInt
        notes: list[str] = dataclasses.field(default_factory=list)

    user_id = NewType("user_id", int)
    user_id.__module__ = "__main__"

    @tool
    def place(order: Order, by: user_id = 1): ...

    copy = pickle.loads(pack(place))
    assert copy.parse({"order": {"count": "2"}}) == {"order": Order(2), "by": 1}


def test_the_schema_shows_defaults_notes_and_variadic_parameters():
    assert properties(definitions.paths)["target"] == {
        "type": "string",
        "format": "path",
        "default": "out.txt",
    }
    assert properties(definitions.defaults)["columns"]["default"] == ["name"]
    assert properties(definitions.defaults)["to"]["default"] == {"city": "Oslo", "floor": 0}
    assert properties(definitions.sentinel) == {"value": {}}
    assert properties(definitions.fields)["more"]["description"] == "How many more."
    assert properties(definitions.variadic)["rest"]["items"] == {"type": "integer"}
    schema = tool(definitions.keywords).spec.parameters
    assert [*schema["properties"]] == ["table"]
    assert schema["additionalProperties"] == {"type": "integer"}
    assert tool(definitions.unpacked).spec.parameters["required"] == ["query", "depth"]


def test_a_partial_or_an_object_is_named_and_described_by_what_it_calls():
    specs = [tool(CALLS[name][0]).spec for name in ("partial", "object")]
    assert [(spec.name, spec.description) for spec in specs] == [
        ("look_up", "Look a key up."),
        ("Greeter", "Greet someone."),
    ]


@pytest.mark.parametrize("name", ["token", "context"])
def test_a_model_can_neither_see_nor_set_what_is_bound(name):
    def fetch(context: Context, url: str, token: str, **headers: str): ...

    bound = tool(functools.partial(fetch, token="hunter2"))
    assert [*bound.spec.parameters["properties"]] == ["url"]
    with pytest.raises(ToolError, match=f"unknown field `{name}`"):
        bound.parse({"url": "a", name: "mine"})


@pytest.mark.parametrize(
    "arguments",
    [{"n": "five"}, {"n": "5.5"}, {"n": True}, {"n": None}, {"x": "nan"}, {"at": "2030"}, {"s": 5}],
)
def test_a_value_that_would_have_to_be_guessed_is_refused(arguments):
    @tool
    def take(n: int = 1, x: float = 0, at: datetime | None = None, s: str = ""): ...

    with pytest.raises(ToolError, match=rf"at `\$.{next(iter(arguments))}`"):
        take.parse(arguments)


def test_the_default_that_the_schema_shows_can_be_sent():
    @tool
    def orders(count: int, status: str = None): ...  # noqa: RUF013

    assert orders.parse({"count": "1", "status": None}) == {"count": 1, "status": None}


async def test_a_context_may_be_optional_annotated_or_positional(tmp_path):
    def optional(context: Context[int] | None = None):
        return context.deps

    def noted(context: Annotated[Context, "ours"], /, *more: int):
        return context.deps + sum(more)

    async with calling(tmp_path, tools=[optional, noted], store=":memory:", deps=7) as call:
        assert [await call.ok("optional"), await call.ok("noted", more=[1])] == ["7", "8"]


GUARDED = """
from __future__ import annotations
from typing import TYPE_CHECKING
if TYPE_CHECKING:
    import decimal
    from pathlib import Path as File
    from greenroom import Context
    from not_installed import Shop, Receipt

def total(context: Context[Shop] | None, price: decimal.Decimal, file: File) -> list[Receipt]:
    return f"{context.deps} {price * 3} {file.stem}"

def restock(shop: Shop): ...
"""


async def test_names_that_only_a_type_checker_imports_do_not_stop_a_tool(tmp_path, monkeypatch):
    (tmp_path / "guarded_tools.py").write_text(GUARDED)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("guarded_tools")
    async with calling(tmp_path, tools=[module.total], store=":memory:", deps="shop") as call:
        assert await call.ok("total", price="0.1", file="a.txt") == "shop 0.3 a"
    with pytest.raises(InvalidArgument, match="'Shop' is not defined"):
        tool(module.restock)


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    number (str): The account's\n        number.",
        "Parameters\n----------\nnumber : str\n    The account's\n    number.",
        ":param number: The account's\n    number.\n:type number: str",
    ],
)
@pytest.mark.parametrize(
    "after",
    ["Confirm first.", "Returns:\n    A receipt.\n\nNote: it is final.", "Notes\n-----\nNo."],
)
def test_the_whole_docstring_reaches_the_model(section, after):
    def close(number: str): ...

    close.__doc__ = f"Close an account.\n\nIt takes a day.\n\n{section}\n\n{after}"
    assert tool(close).spec.description == f"Close an account.\n\nIt takes a day.\n\n{after}"
    assert properties(close)["number"]["description"] == "The account's\nnumber."


def test_what_cannot_be_a_tool_is_refused_with_the_reason():
    class Connection: ...

    def query(connection: Connection): ...

    def twice(one: Context, other: Context): ...

    refused = {query: "Connection", twice: "both", Connection: "not a function", lambda: 1: "name="}
    for function, reason in refused.items():
        with pytest.raises(InvalidArgument, match=reason):
            tool(function)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pydantic_ai.RunContext", "agents.RunContextWrapper"])
def test_another_frameworks_context_is_never_asked_of_the_model(name):
    module, _, kind = name.partition(".")

    def balance(context: getattr(pytest.importorskip(module), kind)[int]): ...

    with pytest.raises(InvalidArgument, match=r"greenroom\.Context"):
        tool(balance)


@pytest.mark.slow
def test_pydantic_is_imported_only_for_a_type_that_needs_it():
    program = """
import greenroom, ipaddress, pathlib, sys
def read(path: pathlib.Path, lines: list[int] = [1]): ...
def ping(host: ipaddress.IPv4Address): ...
greenroom.tool(read).parse({"path": "a", "lines": ["2"]})
assert "pydantic" not in sys.modules
assert greenroom.tool(ping).parse({"host": "127.0.0.1"})["host"].is_loopback
"""
    subprocess.run([sys.executable, "-c", program], check=True)
