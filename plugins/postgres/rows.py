"""Events and entries as rows, and the one statement that commits many of them."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from greenroom.bus import Event
from greenroom.kernel.journal import Entry, View, partition_of, short_hash

Row = tuple[Any, ...]

_WORD = re.compile(r"[^\W_]+")
_LONGEST_WORD = 64  # an index entry has a bounded size, so a longer word is known by its digest
_encode = msgspec.json.Encoder().encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode

# It checks the epoch under each partition's row lock, so it cannot interleave with a takeover.
FENCE = """
fence as (
    update partitions set position = $3 where number = any($1::smallint[]) and epoch = $2
    returning 1
), verdict as (select count(*) = cardinality($1) as held from fence)
"""

COMMIT = f"""
with {FENCE}, appended as (
    insert into events
    select session, seq, partition, position, key, string_to_array(words, ' '), line
    from unnest(
        $4::bytea[], $5::bigint[], $6::smallint[], $7::bigint[], $8::bytea[], $9::text[],
        $10::bytea[]
    ) as given (session, seq, partition, position, key, words, line)
    where (select held from verdict)
), entries as (
    select * from unnest(
        $11::bytea[], $12::smallint[], $13::bytea[], $14::bytea[], $15::bytea[], $16::bigint[],
        $17::timestamptz[], $18::timestamptz[], $19::boolean[], $20::boolean[], $21::boolean[],
        $22::text[], $23::bytea[]
    ) as given (
        id, partition, hash, root, parent, seq, updated_at, wake_at, archived, hidden, flagged,
        metadata, entry
    ) where (select held from verdict)
), created as (
    insert into sessions
    select id, partition, hash, root, parent, seq, updated_at, wake_at, archived, hidden, flagged,
        string_to_array(metadata, ' '), entry
    from entries where hash is not null
), changed as (
    update sessions set
        (seq, updated_at, wake_at, archived, hidden, flagged, entry) =
        (e.seq, e.updated_at, e.wake_at, e.archived, e.hidden, e.flagged, e.entry),
        metadata = coalesce(string_to_array(e.metadata, ' '), sessions.metadata)
    from entries e where e.hash is null and sessions.id = e.id
) select held from verdict
"""


def columns(events: Sequence[Row], sessions: Sequence[Row]) -> list[Row]:
    """The arguments of `COMMIT` from `$4` on."""
    return [
        *(zip(*events, strict=True) if events else [()] * 7),
        *(zip(*sessions, strict=True) if sessions else [()] * 13),
    ]


def raw(text: str) -> bytes:
    """Encode text for a look-up. Text with a lone surrogate is allowed, and matches nothing."""
    return text.encode(errors="surrogatepass")


def digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def cursor_key(name: str) -> str:
    """A folder store knows a subscription by this alone, so `migrate` can copy it as is."""
    plain = re.sub("[^a-z0-9]+", "_", name[:40].lower())
    return f"{plain}-{hashlib.sha256(raw(name)).hexdigest()[:32]}"


def words_of(text: str) -> list[str]:
    found = set(_WORD.findall(text.casefold()))
    return [w if len(w) <= _LONGEST_WORD else f"#{digest(raw(w)).hex()}" for w in found]


def tokens_of(metadata: Mapping[str, Any]) -> list[str]:
    """A token for each item. Items that are equal in Python get the same one."""
    return [digest(_encode_sorted(_plain(item))).hex() for item in metadata.items()]


def _plain(value: object) -> object:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(each) for each in value]
    whole = isinstance(value, bool) or (isinstance(value, float) and value.is_integer())
    return int(value) if whole else value  # type: ignore[call-overload]


def event_row(view: View[Any], event: Event, partition: int, position: int, line: bytes) -> Row:
    key, text = view.key(event), view.text(event)
    return (
        str(event.session_id).encode(),
        event.seq,
        partition,
        position,
        None if key is None else digest(raw(key)),
        (text and " ".join(words_of(text))) or None,
        line,
    )


def tombstone_row(seq: int, partition: int, position: int, line: bytes) -> Row:
    return (None, seq, partition, position, None, None, line)


def session_row(entry: Entry, stored: Entry | None) -> Row:
    """`stored` is the entry that the table has now, if it has one."""
    ancestors = entry.ancestors
    new_metadata = entry.metadata if stored is None else entry.metadata is not stored.metadata
    return (
        entry.id.encode(),
        partition_of(entry.root),
        short_hash(entry.id).encode() if stored is None else None,
        ancestors[0].encode() if ancestors else None,
        ancestors[-1].encode() if ancestors else None,
        entry.seq,
        entry.updated_at,
        entry.wake_at,
        entry.archived,
        entry.hidden,
        entry.flagged,
        " ".join(tokens_of(entry.metadata)) if new_metadata else None,
        _encode(entry),
    )
