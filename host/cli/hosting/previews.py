"""Works out what a call of `write_file` or `edit_file` would do, with those tools' own parts."""

import difflib
import os
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from greenroom import Approval, Context, ToolError, TurnOptions

from ..config.settings import Settings
from ..ui.display import Change

if TYPE_CHECKING:
    from greenroom.plugins.tools.workspace import Workspace

TOOLS: dict[str, dict[str, type]] = {
    "write_file": {"path": str, "content": str},
    "edit_file": {"path": str, "old_text": str, "new_text": str, "replace_all": bool},
}

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_CONTEXT = 3
_MOST_COMPARED = 5_000  # lines; the time to compare can grow with their square


def workspace(settings: Settings) -> "Workspace":
    """What the file tools can reach."""
    from greenroom.plugins.tools.workspace import Workspace

    context = SimpleNamespace(workspace=settings.working_folder, tenant=None, options=TurnOptions())
    store = Path(settings.store).resolve() if settings.in_folder else None
    return Workspace(cast(Context[Any], context), store)


def change(settings: Settings, approval: Approval) -> Change | None:
    """None if the arguments are not plainly the tool's, and so are best shown as they are."""
    wanted = TOOLS[approval.name]
    given = dict(approval.arguments)
    if "replace_all" in wanted:
        given.setdefault("replace_all", False)
    if {name: type(value) for name, value in given.items()} != wanted:
        return None
    try:
        name, before, after = _texts(settings, given)
    except (ToolError, OSError) as error:
        return Change(given["path"], problem=getattr(error, "strerror", None) or str(error))
    return Change(name, before is None, _diff(before or "", after))


def _texts(settings: Settings, given: dict[str, Any]) -> tuple[str, str | None, str]:
    """The file's real name, its text if it exists, and its text after the call."""
    from greenroom.plugins.tools.text import SAMPLE, Encoding, line_end, substitute, with_line_end

    if given["path"].endswith("/"):
        raise ToolError("The path names a folder.")
    files = workspace(settings)
    path = files.resolve_to_write(given["path"])
    if "content" in given and not os.path.lexists(path):
        return files.name(path), None, given["content"]
    with files.open(path) as file:
        data = file.read(SAMPLE + 1)
    if len(data) > SAMPLE:
        raise ToolError(f"The file has more than {SAMPLE:,} bytes.")
    legacy = settings.plugins.get("files", {}).get("legacy_encoding", "cp1252")
    if (encoding := Encoding.of(data, legacy)) is None:
        raise ToolError("The file is binary.")
    before = encoding.decode(data)
    if "content" in given:
        after = with_line_end(given["content"], line_end(before))
        after = after.removeprefix("\ufeff") if encoding.bom else after
    else:
        after, _ = substitute(before, given["old_text"], given["new_text"], given["replace_all"])
    if not encoding.is_doubtful(data):
        encoding.encode(after)  # it raises for a character that the file cannot hold
    return files.name(path), before, after


def _diff(before: str, after: str) -> list[str]:
    """The hunks of a unified diff."""
    old, new = _LINE.findall(before), _LINE.findall(after)
    start = max(0, _common(old, new) - _CONTEXT)
    old, new = old[start:], new[start:]
    same_end = max(0, _common(old[_CONTEXT:][::-1], new[_CONTEXT:][::-1]) - _CONTEXT)
    old, new = old[: len(old) - same_end], new[: len(new) - same_end]
    hunks: Sequence[Sequence[tuple[str, int, int, int, int]]]
    if max(len(old), len(new)) > _MOST_COMPARED:
        hunks = [[("replace", 0, len(old), 0, len(new))]]
    else:
        hunks = [*difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT)]
    lines = []
    for hunk in hunks:
        (_, a, _, b, _), (_, _, a_end, _, b_end) = hunk[0], hunk[-1]
        lines.append(f"@@ -{_span(start + a, a_end - a)} +{_span(start + b, b_end - b)} @@")
        for tag, a, a_end, b, b_end in hunk:
            lines += _marked(" " if tag == "equal" else "-", old[a:a_end])
            lines += _marked("+", [] if tag == "equal" else new[b:b_end])
    return lines


def _common(old: list[str], new: list[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, old, new)))


def _span(start: int, length: int) -> str:
    return f"{start + bool(length)},{length}"


def _marked(mark: str, lines: list[str]) -> Iterator[str]:
    for line in lines:
        yield mark + (text := line.rstrip("\r\n"))
        if text == line:
            yield "\\ No newline at end of file"
