"""Runs the agents of other frameworks. Each framework's folder is imported when it is needed."""

from .hosting import framework_of, hosted

__all__ = ["framework_of", "hosted"]
