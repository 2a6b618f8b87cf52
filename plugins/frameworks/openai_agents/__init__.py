"""Hosts an agent of the OpenAI Agents SDK."""

import sys

from greenroom.bus import InvalidArgument

try:
    from .adapter import FrameworkAdapter
except ImportError:
    if (package := sys.modules.get("agents")) and not hasattr(package, "RunConfig"):
        raise InvalidArgument(
            f"hosted() was given an object of {package!r}, which is not the OpenAI Agents SDK; "
            "to use that SDK, give your own package a name other than 'agents'"
        ) from None
    raise

__all__ = ["FrameworkAdapter"]
