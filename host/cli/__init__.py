"""The `greenroom` command. Imports go one way: entry, commands, hosting, config, ui, exits."""

from .entry import main

__all__ = ["main"]
