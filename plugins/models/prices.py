"""Prices and context windows, from the table that ships with genai-prices."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property
from typing import TYPE_CHECKING

from greenroom.actors import Usage

if TYPE_CHECKING:
    from genai_prices import types
    from genai_prices.data_snapshot import DataSnapshot


class PriceEntry:
    """One model's entry. It is found by the server's URL, so a compatible server has none."""

    def __init__(self, url: str, model: str) -> None:
        self._url = url
        self._model = model
        self._may_be_listed = url.startswith("https://")  # local servers never load the table

    def start(self) -> None:
        if self._may_be_listed:
            _table()

    async def loaded(self) -> None:
        """After this, the other methods do not block."""
        if self._may_be_listed and not _table().done():
            await asyncio.shield(asyncio.wrap_future(_table()))

    async def is_known(self) -> bool | None:
        """None for a server that is in no table, but may report each request's cost itself."""
        await self.loaded()
        if self.price(Usage(1, 1)) is not None:
            return True
        return None if self._may_be_listed and self._entry is None else False

    def context_window(self) -> int | None:
        return self._entry[1].context_window if self._entry else None

    def price(self, usage: Usage) -> float | None:
        if self._entry is None:
            return None
        import genai_prices

        provider, model = self._entry
        with suppress(ValueError):  # counts that contradict each other
            tokens = genai_prices.Usage(
                input_tokens=usage.prompt_tokens,
                output_tokens=usage.completion_tokens,
                cache_read_tokens=usage.cache_read_tokens,
                cache_write_tokens=usage.cache_write_tokens,
            )
            found = model.calc_price(tokens, provider)
            # The table cannot tell a free model from one whose price it lacks.
            if found.model_price.input_mtok or found.model_price.output_mtok:
                return float(found.total_price)
        return None

    @cached_property
    def _entry(self) -> "tuple[types.Provider, types.ModelInfo] | None":
        if self._may_be_listed:
            with suppress(LookupError):
                return _table().result().find_provider_model(self._model, None, None, self._url)
        return None


@cache
def _table() -> "Future[DataSnapshot]":
    """Importing the table takes most of a second, so a thread does it during the first request."""
    thread = ThreadPoolExecutor(1, "greenroom-prices")
    try:
        return thread.submit(_load)
    finally:
        thread.shutdown(wait=False)


def _load() -> "DataSnapshot":
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot()
