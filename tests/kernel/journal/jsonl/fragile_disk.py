"""A disk in memory that fails and loses power as a seed decides, within what POSIX allows."""

import asyncio
import errno
import os
import sqlite3

from greenroom.kernel.journal.jsonl import Stamp

SECTOR = 64


class PowerLoss(BaseException):
    """Raised by every call from the moment the power goes."""


class Node:
    """A file or a folder: what reads see, and what would survive."""

    def __init__(self, folder=False):
        self.now = {} if folder else bytearray()
        self.durable = {} if folder else b""
        self.dirty = set()
        self.modified = 0


class Database(sqlite3.Connection):
    def close(self):
        """Every `connect` shares this connection, which holds the database."""


class FragileDisk:
    def __init__(self, random):
        self.random = random
        self.failure_rate = 0
        self.errno = errno.EIO
        self.steps_left = None
        self._root = Node(folder=True)
        self._clock = self._commits = 0
        self._database = self._durable_database = None

    def _step(self):
        if self.steps_left is not None:
            self.steps_left -= 1
        self._powered()
        if self.random.random() < self.failure_rate:
            raise OSError(self.errno, "injected failure")

    def _powered(self):
        if self.steps_left is not None and self.steps_left < 0:
            raise PowerLoss

    def restart(self, *, power_loss):
        """After a kill, the page cache is still there. After a power loss, any part of it is."""
        self.steps_left = None
        if power_loss:
            self._settle(self._root)
            if self._database is not None:
                sqlite3.Connection.close(self._database)
                self._database = None
            if self._durable_database is not None:
                self._new_database().deserialize(self._durable_database)

    def _settle(self, node):
        choose = self.random.choice
        if isinstance(node.now, dict):
            names = sorted({*node.now, *node.durable})
            picked = {name: choose([node.now, node.durable]).get(name) for name in names}
            node.now = {name: child for name, child in picked.items() if child}
            node.durable = dict(node.now)
            for child in node.now.values():
                self._settle(child)
            return
        sizes = sorted([len(node.now), len(node.durable)])
        size = choose([*sizes, self.random.randint(*sizes)])
        odds = choose([0, 0.9, 1])
        self._flush(node, [s for s in sorted(node.dirty) if self.random.random() < odds], size)
        node.now = bytearray(node.durable)

    def _flush(self, node, sectors, size):
        data = bytearray(node.durable.ljust(size, b"\0"))
        for sector in sectors:
            piece = node.now[sector * SECTOR : (sector + 1) * SECTOR]
            data[sector * SECTOR : sector * SECTOR + len(piece)] = piece
        node.durable = bytes(data[:size])
        node.dirty.clear()

    def _sync(self, node):
        try:
            self._step()
        except OSError:
            node.dirty.clear()  # as Linux does: the pages read as written, and never will be
            raise
        if isinstance(node.now, dict):
            node.durable = dict(node.now)
        else:
            self._flush(node, sorted(node.dirty), len(node.now))

    def _find(self, path):
        self._powered()
        node = self._root
        for name in filter(None, path.split("/")):
            if (node := node.now.get(name)) is None:
                raise FileNotFoundError(errno.ENOENT, "no such file", path)
        return node

    def _place(self, path):
        return self._find(os.path.dirname(path)).now, os.path.basename(path)

    def contents(self, node=None):
        """Every byte that a read could find, now or after a power loss."""
        node = node or self._root
        if isinstance(node.now, dict):
            children = {*node.now.values(), *node.durable.values()}
            return b"".join(self.contents(child) for child in children)
        return bytes(node.now) + node.durable

    def run(self, work, *, urgent=False):
        loop = asyncio.get_running_loop()
        done = loop.create_future()

        def attempt(delay):
            if done.done():
                return
            if delay:
                loop.call_soon(attempt, delay - 1)
                return
            try:
                done.set_result(work())
            except PowerLoss:
                done.cancel()
            except Exception as error:
                done.set_exception(error)

        loop.call_soon(attempt, self.random.choice([0, 1, 3, 20]))
        return done

    def rest(self):
        pass

    def lock(self, path):
        return lambda: None

    def stat(self, path):
        if path.endswith(".sqlite") and self._database is not None:
            return Stamp(0, self._commits)
        try:
            node = self._find(path)
        except FileNotFoundError:
            return None
        return Stamp(len(node.now), node.modified)

    def names(self, folder):
        return sorted(self._find(folder).now) if self.stat(folder) else []

    def make_folder(self, path):
        folder, name = self._place(path)
        if name not in folder:
            self._step()
            folder[name] = Node(folder=True)

    def open(self, path, *, write=False):
        folder, name = self._place(path)
        if write and name not in folder:
            self._step()
            folder[name] = Node()
        return FragileFile(self, self._find(path))

    def rename(self, source, target):
        self._step()
        (old, old_name), (new, new_name) = self._place(source), self._place(target)
        new[new_name] = old.pop(old_name)

    def remove(self, path):
        self._step()
        if path.endswith(".sqlite"):
            self._database = self._durable_database = None
        elif self.stat(path):
            folder, name = self._place(path)
            del folder[name]

    def sync(self, paths):
        for path in paths:
            self._sync(self._find(path))

    def _new_database(self):
        self._database = sqlite3.connect(":memory:", isolation_level=None, factory=Database)
        return self._database

    def connect(self, path, *, write=False):
        if self._database is None and not write:
            raise sqlite3.OperationalError("unable to open database file")
        return self._database or self._new_database()

    def commit(self, connection):
        self._step()
        connection.commit()
        self._commits += 1
        self._step()
        self._durable_database = connection.serialize()


class FragileFile:
    def __init__(self, disk, node):
        self._disk, self._node = disk, node

    def read(self, offset, size):
        return bytes(self._node.now[offset : offset + size])

    def write(self, offset, data):
        try:
            self._disk._step()
        except (OSError, PowerLoss):
            if self._disk.steps_left in (None, -1) or self._disk.steps_left >= 0:
                self._put(offset, data[: self._disk.random.randint(0, len(data))])
            raise
        self._put(offset, data)

    def _put(self, offset, data):
        node = self._node
        node.now += bytes(max(0, offset - len(node.now)))
        node.now[offset : offset + len(data)] = data
        node.dirty.update(range(offset // SECTOR, (offset + len(data) - 1) // SECTOR + 1))
        self._touch()

    def truncate(self, size):
        self._disk._step()
        del self._node.now[size:]
        self._touch()

    def _touch(self):
        self._disk._clock += 1
        self._node.modified = self._disk._clock

    def sync(self):
        self._disk._sync(self._node)

    def close(self):
        pass
