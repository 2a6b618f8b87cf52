"""The state of named subscriptions in a folder store: small files beside their cursors."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import msgspec

from greenroom.bus.state import SubscriptionState, Verdicts

from ...errors import JournalError
from ..record import trim
from .layout import Layout, file_name
from .store import Store

T = TypeVar("T")

_STATE, _VERDICTS = ".state", ".verdicts"


class SubscriptionFiles:
    """The blocking half of `FolderSubscriptions`. Its methods raise `OSError`."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def states(self) -> list[SubscriptionState]:
        paths = self._layout.files(self._layout.cursors, _STATE)
        return [state for path in paths if (state := self._read(path, SubscriptionState))]

    def load(self, name: str) -> SubscriptionState | None:
        return self._read(self._path(name, _STATE), SubscriptionState)

    def save(self, state: SubscriptionState) -> None:
        self._layout.write(self._path(state.name, _STATE), [msgspec.json.encode(state)])

    def load_verdicts(self, name: str) -> Verdicts:
        kind: Any = Verdicts
        return self._read(self._path(name, _VERDICTS), kind) or {}

    def save_verdicts(self, name: str, verdicts: Verdicts) -> None:
        self._layout.write(self._path(name, _VERDICTS), [msgspec.json.encode(verdicts)])

    def drop(self, name: str) -> None:
        for suffix in (_STATE, _VERDICTS):
            self._layout.disk.remove(self._path(name, suffix))
        self._layout.disk.sync([self._layout.cursors])

    def _path(self, name: str, suffix: str) -> str:
        return f"{self._layout.cursors}/{file_name(name)}{suffix}"

    def _read(self, path: str, kind: type[T]) -> T | None:
        if (data := self._layout.read(path)) is None:
            return None
        try:
            return msgspec.json.decode(trim(data), type=kind)
        except msgspec.DecodeError:
            raise JournalError(f"{path} is damaged; drop that subscription") from None


class FolderSubscriptions:
    """See `SubscriptionStore`. `fresh` gives the open store, and `change` runs a write in it."""

    def __init__(
        self,
        layout: Layout,
        fresh: Callable[[], Awaitable[Store[Any]]],
        change: Callable[[Callable[[], None]], Awaitable[None]],
    ) -> None:
        self._files = SubscriptionFiles(layout)
        self._fresh = fresh
        self._change = change

    async def states(self) -> list[SubscriptionState]:
        return await self._read(self._files.states)

    async def load(self, name: str) -> SubscriptionState | None:
        return await self._read(partial(self._files.load, name))

    async def save(self, state: SubscriptionState) -> None:
        await self._change(partial(self._files.save, state))

    async def load_verdicts(self, name: str) -> Verdicts:
        return await self._read(partial(self._files.load_verdicts, name))

    async def save_verdicts(self, name: str, verdicts: Verdicts) -> None:
        await self._change(partial(self._files.save_verdicts, name, verdicts))

    async def drop(self, name: str) -> None:
        await self._change(partial(self._files.drop, name))

    async def _read(self, read: Callable[[], T]) -> T:
        store = await self._fresh()
        async with store.saving_cursor:  # a file that is being replaced may not be synced yet
            return await store.blocking(read)
