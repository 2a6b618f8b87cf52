"""Makes a request that passed its deadline do so again on replay.

The framework enforces a deadline by cancelling the request. `HostedTurn` would have each replay
wait out that deadline again; this raises the timeout at once.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import anyio
from pydantic_ai.exceptions import ModelRequestTimeout

from greenroom.actors import ModelStream

from ..requests import Ask
from ..turn import HostedTurn


class Deadlines:
    """For one run, whose requests are made one at a time."""

    def __init__(self, turn: HostedTurn) -> None:
        self._turn = turn
        self._number = 0

    async def request(
        self, model: str, seconds: float, send: Callable[[Ask], Awaitable[Any]], ask: Ask
    ) -> Any:
        """Return `send(ask)`, unless it timed out in an earlier run of this turn."""
        self._number += 1
        number = self._number

        async def time_out(stream: ModelStream) -> None:
            raise ModelRequestTimeout(model, seconds)

        if number in self._turn.checkpoints():
            with suppress(Exception):
                await send(time_out)  # so that later requests keep their places
            raise ModelRequestTimeout(model, seconds)
        try:
            return await send(ask)
        except asyncio.CancelledError:
            with anyio.CancelScope(shield=True):  # a run that is being suspended stores nothing
                await self._turn.checkpoint(f"timed out {number}", number)
            raise
