"""The reserve: a file that holds room back, because even freeing room on a full disk takes some.

Only deletions, starts, stops and repairs draw on it. Its methods block.
"""

import errno
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypeVar

from .layout import Layout

T = TypeVar("T")

RESERVE_BYTES = 512 << 10
_FOR_A_TOMBSTONE = 8 << 10


def is_out_of_room(error: BaseException | None) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    code = getattr(error, "sqlite_errorcode", None)
    return code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)


class Reserve:
    def __init__(self, layout: Layout, size: int = RESERVE_BYTES) -> None:
        self._disk = layout.disk
        self._path = layout.reserve
        self._size = size
        self.is_whole = False

    def refill(self) -> None:
        """Take back as much as there is room for."""
        with suppress(OSError):
            if (held := self._held()) < self._size:
                with closing(self._disk.open(self._path, write=True)) as file:
                    file.write(held, bytes(self._size - held))
            self.is_whole = True

    def draw(self) -> None:
        """Give up three quarters. Any writer may use that room, so keep the rest for tombstones."""
        self._shrink(lambda held: min(held, self._size // 4))

    def commit_tombstones(self, commit: Callable[[], T], size: int) -> T:
        """Run a commit of `size` bytes, and if the disk is full, again with just that much room."""
        try:
            return commit()
        except OSError as error:
            if not is_out_of_room(error):
                raise
        self._shrink(lambda held: max(0, held - size - _FOR_A_TOMBSTONE))
        return commit()

    def _held(self) -> int:
        stamp = self._disk.stat(self._path)
        return stamp.size if stamp else 0

    def _shrink(self, size_after: Callable[[int], int]) -> None:
        self.is_whole = False
        with suppress(OSError), closing(self._disk.open(self._path, write=True)) as file:
            file.truncate(size_after(self._held()))
            file.sync()  # some filesystems reuse blocks only once their release is durable
