"""Decodes and edits text files. The model sees Unicode and LF; a file keeps its own format."""

import codecs
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from msgspec import Struct

from greenroom.actors import ToolError

SAMPLE = 16 * 1024 * 1024
"""How many bytes decide a file's encoding. It is also the largest file that can be edited."""

_LARGEST_RESULT = 4 * SAMPLE
_BOMS = (  # UTF-32 first, because its little-endian BOM starts with that of UTF-16
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_LINE_END = re.compile(r"\r\n|(?<!\r)\n|\r(?!\n)")
_INVALID = "\udfff"  # no valid text decodes to a lone surrogate, whereas U+FFFD can be in a file
codecs.register_error("greenroom-invalid", lambda error: (_INVALID, getattr(error, "end", 0)))


class Line(Struct, frozen=True, gc=False):
    text: str
    truncated: bool
    invalid: bool
    """Some bytes were not valid in the encoding, and `text` has U+FFFD in their place."""


class Encoding(Struct, frozen=True):
    name: str = "utf-8"
    bom: bytes = b""
    legacy: bool = False

    @classmethod
    def of(cls, data: bytes, legacy: str) -> "Encoding | None":
        """The encoding of a file whose first `SAMPLE` bytes are `data`, or None if it is binary."""
        for bom, name in _BOMS:
            if data.startswith(bom):
                return cls(name, bom)
        with suppress(UnicodeDecodeError):
            if "\0" not in codecs.utf_8_decode(data, "strict", len(data) < SAMPLE)[0]:
                return cls()
        import chardet

        # cp1252 stands for `legacy`, which may be a codec that chardet does not know.
        known = {
            "ascii": cls(),
            "cp1252": cls(legacy, legacy=True),
            **{name: cls(name) for name in ("utf-8", "utf-16-le", "utf-16-be")},
        }
        found = chardet.detect(data, max_bytes=SAMPLE, include_encodings=known, compat_names=False)
        return known.get(found["encoding"] or "")

    def notes(self, invalid_line: int | None) -> list[str]:
        """What a tool's result must say if the text may differ from what the file's author sees."""
        notes = [f"the file is not UTF-8, and was read as {self.name}"] * self.legacy
        if invalid_line:
            notes.append(f"some bytes are not valid {self.name}, first in line {invalid_line}")
        return notes

    def is_doubtful(self, data: bytes) -> bool:
        """Whether `data` contradicts a legacy encoding: it is invalid in it, or mostly UTF-8."""
        if not self.legacy:
            return False
        not_ascii = len(data) - len(data.decode("ascii", "ignore"))
        not_utf8 = len(data) - len(data.decode("utf-8", "ignore").encode())
        return 2 * not_utf8 < not_ascii or _INVALID in data.decode(self.name, "greenroom-invalid")

    @property
    def _errors(self) -> str:
        return "surrogatepass" if self.name.startswith(("utf-16", "utf-32")) else "surrogateescape"

    def decode(self, data: bytes) -> str:
        """Decode so that `encode` restores every byte, even invalid ones, or raise `ToolError`."""
        try:
            text = data[len(self.bom) :].decode(self.name, self._errors)
            if self.encode(text) == data:
                return text
        except UnicodeError:
            pass
        raise ToolError(f"The file is not valid {self.name}, so an edit would damage it.")

    def encode(self, text: str) -> bytes:
        try:
            return self.bom + text.encode(self.name, self._errors)
        except UnicodeEncodeError as error:
            raise ToolError(
                f"The file is in {self.name}, which has no {text[error.start]!r}. It is unchanged."
            ) from None

    def lines(self, file: BinaryIO, longest: int) -> Iterator[Line]:
        """Each line with its LF, truncated at `longest` characters. It closes `file`."""
        file.seek(len(self.bom))
        with io.TextIOWrapper(file, self.name, "greenroom-invalid") as reader:
            while line := reader.readline(longest):
                if line[-1] == "\n" and _INVALID not in line:  # the usual case, and grep's hot path
                    yield Line(line, False, False)
                    continue
                rest, cut = line, False
                while rest and not rest.endswith("\n"):
                    rest = reader.readline(SAMPLE)
                    cut = cut or rest not in ("", "\n")
                text = line + "\n" if rest and rest is not line else line
                yield Line(text.replace(_INVALID, "\ufffd"), cut, _INVALID in text)

    def first_invalid_line(self, data: bytes) -> int | None:
        valid, invalid, _ = data.decode(self.name, "greenroom-invalid").partition(_INVALID)
        return len(_LINE_END.findall(valid)) + 1 if invalid else None


def line_end(text: str) -> str | None:
    """The line end that `text` uses most."""
    both = text.count("\r\n")
    counts = {"\n": text.count("\n") - both, "\r\n": both, "\r": text.count("\r") - both}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def with_line_end(text: str, end: str | None) -> str:
    return _LINE_END.sub(end, text) if end else text


def substitute(text: str, old: str, new: str, every: bool) -> tuple[str, int]:
    """Replace `old`, whatever its line ends, and leave every other character as it is."""
    if not old:
        raise ToolError("old_text is empty. Use write_file to write a whole file.")
    # Accents may be composed or decomposed, and a model cannot see which.
    for form in (old, unicodedata.normalize("NFC", old), unicodedata.normalize("NFD", old)):
        pattern = re.compile(f"(?:{_LINE_END.pattern})".join(map(re.escape, _LINE_END.split(form))))
        if first := pattern.search(text):
            break
    else:
        raise ToolError("old_text is not in the file. Read the file, and copy the text exactly.")
    if not every and pattern.search(text, first.start() + 1):
        raise ToolError(
            "old_text is in the file more than once. "
            "Add the lines around it to make it unique, or set replace_all."
        )
    usual = line_end(text)
    size = len(text)

    def replacement(found: re.Match[str]) -> str:
        nonlocal size
        if (size := size + len(new) - len(found[0])) > _LARGEST_RESULT:
            raise ToolError(f"That edit would make more than {_LARGEST_RESULT:,} characters.")
        return with_line_end(new, line_end(found[0]) or usual)

    return pattern.subn(replacement, text)
