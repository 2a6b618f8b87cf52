"""The order key of a file, which the file tools and users' tools share."""

import os
from collections.abc import Hashable
from contextlib import suppress
from typing import Any
from unicodedata import normalize

from msgspec import Struct

from greenroom.actors import Context

from .workspace import with_home

_LONGEST_PATH = 4096  # links are followed on the event loop, with a system call for each name


class SameFile(Struct, frozen=True):
    """For `@tool(order=SameFile("path"))`: calls that touch one file run in their reply's order.

    The key is the same as the file tools', however the path is spelled.
    """

    parameter: str
    """The one that holds the path. A relative path starts at the workspace."""

    def __call__(self, arguments: dict[str, Any], context: Context[Any]) -> Hashable | None:
        if (given := arguments.get(self.parameter)) is None:
            return None
        path = os.path.join(context.workspace, with_home(os.fspath(given)))
        if len(path) <= _LONGEST_PATH:
            with suppress(ValueError, OSError):  # the tool will say what is wrong with it
                path = os.path.realpath(path)
        # Some disks ignore case and the form of accents. On others, this only costs a wait.
        return "file", normalize("NFC", os.path.normpath(path)).casefold()
