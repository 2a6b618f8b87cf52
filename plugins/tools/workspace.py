"""The part of the disk that one tool call may reach.

A path is first resolved, following symbolic links, and the result is checked. It is then opened
from the workspace down, one name at a time, with O_NOFOLLOW. So a link that appears between the
check and the use makes the call fail. The store is recognised by its inode as well as by its path,
which covers case-insensitive file systems.
"""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from greenroom.actors import Context, ToolError

from .installation import installed_in

_MOST_LINKS = 40
_LONGEST_PATH = 4096


class Workspace:
    def __init__(self, context: Context[Any], store: Path | None) -> None:
        self.root = context.workspace
        self.operators: Path | None = None
        """For a tenant, the runtime's own workspace, which it must not see."""
        self.tenants: Path | None = None
        """For a tenant, the real path of the folder that holds every tenant's."""
        if context.tenant:
            self.operators = self.root.parent.parent
            self.tenants = Path(os.path.realpath(self.root.parent))
            self.root = self.tenants / self.root.name
        self.store = store
        self._store_status = None
        if store:
            if self.root.is_relative_to(store):
                raise ToolError("The workspace is inside the store. Give each a folder of its own.")
            with suppress(FileNotFoundError):
                self._store_status = store.stat()
        make_for_tenant(context)
        self._named = named = context.options.allowed_paths
        real = [self.root] if named is None else [self._literal(path) for path in named]
        self.allowed = [
            path for path in real if self._inside(path) and self._real(str(path)) == path
        ]
        """The real paths below which this turn may work."""

    def resolve(self, given: str, *, to_list: bool = False) -> Path:
        """The real path, or `ToolError`. `to_list` also permits the parents of allowed paths."""
        path = self._real(with_home(given))
        if not path.is_relative_to(self.root):
            raise ToolError(f"Refused: {given} leads outside the workspace.")
        if not self._inside(path):
            raise ToolError(f"Refused: {given} is in the session store.")
        if not (self.allows(path) or (to_list and self.contains_allowed(path))):
            paths = ", ".join(self._named or ()) or "none"
            raise ToolError(f"Refused: {given} is outside this turn's allowed paths ({paths}).")
        return path

    def resolve_to_write(self, given: str) -> Path:
        path = self.resolve(given)
        if self.is_installed(path):
            raise ToolError(
                f"Refused: {given} belongs to the Python installation that runs this agent, "
                "which is read-only."
            )
        return path

    @cached_property
    def installed(self) -> list[Path]:
        """The real paths that hold the host's own code."""
        return installed_in(self.root)

    def is_installed(self, path: Path) -> bool:
        """Inodes are compared too, for a disk that ignores case."""
        return any(
            above == place or _same_file(above, place)
            for place in self.installed
            for above in (path, *path.parents)
        )

    def allows(self, path: Path) -> bool:
        return self._inside(path) and any(map(path.is_relative_to, self.allowed))

    def contains_allowed(self, folder: Path) -> bool:
        return any(path.is_relative_to(folder) for path in self.allowed)

    def name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _real(self, given: str) -> Path:
        if "\0" in given:
            raise ToolError("A path cannot hold a NUL character.")
        if self.tenants:
            if len(given) > _LONGEST_PATH:
                raise ToolError(f"A path has at most {_LONGEST_PATH:,} characters.")
            return self._real_within_root(self.root / given)
        return Path(os.path.realpath(self.root / given))

    def _real_within_root(self, path: Path) -> Path:
        """Stops at the first name outside, or a path that led back in would reveal links there."""
        here, names, links = Path("/"), [*reversed(path.parts)], 0
        while names:
            name = names.pop()
            here = here.parent if name == ".." else here / name
            if not (here.is_relative_to(self.root) or self.root.is_relative_to(here)):
                break
            if self._inside(here) and os.path.islink(here):
                if (links := links + 1) > _MOST_LINKS:
                    break  # opening it fails, since no link is followed then
                names += reversed(here.readlink().parts)
                here = here.parent
        return here

    def _literal(self, given: str) -> Path:
        """An allowed path follows no link within the workspace, or making one would widen it."""
        path = Path(os.path.normpath(self.root / given))
        for above in (*reversed(path.parents), path):
            if self._real(str(above)) == self.root:
                return self.root / path.relative_to(above)
        return path

    def _inside(self, path: Path) -> bool:
        return path.is_relative_to(self.root) and not (
            self.store and path.is_relative_to(self.store)
        )

    @contextmanager
    def folder(self, path: Path, *, create: bool = False) -> Iterator[int]:
        """The descriptor of a resolved folder."""
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        here = os.open(self.root, flags)
        try:
            for name in path.relative_to(self.root).parts:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=here)
                        os.fsync(here)
                above, here = here, os.open(name, flags, dir_fd=here)
                os.close(above)
                if self._store_status and os.path.samestat(os.fstat(here), self._store_status):
                    raise PermissionError(errno.EACCES, "it is in the session store")
            yield here
        finally:
            os.close(here)

    def open(self, path: Path) -> BinaryIO:
        """A resolved file, to read. Pipes and devices are refused: reading one may never end."""
        if path == self.root:
            raise IsADirectoryError(errno.EISDIR, "it is a folder")
        with self.folder(path.parent) as folder:
            _require_regular(os.stat(path.name, dir_fd=folder, follow_symlinks=False))
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
            descriptor = os.open(path.name, flags, dir_fd=folder)
        try:
            _require_regular(os.fstat(descriptor))
        except OSError:
            os.close(descriptor)
            raise
        return os.fdopen(descriptor, "rb")

    def replace(self, path: Path, data: bytes, old: os.stat_result | None) -> None:
        """Write a file atomically. Raises `OSError` if it has changed since the stat `old`."""
        with self.folder(path.parent, create=True) as folder:
            if old and not (old.st_mode & 0o222 and os.access(path.name, os.W_OK, dir_fd=folder)):
                raise PermissionError(errno.EACCES, "it is read-only")
            temporary = f".greenroom-{secrets.token_hex(8)}.tmp"
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            descriptor = os.open(temporary, flags, 0o600 if old else 0o666, dir_fd=folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(data)
                    file.flush()
                    if old:
                        with suppress(OSError):  # only root can change the owner
                            os.fchown(descriptor, -1, old.st_gid)
                            os.fchown(descriptor, old.st_uid, -1)
                        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
                    os.fsync(descriptor)
                now = None
                with suppress(FileNotFoundError):
                    now = os.stat(path.name, dir_fd=folder, follow_symlinks=False)
                if _version(now) != _version(old):
                    raise OSError(errno.EAGAIN, "something else changed it meanwhile; try again")
                os.replace(temporary, path.name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                with suppress(OSError):
                    os.unlink(temporary, dir_fd=folder)
                raise
            with suppress(OSError):  # it is written; some disks cannot sync a folder
                os.fsync(folder)


def make_for_tenant(context: Context[Any]) -> None:
    """A tenant has no folder until a tool needs it."""
    if context.tenant and not context.workspace.is_dir():
        with as_tool_error("make", "the workspace"):
            context.workspace.mkdir(parents=True, exist_ok=True)
            for folder in context.workspace.parents[:2]:
                descriptor = os.open(folder, os.O_RDONLY)
                with suppress(OSError):  # some disks cannot sync a folder
                    os.fsync(descriptor)
                os.close(descriptor)


def with_home(given: str) -> str:
    """Expand a leading `~`, since a folder of that name invites `rm -r ~`."""
    home = given.partition("/")[0] == "~"
    return os.path.expanduser(given) if home and "\0" not in given else given


@contextmanager
def as_tool_error(verb: str, given: str) -> Iterator[None]:
    """Re-raise an `OSError` as a `ToolError` that names the action and the path."""
    try:
        yield
    except OSError as error:
        raise ToolError(f"Cannot {verb} {given[:1000]}: {error.strerror or error}.") from None


def _require_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, "it is a folder")
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file")


def _same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return False


def _version(status: os.stat_result | None) -> tuple[int, int, int] | None:
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status else None
