"""Reads a server's lists, page by page, so that one bad item does not lose the rest."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from greenroom.bus import Log

from .prompts import Prompt, PromptArgument
from .tools import ListedTool

log = Log("greenroom.mcp")

Page = TypeVar("Page", bound=types.PaginatedResult)

_ITEMS = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}
_MOST_PAGES = 1000


class Screen:
    """Client middleware that takes bad items out of a list, which the SDK would refuse whole."""

    def __init__(self, server: str) -> None:
        self.left_out: dict[str, str] = {}
        """Why each bad tool was left out, by its name."""
        self.untyped: set[str] = set()
        """The tools that are kept though a schema of theirs lacks its `type`."""
        self._server = server

    async def __call__(
        self, message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]
    ) -> dict[str, Any]:
        page = await call_next(message)
        method, version = message.method, message.context.protocol_version
        if not ((key := _ITEMS.get(method)) and isinstance(items := page.get(key), list)):
            return page
        validate_server_result(method, version, page | {key: []})
        kept = []
        for item in map(self._mended, items) if key == "tools" else items:
            try:
                validate_server_result(method, version, page | {key: [item]})
                kept.append(item)
            except ValidationError as error:
                self._leave_out(key, item, error)
        return page | {key: kept}

    def _mended(self, tool: Any) -> Any:
        """Arguments are always an object, and we have no use for the schema of the output."""
        if not isinstance(tool, dict):
            return tool
        schemas = [tool.get("inputSchema") or {}, tool.get("outputSchema")]
        if any(isinstance(schema, dict) and "type" not in schema for schema in schemas):
            self.untyped.add(str(tool.get("name")))
        given = {"type": "object"} | schemas[0] if isinstance(schemas[0], dict) else schemas[0]
        return {k: v for k, v in tool.items() if k != "outputSchema"} | {"inputSchema": given}

    def _leave_out(self, key: str, item: object, error: ValidationError) -> None:
        name = str(item.get("name") or "(no name)") if isinstance(item, dict) else "(no name)"
        first = error.errors()[0]
        reason = f"its {'.'.join(map(str, first['loc'][2:])) or 'entry'} is wrong: {first['msg']}"
        if key == "tools":
            self.left_out[name] = reason
        else:
            log.warning("MCP item left out", server=self._server, list=key, name=name, why=reason)


async def _pages(fetch: Callable[..., Awaitable[Page]]) -> list[Page]:
    """An empty cursor is a cursor, yet some servers end with one, and then repeat or refuse."""
    pages: list[Page] = []
    cursor, seen = None, set[str | None]()
    while cursor not in seen:
        if len(pages) == _MOST_PAGES:
            raise MCPError(types.INTERNAL_ERROR, f"its list has over {_MOST_PAGES:,} pages")
        seen.add(cursor)
        try:
            pages.append(await fetch(cursor=cursor))
        except MCPError as error:
            if cursor != "" or _is_loss(error):
                raise
            break
        cursor = pages[-1].next_cursor
    return pages


def _is_loss(error: Exception) -> bool:
    return isinstance(error, (ConnectionClosedError, SessionNotFoundError))


async def tools(client: Client) -> list[ListedTool]:
    if client.server_capabilities.tools is None:
        return []
    return [
        ListedTool(
            each.name,
            each.description or each.title or "",
            each.input_schema,
            bool(each.annotations and each.annotations.read_only_hint),
        )
        for page in await _pages(client.list_tools)
        for each in page.tools
    ]


async def prompts(client: Client, server: str) -> list[Prompt]:
    if client.server_capabilities.prompts is None:
        return []
    found = {each.name: each for page in await _pages(client.list_prompts) for each in page.prompts}
    return [
        Prompt(
            server,
            each.name,
            each.description or each.title or "",
            tuple(
                PromptArgument(given.name, given.description or "", bool(given.required))
                for given in each.arguments or ()
            ),
        )
        for each in found.values()
    ]


async def has_resources(client: Client, seconds: float) -> bool:
    """Many servers declare resources and have none. No trouble here costs a server its tools."""
    if client.server_capabilities.resources is None:
        return False
    try:
        async with asyncio.timeout(seconds):
            page = await _resource_page(client, None)
            return bool(page.resources or page.next_cursor or await _templates(client))
    except (TimeoutError, MCPError, ValidationError) as error:
        if _is_loss(error):
            raise
        return True  # the model will read the error, if it lasts


async def resources(client: Client, cursor: str | None) -> str:
    """One page of resources as JSON, for a model. The first also has the templates."""
    page = await _resource_page(client, cursor)
    found: dict[str, object] = {"resources": [*map(_brief, page.resources)]}
    if cursor is None and (templates := await _templates(client)):
        found["templates"] = [*map(_brief, templates)]
    if page.next_cursor not in (None, cursor):
        found["next_cursor"] = page.next_cursor
    return json.dumps(found, ensure_ascii=False)


async def _resource_page(client: Client, cursor: str | None) -> types.ListResourcesResult:
    try:
        return await client.list_resources(cursor=cursor)
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:
            raise
        return types.ListResourcesResult(resources=[])


async def _templates(client: Client) -> list[types.ResourceTemplate]:
    try:
        pages = await _pages(client.list_resource_templates)
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:
            raise
        return []
    return [
        *{each.uri_template: each for page in pages for each in page.resource_templates}.values()
    ]


def _brief(item: types.Resource | types.ResourceTemplate) -> dict[str, Any]:
    wanted = {"uri", "uri_template", "name", "description", "mime_type", "size"}
    return {key: value for key, value in item.model_dump(include=wanted).items() if value}
