"""What the lists across all sessions give."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from .records import Timer


class SessionProblem(Struct, frozen=True, kw_only=True):
    """A session that cannot go on until someone acts."""

    session_id: str
    title: str
    kind: Literal["damaged", "quarantined", "held"]
    """`held` is a run whose code does not fit its records."""
    reason: str
    updated_at: datetime


class SessionTimer(Struct, frozen=True, kw_only=True):
    """A timer or a schedule, and the session that it sends to."""

    session_id: str
    title: str
    timer: Timer
    paused: bool
    """It does not fire while its session is archived, closed or quarantined."""
