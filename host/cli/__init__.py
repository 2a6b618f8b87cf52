"""The `greenroom` command. Imports go one way: entry, commands, hosting, config, ui, exits."""

import sys

if sys.platform == "win32":
    sys.exit("greenroom: Windows is not supported; use WSL")

from .entry import main

__all__ = ["main"]
