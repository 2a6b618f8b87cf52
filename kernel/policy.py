"""Supervision policy as validated data, and the restart budget that it allows."""

from collections import deque
from random import Random
from typing import Literal, get_args

from msgspec import Struct

from greenroom.bus import InvalidArgument
from greenroom.bus.retry import backoff

Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]
"""Who restarts when a child fails: it alone, every child, or it and those started after it."""

Restart = Literal["permanent", "transient", "temporary"]
"""When a child is restarted: always, only after a failure, or never."""


def check_choice(name: str, value: object, choices: object) -> None:
    """Raise `InvalidArgument` unless `value` is in the `Literal` type `choices`."""
    if value not in (allowed := get_args(choices)):
        raise InvalidArgument(f"{name} must be one of {', '.join(allowed)}; not {value!r:.80}")


class Policy(Struct, frozen=True):
    """How a supervisor restarts. It gives up after `max_restarts` restarts in `within` seconds.

    The wait before a restart doubles from `backoff` to `max_backoff`, with jitter.

    Raises:
        InvalidArgument: `strategy` is unknown, or a number is negative.
    """

    strategy: Strategy = "one_for_one"
    max_restarts: int | None = 5
    """None never gives up."""
    within: float = 60.0
    backoff: float = 0.01
    max_backoff: float = 5.0

    def __post_init__(self) -> None:
        check_choice("strategy", self.strategy, Strategy)
        if min(self.max_restarts or 0, self.within, self.backoff, self.max_backoff) < 0:
            raise InvalidArgument(f"a policy's numbers cannot be negative: {self}")


class RestartBudget:
    """Counts restarts in a sliding window."""

    def __init__(self, policy: Policy, random: Random) -> None:
        self._policy = policy
        self._random = random
        self._times: deque[float] = deque(maxlen=max(policy.max_restarts or 0, 32) + 1)

    def spend(self, now: float) -> float | None:
        """Count a restart. Returns its backoff in seconds, or None if the limit is exceeded."""
        policy, times = self._policy, self._times
        times.append(now)
        while times[0] < now - policy.within:
            times.popleft()
        if policy.max_restarts is not None and len(times) > policy.max_restarts:
            return None
        return backoff(len(times), policy.backoff, policy.max_backoff, self._random)
