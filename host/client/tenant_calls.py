"""The calls about a tenant as a whole, and those that make tokens."""

from datetime import date, datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from greenroom.actors import Quota, Usage
from greenroom.runtime import Runtime

from .calls import Call, R_co, route

TokenRole = Literal["read", "chat", "approve", "admin"]
Instant = Annotated[datetime, Meta(tz=True)]

TOKEN_SECONDS = 900
LONGEST_TOKEN_SECONDS = 86_400

AT = "/v1/tenants/{tenant}"


class Token(Struct, frozen=True):
    token: str


class OnTenant(Call[R_co], frozen=True):
    whole_runtime = True
    tenant: str


@route("GET /v1/tenants")
class ListTenants(Call[list[str]], frozen=True):
    """List the tenants' names. A tenant's token gets only its own."""

    async def run(self, runtime: Runtime) -> list[str]:
        return await runtime.sessions.tenants()


@route(f"GET {AT}/usage")
class GetUsage(OnTenant[Usage], frozen=True):
    """Add up what a tenant was charged from `since` up to, but not at, `until`."""

    since: Instant | None = None
    until: Instant | None = None

    async def run(self, runtime: Runtime) -> Usage:
        return await runtime.tenant(self.tenant).usage(self.since, self.until)


@route(f"GET {AT}/usage/models")
class GetUsageByModel(OnTenant[dict[str, Usage]], frozen=True):
    """Add up a tenant's charges for each `provider:model`."""

    since: Instant | None = None
    until: Instant | None = None

    async def run(self, runtime: Runtime) -> dict[str, Usage]:
        return await runtime.tenant(self.tenant).usage_by_model(self.since, self.until)


@route(f"GET {AT}/usage/days")
class GetUsageByDay(OnTenant[dict[date, dict[str, Usage]]], frozen=True):
    """Add up a tenant's charges for each day in UTC, and each model."""

    since: Instant | None = None
    until: Instant | None = None

    async def run(self, runtime: Runtime) -> dict[date, dict[str, Usage]]:
        return await runtime.tenant(self.tenant).usage_by_day(self.since, self.until)


@route(f"GET {AT}/quota")
class GetQuota(OnTenant[Quota], frozen=True):
    """Read a tenant's limits."""

    async def run(self, runtime: Runtime) -> Quota:
        return await runtime.tenant(self.tenant).quota()


@route(f"PUT {AT}/quota")
class SetQuota(OnTenant[None], frozen=True):
    """Replace all of a tenant's limits. One that is left out is lifted."""

    turns_at_once: int | None = None
    turns_per_minute: int | None = None
    tokens: int | None = None
    cost: float | None = None
    per: Literal["day", "month", "ever"] = "month"

    async def run(self, runtime: Runtime) -> None:
        quota = Quota(**{name: getattr(self, name) for name in Quota.__struct_fields__})
        await runtime.tenant(self.tenant).set_quota(quota)


@route(f"DELETE {AT}")
class DeleteTenant(OnTenant[None], frozen=True):
    """Erase all that a tenant has, with its quota and its ledger."""

    async def run(self, runtime: Runtime) -> None:
        await runtime.tenant(self.tenant).delete()


@route("POST /v1/tokens")
class MakeToken(OnTenant[Token], frozen=True):
    """Sign a token for a `role` in one `tenant`, and perhaps in one `session` of it."""

    role: TokenRole
    seconds: Annotated[float, Meta(gt=0, le=LONGEST_TOKEN_SECONDS)] = TOKEN_SECONDS
    session: str | None = None
    subject: Annotated[str, Meta(min_length=1, max_length=256)] | None = None


@route("POST /v1/keys/rotate", repeatable=False)
class RotateKey(Call[None], frozen=True):
    """Sign with a new key. Tokens of the last one still work, unless you `revoke` them."""

    revoke: bool = False
