"""Turns a tool's result, a resource or a prompt into text, images and documents."""

import asyncio
import base64
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from urllib.parse import unquote

from mcp import types
from msgspec.structs import replace

from greenroom.actors import Document, Image, Message, Text, ToolOutput
from greenroom.bus import InvalidArgument
from greenroom.kernel import well_formed

_Block = types.ContentBlock | types.TextResourceContents | types.BlobResourceContents
_Piece = str | Image | Document

_MODEL_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_MAY_BE_DOCUMENT = re.compile(
    r"|text/.*|.*\+(json|xml|yaml)"
    r"|application/(x-)?(pdf|octet-stream|(nd)?json|xml|yaml|toml|sql|javascript|sh)"
)
_CHARSET = re.compile(r';\s*charset="?([\w-]+)', re.IGNORECASE)
_LONGEST_NAME = 200


async def tool_output(result: types.CallToolResult) -> ToolOutput:
    pieces = await _pieces(result.content)
    data = result.structured_content
    if data is not None and not _holds([each for each in pieces if isinstance(each, str)], data):
        pieces.append(json.dumps(data, ensure_ascii=False))
    return _output(pieces, result.is_error)


async def resource_output(result: types.ReadResourceResult) -> ToolOutput:
    """One resource is its bare content. Of several, as a folder gives, each is named."""
    if len(result.contents) == 1:
        return _output(await _pieces(result.contents))
    blocks = [types.EmbeddedResource(resource=each) for each in result.contents]
    return _output(await _pieces(blocks))


async def prompt_messages(result: types.GetPromptResult) -> list[Message]:
    """MCP gives a message one part, so neighbours of one role are joined."""
    groups: list[tuple[types.Role, list[_Block]]] = []
    for message in result.messages:
        if not groups or groups[-1][0] != message.role:
            groups.append((message.role, []))
        groups[-1][1].append(message.content)
    messages = []
    for role, blocks in groups:
        output = _output(await _pieces(blocks))
        text = [Text(well_formed(output.text))] if output.text else []
        messages.append(Message(role, (*text, *output.images, *output.documents)))
    return messages


def _output(pieces: Sequence[_Piece], error: bool = False) -> ToolOutput:
    return ToolOutput(
        "\n".join(each for each in pieces if isinstance(each, str)),
        [each for each in pieces if isinstance(each, Image)],
        error=error,
        documents=[each for each in pieces if isinstance(each, Document)],
    )


def _holds(texts: list[str], data: object) -> bool:
    """Whether the texts already say all that `data` does.

    SDKs wrap a result that is not an object as `{"result": value}`, and give each item of a list a
    text of its own.
    """
    values = [_as_json(text) for text in texts]
    if data in values:
        return True
    match data:
        case {"result": inner, **others} if not others:
            return inner in values or inner in texts or (bool(texts) and inner in (values, texts))
        case {"content": str(inner), **others} if not others:
            return inner in texts
    return False


def _as_json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


async def _pieces(blocks: Sequence[_Block]) -> list[_Piece]:
    def convert() -> list[_Piece]:
        return [piece for block in blocks for piece in _convert(block)]

    if all(isinstance(block, (types.TextContent, types.TextResourceContents)) for block in blocks):
        return convert()
    return await asyncio.to_thread(convert)  # finding a file's encoding takes a while


def _convert(block: _Block) -> Iterable[_Piece]:
    match block:
        case types.TextContent() | types.TextResourceContents():
            return [block.text]
        case types.ResourceLink():
            about = f" {block.description}" if block.description else ""
            return [f"[resource {block.name}: {block.uri}]{about}"]
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return [f"[resource {resource.uri}]", resource.text]
        case types.EmbeddedResource():
            return _convert(block.resource)
        case types.BlobResourceContents():
            name = unquote(block.uri.partition("?")[0].rstrip("/").rpartition("/")[2])
            return [_file(block.blob, block.mime_type, f"resource {block.uri}", name)]
        case types.ImageContent() | types.AudioContent():
            return [_file(block.data, block.mime_type, block.type, "")]
    return [f"[{block.type}, which cannot be shown]"]


def _file(encoded: str, given_type: str | None, what: str, name: str) -> _Piece:
    media_type = (given_type or "").partition(";")[0].strip().lower()
    with suppress(ValueError, LookupError, InvalidArgument):
        data = base64.b64decode(encoded)
        if media_type in _MODEL_IMAGES:
            return Image(data, media_type)
        if _MAY_BE_DOCUMENT.fullmatch(media_type):
            if media_type.startswith("text/") and (charset := _CHARSET.search(given_type or "")):
                data = data.decode(charset[1]).encode()
            document = Document.from_bytes(data, well_formed(name)[:_LONGEST_NAME])
            is_text = document.text is not None and re.fullmatch(
                r"text/[a-z0-9.+-]{1,99}", media_type
            )
            return replace(document, media_type=media_type) if is_text else document
    return f"[{what} of type {given_type or 'unknown'}, which cannot be shown]"
