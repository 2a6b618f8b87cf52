"""When a schedule is next due."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from greenroom.bus import InvalidArgument

_NAMED = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * sun",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


def next_time(cron: str, zone: str, after: datetime) -> datetime:
    """The first time after `after`, in UTC. Daylight saving time is treated as Debian's cron does.

    Raises:
        InvalidArgument: The expression or the zone is not valid, or the time never comes.
    """
    from cronsim import CronSim, CronSimError

    try:
        local = after.astimezone(ZoneInfo(zone))
    except (KeyError, ValueError, OSError):
        raise InvalidArgument(f"{zone!r:.80} is not a time zone, such as 'Europe/Paris'") from None
    try:
        # In a repeated hour, the local time that follows `after` can be one that has passed.
        times = CronSim(_NAMED.get(cron, cron), local)
        return next(at for each in times if (at := each.astimezone(UTC)) > after)
    except (CronSimError, StopIteration) as error:
        why = str(error).lower() or "it never comes"
        raise InvalidArgument(
            f"{cron!r:.80} is not a cron expression such as '0 9 * * mon-fri': {why}"
        ) from None
