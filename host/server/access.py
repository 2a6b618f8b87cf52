"""What a request may do. The gate finds a request's `Grant`, and each route then asks it."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Any, Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from greenroom.actors.values.ids import check_id
from greenroom.bus import InvalidArgument
from greenroom.bus.tenancy import check_tenant
from greenroom.client import Forbidden, Remote, RemoteTenant, TenantNotFound, TokenExpired
from greenroom.kernel import SessionNotFound, check_choice
from greenroom.runtime import Runtime
from greenroom.tenant import Tenant

Role = Literal["read", "chat", "approve", "admin", "operator"]
"""Each may do all that those before it may."""

SCOPE_KEY = "greenroom.grant"

_RANK = {role: rank for rank, role in enumerate(get_args(Role))}


class Grant(Struct, frozen=True):
    """A role, within one tenant and perhaps one session. The operator needs no tenant."""

    role: Role
    tenant: str | None = None
    session: str | None = None
    subject: str | None = None
    """Who holds it. It is stored as `by` with approvals and answers."""
    expires_at: datetime | None = None
    """When its open streams are ended."""

    def __post_init__(self) -> None:
        check_choice("role", self.role, Role)
        if self.role != "operator" or self.tenant is not None:
            check_tenant(self.tenant)
        if self.expires_at is not None and not getattr(self.expires_at, "tzinfo", None):
            raise InvalidArgument("a grant's expires_at is a datetime with a time zone")
        if self.session is not None:
            check_id(self.session)
        if self.role == "operator" and self.session is not None:
            raise InvalidArgument("the operator is not limited to a session; use the role 'admin'")

    def view(self, runtime: Runtime | Remote) -> Runtime | Tenant | Remote | RemoteTenant:
        """The runtime, or the tenant's view of it. Call `require` for each session first."""
        return runtime if self.tenant is None else runtime.tenant(self.tenant)

    def within(self, tenant: str | None) -> "Grant":
        """This grant, for a request that names a tenant. Only the operator may name any.

        Raises:
            TenantNotFound: The grant is another tenant's. Over HTTP that is 404.
        """
        if tenant in (None, self.tenant):
            return self
        if self.tenant is not None:
            raise TenantNotFound(f"this request reaches only the tenant {self.tenant!r}")
        return replace(self, tenant=tenant)

    def seconds_left(self) -> float | None:
        return (self.expires_at - datetime.now(UTC)).total_seconds() if self.expires_at else None

    @asynccontextmanager
    async def until_expiry(self) -> AsyncIterator[None]:
        """End the block with `TokenExpired` when the grant's time is up."""
        if (left := self.seconds_left()) is not None and left <= 0:
            raise TokenExpired
        try:
            async with asyncio.timeout(left) as limit:
                yield
        except TimeoutError:
            if limit.expired():
                raise TokenExpired from None
            raise

    def has(self, role: Role) -> bool:
        return _RANK[self.role] >= _RANK[role]

    def require(self, role: Role, session_id: str | None = None) -> None:
        """Check that this grant may act in `role`, on the session if one is named.

        Raises:
            SessionNotFound: It is limited to another session. Over HTTP that is 404.
            Forbidden: Its role is too weak. Over HTTP that is 403.
        """
        if session_id is not None and self.session not in (None, session_id):
            raise SessionNotFound.named(session_id)
        if not self.has(role):
            raise Forbidden(f"this needs the role {role!r}, and the token has {self.role!r}")

    def by(self, claimed: str | None = None) -> str | None:
        """Who answers an approval or a question. Only the operator may name someone else.

        Raises:
            Forbidden: `claimed` is another name than the token's.
        """
        if self.role == "operator":
            return claimed or self.subject
        own = self.subject or f"{self.role} token"
        if claimed not in (None, own):
            raise Forbidden(f"`by` comes from the token, which says {own!r}; leave it out")
        return own


OPERATOR = Grant("operator")


def grant_of(scope: Mapping[str, Any]) -> Grant:
    """The grant of a request that has passed the gate. `scope` is its ASGI scope."""
    grant: Grant | None = scope.get(SCOPE_KEY)
    if grant is None:
        raise Forbidden("this path is open to all, so its requests have no grant")
    return grant
