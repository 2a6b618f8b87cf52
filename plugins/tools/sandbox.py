"""What a command sees under bubblewrap.

The file system starts empty, and only what is named here is added. Mounting the whole disk and
hiding its secrets would require knowing them all, and would leave its sockets reachable.
"""

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from greenroom.actors import ToolError

from .workspace import Workspace

HOME = "/tmp"

_SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32", "nix/store")
_SETTINGS = (  # not all of /etc: to root, even without capabilities, that shows every secret
    *("alternatives", "ld.so.*", "passwd", "group", "nsswitch.conf", "hosts", "resolv.conf"),
    *("localtime", "timezone", "os-release", "protocols", "services", "mime.types", "terminfo"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "crypto-policies"),
    *("pki/ca-trust", "pki/tls/certs", "fonts", "java*", "python3*", "perl"),
)
_OPT_OUT = (
    "To run commands with no sandbox, with all of your own access, "
    "pass --no-sandbox or Shell(sandbox=False)."
)


def _unavailable(why: str) -> ToolError:
    return ToolError(f"The command did not run, because there is no sandbox: {why} {_OPT_OUT}")


class Sandbox:
    def __init__(self, readable: Sequence[Path], network: bool, scratch_bytes: int) -> None:
        self._readable = readable
        self._network = network
        self._scratch_bytes = scratch_bytes

    def check(self, workspace: Workspace) -> None:
        """Raise `ToolError` unless bubblewrap works here. The first call blocks on a trial run."""
        _options(_find_bubblewrap(workspace))

    def prefix(self, workspace: Workspace, held: ExitStack) -> tuple[list[str], list[int]]:
        """The bwrap arguments that go before a command, and the file descriptors that they use."""
        root, home = workspace.root, Path(os.path.realpath(os.path.expanduser("~")))
        if root == Path("/") or home in workspace.allowed:
            raise _unavailable(
                "the workspace is the home folder or the whole disk, which a sandbox must hide. "
                "Choose a project's folder as the workspace."
            )
        program = _find_bubblewrap(workspace)
        options = _options(program)
        size = ["--size", str(self._scratch_bytes)] if "--size" in options else []

        mounts = [(Path("/proc"), ["--proc"]), (Path("/dev"), ["--dev"])]
        mounts += [(Path(path), [*size, "--tmpfs"]) for path in ("/dev/shm", "/tmp")]
        read_only = [Path("/"), Path("/proc"), Path("/dev")]
        shown = [*_system(), *self._readable_for(workspace)]
        mounts += [(path, ["--ro-bind-try", str(path)]) for path in shown]
        if root not in workspace.allowed:
            mounts.append((root, ["--tmpfs"]))
            read_only.append(root)

        bound = {path for path in workspace.allowed if path.is_dir() or path.is_file()}
        for secret in filter(None, (workspace.store, home, workspace.operators, workspace.tenants)):
            for place in _paths_inside(secret, [*shown, *bound]):
                mounts.append((place, ["--tmpfs"]))
                read_only.append(place)
            # A mount point cannot be renamed, so binding the parents keeps the folder hidden.
            bound |= {up for up in secret.parents if any(map(up.is_relative_to, bound))}
        for code in filter(os.path.exists, workspace.installed):
            # Likewise bind the parents of the host's code, unless it is already hidden.
            mount = next(up for up in (code, *code.parents) if up in bound or up in read_only)
            if mount in bound:
                bound |= {up for up in (code, *code.parents) if up.is_relative_to(mount)}

        descriptors = []
        for path in bound:
            bind = "--ro-bind" if workspace.is_installed(path) else "--bind"
            if f"{bind}-fd" in options:  # or a link, swapped in just now, could redirect the mount
                if path.is_dir():
                    descriptors.append(held.enter_context(workspace.folder(path)))
                else:
                    descriptors.append(held.enter_context(workspace.open(path)).fileno())
                mounts.append((path, [f"{bind}-fd", str(descriptors[-1])]))
            else:
                mounts.append((path, [bind, str(path)]))

        words = [program, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
        words += ["--share-net"] if self._network else []
        for path, how in sorted(mounts, key=lambda mount: len(mount[0].parts)):
            words += [*how, str(path)]
        for path in dict.fromkeys(read_only):
            words += ["--remount-ro", str(path)]
        return [*words, "--chdir", str(root), "--"], descriptors

    def _readable_for(self, workspace: Workspace) -> Sequence[Path]:
        """No setting shows a tenant the store or another tenant's files."""
        if workspace.tenants is None:
            return self._readable
        closed = [workspace.tenants, *filter(None, [workspace.store])]
        real = {path: Path(os.path.realpath(path)) for path in self._readable}
        return [path for path in real if not any(map(real[path].is_relative_to, closed))]


@cache
def _system() -> list[Path]:
    settings = [path for pattern in _SETTINGS for path in Path("/etc").glob(pattern)]
    return [Path("/", name) for name in _SYSTEM] + settings


def _paths_inside(secret: Path, shown: list[Path]) -> Iterator[Path]:
    """The paths at which `secret` would be visible in the sandbox, through a mounted parent."""
    for path in shown:
        real = Path(os.path.realpath(path))
        if real in secret.parents and secret.is_dir():
            yield path / secret.relative_to(real)


def _find_bubblewrap(workspace: Workspace) -> str:
    """Search PATH, except in the workspace, where a command could plant its own `bwrap`."""
    writable = workspace.tenants or workspace.root
    for folder in os.get_exec_path():
        found = shutil.which("bwrap", path=folder) if os.path.isabs(folder) else None
        if found and not any(
            Path(form(found)).is_relative_to(writable) for form in (str, os.path.realpath)
        ):
            return os.path.realpath(found)
    raise _unavailable(
        "bubblewrap (bwrap) is not installed. On Linux, install it, "
        "as with `apt install bubblewrap` or `dnf install bubblewrap`."
    )


@cache
def _options(program: str) -> frozenset[str]:
    """Check that bubblewrap works, and return its options. Only a success is cached."""

    def ask(*words: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [program, *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env={},
            timeout=30,
        )

    trial = ask("--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "/bin/sh", "-c", ":")
    if trial.returncode:
        raise _unavailable(
            f"bubblewrap cannot make one here ({trial.stderr.strip()[:300]}). Let it make user "
            "namespaces: see the system's AppArmor or sysctl settings, or the container's."
        )
    return frozenset(ask("--help").stdout.split())
