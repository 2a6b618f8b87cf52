"""Runs the calls of one reply that have the same `Tool.order_key` one at a time, in order."""

import asyncio
from collections.abc import Callable, Hashable, Iterable, Iterator

from ..rules.state import OpenCall


class CallOrder:
    """For the open calls of one message. `close` must be told of each that gets its result."""

    def __init__(self, calls: Iterable[OpenCall], key_of: Callable[[OpenCall], Hashable]) -> None:
        self._lanes: dict[str, dict[str, asyncio.Event]] = {}
        self.follows: dict[str, str] = {}
        """For a call that has waited, the call whose result it waited for last."""
        by_key: dict[Hashable, dict[str, asyncio.Event]] = {}
        for call in calls:
            if (key := key_of(call)) is not None:
                lane = self._lanes[call.call.id] = by_key.setdefault(key, {})
                lane[call.call.id] = asyncio.Event()
                next(iter(lane.values())).set()

    def __iter__(self) -> Iterator[str]:
        return iter([*self._lanes])

    def is_behind(self, call_id: str) -> bool:
        return call_id in self._lanes and not self._lanes[call_id][call_id].is_set()

    async def wait(self, call_id: str) -> None:
        """Wait until the calls before this one that have its key have their results."""
        if lane := self._lanes.get(call_id):
            await lane[call_id].wait()

    def close(self, call_id: str) -> None:
        if lane := self._lanes.pop(call_id, None):
            was_first = lane.pop(call_id).is_set()
            if lane and was_first:
                self.follows[first := next(iter(lane))] = call_id
                lane[first].set()
