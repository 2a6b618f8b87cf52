"""Waiting for a store that another process writes, and noticing that one has taken ours."""

import asyncio
from contextlib import suppress

from greenroom.bus import InvalidArgument, Log, failure_fields
from greenroom.client import Remote
from greenroom.kernel import JournalError, StoreLocked
from greenroom.kernel.journal import MemoryJournal
from greenroom.runtime import Runtime
from greenroom.shards import Shards

log = Log("greenroom.server")

_POLL_SECONDS = 0.05
_OUTAGE_SECONDS = 0.5


def check_can_stand_by(runtime: Runtime | Remote) -> Runtime:
    if isinstance(runtime, Shards):
        raise InvalidArgument("front ends of shards serve side by side, so none stands by")
    if not isinstance(runtime, Runtime) or runtime.loop:
        raise InvalidArgument("a standby starts its runtime itself; give it one not yet started")
    if isinstance(runtime.journal, MemoryJournal):
        raise InvalidArgument("a standby needs a store that another process can hold")
    return runtime


async def take_store(runtime: Runtime) -> None:
    """Open the runtime's journal as soon as no other process writes it.

    A store that cannot be opened at the first attempt is a mistake, and raises `JournalError`.
    Later it is an outage, which the writer may well outlast, so the standby does too.
    """
    last: type[JournalError] | None = None
    while True:
        try:
            return await runtime.journal.open()
        except StoreLocked:
            if last is not StoreLocked:
                log.info("standing by")
            last = StoreLocked
            await asyncio.sleep(_POLL_SECONDS)
        except JournalError as error:
            if last is None:
                raise
            if last is StoreLocked:
                log.warning("standby cannot open the store", **failure_fields(error))
            last = JournalError
            await asyncio.sleep(_OUTAGE_SECONDS)


async def displaced(runtime: Runtime | Remote) -> None:
    """Return if another writer takes the store, as one can while PostgreSQL is out of our reach."""
    if wait := getattr(getattr(runtime, "journal", None), "displaced", None):
        with suppress(JournalError):  # this runtime is no writer
            await wait()
            return
    await asyncio.Future()
