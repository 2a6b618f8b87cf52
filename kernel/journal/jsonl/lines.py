"""Reading a session file's lines in bounded memory: forwards, backwards, or from a `seq`."""

from collections.abc import Iterator
from contextlib import suppress

from ..record import BadRecord, Codec, Record, trim
from .disk import File

_FIRST_CHUNK = 4 << 10
_LARGEST_CHUNK = 1 << 20
_NEAR = 16 << 10


def chunks(file: File, start: int, end: int) -> Iterator[bytes]:
    size = _FIRST_CHUNK
    while start < end and (chunk := file.read(start, min(size, end - start))):
        yield chunk
        start += len(chunk)
        size = min(size * 8, _LARGEST_CHUNK)


def forwards(file: File, start: int, end: int) -> Iterator[tuple[bytes, int, bool]]:
    """Each line without its LF, the offset after it, and whether it had the LF."""
    begun: list[bytes] = []
    for chunk in chunks(file, start, end):
        *whole, rest = chunk.split(b"\n")
        if whole:
            whole[0] = b"".join([*begun, whole[0]])
            begun = []
        begun.append(rest)
        for line in whole:
            start += len(line) + 1
            yield line, start, True
    if line := b"".join(begun):
        yield line, start + len(line), False


def numbered(file: File, size: int) -> Iterator[tuple[int, bytes, int, bool]]:
    """Like `forwards` with line numbers, less blank lines and the NULs that a crash may leave."""
    if not size:
        file.read(0, 1)  # raises for a directory, whose size is 0 on some filesystems
    for number, (line, end, ended) in enumerate(forwards(file, 0, size), 1):
        kept = line if ended else line.rstrip(b"\0")
        if trim(kept):
            yield number, kept, end - len(line) + len(kept), ended


def backwards(file: File, end: int) -> Iterator[bytes]:
    size, ending = _FIRST_CHUNK * 8, b""
    while end > 0:
        start = max(0, end - size)
        ending, *whole = (file.read(start, end - start) + ending).split(b"\n")
        yield from reversed(whole)
        end, size = start, max(min(size * 8, _LARGEST_CHUNK), len(ending))
    yield ending


def sound(file: File, start: int, end: int) -> Iterator[tuple[Record, int]]:
    """Each valid record and the offset after it. Other lines are skipped."""
    for line, offset, _ in forwards(file, start, end):
        with suppress(BadRecord):
            yield Codec.parse(line), offset


def seek(file: File, end: int, seq: int) -> int:
    """The offset of the line after record `seq`, or of a line shortly before it.

    Records are in order, so bisection finds it, and the index needs no row for each.
    """
    low, high = 0, end if seq else 0
    while high - low > _NEAR:
        middle = (low + high) // 2
        record, offset = next(sound(file, middle, end), (None, end))
        if record is None or record.seq > seq:
            high = middle
        else:
            low = offset
    return low
