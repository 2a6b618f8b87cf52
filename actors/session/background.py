"""The jobs that a session runs beside its turns."""

import asyncio
from contextlib import suppress
from typing import Any

from greenroom.bus import Event, GreenroomError, RuntimeStopped
from greenroom.bus.copying import isolated
from greenroom.kernel import LimitExceeded, SessionDamaged

from ..rules.decision import Command
from ..rules.record import Bookkeeping, SuggestTitle
from ..rules.runs import EndPassing
from ..values import events as ev
from ..values import ids
from ..values.options import TurnOptions
from ..values.records import TurnResult
from ..values.showing import shown
from .job import Job

_RETRY_SECONDS = 30.0
_TITLE_SOURCE = 4000


class ReportUsage(Job):
    async def run(self) -> Command | None:
        family, retry = self.services.family, self.services.settings.retry_until_stored
        await self.outbox.settled()
        with suppress(SessionDamaged, LimitExceeded, RuntimeStopped):
            if row := await retry(lambda: family.report_usage(self.session_id)):
                return Bookkeeping(ev.UsageReported(row.usage))
        await asyncio.sleep(_RETRY_SECONDS)  # the usage is still unreported, so the job runs again
        return None


class StopChild(Job):
    async def run(self) -> Command | None:
        family, retry = self.services.family, self.services.settings.retry_until_stored
        await self.outbox.settled()
        try:
            with suppress(LimitExceeded):
                await retry(lambda: family.stop_child(self.key))
        except RuntimeStopped:
            return None
        return Bookkeeping(ev.ChildStopped(self.key))


class FindSignalWait(Job):
    async def run(self) -> Command | None:
        with suppress(RuntimeStopped):
            return await self.services.family.find_signal_wait(
                self.state.listing, self.state.signals
            )
        return None


class PassSignal(Job):
    """Delivers a signal to a sub-agent, once it is stored that this session has given it away."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._passing = self.state.passing
        self._stored = asyncio.gather(self.outbox.stored(), return_exceptions=True)

    async def run(self) -> Command | None:
        if (await self._stored)[0] is not None or self._passing is None:
            return None
        try:
            arrived = await self.services.family.pass_signal(*self._passing)
        except RuntimeStopped:
            return None
        return EndPassing(self.key, arrived)


class WriteTitle(Job):
    """Runs the loop's title agent in a child session."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._agent = ids.title_agent(self.state.agent)  # a handoff may come before it runs

    async def run(self) -> Command | None:
        row, options = self.state.listing, TurnOptions(model=self.state.listing.models.get("small"))
        opening = next((each.text for each in self.state.context if each.role == "user"), "")
        child, agent = ids.title_id(row.id), self._agent
        await self.outbox.settled()
        with suppress(GreenroomError):  # a session can do without a title
            task = opening[:_TITLE_SOURCE]
            result = await self.services.family.run_task(row.id, child, agent, task, options)
            if result.output:
                return SuggestTitle(str(result.output))
        return None


class RunHooks(Job):
    """Calls the hooks for some events once they are stored, after the previous such job."""

    def follow(self, events: list[Event], previous: Job | None) -> None:
        self._events = events
        self._previous = previous.task if previous else None
        self._stored = asyncio.gather(self.outbox.stored(), return_exceptions=True)

    async def run(self) -> None:
        if self._previous:
            await asyncio.wait([self._previous])
            self._previous = None
        if (await self._stored)[0] is not None:
            return
        for event in self._events:
            details: dict[str, Any] = {"turn_id": event.turn_id, "_key": self.new_key()}
            if isinstance(event.data, TurnResult):
                details["turn_metadata"] = isolated(event.data.metadata)
            seen = shown(event) if self.state.listing.tenant else event
            await self.services.hooks.notify(seen, self.context(**details))
