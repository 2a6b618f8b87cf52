"""What the handles need of a runtime. Shards give them another `store` and `mail`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from greenroom.bus import Event
from greenroom.bus.tenancy import qualified, tenant_of
from greenroom.kernel.journal import Query

from ..session.admission import Admission
from ..session.agents import AgentRegistry
from ..session.billing import Billing
from ..session.family import Family
from ..session.mail import Mail
from ..session.settings import Settings
from ..session.store import Store
from ..values import ids
from ..values.showing import shown

T = TypeVar("T")


class Ports(Struct, frozen=True, eq=False):
    store: Store
    mail: Mail
    family: Family
    agents: AgentRegistry
    settings: Settings
    billing: Billing
    admission: Admission
    tenant: str | None = None
    """If set, handles reach this tenant's sessions alone, by the ids that it has given them."""

    def of_tenant(self, tenant: str | None) -> "Ports":
        return self if tenant == self.tenant else replace(self, tenant=tenant)

    # Every id that a caller gives passes through here, which is what keeps tenants apart.

    def stored_id(self, given: str) -> str:
        return qualified(self.tenant, ids.check_id(given))

    def new_session_id(self, wanted: str | None, beside: str | None = None) -> str:
        """A child or a fork is made `beside` another session, whose tenant it has."""
        if wanted is None:
            wanted = f"{self.settings.random.getrandbits(96):024x}"
        return qualified(self.tenant or tenant_of(beside), ids.check_new_id(wanted))

    def query(self, **filters: Any) -> Query:
        return Query(tenant=self.tenant, **filters)

    def shown(self, value: T) -> T:
        return shown(value) if self.tenant else value

    def shown_events(self, events: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
        async def each_shown() -> AsyncGenerator[Event, None]:
            async with aclosing(events):
                async for event in events:
                    yield shown(event)

        return each_shown() if self.tenant else events
