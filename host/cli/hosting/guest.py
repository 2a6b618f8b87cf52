"""Works through the process that holds the store, and takes the store when that process ends.

The client's calls repeat what a lost connection left in doubt, and its streams resume. So a change
of holder, to this process or to another guest, is to a command like the restart of a server.
"""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection
from contextlib import aclosing, asynccontextmanager, closing, suppress
from typing import cast

import msgspec

from greenroom import GreenroomError, Runtime, RuntimeStopped, StoreLocked
from greenroom.client import Batches, Call, Remote, ReplyLost, Stream, wire
from greenroom.client.calls import R, Request
from greenroom.client.session_calls import DECLARED

from ..config.settings import Settings
from ..exits import CommandError
from ..ui import terminal
from . import channel
from .channel import Channel, Greeting
from .profile import Profile

Compare = Callable[[Profile, Collection[str]], list[str]]
"""Names the settings of a holder that do not suit this command, given the models that it uses."""

_PATIENCE_SECONDS = 60.0
_NO_SOCKET_SECONDS = 5.0  # a holder has none while it opens or closes the store
_QUIET_SECONDS = 3.0
_PAUSE_SECONDS = 0.05


class Guest(Remote):
    """`runtime` has this command's agents and plugins, and starts if the store falls free."""

    def __init__(self, settings: Settings, runtime: Runtime, compare: Compare) -> None:
        self.runtime = runtime
        self._way = _Link(settings, runtime, compare)
        super().__init__(self._way, _PATIENCE_SECONDS)

    async def call(self, call: Call[R]) -> R:
        return await self._caller.call(call)

    async def check(self, *models: str) -> None:
        """Raise unless our turns, with these further models, would run there as they would here."""
        self._way.models.update(models)
        if holder := await self._way.reach():
            holder.close()

    async def stop(self) -> None:
        try:
            await super().stop()
        finally:
            await self._way.close()


@asynccontextmanager
async def visiting(settings: Settings, runtime: Runtime, compare: Compare) -> AsyncIterator[Guest]:
    guest = Guest(settings, runtime, compare)
    try:
        await guest.check(*settings.models, *filter(None, [settings.small_model]))
        yield guest
    finally:
        await guest.stop()


async def ask_holder(settings: Settings, call: Call[R]) -> R | None:
    """For a command that only reads: None if no holder answers soon. It never takes the store."""
    path = channel.socket_path(settings)
    with suppress(OSError, GreenroomError), channel.address(path) as address:
        async with asyncio.timeout(_QUIET_SECONDS):
            with closing(Channel(*await asyncio.open_unix_connection(address))) as holder:
                if holder.is_trusted(path):
                    await holder.receive()  # its settings, which no read depends on
                    async with aclosing(_replies(holder, call, None)) as replies:
                        return cast(R, await anext(replies))
    return None


class _Link:
    def __init__(self, settings: Settings, runtime: Runtime, compare: Compare) -> None:
        self.models: set[str] = set()
        self._runtime = runtime
        self._compare = compare
        self._path = channel.socket_path(settings)
        self._taking: asyncio.Task[bool] | None = None
        self._has_met_a_holder = False
        self._last_pid: int | None = None
        self._has_complained = False

    async def call(
        self, call: Call[R], key: str | None = None, again: bool = False, tenant: str | None = None
    ) -> R:
        if again and not (call.route.repeatable or _only_sets(call)):
            raise ReplyLost("the process that held the store has ended; see whether that was done")
        if (holder := await self.reach()) is None:
            return await channel.run(call, key, self._runtime)
        async with aclosing(_replies(holder, call, key)) as replies:
            return cast(R, await anext(replies))

    async def stream(self, stream: Stream[R], tenant: str | None = None) -> Batches[R]:
        if (holder := await self.reach()) is None:
            async with aclosing(stream.run(self._runtime)) as batches:
                async for batch in batches:
                    yield batch
            return
        with closing(holder):
            yield []
            async with aclosing(_replies(holder, stream, None)) as replies:
                async for item in replies:
                    yield [cast(R, item)]

    async def reach(self) -> Channel | None:
        """A connection to a holder whose settings fit ours, or None if the store is now ours."""
        began = time.monotonic()
        while not self._runtime.ready:
            with suppress(ConnectionError, FileNotFoundError):
                return await self._connect()
            if await self._take_store():
                break
            patience = _PATIENCE_SECONDS if self._has_met_a_holder else _NO_SOCKET_SECONDS
            if time.monotonic() - began > patience:
                raise StoreLocked(
                    "another process is writing the store, and takes no commands; "
                    "stop it, or use another store"
                )
            await asyncio.sleep(_PAUSE_SECONDS)
        return None

    async def close(self) -> None:
        if self._taking:
            self._taking.cancel()
            await asyncio.gather(self._taking, return_exceptions=True)
        await self._runtime.stop()
        await self._runtime.journal.close()

    async def _connect(self) -> Channel:
        foreign = CommandError(
            "a process of another user or container holds the store; use a --store of your own"
        )
        try:
            with channel.address(self._path) as address:
                holder = Channel(*await asyncio.open_unix_connection(address))
        except PermissionError:
            raise foreign from None
        try:
            if not holder.is_trusted(self._path):
                raise foreign
            self._has_met_a_holder = True
            self._require_same(await self._greeting(holder))
        except BaseException:
            holder.close()
            raise
        return holder

    async def _greeting(self, holder: Channel) -> Greeting:
        late = asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._complain)
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                _, data = await holder.receive()
        except TimeoutError:
            raise CommandError("the process that holds the store does not answer") from None
        finally:
            late.cancel()
        self._has_complained = False
        return msgspec.convert(json.loads(data), Greeting)

    def _complain(self) -> None:
        if not self._has_complained:
            terminal.note("(waiting for the process that holds the store; is it suspended?)")
        self._has_complained = True

    def _require_same(self, theirs: Greeting) -> None:
        if found := self._compare(theirs.profile, self.models):
            kept = ". Messages that were sent are stored" * (
                self._last_pid not in (None, theirs.pid)
            )
            raise CommandError(
                f"process {theirs.pid} holds the store, and differs in {', '.join(found)}; "
                f"give both the same, stop it, or use another --store{kept}"
            )
        self._last_pid = theirs.pid

    async def _take_store(self) -> bool:
        """All callers share one attempt, which none of them can cancel."""

        async def take() -> bool:
            try:
                await self._runtime.journal.open()
            except StoreLocked:
                self._taking = None
                return False
            await self._runtime.start()
            return True

        self._taking = self._taking or asyncio.create_task(take())
        return await asyncio.shield(self._taking)


async def _replies(
    holder: Channel, request: Request, key: str | None
) -> AsyncGenerator[object, None]:
    try:
        await holder.send(channel.REQUEST, channel.write_request(request, key))
        while (frame := await holder.receive())[0] == channel.VALUE:
            yield channel.read_value(request, frame[1])
    except ConnectionError:
        raise RuntimeStopped("the process that held the store has ended") from None
    finally:
        holder.close()
    if frame[0] == channel.FAILURE:
        raise msgspec.json.decode(frame[1], type=wire.Failure).exception()


def _only_sets(call: Request) -> bool:
    """An update is unsafe to repeat only if it adds usage."""
    return isinstance(call, DECLARED["update"]) and getattr(call, "usage") is None  # noqa: B009
