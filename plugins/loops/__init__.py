"""What runs in a turn. These loops use only the port that any other loop has."""

from .chat import ChatLoop
from .questions import ask_user
from .run import Run
from .steps import step
from .workflows import workflow

__all__ = ["ChatLoop", "Run", "ask_user", "step", "workflow"]
