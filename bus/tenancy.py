"""A tenant's names. Whatever it names, such as a session, is stored as `<tenant>$$:<name>`.

No id that an application chooses holds `$$`. So one tenant cannot spell another's name, and the
tenant of any stored name can be read from the name alone.
"""

import re

from .errors import InvalidArgument

_MARK = "$$:"
_TENANT = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")
LONGEST_PREFIX = 64 + len(_MARK)


def check_tenant(tenant: object) -> str:
    if not (isinstance(tenant, str) and _TENANT.fullmatch(tenant)):
        raise InvalidArgument(
            "a tenant's name is 1 to 64 of A-Z a-z 0-9 _ . @ -, and starts with a letter or a "
            f"digit; got {tenant!r:.80}"
        )
    return tenant


def qualified(tenant: str | None, name: str) -> str:
    """The stored form of a tenant's name for something."""
    return name if tenant is None else f"{tenant}{_MARK}{name}"


def split(stored: str) -> tuple[str | None, str]:
    """The tenant of a stored name, if it has one, and the name as that tenant knows it."""
    tenant, mark, name = stored.partition(_MARK)
    return (tenant, name) if mark and _TENANT.fullmatch(tenant) else (None, stored)


def is_hidden(stored: str) -> bool:
    """Whether a session only holds a tenant's ledger or shared memory, and so is never listed."""
    return split(stored)[1].startswith("$$")


def tenant_of(stored: str | None) -> str | None:
    return split(stored)[0] if stored and _MARK in stored else None
