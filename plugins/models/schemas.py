"""Rewrites a JSON Schema into the part of the standard that model servers understand."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from greenroom.actors import ToolSpec

from .calls import read_json, write_json

Schema = dict[str, Any]

_MOST_EXPANSIONS = 200  # references that share references can double in size at every level
_KEPT = ("type", "enum", "const", "description")
_FORMATS = ("date-time", "date", "time", "duration", "email", "uuid")

_RULES = {
    "anyOf": "The arguments must fit at least one of these schemas",
    "oneOf": "The arguments must fit exactly one of these schemas",
    "allOf": "The arguments must fit all of these schemas",
    "enum": "The arguments must be one of these objects",
    "not": "The arguments must not fit this schema",
}
"""The keywords that servers refuse at the top of a tool's schema, and how each is put in words."""
_CHOICES = ("anyOf", "oneOf", "allOf")
_INTO_A_CHOICE = re.compile(r"#/(anyOf|oneOf|allOf)/(\d+)")
_HOLD_SCHEMAS = (
    *(*_CHOICES, "not", "if", "then", "else", "items", "prefixItems", "contains"),
    *("additionalItems", "additionalProperties", "unevaluatedItems", "unevaluatedProperties"),
)
_HOLD_NAMED_SCHEMAS = (
    "properties",
    "patternProperties",
    "dependentSchemas",
    "$defs",
    "definitions",
)


def inlined(schema: Schema) -> Schema:
    """Put definitions in place of the references to them. Recursive ones stay references."""
    definitions = schema.get("$defs")
    if not definitions:
        return schema
    expansions, kept = 0, False

    def expand(node: Any, within: tuple[str, ...]) -> Any:
        nonlocal expansions, kept
        if isinstance(node, list):
            return [expand(item, within) for item in node]
        if not isinstance(node, dict):
            return node
        if isinstance(reference := node.get("$ref"), str):
            name = reference.removeprefix("#/$defs/")
            target = definitions.get(name)
            if isinstance(target, dict) and name not in within and expansions < _MOST_EXPANSIONS:
                expansions += 1
                beside = {key: value for key, value in node.items() if key != "$ref"}
                return expand(target | beside, (*within, name))
            kept = True
        return {key: expand(value, within) for key, value in node.items()}

    root: Schema = expand({key: value for key, value in schema.items() if key != "$defs"}, ())
    return root | {"$defs": definitions} if kept else root


def strict(schema: Schema) -> Schema | None:
    """The form that OpenAI and Anthropic enforce, or None if the schema has none.

    Objects are closed and all their fields required. Bounds and patterns are dropped: the prompt
    still states them, and the session checks them.
    """
    try:
        return _strict(inlined(schema))
    except LookupError:
        return None


def _strict(node: object) -> Schema:
    if not isinstance(node, dict) or "$ref" in node or "prefixItems" in node:
        raise LookupError
    result = {key: node[key] for key in _KEPT if key in node}
    if node.get("format") in _FORMATS:
        result["format"] = node["format"]
    if choices := node.get("anyOf") or node.get("oneOf"):
        return result | {"anyOf": [_strict(choice) for choice in choices]}
    if "enum" in node or "const" in node:
        values = node["enum"] if "enum" in node else [node["const"]]
        return {"type": "string"} | result if all(isinstance(v, str) for v in values) else result
    if "array" in node["type"]:
        result["items"] = _strict(node["items"])
    if "object" in node["type"]:
        fields = {name: _strict(field) for name, field in node["properties"].items()}
        result |= {"properties": fields, "required": list(fields), "additionalProperties": False}
    return result


def accepted_schema(spec: ToolSpec) -> ToolSpec:
    """A tool as servers accept it. One schema that they do not makes them refuse the whole request.

    Every array gets `items`. A choice at the top becomes one object with the properties of all its
    branches, and the description states the rule. What the tool took before still fits.
    """
    if (mended := _mended(write_json(spec.parameters))) is None:
        return spec
    parameters, rules = mended
    return ToolSpec(spec.name, "\n\n".join(filter(None, [spec.description, *rules])), parameters)


