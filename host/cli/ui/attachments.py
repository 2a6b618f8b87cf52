"""Finds the files that a message names with `@`, and reads them."""

import mimetypes
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec import Struct

from greenroom import Document, Image, InvalidArgument, Limits

_MENTION = r"""(?<![^\s(\[“‘])@(?:"([^"\n]+)"|'([^'\n]+)'|“([^“”\n]+)”|((?:\\ |\S)+))"""

_CODE = re.compile(
    r"""^[ \t]*(?P<fence>`{3,}|~{3,})[^`\n]*$(?s:.*?)(?:^[ \t]*(?P=fence)|\Z)
    | (?<!`)(?P<ticks>`+)(?!`).+?(?P=ticks)
    | ^(?:[ ]{4}|\t).*
    | ^[ \t]*@.*(?=(?:\n[ \t]*@.*){0,20}\n[ \t]*(?:def|class|async|public|private|export)\b)""",
    re.MULTILINE | re.VERBOSE,
)
_AFTER_A_NAME = re.compile(r"""[.,;:!?#)\]}>"'”’…。，、；：！？）]""")
_CALL = re.compile(r"[\w.]+\(")
_LONGEST_NAME = 4096
_SOURCE_SUFFIXES = """.cfg .conf .cpp .cs .docx .go .hpp .ini .ipynb .java .jsonl .jsx .kt
.lock .log .md .php .rb .rs .rst .sql .swift .toml .ts .tsx .webp .xlsx .yaml .yml"""


class Attachments(Struct):
    images: list[Image] = []
    documents: list[Document] = []
    notes: list[str] = []
    """What was attached, and what was passed over."""
    problems: list[str] = []

    def add(self, path: Path, name: str) -> None:
        """Raises `InvalidArgument` or `OSError` for a file that cannot be attached."""
        if not (size := path.stat().st_size) or not path.is_file():
            raise InvalidArgument(f"{name} is {'empty' if path.is_file() else 'not a file'}")
        held = sum([len(i.data) for i in self.images] + [len(d.data) for d in self.documents])
        if held + size > (limit := Limits().message_bytes):
            raise InvalidArgument(
                f"{name} has {size:,} bytes, and a message holds {limit:,} in all"
            )
        try:
            self.images.append(Image.from_file(path))
        except InvalidArgument:
            try:
                self.documents.append(Document.from_bytes(path.read_bytes(), name))
            except InvalidArgument:
                raise InvalidArgument(f"{name} is not text, a PDF or an image") from None
        self.notes.append(f"attached {name}, {size:,} bytes")


def named_in(text: str, folder: Path, pasted: Iterable[str] = ()) -> Attachments:
    """Read what `text` names, other than in code or in the pieces that were `pasted` into it."""
    found, seen = Attachments(), set()
    for name in _names(text, folder, pasted):
        path = folder / os.path.expanduser(name)
        if (real := os.path.realpath(path)) in seen:
            continue
        seen.add(real)
        if os.path.isdir(path):
            found.notes.append(f"{name} is a folder, so only its name is sent")
            continue
        meant = Path(os.path.normpath(path))
        if meant.is_relative_to(folder) and not Path(real).is_relative_to(folder):
            found.problems.append(f"{name} is a link out of the workspace, to {real}")
            continue
        try:
            found.add(path, name)
        except InvalidArgument as error:
            found.problems.append(str(error))
        except OSError as error:
            found.problems.append(f"cannot attach {name}: {error.strerror}")
    return found


def _names(text: str, folder: Path, pasted: Iterable[str]) -> Iterator[str]:
    if "@" not in text:
        return
    pieces = set(pasted)
    if "\n" in text:  # a paste may have been edited since
        pieces |= {line.strip() for each in pieces for line in each.split("\n") if "@" in line}
    for piece in sorted(pieces, key=len, reverse=True):
        text = text.replace(piece, "\n")
    for mention in re.finditer(_MENTION, _CODE.sub("`", text).replace("\0", " ")):
        if quoted := mention[1] or mention[2] or mention[3]:
            yield quoted
        elif name := _file_meant(mention[4][:_LONGEST_NAME].replace("\\ ", " "), folder):
            yield name


def _file_meant(word: str, folder: Path) -> str | None:
    """The longest start of `word` that exists. Failing that, a name that is plainly a file's."""
    ends = [found.start() for found in _AFTER_A_NAME.finditer(word)]
    # A dot within a word starts a suffix: @notes.old does not mean the file notes.
    cuts = [end for end in ends if end and not re.match(r"\.+[\w/]", word[end:])]
    names = [word, *(word[:end] for end in reversed(cuts))]
    for name in names:
        if name.strip("./") and os.path.lexists(folder / os.path.expanduser(name)):
            return name
    name = names[-1]
    if _CALL.match(word) or "@" in name:
        return None
    parent = name.rpartition("/")[0]
    is_path = word.startswith(("/", "./", "../", "~/")) or (
        parent and os.path.isdir(folder / parent)
    )
    return name if is_path or os.path.splitext(name)[1].lower() in _suffixes() else None


@cache
def _suffixes() -> set[str]:
    """Python's own table, since the system's lists such words as `.post` and `.test`."""
    return {*mimetypes.MimeTypes().types_map[True], *_SOURCE_SUFFIXES.split()}


def completions(typed: str, folder: Path) -> Iterator[tuple[str, str]]:
    """For the start of a path: each path that it may become, and that path's last name."""
    parent, slash, start = typed.rpartition("/")
    entries = []
    with suppress(OSError, ValueError):
        entries = sorted(os.listdir(folder / os.path.expanduser(parent + slash)))
    for name in entries:
        if name.startswith(start) and (start or not name.startswith(".")) and name.isprintable():
            path = parent + slash + name
            end = "/" * os.path.isdir(folder / os.path.expanduser(path))
            yield path + end, name + end
