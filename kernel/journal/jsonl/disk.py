"""The disk port: every file operation of the JSONL store, so that a simulation can replace it.

The store assumes no more than POSIX promises. Bytes are durable once their file is synced, and a
name once its folder is. A failed sync may drop the bytes for good while reads still show them.
"""

import asyncio
import os
import sqlite3
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

T = TypeVar("T")

_MANY_FILES = 48


class Stamp(NamedTuple):
    """A file's size and modification time, which show whether it has changed."""

    size: int
    modified: int


class File(Protocol):
    def read(self, offset: int, size: int) -> bytes:
        """Fewer than `size` bytes come only at the end of the file."""

    def write(self, offset: int, data: bytes) -> None:
        """Write all of `data`. After an error, any part of it may have been written."""

    def truncate(self, size: int) -> None: ...

    def sync(self) -> None:
        """Make the file's bytes and size durable."""

    def close(self) -> None: ...


class Disk(Protocol):
    """Calls block, and fail with `OSError`. Paths are absolute."""

    def run(self, work: Callable[[], T], *, urgent: bool = False) -> asyncio.Future[T]:
        """Do blocking work without stalling the loop. Urgent work waits behind no other kind."""

    def rest(self) -> None:
        """Stop any worker threads. Called when no work is running or expected."""

    def lock(self, path: str) -> Callable[[], None]:
        """Lock `path`, and return a function that unlocks it. Raises `BlockingIOError` if held."""

    def stat(self, path: str) -> Stamp | None: ...

    def names(self, folder: str) -> list[str]:
        """The names in a folder, sorted. A missing folder has none."""

    def make_folder(self, path: str) -> None:
        """Make one private folder, unless it exists."""

    def open(self, path: str, *, write: bool = False) -> File:
        """With `write`, a missing file is made, private; an existing one keeps its bytes."""

    def rename(self, source: str, target: str) -> None: ...

    def remove(self, path: str) -> None:
        """Remove a file or an empty folder, if it exists."""

    def sync(self, paths: Sequence[str]) -> None:
        """Make these files, and the names in these folders, durable."""

    def connect(self, path: str, *, write: bool = False) -> sqlite3.Connection:
        """An autocommit connection to a database, for any one thread at a time.

        A missing database is made with `write`, and is an `sqlite3.OperationalError` without.
        `remove(path)` discards it, and the `stat` of `path` or `path-wal` changes with a commit.
        """

    def commit(self, connection: sqlite3.Connection) -> None:
        """Commit the open transaction, and make the database durable."""


class RealFile:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def write(self, offset: int, data: bytes) -> None:
        done = os.pwrite(self._descriptor, data, offset)
        while done < len(data):
            done += os.pwrite(self._descriptor, memoryview(data)[done:], offset + done)

    def truncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def sync(self) -> None:
        _flush(self._descriptor, data_only=True)

    def close(self) -> None:
        os.close(self._descriptor)


class RealDisk:
    """The real filesystem. Blocking work runs on at most five threads."""

    def __init__(self) -> None:
        self._pools: dict[bool, ThreadPoolExecutor] = {}

    def run(self, work: Callable[[], T], *, urgent: bool = False) -> asyncio.Future[T]:
        if (pool := self._pools.get(urgent)) is None:
            pool = self._pools[urgent] = ThreadPoolExecutor(1 if urgent else 4, "greenroom-disk")
        return asyncio.get_running_loop().run_in_executor(pool, work)

    def rest(self) -> None:
        while self._pools:
            self._pools.popitem()[1].shutdown()

    def lock(self, path: str) -> Callable[[], None]:
        import fcntl

        def release() -> None:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may still hold a copy
            os.close(descriptor)

        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            raise
        return release

    def stat(self, path: str) -> Stamp | None:
        try:
            status = os.stat(path)
        except FileNotFoundError:
            return None
        return Stamp(status.st_size, status.st_mtime_ns)

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(folder))
        except FileNotFoundError:
            return []

    def make_folder(self, path: str) -> None:
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)

    def open(self, path: str, *, write: bool = False) -> File:
        flags = os.O_RDWR | os.O_CREAT if write else os.O_RDONLY
        return RealFile(os.open(path, flags | os.O_NONBLOCK, 0o600))  # a FIFO must not hang it

    def rename(self, source: str, target: str) -> None:
        os.replace(source, target)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            (os.rmdir if os.path.isdir(path) else os.remove)(path)

    def sync(self, paths: Sequence[str]) -> None:
        if len(paths) >= _MANY_FILES and (sync_filesystem := _syncfs()):
            # One flush of the filesystem costs about what a few files do, one by one.
            folders = {os.path.dirname(path) for path in paths}
            paths = list({os.stat(folder).st_dev: folder for folder in folders}.values())
            flush = sync_filesystem
        else:
            flush = _flush
        for path in paths:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                flush(descriptor)
            finally:
                os.close(descriptor)

    def connect(self, path: str, *, write: bool = False) -> sqlite3.Connection:
        if write and self.stat(path) is None:
            self.open(path, write=True).close()  # SQLite copies this mode to its side files
        uri = f"{Path(path).as_uri()}?mode={'rw' if write else 'ro'}"
        connection = sqlite3.connect(
            uri, timeout=10, isolation_level=None, check_same_thread=False, uri=True
        )
        try:
            if write:
                connection.executescript(
                    "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA fullfsync=ON;"
                    "PRAGMA journal_size_limit=4194304; PRAGMA cache_size=-16384;"
                    "PRAGMA secure_delete=ON"
                )
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def commit(self, connection: sqlite3.Connection) -> None:
        connection.commit()


def _flush(descriptor: int, data_only: bool = False) -> None:
    if sys.platform == "darwin":
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # its fsync stops at the drive's cache
    else:
        (os.fdatasync if data_only else os.fsync)(descriptor)


@cache
def _syncfs() -> Callable[[int], None] | None:
    """Linux's `syncfs`, where it can be trusted: before 5.8 it did not report failed writes."""
    system = os.uname()
    release = tuple(int(part) for part in system.release.split(".")[:2] if part.isdigit())
    if system.sysname != "Linux" or release < (5, 8):
        return None
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)

    def syncfs(descriptor: int) -> None:
        if libc.syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    return syncfs
