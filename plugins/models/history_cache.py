"""Keeps the JSON of earlier messages, so that a request encodes only the end of its history.

History is kept in blocks of some messages. A block begins where the last ended, and ends before
an assistant's message, since no wire format looks across that point. It is used again only for the
very same `Message` objects, which are frozen and which it holds. So nothing has to tell the cache
of a compaction, an edit or a window that has moved: those only miss.

A message that has to be rewritten for a model is kept too, so that it is the same object each time.
"""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from operator import is_

from msgspec import Struct

from greenroom.actors import Message

from .attachments import files_of
from .body import WRITE_BYTES, Encoded

Wire = Callable[[Sequence[Message]], Sequence[object]]
"""Gives some messages in a wire format."""

_BLOCK_MESSAGES = 16
_MOST_BYTES = 64 << 20
_BYTES_A_MESSAGE = 400
_SWEEP_SECONDS = 60.0


class _Block(Struct, gc=False):
    messages: tuple[Message, ...]
    model: str
    quirks: Hashable
    encoded: Encoded
    used: bool = True

    @property
    def size(self) -> int:
        return len(self.encoded.json) + _BYTES_A_MESSAGE * len(self.messages)


class _Rewrite(Struct, gc=False):
    original: Message
    message: Message
    size: int
    used: bool = True


class HistoryCache:
    """When it is full it takes nothing new, since evicting would make every session miss in turn.

    A block is dropped once it has gone unused from one sweep to the next.
    """

    def __init__(self) -> None:
        self._blocks: dict[int, _Block] = {}  # by the `id` of their first message
        self._rewrites: dict[tuple[int, Hashable], _Rewrite] = {}
        self._sweeping: asyncio.TimerHandle | None = None
        self.size = 0

    def known(self, messages: Sequence[Message], model: str) -> int:
        """How many of the first messages this model has been sent before, just as they are."""
        at = 0
        while at < len(messages) and (block := self._find(messages, at, model)):
            at += len(block.messages)
        return at

    def encode(
        self, messages: Sequence[Message], wire: Wire, model: str, quirks: Hashable = None
    ) -> list[object]:
        """Like `wire(messages)`, for a `Body`. The model and the quirks must determine `wire`."""
        blocks: list[_Block] = []
        start = at = 0  # the messages from `start` up to `at` are in no block yet
        while at < len(messages):
            if messages[at].role != "assistant" and at:
                at += 1
                continue
            found = self._find(messages, at, model)
            if found and found.quirks != quirks:
                found = None
            if at - start >= (1 if found else _BLOCK_MESSAGES):
                run = tuple(messages[start:at])
                self._add(_Block(run, model, quirks, Encoded.of(wire(run))), blocks)
                start = at
            if found:
                found.used = True
                blocks.append(found)
                start = at = at + len(found.messages)
            else:
                at += 1
        return [*(block.encoded for block in blocks), *wire(messages[start:])]

    def rewritten(
        self, message: Message, how: Hashable, rewrite: Callable[[Message], Message]
    ) -> Message:
        """Like `rewrite(message)`. `how` must determine `rewrite`."""
        if kept := self._rewrites.get((id(message), how)):
            kept.used = True
            return kept.message
        new = rewrite(message)
        size = _BYTES_A_MESSAGE + len(new.text) + sum(len(f.data) for f in files_of(message))
        if self.size + size <= _MOST_BYTES:
            self._rewrites[id(message), how] = _Rewrite(message, new, size)
            self.size += size
            self._sweep_later()
        return new

    def forget(self, messages: Sequence[Message]) -> None:
        for message in messages:
            if block := self._blocks.get(id(message)):
                self._drop(block)

    def clear(self) -> None:
        if self._sweeping:
            self._sweeping.cancel()
        self._blocks, self._rewrites, self._sweeping, self.size = {}, {}, None, 0

    def _find(self, messages: Sequence[Message], start: int, model: str) -> _Block | None:
        block = self._blocks.get(id(messages[start]))
        if block is None or block.model != model:
            return None
        end = start + len(block.messages)
        fits = end < len(messages) and messages[end].role == "assistant"
        return block if fits and all(map(is_, block.messages, messages[start:end])) else None

    def _add(self, block: _Block, blocks: list[_Block]) -> None:
        """Append a new block to a request's `blocks`, joined to the last if that one is short."""
        if len(block.messages) < _BLOCK_MESSAGES:  # a window has moved, and soon will again
            blocks.append(block)
            return
        if blocks and len((last := blocks[-1]).encoded.json) < WRITE_BYTES and self._drop(last):
            blocks.pop()
            block.messages = last.messages + block.messages
            block.encoded = Encoded(last.encoded.json + block.encoded.json)
        blocks.append(block)
        self._drop(block)
        if self.size + block.size <= _MOST_BYTES:
            self._blocks[id(block.messages[0])] = block
            self.size += block.size
            self._sweep_later()

    def _drop(self, block: _Block) -> bool:
        """Forget the block that begins where this one does, and say whether it is this one."""
        if kept := self._blocks.pop(id(block.messages[0]), None):
            self.size -= kept.size
        return kept is block

    def _sweep_later(self) -> None:
        if self.size and not self._sweeping:
            self._sweeping = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        self._blocks = {key: block for key, block in self._blocks.items() if block.used}
        self._rewrites = {key: each for key, each in self._rewrites.items() if each.used}
        kept: list[_Block | _Rewrite] = [*self._blocks.values(), *self._rewrites.values()]
        self._sweeping, self.size = None, sum(each.size for each in kept)
        for each in kept:
            each.used = False
        self._sweep_later()
