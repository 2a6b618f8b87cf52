"""Hosts an agent of Pydantic AI, by giving each of its runs a few more capabilities."""

from .adapter import FrameworkAdapter

__all__ = ["FrameworkAdapter"]
