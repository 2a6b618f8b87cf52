"""What runs in a turn. These loops use only the port that any other loop has."""

from .chat import ChatLoop

__all__ = ["ChatLoop"]
