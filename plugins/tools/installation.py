"""Finds the host's own code. It is imported outside any sandbox, so no tool may write it."""

import os
import site
import sys
import sysconfig
from pathlib import Path


def installed_in(workspace: Path) -> list[Path]:
    """The real paths in `workspace` that belong to this interpreter or to greenroom.

    A prefix inside the workspace is returned whole. Of one that contains the workspace, as /usr
    contains /usr/src/app, only the folders that Python reads are considered.
    """
    prefixes = _real(sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix)
    parts = _real(
        *map(sysconfig.get_path, ("stdlib", "platstdlib", "scripts")),
        *site.getsitepackages(),
        site.USER_SITE if site.ENABLE_USER_SITE else None,
        os.path.join(sys.prefix, "pyvenv.cfg"),
        sys.pycache_prefix,
    )
    for layer in ("", ".bus", ".kernel", ".actors", ".plugins"):  # apart, if installed editable
        package = sys.modules[f"greenroom{layer}"]
        parts |= _real(*package.__path__) | {file.parent for file in _real(package.__file__)}
    if any(map(workspace.is_relative_to, parts)):
        return [workspace]
    found = {path for path in prefixes | parts if workspace in path.parents}
    return sorted(path for path in found if found.isdisjoint(path.parents))


def _real(*paths: str | None) -> set[Path]:
    return {Path(os.path.realpath(path)) for path in paths if path}
