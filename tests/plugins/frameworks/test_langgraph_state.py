"""A graph's state as JSON, and the changes of it that are stored."""

import enum
import json
import sys
from base64 import b64encode
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("langgraph")

import ormsgpack
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, ChatMessage, HumanMessage, RemoveMessage
from langgraph.types import Command, Interrupt, Overwrite, Send
from pydantic import BaseModel

from greenroom.plugins.frameworks.langgraph.changes import changed, difference
from greenroom.plugins.frameworks.langgraph.codec import Codec

built = []


class Colour(enum.Enum):
    RED = "red"


class Pair(NamedTuple):
    left: int
    right: Colour


@dataclass(frozen=True)
class Box:
    size: int

    def __post_init__(self):
        built.append(self)


class Order(BaseModel):
    box: Box
    tags: set[str] = set()


def through_json(value):
    codec = Codec([])
    data, table = json.loads(json.dumps([codec.encode(value, adding=True), codec.table]))
    return Codec(table).decode(data)


@pytest.mark.parametrize(
    "value",
    [
        {"$": "tuple", 1: (2, b"\xff")},
        [float("inf"), 2**70, "\ud800", Decimal("1.5"), datetime(2020, 1, 1, tzinfo=UTC)],
        Pair(1, Colour.RED),
        Order(box=Box(1), tags={"a"}),
        Document("text", metadata={"page": 1}),
        [HumanMessage("a", mood="odd"), ChatMessage("b", role="x"), RemoveMessage("1")],
        AIMessage("", tool_calls=[{"name": "f", "args": {"$": 1}, "id": "1"}]),
        Command(goto=[Send("node", {"a": 1})], update={"notes": Overwrite([])}),
        Interrupt("why", "id"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_with_its_types(value):
    back = through_json(value)
    assert (back, type(back)) == (value, type(value))


def test_a_message_is_stored_once_until_it_is_changed_in_place():
    codec, message = Codec([]), AIMessage("a", id="1", additional_kwargs={"notes": []})
    codec.encode([[message], {"copy": message.model_copy(deep=True)}], adding=True)
    assert len(codec.table) == 1
    message.additional_kwargs["notes"].append(1)
    assert codec.decode(codec.encode(message, adding=True)).additional_kwargs == {"notes": [1]}
    assert codec.table[0]["additional_kwargs"] == {"notes": []}


def test_decoding_imports_nothing_and_calls_nothing(tmp_path, monkeypatch):
    (tmp_path / "not_loaded.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    built.clear()
    for name in ("not_loaded:Thing", f"{__name__}:through_json", "builtins:dict"):
        assert Codec([]).decode({"$": "record", "of": name, "is": {"a": 1}}) == {"a": 1}
    box = Codec([]).decode({"$": "record", "of": f"{__name__}:Box", "is": {"size": 2}})
    for target in (["not_loaded", "Thing"], [__name__, "Box"]):
        call = ormsgpack.packb(ormsgpack.Ext(0, ormsgpack.packb([*target, 3])))
        assert Codec([]).decode({"$": "packed", "as": "msgpack", "is": b64encode(call)}) == 3
    with pytest.raises(ValueError, match="unknown kind"):
        Codec([]).decode({"$": "packed", "as": "pickle", "is": ""})
    assert (box.size, built, "not_loaded" in sys.modules) == (2, [], False)


VALUES = st.recursive(
    st.sampled_from([None, True, 1, 1.0, "", "a" * 70, "a" * 80]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=6,
)


@given(VALUES, VALUES)
def test_a_change_makes_the_new_value_and_leaves_the_old(old, new):
    before = json.dumps(old)
    made = changed(old, difference(old, new))
    assert json.dumps(made, sort_keys=True) == json.dumps(new, sort_keys=True)
    assert json.dumps(old) == before
