"""What a tenant's view has of sessions, quota and spending."""

import asyncio
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path

from msgspec import Struct

from greenroom.bus import InvalidArgument
from greenroom.bus.copying import isolated
from greenroom.bus.tenancy import check_tenant
from greenroom.kernel import SessionNotFound
from greenroom.kernel.journal import Query, replay

from ..rules.ledger import SetQuota
from ..rules.state import SessionState
from ..session.mail import Inspect
from ..values import ids
from ..values.messages import NO_USAGE, Usage
from ..values.quotas import Charge, Day, Quota
from .ports import Ports
from .sessions import Sessions, instant

_DELETES_AT_A_TIME = 64


class TenantAccount:
    """A tenant exists from its first session or quota until it is deleted."""

    def __init__(self, ports: Ports, name: str) -> None:
        self.name = check_tenant(name)
        self._ports = ports.of_tenant(name)
        self._ledger = ids.ledger_id(name)
        self.sessions = Sessions(self._ports)

    def __repr__(self) -> str:
        return f"<tenant {self.name}>"

    async def quota(self) -> Quota:
        return await self._ports.billing.quota(self.name)

    async def set_quota(self, quota: Quota) -> None:
        """Replace all of the tenant's limits. `Quota()` lifts them."""
        if not isinstance(quota, Quota):
            raise InvalidArgument(f"expected a Quota, not {quota!r:.80}")
        await self._ports.family.open_ledger(self.name)
        await self._ports.mail.ask(self._ledger, SetQuota(quota))
        self._ports.admission.set_room(self.name, quota.turns_at_once)

    async def usage(self, since: datetime | None = None, until: datetime | None = None) -> Usage:
        """What was charged from `since` up to, but not at, `until`. A delete does not change it."""
        return sum((await self.usage_by_model(since, until)).values(), NO_USAGE)

    async def usage_by_model(
        self, since: datetime | None = None, until: datetime | None = None
    ) -> dict[str, Usage]:
        """Like `usage`, for each `provider:model`."""
        days = await self.usage_by_day(since, until)
        return _totals(each for models in days.values() for each in models.items())

    async def usage_by_day(
        self, since: datetime | None = None, until: datetime | None = None
    ) -> dict[date, dict[str, Usage]]:
        """Like `usage_by_model`, for each day in UTC that has a charge."""
        start, end = instant(since, "since", datetime.min), instant(until, "until", datetime.max)
        try:
            days = await self._ports.mail.ask(
                self._ledger, Inspect(_Days(start.date(), end.date()))
            )
        except SessionNotFound:
            return {}
        found = {}
        for when, day in sorted(days.items()):
            midnight = datetime.combine(when, time(), UTC)
            is_whole = start <= midnight and midnight + timedelta(days=1) <= end
            if models := day.models if is_whole else await self._charges(when, day, start, end):
                found[when] = models
        return found

    async def _charges(
        self, when: date, day: Day, start: datetime, end: datetime
    ) -> dict[str, Usage]:
        totals: dict[str, Usage] = {}
        if end > datetime.combine(when, time(), UTC):
            async for event in replay(self._ports.store.journal, self._ledger, day.first - 1):
                data, is_within = event.data, start <= event.at < end
                if (
                    isinstance(data, Charge)
                    and is_within
                    and event.at.astimezone(UTC).date() == when
                ):
                    totals[data.model] = totals.get(data.model, NO_USAGE) + data.usage
                if event.seq == day.last:
                    break
        return totals

    async def delete(self) -> None:
        """Erase its sessions, memories, actors, workspace, quota and ledger. Safe to repeat."""
        ports = self._ports

        async def delete(session_id: str) -> None:
            with suppress(SessionNotFound):
                await ports.mail.delete(session_id)

        async def delete_sessions() -> None:
            query = Query(tenant=self.name, top_level=True, limit=_DELETES_AT_A_TIME)
            while rows := await ports.store.rows(query):
                await asyncio.gather(*(delete(row.id) for row in rows))

        await delete_sessions()
        await delete(self._ledger)
        await delete_sessions()  # one that was made meanwhile would have no ledger to charge
        ports.admission.set_room(self.name, None)
        with suppress(FileNotFoundError):
            await asyncio.to_thread(_remove_folder, ports.settings.workspace_of(self.name))


def _totals(charges: Iterable[tuple[str, Usage]]) -> dict[str, Usage]:
    totals: dict[str, Usage] = {}
    for model, usage in charges:
        totals[model] = totals.get(model, NO_USAGE) + usage
    return totals


def _remove_folder(folder: Path) -> None:
    """A command may have left folders that are closed even to their owner."""
    if folder.is_symlink():
        folder.unlink()
        return
    folder.chmod(0o700)
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink():
                path.chmod(0o700)
    shutil.rmtree(folder)


class _Days(Struct, frozen=True):
    first: date
    last: date

    def __call__(self, state: SessionState) -> dict[date, Day]:
        days = state.ledger.days if state.ledger else {}
        return {
            when: isolated(day) for when, day in days.items() if self.first <= when <= self.last
        }
