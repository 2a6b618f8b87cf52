"""A runtime's calls from another process."""

from . import runtime_calls, session_calls, tenant_calls  # noqa: F401  they fill the table
from .calls import TABLE, Batches, Call, Link, Stream
from .errors import AccessDenied, Forbidden, ReplyLost, TenantNotFound, TokenExpired, Unreachable
from .remote import Client, Remote, connect
from .session import RemoteSession
from .tenant import RemoteTenant
from .turn import RemoteTurn

__all__ = [
    "TABLE",
    "AccessDenied",
    "Batches",
    "Call",
    "Client",
    "Forbidden",
    "Link",
    "Remote",
    "RemoteSession",
    "RemoteTenant",
    "RemoteTurn",
    "ReplyLost",
    "Stream",
    "TenantNotFound",
    "TokenExpired",
    "Unreachable",
    "connect",
]
