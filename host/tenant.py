"""`Tenant`: one customer's view of a runtime."""

import asyncio

from greenroom.actors.handles.ports import Ports
from greenroom.actors.handles.tenant import TenantAccount
from greenroom.actors.values.showing import shown
from greenroom.bus import Bus
from greenroom.bus.tenant_bus import TenantBus


class Tenant(TenantAccount):
    """What `runtime.tenant(name)` returns. It holds only the name, so it is cheap to make."""

    def __init__(self, ports: Ports, name: str) -> None:
        super().__init__(ports, name)
        bus: Bus = vars(getattr(ports.mail, "_local", ports.mail))["_bus"]
        self._whole_bus = bus
        self.bus = TenantBus(bus, name, shown)

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        """The loop that its runtime runs on, once started."""
        return self._whole_bus.loop

    async def delete(self) -> None:
        """Erase its sessions, memories, actors, workspace, quota, ledger and named subscriptions.

        The consumers of those subscriptions are stopped. It is safe to repeat.
        """
        await self._whole_bus._revoke_named(self.name)  # or they would save their place again
        await super().delete()
        await self._whole_bus._drop_named(self.name)
