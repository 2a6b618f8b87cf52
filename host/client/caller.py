"""Makes calls and follows streams over a link that may break."""

import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import aclosing
from weakref import WeakValueDictionary

from greenroom.bus import Event, RuntimeStopped, SubscriptionBusy
from greenroom.bus.retry import backoff

from .calls import Batches, Call, Link, R, Stream, TenantLink
from .errors import ReplyLost, Unreachable

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5
_HEALTHY_SECONDS = 1.0  # a stream that lasted this long has ended the outage before it


class _Outage:
    """Paces the attempts that follow a failure."""

    def __init__(self, patience: float) -> None:
        self._deadline = time.monotonic() + patience
        self._failures = 0

    async def wait(self) -> bool:
        """Pause before another attempt. False if there is to be none."""
        if time.monotonic() >= self._deadline:
            return False
        self._failures += 1
        await asyncio.sleep(backoff(self._failures, _FIRST_PAUSE, _LONGEST_PAUSE))
        return True


class Caller:
    """Tries again for `patience` seconds while the runtime is stopped or out of reach."""

    def __init__(self, link: Link, patience: float) -> None:
        self.link = link
        self.patience = patience
        self._tenants: WeakValueDictionary[str, Caller] = WeakValueDictionary()

    def of_tenant(self, name: str) -> "Caller":
        """The same one for as long as it is in use, since handles are equal by their caller."""
        return self._tenants.setdefault(name, Caller(TenantLink(self.link, name), self.patience))

    def give_up(self) -> None:
        for caller in (self, *self._tenants.values()):
            caller.patience = 0

    async def call(self, call: Call[R]) -> R:
        key = None if call.route.method == "GET" else secrets.token_hex(12)
        again, outage = False, None
        while True:
            try:
                return await self.link.call(call, key, again)
            except RuntimeStopped as error:
                again |= not isinstance(error, Unreachable)
                outage = outage or _Outage(self.patience)
                if self.patience and await outage.wait():
                    continue
                if again and isinstance(error, Unreachable):
                    kind = RuntimeStopped if call.route.repeatable else ReplyLost
                    raise kind(f"{error}; an earlier attempt may have run") from None
                raise

    async def follow(self, request: Callable[[], Stream[Event]]) -> Batches[Event]:
        """Open the stream `request()`, and again when it breaks. Each opening gives `[]`."""
        outage: _Outage | None = None
        opened = False
        while True:
            stream, since = request(), None
            try:
                async with aclosing(self.link.stream(stream)) as batches:
                    async for batch in batches:
                        opened, since = True, since or time.monotonic()
                        yield batch
                return
            except (RuntimeStopped, SubscriptionBusy) as error:
                # After a break, the name may be held by our own connection, not yet seen dead.
                if isinstance(error, SubscriptionBusy) and not opened:
                    raise
                if outage is None or (since and time.monotonic() - since > _HEALTHY_SECONDS):
                    outage = _Outage(self.patience)
                if not (self.patience and await outage.wait()):
                    raise
