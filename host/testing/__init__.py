"""For testing agents, tools and applications: with no model server, no waiting, and crashes."""

from .actor_crash import crash
from .clock import Clock
from .crashes import crash_test
from .models import FunctionModel
from .report import CrashReport

__all__ = ["Clock", "CrashReport", "FunctionModel", "crash", "crash_test"]
