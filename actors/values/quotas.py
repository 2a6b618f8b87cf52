"""A tenant's quota, and what its ledger holds."""

from datetime import UTC, date, datetime
from math import inf
from typing import ClassVar, Literal

from msgspec import Struct

from greenroom.bus import InvalidArgument
from greenroom.kernel import check_choice

from .messages import NO_USAGE, Usage

Period = Literal["day", "month", "ever"]


class Quota(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A tenant's limits. None is no limit. It is also the data of `quota.set`."""

    topic: ClassVar[str] = "quota.set"
    turns_at_once: int | None = None
    """Further turns wait for room. One that waits for a person, a signal or a time takes none."""
    turns_per_minute: int | None = None
    """Inputs that are sent in any 60 seconds."""
    tokens: int | None = None
    cost: float | None = None
    """US dollars."""
    per: Period = "month"
    """The calendar period of `tokens` and `cost`, in UTC."""

    def __post_init__(self) -> None:
        check_choice("per", self.per, Period)
        for name in ("turns_at_once", "turns_per_minute", "tokens", "cost"):
            kinds, least = (int, float) if name == "cost" else (int,), name == "turns_at_once"
            value = getattr(self, name)
            if value is not None and not (type(value) in kinds and least <= value < inf):
                raise InvalidArgument(
                    f"{name} must be a number from {least:d} up, not {value!r:.80}"
                )

    def first_day(self, today: date) -> date:
        return {"day": today, "month": today.replace(day=1), "ever": date.min}[self.per]


class Charge(Struct, frozen=True, gc=False, omit_defaults=True):
    """What one model request cost a tenant: the data of `usage.charged`. It holds no content."""

    topic: ClassVar[str] = "usage.charged"
    key: str
    """No other charge has it, so it can be a billing system's idempotency key."""
    model: str
    """`provider:model`, or "" for usage that was added with `session.update`."""
    usage: Usage
    session: str
    """The `hash` of the root session."""


class Day(Struct, gc=False):
    """One day of a ledger, and the range of `seq` in which its charges lie."""

    first: int
    last: int
    models: dict[str, Usage] = {}
    known_cost: float = 0.0


class Ledger(Struct):
    quota: Quota = Quota()
    days: dict[date, Day] = {}
    unpriced: set[str] = set()
    """The models whose last charge had no cost."""

    def add(self, seq: int, at: datetime, charge: Charge) -> None:
        today = at.astimezone(UTC).date()
        day = self.days.get(today) or self.days.setdefault(today, Day(seq, seq))
        day.last = seq
        day.models[charge.model] = day.models.get(charge.model, NO_USAGE) + charge.usage
        day.known_cost += charge.usage.cost or 0
        (self.unpriced.add if charge.usage.cost is None else self.unpriced.discard)(charge.model)

    def spent(self, today: date) -> tuple[int, float]:
        """The tokens and the known cost in the quota's present period."""
        first = self.quota.first_day(today)
        days = [day for when, day in self.days.items() if when >= first]
        tokens = sum(usage.total_tokens for day in days for usage in day.models.values())
        return tokens, sum(day.known_cost for day in days)
