"""Full-text search. The word index lags behind the files, so a search also reads the rest."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, partial

from greenroom.bus import Event

from ..port import E, View
from .backlog import Tail
from .files import SessionFiles
from .index import Index, Searched

_WORD = re.compile(r"[^\W_]+")
_SESSION_COST = 4096


def words_of(text: str) -> set[str]:
    return set(_WORD.findall(text.casefold()))


def _words_in(view: View[E], events: Iterable[Event]) -> set[str]:
    return words_of(" ".join(filter(None, map(view.text, events))))


def index_some_words(files: SessionFiles[E], index: Index[E], budget: int = 1 << 20) -> bool:
    """Index about `budget` bytes of records, and return whether any were indexed. It blocks."""
    if not (sessions := index.unsearched(budget // _SESSION_COST)):
        return False
    progress = False
    with index.writing(files.disk):
        for session in sessions:
            events, through = [], session.seq
            with suppress(OSError):  # an unreadable file is left for a later round
                for record, event in files.sound_records(session.id, session.searched):
                    if record.seq > session.seq:
                        break
                    events.append(event)
                    if (budget := budget - len(record.data)) < 0:
                        through = record.seq
                        break
                index.add_words(session, through, sorted(_words_in(files.view, events)))
                progress = True
            if budget < 0:
                break
    return progress


def search(
    files: SessionFiles[E],
    index: Index[E],
    tails: Mapping[str, Tail[E]],
    wanted: set[str],
    limit: int,
) -> list[E]:
    """The best matches of the index, and every match among `tails`, in no order. It blocks."""
    holders = cache(index.holders)

    def discard_unindexed_words(session: Searched, missing: set[str]) -> None:
        for record, event in files.sound_records(session.id, session.searched):
            if record.seq > session.seq or not missing:
                break
            missing -= _words_in(files.view, [event])

    def holds_all(session: Searched, lines: Iterable[bytes]) -> bool:
        missing = wanted - _words_in(files.view, map(files.codec.decode, lines))
        if session.searched < session.seq:
            files.unless_unusable(session.id, partial(discard_unindexed_words, session, missing))
        return all(session.number in holders(word) for word in missing)

    with index.snapshot():
        first, *others = wanted
        numbers = set(holders(first))
        for word in others:
            numbers = numbers and numbers & holders(word)
        trailing = (each for each in index.unsearched() if each.id not in tails)
        numbers |= {session.number for session in trailing if holds_all(session, ())}
        found = index.numbered(numbers, limit, tails)
        for session_id, tail in tails.items():
            if (entry := tail.visible) is not None and not entry.hidden:
                session = index.searched(session_id) or Searched(session_id, 0, 0, 0)
                if holds_all(session._replace(seq=tail.stored.entry.seq), tail.lines):
                    found.append(entry)
    return found
