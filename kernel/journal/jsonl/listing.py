"""Turns a `Query` into SQL over the index. SQL only narrows the rows: `Query.matches` decides."""

import hashlib
import sqlite3
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import starmap

from ..port import AT_ONCE, Entry, Query
from ..terms import facet_digest, metadata_digests

MICROSECOND = timedelta(microseconds=1)
Term = tuple[str, Sequence[object]]
"""A condition on a row of `sessions`, and its arguments."""

_LAST_CHARACTER = "\U0010ffff"
_FEW = 2000
_RAREST_FIRST = "zqxjkvbywgpfmucdlhrsnioate"
_HAS_TAG = "EXISTS (SELECT 1 FROM tags WHERE {} AND (tenant, session) = (sessions.tenant, number))"
_IN_SLOT = "CAST(data AS TEXT) GLOB ? AND instr(data, ?)"
_HOLDS = f"""(
    EXISTS (SELECT 1 FROM slots WHERE slot = words AND {_IN_SLOT})
    OR EXISTS (SELECT 1 FROM older_words JOIN slots USING (slot)
               WHERE session = number AND {_IN_SLOT})
)"""


def micros(time: datetime) -> int:
    return ((time if time.tzinfo else time.replace(tzinfo=UTC)) - AT_ONCE) // MICROSECOND


def tenant_code(tenant: str | None) -> int:
    """A number that stands for a tenant in the index, or 0 for none."""
    if tenant is None:
        return 0
    digest = hashlib.blake2b(tenant.encode(errors="surrogatepass"), digest_size=7).digest()
    return int.from_bytes(digest) + 1


def tags_of(entry: Entry) -> set[int]:
    facets = starmap(facet_digest, entry.facets.items())
    return set(map(_tag, (*metadata_digests(entry.metadata), *facets)))


def _tag(digest: bytes) -> int:
    """Two bytes: enough to narrow a list, and too few to give a deleted item away."""
    return int.from_bytes(digest[:2])


def _wanted_tags(query: Query) -> list[str]:
    """Conditions on a row of `tags`. A session that matches has a row for each."""
    choices = [[digest] for digest in metadata_digests(query.metadata)]
    choices += [[facet_digest(name, v) for v in values] for name, values in query.facets.items()]
    return [f"tag IN ({', '.join(str(_tag(each)) for each in some)})" for some in choices]


def holds(word: bytes) -> Term:
    """The condition that a session has this word.

    `instr` decides, but goes byte by byte. `GLOB` leaps to its pattern's first letter, so it rules
    most lists out far sooner, given the word from its rarest letter on. No word has a wildcard.
    """
    text = word.decode()
    start = min(range(max(1, len(text) - 2)), key=lambda at: _RAREST_FIRST.find(text[at]))
    return _HOLDS, [f"*{text[start:]} *", b" %b " % word] * 2


def select(db: sqlite3.Connection, query: Query, more: Sequence[Term] = ()) -> Term:
    """A statement that gives the slot of each candidate's entry, latest first."""
    terms, source = [*_narrow(query), *more], "sessions"
    in_family = query.parent is not None or query.root is not None
    must_sort = bool(query.prefix) or query.root is not None
    tenant = tenant_code(query.tenant)
    own = f" AND tags.tenant = {tenant}" if tenant else ""
    count = f"SELECT count(*) FROM (SELECT 1 FROM tags WHERE {{}}{own} LIMIT {_FEW})"
    tags = sorted((db.execute(count.format(t)).fetchone()[0], t) for t in _wanted_tags(query))
    terms += [(_HAS_TAG.format(tag), ()) for _, tag in tags[:4]]
    if tags and tags[0][0] < _FEW:  # with more, a walk back in time soon fills a page
        terms.append((f"number IN (SELECT session FROM tags WHERE {tags[0][1]}{own})", ()))
        source, must_sort = "sessions NOT INDEXED", True
    elif tenant and not in_family:
        terms.append(("tenant != 0 AND tenant = ?", [tenant]))
        source, must_sort = "sessions INDEXED BY by_tenant", False
    where = " AND ".join(sql for sql, _ in terms) or "1"
    order = "+updated DESC, +id DESC" if must_sort else "updated DESC, id DESC"
    arguments = [each for _, some in terms for each in some]
    return f"SELECT entry FROM {source} WHERE {where} ORDER BY {order}", arguments


def _narrow(query: Query) -> list[Term]:
    """A `+` keeps SQLite from an index that would make it sort every session."""
    terms: list[Term] = []
    selective = query.prefix or query.root is not None or query.flagged
    if query.parent is not None:
        terms.append(("parent = ?", [query.parent]))
    if query.top_level:
        by_time = selective or query.archived is None
        terms.append(("+parent IS NULL" if by_time else "parent IS NULL", ()))
    if query.archived is not None:
        terms.append(("archived = ?", [query.archived]))
    if query.flagged:
        terms.append(("flagged", ()))
    if query.root is not None:
        terms.append(("(id = ? OR root = ?)", [query.root] * 2))
    if query.prefix:
        span = [query.prefix, query.prefix + _LAST_CHARACTER * 2]
        terms.append(("(id BETWEEN ? AND ? OR hash BETWEEN ? AND ?)", span * 2))
    if query.before:
        terms.append(("(updated, id) < (?, ?)", [micros(query.before[0]), query.before[1]]))
    return terms
