"""Turns a `Query` into SQL over the table `sessions`."""

from greenroom.kernel.journal import Query

from . import rows, schema
from .rows import raw

_LIST = "select entry from sessions where {page}"
# Left to itself, the planner walks back in time through every row in the hope of filling a page
# early. That pays only if many rows match, so ask the index first.
_FILTER = """
with matching as materialized (select * from sessions where {indexed}),
first as (select * from matching limit 2000), few as (select count(*) < 2000 as yes from first)
(select entry from first where (select yes from few) and {page})
union all (select entry from sessions where not (select yes from few) and {page})
"""


def select(query: Query) -> tuple[str, list[object]]:
    """A statement and its arguments. Rows with old facets pass, for `Query.matches` to decide."""
    conditions, arguments = ["hidden" if query.hidden else "not hidden"], list[object]()

    def require(condition: str, *values: object) -> None:
        numbers = range(len(arguments) + 1, len(arguments) + 1 + len(values))
        conditions.append(condition.format(*(f"${number}" for number in numbers)))
        arguments.extend(values)

    time, given_time = "updated_at", "{}"
    if query.tenant is not None:
        time, given_time = schema.TENANT_TIME, "({}::timestamptz at time zone 'UTC')"
        require("tenant = {}", rows.tenant_key(query.tenant))
    if query.metadata:
        require("metadata @> {}", rows.tokens_of(query.metadata, query.tenant))
    for name, values in query.facets.items():
        tokens = [rows.facet_token(name, value) for value in values]
        require(f"(facets && {{}} or {schema.OLD_FACETS})", tokens)
    indexed = " and ".join(conditions)
    if query.top_level:
        require("parent is null")
    if query.parent is not None:
        require("parent = {}", raw(query.parent))
    if query.root is not None:
        require("(root = {0} or id = {0} and root is null)", raw(query.root))
    for flag, wanted in (("archived", query.archived), ("flagged", query.flagged)):
        if wanted is not None:
            require(flag if wanted else f"not {flag}")
    if query.prefix:
        span = raw(query.prefix), raw(query.prefix) + b"\xff"  # no UTF-8 holds this byte
        require("(id between {0} and {1} or hash between {0} and {1})", *span)
    if query.before:
        require(f"({time}, id) < ({given_time}, {{}})", query.before[0], raw(query.before[1]))
    page = f"{' and '.join(conditions)} order by {time} desc, id desc limit ${len(arguments) + 1}"
    statement = _FILTER if query.metadata or query.facets else _LIST
    return statement.format(indexed=indexed, page=page), [*arguments, query.limit]
