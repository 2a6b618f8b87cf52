"""The HTTP status and headers of each error."""

import math

from greenroom import actors, bus, client, kernel

STATUS: dict[type[bus.GreenroomError], int] = {
    bus.GreenroomError: 400,
    client.AccessDenied: 401,
    client.Forbidden: 403,
    client.TenantNotFound: 404,
    kernel.SessionNotFound: 404,
    actors.AgentNotFound: 404,
    actors.ApprovalNotFound: 404,
    actors.MessageNotFound: 404,
    actors.QuestionNotFound: 404,
    actors.TurnNotFound: 404,
    actors.TurnTimeout: 408,
    kernel.SessionExists: 409,
    kernel.SessionDamaged: 409,
    actors.KeyConflict: 409,
    actors.SessionArchived: 409,
    actors.SessionBusy: 409,
    actors.SessionClosed: 409,
    actors.SessionQuarantined: 409,
    bus.SubscriptionBusy: 409,
    client.ReplyLost: 409,
    kernel.LimitExceeded: 413,
    kernel.MailboxFull: 429,
    actors.QuotaExceeded: 429,
    actors.ModelError: 502,
    bus.RuntimeStopped: 503,
    kernel.ActorFailed: 503,
    kernel.JournalError: 503,
}


BUG = client.wire.Failure("InternalError", "a bug; the server's log says where")

_UNTIL_A_NEW_QUOTA_SECONDS = 3600


def retry_headers(error: bus.GreenroomError) -> dict[str, str]:
    """What tells a client when, and on which connection, to try again."""
    if isinstance(error, actors.QuotaExceeded):
        wait = _UNTIL_A_NEW_QUOTA_SECONDS if error.retry_after is None else error.retry_after
        return {"Retry-After": str(max(1, math.ceil(wait)))}
    if isinstance(error, client.Unreachable):  # the next attempt may belong to another server
        return {"Retry-After": "1", "Connection": "close"}
    return {"Retry-After": "1"} if status_of(error) in (429, 503) else {}


def status_of(error: bus.GreenroomError) -> int:
    return next(STATUS[kind] for kind in type(error).__mro__ if kind in STATUS)
