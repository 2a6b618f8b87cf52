"""One model request of a framework, as a model that the session can meter."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any

from greenroom.actors import Model, ModelReply, ModelRequest, ModelStream, TurnFailed, Usage

from ..models.prices import PriceEntry

Ask = Callable[[ModelStream], Awaitable[Any]]
"""Makes the request, tells the stream all its text and its usage, and returns the reply as JSON."""

_prices = lru_cache(256)(PriceEntry)


class RequestModel(Model):
    """Made for each request, so that its text and usage are told apart from those beside it."""

    reply: Any = None
    _stream: ModelStream | None = None

    def __init__(self, name: str, url: str, ask: Ask, request: ModelRequest) -> None:
        self.name = name
        self.request = request
        """What hooks are shown. The framework makes the real request, so it cannot be changed."""
        self._ask = ask
        self._price = _prices(url, name.partition(":")[2])

    async def generate(self, request: ModelRequest, stream: ModelStream) -> ModelReply:
        if request is not self.request:
            raise TurnFailed(
                "a hook rewrote the request, which a hosted agent cannot take", "denied"
            )
        self._stream = stream
        self._price.start()
        try:
            self.reply = await _until_cancelled(self._ask(stream))
        except Exception:
            await self._price.loaded()
            self.give_up()  # the framework may try again
            raise
        await self._price.loaded()
        return ModelReply(())

    def give_up(self) -> None:
        """Take back what has been streamed. Its usage still counts."""
        if self._stream:
            self._stream.reset()

    async def has_price(self) -> bool | None:
        return await self._price.is_known()

    def price(self, usage: Usage) -> float | None:
        return self._price.price(usage)


async def _until_cancelled(work: Awaitable[Any]) -> Any:
    """Clients time each chunk with `wait_for`, which before Python 3.12 can lose a cancel."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task])
    finally:
        while task.cancel():
            await asyncio.wait([task], timeout=0.5)
    return task.result()
