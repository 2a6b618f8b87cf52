"""What can go wrong only between processes."""

from greenroom.bus import GreenroomError, RuntimeStopped


class AccessDenied(GreenroomError):
    """The token is missing or wrong, or the request came from a page on another origin."""


class Forbidden(AccessDenied):
    """The token is good, but its role is too weak for this call."""


class TokenExpired(AccessDenied):
    """A signed token's time is up. Turns go on; resume their streams with a new token."""

    def __init__(self, message: str = "the token has expired; get a new one") -> None:
        super().__init__(message)


class TenantNotFound(GreenroomError):
    """The token is another tenant's."""


class Unreachable(RuntimeStopped):
    """No runtime answered at this address. The call did not run."""


class ReplyLost(GreenroomError):
    """The call may have run, and running it again could act twice. Read the session to tell."""
