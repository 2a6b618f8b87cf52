"""`client.tenant(name)`: one tenant's view of a runtime in another process."""

from datetime import date, datetime

from msgspec.structs import asdict

from greenroom.actors import Quota, Usage
from greenroom.bus import InvalidArgument
from greenroom.bus.tenancy import check_tenant

from . import tenant_calls as calls
from .bus import RemoteBus
from .caller import Caller
from .catalogue import RemoteSessions


class RemoteTenant:
    """Each call but `token` does what that of `Tenant` does."""

    def __init__(self, caller: Caller, bus: RemoteBus, name: str) -> None:
        self.name = check_tenant(name)
        within = caller.of_tenant(name)
        self._call = caller.call
        self.sessions = RemoteSessions(within)
        self.bus = bus._through(within)

    def __repr__(self) -> str:
        return f"<tenant {self.name}>"

    async def quota(self) -> Quota:
        return await self._call(calls.GetQuota(self.name))

    async def set_quota(self, quota: Quota) -> None:
        if not isinstance(quota, Quota):
            raise InvalidArgument(f"expected a Quota, not {quota!r:.80}")
        await self._call(calls.SetQuota(self.name, **asdict(quota)))

    async def usage(self, since: datetime | None = None, until: datetime | None = None) -> Usage:
        return await self._call(calls.GetUsage(self.name, since, until))

    async def usage_by_model(
        self, since: datetime | None = None, until: datetime | None = None
    ) -> dict[str, Usage]:
        return await self._call(calls.GetUsageByModel(self.name, since, until))

    async def usage_by_day(
        self, since: datetime | None = None, until: datetime | None = None
    ) -> dict[date, dict[str, Usage]]:
        return await self._call(calls.GetUsageByDay(self.name, since, until))

    async def delete(self) -> None:
        await self._call(calls.DeleteTenant(self.name))

    async def token(
        self,
        role: calls.TokenRole,
        *,
        session: str | None = None,
        subject: str | None = None,
        seconds: float = calls.TOKEN_SECONDS,
    ) -> str:
        """A signed token that a browser may hold.

        Args:
            session: The one session that it reaches, which need not exist yet.
            subject: Who holds it. It is stored as `by` with approvals and answers.
            seconds: How long it lasts, up to a day.

        Raises:
            Forbidden: It would be stronger than this client's own token, or last longer.
        """
        wanted = calls.MakeToken(self.name, role, seconds, session, subject)
        return (await self._call(wanted)).token
