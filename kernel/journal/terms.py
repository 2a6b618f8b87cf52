"""The terms under which every store indexes a session: its words, metadata and facets.

A word is a run of letters and digits, compared without case, accents or width. Scripts that are
written without spaces have no such runs to go by, so their text is indexed as short overlapping
pieces (n-grams), and a query asks for all the pieces that it is made of.

Stores keep these terms on disk. If they change, so must each store's version of its index.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any
from unicodedata import normalize

import msgspec

_LONGEST_WORD = 64  # bytes; an index entry has a bounded size, so a longer word becomes a digest
_SLICE = 100_000
_GAP = re.compile(r"[\s,.\u3002]")
_FOLD_ASCII = bytes(
    byte if byte > 127 else ord(chr(byte).lower() if chr(byte).isalnum() else " ")
    for byte in range(256)
)

# Latin, Greek and Cyrillic accents, Hebrew and Arabic vowel points, and variation selectors.
_ACCENTS = (
    r"\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u064b-\u065f\u0670"
    r"\ufe00-\ufe0f\U000e0100-\U000e01ef"
)
_STROKES = {"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe"}
# `\w` leaves out the vowel signs that these scripts spell with.
_INDIC = r"\u0900-\u0963\u0971-\u0df3"
_THAI_LAO_BURMESE_KHMER = (
    r"\u0e01-\u0e3a\u0e40-\u0e4e\u0e81-\u0ece\u1000-\u103f\u1050-\u108f\u1780-\u17d3"
)
_HAN_KANA_HANGUL = (
    r"\u3005-\u3007\u3041-\u309a\u309d-\u309f\u30a1-\u30fa\u30fc-\u30ff\u3400-\u4dbf\u4e00-\u9fff"
    r"\uac00-\ud7a3\uf900-\ufaff\U00020000-\U0003ffff"
)

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def indexed_words(text: str) -> set[bytes]:
    """The terms under which a search finds `text`, in UTF-8. None holds a space or a NUL."""
    words, start = set(), 0
    while start < len(text):  # in slices, so that a thread lets others run between them
        end = start + _SLICE
        gap = _GAP.search(text, end, end + _SLICE)
        end = gap.start() if gap else end + _SLICE
        words |= _words(text[start:end], lambda longest: range(1, longest + 1))
        start = end if gap or end >= len(text) else end - 2  # a piece may lie across the cut
    return words


def wanted_words(query: str) -> set[bytes]:
    """The terms that a session must all have among its `indexed_words` to match `query`."""
    return _words(query, lambda longest: [longest])


def _words(text: str, piece_sizes: Callable[[int], Iterable[int]]) -> set[bytes]:
    # Splitting bytes is several times faster than a pattern, and is all that ASCII needs.
    words = set(text.encode(errors="replace").translate(_FOLD_ASCII).split())
    if not text.isascii():
        others = [word for word in words if not word.isascii()]
        words.difference_update(others)
        words.update(map(str.encode, _unicode_words(b" ".join(others).decode(), piece_sizes)))
    if max(map(len, words), default=0) <= _LONGEST_WORD:
        return words
    return {w if len(w) <= _LONGEST_WORD else b"#" + _digest(w).hex().encode() for w in words}


def _unicode_words(text: str, piece_sizes: Callable[[int], Iterable[int]]) -> set[str]:
    letters, accent, word = _patterns()
    text = " ".join(letters.findall(text))  # first, or a sign like ™ would decompose into letters
    text = normalize("NFKD", normalize("NFKD", text).casefold())
    text = normalize("NFC", accent.sub(lambda found: _STROKES.get(found[0], ""), text))
    words = set()
    for syllables, alphabetic, spaced in word.findall(text):
        if run := syllables or alphabetic:
            # Two letters of an alphabet say far less than two ideographs do.
            for size in piece_sizes(min(len(run), 2 if syllables else 3)):
                words.update([run[at : at + size] for at in range(len(run) - size + 1)])
        else:
            words.add(spaced)
    return words


@cache
def _patterns() -> tuple[re.Pattern[str], ...]:
    """Compiled on first use, since ranges this wide would slow down every import."""
    unspaced = _HAN_KANA_HANGUL + _THAI_LAO_BURMESE_KHMER
    return (
        re.compile(rf"[\w{_ACCENTS}{_INDIC}{_THAI_LAO_BURMESE_KHMER}\u3099\u309a]+"),
        re.compile(f"[{_ACCENTS}{''.join(_STROKES)}]"),
        re.compile(
            rf"([{_HAN_KANA_HANGUL}]+)|([{_THAI_LAO_BURMESE_KHMER}]+)"
            rf"|((?:[^\W_{unspaced}]+|[{_INDIC}])+)"
        ),
    )


def metadata_digests(metadata: Mapping[str, Any]) -> list[bytes]:
    """A digest of each item. Items that are equal in Python get the same one."""
    return [_digest(_encode_sorted(_plain(item))) for item in metadata.items()]


def facet_digest(name: str, value: str) -> bytes:
    """It differs from that of any item of metadata, so the two can share an index."""
    return _digest(f"facet {name}={value}".encode(errors="surrogatepass"))


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def _plain(value: object) -> object:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(each) for each in value]
    whole = isinstance(value, bool) or (isinstance(value, float) and value.is_integer())
    return int(value) if whole else value  # type: ignore[call-overload]
