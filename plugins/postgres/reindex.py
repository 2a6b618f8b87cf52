"""Gives the current search words and facets to what an earlier release stored."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from greenroom.kernel.journal import BadRecord, Codec, NewerFormat, View

from . import rows
from .database import Database
from .schema import OLD_FACETS, OLD_WORDS

_PAGE = f"""
select position, line from (
    select position, line, sum(length(line)) over (order by position) - length(line) as earlier
    from (
        select position, line from events
        where partition = $1 and position > $2 and {OLD_WORDS} order by position limit 500
    ) page
) sized where earlier < {4 << 20} order by position
"""
_UPDATE = f"""
update events set words_version = {rows.WORDS_VERSION},
    words = coalesce(string_to_array(given.words, ' '), events.words)
from unnest($2::bigint[], $3::text[]) given (position, words)
where partition = $1 and events.position = given.position
"""
_BEHIND = f"select distinct partition from events where partition = any($1) and {OLD_WORDS}"

_SESSIONS = f"""
select partition, id, seq, entry from sessions
where partition = any($1) and (partition, id) > ($2, $3) and {OLD_FACETS}
order by partition, id limit 500
"""
_SET_FACETS = """
update sessions set facets = string_to_array(given.facets, ' '), facets_seq = given.seq
from unnest($1::bytea[], $2::bigint[], $3::text[]) given (id, seq, facets)
where sessions.id = given.id and sessions.seq = given.seq
"""


async def reindex(database: Database, view: View[Any], partitions: Sequence[int]) -> None:
    """Each page is committed on its own, so the next start goes on where this one is cut off."""
    await _renew_words(database, view, partitions)
    await _renew_facets(database, view, partitions)


async def _renew_facets(database: Database, view: View[Any], partitions: Sequence[int]) -> None:
    decode = msgspec.json.Decoder(view.entry_type).decode

    def facets_of(entry: bytes) -> str:
        with suppress(msgspec.DecodeError):  # it says that it is damaged when it is read
            return rows.facets_column(decode(entry))
        return ""

    done: tuple[int, bytes] = (-1, b"")
    while page := await database.fetch(_SESSIONS, partitions, *done):
        numbers, ids, seqs, entries = zip(*page, strict=True)
        await database.fetch(_SET_FACETS, ids, seqs, [*map(facets_of, entries)])
        done = numbers[-1], ids[-1]


async def _renew_words(database: Database, view: View[Any], partitions: Sequence[int]) -> None:
    codec = Codec(view.topics)

    def words_of(line: bytes) -> str | None:
        with suppress(BadRecord, NewerFormat):  # such an event keeps the words that it has
            return rows.words_column(view.text(codec.decode(line)), None)
        return None

    for (partition,) in await database.fetch(_BEHIND, partitions):
        done = 0
        while page := await database.fetch(_PAGE, partition, done):
            positions = [position for position, _ in page]
            await database.fetch(_UPDATE, partition, positions, [words_of(row[1]) for row in page])
            done = positions[-1]
