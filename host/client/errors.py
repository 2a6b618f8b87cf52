"""What can go wrong only between processes."""

from greenroom.bus import GreenroomError, RuntimeStopped


class AccessDenied(GreenroomError):
    """The token is missing or wrong, or the request came from a page on another origin."""


class Forbidden(AccessDenied):
    """The token is good, but its role is too weak for this call."""


class Unreachable(RuntimeStopped):
    """No runtime answered at this address. The call did not run."""


class ReplyLost(GreenroomError):
    """The call may have run, and running it again could act twice. Read the session to tell."""
