"""One tenant's view of the bus.

Two things keep tenants apart: a pattern that has a tenant selects that tenant's events alone, and
every name that a tenant gives is stored under the tenant's own.
"""

from collections.abc import Callable

from msgspec.structs import astuple, replace

from .attachment import Attachment
from .backlog import Parked, SubscriptionInfo
from .event import Event, TenantEvent
from .patterns import Pattern
from .registry import check_name
from .router import DEFAULT_BUFFER, Bus, Target
from .subscriptions import Start, Subscription
from .tenancy import qualified, split


class TenantParked(Parked, frozen=True, gc=False):
    owner: str | None = None

    @property
    def tenant(self) -> str | None:
        return self.owner


class TenantBus:
    """The calls of `Bus`, on one tenant's events and subscriptions alone.

    `show` gives an event the ids by which the tenant knows its sessions.
    """

    def __init__(self, bus: Bus, tenant: str, show: Callable[[Event], Event]) -> None:
        self._bus = bus
        self._tenant = tenant
        self._show = show

    def subscribe(
        self,
        pattern: str,
        *,
        name: str | None = None,
        start: Start = "now",
        buffer: int = DEFAULT_BUFFER,
    ) -> Subscription:
        """See `Bus.subscribe`. Another tenant may use the same `name`."""
        stored = None if name is None else self._stored_name(name)
        own = Pattern(pattern, self._tenant)
        return self._bus._subscribe(own, stored, start, buffer, self._show)

    async def attach(
        self,
        pattern: str,
        target: Target,
        *,
        name: str | None = None,
        start: Start = "now",
        concurrency: int = 1,
        max_attempts: int | None = None,
    ) -> Attachment:
        """See `Bus.attach`."""
        subscription = self.subscribe(pattern, name=name, start=start)
        return await self._bus._attach(subscription, target, concurrency, max_attempts)

    async def publish(self, topic: str, data: object = None) -> None:
        """See `Bus.publish`. It reaches this tenant's subscribers, and the runtime's own."""
        event = self._bus._own_event(topic, data)
        await self._bus._publish(TenantEvent(*astuple(event), owner=self._tenant))  # type: ignore[misc]

    async def named(self) -> list[SubscriptionInfo]:
        """This tenant's named subscriptions. Their lag counts its events alone."""
        found = await self._bus._describe(self._tenant)
        return [replace(info, name=split(info.name)[1]) for info in found]

    async def parked(
        self, name: str, *, session_id: str | None = None, limit: int = 1000
    ) -> list[Parked]:
        """See `Bus.parked`."""
        stored, session_id = self._stored_name(name), self._stored_id(session_id)
        found = await self._bus.parked(stored, session_id=session_id, limit=limit)
        return [self._show_parked(event) for event in found]

    async def retry(self, name: str, *, session_id: str | None = None) -> int:
        """See `Bus.retry`."""
        stored = self._stored_name(name)
        return await self._bus.retry(stored, session_id=self._stored_id(session_id))

    async def discard(self, name: str, *, session_id: str | None = None) -> int:
        """See `Bus.discard`."""
        stored = self._stored_name(name)
        return await self._bus.discard(stored, session_id=self._stored_id(session_id))

    async def drop(self, name: str) -> None:
        """See `Bus.drop`."""
        await self._bus.drop(self._stored_name(name))

    def _stored_name(self, name: str) -> str:
        check_name(name)
        return qualified(self._tenant, name)

    def _stored_id(self, session_id: str | None) -> str | None:
        return None if session_id is None else qualified(self._tenant, session_id)

    def _show_parked(self, parked: Parked) -> Parked:
        *fields, _ = astuple(self._show(parked))
        return TenantParked(
            *fields, attempts=parked.attempts, error=parked.error, owner=self._tenant
        )  # type: ignore[misc]
