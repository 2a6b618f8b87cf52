"""Reads the lazy iterables in a tool's result, such as a generator or a cursor, into lists.

That runs the tool's code, so it is part of the call: it counts towards the timeout, and happens
on the tool's own thread or in its process, where a database cursor must be read.
"""

import asyncio
import threading
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    MappingView,
)
from concurrent.futures import Future
from contextvars import copy_context
from sqlite3 import Cursor
from typing import Any

from ..ports.plain import columns_of, is_builtin

MOST_ITEMS = 10_000
MOST_CHARACTERS = 16_000_000
_CONTAINERS = (dict, list, tuple)


def drained(value: object) -> object:
    """`value`, with a list in place of each lazy iterable. It may block."""
    return _Reader().read(value) if _lazy_parts(value) else value


async def awaited(call: Callable[[], Awaitable[object]]) -> object:
    """The result of an async tool, with a list in place of each lazy iterable."""
    value = await call()
    if is_builtin(value):
        return value
    reader = _Reader()
    if isinstance(value, AsyncIterable) and not isinstance(value, Iterable):
        value = await reader.read_async(value)
    if not (lazy := _lazy_parts(value)):
        return value
    if all(isinstance(part, Cursor) for part in lazy):  # SQLite refuses any other thread
        return reader.read(value)
    return await reader.read_on_a_thread(value)


class _Reader:
    """Reads one result, whose iterables share the limits."""

    def __init__(self) -> None:
        self._items, self._characters = MOST_ITEMS, MOST_CHARACTERS
        self._abandoned = False

    def read(self, value: Any) -> Any:
        if type(value) is dict:
            return {key: self.read(each) for key, each in value.items()}
        if type(value) in _CONTAINERS:
            return type(value)(map(self.read, value))
        if not _is_lazy(value):
            return value
        items: list[object] = []
        iterator = iter(value)
        try:
            for item in iterator:
                if not self._add(item, items):
                    break
                items[-1] = self.read(item)
        finally:
            if isinstance(iterator, Generator):
                iterator.close()
        return items

    async def read_async(self, value: AsyncIterable[object]) -> list[object]:
        items: list[object] = []
        iterator = aiter(value)
        try:
            async for item in iterator:
                if not self._add(item, items):
                    break
                await asyncio.sleep(0)  # it may never wait by itself
        finally:
            if isinstance(iterator, AsyncGenerator):
                await iterator.aclose()
        return items

    async def read_on_a_thread(self, value: object) -> object:
        """Not in the loop's executor: a few iterators that block for ever would fill it."""
        done: Future[object] = Future()
        done.set_running_or_notify_cancel()

        def work() -> None:
            try:
                done.set_result(self.read(value))
            except BaseException as error:
                done.set_exception(error)

        threading.Thread(target=copy_context().run, args=[work], daemon=True).start()
        try:
            return await asyncio.wrap_future(done)
        finally:
            self._abandoned = True

    def _add(self, item: object, items: list[object]) -> bool:
        """Add the item if there is room, and otherwise a note that says so."""
        if self._abandoned or self._items <= 0 or self._characters <= 0:
            items.append(f"[cut after {len(items):,} items]")
            return False
        self._items -= 1
        self._characters -= sum(len(p) for p in _parts(item) if isinstance(p, (str, bytes)))
        items.append(item)
        return True


def _lazy_parts(value: object) -> list[object]:
    return [] if is_builtin(value) else [part for part in _parts(value) if _is_lazy(part)]


def _parts(value: object) -> Iterator[object]:
    """What is in a value's dicts, lists and tuples, at any depth."""
    seen: set[int] = set()
    waiting: list[Any] = [value]
    while waiting:
        if type(part := waiting.pop()) not in _CONTAINERS:
            yield part
        elif id(part) not in seen:
            seen.add(id(part))
            waiting += part.values() if type(part) is dict else part


def _is_lazy(value: object) -> bool:
    """An iterable that has a text of its own, as a data frame or a network does, is a value."""
    if not isinstance(value, Iterable) or isinstance(value, (str, Mapping, Awaitable)):
        return False
    if isinstance(value, (Iterator, range, deque, MappingView)):
        return True
    kind: Any = type(value)
    has_text = kind.__repr__ is not object.__repr__ or kind.__str__ is not object.__str__
    return not has_text and columns_of(value) is None
