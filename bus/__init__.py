"""Events, topic patterns and subscriptions. This layer imports no other."""

from .attachment import Attachment
from .backlog import Parked, SubscriptionInfo
from .errors import GreenroomError, InvalidArgument, RuntimeStopped, SubscriptionBusy
from .event import GAP, Event, Gap, utc_now
from .feed import Cursor, Feed, Placed
from .log import Log, failure_fields
from .patterns import Pattern
from .router import Bus, Target
from .subscriptions import Start, Subscription

__all__ = [
    "GAP",
    "Attachment",
    "Bus",
    "Cursor",
    "Event",
    "Feed",
    "Gap",
    "GreenroomError",
    "InvalidArgument",
    "Log",
    "Parked",
    "Pattern",
    "Placed",
    "RuntimeStopped",
    "Start",
    "Subscription",
    "SubscriptionBusy",
    "SubscriptionInfo",
    "Target",
    "failure_fields",
    "utc_now",
]
