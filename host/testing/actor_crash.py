"""`crash`: makes one session's actor fail."""

from contextlib import suppress
from typing import Any

from greenroom.actors import Session
from greenroom.actors.session.mail import Inspect


class _Bug(Exception):
    pass


async def crash(session: Session) -> None:
    """Make a session's actor fail as a bug would. Its supervisor then restarts it."""

    def fail(_: Any) -> None:
        raise _Bug("greenroom.testing.crash")

    with suppress(_Bug):
        await session._ports.mail.ask(session._id, Inspect(fail), urgent=True)
