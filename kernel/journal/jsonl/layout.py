"""The paths in a store, and operations on whole files."""

import errno
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import lru_cache

from .disk import Disk

_SUBFOLDERS = "0123456789abcdef"
_NOT_OURS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EINVAL)  # a folder above the store
_NOT_PLAIN = re.compile(r"[^a-z0-9]+")


@lru_cache(1024)
def file_name(text: str) -> str:
    """A safe file name for any text: a readable prefix, and a hash that makes it unique."""
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
    return f"{_NOT_PLAIN.sub('_', text[:40].lower())}-{digest}"


class Layout:
    """The paths of one store. Its blocking methods raise `OSError`."""

    def __init__(self, root: str | os.PathLike[str], disk: Disk) -> None:
        self.disk = disk
        self.root = root = os.path.abspath(root)
        self.lock = f"{root}/lock"
        self.index = f"{root}/index.sqlite"
        self.reserve = f"{root}/reserve"
        self.log = f"{root}/log"
        self.sessions = f"{root}/sessions"
        self.pending = f"{root}/sessions/pending"
        self.snapshots = f"{root}/snapshots"
        self.aside = f"{root}/aside"
        self.log_aside = f"{root}/aside/log"
        self.state = f"{root}/state"
        self.format = f"{root}/state/format.json"
        self.seal = f"{root}/state/index.json"
        self.cursors = f"{root}/state/cursors"
        self.tombstones = f"{root}/state/deleted"

    def session(self, session_id: str) -> str:
        name = file_name(session_id)
        return f"{self.sessions}/{name[-1]}/{name}.jsonl"

    def pending_file(self, session_id: str) -> str:
        return f"{self.pending}/{file_name(session_id)[-32:]}.jsonl"

    def snapshot(self, session_id: str) -> str:
        return f"{self.snapshots}/{file_name(session_id)}"

    def cursor(self, name: str) -> str:
        return f"{self.cursors}/{file_name(name)}.json"

    def aside_of(self, session_file: str) -> str:
        """The folder for what was taken out of a session's file."""
        return f"{self.aside}/{os.path.basename(session_file).removesuffix('.jsonl')}"

    def relative(self, path: str) -> str:
        return os.path.relpath(path, self.root)

    def files(self, folder: str, suffix: str = ".jsonl") -> list[str]:
        names = self.disk.names(folder)
        return [f"{folder}/{n}" for n in names if n.endswith(suffix) and not n.startswith(".")]

    def session_files(self) -> Iterator[str]:
        for subfolder in _SUBFOLDERS:
            yield from self.files(f"{self.sessions}/{subfolder}")

    def make_root(self) -> None:
        missing = [self.root]
        while self.disk.stat(parent := os.path.dirname(missing[-1])) is None:
            missing.append(parent)
        for folder in reversed(missing):
            if self.disk.stat(folder) is None:
                self.disk.make_folder(folder)

    def make_folders(self) -> None:
        """Make the store's folders durable, whether or not an earlier start made them."""
        subfolders = [f"{self.sessions}/{subfolder}" for subfolder in _SUBFOLDERS]
        top = [self.log, self.sessions, self.snapshots, self.aside, self.state]
        for folder in (*top, self.cursors, self.tombstones, self.pending, *subfolders):
            self.disk.make_folder(folder)
        self.disk.sync([self.sessions, self.state, self.root])
        folder = self.root
        while folder != (folder := os.path.dirname(folder)) and self.disk.stat(self.format) is None:
            try:
                self.disk.sync([folder])
            except OSError as error:
                if error.errno in _NOT_OURS:
                    break
                raise

    def read(self, path: str, offset: int = 0) -> bytes | None:
        """A file's bytes from `offset`, or None if there is no such file."""
        try:
            file = self.disk.open(path)
        except FileNotFoundError:
            return None
        with closing(file):
            chunks = []
            while chunk := file.read(offset, 1 << 20):
                chunks.append(chunk)
                offset += len(chunk)
            return b"".join(chunks)

    def write(self, path: str, chunks: Iterable[bytes], *, durable: bool = True) -> None:
        """Replace a file atomically, by writing `path.new` and renaming it."""
        draft = f"{path}.new"
        self.disk.remove(draft)
        try:
            with closing(self.disk.open(draft, write=True)) as file:
                offset = 0
                for chunk in chunks:
                    file.write(offset, chunk)
                    offset += len(chunk)
                if durable:
                    file.sync()
        except OSError:
            with suppress(OSError):
                self.disk.remove(draft)  # or it would keep the last of the disk's room
            raise
        self.disk.rename(draft, path)
        if durable:
            self.disk.sync([os.path.dirname(path)])

    def set_aside(self, folder: str, name: str, chunks: Iterable[bytes]) -> str:
        """Keep bytes durably in a folder of `aside/`, and return their path."""
        self.disk.make_folder(folder)
        self.disk.sync([self.aside])
        self.write(f"{folder}/{name}", chunks)
        return f"{folder}/{name}"

    def remove_folder(self, folder: str) -> None:
        if self.disk.stat(folder) is not None:
            for name in self.disk.names(folder):
                self.remove(f"{folder}/{name}")
            self.disk.sync([folder])
            self.disk.remove(folder)

    def remove(self, path: str) -> None:
        """Remove a file, or a folder with its contents. Symbolic links are not followed."""
        try:
            self.disk.remove(path)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                raise
            self.remove_folder(path)
