"""The port for reaching a session's actor, and the messages that are not commands.

`LocalSessions` implements the port for one process, and shards for several.
"""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from msgspec import Struct

from greenroom.bus import Event, GreenroomError
from greenroom.bus.subscriptions import LiveSubscription

from ..rules.state import SessionState
from ..values.records import TurnResult

Ending = asyncio.Future[TurnResult | GreenroomError | None]
"""Resolves when a turn ends, or to None when it may sleep for long and is no longer followed.

The answer to `Send` is the turn's id and, if the input is new, one of these.
"""

Watch = tuple[LiveSubscription, list[Event]]
"""A session's events from now on, and the deltas that it has published since its last message."""


class Inspect(Struct, frozen=True):
    """Answered with `read(state)`."""

    read: Callable[[SessionState], object]


class PendingReplies(Struct, frozen=True):
    """Answered with a `Wait` for each model request that is silent, or is being tried again."""


class Reload(Struct, frozen=True):
    """The journal was changed by someone other than the actor."""


class SignalWanted(Struct, frozen=True):
    """A session below this one has begun to wait for a signal."""


class Mail(Protocol):
    def ask(self, session_id: str, message: object, *, urgent: bool = False) -> asyncio.Future[Any]:
        """Send a message, waking the session if need be. A command is answered with its events."""

    async def wait(self, session_id: str, turn_id: str, ending: Ending | None = None) -> TurnResult:
        """Wait for a turn to end. `ending` is the one that `Send` gave, if it is at hand."""

    def watch(self, session_id: str) -> AbstractAsyncContextManager[Watch]:
        """Subscribe to one session."""

    async def delete(self, session_id: str) -> None:
        """Delete a session and its descendants."""
