import copy
import json
from itertools import combinations
from typing import Annotated, Any, Literal

import msgspec
import pytest
from jsonschema import Draft202012Validator

from greenroom.actors import ToolSpec
from greenroom.plugins.models import Anthropic, Ollama, OpenAI
from greenroom.plugins.models.schemas import accepted_schema, inlined, strict
from tests.plugins.models.asking import ask


class Line(msgspec.Struct):
    count: Annotated[int, msgspec.Meta(ge=1)]
    unit: Literal["g", "kg"] = "g"


class Order(msgspec.Struct):
    lines: list[Line]
    title: str | None = None


class Tree(msgspec.Struct):
    children: "list[Tree]"


def closed(**fields):
    whole = {"properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "object", **whole}


def test_a_strict_schema_has_closed_objects_and_no_references_or_bounds():
    line = closed(count={"type": "integer"}, unit={"type": "string", "enum": ["g", "kg"]})
    assert strict(msgspec.json.schema(Order)) == closed(
        lines={"type": "array", "items": line},
        title={"anyOf": [{"type": "string"}, {"type": "null"}]},
    )


@pytest.mark.parametrize("kind", [Tree, dict[str, int], tuple[int, str], list[Any]])
def test_what_a_strict_schema_cannot_say_is_not_narrowed_to_fit(kind):
    assert strict(msgspec.json.schema(kind)) is None


def test_a_recursive_schema_keeps_its_definitions():
    schema = inlined(msgspec.json.schema(Tree))
    assert schema["properties"]["children"]["items"] == {"$ref": "#/$defs/Tree"}
    assert "Tree" in schema["$defs"]


def test_references_that_double_at_every_level_stay_small():
    levels = {f"n{i}": {"anyOf": [{"$ref": f"#/$defs/n{i + 1}"}] * 2} for i in range(60)}
    assert len(str(inlined({"$ref": "#/$defs/n0", "$defs": levels}))) < 50_000


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def fields(*required, **properties):
    return {"type": "object", "properties": properties, "required": [*required]}


def accepted(schema):
    """It also checks that the tool's own schema is left as it was."""
    before = copy.deepcopy(schema)
    spec = accepted_schema(ToolSpec("find", "Finds.", schema))
    assert schema == before
    Draft202012Validator.check_schema(spec.parameters)
    return spec


def test_a_schema_that_servers_take_is_left_alone():
    data = {"default": {"type": "array"}, "examples": [{"type": "array"}]}
    schema = fields(anyOf=TEXT, type={"enum": ["array"]}, value={"anyOf": [TEXT, NUMBER]} | data)
    spec = ToolSpec("find", "Finds.", schema)
    assert accepted_schema(spec) is spec


def test_every_array_gets_items():
    def schema(**items):
        array = {"type": "array", **items}
        maybe, nested = {"type": ["array", "null"], **items}, {"type": "array", "items": array}
        deep = {"anyOf": [{"additionalProperties": array}, {"prefixItems": [array]}]}
        return fields(items=array, b=maybe, c=nested, d=deep) | {"$defs": {"Rows": array}}

    for items in ({}, {"items": True}, {"items": None}):
        assert accepted(schema(**items)) == ToolSpec("find", "Finds.", schema(items={}))


def test_a_tuple_keeps_its_types():
    for pair in ({"items": [TEXT, NUMBER]}, {"prefixItems": [TEXT, NUMBER], "items": False}):
        sent = accepted(fields(pair={"type": "array", **pair})).parameters["properties"]["pair"]
        assert sent == {"type": "array", "prefixItems": [TEXT, NUMBER], "items": {}}


def test_a_choice_at_the_top_becomes_one_object_and_a_rule_in_words():
    by_id = fields("by", "id", by={"const": "id"}, id=NUMBER)
    by_name = fields("by", "name", by={"const": "name"}, name=TEXT)
    spec = accepted({"oneOf": [by_id, {"$ref": "#/$defs/Name"}], "$defs": {"Name": by_name}})
    by = {"anyOf": [{"const": "id"}, {"const": "name"}]}
    assert spec.parameters == fields("by", by=by, id=NUMBER, name=TEXT) | {
        "$defs": {"Name": by_name}
    }
    assert spec.description == (
        "Finds.\n\nThe arguments must fit exactly one of these schemas: "
        '[{"properties":{"by":{"const":"id"},"id":{}},"required":["by","id"]},'
        '{"properties":{"by":{"const":"name"},"name":{}},"required":["by","name"]}]'
    )


A, B = fields("a", a=TEXT), fields("b", b=NUMBER)
TOPS = {
    "one of two is required": fields(a=TEXT, b=NUMBER) | {"anyOf": [A, {"required": ["b"]}]},
    "all of": {"allOf": [A, B]},
    "nested": {"allOf": [A, {"oneOf": [B, fields("c", c=TEXT)]}]},
    "not": fields(a=TEXT, b=NUMBER) | {"not": {"required": ["a", "b"]}},
    "enum": {"enum": [{"a": "x"}, {"b": 1}]},
    "or null": {"anyOf": [A, {"type": "null"}, False]},
    "behind a reference": {"$ref": "#/definitions/T", "definitions": {"T": {"anyOf": [A, B]}}},
    "a reference into a branch": {"anyOf": [A, fields("c", c={"$ref": "#/anyOf/0/properties/a"})]},
}


@pytest.mark.parametrize("top", TOPS)
def test_whatever_a_tool_took_it_still_takes(top):
    spec = accepted(TOPS[top])
    assert spec.parameters["type"] == "object" and "The arguments must" in spec.description
    assert not spec.parameters.keys() & {"anyOf", "oneOf", "allOf", "enum", "not", "$ref"}
    own, sent = Draft202012Validator(TOPS[top]), Draft202012Validator(spec.parameters)
    values = [("a", "x"), ("b", 1), ("c", "y")]
    tried = [dict(some) for size in range(4) for some in combinations(values, size)]
    fitting = [*filter(own.is_valid, tried)]
    assert fitting and all(map(sent.is_valid, fitting))


def test_choices_that_double_at_every_level_or_hold_themselves_are_merged_quickly():
    levels = {f"n{i}": A | {"anyOf": [{"$ref": f"#/$defs/n{(i + 1) % 60}"}] * 2} for i in range(60)}
    spec = accepted({"$ref": "#/$defs/n0", "$defs": levels})
    assert spec.parameters["properties"] == A["properties"]


@pytest.mark.parametrize(
    "odd", [None, 1, "a", [1, None], [{"properties": 1, "required": [{}]}], {}]
)
def test_a_choice_that_is_no_schema_raises_nothing(odd):
    schema = {"anyOf": odd, "allOf": [{"$ref": odd}, {"$ref": "#/allOf/9"}], "$defs": odd}
    assert "anyOf" not in accepted_schema(ToolSpec("find", "", schema)).parameters


@pytest.mark.parametrize("kind", [OpenAI, Anthropic, Ollama, "responses"])
async def test_every_format_sends_the_accepted_schema(connect, kind):
    model, server = await (connect(OpenAI, api=kind) if kind == "responses" else connect(kind))
    schema = fields(rows={"type": "array"}) | {"anyOf": [A, B]}
    await ask(model, tools=[ToolSpec("find", "Finds.", schema)])
    sent = json.dumps(server.requests[-1]["tools"])
    assert '"items": {}' in sent and "at least one of" in sent and "anyOf" not in sent
