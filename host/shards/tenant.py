"""A tenant across shards, each of which has its own room for turns and part of a subscription."""

import asyncio
from functools import partial

from greenroom.actors.handles.ports import Ports
from greenroom.actors.session.instances import Instances
from greenroom.actors.values.quotas import Quota
from greenroom.bus import Bus

from ..tenant import Tenant
from .directory import Directory
from .link import persist


class RoutedTenant(Tenant):
    def __init__(
        self, ports: Ports, bus: Bus, instances: Instances, name: str, directory: Directory
    ) -> None:
        super().__init__(ports, bus, instances, name)
        self._directory = directory

    async def set_quota(self, quota: Quota) -> None:
        await super().set_quota(quota)
        # A shard that is away reads the quota when it resumes the tenant's turns.
        await self._directory.ask_others("set_room", (self.name, quota.turns_at_once))

    async def delete(self) -> None:
        await self._tell_shards("revoke_named")
        await super().delete()
        await self._tell_shards("drop_named")
        await self._directory.ask_others("set_room", (self.name, None))

    async def _tell_shards(self, method: str) -> None:
        calls = (partial(link.call, method, self.name) for link in self._directory.links.values())
        await asyncio.gather(*map(persist, calls))
