"""Reads where a working directory stands in git, without running anything that it configures."""

import os
import subprocess

from ..values.records import Git

_SECONDS = 10


def inspect_git(directory: str) -> Git | None:
    """None outside a repository, or without git. It blocks."""
    # `git status` runs the file monitor and the filters that the repository's own config names.
    filters = _git(directory, {}, "config", "--null", "--name-only", "--get-regexp", r"^filter\.")
    off = {"core.fsmonitor": "false"} | dict.fromkeys(filter(None, (filters or "").split("\0")), "")
    status = _git(directory, off, "status", "--porcelain=v2", "--branch", "--ignore-submodules")
    if status is None:
        return None
    lines = status.split("\n")[:-1]
    headers = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    branch, commit = headers.get("branch.head"), headers.get("branch.oid")
    return Git(
        None if branch == "(detached)" else branch,
        len(lines) - len(headers),
        None if commit == "(initial)" else commit,
    )


def _git(directory: str, config: dict[str, str], *arguments: str) -> str | None:
    settings = {"GIT_OPTIONAL_LOCKS": "0", "GIT_CONFIG_COUNT": str(len(config))}
    for place, (key, value) in enumerate(config.items()):
        settings |= {f"GIT_CONFIG_KEY_{place}": key, f"GIT_CONFIG_VALUE_{place}": value}
    try:
        return subprocess.run(
            ["git", "-C", directory, *arguments],
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
            check=True,
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        return None
