"""What a whole tree of actors shares, and how it hears of a restart."""

from collections.abc import Callable
from random import Random
from typing import ClassVar

from msgspec import Struct, field

from .failures import Failures


class Restarted(Struct, frozen=True):
    """Data of `actor.restarted`. `error` is the type of what was raised."""

    topic: ClassVar[str] = "actor.restarted"
    name: str
    restarts: int
    error: str | None


class Environment(Struct):
    """What a whole tree of actors shares."""

    random: Random = field(default_factory=Random)
    on_restart: Callable[[Restarted, str | None], None] = lambda restarted, session_id: None
    failures: Failures = field(default_factory=Failures)
