"""A request's JSON in pieces, so that a long history is sent without being copied whole."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from msgspec import Struct

from .calls import write_json

WRITE_BYTES = 128 * 1024
"""A piece of this size is sent as it is. Smaller ones are joined first."""


class Encoded(Struct, frozen=True, gc=False):
    """Stands among a request's `messages` or `input` for one or more that are JSON already."""

    json: bytes
    """Each has a comma after it."""

    @classmethod
    def of(cls, messages: Iterable[object]) -> "Encoded":
        return cls(write_json([*messages])[1:-1] + b",")


class Body:
    """Raises `TypeError` if `fields` are not JSON. Bodies are equal if their bytes are."""

    def __init__(self, fields: dict[str, Any]) -> None:
        key = next((name for name in fields if name in ("messages", "input")), "messages")
        messages = fields.get(key)
        if not (messages and isinstance(messages, list)):
            self._pieces = [write_json(fields)]
            return
        others = {name: value for name, value in fields.items() if name != key}
        self._pieces = [write_json(others | {key: []}).removesuffix(b"]}")]
        for is_encoded, run in groupby(messages, lambda each: type(each) is Encoded):
            self._pieces += [each.json for each in (run if is_encoded else [Encoded.of(run)])]
        self._pieces[-1:] = self._pieces[-1].removesuffix(b","), b"]}"

    def __len__(self) -> int:
        return sum(map(len, self._pieces))

    def __bytes__(self) -> bytes:
        return b"".join(self._pieces)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and bytes(self) == bytes(other)

    def writes(self) -> Iterator[memoryview]:
        """Its bytes, in slices that are worth a system call and that a socket's buffer can hold."""
        start = size = 0
        for end, piece in enumerate(self._pieces, 1):
            size += len(piece)
            if size >= WRITE_BYTES or end == len(self._pieces):
                joined = memoryview(b"".join(self._pieces[start:end]))
                for at in range(0, size, 2 * WRITE_BYTES):
                    yield joined[at : at + 2 * WRITE_BYTES]
                start, size = end, 0


class BodyPayload(aiohttp.Payload):
    _value: Body
    _autoclose = True  # it holds nothing to close

    def __init__(self, body: Body) -> None:
        super().__init__(body, content_type="application/json")
        self._size = len(body)

    async def write(self, writer: AbstractStreamWriter) -> None:
        for data in self._value.writes():
            await writer.write(data)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return bytes(self._value).decode(encoding, errors)
