"""The `greenroom` command. Imports go one way: entry, commands, hosting, config, ui, exits."""

import sys

if sys.platform == "win32":  # the imports below need Unix's signals and terminals
    sys.exit("greenroom: Windows is not supported; use Linux, macOS or WSL")

from .entry import main

__all__ = ["main"]
