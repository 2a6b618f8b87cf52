"""The errors of the kernel and the journal."""

from greenroom.bus import GreenroomError
from greenroom.bus.errors import LimitExceeded as LimitExceeded


class MailboxFull(LimitExceeded):
    """Too much is waiting for one actor or session. Try again later."""


class Deadlock(GreenroomError):
    """The call would never return, because its target is waiting for the caller."""


class ActorFailed(GreenroomError):
    """An actor failed or ended before it could answer."""


class PluginError(GreenroomError):
    """A plugin was refused when it loaded or started."""


class JournalError(GreenroomError):
    """The store could not be read or written. Retrying a `send` with the same `key` is safe."""


class StoreLocked(JournalError):
    """Another process writes this store."""


class SessionNotFound(GreenroomError):
    """No session has this id."""

    @classmethod
    def named(cls, session_id: str) -> "SessionNotFound":
        return cls(f"session {session_id!r} does not exist")


class SessionExists(GreenroomError):
    """A session already has this id."""

    @classmethod
    def named(cls, session_id: str) -> "SessionExists":
        return cls(f"session {session_id!r} already exists; get() it, or choose another id")


class SessionDamaged(GreenroomError):
    """A session's records are damaged. It refuses input until `greenroom repair`."""
