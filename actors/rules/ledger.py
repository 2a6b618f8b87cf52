"""The rules for a tenant's ledger, which is the journal of a hidden session."""

from datetime import UTC, date, datetime, time, timedelta

from ..values.errors import QuotaExceeded
from ..values.quotas import Charge, Ledger, Quota
from .decision import Command, Decision


class SetQuota(Command, frozen=True):
    quota: Quota

    def decide(self, d: Decision) -> None:
        d.emit(self.quota)


class AddCharge(Command, frozen=True):
    charge: Charge
    again: bool = False
    """It may be stored already. Only then is its key looked up."""

    def decide(self, d: Decision) -> None:
        d.emit(self.charge)


def require_allowance(ledger: Ledger, now: datetime, model: str, priced: bool | None) -> None:
    """Refuse a request to `model` if the tokens or the cost are spent, or cannot be counted."""
    quota = ledger.quota
    if quota.tokens is None and quota.cost is None:
        return
    if quota.cost is not None and (priced is False or (not priced and model in ledger.unpriced)):
        raise QuotaExceeded(
            f"the tenant has a cost quota, and {model} has no price; give it one in "
            "Runtime(prices=...)"
        )
    today = now.astimezone(UTC).date()
    tokens, cost = ledger.spent(today)
    if quota.tokens is not None and tokens >= quota.tokens:
        what = f"{quota.tokens:,} tokens"
    elif quota.cost is not None and cost >= quota.cost:
        what = f"${quota.cost:,g}"
    else:
        return
    if quota.per == "ever":
        raise QuotaExceeded(f"the tenant has spent its quota of {what}")
    renewal = datetime.combine(_next_period(quota, today), time(), UTC)
    raise QuotaExceeded(
        f"the tenant has spent its quota of {what} a {quota.per}, until {renewal:%Y-%m-%d} UTC",
        (renewal - now).total_seconds(),
    )


def _next_period(quota: Quota, today: date) -> date:
    return quota.first_day(quota.first_day(today) + timedelta(1 if quota.per == "day" else 31))
