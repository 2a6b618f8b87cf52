"""The OpenAPI document, drawn from the table of calls."""

from importlib.metadata import version
from typing import Any

import msgspec

from greenroom.client import TABLE, Stream, wire
from greenroom.client.calls import Request

from .failures import STATUS
from .roles import role_for

Json = dict[str, Any]


def document() -> Json:
    replies = [kind.route.reply for kind in TABLE]
    schemas, components = msgspec.json.schema_components(
        [wire.Failure, *replies, *TABLE], ref_template="#/components/schemas/{name}"
    )
    paths: Json = {}
    for kind, reply in zip(TABLE, schemas[1:], strict=False):
        operation = _operation(kind, components.pop(kind.__name__), reply)
        paths.setdefault(kind.route.path, {})[kind.route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "greenroom", "version": version("greenroom")},
        "servers": [{"url": "."}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": {"Failure": {"description": "An error.", "content": _json(schemas[0])}},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(kind: type[Request], arguments: Json, reply: Json) -> Json:
    route, fields, required = kind.route, arguments["properties"], arguments["required"]
    parameters = [
        {
            "name": name,
            "in": "path",
            "required": True,
            "schema": fields.pop(name) | {"minLength": 1},
        }
        for name in route.path_fields
    ]
    operation: Json = {"operationId": kind.__name__, "summary": kind.__doc__}
    operation["x-role"] = role = role_for(kind)
    if route.has_body:
        required = [name for name in required if name in fields]
        body = {"type": "object", "properties": fields, "additionalProperties": False}
        content = _json(body | {"required": required})
        operation["requestBody"] = {"required": bool(required), "content": content}
    else:
        for name, schema in fields.items():
            shape = {"content": _json(schema)} if name == "metadata" else {"schema": schema}
            parameters.append({"name": name, "in": "query", "required": name in required, **shape})
    if not kind.whole_runtime and role != "operator":
        tenant = {"name": wire.TENANT_HEADER, "in": "header", "schema": {"type": "string"}}
        parameters.append(tenant | {"description": "Act within this tenant."})
    if route.method != "GET":
        parameters.append({"name": wire.KEY_HEADER, "in": "header", "schema": {"type": "string"}})
    success: Json = {"description": "Done."}
    if issubclass(kind, Stream) and route.reply is str:
        success["content"] = {"text/plain": {"schema": reply}}
    elif issubclass(kind, Stream):
        success["content"] = {"text/event-stream": {"schema": _frame(reply)}}
        if "after" in fields:
            parameters.append({"name": "Last-Event-ID", "in": "header", "schema": fields["after"]})
    elif route.status != 204:
        success["content"] = _json(reply)
    failure = {"$ref": "#/components/responses/Failure"}
    failures = {str(status): failure for status in sorted(set(STATUS.values()))}
    return operation | {
        "parameters": parameters,
        "responses": {str(route.status): success} | failures,
    }


def _frame(event: Json) -> Json:
    """One server-sent event."""
    text = {"type": "string"}
    data = text | {"contentMediaType": "application/json", "contentSchema": event}
    return {"type": "object", "properties": {"event": text, "id": text, "data": data}}


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}
