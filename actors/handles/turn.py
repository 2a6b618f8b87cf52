"""The handle of one turn."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

from msgspec.structs import replace

from greenroom.bus import Event, InvalidArgument
from greenroom.bus.tenancy import qualified
from greenroom.kernel import Deadlock

from ..ports.session import TurnCalls
from ..session.mail import Ending
from ..tools.runner import calling
from ..values import ids
from ..values.errors import TurnTimeout
from ..values.records import TurnResult
from ..values.types import codec_for
from . import streams
from .ports import Ports


class Turn(TurnCalls):
    """See `TurnCalls`."""

    def __init__(
        self, ports: Ports, session_id: str, turn_id: str, ending: Ending | None = None
    ) -> None:
        self.id = turn_id
        self.session_id = ports.shown(session_id)
        self._session_id = session_id
        self._ports = ports
        self._ending = ending

    async def result(self, timeout: float | None = None) -> TurnResult:
        if calling.get():
            await self._refuse_to_wait_for_caller()
        ending, self._ending = self._ending, None  # an error need not hold for a later wait
        waiting = self._ports.mail.wait(self._session_id, self.id, ending)
        if timeout is None:
            result = await waiting
        else:
            try:
                async with asyncio.timeout(timeout):
                    result = await waiting
            except TimeoutError:
                if (await self._ports.store.listing(self._session_id)).awaits(self.id):
                    late = f"turn {self.id} is still running after {timeout} s"
                    raise TurnTimeout(late) from None
                # The turn has ended, and the time went on reading its result.
                result = await self._ports.mail.wait(self._session_id, self.id)
        self._ending = ending
        return result if result.output is None else await self._with_typed_output(result)

    def events(self) -> AsyncGenerator[Event, None]:
        return self._ports.shown_events(streams.turn_events(self._ports, self._session_id, self.id))

    async def cancel(self) -> bool:
        return await self._ports.family.cancel(self._session_id, self.id)

    async def _with_typed_output(self, result: TurnResult) -> TurnResult:
        bound = self._ports.agents.find((await self._ports.store.listing(self._session_id)).agent)
        if bound and bound.agent.output is not None:
            with suppress(InvalidArgument):  # the type has changed since
                return replace(result, output=codec_for(bound.agent.output).load(result.output))
        return result

    async def _refuse_to_wait_for_caller(self) -> None:
        """A tool holds up its own turn, and the turns of the parents that called for it."""
        invoke = calling.get()
        if invoke is None:
            return
        row = await self._ports.store.listing(
            qualified(invoke.context.tenant, invoke.context.session_id)
        )
        if row.running != invoke.context.turn_id:  # a task that has outlived the call
            return
        while row.id != self._session_id:
            if not (row.parent and ids.is_child_id(row.id)):
                return
            row = await self._ports.store.listing(row.parent)
        if self.id == row.running or self.id in row.queued:
            raise Deadlock(
                f"a tool waits for session {self.session_id!r}, which is waiting for that tool"
            )
