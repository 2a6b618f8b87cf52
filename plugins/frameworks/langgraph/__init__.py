"""Hosts a compiled LangGraph graph."""

from .adapter import FrameworkAdapter

__all__ = ["FrameworkAdapter"]
