"""Bounds the memory that requests' bodies take: all of them together, and each once decoded."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

import msgspec
from litestar import Request
from msgspec import Raw, Struct

from greenroom.actors.values.checks import MOST_DOCUMENTS
from greenroom.bus import InvalidArgument
from greenroom.client import calls
from greenroom.kernel import LimitExceeded, Limits

_SMALL_BYTES = 64 * 1024
_CHEAP_BYTES = 1024 * 1024
_SILENT_SECONDS = 30.0
_AS_LONG_AS_A_MESSAGE = ("data", "arguments")
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'[]{},:"'))
_PUNCTUATION_A_FILE = 32


class Bodies:
    """Reads bodies. Large ones wait their turn, unread, while others hold `longest` bytes."""

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._held = 0
        self._waiting: deque[asyncio.Event] = deque()

    @asynccontextmanager
    async def read(self, request: Request[Any, Any, Any]) -> AsyncIterator[bytearray]:
        """The body, which counts as held until the block ends."""
        body, announced = bytearray(), request.content_length
        if announced is not None and announced <= _SMALL_BYTES:
            yield bytearray(await request.body())
            return
        chunks = request.stream()
        if await _read_into(body, chunks, _SMALL_BYTES):
            yield body
            return
        async with self._room(max(announced or self._longest, len(body))):
            await _read_into(body, chunks, self._longest)
            yield body

    @asynccontextmanager
    async def _room(self, size: int) -> AsyncIterator[None]:
        self._waiting.append(woken := asyncio.Event())
        try:
            while self._waiting[0] is not woken or self._held > self._longest:
                woken.clear()
                await woken.wait()
            self._held += size
        finally:
            self._waiting.remove(woken)
            self._wake_next()
        try:
            yield
        finally:
            self._held -= size
            self._wake_next()

    def _wake_next(self) -> None:
        if self._waiting:
            self._waiting[0].set()


async def _read_into(body: bytearray, chunks: AsyncIterator[bytes], most: int) -> bool:
    """Read until `body` is longer than `most`, and say whether it ended before that."""
    try:
        while len(body) <= most:
            async with asyncio.timeout(_SILENT_SECONDS):  # or it would keep its room for ever
                chunk = await anext(chunks, None)
            if chunk is None:
                return True
            body += chunk
    except TimeoutError:
        raise InvalidArgument(f"no more of the body came for {_SILENT_SECONDS:g} s") from None
    return False


def check_fields(kind: type[calls.Request], body: bytearray, limits: Limits) -> None:
    """Refuse a long body with a field that is surely past its limit, without decoding it.

    Decoded, `[],` takes 25 times its size. Spaces and escapes can make JSON far longer than it is
    when stored, but its punctuation stays, and that bounds the number of values. So a field is
    refused if its punctuation alone is too long. The runtime makes the exact check of the rest.
    """
    if len(body) <= _CHEAP_BYTES:
        return
    for name, raw in msgspec.structs.asdict(_split(kind, body)).items():
        text = memoryview(raw)
        if bytes(text[:1]) == b'"':
            continue
        limit = limits.message_bytes if name in _AS_LONG_AS_A_MESSAGE else limits.metadata_bytes
        files = {"images": limits.message_images, "documents": MOST_DOCUMENTS}.get(name)
        most = _PUNCTUATION_A_FILE * files if files else limit
        size = 0
        for start in range(0, len(text), _CHEAP_BYTES):
            size += len(bytes(text[start : start + _CHEAP_BYTES]).translate(None, _NOT_PUNCTUATION))
            if size > max(most, _CHEAP_BYTES):
                if files:
                    raise LimitExceeded(f"a message has at most {files:,} {name}")
                limits.check_size(size, name, limit)


def _split(kind: type[calls.Request], body: bytearray) -> Struct:
    """The body's fields, as views of its bytes."""
    decode = _splitter(kind).decode
    try:
        try:
            return decode(body)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:  # perhaps only for half a surrogate pair, which is allowed
            return decode(body.replace(b"\\ud", b"\\u0").replace(b"\\uD", b"\\u0"))
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"the request is not valid: {error!s:.200}") from None


@cache
def _splitter(kind: type[calls.Request]) -> msgspec.json.Decoder[Struct]:
    fields = [(name, Raw, Raw()) for name in kind.__struct_fields__]
    return msgspec.json.Decoder(msgspec.defstruct("Body", fields, forbid_unknown_fields=True))
