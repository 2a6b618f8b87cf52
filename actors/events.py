"""The data of every built-in topic."""

from .values.events import *  # noqa: F403
