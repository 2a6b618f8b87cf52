"""`list_files` and `grep`. They run in worker processes, because a regular expression, whether
the model's or one made from a .gitignore, can hold the GIL indefinitely.
"""

import os
import re
import signal
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

from greenroom.actors import Context, ToolError

from .text import SAMPLE, Encoding
from .workspace import Workspace, as_tool_error

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_Rules = list[tuple[Path, "GitIgnoreSpec"]]

_MOST_NOTES = 10
_SHOWN = 300  # characters of a matching line


class _SearchTimeout(BaseException):
    pass


class _Binary(ToolError):
    pass


class Search:
    store: Path | None = None

    def __init__(self, output: int, legacy_encoding: str, seconds: float) -> None:
        self._output = output
        self._legacy = legacy_encoding
        self._seconds = seconds

    def list_files(self, context: Context[Any], path: str = ".", glob: str = "") -> str:
        """List a folder, or find files below it by name. Folders end in a slash.

        Args:
            path: A folder, relative to the workspace.
            glob: Such as `*.py` or `src/**/test_*`. It searches every level, except what git
                ignores.
        """
        workspace = Workspace(context, self.store)
        with as_tool_error("list", path):
            top = workspace.resolve(path, to_list=True)
            if glob:
                names = (workspace.name(file) for file in _files(workspace, top, glob))
            else:
                names = (workspace.name(p) + "/" * is_dir for p, is_dir in _entries(workspace, top))
            return self._gather(names) or "No files."

    def grep(
        self,
        context: Context[Any],
        pattern: str,
        path: str = ".",
        glob: str = "",
        ignore_case: bool = False,
    ) -> str:
        """Find lines in text files, as `path:line:text`. What git ignores is left out.

        Args:
            pattern: A Python regular expression.
            path: A file or a folder, relative to the workspace.
            glob: Only files with such a name, such as `*.py`.
        """
        try:
            wanted = re.compile(normalize("NFC", pattern), re.IGNORECASE if ignore_case else 0)
        except (re.error, OverflowError, RecursionError) as error:
            raise ToolError(f"The pattern is not a regular expression: {error}.") from None
        workspace = Workspace(context, self.store)
        notes: list[str] = []

        def hits_below(folder: Path) -> Generator[str, None, None]:
            for file in _files(workspace, folder, glob):
                try:
                    yield from self._hits(workspace, file, wanted, notes)
                except _Binary:
                    pass
                except OSError as error:
                    if file.is_file() and not file.is_symlink():
                        yield f"[{workspace.name(file)} was not searched: {error.strerror}]"

        with as_tool_error("search", path):
            if (top := workspace.resolve(path, to_list=True)).is_dir():
                hits = hits_below(top)
            else:
                hits = self._hits(workspace, workspace.resolve(path), wanted, notes)
            with closing(hits):
                found = self._gather(hits) or "No matches."
        if (more := len(notes) - _MOST_NOTES) > 0:
            notes[_MOST_NOTES:] = [f"[{more:,} more files are not valid UTF-8]"]
        return "\n".join([found, *notes])

    def _hits(
        self, workspace: Workspace, path: Path, wanted: re.Pattern[str], notes: list[str]
    ) -> Generator[str, None, None]:
        """Yield a file's matching lines, and add any doubt about its encoding to `notes`."""
        name, invalid = workspace.name(path), None
        with workspace.open(path) as file:
            if (encoding := Encoding.of(file.read(SAMPLE), self._legacy)) is None:
                raise _Binary(f"{name} is a binary file.")
            try:
                for number, line in enumerate(encoding.lines(file, SAMPLE), 1):
                    invalid = invalid or (number if line.invalid else None)
                    text = normalize("NFC", line.text.removesuffix("\n"))  # as for the pattern
                    if found := wanted.search(text):
                        start = max(0, found.start() - _SHOWN // 3) if len(text) > _SHOWN else 0
                        before, after = "…" * (start > 0), "…" * (start + _SHOWN < len(text))
                        yield f"{name}:{number}:{before}{text[start : start + _SHOWN]}{after}"
                    elif line.truncated:
                        yield f"[{name}:{number} is too long, and only its start was searched]"
            finally:  # also when the result is full before the file ends
                if doubts := encoding.notes(invalid):
                    notes.append(f"[{name}: {'; '.join(doubts)}]")

    def _gather(self, found: Iterator[str]) -> str:
        """Join lines up to the output and time limits. SIGALRM interrupts even a slow regex."""

        def interrupt(*_: object) -> None:
            raise _SearchTimeout

        lines, room = [], self._output
        signal.signal(signal.SIGALRM, interrupt)
        try:
            signal.setitimer(signal.ITIMER_REAL, self._seconds)
            for line in found:
                if (room := room - len(line) - 1) < 0:
                    lines.append("[cut: there is more; narrow the search]")
                    break
                lines.append(line)
        except _SearchTimeout:
            lines.append(f"[stopped after {self._seconds:g} s; narrow or simplify the search]")
            raise ToolError("\n".join(lines)) from None
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        return "\n".join(lines)


def _entries(workspace: Workspace, folder: Path) -> list[tuple[Path, bool]]:
    """The entries that the turn may see, as (path, is_dir). A link is never a folder."""
    with workspace.folder(folder) as descriptor, os.scandir(descriptor) as entries:
        found = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries)
    paths = ((folder / name, is_dir) for name, is_dir in found)
    return [
        (p, is_dir)
        for p, is_dir in paths
        if workspace.allows(p) or (is_dir and workspace.contains_allowed(p))
    ]


def _files(workspace: Workspace, top: Path, glob: str) -> Iterator[Path]:
    wanted = _matcher(glob)
    rules: _Rules = []
    for folder in reversed(top.parents):
        if folder.is_relative_to(workspace.root):
            rules += _rules_in(workspace, folder)
    if _ignored(rules, top, True):  # it was asked for by name
        rules = []
    pending = [(top, True, rules)]
    while pending:
        path, is_dir, rules = pending.pop()
        if not is_dir:
            if wanted(path.relative_to(top).as_posix()) or wanted(workspace.name(path)):
                yield path
            continue
        try:
            entries = _entries(workspace, path)
        except OSError:
            if path == top:
                raise
            continue
        rules = rules + _rules_in(workspace, path)
        pending += [(*entry, rules) for entry in reversed(entries) if not _ignored(rules, *entry)]


def _matcher(glob: str) -> Callable[[str], bool]:
    from pathspec import GitIgnoreSpec

    globs = [glob.removeprefix("./") or "*"]
    while len(globs) < 256 and (braces := re.search(r"\{([^{}]*,[^{}]*)\}", globs[0])):
        globs = [g.replace(braces[0], one, 1) for g in globs for one in braces[1].split(",")]
    try:
        return GitIgnoreSpec.from_lines(globs).match_file
    except (ValueError, re.error):
        raise ToolError(f"{glob!r} is not a valid glob.") from None


def _rules_in(workspace: Workspace, folder: Path) -> _Rules:
    from pathspec import GitIgnoreSpec

    try:
        with workspace.open(folder / ".gitignore") as file:
            lines = file.read(SAMPLE).decode("utf-8-sig", "replace").splitlines()
    except OSError:
        return []
    patterns: list[Any] = []
    for line in lines:
        with suppress(ValueError, re.error):  # git skips a bad line too
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return [(folder, GitIgnoreSpec(patterns))]


def _ignored(rules: _Rules, path: Path, is_dir: bool) -> bool:
    for folder, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(folder).as_posix() + "/" * is_dir).include
        if verdict is not None:
            return verdict
    return path.name == ".git"
