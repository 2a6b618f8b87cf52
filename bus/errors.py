"""The base of every greenroom error, and the errors of the bus."""

import asyncio


class GreenroomError(Exception):
    """Base of every error that greenroom raises on purpose."""


class InvalidArgument(GreenroomError, ValueError):
    """The call can never succeed as written. Nothing was changed."""


class LimitExceeded(GreenroomError):
    """Something is larger or deeper than a stated limit. Nothing was changed."""


class RuntimeStopped(GreenroomError):
    """The runtime is not running. Unfinished turns resume at its next start."""


class SubscriptionBusy(GreenroomError):
    """A named subscription already has its one consumer."""


def check_loop(loop: asyncio.AbstractEventLoop | None) -> None:
    """Refuse a call made on any event loop but `loop`, whose state is not thread-safe."""
    if loop is not None and asyncio.get_running_loop() is not loop:
        raise InvalidArgument(
            "the runtime was started on another event loop; keep to one asyncio.run(), and from "
            "other threads use greenroom.blocking(), as in blocking(context.session).info()"
        )
