"""Ids that greenroom makes, and the session ids that it keeps for itself.

The id of a turn or a message holds the `seq` at which it was stored, so it is found with no index.
"""

import re

from greenroom.bus import InvalidArgument
from greenroom.bus.tenancy import LONGEST_PREFIX, qualified, split, tenant_of
from greenroom.kernel import well_formed

_SEPARATOR = "$$"
_TITLE = "title-"
_MAX_LENGTH = 256
_LONGEST_DERIVED = LONGEST_PREFIX + len(_TITLE) + _MAX_LENGTH
_STAMPED = re.compile(r"[a-z]([1-9][0-9]{0,17})-[0-9a-f]+")


def stamp(kind: str, seq: int, nonce: str) -> str:
    return f"{kind}{seq}-{nonce}"


def seq_of(stamped_id: str | None) -> int | None:
    match = _STAMPED.fullmatch(stamped_id) if isinstance(stamped_id, str) else None
    return int(match[1]) if match else None


def child_id(message_id: str, call_id: str) -> str:
    """The id of the session that a sub-agent call runs in."""
    return f"{message_id}{_SEPARATOR}{call_id}"


def parse_child_id(session_id: str) -> tuple[str, str] | None:
    """The message id and call id in a sub-agent's session id, or None for any other id."""
    message_id, _, call_id = split(session_id)[1].partition(_SEPARATOR)
    if message_id and call_id and _SEPARATOR not in call_id and not message_id.startswith(_TITLE):
        return message_id, call_id
    return None


def is_child_id(session_id: str) -> bool:
    """Whether this is the id of a sub-agent's session."""
    return parse_child_id(session_id) is not None


def title_id(parent_id: str) -> str:
    """The id of the session in which a title for `parent_id` is written."""
    tenant, name = split(parent_id)
    return qualified(tenant, _TITLE + name)


def title_agent(agent: str) -> str:
    """The name of the agent that writes titles for `agent`."""
    return _TITLE + agent


def beside(session_id: str, name: str) -> str:
    """The stored id for `name` in the tenant of another session."""
    return qualified(tenant_of(session_id), name)


def ledger_id(tenant: str) -> str:
    """The id of the hidden session that holds a tenant's quota and charges.

    It is also the parent of the tenant's other hidden sessions, which are so deleted with it.
    """
    return qualified(tenant, _SEPARATOR)


def shared_id(name: str) -> str:
    """The id of the hidden session that holds a shared memory namespace."""
    if len(check_id(name)) > _MAX_LENGTH + len(_TITLE):
        raise InvalidArgument(f"a namespace's name is 1 to 256 characters; got {len(name)}")
    return _SEPARATOR + name


def actor_id(name: str, key: str, segment: int | None = None) -> str:
    """The id of the hidden session that holds an actor's state, or of a later segment of it."""
    tenant, key = split(key)
    kind = "actor" if segment is None else f"actor{segment}"
    return qualified(tenant, _SEPARATOR.join((kind, name, key)))


def check_id(session_id: object) -> str:
    """Refuse what cannot name any session, derived ones included."""
    if not isinstance(session_id, str) or not 0 < len(session_id) <= _LONGEST_DERIVED:
        raise InvalidArgument(f"a session id is 1 to 256 characters; got {session_id!r:.80}")
    if session_id != well_formed(session_id):
        raise InvalidArgument(f"session id {session_id!r} holds half a surrogate pair")
    return session_id


def check_new_id(session_id: object) -> str:
    """Refuse what a user may not name a session."""
    checked = check_id(session_id)
    if len(checked) > _MAX_LENGTH:
        raise InvalidArgument(f"a session id is 1 to 256 characters; got {len(checked)}")
    if _SEPARATOR in checked or checked.startswith(_TITLE):
        raise InvalidArgument(
            f"ids that hold {_SEPARATOR!r} or start with {_TITLE!r} are kept for derived "
            f"sessions; choose another in place of {checked!r}"
        )
    return checked
