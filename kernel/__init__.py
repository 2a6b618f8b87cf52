"""Actors, supervision, activation, timers, the journal and plugins. It knows nothing of LLMs."""

from .activation import Activations, VirtualActor
from .cell import Cell, LoopActor, ask, class_of
from .environment import Environment, Restarted
from .errors import (
    ActorFailed,
    Deadlock,
    JournalError,
    LimitExceeded,
    MailboxFull,
    PluginError,
    SessionDamaged,
    SessionExists,
    SessionNotFound,
    StoreLocked,
)
from .limits import Limits, well_formed
from .on_demand import OnDemand
from .plugins import Plugin, Registry, Subscriber
from .policy import Policy, Restart, check_choice
from .replies import Reply, answer
from .root import Root
from .supervisor import Child, FindChild, Node, Supervisor
from .time_limits import TimeLimits
from .timers import Alarm

__all__ = [
    "Activations",
    "ActorFailed",
    "Alarm",
    "Cell",
    "Child",
    "Deadlock",
    "Environment",
    "FindChild",
    "JournalError",
    "LimitExceeded",
    "Limits",
    "LoopActor",
    "MailboxFull",
    "Node",
    "OnDemand",
    "Plugin",
    "PluginError",
    "Policy",
    "Registry",
    "Reply",
    "Restart",
    "Restarted",
    "Root",
    "SessionDamaged",
    "SessionExists",
    "SessionNotFound",
    "StoreLocked",
    "Subscriber",
    "Supervisor",
    "TimeLimits",
    "VirtualActor",
    "answer",
    "ask",
    "check_choice",
    "class_of",
    "well_formed",
]
