"""The settings that a runtime's sessions share, and how far it has started or stopped."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import datetime
from pathlib import Path
from random import Random
from typing import Any, TypeVar

from msgspec import Struct

from greenroom.bus.retry import backoff
from greenroom.kernel import JournalError, Limits, MailboxFull, Policy
from greenroom.kernel.journal import short_hash

from ..ports.tracing import Tracer

T = TypeVar("T")

_FIRST_RETRY, _LONGEST_RETRY = 0.02, 2.0


class Settings(Struct, kw_only=True):
    """See `Runtime`. Only the last three fields change."""

    deps: Any
    workspace: Path
    limits: Limits
    policy: Policy
    max_active: int
    idle_seconds: float
    read_only: bool
    resume: bool
    reveal_errors: bool
    clock: Callable[[], datetime]
    random: Random
    tracer: Tracer | None = None
    loop: asyncio.AbstractEventLoop | None = None
    accepting: bool = False
    """Whether new input is taken."""
    working: bool = False
    """Whether sessions start new jobs."""

    def workspace_of(self, tenant: str | None) -> Path:
        if tenant is None:
            return self.workspace
        # Some file systems would take "Acme" and "acme" for one folder.
        folder = tenant if tenant == tenant.lower() else f"{tenant}~{short_hash(tenant)}"
        return self.workspace / "tenants" / folder

    def retry_delay(self, failures: int) -> float:
        return backoff(failures, _FIRST_RETRY, _LONGEST_RETRY, self.random)

    async def retry_until_stored(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Retry with backoff while the journal is failing or the mailbox is full."""
        failures = 0
        while True:
            try:
                return await attempt()
            except (JournalError, MailboxFull):
                failures += 1
                await asyncio.sleep(self.retry_delay(failures))
