"""Rewrites a JSON Schema into the part of the standard that model servers understand."""

from typing import Any

Schema = dict[str, Any]

_MOST_EXPANSIONS = 200  # references that share references can double in size at every level
_KEPT = ("type", "enum", "const", "description")
_FORMATS = ("date-time", "date", "time", "duration", "email", "uuid")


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
