"""The errors of sessions, turns and tools."""

from greenroom.bus import GreenroomError, InvalidArgument


class SessionArchived(GreenroomError):
    """The session is read-only until `unarchive()`."""


class SessionClosed(GreenroomError):
    """The session takes no input until `restore()`."""


class SessionBusy(GreenroomError):
    """A turn is running, and the call needs an idle session."""


class SessionQuarantined(GreenroomError):
    """The session's actor kept failing. It takes no input until `unquarantine()`."""

    @classmethod
    def named(cls, session_id: str, reason: str) -> "SessionQuarantined":
        return cls(f"session {session_id!r} is quarantined: {reason}; unquarantine() it to go on")


class KeyConflict(GreenroomError):
    """A `send` repeated a key with other text."""


class InputDenied(GreenroomError):
    """An `on_input` hook denied the text, and nothing was stored."""


class QuotaExceeded(GreenroomError):
    """The tenant has reached a limit of its quota, and nothing was stored."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """Seconds until there is room again, or None if only a new quota makes room."""


class ValidatorRaised(InvalidArgument):
    """A user's validator raised an unexpected exception, which is the cause."""


class AgentNotFound(GreenroomError):
    """The runtime has no agent of this name."""


class TurnNotFound(GreenroomError):
    """The session has no such turn or timer."""


class MessageNotFound(GreenroomError):
    """The session has no such message."""


class ApprovalNotFound(GreenroomError):
    """No such approval is pending: it was answered, it expired, or it never existed."""


class QuestionNotFound(GreenroomError):
    """No such question is open: it was answered, it expired, or it never existed."""


class TurnTimeout(GreenroomError, TimeoutError):
    """The wait for a turn ran out. The turn goes on."""


class ToolError(GreenroomError):
    """Raise it in a tool to give the model this text as an error, with no restart of the tool."""


class OutcomeUnknown(ToolError):
    """Raise it in a tool that cannot tell if it took effect. A repeat will need approval."""


class CallDenied(ToolError):
    """A person, an expiry, a hook or the turn's options denied a call, so the tool did not run."""


class StateMismatch(GreenroomError):
    """A durable actor's stored state does not fit its type. What is stored is left as it is."""


class TurnFailed(GreenroomError):
    """Raise it in a turn loop to fail the turn. `reason` becomes `TurnResult.reason`."""

    def __init__(self, error: str, reason: str = "error") -> None:
        super().__init__(error)
        self.reason = reason