@lru_cache(maxsize=1024)  # every request offers the same tools, and encoding is the cheap part
def _mended(encoded: bytes) -> tuple[Schema, list[str]] | None:
    schema: Schema = read_json(encoded)
    rules: list[str] = []
    for node in _schemas_in(schema):
        _give_items(node)
    if (top := _resolved(schema, schema)).keys() & _RULES:
        schema, rules = _as_one_object(top)
    return None if schema == read_json(encoded) else (schema, rules)


def _schemas_in(root: Schema) -> Iterator[Schema]:
    """The schema and all within it. Defaults and examples are data, and are passed over."""
    waiting: list[object] = [root]
    while waiting:
        if isinstance(node := waiting.pop(), list):
            waiting += node
        elif isinstance(node, dict):
            yield node
            for keyword, value in node.items():
                if keyword in _HOLD_SCHEMAS:
                    waiting.append(value)
                elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
                    waiting += value.values()


def _give_items(node: Schema) -> None:
    """OpenAI takes only an object for `items`, so neither `false` nor an older draft's list."""
    kinds, items = node.get("type"), node.get("items")
    if "array" in (kinds if isinstance(kinds, list) else [kinds]) and not isinstance(items, dict):
        if isinstance(items, list) and items:
            node["prefixItems"] = items
        node["items"] = {}


def _resolved(node: object, root: Schema) -> Schema:
    """A schema together with the one that its own `$ref` points to."""
    if not isinstance(node, dict):
        return {}
    target: Any = root
    try:
        for step in node["$ref"].removeprefix("#/").split("/"):
            step = step.replace("~1", "/").replace("~0", "~")
            target = target[int(step) if isinstance(target, list) else step]
        return {**target, **{key: value for key, value in node.items() if key != "$ref"}}
    except (LookupError, AttributeError, TypeError, ValueError):
        return node


def _listed(node: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := node.get(keyword), list) else []


def _named(node: Schema, keyword: str = "properties") -> Schema:
    return value if isinstance(value := node.get(keyword), dict) else {}


def _as_one_object(top: Schema) -> tuple[Schema, list[str]]:
    _define_branches(top)
    expansions = 0

    def merge(node: Schema, within: list[Schema]) -> tuple[Schema, list[str]]:
        """The properties that a schema or its branches have, and those that all of them require."""
        nonlocal expansions
        if (expansions := expansions + 1) > _MOST_EXPANSIONS or node in within:
            return {}, []
        forms: dict[str, list[object]] = {}
        required = [name for name in _listed(node, "required") if isinstance(name, str)]
        for keyword in _CHOICES:
            branches = [merge(_resolved(b, top), [*within, node]) for b in _listed(node, keyword)]
            for properties, names in branches:
                for name, form in properties.items():
                    if form not in forms.setdefault(name, []):
                        forms[name].append(form)
                required += [
                    name
                    for name in names
                    if keyword == "allOf" or all(name in others for _, others in branches)
                ]
        merged = {name: it[0] if len(it) == 1 else {"anyOf": it} for name, it in forms.items()}
        return merged | _named(node), [*dict.fromkeys(required)]

    properties, required = merge(top, [])

    def brief(branch: object) -> Schema:
        """A branch without what the one object says already."""
        node = _resolved(branch, top)
        own: Schema = {n: {} if it == properties.get(n) else it for n, it in _named(node).items()}
        rest = {key: value for key, value in node.items() if (key, value) != ("type", "object")}
        return rest | {"properties": own} if own else rest

    stated = top | {key: [*map(brief, _listed(top, key))] for key in _CHOICES if key in top}
    rules = [
        f"{say}: {write_json(stated[key]).decode()}" for key, say in _RULES.items() if key in top
    ]
    schema = {key: value for key, value in top.items() if key not in _RULES}
    schema |= {"type": "object", "properties": properties}
    return schema | {"required": required} if required else schema, rules


def _define_branches(top: Schema) -> None:
    """Keep, among the definitions, each branch of the top's choices that a `$ref` points into."""
    for node in [*_schemas_in(top)]:
        if found := _INTO_A_CHOICE.match(str(node.get("$ref"))):
            name = found[1] + found[2]
            top["$defs"] = _named(top, "$defs") | {name: _resolved({"$ref": found[0]}, top)}
            node["$ref"] = f"#/$defs/{name}{node['$ref'][found.end() :]}"
