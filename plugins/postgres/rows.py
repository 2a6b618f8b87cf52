"""Events and entries as rows, and the one statement that commits many of them."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import starmap
from typing import Any

import msgspec

from greenroom.bus import Event
from greenroom.kernel.journal import Entry, View, indexed_words, partition_of, short_hash
from greenroom.kernel.journal.terms import facet_digest, metadata_digests

Row = tuple[Any, ...]

WORDS_VERSION = 2
"""Of the definition of a word. Rows from before it was recorded have null."""

_encode = msgspec.json.Encoder().encode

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
    select session, seq, partition, position, key, string_to_array(words, ' '), line,
        {WORDS_VERSION}
    from unnest(
        $4::bytea[], $5::bigint[], $6::smallint[], $7::bigint[], $8::bytea[], $9::text[],
        $10::bytea[]
    ) as given (session, seq, partition, position, key, words, line)
    where (select held from verdict)
), entries as (
    select * from unnest(
        $11::bytea[], $12::smallint[], $13::bytea[], $14::bytea[], $15::bytea[], $16::bigint[],
        $17::timestamptz[], $18::timestamptz[], $19::boolean[], $20::boolean[], $21::boolean[],
        $22::text[], $23::bytea[], $24::bytea[], $25::text[]
    ) as given (
        id, partition, hash, root, parent, seq, updated_at, wake_at, archived, hidden, flagged,
        metadata, entry, tenant, facets
    ) where (select held from verdict)
), created as (
    insert into sessions
    select id, partition, hash, root, parent, seq, updated_at, wake_at, archived, hidden, flagged,
        string_to_array(metadata, ' '), entry, tenant, string_to_array(facets, ' '), seq
    from entries where hash is not null
), changed as (
    update sessions set
        (seq, updated_at, wake_at, archived, hidden, flagged, entry) =
        (e.seq, e.updated_at, e.wake_at, e.archived, e.hidden, e.flagged, e.entry),
        metadata = coalesce(string_to_array(e.metadata, ' '), sessions.metadata),
        facets = string_to_array(e.facets, ' '), facets_seq = e.seq
    from entries e where e.hash is null and sessions.id = e.id
) select held from verdict
"""


def columns(events: Sequence[Row], sessions: Sequence[Row]) -> list[Row]:
    """The arguments of `COMMIT` from `$4` on."""
    return [
        *(zip(*events, strict=True) if events else [()] * 7),
        *(zip(*sessions, strict=True) if sessions else [()] * 15),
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


def tenant_word(tenant: str) -> str:
    """Marks a tenant's rows in an index of words or metadata, so that it can skip all others."""
    return f"@{digest(raw(tenant)).hex()}"


def words_column(text: str | None, tenant: str | None) -> str | None:
    if not (words := text and b" ".join(indexed_words(text)).decode()):
        return None
    return words if tenant is None else f"{words} {tenant_word(tenant)}"


def tokens_of(metadata: Mapping[str, Any], tenant: str | None) -> list[str]:
    tokens = [each.hex() for each in metadata_digests(metadata)]
    return [*tokens, tenant_word(tenant)] if tokens and tenant is not None else tokens


@lru_cache(1024)
def facet_token(name: str, value: str) -> str:
    return facet_digest(name, value)[:8].hex()


def facets_column(entry: Entry) -> str:
    return " ".join(starmap(facet_token, entry.facets.items()))


def tenant_key(tenant: str | None) -> bytes | None:
    """A digest, since an index entry has a bounded size."""
    return None if tenant is None else digest(raw(tenant))


def event_row(
    view: View[Any], event: Event, tenant: str | None, partition: int, position: int, line: bytes
) -> Row:
    key = view.key(event)
    return (
        str(event.session_id).encode(),
        event.seq,
        partition,
        position,
        None if key is None else digest(raw(key)),
        words_column(view.text(event), tenant),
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
        " ".join(tokens_of(entry.metadata, entry.tenant)) if new_metadata else None,
        _encode(entry),
        tenant_key(entry.tenant) if stored is None else None,
        facets_column(entry),
    )
