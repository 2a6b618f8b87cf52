"""The built-in tools, as plugins. See docs/built-in-tools.md."""

from .files import Files
from .memory import Memory
from .ordering import SameFile
from .shell import Shell
from .todos import Todos

__all__ = ["Files", "Memory", "SameFile", "Shell", "Todos"]
