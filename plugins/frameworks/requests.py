"""One model request of a framework, as a model that the session can meter."""

from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any

from greenroom.actors import Model, ModelReply, ModelRequest, ModelStream, Usage

from ..models.prices import PriceEntry

Ask = Callable[[ModelStream], Awaitable[Any]]
"""Makes the request, tells the stream all its text and its usage, and returns the reply as JSON."""

_prices = lru_cache(256)(PriceEntry)


class RequestModel(Model):
    """Made for each request, so that its text and usage are told apart from those beside it."""

    reply: Any = None

    def __init__(self, name: str, url: str, ask: Ask) -> None:
        self.name = name
        self._ask = ask
        self._price = _prices(url, name.partition(":")[2])

    async def generate(self, request: ModelRequest, stream: ModelStream) -> ModelReply:
        self._price.start()
        try:
            self.reply = await self._ask(stream)
        except Exception:
            await self._price.loaded()
            stream.reset()  # the framework may try again, so what was streamed is not an answer
            raise
        await self._price.loaded()
        return ModelReply(())

    def price(self, usage: Usage) -> float | None:
        return self._price.price(usage)
